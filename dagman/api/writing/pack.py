"""The one file that holds all the calls of a workflow. job/call.py reads it."""

import pickle
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from dagman.api.functions.calls import Call, Piece
from dagman.api.functions.modules import Source, search_path, source_of
from dagman.api.nodes import Node
from dagman.api.writing.paths import WorkflowPaths

_CLOUDPICKLE = ("cloudpickle", "cloudpickle.cloudpickle", "cloudpickle.cloudpickle_fast")


class PackWriter:
    def __init__(self, paths: WorkflowPaths, calls: Iterable[tuple[Node, Call]]) -> None:
        self.parts: list[bytes] = []
        self.offsets: dict[Node, int] = {}
        self._paths = paths
        self._length = 0
        self._shared: dict[object, int] = {}
        self._contexts: dict[object, int] = {}
        # For a host whose Python lacks cloudpickle.
        spare = (source_of(name, installed=True) for name in _CLOUDPICKLE)
        self._spare = self._modules({source.name: source for source in spare if source})
        self._path = search_path()
        for node, call in calls:
            pieces = [(slot, *self._piece(piece)) for slot, piece in call.pieces]
            entry = (
                self._context(call),
                paths.value(node)[1],
                self._piece(call.function),
                call.arguments,
                pieces,
            )
            self.offsets[node] = self._add(entry)

    def _add(self, record: object) -> int:
        self.parts.append(part := pickle.dumps(record))
        self._length += len(part)
        return self._length - len(part)

    def _once(self, record: object) -> int:
        if record not in self._shared:
            self._shared[record] = self._add(record)
        return self._shared[record]

    def _piece(self, piece: Piece) -> tuple[int, list[tuple[str, Any]]]:
        return self._once((piece.classes, piece.data)), list(map(self._paths.value, piece.nodes))

    def _context(self, call: Call) -> int:
        pieces = [call.function, *(piece for _, piece in call.pieces if piece.modules or piece.texts)]
        if (key := tuple([id(piece.texts) for piece in pieces])) not in self._contexts:
            modules = {name: source for piece in pieces for name, source in piece.modules.items()}
            texts = {name: self._once(text) for piece in pieces for name, text in piece.texts.items()}
            context = {
                "python": sys.version_info[:2],
                "path": self._path,
                "modules": self._modules(modules),
                "spare modules": self._spare,
                "texts": texts,
            }
            same = repr((context["modules"], texts))
            self._contexts[key] = self._contexts[same] = self._contexts.get(same) or self._add(context)
        return self._contexts[key]

    def _modules(self, sources: Mapping[str, Source]) -> dict[str, object]:
        return {
            name: (origin, None if folders is None else list(folders), self._once(text))
            for name, origin, folders, text, _, _ in sources.values()
            if text is not None
        }
