"""What a PRE, POST or HOLD script does to its node."""

from dagman.backend import Ended, Interrupted, Refused, Stopped
from dagman.engine.facts import ScriptKind, ScriptLaunched
from dagman.engine.state import moves
from dagman.engine.state.dag import JOB_SKIPPED, MAX_LOSSES, DagState, ScriptRun
from dagman.engine.state.moves import exit_words
from dagman.engine.state.nodes import POST, PRE, READY

_SCRIPT_DID_NOT_RUN = 127


def script_launched(dag: DagState, node: int, fact: ScriptLaunched) -> None:
    dag.scripts[fact.tag] = ScriptRun(dag, node, fact.kind, fact.time)
    dag.scripts_running[fact.kind] += 1
    if fact.kind != "hold":
        moves.begin_part(dag, node, PRE if fact.kind == "pre" else POST).script_tag = fact.tag
    elif node in dag.hold_scripts_owed:
        dag.hold_scripts_owed.remove(node)


def script_ended(dag: DagState, fact: Ended | Stopped | Refused | Interrupted) -> None:
    _, node, kind, _ = dag.scripts.pop(fact.tag)
    dag.scripts_running[kind] -= 1
    dag.agenda.script_cancels.pop(fact.tag, None)
    dag.agenda.dags[dag] = None
    attempt = dag.attempts.get(node)
    if attempt is None or attempt.script_tag != fact.tag:
        return
    attempt.script_tag = None
    state = dag.nodes.states[node]
    script = dag.specs[node].script(kind)
    attempt.script_losses += isinstance(fact, Interrupted) and fact.how == "lost"
    if isinstance(fact, Interrupted) and attempt.script_losses < MAX_LOSSES:
        moves.enter(dag, node, state)
    elif not isinstance(fact, Ended):
        _script_exited(dag, node, kind, _SCRIPT_DID_NOT_RUN, f"{kind.upper()} script: {fact.reason}", "")
    elif script and fact.code == script.defer_status:
        moves.enter(dag, node, state, not_before=fact.time + script.defer_seconds)
    else:
        reason = f"{kind.upper()} script {script.program if script else ''}: {exit_words(fact.code)}"
        _script_exited(dag, node, kind, fact.code, reason, fact.stderr)


def _script_exited(dag: DagState, node: int, kind: ScriptKind, code: int, reason: str, stderr: str) -> None:
    attempt, spec = dag.attempts[node], dag.specs[node]
    if kind == "post":
        attempt.post_code = code
        attempt.end_part(code, reason, stderr)
        moves.conclude(dag, node, attempt)
        return
    attempt.pre_code = code
    skipped = code == spec.pre_skip
    attempt.end_part(0 if skipped else code, reason, stderr)
    aborts = moves.check_abort(dag, node, attempt.code)
    if not code and not skipped:
        moves.enter(dag, node, READY)
    elif spec.post and dag.settings.always_run_post and not (skipped or aborts):
        attempt.job_code = JOB_SKIPPED
        moves.enter(dag, node, POST)
    else:
        moves.conclude(dag, node, attempt)
