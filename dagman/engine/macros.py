"""The macros that a DAG gives to scripts (`$RETURN`) and to submit files (`$(RETRY)`)."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dagman.common.problems import Problem, nearest
from dagman.engine.state.dag import COMPLETED, REMOVED, Attempt, DagState, JobState
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, SUBMITTED
from dagman.graph.model import Graph
from dagman.graph.spec import Script

_ANY_SCRIPT: dict[str, Callable[[DagState, int], object]] = {
    "$NODE": lambda dag, node: dag.graph.names[node],
    "$JOB": lambda dag, node: dag.graph.names[node],
    "$RETRY": lambda dag, node: dag.retries_used.get(node, 0),
    "$MAX_RETRIES": lambda dag, node: dag.specs[node].retries,
    "$DAGID": lambda dag, _: dag.id,
    "$DAG_STATUS": lambda dag, _: dag.status_code,
    "$NODE_COUNT": lambda dag, _: dag.nodes.size - len(dag.services),
    "$DONE_COUNT": lambda dag, _: dag.count(DONE),
    "$FAILED_COUNT": lambda dag, _: dag.count(FAILED),
    "$FUTILE_COUNT": lambda dag, _: dag.count(FUTILE),
    "$QUEUED_COUNT": lambda dag, _: dag.count(SUBMITTED),
}

_AFTER_THE_JOB: dict[str, Callable[[Attempt], object]] = {
    "$RETURN": lambda attempt: attempt.job_code,
    "$SUCCESS": lambda attempt: attempt.job_code == 0,
    "$PRE_SCRIPT_RETURN": lambda attempt: attempt.pre_code,
    "$CLUSTERID": lambda attempt: _job_id(attempt)[0],
    "$JOBID": lambda attempt: "{}.{}".format(*_job_id(attempt)),
    "$JOB_COUNT": lambda attempt: len(_jobs(attempt)) or int(bool(attempt.inner_id)),
    "$JOB_ABORT_COUNT": lambda attempt: sum(job.status == REMOVED for job in _jobs(attempt)),
    "$EXIT_CODES": lambda attempt: ",".join(map(str, sorted(set(_exit_codes(attempt))))),
    "$EXIT_CODE_COUNTS": lambda attempt: ",".join(
        f"{code}:{count}" for code, count in sorted(Counter(_exit_codes(attempt)).items())
    ),
    "$EXIT_CODE_LIST": lambda attempt: ",".join(map(str, _exit_codes(attempt))),
}


class SubmitMacros(NamedTuple):
    """A node's macros for its submit file, as they were when it was submitted. The graph's edges never change."""

    graph: Graph
    node: int
    retry: int
    dagmanjobid: int
    dag_status: int
    failed_count: int

    def value(self, name: str) -> str | None:
        if name in ("job", "node_name"):
            return self.graph.names[self.node]
        if name == "dag_parent_names":
            return ",".join(self.graph.names[each] for each in self.graph.parents(self.node))
        is_number = name in ("retry", "dagmanjobid", "dag_status", "failed_count")
        return str(getattr(self, name)) if is_number else None


def script_arguments(dag: DagState, node: int, script: Script) -> list[str]:
    attempt = dag.attempts.get(node) or Attempt()

    def expand(word: str) -> str:
        if macro := _ANY_SCRIPT.get(word.upper()):
            return str(macro(dag, node))
        if job_macro := _AFTER_THE_JOB.get(word.upper()):
            return word if script is dag.specs[node].pre else str(job_macro(attempt))
        return word

    return [expand(word) for word in script.arguments]


def check_script_macros(graph: Graph, *, strict: bool) -> Iterator[Problem]:
    """DAGMan dies on these when the script's turn comes. We know before anything runs."""
    seen: set[tuple[str, str]] = set()
    for node in graph.samples:
        spec = graph.specs[node]
        for kind, script in (("PRE", spec.pre), ("POST", spec.post), ("HOLD", spec.hold)):
            known = _ANY_SCRIPT.keys() if kind == "PRE" else _ANY_SCRIPT.keys() | _AFTER_THE_JOB.keys()
            for word in script.arguments if script and not spec.done else ():
                if word.startswith("$") and word.upper() not in known and (kind, word) not in seen:
                    seen.add((kind, word))
                    message = (
                        f'the {kind} script of "{graph.names[node]}" uses {word}, which has no value there'
                    )
                    yield Problem(message, graph.place(node), _macro_hint(word), warning=not strict)


def _macro_hint(word: str) -> str:
    if word.upper() in _AFTER_THE_JOB:
        return "It is known only after the job: use it in a POST script."
    if guess := nearest(word, [*_ANY_SCRIPT, *_AFTER_THE_JOB]):
        return f"Did you mean {guess}?"
    return "No shell reads these words. With DAGMAN_USE_STRICT = 0 it is passed on as it stands."


def _jobs(attempt: Attempt) -> list[JobState]:
    return attempt.cluster.jobs if attempt.cluster else []


def _exit_codes(attempt: Attempt) -> list[int]:
    if attempt.inner_id or (attempt.cluster and not attempt.cluster.jobs):
        return [attempt.job_code]
    return [job.code for job in _jobs(attempt) if job.status == COMPLETED]


def _job_id(attempt: Attempt) -> tuple[int, int]:
    if attempt.cluster:
        return attempt.cluster.submitted.cluster, max(len(attempt.cluster.jobs) - 1, 0)
    return (attempt.inner_id, 0) if attempt.inner_id else (-1, -1)
