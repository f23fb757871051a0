"""Random workflows under a disk limit, on the real engine and gate, with a make-believe backend and disk."""

from dagman.backend import Ended, Started
from dagman.disk.gate import DiskGate
from dagman.disk.model import NodeFiles, Sizes
from dagman.engine import actions, facts
from dagman.engine.engine import Engine
from dagman.engine.stall import facts_to_end_stall
from dagman.engine.state.dag import Agenda, BackendQueue, DagState, JobTable
from dagman.engine.state.nodes import DONE
from dagman.graph.spec import Kind
from dagman.job import Job
from dagman.language.dag import read_dag
from dagman.settings import Settings


class RandomWorkflow:
    """Nodes go by full names. Each has `temporary` and `lasting` files with their sizes, and `reads`."""

    def __init__(self, random, folder, *, declares=True):
        self.temporary, self.lasting, self.reads, self.declared, self.dags = {}, {}, {}, {}, {}
        self._random, self._folder, self._declares = random, folder, declares
        self._add_dag("", random.randint(2, 16), [])
        self.max_jobs = random.choice([0, 0, 0, 1, 3])

    def _add_dag(self, path, size, from_outside):
        """Returns the temporary files that it makes."""
        random, lines, visible, made = self._random, [], {}, []
        for number in range(size):
            name, earlier = f"{random.choice('abc')}_{number}", [*visible]
            parents = random.sample(earlier, min(len(earlier), random.choice([0, 1, 1, 1, 2, 3])))
            offered = sorted({*from_outside, *(key for parent in parents for key in visible[parent])})
            if not path and random.random() < 0.1:
                lines.append(f"SUBDAG EXTERNAL {name} {name}.dag")
                own = self._add_dag(f"{name}/", random.randint(1, 4), offered)
            else:
                lines.append(f"JOB {name} x.sub")
                own = self._add_job(path + name, offered)
                lines += [f"RETRY {name} 1"] * (random.random() < 0.2)
                lines += [f"SCRIPT PRE {name} pre"] * (random.random() < 0.1)
                lines += [f"SCRIPT POST {name} post"] * (random.random() < 0.1)
            lines += [f"CATEGORY {name} few"] * (random.random() < 0.2)
            lines += [f"PRIORITY {name} 5"] * (random.random() < 0.1)
            lines += [f"PARENT {' '.join(parents)} CHILD {name}"] * bool(parents)
            visible[name] = [*own, *(key for key in offered if random.random() < 0.3)]
            made += own
        file = f"{path[:-1] or 'root'}.dag"
        (self._folder / file).write_text("\n".join([*lines, "MAXJOBS few 1\n"]))
        self.dags[path] = read_dag([file], str(self._folder))
        return made

    def _add_job(self, name, offered):
        random, stem = self._random, name.replace("/", "-")
        sizes = [random.choice([1, 5, 10, 40]) for _ in range(random.choice([0, 1, 1, 1, 2]))]
        self.temporary[name] = {f"tmp/{stem}.{number}": size for number, size in enumerate(sizes)}
        self.lasting[name] = {f"out/{stem}": random.choice([1, 1, 20])} if random.random() < 0.6 else {}
        self.reads[name] = [key for key in offered if random.random() < 0.7]
        total = sum(sizes) + sum(self.lasting[name].values())
        self.declared[name] = (total + random.choice([0, 0, 3]) or None) if self._declares else None
        return [*self.temporary[name]]


class World:
    """The disk, the records and the journal outlast a kill. It is also the gate's `Workspace`."""

    def __init__(self, random, workflow, limit):
        self.random, self.workflow = random, workflow
        self.settings = Settings(max_disk=limit, max_jobs=workflow.max_jobs)
        self.disk, self.results = {}, {}  # by key: the size, and the content
        self.succeeded, self.successes = set(), []
        self.peak = self._last_id = 0
        self.unusual_order = ()
        self.failure_rate = self.kill_rate = 0

    # As a workspace

    def files_of(self, dag, node):
        name, workflow = dag.path + dag.graph.names[node], self.workflow
        if name not in workflow.reads:
            return NodeFiles()
        files = (workflow.temporary[name], workflow.lasting[name], workflow.reads[name])
        return NodeFiles(*map(tuple, files), size=workflow.declared[name])

    def inner(self, dag, node):
        name, agenda = dag.graph.names[node], Agenda()
        opened = facts.DagOpened(0, -1, (), "", 0, dag.id, name)
        return DagState(opened, self.workflow.dags[f"{name}/"], Settings(), dag, JobTable(agenda), agenda)

    def stays_done(self, name, after):
        return name in self.succeeded

    def size_now(self, key):
        return self.disk.get(key)

    def size_of_sources(self, name):
        return None

    def earlier_sizes(self, step):
        return self.sizes_made(step) if step.name in self.succeeded else None

    def sizes_made(self, step):
        temporary, lasting = self.workflow.temporary[step.name], self.workflow.lasting[step.name]
        return Sizes(tuple(temporary.values()), 0, sum(lasting.values()))

    # As a manager

    def begin(self):
        """A new run, which goes on from what has succeeded."""
        self.journal, self._live = [], {}
        self.engine, self.gate, self._queue = Engine(), None, BackendQueue("fake", 1000)
        self._open("", 0, "")
        self.gate = DiskGate(self.engine, self)

    def run(self):
        """Returns how it closed. Fails if it stands still."""
        random = self.random
        while not self.engine.closed:
            if random.random() < self.kill_rate:
                self._kill()
            if action := self.engine.next_action(0) or self.engine.next_launch(0):
                self._perform(action)
                continue
            self.gate.advance()
            if self.engine.busy:
                continue
            if self.gate.spent and (not self._live or random.random() < 0.5):
                self._delete(random.choice([*self.gate.spent.values()]))
            elif self._live:
                self._end(random.choice([*self._live]))
            else:
                for fact in self.gate.end_stall(0) or facts_to_end_stall(self.engine, 0):
                    self._record(fact)
                assert self.engine.busy or self.gate.spent, "deadlock"
        return self.engine.closed

    def _record(self, fact):
        self.journal.append(fact)
        subject = self.engine.apply(fact)
        if isinstance(fact, facts.NodeDone | facts.NodeRetried | facts.NodeFailed):
            self._node_ended(self.engine.dags[fact.dag].path + fact.node, isinstance(fact, facts.NodeDone))
        if self.gate:
            self.gate.note(fact)
        return subject

    def _open(self, path, parent, node):
        dag, self._last_id = self.workflow.dags[path], self._last_id + 1
        done = [name for name in dag.graph.names if path + name in self.succeeded]
        opened = facts.DagOpened(0, self._last_id, dag.files, dag.folder, 0, parent, node, done=done)
        self.engine.load(opened, dag, Settings() if path else self.settings)
        self._record(opened)

    def _kill(self):
        self.engine, self._queue = Engine(), BackendQueue("fake", 1000)
        for fact in self.journal:
            if isinstance(fact, facts.DagOpened):
                path = f"{fact.node}/" if fact.parent else ""
                self.engine.load(fact, self.workflow.dags[path], Settings() if path else self.settings)
            self.engine.apply(fact)
        self.gate = DiskGate(self.engine, self)

    def _perform(self, action):
        jobs = [Job("/bin/true", (), "/")]
        match action:
            case actions.Submit(dag, node):
                name = dag.graph.names[node]
                if not self.gate.admits(dag, node):
                    return
                if dag.specs[node].kind is Kind.SUBDAG:
                    self._open(f"{name}/", dag.id, name)
                    return
                self._last_id += 1
                cluster = self._record(facts.Submitted(0, dag.id, name, self._last_id))
                self.engine.describe(cluster, jobs, self._queue)
            case actions.Describe(cluster):
                self.engine.describe(cluster, jobs, self._queue)
            case actions.Close(dag, code, reason, _):
                if dag is self.engine.root:
                    self.gate.replan()
                    for file in [*self.gate.spent.values()]:
                        self._delete(file)
                self._record(facts.DagClosed(0, dag.id, code, reason))
            case facts.ScriptLaunched():
                dag = self.engine.dags[action.dag]
                if action.kind != "pre" or self.gate.admits(dag, dag.graph.index[action.node]):
                    self._record(action)
                    self._live[action.tag] = dag.path + action.node
            case facts.Launched():
                cluster = self._record(action).cluster
                self._record(Started(0, action.tag))
                self._live[action.tag] = name = cluster.dag.path + cluster.submitted.node
                self._write(name)
            case _:
                self._record(action)

    # As jobs and a disk

    def _write(self, name):
        workflow = self.workflow
        content = hash((name, *map(self._read, workflow.reads[name])))
        self.disk |= workflow.temporary[name] | workflow.lasting[name]
        self.results |= dict.fromkeys([name, *workflow.temporary[name], *workflow.lasting[name]], content)
        self.peak = max(self.peak, sum(self.disk.values()))

    def _read(self, key):
        assert key in self.disk, f"{key} was deleted too early"
        return self.results[key]

    def _end(self, tag):
        name = self._live.pop(tag)
        for key in self.workflow.reads[name]:
            self._read(key)
        self._record(Ended(0, tag, int(self.random.random() < self.failure_rate)))

    def _node_ended(self, name, has_succeeded):
        """Lasting outputs count only while their node runs, and those of a failed one are moved away."""
        temporary, lasting = self.workflow.temporary.get(name, {}), self.workflow.lasting.get(name, {})
        for key in lasting if has_succeeded else temporary | lasting:
            self.disk.pop(key, None)
        if has_succeeded:
            self.succeeded.add(name)
            self.successes.append(name)

    def _delete(self, file):
        readers = {name for name, keys in self.workflow.reads.items() if file.key in keys}
        assert readers <= self.succeeded, f"{file.key} goes before {readers - self.succeeded}"
        del self.disk[file.key]
        self.gate.release(file)

    @property
    def is_complete(self):
        return self.engine.root.count(DONE) == self.engine.root.nodes.size
