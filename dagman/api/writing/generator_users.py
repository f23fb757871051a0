"""Which calls of a workflow and of its sub-DAGs get the same random generator, with no new seed in between."""

from collections.abc import Iterator
from functools import cached_property

from dagman.api.building.wiring import Wiring
from dagman.api.functions.calls import Call
from dagman.api.job.draws import short_digest
from dagman.api.writing.expansion import Surroundings
from dagman.api.writing.paths import WorkflowPaths

_Identity = tuple[int, str]


class GeneratorUsers:
    def __init__(self, wiring: Wiring, paths: WorkflowPaths) -> None:
        self._wiring, self._paths = wiring, paths
        self.folder = f"{paths.files}/draws"  # of the marks that job/draws.py leaves
        outer = Surroundings.of_this_job() if paths.is_expansion else None
        self.shared_outside = outer.shared_generators if outer else ()

    def of(self, value_file: str, call: Call) -> list[tuple[str, str, str]]:
        """For each of its generators, the least shared first: the state, its own mark, and those of all who get it."""
        marks = zip(call.generators, _marks_of(value_file, call), strict=True)
        found = [(each.state, mark, self._marks[identity]) for each, (identity, mark) in marks]
        return sorted(found, key=lambda each: len(each[2]))

    def shared_by(self, value_file: str, call: Call) -> list[str]:
        """The states of those of its generators that other calls get too."""
        found = self.of(value_file, call)
        return [state for state, own, marks in found if marks != own or state in self.shared_outside]

    @cached_property
    def _marks(self) -> dict[_Identity, str]:
        marks: dict[_Identity, list[str]] = {}
        for identity, mark in _all_marks(self._wiring, self._paths):
            marks.setdefault(identity, []).append(mark)
        return {identity: " ".join(each) for identity, each in marks.items()}


def _all_marks(wiring: Wiring, paths: WorkflowPaths) -> Iterator[tuple[_Identity, str]]:
    for node in wiring.nodes:
        if type(node.work) is Call and node.work.generators and not node.settings.spec.noop:
            yield from _marks_of(paths.value_file(node.name), node.work)
    for node, inner in wiring.subdags:
        yield from _all_marks(inner, paths.inner(node))


def _marks_of(value_file: str, call: Call) -> Iterator[tuple[_Identity, str]]:
    """A call that has been edited gets other marks, so that those which it left before no longer count."""
    digests = [
        call.digest.hex(),
        call.function.digest.hex(),
        *(piece.digest.hex() for _, piece in call.pieces),
    ]
    for number, each in enumerate(call.generators):
        yield (id(each.original), each.stream), short_digest((value_file, digests, number))
