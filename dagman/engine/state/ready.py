"""The order in which waiting nodes start, and the category throttles that hold them back."""

from heapq import heapify, heappop, heappush

# A ticket is one integer that sorts by priority, then by the work behind the node, then by arrival.
_NODE_BITS = _WORK_BITS = 32
_ARRIVAL_BITS = 48
_NODE_MASK = (1 << _NODE_BITS) - 1
_MOST_WORK = (1 << _WORK_BITS) - 1
_FIRST_ARRIVAL = 1 << (_ARRIVAL_BITS - 1)
_RANK_BITS = _WORK_BITS + _ARRIVAL_BITS


def make_ticket(node: int, priority: int, arrival: int, work: int | None) -> int:
    """A negative `arrival` puts the node ahead of those that came before it."""
    lack_of_work = 0 if work is None else _MOST_WORK - min(work, _MOST_WORK)
    rank = (lack_of_work << _ARRIVAL_BITS) + _FIRST_ARRIVAL + arrival
    return (((-priority << _RANK_BITS) + rank) << _NODE_BITS) + node


def rank_of(ticket: int) -> int:
    """Its place among tickets of equal priority."""
    return (ticket >> _NODE_BITS) & ((1 << _RANK_BITS) - 1)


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
    """A heap of tickets. One is valid while it is its node's current ticket, so nothing is ever searched for.

    A ticket that comes up while its category is full is parked there, and one comes back for each slot that
    frees. So a full category costs the others nothing, however many categories there are.
    """

    __slots__ = ("_throttles", "_tickets", "heap")

    def __init__(self, tickets: list[int | None], throttles: list[Throttle | None] | None = None) -> None:
        self.heap: list[int] = []
        self._tickets = tickets
        self._throttles = throttles

    def push(self, ticket: int) -> None:
        heappush(self.heap, ticket)

    def drop_stale(self) -> None:
        """After a replay, which leaves a ticket for each node that has run, and parks none."""
        tickets = self._tickets
        self.heap = [ticket for ticket in self.heap if tickets[ticket & _NODE_MASK] == ticket]
        heapify(self.heap)

    def peek(self) -> int | None:
        """The best ticket whose node may start."""
        heap = self.heap
        while heap:
            ticket = heap[0]
            node = ticket & _NODE_MASK
            valid = self._tickets[node] == ticket
            throttle = self._throttles[node] if self._throttles else None
            if valid and (throttle is None or not throttle.full):
                return ticket
            heappop(heap)
            if throttle is not None:
                if valid:
                    heappush(throttle.parked.setdefault(self, []), ticket)
                elif not throttle.full:
                    throttle.unpark()  # this ticket may have been the one that was offered the slot
        return None


def node_of(ticket: int) -> int:
    return ticket & _NODE_MASK
