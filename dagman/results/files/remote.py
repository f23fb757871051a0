"""Remote files, and the files of DATA nodes. Only Stork understands those, and it is found by an entry point."""

import re
from collections.abc import Iterable
from functools import cached_property

from dagman.common.site import Site
from dagman.results.records.record import ABSENT, NOT_ASKED, REPLACED, Stamp, digest_of
from dagman.transfers import TRANSFERS_ENTRY_POINTS, RemoteFile, TransferInspector

ASK_SECONDS = 20.0
_BY_PLUG_IN = "-plug-in"
_HOST_AND_NAME = re.compile(r"(\w[\w+.-]*://)(?:[^/?#]*@)?([\w.:\[\]-]*)[^?#]*?([^/?#]*/?)(?:[?#].*)?", re.S)


class RemoteFiles:
    """A key shows only a URL's host and last name, since any other part may be a secret. So a file can be asked
    about only after its node's description was read, and `key` has seen the whole URL."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._urls: dict[str, str] = {}
        self.answers: dict[str, Stamp | str] = {}  # by key: the file, or why it cannot be checked

    @cached_property
    def transfers(self) -> TransferInspector:
        from importlib.metadata import entry_points

        found: TransferInspector = entry_points(group=TRANSFERS_ENTRY_POINTS)["stork"].load()(self._site)
        return found

    def key(self, url: str, salt: bytes = b"") -> str:
        self._urls[key := _key_of(url, salt)] = url
        return key

    def ask(self, keys: Iterable[str], seconds: float = ASK_SECONDS) -> None:
        """About those that have no answer yet, all at once. A server may be silent for so many seconds."""
        self.answers |= self.ask_afresh((key for key in keys if key not in self.answers), seconds)

    def ask_afresh(self, keys: Iterable[str], seconds: float = ASK_SECONDS) -> dict[str, Stamp | str]:
        """It remembers nothing, so any thread may call it."""
        wanted = {self._urls[key]: key for key in keys if key in self._urls}
        answers = self.transfers.ask(wanted, seconds).items() if wanted else ()
        return {wanted[url]: each if isinstance(each, str) else _stamp_of(each) for url, each in answers}


def _key_of(url: str, salt: bytes) -> str:
    """Only a login or a query gets the salt, so that nodes with different salts know a plain URL by one key."""
    parts = _HOST_AND_NAME.fullmatch(url)
    shown = f"{parts[1]}{parts[2]}/.../{parts[3]}" if parts and "@" not in parts[3] else "...://..."
    return f"{shown}#{digest_of((salt, url) if salt and ('@' in url or '?' in url) else url)}"


def key_for_plug_in(url: str, salt: bytes) -> str:
    """A job's own transfer plug-in can fetch its URLs, but nothing can be asked about them."""
    return _key_of(url, salt) + _BY_PLUG_IN


def is_fetched_by_plug_in(key: str) -> bool:
    return key.endswith(_BY_PLUG_IN)


def _stamp_of(file: RemoteFile | None) -> Stamp:
    if file is None:
        return ABSENT
    modified = int(file.modified or 0) * 10**9  # a listing may be more exact than the answer about one file
    return Stamp(file.size or 0, modified, modified, digest_of(file.version) if file.version else "")


def shown_key(key: str) -> str:
    return key.rpartition("#")[0] if "://" in key else key


def as_it_was_read(now: Stamp, then: Stamp) -> Stamp:
    """Servers are asked after a node has run, not before. What they have then is what it read, unless it is newer."""
    if then.size != NOT_ASKED:
        return then
    return REPLACED if now.modified_ns > then.modified_ns else now


def is_same_version(now: Stamp, then: Stamp) -> bool:
    if now.size != then.size:
        return False
    return now.digest == then.digest if now.digest and then.digest else now.modified_ns == then.modified_ns
