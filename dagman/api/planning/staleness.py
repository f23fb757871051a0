"""Which nodes have to run, and why."""

import os
import pickle
from collections.abc import Callable, Iterator

from dagman.api.building.options import is_url
from dagman.api.building.wiring import Wiring, scripts_of
from dagman.api.functions.calls import Call
from dagman.api.functions.fingerprint import digest_of_plain
from dagman.api.job.call import HEADER, VERSION
from dagman.api.nodes import Expansion, Node, StorkWork, WorkFromFile
from dagman.api.planning.ledger import LedgerEntry, PythonLedger
from dagman.api.planning.stamps import ABSENT, UNKNOWN, Stamper
from dagman.api.writing.paths import WorkflowPaths
from dagman.graph.analysis import topological_order
from dagman.graph.spec import Kind, Role

_SIZE_OF_NONE = len(HEADER % (b"value", VERSION) + pickle.dumps(None))
NEW = "it has not run before"
# Submit commands and Stork attributes that say where and how patiently work is done, and not what comes of it.
_TUNING = (
    *("request_", "retry_request_", "batch_", "periodic_", "accounting_", "allowed_", "requirements", "rank"),
    *("dag_backend", "max_retr", "priority", "restart_in", "mirrors", "alt_protocols", "duration"),
)
_SUBJECTS: dict[type, str] = {
    Call: "function",
    WorkFromFile: "file",
    StorkWork: "request",
    Wiring: "workflow",
}


def definition_of(node: Node) -> str:
    """Three digests: of its work, of that work's arguments, and of the settings that can change its result."""
    work, (spec, environment, commands, *_) = node.work, node.settings
    what: object
    arguments: object = None
    if isinstance(work, Call):
        what = work.function.digest
        pieces = [(slot, piece.digest) for slot, piece in work.pieces]
        arguments = work.digest, pieces, sorted({each.name for each in work.nodes})
    elif isinstance(work, WorkFromFile):
        what = work.source if isinstance(work.source, str) else work.source.text
        arguments = [tuple(each) for each in work.variables if _matters(each.name)]
    elif isinstance(work, StorkWork):
        what = work.kind, [pair for pair in work.attributes if _matters(pair[0])]
    elif isinstance(work, Wiring):
        what = [
            (each.name, definition_of(each), [up.name for up in work.parents[each.index]])
            for each in work.nodes
        ]
    else:
        what = None if isinstance(work, Expansion) else work
    scripts = [script[:2] if script else None for script in (spec.pre, spec.post)]
    commands = tuple(pair for pair in commands if _matters(pair[0]))
    settings = (
        environment,
        commands,
        scripts,
        spec.noop,
        spec.folder,
        spec.pre_skip,
        *filter(None, [node.settings.conda]),
    )
    return " ".join([digest_of_plain(part)[:12].hex() for part in (what, arguments, settings)])


def _matters(name: str) -> bool:
    return not name.lower().startswith(_TUNING)


class Assessment:
    """`reasons` has every node that is to run. Those in `resumable` have begun, and what they did still counts."""

    def __init__(
        self, wiring: Wiring, paths: WorkflowPaths, ledger: PythonLedger, may_stay: Callable[[Node], bool]
    ) -> None:
        """`may_stay` is asked of the nodes that are done: a run that is taken over has a say in that."""
        self._wiring, self._paths, self._ledger = wiring, paths, ledger
        self._stamper = Stamper(wiring.folder)
        self._read_as_text = {
            each for node in wiring.nodes if isinstance(node.work, Call) for each in node.work.nodes
        }
        self._fresh = {node: self._new_record(node) for node in wiring.nodes if not node.settings.spec.done}
        self.reasons: dict[Node, str] = {}
        self.resumable: set[Node] = set()
        for node, fresh in self._fresh.items():
            record = ledger.records.get(node.name)
            if change := self._change(node, record, fresh):
                self.reasons[node] = change
            elif record and not (record.done and may_stay(node)):
                self.reasons[node] = record.why or "the run that is taken over had not come to it"
                self.resumable.update(() if record.done else (node,))
        self._find_overtaken()
        self._spread()

    def enter(self, going_on: set[Node]) -> None:
        """Bring the ledger in line with the workflow. The nodes in `going_on` keep the start that they have made."""
        records = self._ledger.records
        made = {path for node in self.reasons for path in self._fresh[node].outputs}
        has_newcomers = NEW in self.reasons.values()
        # A node that has left the workflow may come back as it was, unless another may have taken its place.
        for name in records.keys() - self._wiring.graph.index.keys():
            record = records[name]
            is_replaced = has_newcomers and not (record.outputs or self._has_value(name))
            if is_replaced or not (record.done and made.isdisjoint(record.outputs)):
                del records[name]
        for node, fresh in self._fresh.items():
            if node in self.reasons and node not in going_on:
                fresh.why, records[node.name] = self.reasons[node], fresh
            else:
                record = records[node.name]
                record.outputs = fresh.outputs
                record.inputs = {path: record.inputs[path] for path in fresh.inputs}

    def _has_value(self, name: str) -> bool:
        """Other than None. A node with neither that nor outputs was run for effects that we cannot see."""
        path = os.path.join(self._wiring.folder, self._paths.value_file(name))
        return os.path.exists(path) and os.path.getsize(path) > _SIZE_OF_NONE

    def _new_record(self, node: Node) -> LedgerEntry:
        spec, wiring = node.settings.spec, self._wiring
        read = *node.inputs, *wiring.tools_of(node), *sorted(scripts_of([node]))
        inputs = dict.fromkeys([path for path in read if not is_url(path)], UNKNOWN)
        outputs = [wiring.key(path) for path in node.outputs if not (spec.noop or is_url(path))]
        record = LedgerEntry(definition_of(node), "job", inputs, outputs)
        if spec.noop or spec.kind is Kind.SUBDAG:
            record.kind = "noop" if spec.noop else "subdag"
        return record

    def _change(self, node: Node, record: LedgerEntry | None, fresh: LedgerEntry) -> str:
        """What is different about the node itself since it last began."""
        if (role := node.settings.spec.role) is not Role.NORMAL:
            return f"a {role.value} node always runs"
        if record is None or (not record.turn and record.why == NEW):
            return NEW
        if record.definition != fresh.definition:
            subjects = _SUBJECTS.get(type(node.work), "command"), "arguments", "settings"
            pairs = zip(subjects, record.definition.split(), fresh.definition.split(), strict=True)
            return f"its {' and '.join(subject for subject, then, now in pairs if then != now)} changed"
        if not record.turn:
            return record.why
        for path in fresh.inputs:
            if path not in record.inputs:
                return f"it has a new input, {path}"
            if not (self._was_removed(path) or self._stamper.is_as(path, record.inputs[path])):
                return f"its input {path} {'is gone' if self._stamper.quick(path) is ABSENT else 'changed'}"
        for path in fresh.outputs if record.done else ():
            if not (self._exists(path) or self._wiring.remover_of(path)):
                return f"its output {path} is gone"
        if record.done and not all(map(self._exists, self._value_files(node, self._paths))):
            return "its stored value is gone"
        return ""

    def _value_files(self, node: Node, paths: WorkflowPaths) -> Iterator[str]:
        how, path = paths.value(node)
        if how == "pickle" or (how == "text" and node in self._read_as_text):
            yield path
        elif isinstance(node.work, Wiring) and not node.settings.spec.noop:
            for inner in node.work.nodes:
                yield from self._value_files(inner, paths.inner(node))

    def _exists(self, path: str) -> bool:
        return os.path.exists(os.path.join(self._wiring.folder, path))

    def _was_removed(self, path: str) -> bool:
        """By a node of this workflow."""
        return bool(self._wiring.remover_of(path)) and self._stamper.quick(path) is ABSENT

    def _find_overtaken(self) -> None:
        """Nodes with a parent that has run since they did, while they were not in the workflow or not run."""
        graph, nodes, records = self._wiring.graph, self._wiring.nodes, self._ledger.records
        latest = [(0, "")] * graph.vertices  # among the parents
        for vertex in topological_order(graph):
            passed_on = latest[vertex]
            if vertex < len(nodes):
                node, record = nodes[vertex], records.get(nodes[vertex].name)
                turn = record.turn if record and node in self._fresh else 0
                if 0 < turn < passed_on[0]:
                    self._outdate(node, f"{passed_on[1]} has run since it did")
                passed_on = turn, node.name
            for child in graph.successors(vertex):
                latest[child] = max(latest[child], passed_on)

    def _outdate(self, node: Node, reason: str) -> bool:
        """Whether this is news."""
        if node in self.reasons and node not in self.resumable:
            return False
        self.reasons[node] = reason
        self.resumable.discard(node)
        return True

    def _spread(self) -> None:
        """To all descendants, and back to the nodes that made what has since been removed or released."""
        graph, nodes = self._wiring.graph, self._wiring.nodes
        unseen = [(node.index, node) for node in self.reasons]
        passed = set()
        while unseen:
            vertex, cause = unseen.pop()
            if vertex < len(nodes):
                for maker, reason in self._needs(cause):
                    if maker in self._fresh and maker not in self.reasons and self._outdate(maker, reason):
                        unseen.append((maker.index, maker))
            for child in graph.successors(vertex):
                if child >= len(nodes):
                    if child not in passed:
                        passed.add(child)
                        unseen.append((child, cause))
                elif nodes[child] in self._fresh and self._outdate(nodes[child], f"{cause.name} runs again"):
                    unseen.append((child, nodes[child]))

    def _needs(self, node: Node) -> Iterator[tuple[Node, str]]:
        wiring = self._wiring
        for path in node.inputs if wiring.removers else ():
            remover = wiring.remover_of(path)
            if remover and (self._has_begun(remover) if is_url(path) else self._was_removed(path)):
                for maker in wiring.makers_of(path):
                    yield maker, f"{node.name} needs its output, which {remover.name} removed"
        if isinstance(node.work, StorkWork) and node.work.kind == "transfer" and (lot := node.work.lot):
            for child in wiring.graph.children(lot.index) if lot not in self.reasons else ():
                work = wiring.nodes[child].work if child < len(wiring.nodes) else None
                if (
                    isinstance(work, StorkWork)
                    and work.kind == "release"
                    and self._has_begun(wiring.nodes[child])
                ):
                    yield lot, f"{node.name} needs the space, which was released"

    def _has_begun(self, node: Node) -> bool:
        record = self._ledger.records.get(node.name)
        return bool(record and record.turn)
