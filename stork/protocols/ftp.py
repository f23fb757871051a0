"""FTP in passive mode. A data connection that is closed early looks like a whole file from both ends,
so sizes decide. `ftplib` opens sockets that the watchdog could neither see nor cut."""

import calendar
import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from dagman.language.site import Site
from stork.errors import HostDown, NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.credentials import login_for
from stork.protocols.driver import (
    CHUNK,
    FOLDER,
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
from stork.protocols.net import Sockets, Stream, is_readable
from stork.urls import Url

_UNKNOWN_COMMAND = (500, 502, 504)
_LONGEST_REPLY = 1000  # lines
_LAST_WORDS_SECONDS = 2
_LONG_LISTING = re.compile(r"([-dlbcps])\S{9,10} .*? ([0-9]+) \w{3} +[0-9]{1,2} +[0-9:]{4,5} (.+)")
_PASSIVE_PORT = re.compile(r"\|\|\|([0-9]{1,5})\||(?:[0-9]+,){4}([0-9]{1,3}),([0-9]{1,3})")


class _Reply(NamedTuple):
    code: int
    text: str

    def checked(self) -> "_Reply":
        if self.code >= 400:
            raise self.refusal()
        return self

    def refusal(self) -> TransferError:
        said = f"the server answered {self.code} {self.text[:200]}"
        # The last is how vsftpd says it.
        if self.code in (452, 552) or re.search("(?i)no space|quota|failure writing to local", self.text):
            return NoSpace(said)
        if self.code < 500 or re.search("(?i)too many|maximum number", self.text):
            return TransientError(said)
        return PermanentError(f"login refused: {said}" if self.code == 530 else said)


class FtpDriver(RenamingDriver):
    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._url = url
        self._sockets = Sockets()
        self._socket: socket.socket | None = None
        self._passive = "EPSV"

    def stat(self, url: Url) -> Info:
        size = None if url.is_folder else self._ask("SIZE", url)
        if size and size.code == 213:
            return self._info(url, _number(size.text))
        if (entered := self._ask("CWD", url)).code < 300:
            return FOLDER
        if size and size.code in _UNKNOWN_COMMAND and url.name in self._names(url.parent):
            return self._info(url, None)
        raise _missing(size if size and size.code < 500 else entered)

    def _info(self, url: Url, size: int | None) -> Info:
        reply = self._ask("MDTM", url)
        modified = _seconds(reply.text) if reply.code == 213 else None
        version = f"{size} {reply.text}" if size is not None and modified is not None else None
        return Info(size, modified, version, open_ended=size is None)

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        for name, info in self._listing(folder):
            if info is None:  # a link, or something else that the listing does not explain
                info = self.find(folder.child(name))
                if not info or (info.is_folder and self.is_link(folder.child(name))):
                    continue
            yield name, info

    def is_link(self, url: Url) -> bool:
        """A link to a folder, that is: one to a file is deleted like the file."""
        if not url.name or self._ask("CWD", url).code >= 300:
            return False
        inside = self._here()
        self._ask("CWD", url.parent).checked()
        return inside != f"{self._here()}/{url.name}"

    def unlisted(self, folder: Url) -> list[str]:
        return [name for name, info in self._listing(folder) if info is None]

    def _listing(self, folder: Url) -> list[tuple[str, Info | None]]:
        found: list[tuple[str, Info | None]] = []
        if "MLST" in self._features:
            for line in self._lines(folder, "MLSD"):
                text, _, name = line.partition(" ")
                facts = dict(fact.partition("=")[::2] for fact in text.lower().split(";"))
                if facts.get("type") not in ("cdir", "pdir"):
                    kinds = {"dir": FOLDER, "file": Info(_number(facts.get("size", "")))}
                    found.append((name, kinds.get(facts.get("type", ""))))
        else:
            for line in self._lines(folder, "LIST -a"):
                if parts := _LONG_LISTING.fullmatch(line):
                    name = parts[3].partition(" -> ")[0] if parts[1] == "l" else parts[3]
                    found.append((name, {"d": FOLDER, "-": Info(_number(parts[2]))}.get(parts[1])))
                elif not line.startswith("total "):
                    found = [(name, None) for name in self._names(folder)]
                    break
        return [entry for entry in found if entry[0] not in (".", "..")]

    def _names(self, folder: Url) -> list[str]:
        return self._lines(folder, "NLST")

    def _lines(self, folder: Url, command: str) -> list[str]:
        # Given as an argument, the folder's name would be taken for a pattern.
        if (entered := self._ask("CWD", folder)).code >= 300:
            raise _missing(entered)
        data = self._data_connection()
        self._ask(command).checked()
        text = os.fsdecode(b"".join(self._receive(data)))
        if text and not text.endswith("\n"):
            raise TransientError("the folder's listing was cut short")
        return [line for line in re.split("\r?\n", text) if line]

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        if (info := self.stat(url)).is_folder:
            raise not_a_file()
        offset = start_of(info, offset, version)
        data = self._data_connection()
        if offset and self._ask(f"REST {offset}").code != 350:
            offset = 0
        self._ask("RETR", url).checked()
        return Download(info, offset, self._chunks(data, url, info))

    def _chunks(self, data: socket.socket, url: Url, info: Info) -> Chunks:
        yield from self._receive(data)
        if self.stat(url) != info:
            raise source_changed()

    def _receive(self, data: socket.socket) -> Chunks:
        stream = Stream(data.recv, data.send, self)
        yield from iter(lambda: stream.gather(CHUNK), b"")
        self._sockets.release(data)
        self._reply().checked()

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        data, reply = self._begin_write(url, offset)
        if reply.code in (450, 550, 553):
            self._sockets.release(data)
            self.make_folders(url.parent)
            data, reply = self._begin_write(url, offset)
        reply.checked()
        stream = Stream(data.recv, data.send, self)
        try:
            for chunk in chunks:
                stream.send(chunk)
                offset += len(chunk)
        except OSError:
            if self._socket and is_readable(self._socket, _LAST_WORDS_SECONDS):
                self._reply().checked()
            raise
        self._sockets.release(data)
        self._reply().checked()
        if (stored := self._ask("SIZE", url)).code == 213 and _number(stored.text) != offset:
            raise TransientError(f"the server holds {stored.text} of {offset} bytes")
        if 400 <= stored.code < 500:
            raise stored.refusal()

    def _begin_write(self, url: Url, offset: int) -> tuple[socket.socket, _Reply]:
        data = self._data_connection()
        appends = offset and self._ask(f"REST {offset}").code != 350
        return data, self._ask("APPE" if appends else "STOR", url)

    def make_folder(self, url: Url) -> None:
        if (reply := self._ask("MKD", url)).code >= 300 and not self.find(url):
            raise reply.refusal()

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        if not replace and self.find(new):
            raise already_there()
        if (reply := self._rename(old, new)).code < 500 or not (there := self.find(new)):
            reply.checked()
        elif there.is_folder:
            raise folder_in_the_way()
        else:
            self.replace_in_steps(old, new, lambda one, other: self._rename(one, other).checked())

    def _rename(self, old: Url, new: Url) -> _Reply:
        self._ask("RNFR", old).checked()
        return self._ask("RNTO", new)

    def remove(self, url: Url) -> None:
        if (reply := self._ask("DELE", url)).code >= 300:
            self.stat(url)  # 550 stands for missing as well as denied
            raise reply.refusal()

    def remove_folder(self, url: Url) -> None:
        self._ask("RMD", url).checked()

    def is_alive(self) -> bool:
        return not (self._socket and is_readable(self._socket))

    def interrupt(self) -> None:
        self._sockets.interrupt()

    def close(self) -> None:
        self._sockets.close()

    @cached_property
    def _features(self) -> str:
        return self._ask("FEAT").text.upper()

    def _log_in(self) -> None:
        user, password = login_for(self._url) or ("anonymous", "")
        self.connecting = True
        self._socket = self._sockets.connect(self._url.host, self._url.port or 21)
        self._control = Stream(self._socket.recv, self._socket.send, self)
        while self._reply().checked().code < 200:
            pass
        self.connecting = False
        if self._ask(f"USER {user}").checked().code == 331:
            reply = self._ask(f"PASS {password or 'anonymous@'}")
            reply._replace(text=reply.text.replace(password or "\n", "...")).checked()
        self._ask("OPTS UTF8 ON")
        self._ask("TYPE I").checked()
        self._home = self._here()

    def _here(self) -> str:
        found = re.search('"(.*)"', self._ask("PWD").text)
        return found[1].replace('""', '"').rstrip("/") if found else ""

    def _data_connection(self) -> socket.socket:
        if (reply := self._ask(self._passive)).code >= 500 and self._passive == "EPSV":
            self._passive = "PASV"
            reply = self._ask(self._passive)
        found = _PASSIVE_PORT.search(reply.checked().text)
        port = found and (int(found[1]) if found[1] else int(found[2]) * 256 + int(found[3]))
        if not port or port > 65535:
            raise TransientError("the server named no port for the data")
        assert self._socket
        try:
            # Never the address that it names, which is often private and could be anybody's.
            return self._sockets.connect(self._socket.getpeername()[0], port)
        except HostDown as error:
            raise TransientError(f"no data connection: {error.reason}") from None

    def _ask(self, command: str, url: Url | None = None) -> _Reply:
        if not self._socket:
            self._log_in()
        if url:
            path = url.path.rstrip("/")
            command += " " + ((self._home + path[2:] if f"{path}/".startswith("/~/") else path) or "/")
        if re.search("[\r\n\0]", command):
            raise PermanentError("FTP cannot carry a line break in a name or a password")
        self._control.send(os.fsencode(command) + b"\r\n")
        return self._reply()

    def _reply(self) -> _Reply:
        lines = [os.fsdecode(self._control.until()).rstrip("\r")]
        if not re.match("[1-5][0-9]{2}", lines[0]):
            raise TransientError("the server's answer is not FTP. Are the scheme and the port right?")
        while lines[-1][:4].rstrip() != lines[0][:3]:
            if len(lines) > _LONGEST_REPLY:
                raise TransientError("the server's answer has no end")
            lines.append(os.fsdecode(self._control.until()).rstrip("\r"))
        return _Reply(int(lines[0][:3]), " ".join(lines)[4:].strip())


def _missing(reply: _Reply) -> TransferError:
    return NotFound("no such file or folder, or no permission") if reply.code == 550 else reply.refusal()


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _seconds(stamp: str) -> float | None:
    if found := re.match("([0-9]{4})" + "([0-9]{2})" * 5, stamp):
        with suppress(ValueError):
            return calendar.timegm(tuple(map(int, found.groups())))
    return None
