"""FTP and FTPS. A data connection that is closed early looks like a whole file or listing from both ends,
so sizes decide, and a folder is asked for in two ways."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import pycurl

from dagman.common.site import Site
from dagman.common.transfer_errors import NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.chunks import Chunks
from stork.protocols.driver import FOLDER, Download, Info, start_of
from stork.protocols.errors import SourceChanged, already_there, cannot_rename, folder_in_the_way, not_a_file
from stork.protocols.ftp.connection import FtpConnection, FtpRefused, FtpReply, NoTunnel
from stork.protocols.ftp.listing import Entry, entry_in, entry_in_facts, number_in, seconds_in
from stork.protocols.ftp.private_upload import PrivateUploader, is_private
from stork.protocols.renaming import is_partial, partial_of
from stork.urls import Url

_PROBE_TAG = "is there room?"
_UNKNOWN_COMMAND = (500, 502, 504)
_NO_FILES = re.compile("(?i)no files|is empty")
# vsftpd and Pure-FTPd end a failed listing with a success code and one of these texts.
_NOT_WHOLE = re.compile("(?i)failed to open|truncated")
_CONTROL_CHARACTER = re.compile("[\0-\x1f\x7f]")
_LOOKS_BEFORE_LISTING = 20
_LISTED_MODES_SECONDS = 60


class FtpDriver(PrivateUploader):
    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._connection = FtpConnection(self, url, site)
        self._ask = self._connection.ask
        self.has_modes = not self._connection.is_anonymous  # what anyone may fetch is not private
        self._is_behind_proxy = False  # one that fetches files for us, and allows nothing else
        self._takes_times = True
        self._last_folder: Url | None = None  # that was written to
        self._looks = (url, 0)  # how often in a row a mode was asked for in this folder
        self._listed_modes: tuple[Url, float, dict[str, int | None]] | None = None

    @cached_property
    def _features(self) -> set[str]:
        text = self._ask("FEAT")[0].text.upper()
        if "UNIX.MODE;" in text:  # offered, and without the * that says it is on
            self._connection.set_for_each_login("OPTS MLST type;size;modify;unix.mode;")
        return {line.split()[0] for line in text.split("\n") if line.strip()}

    def _path(self, url: Url) -> str:
        path = url.path.rstrip("/")
        if _CONTROL_CHARACTER.search(path) and self._is_pure_ftpd:
            raise _changed_name()
        if f"{path}/".startswith("/~/"):
            if not self._connection.home:
                self._ask("NOOP")
            path = self._connection.home + path[2:]
        return path or "/"

    def _new_path(self, url: Url) -> str:
        if (path := self._path(url)).endswith(" ") and self._is_pure_ftpd:
            raise _changed_name()
        return path

    @property
    def _is_pure_ftpd(self) -> bool:
        """Its greeting may not say so."""
        return "ESTA" in self._features

    def stat(self, url: Url) -> Info:
        if not self._is_behind_proxy:
            try:
                return self._with_mode(url, self._look(url))
            except NoTunnel:
                self._is_behind_proxy = True
        return self._start_at_proxy(url, only_head=True)

    def _look(self, url: Url) -> Info:
        """All facts but the mode."""
        path, size = self._path(url), None
        if not url.is_folder:
            size, changed = self._ask(f"SIZE {path}", f"MDTM {path}")
            if size.code == 213:
                return _file_info(number_in(size.text), changed)
        if (entered := self._ask(f"CWD {path}")[0]).code < 300:
            return FOLDER
        if size and size.code in _UNKNOWN_COMMAND and url.name in (listed := self._listing(url.parent)):
            return _file_info((listed[url.name] or Info()).size, changed)
        raise _missing(size if size and size.code < 500 else entered)

    def _with_mode(self, url: Url, info: Info) -> Info:
        if not self.has_modes:
            return info
        if "MLST" in self._features:
            lines = self._ask(f"MLST {self._path(url)}")[0].text.split("\n")[1:-1]
            entry = entry_in_facts(lines[0].lstrip(" ")) if lines else None
            if entry and entry[1]:  # it also knows the folders to which some servers give a SIZE
                return entry[1] if entry[1].is_folder else info._replace(mode=entry[1].mode)
        return info if info.is_folder else info._replace(mode=self._mode_by_listing(url))

    def _mode_now(self, url: Url) -> int | None:
        self._listed_modes = None
        return self._with_mode(url, Info()).mode

    def _mode_by_listing(self, url: Url) -> int | None:
        """For each STAT a server reads the whole folder, so many files share one listing."""
        folder = url.parent
        self._looks = (folder, self._looks[1] + 1 if self._looks[0] == folder else 1)
        kept = self._listed_modes
        if not (kept and kept[0] == folder and time.monotonic() < kept[1]):
            kept = None
            if self._looks[1] > _LOOKS_BEFORE_LISTING:
                modes = {}
                with suppress(PermanentError, FtpRefused):
                    modes = {name: info and info.mode for name, info in self._listing(folder).items()}
                kept = self._listed_modes = folder, time.monotonic() + _LISTED_MODES_SECONDS, modes
        if kept and url.name in kept[2]:
            return kept[2][url.name]
        for line in self._ask(f"STAT {self._path(url)}")[0].text.split("\n"):
            if (entry := entry_in(line.lstrip())) and entry[0].rpartition("/")[2] == url.name:
                return entry[1].mode if entry[1] else None
        return None

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        listing = self._listing(folder)
        here = (
            self.real_path(folder) if any(not info or info.is_folder for info in listing.values()) else None
        )
        for name, info in listing.items():
            if info and not (info.is_link or info.is_folder):
                yield name, info
            else:
                yield name, self._entry(folder, here, name, info)

    def _entry(self, folder: Url, here: str | None, name: str, listed: Info | None) -> Info:
        """Some servers list a link to a folder as a folder, and a removal must not go into it."""
        is_link = bool(listed and listed.is_link)
        try:
            url = folder.child(name)
            info = listed if listed and listed.is_folder else self._look(url)
            if info.is_folder and not is_link and here is not None:
                is_link = _leads_elsewhere(here, name, self.real_path(url))
        except NotFound:
            if listed and listed.is_folder:
                return listed  # listing it will give the reason
            return Info(is_link=is_link, problem="is a link to nothing" if is_link else "cannot be reached")
        except PermanentError as error:
            return Info(is_link=is_link, problem=f"cannot be looked at: {error.reason}")
        return info._replace(is_link=is_link)

    def real_path(self, folder: Url) -> str | None:
        entered, where = self._ask(f"CWD {self._path(folder)}", "PWD")
        if entered.code >= 300:
            raise _missing(entered)
        found = re.search('"(.*)"', where.text) if where.code == 257 else None
        return found[1].replace('""', '"') if found else None

    def is_link(self, url: Url) -> bool:
        """A link to a folder, that is: one to a file is deleted like the file."""
        with suppress(NotFound):
            if url.name not in ("", ".", "..", "~") and (inside := self.real_path(url)):
                return _leads_elsewhere(self.real_path(url.parent) or "", url.name, inside)
        return False

    def unlisted(self, folder: Url) -> list[str]:
        """ProFTPD shows links to nothing only in LIST."""
        path = self._path(folder)
        with suppress(FtpRefused):
            if "MLST" in self._features and self._ask(f"CWD {path}")[0].code < 300:
                listed = filter(None, map(entry_in, self._lines(path, "LIST -a")))
                return [name for name, info in listed if info and info.is_link]
        return []

    def _listing(self, folder: Url) -> dict[str, Info | None]:
        path = self._path(folder)
        if (entered := self._ask(f"CWD {path}")[0]).code >= 300:  # many would list a missing one as empty
            raise _missing(entered)
        found, unclear = self._long_listing(path)
        names: list[str] | None = None
        with suppress(FtpRefused):
            names = [line.removeprefix("./").removesuffix("/") for line in self._lines(path, "NLST")]
        if names is None and unclear and not found:
            raise PermanentError(f"cannot understand the folder's listing, which begins {unclear[0][:80]!r}")
        missed = [name for name in names or () if name not in found and name not in (".", "..")]
        # NLST may write a name with its path, or in another way than the long listing does.
        missed = [name for name in missed if "/" not in name and self._is_there(folder, name)]
        found |= dict.fromkeys(missed)
        if len(missed) < len(unclear):
            problem = Info(problem="is a line of the folder's listing that cannot be understood")
            found |= dict.fromkeys((line for line in unclear if not line.endswith(tuple(missed))), problem)
        return {name: info for name, info in found.items() if name not in (".", "..")}

    def _is_there(self, folder: Url, name: str) -> bool:
        path = f"{self._path(folder).rstrip('/')}/{name}"
        if "\r" in name or "\0" in name:
            return True
        size, entered = self._ask(f"SIZE {path}", f"CWD {path}")
        return size.code != 550 or entered.code != 550

    def _long_listing(self, path: str) -> tuple[dict[str, Info | None], list[str]]:
        """The entries, and the lines that cannot be read."""
        if "MLST" in self._features:
            try:
                if lines := self._lines(path, "MLSD"):
                    return _parsed(lines, list(map(entry_in_facts, lines)))
            except FtpRefused as refused:
                if refused.reply.code < 500:
                    raise
        with_hidden: dict[str, Info | None] = {}
        with suppress(FtpRefused):
            lines = self._lines(path, "LIST -a")
            with_hidden, unclear = _parsed(lines, list(map(entry_in, lines)))
            if "." in with_hidden:
                return with_hidden, unclear
        # The server may have taken the option for a name.
        lines = self._lines(path, "LIST")
        found, unclear = _parsed(lines, list(map(entry_in, lines)))
        hidden = {name: info for name, info in with_hidden.items() if name.startswith(".")}
        return found if "-a" in found else found | hidden, unclear

    def _lines(self, path: str, command: str) -> list[str]:
        try:
            lines, last = self._connection.listing(path, command)
        except FtpRefused as refused:
            if refused.reply.code in (450, 550) and _NO_FILES.search(refused.reply.text):
                return []
            raise
        if _NOT_WHOLE.search(last.text):
            raise PermanentError(f"the folder's listing is not whole: {last.refusal().reason}")
        return lines

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        return self._read(url, self.stat(url), offset, version)

    def read_unless(self, url: Url, is_too_soon: Callable[[Info], bool]) -> Download | Info:
        info = self.stat(url)
        return info if is_too_soon(info) else self._read(url, info, 0, None)

    def _read(self, url: Url, info: Info, offset: int, version: str | None) -> Download:
        if info.is_folder:
            raise not_a_file()
        if self._is_behind_proxy:
            return Download(self._start_at_proxy(url, only_head=False), 0, self._connection.curl.chunks())
        if offset := start_of(info, offset, version):
            with suppress(FtpRefused):  # the server may know no REST
                return Download(info, offset, self._unchanged(url, info, offset))
        return Download(info, 0, self._unchanged(url, info, 0))

    def _unchanged(self, url: Url, info: Info, offset: int) -> Chunks:
        begun = self._connection.download(self._path(url), offset)

        def chunks() -> Chunks:
            yield from begun
            if self._look(url)[:3] != info[:3]:
                raise SourceChanged()

        return chunks()

    def _start_at_proxy(self, url: Url, only_head: bool) -> Info:
        curl = self._connection.curl
        if url.is_folder:
            raise NoTunnel
        self._connection.start_at_proxy(url.path, only_head)
        if (status := curl.info(pycurl.RESPONSE_CODE)) == 404:
            raise NotFound
        if only_head and status in (405, 501):
            return Info()
        if status != 200:
            raise (TransientError if status >= 500 else PermanentError)(f"the proxy answered {status}")
        if "html" in (curl.info(pycurl.CONTENT_TYPE) or "") and not re.search(r"(?i)\.\w?html?$", url.name):
            raise PermanentError("the proxy sent a page of its own, as it does for a folder or a login")
        size, modified = curl.info(pycurl.CONTENT_LENGTH_DOWNLOAD_T), curl.info(pycurl.INFO_FILETIME)
        return Info(size if size >= 0 else None, modified if modified > 0 else None, open_ended=size < 0)

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        path, size = self._path(url), offset

        def counted() -> Chunks:
            nonlocal size
            for chunk in self.then_silence(chunks):
                size += len(chunk)
                yield chunk

        mode = source.mode if self.has_modes else None
        if mode is not None and is_private(mode) and not offset:
            self._store(url, iter(()))  # so that it is private before it holds anything
            self._narrow(url, mode)
        if offset:
            self._resume(url, counted(), offset)
        else:
            self._store(url, counted())
        self.expect_silence(0)
        stored = self._ask(f"SIZE {path}", *self._probe_removal(url))[0]
        if 400 <= stored.code < 500:
            raise stored.refusal()
        held = number_in(stored.text) if stored.code == 213 else None
        if stored.code in _UNKNOWN_COMMAND:
            with suppress(PermanentError, FtpRefused):
                held = self._look(url).size
        if held not in (None, size):
            raise TransientError(f"the server holds {held} of {size} bytes")
        # Some servers put the content in a new file, as with ProFTPD's HiddenStores and Pure-FTPd's NoTruncate.
        if mode is not None and (is_private(mode) or mode & 0o100):
            self._narrow(url, mode)
        if source.modified is not None:
            self.set_modified(url, source.modified)

    def _store(self, url: Url, chunks: Chunks) -> None:
        if url.parent != self._last_folder:  # under TLS, a refused file costs a new login
            with suppress(PermanentError):
                self.make_folders(url.parent)
            self._last_folder = url.parent
        try:
            return self._send(url, chunks)
        except FtpRefused as refused:
            if refused.has_taken_content or refused.reply.code not in (450, 451, 550, 553):
                raise
        if (there := self.find(url)) and there.is_folder:
            raise folder_in_the_way()
        if not self.removes_own_file(url):
            self.make_folders(url.parent)
        return self._send(url, chunks)

    def _resume(self, url: Url, chunks: Chunks, offset: int) -> None:
        for append in (False, True):
            try:
                return self._send(url, chunks, offset, append)
            except FtpRefused as refused:
                if refused.has_taken_content or isinstance(refused.reply.refusal(), NoSpace):
                    raise
                if refused.reply.code in (421, 425, 426):  # which says nothing of resuming
                    raise
        with suppress(NotFound):
            self.remove(url)
        raise TransientError("the server does not resume uploads, so this one starts over")

    def _send(self, url: Url, chunks: Chunks, offset: int = 0, append: bool = False) -> None:
        try:
            self._connection.upload(self._new_path(url), chunks, offset, append)
        except pycurl.error as error:
            if error.args[0] == pycurl.E_SEND_ERROR and is_partial(url.name):
                self._ask_whether_full(url)
            raise

    def _ask_whether_full(self, url: Url) -> None:
        """A server whose disk fills cuts the upload, and libcurl then reads no reply. A small one gets it."""
        try:
            self._connection.upload(self._path(partial_of(url, _PROBE_TAG)), iter([bytes(32 << 10)]))
        except FtpRefused as refused:
            if isinstance(refusal := refused.reply.refusal(), NoSpace):
                raise refusal from None
        finally:
            self._ask(*self._probe_removal(url))

    def _probe_removal(self, url: Url) -> list[str]:
        """Also sent when an upload ends or is dropped, since the connection may have been cut during the probe."""
        return [f"DELE {self._path(partial_of(url, _PROBE_TAG))}"] if is_partial(url.name) else []

    def _narrow(self, url: Url, mode: int) -> None:
        """Take away what the source lacks, and keep a program a program. The server's umask still counts."""
        has = self._with_mode(url, Info()).mode or 0o644
        self.set_mode(url, (has | (has & 0o444) >> 2) & mode | 0o600)

    def set_mode(self, url: Url, mode: int) -> None:
        self._changes_mode(url, mode)

    def _changes_mode(self, url: Url, mode: int) -> bool:
        return self._ask(f"SITE CHMOD {mode:03o} {self._path(url)}")[0].code < 300

    def set_modified(self, url: Url, seconds: float) -> None:
        if self._takes_times and 0 <= seconds < 1 << 37:
            command = "MFMT" if "MFMT" in self._features else "MDTM"  # the second is vsftpd's way
            stamp = time.strftime("%Y%m%d%H%M%S", time.gmtime(seconds))
            self._takes_times = (
                self._ask(f"{command} {stamp} {self._path(url)}")[0].code not in _UNKNOWN_COMMAND
            )

    def make_folder(self, url: Url) -> None:
        if (reply := self._ask(f"MKD {self._new_path(url)}")[0]).code >= 300 and not self.find(url):
            raise reply.refusal()

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        self._new_path(new)  # which refuses a name that the server would change
        if not replace and self.find(new):
            raise already_there()
        try:
            self._rename(old, new)
        except PermanentError as refusal:
            if not self.find(old):  # a connection that broke took the good reply with it
                raise TransientError("the partial file has vanished") from None
            if not (there := self.find(new)):
                raise cannot_rename(refusal.reason) from None
            if there.is_folder:
                raise folder_in_the_way() from None
            try:
                self.replace_in_steps(old, new, self._rename)
            except PermanentError:
                raise cannot_rename(refusal.reason) from None

    def _rename(self, old: Url, new: Url) -> None:
        for reply in self._ask(f"RNFR {self._path(old)}", f"RNTO {self._path(new)}"):
            reply.checked()

    def rename_and_find(self, old: Url, new: Url, replace: bool) -> Info | None:
        self.rename(old, new, replace)
        with suppress(NotFound):
            return self._look(new)
        return None

    def remove(self, url: Url) -> None:
        if (reply := self._ask(f"DELE {self._path(url)}", *self._probe_removal(url))[0]).code >= 300:
            self._look(url)  # 550 stands for missing as well as denied
            raise reply.refusal()

    def remove_folder(self, url: Url) -> None:
        self._ask(f"RMD {self._path(url)}")[0].checked()

    def explain(self, error: Exception) -> TransferError | None:
        if isinstance(error, FtpRefused):
            return error.reply.refusal()
        if isinstance(error, NoTunnel):
            return PermanentError(
                "the HTTP proxy lets only single files be fetched by FTP. Use a SOCKS proxy, or name the host "
                "in no_proxy."
            )
        return self._connection.curl.explain(error) or super().explain(error)

    def interrupt(self) -> None:
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.curl.close()


def _file_info(size: int | None, changed: FtpReply) -> Info:
    if 400 <= changed.code < 500:
        raise changed.refusal()
    modified = seconds_in(changed.text) if changed.code == 213 else None
    version = f"{size} {changed.text}" if size is not None and modified is not None else None
    return Info(size, modified, version, open_ended=size is None)


def _parsed(lines: list[str], entries: list[Entry | None]) -> tuple[dict[str, Info | None], list[str]]:
    unclear = [line for line, entry in zip(lines, entries, strict=True) if not entry]
    return dict(filter(None, entries)), [line for line in unclear if not re.fullmatch(r"total \S+", line)]


def _leads_elsewhere(folder: str, name: str, real_path: str | None) -> bool:
    expected = f"{folder.rstrip('/')}/{name}"
    return real_path is not None and real_path.rstrip("/").casefold() != expected.casefold()


def _changed_name() -> PermanentError:
    return PermanentError(
        "Pure-FTPd reads a control character in a name, or a space at its end, as _. "
        "That would be another file, so choose another name."
    )


def _missing(reply: FtpReply) -> TransferError:
    return NotFound("no such file or folder, or no permission") if reply.code == 550 else reply.refusal()
