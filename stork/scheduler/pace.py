"""On how many threads a run of small files goes fastest.

Threads hand the interpreter to each other at every system call. Where a file hardly waits for the disk or the
network, that costs more than the file. Only a trial can tell, so each width gets a spell now and then.
"""

from math import inf

SPELL_SECONDS = 0.05
_ALL = inf
_WIDTHS = (_ALL, 2, 1)
_QUICK = 1000  # files a second, below which the interpreter is not what limits them
_SPELLS_PER_TRIAL = 16


class Pace:
    """The dispatcher's lock guards it."""

    def __init__(self) -> None:
        self._width: float = _ALL
        self._is_new_width = False  # so that what was known of it is out of date
        self._runners: set[int] = set()  # the threads that go on in this spell
        self._rates: dict[float, float] = {}  # by width
        self._began = 0.0
        self._files = self._spells = 0

    def rest_after_file(self, thread: int, now: float) -> float:
        """How long this thread is to wait before its next file."""
        self._files += 1
        if now >= self._began + SPELL_SECONDS:
            width = self._next_width(self._files / (now - self._began))
            self._width, self._is_new_width = width, width != self._width
            self._began, self._files, self._runners = now, 0, set()
        if len(self._runners) < self._width:
            self._runners.add(thread)
        return 0 if thread in self._runners else self._began + SPELL_SECONDS - now

    def thread_ends(self, thread: int) -> None:
        self._runners.discard(thread)

    def _next_width(self, rate: float) -> float:
        rates, width = self._rates, self._width
        if rate < _QUICK and (width == _ALL or not self._is_new_width):
            rates.clear()
            return _ALL
        # A commit of the queue slows one spell in a few, whatever its width.
        rates[width] = rate if self._is_new_width else max(rate, (3 * rates.get(width, rate) + rate) / 4)
        if len(rates) < len(_WIDTHS):
            return _WIDTHS[len(rates)]
        self._spells += 1
        best, *others = sorted(rates, key=rates.__getitem__, reverse=True)
        trial, since = divmod(self._spells, _SPELLS_PER_TRIAL)
        return best if since else others[trial % len(others)]
