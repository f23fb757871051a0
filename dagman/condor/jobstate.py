"""JOBSTATE_LOG: a line for each step of each node, as Pegasus and its kin read them."""

import os
from collections.abc import Iterator

from dagman.backend import Ended, HeldThere, Refused, ReleasedThere, RequeuedThere, Started, Stopped
from dagman.common.problems import InvalidInput
from dagman.engine import facts
from dagman.engine.facts import Fact
from dagman.engine.state.dag import COMPLETED, Cluster, DagState, JobState, ScriptRun
from dagman.graph.spec import Kind
from dagman.job import NOTHING
from dagman.loading.dags import Loader
from dagman.loading.jobs import Describer, macro_key

_NO_JOB = "0.2147483647"
_TAIL_BYTES = 1 << 16


class JobstateLog:
    def __init__(self, dag: DagState, path: str, loader: Loader) -> None:
        self._dag = dag
        self._describer = Describer(loader, "", lambda _: None, run_programs=False)
        self.path = path
        self._last_number = _last_number(path)
        self._numbers: dict[int, int] = {}  # of the attempts under way, by node
        self._job_ids: dict[int, str] = {}
        self._tags: dict[int, str] = {}

    def go_on_from(self, earlier: "JobstateLog") -> None:
        """That of the same DAG before a reload."""
        names, index = earlier._dag.graph.names, self._dag.graph.index
        same = {node: index[names[node]] for node in earlier._numbers if names[node] in index}
        self._numbers = {same[node]: earlier._numbers[node] for node in same}
        self._tags = {same[node]: earlier._tags[node] for node in same}
        self._job_ids = {same[node]: job_id for node, job_id in earlier._job_ids.items() if node in same}

    def internal(self, time: float, words: str) -> str:
        return f"{int(time)} INTERNAL *** {words} ***\n"

    def lines(self, node: int, fact: Fact, subject: object) -> Iterator[str]:
        for event, value in self._steps(node, fact, subject):
            if node not in self._numbers:
                self._numbers[node] = self._last_number = self._last_number + 1
                self._tags[node] = self._tag(node)
            name, tag, number = self._dag.graph.names[node], self._tags[node], self._numbers[node]
            yield f"{int(fact.time)} {name} {event} {value} {tag} - {number}\n"
        if isinstance(fact, facts.NodeDone | facts.NodeFailed | facts.NodeRetried):
            self._numbers.pop(node, None)
            self._job_ids.pop(node, None)
            self._tags.pop(node, None)

    def _tag(self, node: int) -> str:
        """The command that +job_tag_name names, or else Pegasus's site. Even a PRE script's lines carry it."""
        if self._dag.specs[node].kind is not Kind.JOB:
            return "-"
        try:
            jobs = self._describer.jobs(self._dag, node, 0)
            commands = jobs[0].commands if jobs else NOTHING
            name = commands.get("my.job_tag_name", "+pegasus_site").strip('"')
            return "_".join(commands.get(macro_key(name), "").strip('"').split()) or "-"
        except InvalidInput:
            return "-"

    def _steps(self, node: int, fact: Fact, subject: object) -> Iterator[tuple[str, object]]:
        if isinstance(fact, facts.DagOpened):
            self._job_ids[node] = f"{fact.dag}.0"
            yield from ((event, f"{fact.dag}.0") for event in ("SUBMIT", "EXECUTE"))
        elif isinstance(fact, facts.DagClosed):
            yield from (("JOB_TERMINATED", f"{fact.dag}.0"), _outcome(fact.code))
        elif isinstance(subject, ScriptRun):
            yield from self._script_steps(subject, fact)
        elif isinstance(subject, JobState):
            yield from _job_steps(subject, fact)
        elif isinstance(subject, Cluster) and subject.jobs:
            ids = [f"{subject.submitted.cluster}.{job.process}" for job in subject.jobs if not job.finished]
            self._job_ids[node] = ids[0]
            yield from (("SUBMIT", each) for each in ids)
        elif isinstance(fact, facts.SubmitFailed):
            yield "SUBMIT_FAILURE", "-"
        elif (
            isinstance(fact, facts.Submitted | facts.NodeDone)
            and self._dag.specs[node].noop
            and node not in self._job_ids
        ):
            self._job_ids[node] = _NO_JOB
            yield from (("SUBMIT", _NO_JOB), ("JOB_TERMINATED", _NO_JOB), _outcome(0))

    def _script_steps(self, script: ScriptRun, fact: Fact) -> Iterator[tuple[str, object]]:
        if script.kind == "hold":
            return
        kind = script.kind.upper()
        job_id = self._job_ids.get(script.node, "-")
        if isinstance(fact, facts.ScriptLaunched):
            yield f"{kind}_SCRIPT_STARTED", job_id
        elif isinstance(fact, Ended | Stopped | Refused) and script.node not in self._dag.delayed:
            code = fact.code if isinstance(fact, Ended) else 1
            if script.kind == "post":
                yield "POST_SCRIPT_TERMINATED", job_id
            yield f"{kind}_SCRIPT_{'FAILURE' if code else 'SUCCESS'}", job_id
            if script.kind == "pre" and code == self._dag.specs[script.node].pre_skip:
                self._job_ids[script.node] = _NO_JOB
                yield "PRESKIP", _NO_JOB


def _job_steps(job: JobState, fact: Fact) -> Iterator[tuple[str, object]]:
    cluster = job.cluster
    job_id = f"{cluster.submitted.cluster}.{job.process}"
    if job.finished:
        yield "JOB_TERMINATED" if job.status == COMPLETED else "JOB_ABORTED", job_id
        if not cluster.unfinished:
            yield _outcome(cluster.first_failure.code if cluster.first_failure and cluster.failed else 0)
    elif isinstance(fact, Started):
        yield "EXECUTE", job_id
    elif isinstance(fact, facts.JobHeld | HeldThere) and job.hold is fact:  # not its confirmation
        yield "JOB_HELD", job_id
    elif isinstance(fact, facts.JobReleased | ReleasedThere):
        yield "JOB_RELEASED", job_id
    elif isinstance(fact, facts.JobRequeued | RequeuedThere):
        yield "JOB_EVICTED", job_id


def _outcome(code: int) -> tuple[str, int]:
    return "JOB_FAILURE" if code else "JOB_SUCCESS", code


def _last_number(path: str) -> int:
    """Attempts are numbered on from where an earlier run stopped."""
    if not os.path.isfile(path):
        return 0
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            rows = [line.split() for line in file]
    except OSError:
        return 0
    return max((int(row[6]) for row in rows if len(row) == 7 and row[6].isdigit()), default=0)
