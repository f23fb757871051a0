"""The disk in a forecast: the run's own gate, over files that have the sizes that are expected of them."""

from collections.abc import Collection, Iterator
from typing import TypedDict

from dagman.common.units import plural, spell_size
from dagman.disk.gate import DiskGate
from dagman.disk.model import PlanStep, Sizes
from dagman.disk.plan import as_limit
from dagman.disk.workspace import LocalWorkspace
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.results.comparing.assessment import Assessor


class DiskForecast(TypedDict):
    """In bytes, of temporary files and the outputs of running nodes."""

    limit: int | None
    least: int  # that would do as a limit
    peak: int
    unknown: int  # the nodes whose sizes are not known, and count as nothing


class _ExpectedFiles(LocalWorkspace):
    def __init__(self, assessor: Assessor, targets: Collection[str]) -> None:
        super().__init__(assessor, targets)
        self.sizes: dict[str, int | None] = {}  # by key: of what the simulation has made, or deleted

    def size_now(self, key: str) -> int | None:
        return self.sizes[key] if key in self.sizes else super().size_now(key)

    def sizes_made(self, step: PlanStep) -> Sizes | None:
        return Sizes(tuple(self.sizes[file.key] or 0 for file in step.files), 0, step.lasting)


class SimulatedDisk:
    def __init__(self, engine: Engine, assessor: Assessor) -> None:
        assert engine.root
        self._files = _ExpectedFiles(assessor, assessor.targets(engine.root))
        self.gate = DiskGate(engine, self._files)
        plan = self.gate.plan
        unknown = sum(step.is_size_unknown for step in plan.budget.order)
        self.figures = DiskForecast(
            limit=plan.max_disk or None, least=plan.peak.size, peak=0, unknown=unknown
        )

    def close(self) -> None:
        self._files.close()

    def note(self, fact: facts.Fact) -> None:
        gate = self.gate
        self.figures["peak"] = max(self.figures["peak"], gate.plan.budget.used)
        if isinstance(fact, facts.NodeDone):
            step = gate.plan.steps.get(gate.engine.dags[fact.dag].path + fact.node)
            for file in step.files if step else ():
                undivided = file.maker.undivided.size if file.maker.undivided else 0
                self._files.sizes[file.key] = file.size + undivided // len(file.maker.files)
        gate.note(fact)

    def advance(self, now: float) -> list[facts.Fact]:
        """Returns the facts that end a stall."""
        gate = self.gate
        if gate.is_outdated:
            gate.replan()
        for file in [*gate.spent.values()]:
            self._files.sizes[file.key] = None
            gate.release(file)
        gate.advance()
        return gate.end_stall(now)


def disk_lines(disk: DiskForecast) -> Iterator[str]:
    limit, least = disk["limit"], as_limit(disk["least"])
    if limit and disk["least"] > limit:
        yield f"Disk:           the limit of {spell_size(limit)} cannot be met. The least that would do is {least}."
    elif disk["peak"] or not disk["unknown"]:
        within = f", within the limit of {spell_size(limit)}" if limit else ""
        yield f"Disk:           about {spell_size(disk['peak'])} at the peak{within}. The least --max-disk is {least}."
    else:
        yield "Disk:           not known until one of each kind of node has run."
        return
    if disk["unknown"]:
        yield f"                That leaves out {plural(disk['unknown'], 'node')} of unknown size."
