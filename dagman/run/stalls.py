"""Looking out for a run that stands still, and acting on it."""

import time
from collections import defaultdict

from dagman.engine.cluster import JobState
from dagman.engine.stall import left_waiting_for_room, way_out
from dagman.run.conductor import Conductor
from dagman.units import plural

_PAUSE_SECONDS = (1.0, 10.0)  # between two looks at a run that has not changed: at first, and at most
_NOTICE_SECONDS = 5.0  # for how long it waits for room before the user is told


class StallWatch:
    def __init__(self, conductor: Conductor, *, wait_for_user: bool) -> None:
        """With `wait_for_user`, held jobs stay held, instead of being given up when nothing else moves."""
        self._conductor = conductor
        self._wait_for_user = wait_for_user
        self._journal_length = -1
        self._changed_at = self._due = 0.0  # by the monotonic clock
        self._has_told = False

    def look(self, now: float) -> None:
        """Call it a few times a second. Time alone can end a run's last hope, so a quiet one is looked at too."""
        conductor, engine, steady = self._conductor, self._conductor.engine, time.monotonic()
        if engine.busy or engine.root is None:
            return
        if conductor.journal.length != self._journal_length:
            self._journal_length, self._changed_at, self._has_told = conductor.journal.length, steady, False
        elif steady < self._due:
            return
        least, most = _PAUSE_SECONDS
        quiet_seconds = steady - self._changed_at
        self._due = steady + min(max(least, quiet_seconds), most)
        if facts := way_out(engine, now, wait_for_user=self._wait_for_user and not engine.root.stop):
            for fact in facts:
                conductor.record(fact)
        elif jobs := left_waiting_for_room(engine, now):
            self._unblock(jobs)
            if quiet_seconds >= _NOTICE_SECONDS and not self._has_told:
                self._tell(jobs, now)

    def _unblock(self, jobs: list[JobState]) -> None:
        tags = defaultdict(list)
        for job in jobs:
            tags[job.backend].append(job.tag or "")
        has_failed = any(dag.failures for dag in self._conductor.engine.dags.values())
        for name, theirs in tags.items():
            self._conductor.backends.outbox(name).backend.unblock(theirs, run_has_failed=has_failed)

    def _tell(self, jobs: list[JobState], now: float) -> None:
        self._has_told = True
        message = (
            f"Nothing runs, with {plural(len(jobs), 'node')} waiting: {jobs[0].waiting_reason}. The run goes on "
            "when a lot expires, or files or others' lots make way."
        )
        self._conductor.watcher.said(message)
        self._conductor.on_trouble(message, now)
