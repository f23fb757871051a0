"""Files on this machine."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from dagman.language.site import Site
from stork.errors import NotFound, PermanentError, TransientError
from stork.protocols.driver import (
    CHUNK,
    FOLDER,
    Chunks,
    Download,
    Info,
    RenamedUpload,
    RenamingDriver,
    Token,
    Unsynced,
    Upload,
    already_there,
    not_a_file,
    source_changed,
    start_of,
)
from stork.state.files import sync
from stork.urls import Url

_WRITE_BEHIND = 8 << 20
_SYNCED_ALONE = 16 << 20


class LocalDriver(RenamingDriver):
    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._interrupted = False
        self._reading: int | None = None

    def stat(self, url: Url) -> Info:
        try:
            return _info(os.stat(url.path))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound from None

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        with os.scandir(folder.path) as found:
            for entry in found:
                self.traffic += CHUNK
                if entry.is_dir(follow_symlinks=False):
                    yield entry.name, FOLDER
                elif entry.is_file():
                    yield entry.name, _info(entry.stat())

    def is_link(self, url: Url) -> bool:
        return os.path.islink(url.path.rstrip("/"))

    def unlisted(self, folder: Url) -> list[str]:
        return os.listdir(folder.path)

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        self.close()
        # Opening a named pipe would wait for a writer.
        self._reading = file = os.open(url.path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(file)
        if stat.S_ISDIR(status.st_mode):
            raise not_a_file()
        if not stat.S_ISREG(status.st_mode):
            raise PermanentError("is a device or a pipe, not a file")
        info = _info(status)
        offset = start_of(info, offset, version)
        return Download(info, offset, self._chunks(file, offset, status.st_size, info))

    def _chunks(self, file: int, offset: int, size: int, info: Info) -> Chunks:
        while offset < size and (chunk := os.pread(file, min(CHUNK, size - offset), offset)):
            if self._interrupted:
                raise TransientError("interrupted")
            offset += len(chunk)
            self.traffic += len(chunk)
            yield chunk
        if _info(os.fstat(file)).version != info.version:
            raise source_changed()
        self.close()

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return _LocalUpload(self, url, tag)

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        file = self._create(url, offset, source)
        try:
            flushed = offset
            for chunk in chunks:
                rest = memoryview(chunk)
                while rest:
                    written = os.pwrite(file, rest, offset)
                    rest, offset = rest[written:], offset + written
                if offset - flushed >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
                    # This starts the disk on what has come, so that the last sync has little left to do.
                    # It also frees the memory of what has reached the disk, which is cheaper to fill
                    # again than fresh memory is, and spares the cache of the machine's other users.
                    os.posix_fadvise(file, 0, offset, os.POSIX_FADV_DONTNEED)
                    flushed = offset
            if source.modified is not None:
                with suppress(PermissionError):  # as on some mounts of other systems' disks
                    os.utime(file, (source.modified, source.modified))
        finally:
            os.close(file)

    def _create(self, url: Url, offset: int, source: Info) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (0 if offset else os.O_TRUNC)
        # A private file stays private and a program stays a program; the owner must be able to resume.
        mode = 0o666 if source.mode is None else source.mode | 0o600
        try:
            return os.open(url.path, flags, mode)
        except FileNotFoundError:
            self.make_folders(url.parent)
            return os.open(url.path, flags, mode)

    def make_folder(self, url: Url) -> None:
        with suppress(FileExistsError):
            os.mkdir(url.path)

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        rename(old.path, new.path, replace)

    def remove(self, url: Url) -> None:
        try:
            os.unlink(url.path.rstrip("/"))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound from None

    def remove_folder(self, url: Url) -> None:
        os.rmdir(url.path)

    def free_space(self, folder: Url) -> int:
        space = os.statvfs(self.missing_folders(folder)[0].path)
        return space.f_bavail * space.f_frsize

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        if self._reading is not None:
            file, self._reading = self._reading, None
            os.close(file)


class _LocalUpload(RenamedUpload):
    def publish(self, replace: bool) -> None:
        """The content must be on the disk before the name is, or a power cut leaves a torn file under it."""
        if self.may_defer and self._size is not None and self._size < _SYNCED_ALONE:
            self.unsynced = Unsynced(self._url.path, self._written.path, replace)
            return
        self._driver.expect_silence(self._size or 1 << 30)
        try:
            sync(self._written.path)
        except OSError:
            self.discard()  # it may read back well, and not be on the disk
            raise
        self._driver.rename(self._written, self._url, replace)
        self.unsynced = Unsynced(self._url.path)


def rename(old: str, new: str, replace: bool) -> None:
    if os.access(new, os.F_OK) and stat.S_IFMT(os.stat(new).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise PermanentError("is a device or a pipe, not a file")
    if not replace and os.path.lexists(new):
        raise already_there()
    os.replace(old, new)


def _info(status: os.stat_result) -> Info:
    if stat.S_ISDIR(status.st_mode):
        return FOLDER
    version = f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
    return Info(status.st_size, status.st_mtime, version, False, None, status.st_mode & 0o777)
