"""A file's bytes on their way: cutting and hashing them."""

import hashlib
from collections.abc import Iterator
from typing import Protocol

CHUNK = 1 << 20
Chunks = Iterator[bytes]


class Hash(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


class Cutter:
    """Chunks, dealt out in runs of a given size."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._left_over = b""

    def take(self, size: int) -> Chunks:
        """The next `size` bytes, or all that remain."""
        while size and (chunk := self._left_over or next(self._chunks, b"")):
            chunk, self._left_over = chunk[:size], chunk[size:]
            size -= len(chunk)
            yield chunk

    def rest(self) -> Chunks:
        if self._left_over:
            yield self._left_over
        yield from self._chunks


def hashed(chunks: Chunks, digest: Hash) -> Chunks:
    for chunk in chunks:
        digest.update(chunk)
        yield chunk


def digest_of(chunks: Chunks, algorithm: str) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
