"""`dag why`: the root cause first, then the next step, then the node's attempts."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, TypedDict

from dagman.common.problems import without_passwords
from dagman.common.units import plural, spell_duration
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, WAITING
from dagman.folder.layout import RunFolder
from dagman.journal.attempts import AttemptHistory
from dagman.journal.file import survey
from dagman.journal.past_runs import earlier_attempts
from dagman.journal.resubmit import resubmit_of
from dagman.journal.summary import RunSummary, Unconfirmed
from dagman.views.jobs import command_for
from dagman.views.node_statuses import NodeStatuses
from dagman.views.python_words import wording_for
from dagman.views.replayed import ReplayedRun, replay_for_view
from dagman.views.status import group_subject, headline, next_step, stderr_lines, totals
from dagman.views.unconfirmed import unconfirmed_lines
from dagman.views.why.advice import remedy
from dagman.views.why.attempts import attempt_lines, record_of
from dagman.views.why.tracked import Tracked, tracked, tracked_lines

_URGENCY = (
    "failed", "stopping", "held", "retrying", "ready", "queued", "running", "waiting", "blocked", "done"
)  # fmt: skip
_MOST_OTHERS = 5


class Cause(NamedTuple):
    node: str
    state: str
    reason: str


class Why(TypedDict):
    node: str | None  # None for the run as a whole
    state: str
    answer: str
    next_step: str
    causes: list[dict[str, str]]  # the nodes at the root of it, the most pressing first
    stderr: str
    error_file: str
    command: str | None
    attempts: list[dict[str, Any]]
    tracked: Tracked | None  # of a node that is done
    unconfirmed: list[Unconfirmed]  # the jobs that were told to stop, and may still run


def why_run(summary: RunSummary) -> Why:
    state = summary["state"]
    groups = [group for group in summary["groups"] if group["state"] != "stopping"]
    first = next((group for group in groups if group["state"] not in ("waiting", "blocked")), None)
    provisioning = next((group for group in groups if "PROVISIONER" in group["reason"]), None)
    first = first or provisioning
    troubled = [
        each for each in summary["running"] if each["detail"] and not each["detail"].endswith(" script")
    ]
    if state == "dead":
        answer, first = headline(summary), None
    elif summary["reason"].startswith("aborted") or state in ("stopped", "stopping"):
        answer, first = f"{headline(summary)}: {summary['reason']}", None
    elif summary["unconfirmed"]:
        jobs = plural(len(summary["unconfirmed"]), "job")
        answer, first = f"The order to stop is not confirmed for {jobs}.", None
    elif first:
        answer = f"{group_subject(first)} {_is(first['state'], first['count'])}: {first['reason']}"
    elif troubled:
        answer = _sentence(Cause(troubled[0]["node"], "running", troubled[0]["detail"]))
    elif summary["running"]:
        longest = summary["running"][0]
        length = spell_duration(summary["updated"] - longest["since"])
        answer = f"All is well. {longest['node']} has run longest, for {length}."
    else:
        answer = headline(summary) + (f": {summary['reason']}" if summary["reason"] else "")
    node = first["nodes"][0] if first and first["nodes"] else ""
    advice = remedy(summary, first["state"], first["reason"], node) if first else ""
    return Why(
        node=None,
        state=state,
        answer=answer,
        next_step=_joined(advice, next_step(summary)),
        causes=[
            Cause(name, group["state"], group["reason"])._asdict()
            for group in groups
            for name in group["nodes"][:1]
        ],
        stderr=first.get("stderr", "") if first else "",
        error_file=first.get("error_file", "") if first else "",
        command=None,
        attempts=[],
        tracked=None,
        unconfirmed=summary["unconfirmed"],
    )


def why_node(folder: RunFolder, name: str) -> Why:
    own: list[AttemptHistory] = []
    failures: dict[str, AttemptHistory] = {}

    def keep(attempt: AttemptHistory) -> None:
        if attempt.node == name:
            own.append(attempt)
        if attempt.verdict == "failed":
            failures[attempt.node] = attempt
        elif failures:
            failures.pop(attempt.node, None)

    replayed = replay_for_view(folder, keep)
    own[:0] = earlier_attempts(folder, replayed.run, name)
    summary, place = replayed.summary(), replayed.find(name)
    run_id = replayed.run.started.run_id
    if place:
        cause_of = partial(_cause, replayed, NodeStatuses(replayed))
        itself, causes = cause_of(*place), _causes_of(cause_of, *place)
    else:
        itself = _outside_the_graph(replayed, name, own)
        causes = [itself]
    by_dag = {each.dag: each for each in reversed(failures.values())}
    causes = [_innermost(cause, failures, by_dag) for cause in causes]
    if itself.state == "retrying" and own:
        itself = causes[0] = itself._replace(reason=f"{own[-1].reason}; next comes {itself.reason}")
    root = causes[0]
    failure = failures.get(root.node) if root.state == "failed" else None
    success = next((attempt for attempt in reversed(own) if attempt.verdict == "done"), None)
    stderr = failure.stderr if failure else ""
    if own and itself.state in ("held", "retrying"):
        stderr = next((step.stderr for step in reversed(own[-1].steps) if step.stderr), "")
    return Why(
        node=name,
        state=itself.state,
        answer=_answer(itself, causes, summary, ran=bool(own) and own[-1].run.run_id == run_id),
        next_step=_joined(
            remedy(summary, root.state, root.reason, root.node),
            "" if itself.state == "done" else next_step(summary),
        ),
        causes=[cause._asdict() for cause in causes],
        stderr=stderr,
        error_file=failure.submitted.error if failure and failure.submitted else "",
        command=command_for(replayed.loader, own[-1]) if own else None,
        attempts=list(map(record_of, own)),
        tracked=tracked(folder, replayed.run, name, success) if itself.state == "done" else None,
        unconfirmed=[job for job in summary["unconfirmed"] if f"{job['node']}/".startswith(f"{name}/")],
    )


def why_lines(why: Why, folder: RunFolder, summary: RunSummary | None) -> Iterator[str]:
    """`summary` goes with an answer about the run as a whole."""
    run = survey(folder.journal).last_run
    yield from map(wording_for(resubmit_of(run.started)) if run else str, _explanation(why, summary))
    if why["command"]:
        yield ""
        yield "To repeat it by hand:"
        yield f"  {why['command']}"


def _explanation(why: Why, summary: RunSummary | None) -> Iterator[str]:
    yield why["answer"]
    yield from stderr_lines(why["stderr"], why["error_file"])
    if len(why["unconfirmed"]) > 1 or "may still run" not in why["answer"]:
        yield from unconfirmed_lines(why["unconfirmed"])
    if why["next_step"]:
        yield why["next_step"]
    causes, answer = why["causes"], why["answer"]
    is_told = causes and causes[0]["node"] in answer and causes[0]["reason"].rstrip(".") in answer
    if others := causes[1:] if is_told else causes:
        yield ""
        for cause in others[:_MOST_OTHERS]:
            yield f"Also: {_sentence(Cause(**cause))}"
        if len(others) > _MOST_OTHERS:
            yield f"And {len(others) - _MOST_OTHERS:,} more."
    if summary:
        yield ""
        yield (
            totals(summary)
            if why["answer"].startswith(headline(summary))
            else f"{headline(summary)}. {totals(summary)}."
        )
        if summary["power_cut"]:
            yield summary["power_cut"]
    yield from tracked_lines(why["tracked"])
    yield from attempt_lines(why["attempts"])


def _cause(replayed: ReplayedRun, statuses: NodeStatuses, dag: DagState, node: int) -> Cause:
    word, reason, since = statuses.of(dag, node)
    if word == "running" and since:
        reason = ", ".join(filter(None, [reason, f"for {spell_duration(replayed.now - since)}"]))
    elif since:
        reason += f", in {spell_duration(since - replayed.now)}"
    elif word == "waiting" and dag.stop:
        reason += f" ({dag.stop.reason})"
    return Cause(dag.path + dag.graph.names[node], word, without_passwords(reason))


def _causes_of(cause_of: Callable[[DagState, int], Cause], dag: DagState, node: int) -> list[Cause]:
    """Walk up through the nodes that only wait, and down into running sub-DAGs, to those that do something."""
    found, seen, stack = [], {(dag, node)}, [(dag, node)]
    blocked = dag.nodes.states[node] == FUTILE
    strong_children = cache(lambda owner, parent: set(owner.graph.children(parent)))
    while stack:
        owner, vertex = stack.pop()
        states = owner.nodes.states
        if inner := owner.inners.get(vertex):
            nearer = [(inner, each) for each in range(inner.nodes.size) if inner.nodes.states[each] != DONE]
        elif states[vertex] == FUTILE or (states[vertex] == WAITING and not owner.stop):
            # A failed parent is in the way only of the children that need it to succeed.
            nearer = [
                (owner, each)
                for each in owner.graph.predecessors(vertex)
                if states[each] != DONE and (states[each] != FAILED or vertex in strong_children(owner, each))
            ]
        else:
            nearer = []
        if vertex < owner.nodes.size and (
            not nearer or (states[vertex] == WAITING and vertex in owner.held_nodes)
        ):
            found.append(cause_of(owner, vertex))
        stack += [each for each in reversed(nearer) if each not in seen]
        seen.update(nearer)
    found = [cause for cause in found if not blocked or cause.state == "failed"] or [cause_of(dag, node)]
    return sorted(found, key=lambda cause: _URGENCY.index(cause.state))


def _outside_the_graph(replayed: ReplayedRun, name: str, own: list[AttemptHistory]) -> Cause:
    """A node of a sub-DAG that has closed, or one that only an earlier run had."""
    if not own:
        raise replayed.loader.unknown_node(name)
    last = own[-1]
    if last.verdict in ("done", "failed"):
        return Cause(name, last.verdict, last.reason)
    return Cause(name, "waiting", "its DAG ended first")


def _innermost(cause: Cause, failures: dict[str, AttemptHistory], by_dag: dict[int, AttemptHistory]) -> Cause:
    """A sub-DAG fails because a node in it did."""
    attempt = failures.get(cause.node) if cause.state == "failed" else None
    while attempt and attempt.inner in by_dag:
        attempt = by_dag[attempt.inner]
        cause = Cause(attempt.node, "failed", attempt.reason)
    return cause


def _answer(itself: Cause, causes: list[Cause], summary: RunSummary, *, ran: bool) -> str:
    root = causes[0]
    if summary["state"] == "dead" and itself.state not in ("done", "failed", "blocked"):
        return f"{headline(summary)}. The last that it knew: {_sentence(root)}"
    if itself.state == "done":
        return f"{itself.node} is done" + ("." if ran else ", and was before this run began.")
    if root.node == itself.node:
        return _sentence(root)
    effect = {"failed": "failed", "blocked": "cannot run", "running": "is not done yet"}.get(
        itself.state, "waits"
    )
    others = (
        f", and for {plural(len(causes) - 1, 'other node')}" if len(causes) > 1 and effect == "waits" else ""
    )
    return f"{_sentence(root).rstrip('.')}. So {itself.node} {effect}{f' for it{others}' if effect == 'waits' else ''}."


def _sentence(cause: Cause) -> str:
    return f"{cause.node} {_is(cause.state, 1)}" + (f": {cause.reason}" if cause.reason else "")


def _is(state: str, count: int) -> str:
    if state == "failed":
        return state
    word = "ready, but not started" if state == "ready" else state
    return f"{'is' if count == 1 else 'are'} {word}"


def _joined(*sentences: str) -> str:
    return " ".join(dict.fromkeys(filter(None, sentences)))
