"""Whether a disk limit can be met, before a run begins."""

from collections.abc import Sequence

from dagman.disk.plan import DiskPlan
from dagman.disk.sizes import SizeEstimates
from dagman.disk.workspace import LocalWorkspace
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.loading.dags import LoadedDag
from dagman.results.comparing.assessment import Assessor, Start


def checked_workspace(
    assessor: Assessor, loaded: LoadedDag, start: Start, done: Sequence[str]
) -> LocalWorkspace:
    """Raises `InvalidInput` if the limit is too small. The run can use the descriptions that were read."""
    engine, workspace = Engine(), LocalWorkspace(assessor, start.targets)
    opened = start.dag.opened._replace(done=done, forced=start.forced)
    root = assessor.loader.load_into(engine, opened, loaded)
    engine.apply(opened)
    engine.apply(facts.TargetsChosen(0, root.id, start.targets))
    try:
        # One large sample must not turn a run away, since each of the others counts at its true size once it is made.
        DiskPlan(root, workspace, SizeEstimates(workspace, by_like_nodes=False)).refuse_too_small_limit()
    except BaseException:
        workspace.close()
        raise
    return workspace
