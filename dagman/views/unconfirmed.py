"""The jobs that were told to stop, and may still run."""

import time
from collections.abc import Iterator, Sequence

from dagman.common.problems import printable
from dagman.engine.status import may_still_run, whereabouts
from dagman.journal.summary import Unconfirmed

_MOST_ROWS = 20
_QUIET_SECONDS = 3.0  # a confirmation that takes no longer is not worth a word
_REPEAT_SECONDS = 60.0
_TIMEOUT_SECONDS = 60.0  # Slurm gives a job 30 to end by itself


def unconfirmed_lines(jobs: Sequence[Unconfirmed]) -> Iterator[str]:
    for job in sorted(jobs, key=lambda job: not job["reason"])[:_MOST_ROWS]:
        where = whereabouts(job["backend"], job["backend_id"], job["host"])
        yield printable(f"stopping  {job['node']:<12}  {may_still_run(where, job['order'], job['reason'])}")
    if len(jobs) > _MOST_ROWS:
        yield f'stopping  {len(jobs) - _MOST_ROWS:,} more jobs may still run: --json of "dag status" names them all.'


class ConfirmationWatch:
    """For someone who waits while jobs are stopped. It is shown the unconfirmed ones about once a second."""

    def __init__(self) -> None:
        self._tags: set[str] = set()
        self._changed_at = time.monotonic()
        self._told: tuple[frozenset[str], float] | None = None  # the reasons, and when
        self._all_have_reasons = False

    def news(self, jobs: Sequence[Unconfirmed]) -> list[str]:
        """What to print now: those that are slow to stop, and again when their reasons change."""
        now, tags = time.monotonic(), {job["tag"] for job in jobs}
        if tags != self._tags:
            self._tags, self._changed_at = tags, now
        self._all_have_reasons = bool(jobs) and all(job["reason"] for job in jobs)
        if not jobs:
            self._told = None
            return []
        reasons = frozenset(job["reason"] for job in jobs)
        told_reasons, told_at = self._told or (None, 0)
        if reasons == told_reasons:
            is_due = self._changed_at > told_at and now >= told_at + _REPEAT_SECONDS
        else:
            is_due = now >= max(self._changed_at, told_at) + _QUIET_SECONDS
        if is_due:
            self._told = reasons, now
        return list(unconfirmed_lines(jobs)) if is_due else []

    @property
    def is_stuck(self) -> bool:
        """Whether none has stopped for long, and their backends say why. A job's own grace period has no reason."""
        return self._all_have_reasons and time.monotonic() >= self._changed_at + _TIMEOUT_SECONDS
