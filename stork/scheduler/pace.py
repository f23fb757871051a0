"""Whether many small files go faster on one thread or on all.

Threads hand the interpreter to each other at every system call. Where a file waits for neither disk nor
network, that costs more than the file. Only a trial can tell, so the two ways take turns and are compared.
"""

SPELL_SECONDS = 0.1
_QUICK = 1000  # files a second, below which the interpreter is not what limits them
_AS_GOOD = 0.9
_LONGEST_BETWEEN_TRIALS = 3.2


class Pace:
    """The dispatcher's lock guards it."""

    def __init__(self) -> None:
        self._soloist: int | None = None  # the thread that goes on while the others rest
        self._began = 0.0
        self._spell = SPELL_SECONDS
        self._files = 0
        self._rate_together = 0.0
        self._between_trials = SPELL_SECONDS

    def rest_after_file(self, thread: int, now: float) -> float:
        """How long this thread is to wait before its next file."""
        self._files += 1
        if now >= self._began + self._spell:
            self._review(thread, self._files / (now - self._began))
            self._began, self._files = now, 0
        return 0 if self._soloist in (None, thread) else self._began + self._spell - now

    def thread_ends(self, thread: int) -> bool:
        """Whether others may be resting for its sake."""
        if thread != self._soloist:
            return False
        self._soloist = None
        return True

    def _review(self, thread: int, rate: float) -> None:
        if self._soloist is None:
            self._rate_together, self._spell = rate, SPELL_SECONDS
            self._soloist = thread if rate >= _QUICK else None
        elif rate >= _AS_GOOD * self._rate_together:
            self._between_trials = SPELL_SECONDS
        else:
            self._soloist, self._spell = None, self._between_trials
            self._between_trials = min(2 * self._between_trials, _LONGEST_BETWEEN_TRIALS)
