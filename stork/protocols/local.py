"""Files on this machine."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from dagman.common.site import Site
from dagman.common.transfer_errors import NotFound, PermanentError, TransientError, reason_of
from dagman.common.whole_files import sync
from stork.protocols.chunks import CHUNK, Chunks
from stork.protocols.driver import Download, Info, Token, Unsynced, Upload, start_of
from stork.protocols.errors import SourceChanged, already_there, not_a_file
from stork.protocols.renaming import InPlaceUpload, RenamedUpload, RenamingDriver
from stork.urls import Url

_WRITE_BEHIND = 8 << 20
_SYNCED_ALONE = 16 << 20
_NOT_ORDINARY = "is a device or a pipe, not a file"

_written_here: set[str] = set()  # unfinished partial files


class LocalDriver(RenamingDriver):
    time_step = 0.0
    has_modes = can_write_ranges = True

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
                try:
                    status = entry.stat()
                except OSError as error:
                    if entry.is_symlink():
                        yield entry.name, Info(is_link=True, problem=_broken_link(error))
                    elif not isinstance(error, FileNotFoundError):  # else it was deleted just now
                        raise
                    continue
                is_ordinary = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
                info = _info(status) if is_ordinary else Info(problem=_NOT_ORDINARY)
                yield entry.name, info._replace(is_link=True) if entry.is_symlink() else info

    def real_path(self, folder: Url) -> str:
        return os.path.realpath(folder.path)

    def is_link(self, url: Url) -> bool:
        return os.path.islink(url.path.rstrip("/"))

    may_be_link = is_link

    def unlisted(self, folder: Url) -> list[str]:
        return os.listdir(folder.path)

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        file, info = self._open(url)
        offset = start_of(info, offset, version)
        return Download(info, offset, self._chunks(file, offset, info.size or 0, info))

    def read_range(self, url: Url, start: int, end: int, version: str) -> Chunks:
        file, info = self._open(url)
        if info.version != version:
            raise SourceChanged()
        return self._chunks(file, start, end, info)

    def _open(self, url: Url) -> tuple[int, Info]:
        self.close()
        # Opening a named pipe would wait for a writer.
        self._reading = file = os.open(url.path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(file)
        if stat.S_ISDIR(status.st_mode):
            raise not_a_file()
        if not stat.S_ISREG(status.st_mode):
            raise PermanentError(_NOT_ORDINARY)
        return file, _info(status)

    def _chunks(self, file: int, offset: int, end: int, info: Info) -> Chunks:
        while offset < end and (chunk := os.pread(file, min(CHUNK, end - offset), offset)):
            if self._interrupted:
                raise TransientError("interrupted")
            offset += len(chunk)
            self.traffic += len(chunk)
            yield chunk
        if _info(os.fstat(file)).version != info.version:
            raise SourceChanged()
        self.close()

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return _LocalUpload(self, url, tag)

    def upload_in_place(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return _LocalInPlaceUpload(self, url, token, save)

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        file = self._create(url, offset, source)
        try:
            _keep_group_out(file, source)
            _write(file, chunks, offset)
            if source.modified is not None:
                with suppress(OSError):  # as on some mounts of other systems' disks
                    os.utime(file, (source.modified, source.modified))
        finally:
            os.close(file)

    def write_range(self, url: Url, chunks: Chunks, start: int) -> None:
        file = os.open(url.path, os.O_WRONLY | os.O_NOFOLLOW)
        try:
            _write(file, chunks, start)
        finally:
            os.close(file)

    def _create(self, url: Url, offset: int, source: Info) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | (0 if offset else os.O_TRUNC)
        # A private file stays private and a program stays a program; the owner must be able to resume.
        mode = 0o666 if source.mode is None else source.mode | 0o600
        try:
            return os.open(url.path, flags, mode)
        except (FileNotFoundError, NotADirectoryError):
            self.make_folders(url.parent)
            return os.open(url.path, flags, mode)

    def set_modified(self, url: Url, seconds: float) -> None:
        with suppress(OSError):
            os.utime(url.path, (seconds, seconds))

    def set_mode(self, url: Url, mode: int) -> None:
        """A folder keeps the set-group-id bit that it has inherited."""
        os.chmod(url.path, mode | os.stat(url.path).st_mode & stat.S_ISGID)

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
    def held(self) -> int:
        """A power cut can leave holes where blocks had not reached the disk, with later ones intact.
        Some file systems also store zeros as holes, so a file that this process wrote is taken as it is."""
        length, path = super().held(), self._written.path
        if length and path not in _written_here:
            with suppress(OSError), open(path, "r+b", buffering=0) as file:
                length = file.truncate(os.lseek(file.fileno(), 0, os.SEEK_HOLE))
        return length

    def write(self, chunks: Chunks, offset: int, source: Info) -> None:
        _written_here.add(self._written.path)
        super().write(chunks, offset, source)
        _written_here.discard(self._written.path)

    def discard(self) -> None:
        _written_here.discard(self._written.path)
        super().discard()

    def sync_parts(self) -> None:
        sync(self._written.path)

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


class _LocalInPlaceUpload(InPlaceUpload):
    def publish(self, replace: bool) -> None:
        super().publish(replace)
        self.unsynced = Unsynced(self._url.path)


def rename(old: str, new: str, replace: bool) -> None:
    if os.access(new, os.F_OK) and stat.S_IFMT(os.stat(new).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise PermanentError(_NOT_ORDINARY)
    if not replace and os.path.lexists(new):
        raise already_there()
    os.replace(old, new)


def _write(file: int, chunks: Chunks, offset: int) -> None:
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


def _keep_group_out(file: int, source: Info) -> None:
    """What only the source's group could read is not opened to another group."""
    if source.group is None or source.mode is None or not source.mode >> 3 & ~source.mode & 0o4:
        return
    if (status := os.fstat(file)).st_gid != source.group:
        try:
            os.fchown(file, -1, source.group)
        except OSError:
            with suppress(OSError):  # a file system without modes
                os.fchmod(file, stat.S_IMODE(status.st_mode) & ~0o070)


def _broken_link(error: OSError) -> str:
    return (
        "is a link to nothing" if isinstance(error, FileNotFoundError) else f"is a link: {reason_of(error)}"
    )


def _info(status: os.stat_result) -> Info:
    mode = status.st_mode & 0o777
    if stat.S_ISDIR(status.st_mode):
        return Info(is_folder=True, mode=mode)
    version = f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
    return Info(
        status.st_size,
        status.st_mtime,
        version,
        mode=mode,
        has_ranges=True,
        group=status.st_gid,
        changed=status.st_ctime,
    )
