"""SFTP, on a connection from `dagman.ssh`."""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cached_property

from dagman.common.site import Site
from dagman.common.transfer_errors import NoSpace, NotFound, PermanentError, TransferError, TransientError
from dagman.ssh.connect import connection_to
from dagman.ssh.connection import Address
from stork.protocols.chunks import CHUNK, Chunks
from stork.protocols.driver import Download, Info, start_of
from stork.protocols.errors import (
    RangesRefused,
    SourceChanged,
    already_there,
    cannot_rename,
    folder_in_the_way,
    not_a_file,
)
from stork.protocols.renaming import RenamingDriver
from stork.protocols.sftp.stream import Stream
from stork.protocols.sftp.wire import (
    Ask,
    EndOfData,
    Field,
    Refusal,
    SftpAttributes,
    SftpDisk,
    SftpFailure,
    SftpSession,
    wide,
)
from stork.urls import Url

_IN_FLIGHT = 3 << 20  # bytes; enough for 150 MiB/s at a round trip of 20 ms
_SAFE_BLOCK = 32 << 10  # what every server takes
_WORTH_A_COMMAND = 4 << 20
_READ, _WRITE, _CREATE, _TRUNCATE = 1, 2, 8, 16
_HAS_SIZE, _HAS_MODE, _HAS_TIMES = 1, 4, 8
_LIMITS, _RENAME = b"limits@openssh.com", b"posix-rename@openssh.com"
_SPACE, _SYNC = b"statvfs@openssh.com", b"fsync@openssh.com"
_DECLINED = (SftpFailure, Refusal)
# The path goes to standard input, since no quoting is safe in the shells of both Unix and Windows.
_DIGEST_COMMAND = """sh -c 'IFS= read -r path && wc -c < "$path" && {}sum < "$path"'"""


class SftpDriver(RenamingDriver):
    has_modes = True

    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._connection = connection_to(Address(url.host, url.user or None, url.port), site, url.password)
        self._login_failure: TransferError | None = None

    @cached_property
    def _session(self) -> SftpSession:
        # A caller may pass over one failure, and a second refusal can get a user banned.
        if self._login_failure:
            raise self._login_failure
        try:
            return self._log_in()
        except TransferError as failure:
            self._login_failure = failure
            raise

    def _log_in(self) -> SftpSession:
        self.connecting = True
        self._connection.open()
        channel = self._connection.run("sftp", subsystem=True)
        session = SftpSession(Stream(channel.recv, channel.send, self))
        try:
            session.greet()
        except (OSError, EOFError):
            raise channel.failure() from None
        self.connecting = False
        return session

    @cached_property
    def _block(self) -> int:
        if _LIMITS in self._session.extensions:
            with suppress(*_DECLINED):
                limits = self._session.call(Ask.EXTENDED, _LIMITS)
                _, read, write = (limits.number(8) for _ in range(3))
                return min(read, write, CHUNK) or _SAFE_BLOCK
        return _SAFE_BLOCK

    @property
    def _serves_a_disk(self) -> bool:
        """Gateways to object stores and mailboxes move one stream for a file, from its start to its end.
        A read-only OpenSSH offers no fsync."""
        return self._can_sync or _LIMITS in self._session.extensions

    @property
    def _can_sync(self) -> bool:
        return _SYNC in self._session.extensions

    @property
    def can_write_ranges(self) -> bool:  # type: ignore[override]
        return self._can_sync

    @cached_property
    def _home(self) -> bytes:
        """Some servers take no relative path."""
        with suppress(*_DECLINED, NotFound):
            return self._resolved(b".").rstrip(b"/")
        return b"."

    def _path(self, url: Url) -> bytes:
        path = os.fsencode(url.path.rstrip("/"))
        return (self._home + path[2:] if (path + b"/").startswith(b"/~/") else path) or b"/"

    def _resolved(self, path: bytes) -> bytes:
        reply = self._session.call(Ask.REALPATH, path)
        reply.number()
        return reply.string()

    def stat(self, url: Url) -> Info:
        return self._session.call(Ask.STAT, self._path(url)).attributes().info

    def is_link(self, url: Url) -> bool:
        return not self._session.call(Ask.LSTAT, self._path(url)).attributes().is_ordinary

    may_be_link = is_link

    def real_path(self, folder: Url) -> str | None:
        with suppress(*_DECLINED):
            return os.fsdecode(self._resolved(self._path(folder)))
        return None

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        path = self._path(folder)
        for name, listed in self._listing(path):
            yield os.fsdecode(name), self._entry(path.rstrip(b"/") + b"/" + name, listed)

    def _entry(self, path: bytes, found: SftpAttributes) -> Info:
        is_link = stat.S_ISLNK(found.mode)
        if is_link or not stat.S_IFMT(found.mode):  # some servers list names alone
            try:
                found = self._session.call(Ask.STAT, path).attributes()
            except NotFound:
                return Info(is_link=is_link, problem="is a link to nothing" if is_link else "has vanished")
            except _DECLINED as refusal:
                return Info(is_link=is_link, problem=f"cannot be looked at: {refusal.reason}")
        if not found.is_ordinary:
            return Info(is_link=is_link, problem="is a device or a pipe")
        return found.info._replace(is_link=True) if is_link else found.info

    def _listing(self, path: bytes) -> list[tuple[bytes, SftpAttributes]]:
        handle = self._session.call(Ask.OPENDIR, path).string()
        found = []
        with suppress(EndOfData):  # the server's word that the listing is whole
            while True:
                reply = self._session.call(Ask.READDIR, handle)
                for _ in range(reply.number()):
                    name, _, attributes = reply.string(), reply.string(), reply.attributes()
                    found.append((name, attributes))
        self._session.call(Ask.CLOSE, handle)
        if not found and self._serves_a_disk:
            # OpenSSH leaves out what it cannot look at, which in a folder that cannot be entered is all.
            with suppress(NotFound, SftpFailure):
                self._session.call(Ask.STAT, path + b"/.")
        return [entry for entry in found if entry[0] not in (b".", b"..")]

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        return self._read(url, *self._open_to_read(url), offset, version)

    def read_unless(self, url: Url, is_too_soon: Callable[[Info], bool]) -> Download | Info:
        handle, info = self._open_to_read(url)
        if not is_too_soon(info):
            return self._read(url, handle, info, 0, None)
        self._session.call(Ask.CLOSE, handle)
        return info

    def _read(self, url: Url, handle: bytes, info: Info, offset: int, version: str | None) -> Download:
        assert info.size is not None
        offset = start_of(info, offset, version)
        has_ranges = info.version is not None and self._serves_a_disk
        chunks = self._chunks(url, handle, offset, info.size, info.version)
        return Download(info._replace(has_ranges=has_ranges), offset, chunks)

    def read_range(self, url: Url, start: int, end: int, version: str) -> Chunks:
        handle, info = self._open_to_read(url)
        if info.version != version:
            raise SourceChanged()
        return self._chunks(url, handle, start, end, version)

    def _open_to_read(self, url: Url) -> tuple[bytes, Info]:
        session, path = self._session, self._path(url)
        # In this order, since some servers allow no look at a file that is open.
        facts, opened = session.ask(Ask.STAT, path), session.ask(Ask.OPEN, path, _READ, 0)
        try:
            found = session.answer(facts).attributes()
        except NotFound:
            session.ignore(opened)
            raise
        if found.info.is_folder:
            raise not_a_file()
        if not found.is_ordinary or found.info.size is None:
            raise PermanentError("is a device or a pipe, not a file")
        return session.answer(opened).string(), found.info

    def _chunks(self, url: Url, handle: bytes, offset: int, end: int, version: str | None) -> Chunks:
        session, block = self._session, self._block
        asked: deque[tuple[int, int, int]] = deque()  # request, offset, length
        check = None

        def ask(start: int, length: int) -> tuple[int, int, int]:
            return session.ask(Ask.READ, handle, *wide(start), length), start, length

        while check is None or asked:
            if len(asked) * block <= _IN_FLIGHT * 3 // 4:  # in bursts, for fewer packets
                while offset < end and len(asked) * block < _IN_FLIGHT:
                    asked.append(ask(offset, min(block, end - offset)))
                    offset += asked[-1][2]
            if check is None and offset >= end:
                check = session.ask(Ask.FSTAT, handle)
            if asked:
                request, start, length = asked.popleft()
                try:
                    data = session.answer(request).string()
                except EndOfData:
                    raise SourceChanged() from None
                if not 0 < len(data) <= length:
                    raise TransientError("the server's answer is not valid SFTP")
                if len(data) < length:
                    asked.appendleft(ask(start + len(data), length - len(data)))
                yield data
        now = None
        with suppress(*_DECLINED):
            now = session.answer(check).attributes().info.version
        session.ignore(session.ask(Ask.CLOSE, handle))  # it travels with the next request
        if now is None:  # the server tells nothing of open files
            now = self.stat(url).version
        if now != version:
            raise SourceChanged()

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        try:
            self._write(url, self._create(url, offset, source), chunks, offset, source)
        except (Refusal, NotFound):
            if not offset:
                raise
            with suppress(NotFound):
                self.remove(url)
            raise TransientError("the server does not resume uploads, so this one starts over") from None

    def write_range(self, url: Url, chunks: Chunks, start: int) -> None:
        try:
            handle = self._session.call(Ask.OPEN, self._path(url), _WRITE, 0).string()
        except (Refusal, NotFound):  # ProFTPD's answers without AllowOverwrite, and with HiddenStores
            raise RangesRefused from None
        self._write(url, handle, chunks, start, None)

    def _write(self, url: Url, handle: bytes, chunks: Chunks, offset: int, source: Info | None) -> None:
        """`source` is None for a range."""
        session, block, first = self._session, self._block, offset
        unconfirmed: deque[tuple[int, int]] = deque()  # request, offset

        def confirm(all_but: int) -> None:
            while len(unconfirmed) > all_but:
                request, start = unconfirmed.popleft()
                try:
                    session.answer(request)
                except (*_DECLINED, NoSpace) as failure:
                    interruption = self._cause_of(failure, url)
                    if source:
                        self._cut_back(url, start)
                    raise interruption from None

        for chunk in chunks:
            for start in range(0, len(chunk), block):
                piece = memoryview(chunk)[start : start + block]
                unconfirmed.append((session.ask(Ask.WRITE, handle, *wide(offset), piece), offset))
                offset += len(piece)
                if len(piece) > _SAFE_BLOCK:
                    session.flush()  # while it is in the processor's cache
            if not source or offset != source.size:
                session.flush()
                confirm(all_but=_IN_FLIGHT // block)
        # The content is on the server's disk before the name is, or a power cut could leave a torn file.
        synced = session.ask(Ask.EXTENDED, _SYNC, handle) if self._can_sync else None
        closed = session.ask(Ask.CLOSE, handle)
        times = source and source.modified is not None and _times(source.modified)
        timed = session.ask(Ask.SETSTAT, self._path(url), *times) if times else None
        confirm(all_but=0)
        self.expect_silence(offset - first)
        try:
            if synced is not None:
                with suppress(Refusal):  # a file system that has no such thing
                    session.answer(synced)
            session.answer(closed)
        except (*_DECLINED, NoSpace) as failure:  # any of the writes may be the one that was lost
            interruption = self._cause_of(failure, url)
            if source:
                self._cut_back(url, first)
            raise interruption from None
        self.expect_silence(0)
        if timed is not None:
            with suppress(*_DECLINED, NotFound):
                session.answer(timed)

    def _create(self, url: Url, offset: int, source: Info) -> bytes:
        # ProFTPD's HiddenStores would make a new file for the rest, with zeros for what came before.
        flags = _WRITE if offset else _WRITE | _CREATE | _TRUNCATE
        mode = None if source.mode is None else source.mode | 0o600  # the owner must be able to resume
        try:
            try:
                return self._open_to_write(url, flags, mode)
            except (NotFound, SftpFailure):
                self.make_folders(url.parent)
            except Refusal:
                if offset or not self.removes_own_file(url):
                    raise
            return self._open_to_write(url, flags, mode)
        except SftpFailure as failure:
            if (there := self.find(url)) and there.is_folder:
                raise folder_in_the_way() from None
            raise self._cause_of(failure, url) from None

    def _open_to_write(self, url: Url, flags: int, mode: int | None) -> bytes:
        session = self._session
        attributes = (0,) if mode is None else (_HAS_MODE, mode)
        handle = session.call(Ask.OPEN, self._path(url), flags, *attributes).string()
        if mode is None or mode & 0o044 == 0o044:
            return handle
        # A file that existed keeps its mode, and some servers pass over the one that comes with OPEN.
        with suppress(*_DECLINED, NotFound):
            if (has := self.stat(url).mode or 0) & ~mode:
                session.call(Ask.SETSTAT, self._path(url), _HAS_MODE, has & mode)
        return handle

    def _cut_back(self, url: Url, good: int) -> None:
        """Later writes may have succeeded, leaving a hole that no attempt must build on."""
        try:
            self._session.call(Ask.SETSTAT, self._path(url), _HAS_SIZE, *wide(good))
        except (SftpFailure, PermanentError):
            with suppress(NotFound):
                self.remove(url)

    def _cause_of(self, failure: TransferError, url: Url) -> TransferError:
        """Of a failure to write. The disk's figures tell some of what the protocol has no code for."""
        if not (disk := self._disk(url.parent)):
            return failure
        if disk.is_read_only:
            return PermanentError("the server's file system is read-only")
        if disk.free_bytes is not None and disk.free_bytes < CHUNK:
            return NoSpace("no space left on the server")
        if isinstance(failure, SftpFailure) and disk.free_files == 0:
            return NoSpace("the server's file system can hold no more files")
        if isinstance(failure, SftpFailure):
            return TransientError(
                f"{failure.reason}. Its disk has room, so see whether your quota there is full."
            )
        return failure

    def set_modified(self, url: Url, seconds: float) -> None:
        if times := _times(seconds):
            with suppress(*_DECLINED):
                self._session.call(Ask.SETSTAT, self._path(url), *times)

    def set_mode(self, url: Url, mode: int) -> None:
        path = self._path(url)
        inherited = self._session.call(Ask.STAT, path).attributes().mode & stat.S_ISGID  # of a group's folder
        with suppress(*_DECLINED):  # a store that has no modes
            self._session.call(Ask.SETSTAT, path, _HAS_MODE, mode | inherited)

    def make_folder(self, url: Url) -> None:
        try:
            self._session.call(Ask.MKDIR, self._path(url), 0)
        except _DECLINED as failure:
            if not self.find(url):  # or another transfer was first
                raise self._cause_of(failure, url) from None

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        if replace and _RENAME in self._session.extensions:
            with suppress(*_DECLINED):
                self._session.call(Ask.EXTENDED, _RENAME, self._path(old), self._path(new))
                return
        there = self.find(new)  # most servers would refuse by themselves, but not all
        if there and (there.is_folder or not replace):
            raise folder_in_the_way() if there.is_folder else already_there()
        try:
            try:
                self._rename(old, new)
            except _DECLINED:
                if not (there or self.find(new)):
                    raise
                if not replace:
                    raise already_there() from None
                self.replace_in_steps(old, new, self._rename)
        except _DECLINED as failure:
            # On a disk, a failure without a code is a full quota or a fault of the moment, as of NFS.
            may_pass = isinstance(failure, SftpFailure) and self._serves_a_disk
            refusal = cannot_rename(failure.reason)
            raise self._cause_of(TransientError(refusal.reason) if may_pass else refusal, new) from None

    def _rename(self, old: Url, new: Url) -> None:
        self._session.call(Ask.RENAME, self._path(old), self._path(new))

    def rename_and_find(self, old: Url, new: Url, replace: bool) -> Info | None:
        session = self._session
        if replace and {_RENAME, _LIMITS} <= session.extensions:  # OpenSSH, which answers strictly in turn
            renamed = session.ask(Ask.EXTENDED, _RENAME, self._path(old), self._path(new))
            found = session.ask(Ask.STAT, self._path(new))
            try:
                session.answer(renamed)
            except (*_DECLINED, NotFound):
                session.ignore(found)
            else:
                with suppress(NotFound):
                    return session.answer(found).attributes().info
                return None
        return super().rename_and_find(old, new, replace)

    def remove(self, url: Url) -> None:
        self._session.call(Ask.REMOVE, self._path(url))

    def remove_folder(self, url: Url) -> None:
        if self._listing(self._path(url)):  # some servers would delete all that is in it
            raise PermanentError("the folder is not empty")
        self._session.call(Ask.RMDIR, self._path(url))

    def free_space(self, folder: Url) -> int | None:
        return disk.free_bytes if (disk := self._disk(folder)) else None

    def _disk(self, folder: Url) -> SftpDisk | None:
        if _SPACE in self._session.extensions:
            with suppress(*_DECLINED):
                path = self._path(self.missing_folders(folder)[0])
                return self._session.call(Ask.EXTENDED, _SPACE, path).disk()
        return None

    def digest(self, url: Url, algorithm: str) -> str:
        """By a command there, where the account has a shell."""
        size, path = self.stat(url).size or 0, self._path(url)
        if size >= _WORTH_A_COMMAND and b"\n" not in path:
            self.expect_silence(size)
            printed = self._printed_by(_DIGEST_COMMAND.format(algorithm), path + b"\n")
            self.expect_silence(0)
            # The size shows whether the shell means the same file by this path. On a NAS it may not.
            if found := re.fullmatch(rb"\s*%d\n([0-9a-f]{32,}) .*\n" % size, printed):
                return found[1].decode()
        return super().digest(url, algorithm)

    def _printed_by(self, command: str, given: bytes) -> bytes:
        """Nothing if it fails."""
        with suppress(TransientError, OSError, EOFError), closing(self._connection.run(command)) as channel:
            channel.sendall(given)
            channel.close_input()
            printed = b""
            while len(printed) < 1000 and (more := channel.recv(1000)):
                printed += more
            if len(printed) < 1000 and channel.exit_status() == 0:
                return printed
        return b""

    def is_alive(self) -> bool:
        return self._connection.is_alive()

    def interrupt(self) -> None:
        self._connection.close()

    def close(self) -> None:
        self._connection.close()


def _times(seconds: float) -> tuple[Field, ...]:
    """The attributes that set a file's times; none for a time that the protocol cannot hold."""
    return (_HAS_TIMES, int(seconds), int(seconds)) if 0 <= seconds < 1 << 32 else ()
