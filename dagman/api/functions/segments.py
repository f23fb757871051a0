"""Cutting pickles so that the large parts which many of them share are kept, hashed and stored only once."""

from hashlib import sha256
from pickle import PickleBuffer
from typing import Any

LARGE = 1 << 20
_SAMPLED_BYTES = 1024


class LargeSegment:
    """Equal ones from one `SegmentStore` are the same object."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # As `digest_of_plain` has it, without a copy: marshal writes this before the bytes.
        total = sha256(b"s" + (len(data) % 2**32).to_bytes(4, "little"))
        total.update(data)
        self.digest = total.digest()


Segments = tuple[bytes | LargeSegment, ...]


class SegmentStore:
    def __init__(self) -> None:
        self._by_sample: dict[tuple[int, bytes], list[LargeSegment]] = {}

    def segment(self, data: bytes | memoryview) -> LargeSegment:
        """An array may have been changed since it was last seen. Comparing it is many times quicker than a hash."""
        sample = bytes(data[:: len(data) // _SAMPLED_BYTES])
        alike = self._by_sample.setdefault((len(data), sample), [])
        for known in reversed(alike):
            if known.data.startswith(data):
                return known
        alike.append(LargeSegment(bytes(data)))
        return alike[-1]

    def cut(self, data: bytes) -> Segments:
        return (self.segment(data) if len(data) >= LARGE else data,)


class SegmentWriter:
    """A file for a pickler, which writes the contents of a large array or text in a call of their own."""

    def __init__(self, store: SegmentStore) -> None:
        self._store = store
        self._segments: Segments = ()
        self._small: list[bytes] = []

    def write(self, chunk: Any) -> None:
        data = PickleBuffer(chunk).raw()
        if len(data) < LARGE:
            self._small.append(bytes(data))
        else:
            self._segments = (*self.take(), self._store.segment(data))

    def take(self) -> Segments:
        """What has been written since the last time."""
        taken = self._segments + self._store.cut(b"".join(self._small))
        self._segments, self._small = (), []
        return taken
