"""What a run does about the results of earlier ones: go on, redo what has changed, ask, or do nothing."""

import time
from collections.abc import Iterable, Iterator, Sequence

from dagman.common.problems import Declined
from dagman.common.units import plural
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.engine.state.dag import HELD, DagState
from dagman.engine.state.nodes import ACTIVE, DONE, FAILED, WAITING
from dagman.folder.layout import shown, typed
from dagman.results.comparing.assessment import Assessment, Assessor, Finding, Start
from dagman.results.comparing.changes import UNREADABLE
from dagman.results.planning.plan import TOLERATED, Mode, Plan, bound_to_fail, make_plan, plan_from
from dagman.results.planning.preview import (
    assess_open_dags,
    has_other_work,
    needs_answer,
    stated_mode,
    usual_mode,
)
from dagman.results.recording.recorder import Recorder
from dagman.run.watcher import Watcher

_MOST_LISTED = 20
_FLAGS = (
    "Add --redo-changed to run them and their descendants again, or --keep-finished to take them as they are."
)


def decide(assessor: Assessor, start: Start, watcher: Watcher) -> Plan:
    """Raises `Declined` if an answer is needed and none is given."""
    mode = stated_mode(start.dag, assessor.loader.options)
    if mode is None and start.assessment and needs_answer(start):
        mode = _ask_after_failure(start.assessment.findings, watcher)
    plan = make_plan(assessor, start, mode or usual_mode(start))
    if mode is None and start.had_finished and watcher.can_ask:
        discarded = sum(map(assessor.history.stands, plan.reasons)) - len(start.dag.graph.special)
        if plan.has_work and (plan.dropped or plan.may_stay):
            question = f"Run them, and replace up to {plural(max(discarded, 1), 'finished result')}?"
            answer = watcher.ask(
                _listed(plan.reasons.items()),
                question,
                {"y": "yes", "k": "keep the finished ones", "n": "no"},
            )
            if answer == "n":
                raise Declined("Nothing was run.")
            plan = make_plan(assessor, start, "keep") if answer == "k" else plan
    elif (
        mode is None
        and start.had_finished
        and start.assessment
        and (failing := bound_to_fail(start.assessment, plan))
    ):
        raise _cannot_run_again(start.dag, failing)
    return plan


def _cannot_run_again(dag: DagState, failing: Sequence[tuple[str, str]]) -> Declined:
    lines = [f"error: {plural(len(failing), 'finished node')} cannot run again:", *_listed(failing)]
    if any(why == UNREADABLE for _, why in failing):
        lines.append(
            f'"dag check {typed(dag.dag.files[0])}" says why. Submit from the same folder as last time.'
        )
    lines.append(
        "Nothing was run, so the results are still there. Mend the files, or add --keep-finished to take all "
        "finished nodes as they are, or --redo-changed to run them anyway."
    )
    return Declined("\n".join(lines))


def announce(start: Start, plan: Plan, watcher: Watcher) -> None:
    if start.assessment is None:
        return
    if plan.mode in ("redo", "update") and (start.had_finished or start.assessment.changed):
        for line in _listed((plan.reasons | plan.unknown).items()):
            watcher.said(line)
        if current := len(plan.done):
            watcher.said(f"{plural(current, 'other node')} {'is' if current == 1 else 'are'} current.")
    for line in remarks(start.assessment.findings, plan.mode):
        watcher.said(line)


def remarks(findings: Sequence[Finding], mode: Mode) -> list[str]:
    """On the changes that a run leaves as they are."""
    kept = [
        (each.name, each.change) for each in findings if each.change and each.change.kind in TOLERATED[mode]
    ]
    unsure = [(name, change.why) for name, change in kept if change.kind in ("unchecked", "unknown")]
    lines, changed = _listed(unsure), len(kept) - len(unsure)
    if changed and mode == "keep":
        lines.append(
            f"{plural(changed, 'finished node')} changed, and {_count_as(changed)} current from now on."
        )
    elif changed:
        # A data file that a command only names counts as a program too, which its user would not guess.
        example = next((f" ({name}: {change.why})" for name, change in kept if change.kind == "program"), "")
        lines.append(
            f"{plural(changed, 'finished node')} ran an older program{example}. "
            "--redo-changed would run such nodes again."
        )
    return lines


def nothing_to_do(start: Start, plan: Plan, ended: float) -> Declined:
    assert start.assessment
    file, when = start.dag.dag.files[0], time.strftime("%Y-%m-%d %H:%M", time.localtime(ended))
    if plan.unknown:
        headline = (
            f"{shown(file)} finished on {when}, but {plural(len(plan.unknown), 'node')} may have changed:"
        )
        return Declined("\n".join([headline, *_listed(plan.unknown.items()), f"Nothing was run. {_FLAGS}"]))
    if start.targets:
        return Declined(
            "All that --only needs is done and current, so nothing is left to run. -force repeats it."
        )
    lines = [
        f"{shown(file)} finished on {when}, and nothing is left to run.",
        *remarks(start.assessment.findings, plan.mode),
        f'To repeat all of it, add -force. To repeat a part, first name its nodes: "dag rerun {typed(file)} NODE".',
    ]
    return Declined("\n".join(lines))


def recheck_crashed_run(engine: Engine, recorder: Recorder, watcher: Watcher) -> list[facts.Fact]:
    """The same rule for a run whose manager died. Returns the facts that make nodes run again."""
    assessor, resets = recorder.assessor, list[facts.Fact]()
    assert engine.root
    mode = stated_mode(engine.root, assessor.loader.options)
    assessments = assess_open_dags(assessor, engine.dags.values())
    findings = [each for assessment in assessments for each in assessment.findings]
    if mode is None:
        begun = [each for found in assessments for each in _begun_with_other_work(found, recorder)]
        if has_other_work(findings) or begun:
            mode = _ask_after_failure(findings + begun, watcher, " Its jobs go on meanwhile.")
    if mode == "redo":
        recorder.mode = mode
    for found in assessments:
        plan = plan_from(assessor, found, mode or "go on", [])
        if found.dag is engine.root:
            watcher.planned(plan)
        if plan.mode == "redo" and (nodes := _to_reset(found, plan, recorder)):
            resets.append(facts.NodesReset(time.time(), found.dag.id, nodes, if_changed=True))
        recorder.follow(plan)
    for line in remarks(findings, mode or "go on"):
        watcher.said(line)
    return resets


def _begun_with_other_work(found: Assessment, recorder: Recorder) -> Iterator[Finding]:
    """Their jobs may have ended since the manager died, and would pass for the work that is now asked for."""
    dag = found.dag
    for node, attempt in dag.attempts.items():
        began = recorder.history.attempt(dag.path + dag.graph.names[node])
        cluster = attempt.cluster
        # A held job is read again when it is released, and a description that cannot be read is told of then.
        is_out = cluster and (
            not cluster.unfinished or any(job.tag and job.status != HELD for job in cluster.jobs)
        )
        if began and is_out and node in found.unfinished:
            change = recorder.changes.under_job(dag, node, began)
            if change and change.kind == "work" and not change.would_fail:
                yield Finding(dag, node, change)


def _to_reset(found: Assessment, plan: Plan, recorder: Recorder) -> list[str]:
    dag: DagState = found.dag
    retries_failures = recorder.assessor.loader.options.by_records

    def is_outdated(node: int) -> bool:
        state = dag.nodes.states[node]
        if state == WAITING or node in dag.graph.special:
            return False
        if (
            state == DONE
            or node in plan.has_running_parent
            or dag.path + dag.graph.names[node] in plan.dropped
        ):
            return True
        if state in ACTIVE:
            # A job that the first release started has no record to compare with.
            is_recorded = node in dag.attempts and recorder.history.attempt(dag.path + dag.graph.names[node])
            return bool(is_recorded) and recorder.changes.outdate_attempt(dag, node, recorder.mode)
        return state == FAILED and retries_failures

    names = (name.removeprefix(dag.path) for name in plan.reasons)
    return [name for name in names if is_outdated(dag.graph.index[name])]


def _ask_after_failure(findings: Sequence[Finding], watcher: Watcher, meanwhile: str = "") -> Mode:
    changed = [
        (each.name, each.change.why) for each in findings if each.change and each.change.kind == "work"
    ]
    headline = f"{plural(len(changed), 'node')} changed after running:"
    if not watcher.can_ask:
        raise Declined(
            "\n".join([f"error: {headline}", *_listed(changed), f"Nothing was run.{meanwhile} {_FLAGS}"])
        )
    choices = {"r": "redo them and their descendants", "k": "keep them", "n": "run nothing"}
    answer = watcher.ask([headline, *_listed(changed)], "What is to become of them?", choices)
    if answer == "n":
        raise Declined(f"Nothing was run.{meanwhile}")
    return "redo" if answer == "r" else "keep"


def _listed(reasons: Iterable[tuple[str, str]]) -> list[str]:
    lines = [f"  {name}: {why}" for name, why in reasons]
    more = [f'  and {len(lines) - _MOST_LISTED:,} more, which "dag submit --dry-run --json" lists']
    return lines if len(lines) <= _MOST_LISTED + 1 else lines[:_MOST_LISTED] + more


def _count_as(number: int) -> str:
    return "counts as" if number == 1 else "count as"
