"""The state of one DAG or sub-DAG, and how facts move its nodes through PRE, job and POST.

Nothing is decided here. A node that needs a decision is put in a queue, and `planner` takes it from there.
Facts about scripts are in `scripts`, those about the whole DAG in `phases`, and the user's in `steering`.
"""

import math
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from dagman.backend import JOB_REMOVED
from dagman.engine.actions import Cancel
from dagman.engine.facts import (
    DagClosed,
    DagOpened,
    DagStopping,
    NodeDone,
    NodeFailed,
    NodeRetried,
    ScriptKind,
    StopKind,
    SubmitFailed,
    Submitted,
)
from dagman.engine.state.agenda import Agenda
from dagman.engine.state.attempt import Attempt, Parts, ScriptRun, failure_of
from dagman.engine.state.cluster import NOT_SUBMITTED, Cluster
from dagman.engine.state.jobs import JobTable
from dagman.engine.state.nodes import ACTIVE, DONE, FAILED, POST, PRE, READY, SUBMITTED, WAITING, NodeTable
from dagman.engine.state.ready import ReadyQueue, Throttle, make_ticket, rank_of
from dagman.graph.model import Dag
from dagman.graph.spec import Kind, NodeSpec, Role
from dagman.settings import Settings

SEVERITY: dict[StopKind, int] = {"drained": 1, "halted": 1, "aborted": 2, "removed": 2, "killed": 3}
_STATUS_CODES: dict[StopKind, int] = {"aborted": 3, "drained": 4, "removed": 4, "killed": 4, "halted": 6}
_NODE_FAILED_STATUS = 2


class DagState:
    def __init__(
        self,
        opened: DagOpened,
        dag: Dag,
        settings: Settings,
        parent: "DagState | None",
        jobs: JobTable,
        agenda: Agenda,
        work_behind: Sequence[int] | None = None,
    ) -> None:
        self.id = opened.dag
        self.opened = opened
        self.dag = dag
        self.graph = graph = dag.graph
        self.settings = settings
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        # What its nodes' names follow, for people.
        self.path: str = f"{parent.path}{opened.node}/" if parent else ""
        self.specs: Sequence[NodeSpec] = graph.specs
        self.jobs = jobs
        self.agenda = agenda
        self.work_behind = work_behind

        self.throttles = {name: Throttle(name, limit) for name, limit in dag.category_limits.items()}
        self.services = dict.fromkeys(graph.with_role(Role.SERVICE))
        self.final = next(iter(graph.with_role(Role.FINAL)), None)
        self.provisioner = next(iter(graph.with_role(Role.PROVISIONER)), None)
        throttle_of = self._assign_throttles()
        self.nodes = NodeTable(graph, throttle_of, self.services)
        self.attempts: dict[int, Attempt] = {}
        # When each node's last parent ended. Infinite once it has been submitted, so that a further try starts afresh.
        self.ready_at = array("d", [math.inf]) * len(graph.names)
        self.retries_used: dict[int, int] = {}
        self.failures: dict[int, NodeFailed] = {}
        self.failed_parts: dict[int, Parts] = {}
        self.cut_short: set[int] = set()  # by a stop; they are waiting again
        self.inner_failures: dict[int, list[tuple[str, NodeFailed]]] = {}  # of sub-DAGs that have closed
        self.inners: dict[int, DagState] = {}
        self.scripts: dict[str, ScriptRun] = {}
        self.scripts_running: dict[ScriptKind, int] = {"pre": 0, "post": 0, "hold": 0}
        self.idle_jobs = self.jobs_submitted = self.jobs_failed = 0
        self.next_start = 0.0  # under a limit on starts per second

        self.stop: DagStopping | None = None
        self.stop_owed: DagStopping | None = None  # an abort, or its parent's stop, as yet without a time
        self.halted = self.winding_up = self.provisioned = False
        self.max_jobs = settings.max_jobs
        self.held_nodes: set[int] = set()
        self.edits: dict[int, dict[str, str]] = {}
        self.reset_nodes: set[int] = set()  # sub-DAGs among these ignore their rescue files
        self.opened_nodes: set[int] = set()  # sub-DAGs whose rescue files, if any, are of this run
        self.steered_categories: set[str] = set()

        # A node in PRE, READY or POST that has nothing running is in one of these.
        self.tickets: list[int | None] = []
        self.ready_jobs = ReadyQueue(self.tickets, throttle_of)
        self.ready_others = ReadyQueue(self.tickets, throttle_of)  # these are not held back by idle jobs
        self.ready_pre = ReadyQueue(self.tickets)
        self.ready_post = ReadyQueue(self.tickets)
        self.delayed: dict[int, float] = {}
        self.set_aside: set[int] = set()  # held by the user
        self.verdicts_owed: OrderedDict[int, None] = OrderedDict()
        self.hold_scripts_owed: deque[int] = deque()
        self.done_at_start = 0

    # Questions

    def count(self, *states: int) -> int:
        """Its nodes in these states. Services do not count."""
        return sum(self.nodes.counts[state] - self.nodes.service_counts[state] for state in states)

    @property
    def max_jobs_used(self) -> int:
        return self.count(SUBMITTED) - len(self.nodes.uncounted)

    @property
    def is_at_max_jobs(self) -> bool:
        return self.max_jobs > 0 and self.max_jobs_used >= self.max_jobs

    def with_outer_nodes(self, node: int) -> Iterator[tuple["DagState", int]]:
        """The node, then the sub-DAG nodes that it runs inside."""
        dag = self
        yield dag, node
        while outer := dag.parent:
            yield outer, outer.graph.index[dag.opened.node]
            dag = outer

    @property
    def status_code(self) -> int:
        """DAGMan's DAG_STATUS."""
        if self.stop:
            return _STATUS_CODES[self.stop.how] if self.stop.code else 0
        return _NODE_FAILED_STATUS if self.failures else 0

    def stops(self, node: int) -> bool:
        return self.stop is not None and (node != self.final or self.stop.how == "killed")

    def unless_done(self, name: str) -> int | None:
        """The node of a fact that begins a part, unless an edit of the DAG took it out or marked it DONE."""
        node = self.graph.index.get(name)
        return None if node is None or self.nodes.states[node] == DONE else node

    def starts_over(self, node: int) -> bool:
        """Whether this sub-DAG node is to ignore its rescue files."""
        return node in self.reset_nodes or (self.opened.forced and node not in self.opened_nodes)

    def fails_fast(self, node: int) -> bool:
        tolerance = self.specs[node].tolerance
        if tolerance and tolerance.fail_fast is not None:
            return tolerance.fail_fast
        return self.settings.remove_jobs_on_failure

    def priority(self, node: int) -> int:
        return self.settings.priority + self.specs[node].priority

    # Facts about a node

    def submitted(self, node: int, fact: Submitted) -> Cluster:
        rank = rank_of(self.tickets[node] or 0)
        cluster = self.begin_part(node, SUBMITTED).cluster = Cluster(self, node, fact, rank)
        if not self.specs[node].pre:  # whose files come before the job, like a parent's
            cluster.ready_at = min(self.ready_at[node], fact.time)
        self.ready_at[node] = math.inf
        self._count_start(fact.time)
        self.jobs_submitted += fact.jobs
        if fact.jobs:
            self.jobs.add(cluster)
        else:
            self.jobs_ended(cluster)
        return cluster

    def submit_failed(self, node: int, fact: SubmitFailed) -> None:
        attempt = self.begin_part(node, SUBMITTED)
        attempt.number = self.retries_used.get(node, 0) + 1
        if not fact.bad_dag:
            # As under DAGMan there is no retry, and $RETRY says so.
            self.retries_used[node] = self.specs[node].retries
        attempt.end_part(1 if fact.bad_dag else NOT_SUBMITTED, fact.reason)
        self._job_part_ended(node, attempt)

    def inner_opened(self, node: int, fact: DagOpened) -> None:
        self.begin_part(node, SUBMITTED).inner_id = fact.dag
        self.reset_nodes.discard(node)
        self.opened_nodes.add(node)
        self._count_start(fact.time)

    def inner_closed(self, node: int, fact: DagClosed) -> None:
        attempt = self.attempts.get(node)
        inner = self.inners.pop(node, None)
        if attempt is None or attempt.inner_id != fact.dag:
            return
        self.inner_failures[node] = list(inner.all_failures()) if inner and fact.code else []
        attempt.called_off |= bool(fact.code) and self.stops(node)
        attempt.end_part(fact.code, fact.reason)
        self._job_part_ended(node, attempt)

    def node_done(self, node: int, fact: NodeDone) -> None:
        if self.nodes.states[node] != DONE:
            self._close_attempt(node)
            self.free(self.nodes.succeed(node), fact.time)
            if node == self.final:
                self.call_off_services()

    def node_failed(self, node: int, fact: NodeFailed) -> None:
        if self.nodes.states[node] not in (DONE, FAILED):
            self.failed_parts[node] = self.attempts.get(node, Attempt()).parts
            self._close_attempt(node)
            self.failures[node] = fact
            self.free(self.nodes.fail(node), fact.time)
            if node == self.final:
                self.call_off_services()

    def node_retried(self, node: int, fact: NodeRetried) -> None:
        self._close_attempt(node)
        self.retries_used[node] = self.retries_used.get(node, 0) + 1
        state = PRE if self.specs[node].pre else READY
        self.enter(node, state, fact.delay and fact.time + fact.delay, first=self.settings.retry_first)

    # What the job table tells it

    def count_idle(self, cluster: Cluster, change: int) -> None:
        # A service that cannot start is never given up on, so it must not keep the others from starting.
        if self.specs[cluster.node].kind is Kind.JOB and cluster.node not in self.services:
            if self.idle_jobs >= self.settings.max_idle:
                self.agenda.dags[self] = None
            self.idle_jobs += change

    def set_counted(self, node: int, counted: bool) -> None:
        self.nodes.set_counted(node, counted)
        self.agenda.dags[self] = None

    def job_held(self, node: int) -> None:
        if self.specs[node].hold and not self.stops(node):
            self.hold_scripts_owed.append(node)
            self.agenda.dags[self] = None

    def jobs_ended(self, cluster: Cluster) -> None:
        self.jobs_failed += cluster.failures
        attempt = self.attempts.get(cluster.node)
        if attempt is None or attempt.cluster is not cluster:
            return
        if (job := cluster.first_failure) and cluster.failed:
            attempt.given_up = bool(job.removal and job.removal.give_up)
            attempt.called_off |= job.code == JOB_REMOVED and self.stops(cluster.node)
            error_file = cluster.descriptions[job.process].error if cluster.descriptions else None
            attempt.end_part(job.code, *failure_of(job), error_file or "")
        self._job_part_ended(cluster.node, attempt)

    # Moves that steering uses too

    def enqueue(self, node: int, first: bool = False) -> None:
        """Queue it for the part that its state names."""
        state = self.nodes.states[node]
        self.agenda.dags[self] = None
        if node in self.held_nodes and state != POST:
            self.tickets[node] = None
            self.set_aside.add(node)
            return
        arrival = next(self.agenda.arrivals)
        if state == READY:
            spec = self.specs[node]
            if first or self.settings.order == "depth-first":
                arrival = -arrival
            work = self.work_behind[node] if self.work_behind else None
            ticket = make_ticket(node, spec.priority, arrival, work)
            queue = self.ready_jobs if spec.kind is Kind.JOB else self.ready_others
        else:
            ticket = make_ticket(node, 0, arrival, None)
            queue = self.ready_pre if state == PRE else self.ready_post
        self.tickets[node] = ticket
        queue.push(ticket)

    def call_off(self, node: int, reason: str, *, discard: bool = False) -> None:
        """End whatever it is doing. It goes back to waiting, unless it turns out to have finished."""
        attempt = self.attempts.get(node)
        if attempt is None:
            self.abandon(node)
            return
        attempt.called_off = True
        attempt.discarded |= discard
        if attempt.script_tag:
            self.agenda.script_cancels[attempt.script_tag] = Cancel("local", attempt.script_tag)
        elif inner := self.inners.get(node):
            inner.owe_stop("killed" if self.stop and self.stop.how == "killed" else "removed", reason)
        elif attempt.cluster and attempt.cluster.unfinished:
            self.jobs.doom(attempt.cluster, reason)
        elif discard or node not in self.verdicts_owed:
            self.abandon(node)

    def owe_stop(self, how: StopKind, reason: str, code: int = 1) -> None:
        if all(stop is None or SEVERITY[stop.how] < SEVERITY[how] for stop in (self.stop, self.stop_owed)):
            self.stop_owed = DagStopping(0, self.id, how, reason, code)
            self.agenda.dags[self] = None

    def respecify(self, nodes: Iterable[int], **changes: Any) -> None:
        if self.specs is self.graph.specs:
            self.specs = list(self.specs)
        assert isinstance(self.specs, list)
        changed: dict[NodeSpec, NodeSpec] = {}
        for node in nodes:
            spec = self.specs[node]
            if spec not in changed:
                changed[spec] = spec._replace(**changes)
            self.specs[node] = changed[spec]

    def all_failures(self) -> Iterable[tuple[str, NodeFailed]]:
        """Each failed node by its full name. A failed sub-DAG stands for the nodes that failed inside it."""
        for node, failure in self.failures.items():
            yield from self.inner_failures.get(node) or [(self.path + failure.node, failure)]

    # The way of a node

    def _assign_throttles(self) -> list[Throttle | None] | None:
        categories = {self.specs[node].category for node in self.graph.samples} - {None}
        for name in filter(None, categories - self.throttles.keys()):
            self.throttles[name] = Throttle(name, None)
        return [self.throttles.get(spec.category or "") for spec in self.specs] if categories else None

    def free(self, nodes: Iterable[int], time: float = math.inf) -> None:
        for node in nodes:
            if (node == self.final) == self.winding_up:
                self.ready_at[node] = time
                self.enter(node, PRE if self.specs[node].pre else READY)

    def enter(self, node: int, state: int, not_before: float = 0, *, first: bool = False) -> None:
        attempt = self.attempts.get(node)
        if (attempt and attempt.called_off) or (self.stop and self.stops(node) and state != POST):
            self.abandon(node)
        else:
            self.nodes.move(node, state)
            if not_before:
                self.delay(node, not_before)
            else:
                self.enqueue(node, first)

    def delay(self, node: int, until: float) -> None:
        self.delayed[node] = until
        self.agenda.at(until, partial(self._wake, node, until))
        self.agenda.dags[self] = None

    def postpone(self, node: int, until: float) -> None:
        """It gives up its turn for now. No fact tells of this, so after a restart it is simply asked again."""
        self.tickets[node] = None
        self.enter(node, self.nodes.states[node], until)

    def _wake(self, node: int, due: float) -> None:
        if self.delayed.get(node) == due:
            del self.delayed[node]
            self.enqueue(node)

    def _leave_queues(self, node: int) -> None:
        self.tickets[node] = None
        self.agenda.dags[self] = None
        if self.delayed or self.set_aside or self.verdicts_owed:
            self.delayed.pop(node, None)
            self.set_aside.discard(node)
            self.verdicts_owed.pop(node, None)

    def begin_part(self, node: int, state: int) -> Attempt:
        self._leave_queues(node)
        self.nodes.move(node, state)
        return self.attempts.get(node) or self.attempts.setdefault(node, Attempt())

    def _close_attempt(self, node: int) -> None:
        self._leave_queues(node)
        self.attempts.pop(node, None)

    def abandon(self, node: int) -> None:
        attempt = self.attempts.get(node)
        if self.stop and attempt and attempt.called_off and node not in self.services:
            self.cut_short.add(node)
        self._close_attempt(node)
        self.nodes.move(node, WAITING)
        if not (self.stop or self.winding_up or self.nodes.unmet[node]):
            self.free([node])

    def _count_start(self, time: float) -> None:
        if self.settings.starts_per_second:
            self.next_start = time + 1 / self.settings.starts_per_second

    def _job_part_ended(self, node: int, attempt: Attempt) -> None:
        attempt.job_code = attempt.code
        if self.specs[node].post and not attempt.given_up:
            self.enter(node, POST)
        else:
            self.conclude(node, attempt)

    def conclude(self, node: int, attempt: Attempt) -> None:
        if attempt.discarded or (attempt.called_off and attempt.code):
            self.abandon(node)
        else:
            self.check_abort(node, attempt.code)
            self.verdicts_owed[node] = None
            self.agenda.dags[self] = None

    def check_abort(self, node: int, code: int) -> bool:
        spec = self.specs[node]
        if code != spec.abort_on or code in (NOT_SUBMITTED, JOB_REMOVED):
            return False
        reason = f'node "{self.graph.names[node]}" ended with {code}, its ABORT-DAG-ON value'
        self.owe_stop("aborted", reason, code % 256 if spec.abort_return is None else spec.abort_return)
        return True

    def call_off_services(self) -> None:
        for node in self.services:
            if self.nodes.states[node] in ACTIVE:
                self.call_off(node, "the DAG has ended")
