"""The journal as a list of attempts: what ran for a node, where, for how long, and how it ended.

This needs no DAG file, so it stays true whatever is edited or deleted later.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from dagman import backend
from dagman.common.problems import without_passwords
from dagman.engine import facts
from dagman.engine.facts import Fact
from dagman.engine.state.moves import exit_words
from dagman.job import Resources

Part = Literal["pre", "job", "subdag", "post", "hold"]
# stopped: it could not start or broke a limit. The rest are as in the backend's events.
Outcome = Literal["", "succeeded", "failed", "stopped", "refused", "evicted", "lost", "cancelled", "unsent"]
Verdict = Literal["done", "failed", "retried", "unfinished"]


@dataclass(slots=True)
class Step:
    """One launch of a job or script, or one run of a sub-DAG. A time of 0 has not come."""

    part: Part
    tag: str
    backend: str
    queued: float
    started: float = 0
    ended: float = 0
    process: int = 0
    cpus: int = 0  # as asked for, like the memory
    memory_mib: int = 0
    host: str = ""
    backend_id: str = ""
    outcome: Outcome = ""
    code: int = 0
    reason: str = ""
    stderr: str = ""
    cpu_seconds: float = 0
    peak_memory_kib: int = 0
    bytes_moved: int = 0
    packed: bool = False  # it ran in an allocation, which `backend_id` names
    checkpointed: float = 0  # when it last saved its work
    suspended: float = 0  # since when it stands still, or did at its end
    suspended_seconds: float = 0  # before that

    def seconds(self, now: float) -> float:
        """For how long it really ran."""
        return (
            max((self.suspended or self.ended or now) - self.started - self.suspended_seconds, 0)
            if self.started
            else 0
        )

    def seconds_suspended(self, now: float) -> float:
        return self.suspended_seconds + (
            max((self.ended or now) - self.suspended, 0) if self.suspended else 0
        )


@dataclass(slots=True)
class AttemptHistory:
    node: str  # in full: OUTER/INNER
    dag: int
    run: facts.RunStarted
    number: int  # within its run
    began: float
    ended: float = 0
    verdict: Verdict = "unfinished"
    reason: str = ""
    stderr: str = ""
    submitted: facts.Submitted | None = None
    inner: int = 0  # the id of the sub-DAG that it ran
    steps: list[Step] = field(default_factory=list)
    notes: tuple[tuple[float, str], ...] = ()  # holds, releases and removals


def attempts_in(journal: Iterable[Fact]) -> Iterator[AttemptHistory]:
    """Each as it ends, and at the end of each run those that did not."""
    over: list[AttemptHistory] = []
    fold = AttemptFold(over.append)
    for fact in journal:
        fold.note(fact)
        if over:
            yield from over
            over.clear()
    yield from fold.open.values()


class AttemptFold:
    """Takes the facts of any number of runs, and keeps only the attempts that are under way."""

    def __init__(self, on_end: Callable[[AttemptHistory], object]) -> None:
        self.open: dict[tuple[int, str], AttemptHistory] = {}
        self._on_end = on_end
        self._run = facts.RunStarted(0, 0, "", "", {})
        self._manager_host = ""
        self._paths: dict[int, str] = {}
        self._numbers: dict[tuple[int, str], int] = {}
        self._clusters: dict[int, AttemptHistory] = {}
        self._live: dict[str, tuple[AttemptHistory, Step]] = {}
        self._jobs_out: set[str] = set()  # as CLUSTER.PROCESS
        self._raised_memory: dict[tuple[int, int], int] = {}
        self._allocation_ids: set[tuple[str, str]] = set()  # each with its backend
        self._handlers: dict[type, Callable[[Any], None]] = {
            facts.RunStarted: self._run_started,
            facts.ManagerStarted: self._manager_started,
            facts.ClockStepped: self._clock_stepped,
            facts.DagOpened: self._dag_opened,
            facts.DagClosed: self._dag_closed,
            facts.ScriptLaunched: self._script_launched,
            facts.Submitted: self._submitted,
            facts.Launched: self._launched,
            backend.Started: self._started,
            backend.Waiting: self._waiting,
            backend.Checkpointed: self._checkpointed,
            backend.Suspended: self._suspended,
            backend.AllocationChanged: lambda fact: self._allocation_ids.add((fact.backend, fact.backend_id)),
            **dict.fromkeys((facts.NodeDone, facts.NodeFailed, facts.NodeRetried), self._judged),
            **dict.fromkeys(_JOB_WORDS, self._job_changed),
            **dict.fromkeys((backend.HeldThere, backend.RequeuedThere), self._sent_back),
            **dict.fromkeys(
                (backend.Ended, backend.Stopped, backend.Interrupted, backend.Refused), self._launch_ended
            ),
        }

    def note(self, fact: Fact) -> None:
        if handler := self._handlers.get(type(fact)):
            handler(fact)

    def _run_started(self, fact: facts.RunStarted) -> None:
        for attempt in self.open.values():
            self._on_end(attempt)
        self._run = fact
        for table in (self.open, self._paths, self._numbers, self._clusters, self._live, self._raised_memory):
            table.clear()
        self._jobs_out.clear()
        self._allocation_ids.clear()

    def _manager_started(self, fact: facts.ManagerStarted) -> None:
        self._manager_host = fact.host

    def _clock_stepped(self, fact: facts.ClockStepped) -> None:
        """Move what is under way to the new clock, so that durations stay right. Other hosts have their own."""

        def moved(time: float) -> float:
            return time and time + fact.seconds

        for attempt in self.open.values():
            attempt.began = moved(attempt.began)
            attempt.notes = tuple((moved(time), text) for time, text in attempt.notes)
            if attempt.submitted:
                attempt.submitted = attempt.submitted._replace(time=moved(attempt.submitted.time))
            for step in attempt.steps:
                if step.host in ("", self._manager_host):
                    step.queued, step.started, step.ended, step.checkpointed, step.suspended = map(
                        moved, (step.queued, step.started, step.ended, step.checkpointed, step.suspended)
                    )

    def _attempt(self, dag: int, node: str, time: float, *, starting: bool = False) -> AttemptHistory:
        key = dag, node
        attempt = self.open.get(key)
        if attempt and starting and (attempt.submitted or attempt.inner):
            self._end(key, time)  # it was called off, and begins again
            attempt = None
        if attempt is None:
            name = self._paths.get(dag, "") + node
            attempt = self.open[key] = AttemptHistory(
                name, dag, self._run, self._numbers.get(key, 0) + 1, time
            )
        return attempt

    def _end(self, key: tuple[int, str], time: float) -> None:
        attempt = self.open.pop(key)
        attempt.ended = time
        if attempt.verdict != "done":
            self._numbers[key] = attempt.number
        if attempt.submitted:
            self._clusters.pop(attempt.submitted.cluster, None)
        self._on_end(attempt)

    def _begin(self, attempt: AttemptHistory, step: Step) -> None:
        attempt.steps.append(step)
        self._live[step.tag] = attempt, step
        self._jobs_out.add(step.tag.rpartition(".")[0])

    def _dag_opened(self, fact: facts.DagOpened) -> None:
        if fact.parent:
            attempt = self._attempt(fact.parent, fact.node, fact.time, starting=True)
            attempt.inner, self._paths[fact.dag] = fact.dag, f"{attempt.node}/"
            self._begin(attempt, Step("subdag", str(fact.dag), "", fact.time, fact.time))

    def _dag_closed(self, fact: facts.DagClosed) -> None:
        self._launch_ended(backend.Ended(fact.time, str(fact.dag), fact.code, reason=fact.reason))

    def _script_launched(self, fact: facts.ScriptLaunched) -> None:
        attempt = self._attempt(fact.dag, fact.node, fact.time, starting=fact.kind == "pre")
        self._begin(attempt, Step(fact.kind, fact.tag, "local", fact.time, fact.time))

    def _submitted(self, fact: facts.Submitted) -> None:
        attempt = self._clusters[fact.cluster] = self._attempt(fact.dag, fact.node, fact.time, starting=True)
        attempt.submitted = fact

    def _launched(self, fact: facts.Launched) -> None:
        cluster, process, launch = map(int, fact.tag.split("."))
        if (attempt := self._clusters.get(cluster)) and (submitted := attempt.submitted):
            asked = Resources(*submitted.requests)
            memory_mib = self._raised_memory.get((cluster, process), asked.memory_mib)
            queued = submitted.time if launch == 1 else fact.time
            self._begin(
                attempt, Step("job", fact.tag, fact.backend, queued, 0, 0, process, asked.cpus, memory_mib)
            )

    def _started(self, fact: backend.Started) -> None:
        if live := self._live.get(fact.tag):
            step = live[1]
            step.started, step.host = fact.time, fact.host
            step.backend_id = fact.backend_id or step.backend_id
            step.packed = bool(step.backend_id) and (step.backend, step.backend_id) in self._allocation_ids

    def _waiting(self, fact: backend.Waiting) -> None:
        if fact.backend_id and (live := self._live.get(fact.tag)):
            live[1].backend_id = fact.backend_id

    def _checkpointed(self, fact: backend.Checkpointed) -> None:
        if live := self._live.get(fact.tag):
            live[1].checkpointed = fact.time

    def _suspended(self, fact: backend.Suspended) -> None:
        if live := self._live.get(fact.tag):
            live[1].suspended, live[1].suspended_seconds = fact.time if fact.reason else 0, fact.seconds

    def _launch_ended(
        self, fact: backend.Ended | backend.Stopped | backend.Interrupted | backend.Refused
    ) -> None:
        if not (live := self._live.pop(fact.tag, None)):
            return
        step = live[1]
        self._jobs_out.discard(step.tag.rpartition(".")[0])
        step.ended, step.reason = fact.time, without_passwords(fact.reason)
        if isinstance(fact, backend.Interrupted):
            step.outcome = fact.how
        elif isinstance(fact, backend.Refused):
            step.outcome = "refused"
        else:
            step.code, step.peak_memory_kib = fact.code, fact.peak_memory_kib
            step.stderr = without_passwords(fact.stderr)
            if isinstance(fact, backend.Stopped):
                step.outcome = "stopped"
            else:
                step.outcome = "failed" if fact.code else "succeeded"
                step.reason = step.reason or exit_words(fact.code)
                step.cpu_seconds, step.bytes_moved = fact.cpu_seconds, fact.bytes_moved

    def _sent_back(self, fact: backend.HeldThere | backend.RequeuedThere) -> None:
        """A backend that applies policy keeps the tag, but its next start is a step of its own."""
        if not (live := self._live.get(fact.tag)):
            return
        attempt, step = live
        if isinstance(fact, backend.HeldThere):
            by_user = fact.code == backend.HoldCode.USER_REQUEST
            self._launch_ended(
                backend.Interrupted(fact.time, fact.tag, "cancelled", fact.reason)
                if by_user
                else backend.Stopped(fact.time, fact.tag, fact.code, fact.reason)
            )
        else:
            self._launch_ended(backend.Interrupted(fact.time, fact.tag, "evicted", fact.reason))
        asked = (step.process, step.cpus, step.memory_mib)
        self._begin(
            attempt, Step("job", step.tag, step.backend, fact.time, 0, 0, *asked, "", step.backend_id)
        )

    def _job_changed(
        self, fact: facts.JobHeld | facts.JobReleased | facts.JobRequeued | facts.JobRemoved
    ) -> None:
        if attempt := self._clusters.get(fact.cluster):
            word = _JOB_WORDS[type(fact)]
            if word in ("held", "removed") and f"{fact.cluster}.{fact.process}" in self._jobs_out:
                word = f"to be {word}"  # the end of its launch tells when it was
            attempt.notes += ((fact.time, f"{word}: {without_passwords(fact.reason)}"),)
        if isinstance(fact, facts.JobRequeued) and fact.memory_mib:
            self._raised_memory[fact.cluster, fact.process] = fact.memory_mib

    def _judged(self, fact: facts.NodeDone | facts.NodeFailed | facts.NodeRetried) -> None:
        if type(fact) is facts.NodeDone and fact.kept:
            return
        attempt = self._attempt(fact.dag, fact.node, fact.time)
        if isinstance(fact, facts.NodeDone):
            attempt.verdict = "done"
        else:
            attempt.verdict = "failed" if isinstance(fact, facts.NodeFailed) else "retried"
            attempt.reason = without_passwords(fact.reason)
            if isinstance(fact, facts.NodeFailed):
                attempt.stderr = without_passwords(fact.stderr)
        self._end((fact.dag, fact.node), fact.time)


_JOB_WORDS: dict[type, str] = {
    facts.JobHeld: "held",
    facts.JobReleased: "released",
    facts.JobRequeued: "queued again",
    facts.JobRemoved: "removed",
}
