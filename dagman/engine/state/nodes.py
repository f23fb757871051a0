"""The state of each node, and how an outcome reaches its descendants."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum

from dagman.engine.state.ready import Throttle
from dagman.graph.model import Graph


class NodeState(IntEnum):
    """DAGMan's states, with its numbers."""

    WAITING = 0
    READY = 1
    PRE = 2
    SUBMITTED = 3
    POST = 4
    DONE = 5
    FAILED = 6
    FUTILE = 7  # an ancestor has failed


# Plain integers, because reading an enum's member costs as much as the rest of a state change.
WAITING, READY, PRE, SUBMITTED, POST, DONE, FAILED, FUTILE = (state.value for state in NodeState)
ACTIVE = (READY, PRE, SUBMITTED, POST)


class NodeTable:
    def __init__(
        self, graph: Graph, throttles: list[Throttle | None] | None, services: Collection[int]
    ) -> None:
        self._graph = graph
        self._throttles = throttles
        self.size = len(graph.names)
        self.states = bytearray(len(graph.parent_counts))  # of nodes, then of junctions
        self.counts = [self.size] + [0] * FUTILE  # of nodes, by state
        self._services = services
        self.service_counts = [len(services)] + [0] * FUTILE
        self.unmet = array("i", graph.parent_counts)
        self.uncounted: set[int] = set()  # submitted nodes that only wait, and that no limit counts

    def move(self, node: int, state: int) -> None:
        """The one place where a node's state changes, so that counts and throttles stay right."""
        if self.uncounted:
            self.set_counted(node, True)
        before = self.states[node]
        self.states[node] = state
        self.counts[before] -= 1
        self.counts[state] += 1
        if node in self._services:
            self.service_counts[before] -= 1
            self.service_counts[state] += 1
        if self._throttles and (throttle := self._throttles[node]):
            throttle.waiting += (state == READY) - (before == READY)
            throttle.used += (state == SUBMITTED) - (before == SUBMITTED)
            if before == SUBMITTED:
                throttle.unpark()

    def set_counted(self, node: int, counted: bool) -> None:
        """Whether a submitted node takes a slot of -maxjobs and of its category."""
        was_counted = node not in self.uncounted
        if self.states[node] != SUBMITTED or counted == was_counted:
            return
        self.uncounted ^= {node}
        if self._throttles and (throttle := self._throttles[node]):
            throttle.used += 1 if counted else -1
            if not counted:
                throttle.unpark()

    def succeed(self, node: int) -> list[int]:
        """Mark it done, and return the nodes that waited for nothing else."""
        self.move(node, DONE)
        freed: list[int] = []
        self._satisfy(self._graph.children(node), freed)
        if self._graph.weak_children:
            self._satisfy(self._graph.weak_children.get(node, ()), freed)
        return freed

    def fail(self, node: int) -> list[int]:
        """Mark it failed and its descendants futile, and return the weak children that may start."""
        self.move(node, FAILED)
        self.make_futile(self._graph.children(node))
        freed: list[int] = []
        self._satisfy(self._graph.weak_children.get(node, ()), freed)
        return freed

    def make_futile(self, vertices: Iterable[int]) -> None:
        """These can never run, nor can what waits for them. A node that is done shields its children."""
        stack = list(vertices)
        while stack:
            vertex = stack.pop()
            if self.states[vertex] != WAITING:
                continue
            if vertex < self.size:
                self.move(vertex, FUTILE)
            else:
                self.states[vertex] = FUTILE
            stack += self._graph.successors(vertex)

    def free_nodes(self) -> list[int]:
        """The waiting nodes that have no unmet parent, in the order of their declaration."""
        states, unmet = self.states, self.unmet
        return [node for node in range(self.size) if not unmet[node] and states[node] == WAITING]

    def recount(self) -> None:
        """Work out afresh who waits for whom, after finished nodes were moved back to waiting."""
        self.unmet = array("i", self._graph.parent_counts)
        self.states[self.size :] = bytes(len(self.states) - self.size)
        for node in self.having(FUTILE):
            self.move(node, WAITING)
        for node in self.having(DONE):
            self.succeed(node)
        for node in self.having(FAILED):
            self.fail(node)

    def having(self, state: int) -> list[int]:
        nodes = []
        node = self.states.find(state, 0, self.size)
        while node >= 0:
            nodes.append(node)
            node = self.states.find(state, node + 1, self.size)
        return nodes

    def _satisfy(self, children: Sequence[int], freed: list[int]) -> None:
        unmet, states = self.unmet, self.states
        for child in children:
            unmet[child] -= 1
            if not unmet[child] and states[child] == WAITING:
                if child < self.size:
                    freed.append(child)
                else:
                    states[child] = DONE
                    self._satisfy(self._graph.children(child), freed)
