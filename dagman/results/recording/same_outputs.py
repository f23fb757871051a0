"""Whether the outputs of a node that has run again came out as they were, so that its children are spared."""

from collections.abc import Callable, Iterator

from dagman.engine.state.dag import DagState
from dagman.results.comparing.assessment import Assessor
from dagman.results.comparing.own_changes import Became
from dagman.results.files.stamps import LARGEST_READ
from dagman.results.records.record import ABSENT, NO_FILES, Result, Stamps, is_remote

# Of the lasting outputs of a node that runs again. The manager does nothing else while it reads them.
_LARGEST_COMPARED = 256 << 20


class SameOutputs:
    def __init__(self, assessor: Assessor, note_renewed: Callable[[Iterator[Became]], object]) -> None:
        """`note_renewed` hears of files that have a new time and their old content."""
        self._assessor, self._stamper, self._note_renewed = assessor, assessor.observer.stamper, note_renewed
        self._large: dict[str, Stamps] = {}  # by node: with digests, as they were before it ran again

    def read_large_ones(self, dag: DagState, node: int, name: str) -> None:
        """A large file is read only once there is a reason to: its node runs again, and children may be spared."""
        if name in self._large or not dag.graph.successors(node):
            return
        history = self._assessor.history
        large = {
            key: then
            for key, then in (history.result(name) or Result()).outputs.items()
            if then.size > 0 and not history.with_digest(key, then).digest and self._stamper.exists(key)
        }
        if large and sum(then.size for then in large.values()) <= _LARGEST_COMPARED:
            stamps = {key: self._stamper.stamp(key, largest=then.size) for key, then in large.items()}
            self._large[name] = {key: now for key, now in stamps.items() if now[:2] == large[key][:2]}

    def are_same(self, name: str, before: Stamps, after: Stamps) -> bool:
        if before.keys() != after.keys() or any(map(is_remote, after)):
            return False
        large, renewed = self._large.get(name, NO_FILES), []
        for key, now in after.items():
            then = large.get(key) or self._assessor.history.with_digest(key, before[key])
            if then[:2] == now[:2] and then.digest in ("", now.digest) and now != ABSENT:
                continue
            if then.size != now.size or (now.size >= 0 and not then.digest):
                return False
            if now.size >= 0 and self._stamper.stamp(key, largest=now.size).digest != then.digest:
                return False
            if key in large or now.size > LARGEST_READ:  # its readers know it by its time
                renewed.append((key, then.size, then.modified_ns, now))
        self._note_renewed(iter(renewed))
        return any(stamp != ABSENT for stamp in after.values())

    def forget(self, name: str) -> None:
        self._large.pop(name, None)
