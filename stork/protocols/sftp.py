"""SFTP, on a connection from `ssh.py`."""

import os
import re
import shlex
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property

from dagman.language.site import Site
from stork.errors import NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.driver import (
    CHUNK,
    Chunks,
    Download,
    Info,
    RenamingDriver,
    already_there,
    folder_in_the_way,
    not_a_file,
    source_changed,
    start_of,
)
from stork.protocols.net import Stream
from stork.protocols.sftp_wire import Ask, Failure, Session, wide
from stork.protocols.ssh import Address, connection_to
from stork.urls import Url

_IN_FLIGHT = 3 << 20  # bytes; enough for 150 MiB/s at a round trip of 20 ms
_SAFE_BLOCK = 32 << 10  # what every server takes
_WORTH_A_COMMAND = 4 << 20
_READ, _WRITE, _CREATE, _TRUNCATE = 1, 2, 8, 16
_HAS_SIZE, _HAS_MODE = 1, 4
_LIMITS, _RENAME, _SPACE = b"limits@openssh.com", b"posix-rename@openssh.com", b"statvfs@openssh.com"


class SftpDriver(RenamingDriver):
    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._connection = connection_to(Address(url.host, url.user or None, url.port), site, url.password)

    @cached_property
    def _session(self) -> Session:
        self.connecting = True
        self._connection.open()
        channel = self._connection.run("sftp", subsystem=True)
        session = Session(Stream(channel.recv, channel.send, self))
        try:
            session.greet()
        except (OSError, EOFError):
            raise channel.failure() from None
        self.connecting = False
        return session

    @cached_property
    def _block(self) -> int:
        if _LIMITS not in self._session.extensions:
            return _SAFE_BLOCK
        limits = self._session.call(Ask.EXTENDED, _LIMITS)
        _, read, write = (limits.number(8) for _ in range(3))
        return min(read, write, CHUNK) or _SAFE_BLOCK

    def stat(self, url: Url) -> Info:
        return self._session.call(Ask.STAT, _path(url)).attributes()[0]

    def is_link(self, url: Url) -> bool:
        return not self._session.call(Ask.LSTAT, _path(url)).attributes()[1]

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        for name, info, is_ordinary in list(self._listing(folder)):
            if not is_ordinary:
                try:
                    info, is_ordinary = self._session.call(Ask.STAT, _path(folder.child(name))).attributes()
                except NotFound:
                    continue
                is_ordinary = is_ordinary and not info.is_folder
            if is_ordinary:
                yield name, info

    def unlisted(self, folder: Url) -> list[str]:
        return [name for name, _, is_ordinary in self._listing(folder) if not is_ordinary]

    def _listing(self, folder: Url) -> Iterator[tuple[str, Info, bool]]:
        handle = self._session.call(Ask.OPENDIR, _path(folder)).string()
        while (reply := self._session.call(Ask.READDIR, handle)).has_more:
            for _ in range(reply.number()):
                name, _, (info, is_ordinary) = reply.string(), reply.string(), reply.attributes()
                if name not in (b".", b".."):
                    yield os.fsdecode(name), info, is_ordinary
        self._session.call(Ask.CLOSE, handle)

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        session = self._session
        facts, opened = session.ask(Ask.STAT, _path(url)), session.ask(Ask.OPEN, _path(url), _READ, 0)
        try:
            info, is_ordinary = session.answer(facts).attributes()
        except NotFound:
            session.ignore(opened)
            raise
        if info.is_folder:
            raise not_a_file()
        if not is_ordinary or info.size is None:
            raise PermanentError("is a device or a pipe, not a file")
        offset = start_of(info, offset, version)
        return Download(info, offset, self._chunks(session.answer(opened).string(), offset, info.size, info))

    def _chunks(self, handle: bytes, offset: int, size: int, info: Info) -> Chunks:
        session, block = self._session, self._block
        asked: deque[tuple[int, int, int]] = deque()  # request, offset, length
        check = None

        def ask(start: int, length: int) -> tuple[int, int, int]:
            return session.ask(Ask.READ, handle, *wide(start), length), start, length

        while check is None or asked:
            if len(asked) * block <= _IN_FLIGHT * 3 // 4:  # in bursts, for fewer packets
                while offset < size and len(asked) * block < _IN_FLIGHT:
                    asked.append(ask(offset, min(block, size - offset)))
                    offset += asked[-1][2]
            if check is None and offset >= size:
                check = session.ask(Ask.FSTAT, handle)
            if asked:
                request, start, length = asked.popleft()
                reply = session.answer(request)
                if not (reply.has_more and (data := reply.string())):
                    raise source_changed()
                if len(data) < length:
                    asked.appendleft(ask(start + len(data), length - len(data)))
                yield data
        if session.answer(check).attributes()[0].version != info.version:
            raise source_changed()
        session.ignore(session.ask(Ask.CLOSE, handle))  # it travels with the next request

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        session, block = self._session, self._block
        handle = self._create(url, offset, source)
        unconfirmed: deque[tuple[int, int]] = deque()  # request, offset

        def confirm(all_but: int) -> None:
            while len(unconfirmed) > all_but:
                request, start = unconfirmed.popleft()
                try:
                    session.answer(request)
                except (Failure, NoSpace) as failure:
                    raise self._failed_write(url, start, failure) from None

        for chunk in chunks:
            for start in range(0, len(chunk), block):
                piece = memoryview(chunk)[start : start + block]
                unconfirmed.append((session.ask(Ask.WRITE, handle, *wide(offset), piece), offset))
                offset += len(piece)
                if len(piece) > _SAFE_BLOCK:
                    session.flush()  # while it is in the processor's cache
            if offset != source.size:
                session.flush()
                confirm(all_but=_IN_FLIGHT // block)
        unconfirmed.append((session.ask(Ask.CLOSE, handle), 0))
        confirm(all_but=0)

    def _create(self, url: Url, offset: int, source: Info) -> bytes:
        flags = _WRITE | _CREATE | (0 if offset else _TRUNCATE)
        mode = (0,) if source.mode is None else (_HAS_MODE, source.mode | 0o600)
        try:
            with suppress(NotFound):
                return self._session.call(Ask.OPEN, _path(url), flags, *mode).string()
            self.make_folders(url.parent)
            return self._session.call(Ask.OPEN, _path(url), flags, *mode).string()
        except Failure as failure:
            raise self._full_or(failure, url) from None

    def _failed_write(self, url: Url, good: int, failure: TransferError) -> TransferError:
        """Later writes may have succeeded, leaving a hole that no attempt must build on."""
        verdict = self._full_or(failure, url)
        try:
            self._session.call(Ask.SETSTAT, _path(url), _HAS_SIZE, *wide(good))
        except (Failure, PermanentError):
            self.remove(url)
        return verdict

    def _full_or(self, failure: TransferError, url: Url) -> TransferError:
        free = self.free_space(url.parent)
        return NoSpace("no space left on the server") if free is not None and free < CHUNK else failure

    def make_folder(self, url: Url) -> None:
        with suppress(Failure):  # another transfer was first
            self._session.call(Ask.MKDIR, _path(url), 0)

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        try:
            if replace and _RENAME in self._session.extensions:
                self._session.call(Ask.EXTENDED, _RENAME, _path(old), _path(new))
            else:
                self._rename(old, new)
        except Failure:
            if not (there := self.find(new)):
                raise
            if there.is_folder or not replace:
                raise (folder_in_the_way() if there.is_folder else already_there()) from None
            if _RENAME in self._session.extensions:
                raise
            self.replace_in_steps(old, new, self._rename)

    def _rename(self, old: Url, new: Url) -> None:
        self._session.call(Ask.RENAME, _path(old), _path(new))

    def remove(self, url: Url) -> None:
        self._session.call(Ask.REMOVE, _path(url))

    def remove_folder(self, url: Url) -> None:
        self._session.call(Ask.RMDIR, _path(url))

    def free_space(self, folder: Url) -> int | None:
        if _SPACE not in self._session.extensions:
            return None
        reply = self._session.call(Ask.EXTENDED, _SPACE, _path(self.missing_folders(folder)[0]))
        _, unit, _, _, available = (reply.number(8) for _ in range(5))
        return unit * available

    def digest(self, url: Url, algorithm: str) -> str:
        """By a command there, where the account has a shell."""
        if (size := self.stat(url).size or 0) >= _WORTH_A_COMMAND:
            self.expect_silence(size)
            line = f"{algorithm}sum < {shlex.quote(os.fsdecode(_path(url)))}"
            with suppress(TransientError, UnicodeError), closing(self._connection.run(line)) as channel:
                channel.close_input()
                found = re.match(rb"([0-9a-f]{32,}) ", Stream(channel.recv, channel.send, self).gather(256))
                if found and channel.exit_status() == 0:
                    self.expect_silence(0)
                    return found[1].decode()
            self.expect_silence(0)
        return super().digest(url, algorithm)

    def is_alive(self) -> bool:
        return self._connection.is_alive()

    def interrupt(self) -> None:
        self._connection.close()

    def close(self) -> None:
        self._connection.close()


def _path(url: Url) -> bytes:
    path = url.path.rstrip("/") or "/"
    return os.fsencode(f".{path[2:]}" if path == "/~" or path.startswith("/~/") else path)
