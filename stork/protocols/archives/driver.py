"""Members of archives, as sources: `zip://a.csv::https://host/all.zip`.

The archive is read by its own protocol's driver, and so with the same logins and checks as a plain copy.
"""

import lzma
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from gzip import BadGzipFile

from dagman.common.site import Site
from dagman.common.transfer_errors import NotFound, PermanentError, TransferError, TransientError
from stork.protocols import new_driver, read_only_archive
from stork.protocols.archives.index import ArchiveIndex, Member
from stork.protocols.archives.seekable import LocalCopy, RangeFile, decompressor_for
from stork.protocols.chunks import CHUNK, Chunks
from stork.protocols.driver import Download, Info, ProtocolDriver, Token, Upload, start_of
from stork.protocols.errors import RangesRefused, not_a_file
from stork.urls import Url

_UNVERSIONED_SECONDS = 60  # for which an archive is taken to be the same, if its server tells nothing of it
_WAIT_SECONDS = 0.1
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    BadGzipFile,
    EOFError,
    ValueError,
)


class ArchiveDriver(ProtocolDriver):
    has_modes = True
    time_step = 2.0  # zip's

    def __init__(self, url: Url, site: Site) -> None:
        self._site = site
        self._store: ProtocolDriver | None = None  # the archive's
        self._archive: Url | None = None
        self._facts = Info()  # of the archive
        self._index: ArchiveIndex | None = None
        self._indexed_at = 0.0
        self._spool: LocalCopy | None = None
        self._interrupted = False
        super().__init__(url, site)

    @property
    def traffic(self) -> int:
        store = self._store
        return self._traffic + (store.traffic if store else 0)

    @traffic.setter
    def traffic(self, value: int) -> None:
        self._traffic = value

    def stat(self, url: Url) -> Info:
        info = self._member(url).info
        if info.problem:
            raise PermanentError(info.problem)
        return info

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        if not self._member(folder).info.is_folder:
            raise NotFound
        assert self._index
        path = folder.path.strip("/")
        for name in self._index.names.get(path, ()):
            yield name, self._as_seen(self._index.members[f"{path}/{name}".lstrip("/")].info)

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        info, open_member = self._member(url)
        if info.is_folder or info.problem:
            raise PermanentError(info.problem) if info.problem else not_a_file()
        offset = start_of(info, offset, version)

        def chunks() -> Chunks:
            file = open_member()
            assert file
            if offset:
                file.seek(offset)
            while chunk := file.read(CHUNK):
                self._note_progress()
                yield chunk

        return Download(info, offset, chunks())

    def _member(self, url: Url) -> Member:
        index = self._current_index(url)
        if not (member := index.members.get(url.path.strip("/"))):
            raise NotFound("no such file or folder in the archive")
        return member._replace(info=self._as_seen(member.info))

    def _as_seen(self, info: Info) -> Info:
        """A member changes with its archive, and is no more readable than it."""
        version = info.version and self._facts.version and f"{self._facts.version} {info.version}"
        mode = info.mode
        if (outer := self._facts.mode) is not None and outer & 0o044 != 0o044:
            mode = (mode or (0o777 if info.is_folder else 0o666)) & (0o770 if outer & 0o040 else 0o700)
        return info._replace(version=version, mode=mode)

    def _current_index(self, url: Url) -> ArchiveIndex:
        assert url.archive
        if url.archive != self._archive:
            self.close()
            self._archive = url.archive
        with self._reaching() as store:
            if (facts := store.stat(url.archive)).is_folder:
                raise PermanentError("is a folder, not an archive")
        self.server_time = facts.modified  # its members were written before that
        is_recent = time.monotonic() < self._indexed_at + _UNVERSIONED_SECONDS
        if not self._index or facts != self._facts or not (facts.version or is_recent):
            self._index, self._spool, self._facts = None, None, facts
            self._index = ArchiveIndex(url.scheme, self._in_ranges(url) or self._spooled(url))
            self._indexed_at = time.monotonic()
        return self._index

    def _in_ranges(self, url: Url) -> RangeFile | None:
        archive, (size, _, version, *_) = url.archive, self._facts
        if not (archive and size and version):
            return None

        def fetch(start: int, end: int) -> bytes:
            with self._reaching() as store:
                return b"".join(store.read_range(archive, start, end, version))

        file = RangeFile(fetch, size)
        try:
            is_compressed = decompressor_for(file) and url.scheme == "tar"
        except RangesRefused:
            self._drop_store()
            return None
        return None if is_compressed else file

    def _spooled(self, url: Url) -> RangeFile:
        period = self._facts.version or time.monotonic() // _UNVERSIONED_SECONDS
        self._spool = spool = LocalCopy.shared_by((url.scheme, url.archive, self._facts, period))
        seen = spool.progress
        while not spool.filling.acquire(timeout=_WAIT_SECONDS):  # another transfer is fetching it
            self._note_progress(spool.progress - seen)
            seen = spool.progress
        try:
            if not spool.reader():
                spool.fill(self._whole_archive(), url.scheme == "tar", self._note_progress)
        finally:
            spool.filling.release()
        reader = spool.reader()
        assert reader
        return reader

    def _whole_archive(self) -> Chunks:
        assert self._archive
        with self._reaching() as store:
            info, _, chunks = store.read(self._archive)
            size = 0
            for chunk in chunks:
                size += len(chunk)
                yield chunk
            if info.size not in (None, size):
                raise TransientError(f"the data ended after {size} of {info.size} bytes")

    @contextmanager
    def _reaching(self) -> Iterator[ProtocolDriver]:
        """What goes wrong with the archive's store must not pass for damage to the archive."""
        assert self._archive
        self._note_progress(0)
        store = self._store = self._store or new_driver(self._archive, self._site)
        try:
            yield store
        except TransferError as error:
            error.url = error.url or self._archive
            raise
        except Exception as error:
            if not (explained := store.explain(error)):
                raise
            explained.url = self._archive
            raise explained from None

    def _note_progress(self, size: int = CHUNK) -> None:
        if self._interrupted:
            raise TransientError("interrupted")
        self._traffic += size

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        raise read_only_archive()

    def remove(self, url: Url) -> None:
        raise read_only_archive()

    def remove_folder(self, url: Url) -> None:
        raise read_only_archive()

    def explain(self, error: Exception) -> TransferError | None:
        is_bzip2_damage = type(error) is OSError and not error.errno
        if isinstance(error, (*_DAMAGE, NotImplementedError)) or is_bzip2_damage:
            return PermanentError(f"the archive is damaged, or of another kind: {error or 'it ends early'}")
        return super().explain(error)

    def is_alive(self) -> bool:
        if self._store and not self._store.is_alive():
            self._drop_store()
        return True

    def interrupt(self) -> None:
        self._interrupted = True
        with suppress(AttributeError):  # it may be let go of at this moment
            self._store.interrupt()  # type: ignore[union-attr]

    def close(self) -> None:
        self._drop_store()
        self._index = self._spool = None

    def _drop_store(self) -> None:
        if store := self._store:
            self._store = None
            self._traffic += store.traffic
            store.close()
