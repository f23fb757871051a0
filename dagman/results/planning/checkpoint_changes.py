"""Whether a checkpoint that an earlier run has left was made from what its node would read now."""

from dagman.engine.state.dag import DagState
from dagman.results.comparing.assessment import Assessor
from dagman.results.comparing.parents import NewerParents
from dagman.results.records.record import Result, is_remote


def change_since_checkpoint(
    assessor: Assessor, dag: DagState, node: int, attempt: Result, kept_at: int
) -> str:
    """Apart from its parameters. `attempt` saved the checkpoint, which was kept at that place in the journal.

    Nothing is tolerated, unlike for a result, since a job would mix its old state with the new files."""
    observer, history = assessor.observer, assessor.history
    for role, stamps in (("input", attempt.inputs), ("program", attempt.programs)):
        for key, then in stamps.items():
            if not is_remote(key):
                now = observer.stamper.glance(key)
                if not observer.stamper.is_same_input(key, now, then, history.was_running):
                    return f"its {role} {key} changed"
    observer.remote.answers |= observer.remote.ask_afresh(filter(is_remote, attempt.inputs))
    if change := assessor.comparer.remote_change(attempt):
        return change.why
    parent = NewerParents(dag, history, observer.reader).first_since(kept_at, node, attempt)
    return f"{parent} ran again" if parent else ""
