"""Decisions about a DAG's nodes: verdicts, then what may start, then whether the DAG is over."""

from functools import partial

from dagman.common.back_off import back_off
from dagman.engine.actions import Action, Close, Submit
from dagman.engine.facts import (
    DagProvisioned,
    DagStopping,
    DagWindingUp,
    NodeDone,
    NodeFailed,
    NodeRetried,
    ScriptKind,
    ScriptLaunched,
    Submitted,
)
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import ACTIVE, DONE, FAILED, POST, PRE, READY, SUBMITTED
from dagman.engine.state.ready import node_of

_LONGEST_RETRY_DELAY = 3600
_PROVISIONING_COMPLETE = "2"


def plan(dag: DagState, now: float, script_number: int, paused: bool) -> Action | None:
    """The next thing that this DAG needs. It is asked again until it needs nothing."""
    if dag.verdicts_owed:
        return _verdict(dag, next(iter(dag.verdicts_owed)), now)
    if dag.stop_owed:
        return dag.stop_owed._replace(time=now)
    may_start = not paused and (not dag.halted or dag.winding_up)
    counts = dag.nodes.counts
    if (counts[PRE] or counts[POST] or dag.hold_scripts_owed) and (script := _next_script(dag, may_start)):
        return ScriptLaunched(now, dag.id, dag.graph.names[script[0]], script[1], f"s{script_number}")
    if not (dag.provisioned or dag.stop) and (verdict := _provisioning(dag, now)):
        return verdict
    if counts[READY] and may_start and (start := _next_start(dag, now)):
        return start
    if counts[SUBMITTED] and not dag.services:
        return None
    return _ending(dag, now)


def _verdict(dag: DagState, node: int, now: float) -> Action:
    attempt, spec, name = dag.attempts[node], dag.specs[node], dag.graph.names[node]
    if not attempt.code:
        return NodeDone(now, dag.id, name)
    used = dag.retries_used.get(node, 0)
    ending = dag.stop or dag.stop_owed or dag.winding_up
    retryable = not attempt.given_up and attempt.code != spec.unless_exit
    if used < spec.retries and retryable and not ending:
        first_delay = dag.settings.retry_delay
        delay = back_off(first_delay, used, max(first_delay, _LONGEST_RETRY_DELAY))
        return NodeRetried(now, dag.id, name, attempt.code, attempt.reason, delay)
    details = (attempt.stderr, attempt.error_file, attempt.given_up)
    return NodeFailed(now, dag.id, name, attempt.code, attempt.reason, attempt.number or used + 1, *details)


def _next_script(dag: DagState, may_start: bool) -> tuple[int, ScriptKind] | None:
    running, settings = dag.scripts_running, dag.settings
    if _has_room(running["post"], settings.max_post) and (key := dag.ready_post.peek()):
        return node_of(key), "post"
    if may_start and _has_room(running["pre"], settings.max_pre) and (key := dag.ready_pre.peek()):
        return node_of(key), "pre"
    if dag.hold_scripts_owed and _has_room(running["hold"], settings.max_hold_scripts):
        return dag.hold_scripts_owed[0], "hold"
    return None


def _has_room(used: int, limit: int) -> bool:
    return not limit or used < limit


def _next_start(dag: DagState, now: float) -> Action | None:
    if dag.max_jobs and dag.is_at_max_jobs:
        return None
    key = dag.ready_jobs.peek() if _has_room(dag.idle_jobs, dag.settings.max_idle) else None
    if dag.ready_others.heap and (other := dag.ready_others.peek()) and (key is None or other < key):
        key = other
    if key is None:
        return None
    if now < dag.next_start:
        dag.agenda.at(dag.next_start, partial(dag.agenda.dags.setdefault, dag, None))
        return None
    node = node_of(key)
    spec = dag.specs[node]
    if not spec.noop:
        return Submit(dag, node)
    if spec.post or spec.abort_on is not None:
        return Submitted(now, dag.id, dag.graph.names[node], cluster=0, jobs=0)
    return NodeDone(now, dag.id, dag.graph.names[node], False, False, not spec.pre)


def _provisioning(dag: DagState, now: float) -> Action | None:
    assert dag.provisioner is not None
    if dag.nodes.states[dag.provisioner] not in ACTIVE:
        name = dag.graph.names[dag.provisioner]
        reason = f'the PROVISIONER node "{name}" ended before its job had ProvisionerState = 2'
        return DagStopping(now, dag.id, "killed", reason)
    attempt = dag.attempts.get(dag.provisioner)
    if attempt and attempt.cluster and attempt.cluster.descriptions:
        stated = {**attempt.cluster.descriptions[0].attributes, **attempt.cluster.jobs[0].chirped}
        attributes = {name.lower(): text.strip() for name, text in stated.items()}
        if attributes.get("provisionerstate") == _PROVISIONING_COMPLETE:
            return DagProvisioned(now, dag.id)
    return None


def _ending(dag: DagState, now: float) -> Action | None:
    if dag.winding_up:
        return None if dag.scripts or any(dag.nodes.counts[state] for state in ACTIVE) else close(dag)
    if not dag.count(*ACTIVE):
        return DagWindingUp(now, dag.id)
    if dag.halted and not (dag.stop or dag.scripts or dag.count(SUBMITTED, POST)):
        return DagStopping(now, dag.id, "halted", "its halt file is there, and nothing runs any more")
    return None


def close(dag: DagState) -> Close:
    """How the DAG ends, if its FINAL node does no more than it has."""
    stop, final = dag.stop, dag.final
    final_done = final is not None and dag.nodes.states[final] == DONE
    left = dag.nodes.size - len(dag.services) - dag.count(DONE) - (final is not None and not final_done)
    left -= dag.count_left_out()
    aborted = stop is not None and stop.how == "aborted"
    code = stop.code if stop and aborted else int(left > 0)
    rescue = code != 0
    if final_done:
        # The FINAL node has the last word, but cannot turn work that was cut short into a success.
        cut_short = (stop is not None and stop.how not in ("aborted", "halted")) or any(
            failure.held for failure in dag.failures.values()
        )
        code = code if cut_short else 0
    elif final is not None and dag.winding_up:
        code, rescue = 1, True
    return Close(dag, code, _why(dag) if code or rescue or aborted else "", rescue)


def _why(dag: DagState) -> str:
    if dag.stop:
        return f"{dag.stop.how}: {dag.stop.reason}" if dag.stop.how == "aborted" else dag.stop.reason
    for name, failure in dag.all_failures():
        others = dag.count(FAILED) - 1
        return f"{name} failed: {failure.reason}" + (f" (and {others} more)" if others > 0 else "")
    return "some nodes did not run"
