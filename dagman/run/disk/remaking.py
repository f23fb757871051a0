"""Making a deleted temporary file again, when a node that must run needs it."""

from collections.abc import Callable, Iterable, Iterator

from dagman.disk.gate import DiskGate, is_set_aside
from dagman.disk.model import NodeFiles, PlanStep, StepProgress, TemporaryFile
from dagman.disk.workspace import LocalWorkspace
from dagman.engine import facts
from dagman.engine.state import moves
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE, PRE, READY, WAITING
from dagman.graph.model import Graph
from dagman.results.recording.recorder import Recorder
from dagman.results.records.history import NEEDS_TEMPORARY_FILE


class Remaker:
    """The nodes after a maker are looked at again at their turn, and stay done if its files come out the same.
    Those that are under way go on, unless the files come out otherwise."""

    def __init__(
        self,
        gate: DiskGate,
        workspace: LocalWorkspace,
        results: Recorder,
        record: Callable[[facts.Fact], object],
    ) -> None:
        self._gate, self._workspace, self._results, self._record = gate, workspace, results, record
        self._reasons: dict[str, str] = {}  # by maker, until it is told to run again
        # An earlier manager may have begun with some.
        self._remaking = {
            name for name, why in workspace.history.dropped_for.items() if NEEDS_TEMPORARY_FILE in why
        }
        self._waiting: dict[str, tuple[DagState, int]] = {}  # the readers, by full name
        self._watched: set[str] = set()  # the children of those that came out otherwise, which may do so too
        self._has_maker_ended = False
        self._came_out_otherwise: list[str] = []

    def has_its_files(self, dag: DagState, node: int, says: NodeFiles, now: float) -> bool:
        """If not, the node is taken out of the engine's queue, to wait for them or to fail."""
        name, gate = dag.path + dag.graph.names[node], self._gate
        step = gate.plan.steps.get(name)
        if step is None or node in dag.graph.special or node in dag.attempts:
            return True
        lacking = self._lacking(step, says)
        for file in lacking:
            if obstacle := self._obstacle(file.maker):
                reason = f"it {NEEDS_TEMPORARY_FILE} {file.key}, which {file.maker.name} {obstacle}"
                self._record(facts.NodeFailed(now, dag.id, dag.graph.names[node], 1, reason))
                return False
        if not lacking:
            return True
        unseen = [(name, file) for file in lacking]
        for reader, file in unseen:
            maker = file.maker
            if (
                maker.name not in self._reasons
                and maker.progress is StepProgress.DONE
                and not maker.is_switched_off
            ):
                self._reasons[maker.name] = f"{reader} {NEEDS_TEMPORARY_FILE} {file.key}"
                unseen += [(maker.name, each) for each in self._lacking(maker, maker.says)]
        dag.queue_keys[node] = None
        self._waiting[name] = dag, node
        return False

    def note(self, fact: facts.NodeDone | facts.NodeFailed) -> None:
        name = self._gate.engine.dags[fact.dag].path + fact.node
        if name in self._remaking or name in self._watched:
            self._has_maker_ended |= name in self._remaking
            if isinstance(fact, facts.NodeDone):
                self._remaking.discard(name)
                self._watched.discard(name)
                self._came_out_otherwise += [] if fact.same or fact.kept else [name]

    def advance(self, now: float) -> None:
        """Resets cost a pass over the graph, so all that one turn asks for go together."""
        if self._came_out_otherwise:
            changed, self._came_out_otherwise = self._came_out_otherwise, []
            self._outdate_children(changed, now)
        if self._reasons:
            reasons, self._reasons = self._reasons, {}
            self._remaking.update(reasons)
            self._results.expect_earlier_results()
            self._record(facts.ResultsDropped(now, reasons))
            for dag, nodes in self._by_open_dag(reasons).items():
                later = _descendants(dag.graph, nodes)
                idle = [node for node in later if dag.nodes.states[node] in (DONE, READY, PRE)]
                self._reset(dag, [node for node in {*nodes, *idle} if node not in dag.attempts], now)
        if self._has_maker_ended:
            self._has_maker_ended = False
            self.wake()

    def wake(self) -> bool:
        """Let the readers ask again. False if there are none."""
        waiting = [place for place in self._waiting.values() if is_set_aside(self._gate.engine, *place)]
        self._waiting.clear()
        for place in waiting:
            moves.enqueue(*place)
        return bool(waiting)

    def _outdate_children(self, names: list[str], now: float) -> None:
        for dag, nodes in self._by_open_dag(names).items():
            children = _children(dag.graph, nodes)
            self._watched.update(dag.path + dag.graph.names[child] for child in children)
            history = self._workspace.history
            ended = max(history.ended(dag.path + dag.graph.names[node]) for node in nodes)
            stale = [
                child
                for child in children
                if _has_begun(dag, child) and history.began(dag.path + dag.graph.names[child]) < ended
            ]
            later = [node for node in _descendants(dag.graph, stale) if _has_begun(dag, node)]
            self._reset(dag, {*stale, *later}, now)

    def _obstacle(self, maker: PlanStep) -> str:
        """To making its files again. A reader must not run without one: by a pattern it would silently get less."""
        if maker.is_switched_off:
            return "cannot make again while it is marked DONE or NOOP. Take that mark away"
        return "failed to make again" if maker.name in self._remaking and self._has_failed(maker.name) else ""

    def _lacking(self, step: PlanStep, says: NodeFiles) -> list[TemporaryFile]:
        """Only of its ancestors. A node may name the files of later ones, as in `rm -f tmp/*`, and must not wait."""
        missing = [*self._missing(step, says)]
        others, seen, unseen = {file.maker for file in missing}, {step}, [step]
        for each in unseen:
            if not others:
                break
            others.difference_update(each.parents)
            unseen += (parent for parent in each.parents if parent not in seen)
            seen.update(each.parents)
        return [file for file in missing if file.maker not in others]

    def _missing(self, step: PlanStep, says: NodeFiles) -> Iterator[TemporaryFile]:
        workspace = self._workspace
        for file in self._gate.plan.readers.needed_by(step, says):
            maker = file.maker
            if maker.is_switched_off:
                if file.key in workspace.history.temporary and not workspace.stamper.exists(file.key):
                    yield file
            elif maker.name in self._remaking and maker.progress is not StepProgress.LEFT_OUT:
                yield file
            elif maker.progress is StepProgress.DONE and not file.takes_room:
                result = workspace.history.result(maker.name)
                made = (
                    key for key in (result.outputs if result else ()) if f"{key}/".startswith(f"{file.key}/")
                )
                if not all(map(workspace.stamper.exists, made)) and self._can_run(maker.name):
                    yield file

    def _place_of(self, name: str) -> tuple[DagState, int]:
        """The node itself, or the sub-DAG around it that is not open."""
        dag = self._gate.engine.root
        assert dag
        while True:
            own, index = name.removeprefix(dag.path), dag.graph.index
            node = index[own] if own in index else index[own.partition("/")[0]]
            if own in index or node not in dag.inners:
                return dag, node
            dag = dag.inners[node]

    def _can_run(self, name: str) -> bool:
        dag, node = self._place_of(name)
        is_barred = dag.winding_up or dag.is_left_out(node)
        return dag.nodes.states[node] == DONE and not is_barred

    def _has_failed(self, name: str) -> bool:
        dag, node = self._place_of(name)
        return dag.nodes.states[node] > DONE

    def _by_open_dag(self, names: Iterable[str]) -> dict[DagState, list[int]]:
        nodes: dict[DagState, list[int]] = {}
        for dag, node in map(self._place_of, names):
            nodes.setdefault(dag, []).append(node)
        return nodes

    def _reset(self, dag: DagState, nodes: Iterable[int], now: float) -> None:
        if names := [dag.graph.names[node] for node in sorted(nodes) if not dag.specs[node].done]:
            self._record(facts.NodesReset(now, dag.id, names, if_changed=True))


def _has_begun(dag: DagState, node: int) -> bool:
    return dag.nodes.states[node] == DONE or (node in dag.attempts and dag.nodes.states[node] != WAITING)


def _children(graph: Graph, nodes: Iterable[int]) -> set[int]:
    size, after = len(graph.names), {vertex for node in nodes for vertex in graph.successors(node)}
    return {child for vertex in after for child in ([vertex] if vertex < size else graph.successors(vertex))}


def _descendants(graph: Graph, nodes: Iterable[int]) -> list[int]:
    reached: set[int] = set()
    stack = [*nodes]
    while stack:
        new = set(graph.successors(stack.pop())) - reached
        reached |= new
        stack += new
    return [vertex for vertex in reached if vertex < len(graph.names)]
