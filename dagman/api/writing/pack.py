"""The files that hold the calls of a workflow, as rows of pickles. job/call.py reads them.

    calls-HASH.pack   the pack: the contexts (what a kind of call imports), modules, and the first megabyte of calls
    part-HASH.pack    each further megabyte of calls
    data-HASH.pack    one large segment of an argument, as it is

A job needs the pack and those others that its call refers to, so that what it is sent does not grow with the workflow.
"""

import os
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from dagman.api.functions.calls import Call, Piece, Slot
from dagman.api.functions.modules import Source, is_installed_file, search_path, source_of_library
from dagman.api.functions.segments import Segments
from dagman.api.job.draws import ALONE, SHARED_OUTSIDE
from dagman.api.nodes import Expansion, Node
from dagman.api.writing.generator_users import GeneratorUsers
from dagman.api.writing.paths import WorkflowPaths

_CLOUDPICKLE = ("cloudpickle", "cloudpickle.cloudpickle", "cloudpickle.cloudpickle_fast")
_JOB = Path(__file__).parents[1] / "job"
_HELPERS = ("draws", "fork_server", "unsent_paths")
_PART_BYTES = 1 << 20


class PackedCall(NamedTuple):
    words: str  # for call.py, after the pack's name
    files: Sequence[str]  # that it needs besides the pack


class _PackFile:
    def __init__(self) -> None:
        self.name = ""  # once it is full; the pack itself is always called ""
        self.pickles: list[bytes] = []
        self.length = 0

    def add(self, record: object) -> int:
        self.pickles.append(data := pickle.dumps(record))
        self.length += len(data)
        return self.length - len(data)


class PackWriter:
    def __init__(
        self,
        paths: WorkflowPaths,
        folder: str,
        calls: Iterable[tuple[Node, Call]],
        generator_users: GeneratorUsers,
    ) -> None:
        self.files: dict[str, Sequence[bytes]] = {}  # by name, in the workflow's folder of files
        self.source_texts: dict[str, bytes] = {}  # of the user's files that the calls have code of, by path
        self._paths, self._folder, self._generator_users = paths, folder, generator_users
        self._pack = self._part = _PackFile()
        self._offsets: dict[object, int] = {}  # in the pack
        self._pieces: dict[tuple[bytes, Segments], tuple[_PackFile, int, list[str]]] = {}
        self._contexts: dict[object, tuple[int, list[str]]] = {}
        # The modules that a node's value may name, each set of them with one piece that has it.
        self._carried: dict[Node, dict[frozenset[Source], Piece]] = {}
        # For a host whose Python lacks cloudpickle.
        spare = map(source_of_library, _CLOUDPICKLE)
        self._common = {
            "python": sys.version_info[:2],
            "dag": paths.dag,
            "path": search_path(),
            "spare modules": self._modules({source.name: source for source in spare if source}),
            "helpers": {name: self._once((_JOB / f"{name}.py").read_bytes()) for name in _HELPERS},
        }
        added = [(node, *self._add_call(node, call)) for node, call in calls]
        self._close_part()
        self.name = self._named("calls", self._pack.pickles)
        self.calls = {
            node: PackedCall(f"{context} {part.name}:{offset}", [part.name, *files])
            if part.name
            else PackedCall(f"{context} {offset}", files)
            for node, context, part, offset, files in added
        }

    def _add_call(self, node: Node, call: Call) -> tuple[int, _PackFile, int, Sequence[str]]:
        if self._part.length > _PART_BYTES:
            self._close_part()
        context, data_files = self._context(call, self._carried_to(node, call))
        files = [*data_files]
        alone: dict[Slot, object] = {None: self._piece(call.function, files)}
        alone |= {slot: self._piece(piece, files) for slot, piece in call.pieces}
        together = {slot: alone.pop(slot) for slot in call.together}
        groups = [{slot: piece} for slot, piece in alone.items()]
        if together:  # the function comes first, with what the script has set for it
            groups.insert(0 if None in together else 1, together)
        with_setups = [slot for slot, piece in ((None, call.function), *call.pieces) if piece.has_setups]
        entry: tuple[object, ...] = self._paths.value(node)[1], call.arguments, groups, with_setups
        if call.generators and not node.settings.spec.noop:
            entry += self._generator_users.folder, self._generators(node, call)
        return context, self._part, self._part.add(entry), tuple(dict.fromkeys(files))

    def _generators(self, node: Node, call: Call) -> list[tuple[str, str, int]]:
        """As `DrawWatch.add_sent` takes them."""
        users = self._generator_users
        return [
            (
                state,
                own,
                SHARED_OUTSIDE
                if state in users.shared_outside
                else ALONE
                if marks == own
                else self._once(marks),
            )
            for state, own, marks in users.of(self._paths.value_file(node.name), call)
        ]

    def _carried_to(self, node: Node, call: Call) -> dict[frozenset[Source], Piece]:
        """A call needs the modules of those before it, since their values may be instances of classes there."""
        carried: dict[frozenset[Source], Piece] = {}
        for parent in call.nodes if self._carried else ():
            carried |= self._carried.get(parent.work.writer if type(parent.work) is Expansion else parent, {})
        own = (call.function, *(piece for _, piece in call.pieces))
        if passed_on := {frozenset(each.modules.values()): each for each in own if each.modules} | carried:
            self._carried[node] = passed_on
        return carried

    def _close_part(self) -> None:
        if self._part is not self._pack:
            self._part.name = self._named("part", self._part.pickles)
        self._part = _PackFile()

    def _named(self, kind: str, contents: Sequence[bytes]) -> str:
        digest = sha256()
        for each in contents:
            digest.update(each)
        self.files[name := f"{kind}-{digest.hexdigest()[:12]}.pack"] = contents
        return name

    def _once(self, record: object) -> int:
        if record not in self._offsets:
            self._offsets[record] = self._pack.add(record)
        return self._offsets[record]

    def _piece(self, piece: Piece, files: list[str]) -> tuple[str | None, int, list[tuple[str, object]]]:
        """Its file, which is None for the call's own, its offset, and where the values of its nodes are."""
        if (key := (piece.classes, piece.data)) not in self._pieces:
            large: list[str] = []
            offset = self._part.add((piece.classes, self._segments(piece.data, large)))
            self._pieces[key] = self._part, offset, large
        part, offset, large = self._pieces[key]
        files += [part.name, *large] if part.name else large
        return None if part is self._part else part.name, offset, list(map(self._paths.value, piece.nodes))

    def _segments(self, segments: Segments, files: list[str]) -> tuple[bytes | str, ...]:
        """With the name of a file in the place of each large one. Those names are added to `files`."""
        stored: list[bytes | str] = []
        for segment in segments:
            if isinstance(segment, bytes):
                stored.append(segment)
            else:
                self.files[name := f"data-{segment.digest.hex()[:12]}.pack"] = [segment.data]
                stored.append(name)
                files.append(name)
        return tuple(stored)

    def _context(self, call: Call, carried: Mapping[frozenset[Source], Piece]) -> tuple[int, list[str]]:
        """Its offset, and the large data files that it needs. Calls with the same context share a fork server."""
        pieces = [
            call.function,
            *(each for _, each in call.pieces if each.modules or each.texts or each.libraries),
        ]
        if (key := (*[id(piece.texts) for piece in pieces], *carried, call.arithmetic)) not in self._contexts:
            large: list[str] = []
            sets_variables = any(piece.libraries is None for piece in pieces)
            libraries = [] if sets_variables else [name for piece in pieces for name in piece.libraries or ()]
            libraries += [] if sets_variables else [name for name, _ in call.arithmetic]
            # For the script's own code, and for values that plain pickles cannot hold.
            is_plain = all(name.partition(".")[0] in sys.stdlib_module_names for name in libraries)
            if not is_plain or any(_needs_cloudpickle(piece) for piece in pieces):
                libraries.insert(0, "cloudpickle")
            with_carried = [*carried.values(), *pieces]
            own = {
                "modules": self._modules(
                    {name: each for piece in with_carried for name, each in piece.modules.items()}
                ),
                "texts": {name: self._once(text) for piece in pieces for name, text in piece.texts.items()},
                "versions": {name: each for piece in pieces for name, each in piece.versions.items()},
                "libraries": list(dict.fromkeys(libraries)),
                "variables": call.variables,
                "arithmetic": call.arithmetic,
                "folders": [
                    path for path in call.function.paths if os.path.isdir(os.path.join(self._folder, path))
                ],
                "data files": {
                    folder: {
                        name: (mode, self._once(self._segments(segments, large)))
                        for name, (mode, segments) in package.files.items()
                    }
                    for piece in with_carried
                    for folder, package in piece.data_files.items()
                },
            }
            if (same := repr(own)) not in self._contexts:
                for piece in pieces:
                    self._note_sources(piece)
                self._contexts[same] = self._pack.add(self._common | own), large
            self._contexts[key] = self._contexts[same]
        return self._contexts[key]

    def _note_sources(self, piece: Piece) -> None:
        for path, text in piece.texts.items():
            if os.path.isfile(path) and not is_installed_file(path):
                self.source_texts[os.path.abspath(path)] = text.encode(errors="surrogateescape")
        self.source_texts |= {
            each.origin: each.text for each in piece.modules.values() if each.origin and each.text
        }

    def _modules(self, sources: Mapping[str, Source]) -> dict[str, object]:
        return {
            name: (each.origin, None if each.folders is None else list(each.folders), self._once(each.text))
            for name, each in sources.items()
            if each.text is not None
        }


def _needs_cloudpickle(piece: Piece) -> bool:
    return any(b"cloudpickle" in each for each in piece.data if isinstance(each, bytes))
