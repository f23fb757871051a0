"""How long jobs take, as far as like jobs of this run have shown."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from dagman.backend import Launch

ENOUGH_JOBS = 3  # before like jobs are taken to be as long as these
ENOUGH_NAMES = 4
_JOBS_AVERAGED = 16
_MOST_KEPT = 10_000
_FIRST_WORD = re.compile(r"[\d_.-]*[^\d_.+-]*")


@dataclass(slots=True)
class _Mean:
    count: int = 0
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += (seconds - self.seconds) / min(self.count, _JOBS_AVERAGED)


@dataclass(slots=True)
class _Family:
    by_name: dict[str, _Mean] = field(default_factory=dict)
    longest: float = 0


def family_of(launch: Launch) -> Hashable:
    return launch.job.executable, launch.category, launch.job.resources.cpus


def name_of(launch: Launch) -> str:
    """What align_17 and align_liver have in common."""
    found = _FIRST_WORD.match(launch.node.rpartition("+")[2])
    return found[0].lstrip("0123456789_.-") if found else ""


class JobLengths:
    """Jobs are alike if their program, category, CPUs and the first word of their names are. One wrapper script may
    run every stage of a workflow, so the name is passed over only once it has proved to say nothing."""

    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}

    def note(self, launch: Launch, seconds: float) -> None:
        if not (family := self._families.get(key := family_of(launch))):
            if len(self._families) >= _MOST_KEPT:
                del self._families[next(iter(self._families))]
            family = self._families[key] = _Family()
        family.longest = max(family.longest, seconds)
        if (name := name_of(launch)) in family.by_name or len(family.by_name) < _MOST_KEPT:
            family.by_name.setdefault(name, _Mean()).add(seconds)

    def expected(self, launch: Launch) -> float | None:
        """The longer of what like jobs of this run took, and what it took itself in an earlier one."""
        family = self._families.get(family_of(launch))
        mean = family.by_name.get(name_of(launch)) if family else None
        if mean and mean.count >= ENOUGH_JOBS:
            return max(mean.seconds, launch.earlier_seconds or 0)
        if launch.earlier_seconds is not None:
            return launch.earlier_seconds
        return family.longest if family and len(family.by_name) >= ENOUGH_NAMES else None
