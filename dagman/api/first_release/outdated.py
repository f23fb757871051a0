"""Which of the first release's results are out of date. Its journal says only that a node succeeded, which counts
as current. The next run writes these findings and a record for each other node, and the ledger is needed no more."""

import mmap
import os
from collections.abc import Iterator

from dagman.api.building.wiring import Wiring, scripts_of
from dagman.api.first_release.ledger import LedgerEntry, PythonLedger
from dagman.api.first_release.stamps import ABSENT, LedgerStamper
from dagman.api.functions.calls import Call, Piece
from dagman.api.functions.fingerprint import digest_of_plain
from dagman.api.nodes import Node, StorkWork, WorkFromFile
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.paths import is_url
from dagman.folder.layout import RunFolder
from dagman.graph.spec import Kind, Role
from dagman.journal.file import survey
from dagman.results.comparing.assessment import NEW
from dagman.results.records.history import History

# The beginnings of the names that its digests left out.
_NOT_DIGESTED = (
    *("request_", "retry_request_", "batch_", "periodic_", "accounting_", "allowed_", "requirements", "rank"),
    *("dag_backend", "max_retr", "priority", "restart_in", "mirrors", "alt_protocols", "duration"),
)
_SUBJECTS: dict[type, str] = {
    Call: "function",
    WorkFromFile: "file",
    StorkWork: "request",
    Wiring: "workflow",
}


def outdated_nodes(
    wiring: Wiring, paths: WorkflowPaths, run_folder: RunFolder, history: History
) -> dict[str, str]:
    """By full name, with the reasons. It writes nothing."""
    nodes = [node for node in wiring.nodes if node.settings.spec.role is Role.NORMAL]
    if was_read := _has_run_by_records(run_folder):  # a node that was left out of that run may come back
        nodes = [node for node in nodes if history.stands(node.name) and not history.result(node.name)]
    if not nodes:
        return {}
    ledger, stamper = PythonLedger(run_folder), LedgerStamper(wiring.folder)
    if not was_read:
        ledger.catch_up(stamper)
    last_run = survey(run_folder.journal).last_run
    is_taken_over = last_run is not None and not last_run.ended  # then the jobs that it has out go on
    comparison, outdated = _LedgerComparison(wiring, paths, ledger, stamper), {}
    for node in nodes:
        entry = ledger.entries.get(node.name)
        why = change = comparison.change(node)
        if entry and not (change or entry.done or is_taken_over or node.settings.spec.done):
            why = entry.why
        if why:
            outdated[node.name] = why
        if why and node.settings.spec.kind is Kind.SUBDAG:
            outdated |= dict.fromkeys(_inner_nodes(history, node.name, only_unfinished=not change), why)
    return outdated


def _has_run_by_records(run_folder: RunFolder) -> bool:
    with open(run_folder.journal, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            return text.find(b'"by_records":true') >= 0  # quotes in a user's text are escaped


def _inner_nodes(history: History, subdag: str, *, only_unfinished: bool) -> Iterator[str]:
    for name in history.names():
        if name.startswith(f"{subdag}/"):
            path, _, own_name = name.rpartition("/")
            last = history.openings[f"{path}/"]
            is_finished = history.ended(name) > last.offset or own_name in history.fact_of(last).done
            if not (only_unfinished and is_finished):
                yield name


class _LedgerComparison:
    def __init__(
        self, wiring: Wiring, paths: WorkflowPaths, ledger: PythonLedger, stamper: LedgerStamper
    ) -> None:
        self._wiring, self._paths, self._entries, self._stamper = wiring, paths, ledger.entries, stamper

    def change(self, node: Node) -> str:
        """What is different about the node since it last began."""
        entry = self._entries.get(node.name)
        if node.settings.spec.done:
            return ""
        if entry is None or (not entry.turn and entry.why == NEW):
            return NEW
        subjects = _SUBJECTS.get(type(node.work), "command"), "arguments", "settings"
        pairs = zip(subjects, entry.definition.split(), _definition(node).split(), strict=True)
        if changed := [subject for subject, then, now in pairs if then != now]:
            return f"its {' and '.join(changed)} changed"
        if not entry.turn:
            return entry.why
        for parent in self._wiring.parents[node.index]:
            if (before := self._entries.get(parent.name)) and before.turn > entry.turn:
                return f"{parent.name} has run since it did"
        return self._other_inputs(node, entry) or (self._missing_output(node) if entry.done else "")

    def _other_inputs(self, node: Node, entry: LedgerEntry) -> str:
        for path in node.inputs:
            if not (path in entry.inputs or is_url(path)):
                return f"it has a new input, {path}"
        read = {*node.inputs, *self._wiring.tools_of(node), *scripts_of([node])}
        for path, then in entry.inputs.items():
            is_gone = self._stamper.quick(path) is ABSENT
            if path not in read:
                return f"{path} is no longer its input"
            if not (self._stamper.is_as(path, then) or (is_gone and self._wiring.remover_of(path))):
                return f"its input {path} {'is gone' if is_gone else 'changed'}"
        return ""

    def _missing_output(self, node: Node) -> str:
        for path in () if node.settings.spec.noop else node.outputs:
            if not (is_url(path) or self._exists(path) or self._wiring.remover_of(path)):
                return f"its output {path} is gone"
        how, path = self._paths.value(node)
        return "its stored value is gone" if how == "pickle" and not self._exists(path) else ""

    def _exists(self, path: str) -> bool:
        return os.path.exists(os.path.join(self._wiring.folder, path))


def _definition(node: Node) -> str:
    """The three digests that the ledger would have for the node as it is now."""
    work, spec = node.work, node.settings.spec
    what: object = work if isinstance(work, str | list) else None
    arguments: object = None
    if isinstance(work, Call):
        what = _digest_of_code(work.function)
        pieces = [(slot, _digest_of_code(piece)) for slot, piece in work.pieces]
        arguments = work.digest, pieces, sorted({each.name for each in work.nodes})
    elif isinstance(work, WorkFromFile):
        what = work.source if isinstance(work.source, str) else work.source.text
        arguments = [tuple(each) for each in work.variables if _is_digested(each.name)]
    elif isinstance(work, StorkWork):
        what = work.kind, [pair for pair in work.attributes if _is_digested(pair[0])]
    elif isinstance(work, Wiring):
        what = [
            (each.name, _definition(each), [up.name for up in work.parents[each.index]])
            for each in work.nodes
        ]
    scripts = [script[:2] if script else None for script in (spec.pre, spec.post)]
    commands = tuple(pair for pair in node.settings.commands if _is_digested(pair[0]))
    settings = node.settings.environment, commands, scripts, spec.noop, spec.folder, spec.pre_skip
    return " ".join([digest_of_plain(part)[:12].hex() for part in (what, arguments, settings)])


def _digest_of_code(piece: Piece) -> bytes:
    """Without the digests of packages' data files, which follow its SHA-256 now."""
    return piece.digest[:32] if piece.data_files else piece.digest


def _is_digested(name: str) -> bool:
    return not name.lower().startswith(_NOT_DIGESTED)
