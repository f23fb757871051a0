"""How full the disk is at each place of an order, kept up to date in logarithmic time."""

from collections.abc import Sequence

_STRUCK_OUT = -(1 << 100)


class Levels:
    """A tree over the changes from each place to the next. Each of its nodes has the sum of its changes, and the
    highest level that they reach, so adding to a whole range touches only the two ends."""

    def __init__(self, changes: Sequence[int], extras: Sequence[int]) -> None:
        """The level at a place is the sum of the `changes` up to it, plus its own extra."""
        self._width = width = 1 << len(changes).bit_length()
        self._extras = [*extras, *[_STRUCK_OUT] * (width - len(extras))]
        self._sums = sums = [*[0] * width, *changes, *[0] * (width - len(changes))]
        self._highest = highest = [*[0] * width, *map(int.__add__, sums[width:], self._extras)]
        for at in range(width - 1, 0, -1):
            sums[at] = sums[2 * at] + sums[2 * at + 1]
            highest[at] = max(highest[2 * at], sums[2 * at] + highest[2 * at + 1])

    def add(self, first: int, last: int, amount: int) -> None:
        """To the places from `first` to `last`, both included."""
        if amount and first <= last:
            self._change(first, amount)
            if last + 1 < self._width:
                self._change(last + 1, -amount)

    def set_extra(self, place: int, amount: int) -> None:
        self._extras[place] = amount
        self._change(place, 0)

    def strike_out(self, place: int) -> None:
        self.set_extra(place, _STRUCK_OUT)

    def highest_before(self, place: int) -> int | None:
        """None if all before it are struck out."""
        at, highest = place + self._width, _STRUCK_OUT
        while at > 1:
            if at & 1:
                highest = max(self._highest[at - 1], self._sums[at - 1] + highest)
            at >>= 1
        return highest if highest > _STRUCK_OUT // 2 else None

    def _change(self, place: int, amount: int) -> None:
        sums, highest, at = self._sums, self._highest, place + self._width
        sums[at] += amount
        highest[at] = sums[at] + self._extras[place]
        while at := at >> 1:
            sums[at] = sums[2 * at] + sums[2 * at + 1]
            highest[at] = max(highest[2 * at], sums[2 * at] + highest[2 * at + 1])
