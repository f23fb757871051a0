"""All that is worked out for a run at one moment: its steps, who reads what, an order, and the budget."""

from dagman.common.problems import InvalidInput, Problem
from dagman.common.units import KIB, spell_size
from dagman.disk.budget import Budget
from dagman.disk.model import StepProgress, TemporaryFile, Workspace
from dagman.disk.order import choose_order
from dagman.disk.readers import FileReaders
from dagman.disk.sizes import SizeEstimates
from dagman.disk.steps import RunSteps
from dagman.engine.state.dag import DagState

NO_LIMIT = 1 << 62


class DiskPlan:
    def __init__(
        self, root: DagState, workspace: Workspace, estimates: SizeEstimates, free: int = NO_LIMIT
    ) -> None:
        """`free` is the limit if the DAG's settings have none."""
        self.max_disk = root.settings.max_disk
        limit, steps = self.max_disk or free, RunSteps(root, workspace)
        self.steps, self.readers = steps.by_name, FileReaders(steps)
        estimates.assign(steps)
        earlier = [self.steps[name] for name in workspace.unusual_order if name in self.steps]
        order, self.peak, is_usual = choose_order(steps.all, self.readers, limit, earlier)
        self.budget = Budget(order, self.readers, limit, is_strict=bool(self.max_disk))
        if self.max_disk and not is_usual and order != [*filter({*order}.__contains__, earlier)]:
            workspace.unusual_order = [step.name for step in order]

    def spent_files(self) -> list[TemporaryFile]:
        return [file for file in self.readers.files.values() if file.takes_room and file.is_spent]

    def kept_by_failures(self) -> int:
        """The bytes of the temporary files that wait for a node which has failed, or comes after one."""
        groups = (
            group
            for group in self.readers.groups
            if any(step.is_doomed and step.progress is not StepProgress.DONE for step in group.steps)
        )
        return sum(
            file.size for file in {file for group in groups for file in group.files} if file.takes_room
        )

    def why_too_small(self) -> str:
        return (
            f"the disk limit of {spell_size(self.max_disk)} cannot be met: the least that would do is "
            f'{as_limit(self.peak.size)}, for "{self.peak.step}" and the temporary files that are kept meanwhile'
        )

    def refuse_too_small_limit(self) -> None:
        if 0 < self.max_disk < self.peak.size:
            there = f" {spell_size(self.budget.used)} of them are there already." if self.budget.used else ""
            hint = (
                f"Give --max-disk {as_limit(self.peak.size).replace(' ', '')} or more, or a "
                f"request_disk to nodes that write less than they did before.{there} Nothing was run."
            )
            raise InvalidInput(Problem(self.why_too_small(), hint=hint))


def as_limit(size: int) -> str:
    """Rounded up, so that it does as a limit."""
    for power, unit in reversed(list(enumerate(("KiB", "MiB", "GiB", "TiB"), 1))):
        if size >= KIB**power:
            return f"{-(-size * 10 // KIB**power) / 10:g} {unit}"
    return f"{size} B"
