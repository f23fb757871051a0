"""The order in which waiting nodes start, and the category throttles that hold them back."""

from heapq import heapify, heappop, heappush

# A queue key is one integer that sorts by priority, then by the work behind the node, then by arrival.
_NODE_BITS = _WORK_BITS = 32
_ARRIVAL_BITS = 48
_NODE_MASK = (1 << _NODE_BITS) - 1
_MOST_WORK = (1 << _WORK_BITS) - 1
_FIRST_ARRIVAL = 1 << (_ARRIVAL_BITS - 1)
_RANK_BITS = _WORK_BITS + _ARRIVAL_BITS


def make_key(node: int, priority: int, arrival: int, work: int | None) -> int:
    """A negative `arrival` puts the node ahead of those that came before it."""
    lack_of_work = 0 if work is None else _MOST_WORK - min(work, _MOST_WORK)
    rank = (lack_of_work << _ARRIVAL_BITS) + _FIRST_ARRIVAL + arrival
    return (((-priority << _RANK_BITS) + rank) << _NODE_BITS) + node


def rank_of(key: int) -> int:
    """Its place among keys of equal priority."""
    return (key >> _NODE_BITS) & ((1 << _RANK_BITS) - 1)


class Throttle:
    """One category. `used` counts its nodes that have jobs, and `waiting` those that are ready."""

    __slots__ = ("limit", "name", "parked", "used", "waiting")

    def __init__(self, name: str, limit: int | None) -> None:
        self.name = name
        self.limit = limit
        self.used = 0
        self.waiting = 0
        self.parked: dict[ReadyQueue, list[int]] = {}

    @property
    def full(self) -> bool:
        return self.limit is not None and self.used >= self.limit

    def unpark(self) -> None:
        """Offer a free slot to the best of the nodes that were turned away."""
        for queue, parked in self.parked.items():
            if parked:
                heappush(queue.heap, heappop(parked))

    def set_limit(self, limit: int | None) -> None:
        self.limit = limit
        while any(self.parked.values()):
            self.unpark()


class ReadyQueue:
    """A heap of keys. One is valid while it is its node's current key, so nothing is ever searched for.

    A key that comes up while its category is full is parked there, and one comes back for each slot that
    frees. So a full category costs the others nothing, however many categories there are.
    """

    __slots__ = ("_keys", "_throttles", "heap")

    def __init__(self, queue_keys: list[int | None], throttles: list[Throttle | None] | None = None) -> None:
        self.heap: list[int] = []
        self._keys = queue_keys
        self._throttles = throttles

    def push(self, key: int) -> None:
        heappush(self.heap, key)

    def drop_stale(self) -> None:
        """After a replay, which leaves a key for each node that has run, and parks none."""
        queue_keys = self._keys
        self.heap = [key for key in self.heap if queue_keys[key & _NODE_MASK] == key]
        heapify(self.heap)

    def peek(self) -> int | None:
        """The best key whose node may start."""
        heap = self.heap
        while heap:
            key = heap[0]
            node = key & _NODE_MASK
            valid = self._keys[node] == key
            throttle = self._throttles[node] if self._throttles else None
            if valid and (throttle is None or not throttle.full):
                return key
            heappop(heap)
            if throttle is not None:
                if valid:
                    heappush(throttle.parked.setdefault(self, []), key)
                elif not throttle.full:
                    throttle.unpark()  # this key may have been the one that was offered the slot
        return None


def node_of(key: int) -> int:
    return key & _NODE_MASK
