"""Finding out whether many like jobs are short, without putting them all in the batch system's queue.

A few go first, each as a batch job of its own, while the rest wait for a short time to hear how long those took.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from dagman._backends.batch.packing.lengths import ENOUGH_JOBS, family_of
from dagman._backends.batch.packing.ready import ReadyLaunch
from dagman.backend import Launch

FEW_JOBS = 32  # so many like jobs never wait for a trial
_TRIAL_JOBS = ENOUGH_JOBS + 1
RUNNING_SECONDS = 15.0  # for which the rest wait once a trial has begun
_QUEUED_SECONDS = 300.0  # and for which they wait for that


@dataclass(slots=True)
class _Trial:
    ends_at: float
    sent: dict[str, ReadyLaunch] = field(default_factory=dict)  # those that are not over
    held: dict[str, ReadyLaunch] = field(default_factory=dict)
    has_news: bool = False


class Trials:
    def __init__(self) -> None:
        self._trials: dict[Hashable, _Trial] = {}

    @property
    def held(self) -> list[ReadyLaunch]:
        return [entry for trial in self._trials.values() for entry in trial.held.values()]

    @property
    def due(self) -> float:
        return min((trial.ends_at for trial in self._trials.values() if trial.held), default=math.inf)

    def hold(self, entry: ReadyLaunch, now: float) -> None:
        trial = self._trials.setdefault(family_of(entry.launch), _Trial(now + _QUEUED_SECONDS))
        trial.held[entry.tag] = entry

    def drop(self, launch: Launch) -> None:
        if trial := self._trials.get(family_of(launch)):
            trial.held.pop(launch.tag, None)

    def began(self, launch: Launch, now: float) -> None:
        if (trial := self._trials.get(family_of(launch))) and launch.tag in trial.sent:
            trial.ends_at = min(trial.ends_at, now + RUNNING_SECONDS)

    def ended(self, launch: Launch, has_succeeded: bool) -> None:
        if (trial := self._trials.get(family_of(launch))) and trial.sent.pop(launch.tag, None):
            trial.has_news = trial.has_news or has_succeeded
            if not has_succeeded:  # its like may all fail, and would then go a few at a time
                trial.ends_at = 0

    def take_news(self) -> tuple[list[ReadyLaunch], list[ReadyLaunch]]:
        """Those to decide anew, as like jobs have ended: the held ones, which it gives up, and the sent ones."""
        held: list[ReadyLaunch] = []
        sent: list[ReadyLaunch] = []
        for trial in self._trials.values():
            if trial.has_news:
                held += trial.held.values()
                sent += trial.sent.values() if len(trial.sent) > FEW_JOBS else ()
                trial.held, trial.has_news = {}, False
        return held, sent

    def called_back(self, launch: Launch) -> None:
        del self._trials[family_of(launch)].sent[launch.tag]

    def to_send(self, now: float) -> list[ReadyLaunch]:
        chosen = []
        for family, trial in list(self._trials.items()):
            is_few = len(trial.sent) + len(trial.held) <= FEW_JOBS
            count = len(trial.held) if is_few or now >= trial.ends_at else 0 if trial.sent else _TRIAL_JOBS
            for entry in (
                sorted(trial.held.values(), key=lambda each: each.launch.order)[:count] if count else ()
            ):
                trial.sent[entry.tag] = trial.held.pop(entry.tag)
                chosen.append(entry)
            if not (trial.sent or trial.held):
                del self._trials[family]
        return chosen
