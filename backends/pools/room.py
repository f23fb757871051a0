"""What a host can still take, while a round of launches is being shared out."""

from dagman._backends.pools.machine import Amount


class Room:
    def __init__(self, size: Amount, used: Amount, backlog: int) -> None:
        """`backlog` is how many more launches may go there to wait for a slot."""
        self._size = size
        self._free = _less(size, used)
        self._backlog = backlog
        self._has_put_by = False

    @property
    def is_open(self) -> bool:
        return self._free[0] > 0 or self._backlog > 0

    @property
    def is_empty(self) -> bool:
        return self._free == self._size

    @property
    def is_overbooked(self) -> bool:
        return min(self._free) < 0

    @property
    def free_share(self) -> float:
        return self._free[0] / self._size[0]

    def fits(self, need: Amount) -> bool:
        return all(amount <= free or not amount for amount, free in zip(need, self._free, strict=True))

    def takes(self, need: Amount) -> bool:
        return self._backlog > 0 or self.fits(need)

    def take(self, need: Amount) -> None:
        self._backlog -= 1
        self._free = _less(self._free, need)

    def put_by(self, need: Amount) -> None:
        if not self._has_put_by:
            self._has_put_by = True
            self._free = _less(self._free, need)


def _less(amount: Amount, part: Amount) -> Amount:
    return amount[0] - part[0], amount[1] - part[1], amount[2] - part[2]
