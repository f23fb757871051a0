"""Whether a job is packed, and with which others."""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple

from dagman._backends.batch.dialect import Dialect
from dagman._backends.batch.packing.lengths import ENOUGH_NAMES, JobLengths, family_of, name_of
from dagman.backend import Launch
from dagman.common.problems import InvalidInput

SMALL_RUN = 10  # so few jobs trouble no queue, and gain little by sharing
_MOST_STARTS = 3  # after which a job that keeps being evicted is packed no more
_MARGIN = 3  # a job may be so many times longer than expected, and still end in time
_MOST_KEPT = 1024


class Packable(NamedTuple):
    group: str  # jobs of one group can share an allocation
    seconds: float  # that an allocation must have left for it
    stated_seconds: float | None


class Unpacked(Enum):
    ALONE = auto()
    UNKNOWN = auto()  # it could be packed, if it proves short


class _LikeJobs(NamedTuple):
    """What holds for all jobs with one program, category and request."""

    group: str  # empty if they are never packed
    is_forced: bool = False
    stated_seconds: float | None = None


class PackChoice:
    def __init__(self, dialect: Dialect) -> None:
        self.launches_seen = 0
        self.lengths = JobLengths()
        self.strikes: Counter[tuple[int, int]] = Counter()  # by job; two send it to a batch job of its own
        self._unshareable: dict[Hashable, set[str]] = {}  # the first words of names, by family
        self.configure(dialect)

    def configure(self, dialect: Dialect) -> None:
        self._dialect, self._settings = dialect, dialect.settings.packing
        self._rules: dict[Hashable, _LikeJobs] = {}

    def rule_out_like(self, launch: Launch) -> bool:
        """It has turned out to need a batch job of its own. Returns whether that is news."""
        is_known = self._is_ruled_out(launch)
        self._unshareable.setdefault(family_of(launch), set()).add(name_of(launch))
        return not is_known

    def _is_ruled_out(self, launch: Launch) -> bool:
        names = self._unshareable.get(family_of(launch)) if self._unshareable else None
        return names is not None and (len(names) >= ENOUGH_NAMES or name_of(launch) in names)

    def of(self, launch: Launch) -> Packable | Unpacked:
        job, limits, settings = launch.job, launch.job.supervision, self._settings
        commands = tuple(map(job.commands.get, self._dialect.settings.command_keys))
        key = (
            launch.category,
            job.executable,
            job.resources,
            job.stated_seconds,
            limits.job_seconds,
            limits.execute_seconds,
            limits.checkpoint_exit_code,
            commands,
        )
        if not (rules := self._rules.get(key)):
            if len(self._rules) >= _MOST_KEPT:
                self._rules.clear()
            rules = self._rules[key] = self._rules_for(launch)
        if (
            not rules.group
            or launch.is_service
            or self._has_had_its_chance(launch)
            or self._is_ruled_out(launch)
        ):
            return Unpacked.ALONE
        stated, expected = rules.stated_seconds, self.lengths.expected(launch)
        likely = min((each for each in (stated, expected) if each is not None), default=None)
        if not rules.is_forced:
            if self.launches_seen <= SMALL_RUN:
                return Unpacked.ALONE
            if likely is None or likely > settings.pack_short:
                return Unpacked.UNKNOWN if expected is None else Unpacked.ALONE
        if stated is not None and limits.checkpoint_exit_code is not None:
            return Unpacked.ALONE  # only a batch job of its own goes on after its time limit
        half = settings.pack_time / 2
        if likely is not None and likely > half:
            return Unpacked.UNKNOWN if expected is None else Unpacked.ALONE
        seconds = (
            min(settings.pack_short, half / 2)
            if likely is None
            else min(_MARGIN * likely, stated or half, half)
        )
        return Packable(rules.group, seconds, stated)

    def _has_had_its_chance(self, launch: Launch) -> bool:
        """The count of starts is from the journal, and so outlives a manager."""
        starts = launch.history.get("NumJobStarts", "0")
        is_restarted_often = starts.isdecimal() and int(starts) >= _MOST_STARTS
        return is_restarted_often or self.strikes[launch.cluster, launch.process] >= 2

    def _rules_for(self, launch: Launch) -> _LikeJobs:
        job, dialect, settings = launch.job, self._dialect, self._settings
        mode = dialect.settings.categories.get(launch.category or "", {}).get("pack", settings.pack)
        try:
            asked, gpus = (
                dialect.settings.asked(job, launch.category),
                dialect.request(job, launch.category).gpus,
            )
        except InvalidInput:  # for which the core refuses it
            return _LikeJobs("")
        has_own_options = any(map(re.compile(dialect.unshared_options).match, asked["options"]))
        share = 1 if mode == "always" else 2  # at least two jobs should fit
        is_wide = (
            share * job.resources.cpus > settings.pack_cpus
            or share * job.resources.memory_mib > settings.pack_memory
        )
        if mode == "never" or is_wide or gpus or job.resources.gpus or has_own_options:
            return _LikeJobs("")
        alike = [
            sorted((key, value) for key, value in asked.items() if key not in ("time", "pack")),
            bool(job.resources.memory_mib),
            [getattr(dialect.settings, key) for key in ("setup", "python", "scratch", "kill_grace")],
        ]
        return _LikeJobs(
            hashlib.sha256(ascii(alike).encode()).hexdigest()[:12],
            mode == "always",
            dialect.time_limit(job, launch.category),
        )
