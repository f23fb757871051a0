"""Remote files, and the files of DATA nodes. Only Stork understands those, and it is found by an entry point."""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate

from dagman.common.site import Site
from dagman.job import Job
from dagman.results.records.record import ABSENT, NOT_ASKED, REPLACED, Stamp, digest_of
from dagman.transfers import TRANSFERS_ENTRY_POINTS, LinksRead, RemoteFile, TransferInspector

ASK_SECONDS = 20.0
_LAUNCHED_UNASKED = "launched"  # in place of a digest
_BY_PLUG_IN = "-plug-in"
# A signature is good until it expires, and the others only choose what is sent.
_REUSABLE_QUERY = re.compile(
    r"(.*&)?([\w-]*signature|sig)=.*|((download|dl|raw|version\w*)(=[^&]*)?(&|$))*", re.I
)
_HOST_AND_NAME = re.compile(r"(\w[\w+.-]*://)(?:[^/?#]*@)?([\w.:\[\]-]*)[^?#]*?([^/?#]*/?)(?:[?#].*)?", re.S)


class RemoteFiles:
    """A key shows only a URL's host and last name, since any other part may be a secret. So a file can be asked
    about only after its node's description was read, and `key` has seen the whole URL."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._urls: dict[str, str] = {}
        self.answers: dict[str, Stamp | str] = {}  # by key: the file, or why it cannot be checked
        self._reusable: set[str] = set()  # URLs that were still good after their jobs

    @cached_property
    def transfers(self) -> TransferInspector:
        from importlib.metadata import entry_points

        found: TransferInspector = entry_points(group=TRANSFERS_ENTRY_POINTS)["stork"].load()(self._site)
        return found

    def key(self, url: str, salt: bytes = b"") -> str:
        self._urls[key := _key_of(url, salt)] = url
        return key

    @property
    def has_urls(self) -> bool:
        return bool(self._urls)

    def may_be_used_up(self, key: str) -> bool:
        """A link with a query may be good for one request, which must be its job's."""
        url = self._urls.get(key, "")
        if url in self._reusable:
            return False
        return url.lower().startswith("http") and not _REUSABLE_QUERY.fullmatch(url.partition("?")[2])

    def folders_holding(self, keys: Iterable[str]) -> set[str]:
        """The keys of the known folders that any of these files is in, at any depth."""
        urls = (self._urls[key] for key in keys if key in self._urls)
        above = {folder for url in urls for folder in accumulate(url.split("/")[:-1], "{}/{}".format)}
        return {key for key, url in self._urls.items() if url.rstrip("/") in above}

    def ask(self, keys: Iterable[str], seconds: float = ASK_SECONDS) -> None:
        """About files of finished nodes that have no answer yet. A server may be silent for so many seconds."""
        answers = self.ask_afresh((key for key in keys if key not in self.answers), seconds)
        self.answers |= answers
        self._reusable.update(
            self._urls[key]
            for key, now in answers.items()
            if isinstance(now, Stamp) and now != ABSENT and self.may_be_used_up(key)
        )

    def ask_afresh(self, keys: Iterable[str], seconds: float = ASK_SECONDS) -> dict[str, Stamp | str]:
        told = self._told(keys, seconds, may_list=True)
        return {key: each if isinstance(each, str) else _stamp_of(each) for key, each in told.items()}

    def ask_before_reading(self, keys: Iterable[str], seconds: float) -> dict[str, tuple[Stamp, float]]:
        """The files that are there, each with its `RemoteFile.settled_at`. Any thread may call it."""
        told = self._told(keys, seconds, may_list=False).items()
        return {key: (_stamp_of(each), each.settled_at) for key, each in told if isinstance(each, RemoteFile)}

    def stamps_read(self, job: Job, links_read: LinksRead, salt: bytes) -> dict[str, Stamp | None]:
        """By key, for each of its inputs that `may_be_used_up`: the file that it fetched, if it has told."""
        files = self.transfers.files_read(job, links_read).items()
        stamps = {_key_of(url, salt): file and _stamp_of(file) for url, file in files}
        return {key: stamp for key, stamp in stamps.items() if self.may_be_used_up(key)}

    def _told(
        self, keys: Iterable[str], seconds: float, *, may_list: bool
    ) -> dict[str, RemoteFile | str | None]:
        wanted = {self._urls[key]: key for key in keys if key in self._urls}
        answers = self.transfers.ask(wanted, seconds, may_list=may_list).items() if wanted else ()
        return {wanted[url]: each for url, each in answers}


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


def launched_unasked(then: Stamp) -> Stamp:
    """What an input becomes if a job is launched while it has no stamp. A later answer can show that the file has
    changed, but only its jobs can tell which one they read. The time differs, since later stamps are found by it."""
    return Stamp(NOT_ASKED, then.modified_ns + 1, digest=_LAUNCHED_UNASKED)


def was_launched_unasked(known: Iterable[Stamp]) -> bool:
    return any(each.digest == _LAUNCHED_UNASKED for each in known)


def as_it_was_read(now: Stamp, then: Stamp) -> Stamp:
    """A file that got no stamp before its node ran was replaced if it is newer."""
    if then.size != NOT_ASKED:
        return then
    return REPLACED if now.modified_ns > then.modified_ns else now


def is_same_version(now: Stamp, then: Stamp) -> bool:
    if now.size != then.size:
        return False
    return now.digest == then.digest if now.digest and then.digest else now.modified_ns == then.modified_ns
