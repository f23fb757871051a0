"""The engine with a make-believe manager and backend, so that a test picks every event and its moment."""

from dagman.backend import Ended, Interrupted, Started
from dagman.engine import actions, facts
from dagman.engine.engine import Engine
from dagman.engine.state.dag import BackendQueue
from dagman.engine.status import status_of
from dagman.graph.spec import Kind
from dagman.job import Job
from dagman.journal.records import decode, encode
from dagman.language.dag import read_dag
from dagman.settings import Settings


class Simulation:
    def __init__(self, folder, text, settings=None, *, jobs=None, inner=None, queue_length=1000):
        """`jobs` gives the descriptions of some nodes by name; `inner` is the text of every sub-DAG."""
        (folder / "d.dag").write_text(text)
        (folder / "inner.dag").write_text(inner or "")
        self.dag, self.inner = (read_dag([name], str(folder)) for name in ("d.dag", "inner.dag"))
        self.settings = settings or Settings()
        self.descriptions = jobs or {}
        self.queue_length = queue_length
        self.now = 1000.0
        self.journal = []
        self._read_back = []  # the journal's start, as the disk gives it
        self.last_id = 0
        self.queued, self.running, self.cancelled = [], [], set()
        self.before_action = lambda action: None
        self.engine, self.queue = Engine(), BackendQueue("fake", queue_length)
        self.open(self.dag)

    @property
    def root(self):
        return self.engine.root

    def open(self, dag, parent=0, node=""):
        self.last_id += 1
        opened = facts.DagOpened(
            self.now, self.last_id, dag.files, dag.folder, len(dag.graph.names), parent, node
        )
        self.engine.load(opened, dag, self.settings)
        self.record(opened)

    def record(self, fact):
        self.journal.append(fact)
        return self.engine.apply(fact)

    def replayed(self):
        """A new engine that has seen only the journal, as it would come back from the disk."""
        engine = Engine()
        self._read_back += (decode(encode(fact)) for fact in self.journal[len(self._read_back) :])
        for fact in self._read_back:
            if isinstance(fact, facts.DagOpened):
                engine.load(fact, self.inner if fact.parent else self.dag, self.settings)
            engine.apply(fact)
        return engine

    def crash(self):
        self.engine, self.queue = self.replayed(), BackendQueue("fake", self.queue_length)

    def step(self):
        """Carry out one action. False if there is none."""
        action = self.engine.next_action(self.now) or self.engine.next_launch(self.now)
        if action is None:
            return False
        self.before_action(action)
        match action:
            case actions.Submit(dag, node) if dag.specs[node].kind is Kind.SUBDAG:
                self.open(self.inner, dag.id, dag.graph.names[node])
            case actions.Submit(dag, node):
                self.last_id += 1
                jobs = self.jobs_of(dag, node)
                policy = any(job.policy for job in jobs)
                fact = facts.Submitted(
                    self.now, dag.id, dag.graph.names[node], self.last_id, len(jobs), policy
                )
                self.engine.describe(self.record(fact), jobs, self.queue)
            case actions.Describe(cluster):
                self.engine.describe(cluster, self.jobs_of(cluster.dag, cluster.node), self.queue)
            case actions.Cancel(_, tag):
                self.cancelled.add(tag)
            case actions.Withdraw(_, tag):
                if tag in self.queued:
                    self.cancelled.add(tag)
            case actions.Close(dag, code, reason, rescue):
                self.record(facts.DagClosed(self.now, dag.id, code, reason, "rescue" if rescue else ""))
            case _:
                self.record(action)
                if isinstance(action, facts.Launched):
                    self.queued.append(action.tag)
                elif isinstance(action, facts.ScriptLaunched):
                    self.running.append(action.tag)
        return True

    def settle(self):
        while self.step():
            pass

    def jobs_of(self, dag, node):
        plain = [Job("/bin/true", (), "/", priority=dag.priority(node))]
        return self.descriptions.get(dag.graph.names[node], plain)

    def start(self, tag):
        self.queued.remove(tag)
        self.running.append(tag)
        self.record(Started(self.now, tag))

    def end(self, tag, event):
        (self.queued if tag in self.queued else self.running).remove(tag)
        self.cancelled.discard(tag)
        self.record(event)

    def tag_of(self, name):
        scripts = (tag for tag, run in self.engine.scripts.items() if run.dag.graph.names[run.node] == name)
        jobs = (tag for tag, job in self.engine.jobs.live.items() if job.cluster.submitted.node == name)
        return [*scripts, *jobs][0]

    def finish(self, name, code=0):
        """Let what this node has out run and exit, and do all that follows."""
        self.settle()
        tag = self.tag_of(name)
        if tag in self.queued:
            self.start(tag)
        self.end(tag, Ended(self.now, tag, code))
        self.settle()

    def confirm_cancels(self):
        self.settle()
        for tag in sorted(self.cancelled):
            self.end(tag, Interrupted(self.now, tag, "cancelled"))
        self.settle()

    def wait(self, seconds):
        self.now += seconds
        self.settle()

    def words(self):
        self.settle()
        return {name: status_of(self.root, node).state for node, name in enumerate(self.root.graph.names)}


def state_of(engine):
    """All of an engine's state that a later decision could depend on."""

    def of_job(job):
        counters = (job.launches, job.starts, job.completions, job.holds, job.losses)
        return job.status, job.tag, job.code, job.outcome, job.removal, counters

    def of_dag(dag):
        attempts = {
            node: (each.code, each.script_tag, each.called_off) for node, each in dag.attempts.items()
        }
        throttles = {name: (each.limit, each.used, each.waiting) for name, each in dag.throttles.items()}
        queued = {node for node, ticket in enumerate(dag.queue_keys) if ticket is not None} | {
            *dag.delayed,
            *dag.held_back,
        }
        nodes = (
            bytes(dag.nodes.states),
            dag.nodes.counts,
            list(dag.nodes.unmet),
            dag.retries_used,
            set(dag.failures),
        )
        steering = (dag.held_nodes, dag.max_jobs, dag.stop, dag.stop_owed, dag.winding_up)
        return (
            nodes,
            attempts,
            throttles,
            queued,
            steering,
            dag.idle_jobs,
            dag.scripts_running,
            list(dag.verdicts_owed),
        )

    jobs = {number: [of_job(job) for job in cluster.jobs] for number, cluster in engine.jobs.clusters.items()}
    dags = {dag.id: of_dag(dag) for dag in (engine.root, *engine.dags.values())}
    return dags, jobs, set(engine.scripts), engine.paused, engine.closed and engine.closed.code
