"""Telling the files that a workflow made from those that must not be lost."""

from contextlib import closing

from dagman.folder.layout import RunFolder
from dagman.results.files.stamps import Stamper
from dagman.results.records.history import History
from dagman.results.records.record import ABSENT, Result, Stamp


class OwnFiles:
    """The declared outputs of each node's latest result, also of nodes that have to run again or have left the
    DAG. Paths are absolute."""

    def __init__(self, folder: RunFolder) -> None:
        self._stamper = Stamper(folder)
        self._made: dict[str, list[tuple[str, Stamp]]] = {}  # by key: by which node, and how it looked
        with closing(History(folder, whole=True)) as history:
            for name in history.names():
                if result := history.result(name):
                    self.add(name, result)

    def add(self, node: str, result: Result) -> None:
        for key, stamp in result.outputs.items():
            if stamp != ABSENT:
                self._made.setdefault(key, []).append((node, stamp))

    def makers(self, path: str) -> set[str]:
        return {node for node, _ in self._made.get(self._stamper.key(path), ())}

    def was_made(self, path: str) -> bool:
        return self._stamper.key(path) in self._made

    def is_own(self, path: str, at: str | None = None) -> bool:
        """Whether a node made this file, and nobody has edited it since. It may have been moved to `at`."""
        made = self._made.get(self._stamper.key(path), ())
        key = self._stamper.key(at or path)
        now = self._stamper.glance(key) if made else ABSENT
        return now != ABSENT and any(self._stamper.is_as(key, now, then) for _, then in made)
