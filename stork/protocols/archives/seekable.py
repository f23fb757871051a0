"""An archive on any store, as a file that `zipfile` and `tarfile` can seek in."""

import bz2
import gzip
import io
import lzma
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO, Any, ClassVar

from dagman.common.transfer_errors import NoSpace, TransientError
from stork.protocols.chunks import CHUNK, Chunks

Fetch = Callable[[int, int], bytes]  # the bytes from a start up to an end

_FIRST_BLOCK = 64 << 10
_LARGEST_BLOCK = 8 << 20
_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}


class RangeFile(io.RawIOBase):
    """Reads ahead, and the further the longer it is read in order."""

    def __init__(self, fetch: Fetch, size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = self._block_start = 0
        self._block = b""

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("before the start")  # zipfile expects this of a short file
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._position + size, self._size)
        pieces = []
        while self._position < end:
            if not 0 <= (within := self._position - self._block_start) < len(self._block):
                length = min(2 * len(self._block), _LARGEST_BLOCK) if within == len(self._block) else 0
                block_end = min(self._position + max(length, _FIRST_BLOCK), self._size)
                self._block, self._block_start, within = (
                    self._fetch(self._position, block_end),
                    self._position,
                    0,
                )
                if len(self._block) != block_end - self._position:
                    raise TransientError("the archive's data ended early")
            pieces.append(self._block[within : within + end - self._position])
            self._position += len(pieces[-1])
        return b"".join(pieces)


def decompressor_for(file: Any) -> Callable[[IO[bytes]], Any] | None:
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    return next((opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic)), None)


class LocalCopy:
    """A local copy of an archive that cannot be read in parts where it lies, or is compressed as a whole.
    The transfers of its members share it. It has no name, and is gone once the last lets go of it."""

    _all: ClassVar["weakref.WeakValueDictionary[object, LocalCopy]"] = weakref.WeakValueDictionary()
    _all_lock = threading.Lock()

    def __init__(self) -> None:
        self.filling = threading.Lock()
        self.progress = 0  # grows while it is being filled
        self._file: IO[bytes] | None = None

    @classmethod
    def shared_by(cls, key: object) -> "LocalCopy":
        with cls._all_lock:
            return cls._all.setdefault(key, LocalCopy())

    def reader(self) -> RangeFile | None:
        """None until it is filled."""
        return _reader_of(self._file) if self._file else None

    def fill(self, chunks: Chunks, decompress: bool, on_progress: Callable[[], None]) -> None:
        file = self._stored(chunks, on_progress)
        if decompress and (opener := decompressor_for(file)):
            with file, opener(file) as plain:
                file = self._stored(iter(partial(plain.read, CHUNK), b""), on_progress)
        weakref.finalize(self, file.close)
        self._file = file

    def _stored(self, chunks: Chunks, on_progress: Callable[[], None]) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        try:
            for chunk in chunks:
                rest = memoryview(chunk)
                while rest:
                    try:
                        rest = rest[file.write(rest) :]
                    except OSError as error:
                        raise NoSpace(
                            f"cannot keep a copy of the archive in {tempfile.gettempdir()}: {error.strerror}. "
                            "Make room there, or copy the archive itself."
                        ) from None
                self.progress += len(chunk)
                on_progress()
        except BaseException:
            file.close()
            raise
        return file


def _reader_of(file: IO[bytes]) -> RangeFile:
    return RangeFile(
        lambda start, end: os.pread(file.fileno(), end - start, start), os.fstat(file.fileno()).st_size
    )
