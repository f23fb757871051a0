"""Downloading a job's inputs through the host's cache. The server is asked for a file's stamp at every use."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from time import sleep
from typing import NamedTuple

from dagman._backends.worker.files import urls
from dagman._backends.worker.files.cache import LEAST_BYTES, CacheSource, HostCache, source_of
from dagman.common.transfer_errors import TransferError
from stork.fetch import Fetcher
from stork.protocols.driver import Info
from stork.transfer.folders import ANY_MODE, Pair
from stork.transfer.links import LinkFacts, link_facts
from stork.transfer.options import CopyResult
from stork.urls import Url

_MOST_OF_UNKNOWN_SIZE = 100  # files in a folder that are each worth a question


class _Stamped(NamedTuple):
    source: CacheSource
    info: Info
    # By the monotonic clock. Until then the file could be written again and keep its stamp.
    settled_at: float


class CachedUrls:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._facts: dict[Url, LinkFacts | None] = {}
        self._listed: Sequence[str] = ()

    @property
    def link_facts(self) -> dict[str, LinkFacts]:
        """After `sources` or `download`, by the URL as it was listed."""
        return {text: facts for text in self._listed if (facts := self._facts.get(Url.parse(text)))}

    def sources(self, listed: Sequence[str]) -> dict[str, CacheSource]:
        singles = {text: url for text in listed if not (url := Url.parse(text)).has_wildcard}
        found = {text: self._stamp(text, Pair(url, Url("file", "/"), None)) for text, url in singles.items()}
        self._listed = listed
        for text, stamped in found.items():
            if stamped:
                self._note_cached(singles[text], stamped)
        return {text: stamped.source for text, stamped in found.items() if stamped}

    def download(
        self, pairs: Sequence[Sequence[str]], cache: HostCache, will_be_sent: bool
    ) -> dict[str, CacheSource]:
        """Returns, by path, the files that are known to be as their stamps say. With `will_be_sent` that is found
        out even of those that this cache does not take, for the sake of another host's."""
        self._listed = [text for text, _ in pairs]
        listings = [(text, self._fetcher.files_of(Url.parse(text), Url.parse(path))) for text, path in pairs]
        takers = Counter(pair.destination for _, files in listings for pair in files)
        stamps: dict[Pair, _Stamped] = {}
        kept: dict[str, CacheSource] = {}
        for text, files in listings if will_be_sent or cache.is_usable() else ():
            if len(files) == 1 and files[0].source.query and not cache.has_any_of(text):
                with cache.first_fetch(text, _shown(files[0].source)) as is_first:
                    if is_first and not cache.has_any_of(text):
                        kept |= self._bring_unasked(text, files.pop(), cache)
            is_worth_asking = sum(pair.size is None for pair in files) <= _MOST_OF_UNKNOWN_SIZE
            for pair in files:
                may_be_large = is_worth_asking if pair.size is None else pair.size >= LEAST_BYTES
                if may_be_large and takers[pair.destination] == 1 and (stamped := self._stamp(text, pair)):
                    stamps[pair] = stamped
        for _, files in listings:
            self._copy([pair for pair in files if pair not in stamps])
        return kept | {
            pair.destination.path: stamped.source
            for pair, stamped in stamps.items()
            if self._bring(pair, stamped, cache, will_be_sent)
        }

    def _copy(self, pairs: list[Pair]) -> list[CopyResult]:
        results = self._fetcher.copy(pairs)
        for pair, result in zip(pairs, results, strict=True):
            self._note(pair.source, result.link_facts)
        return results

    def _note_cached(self, url: Url, stamped: _Stamped) -> None:
        """A cache holds only files that had settled before they were fetched."""
        self._note(url, link_facts(url, stamped.info, had_settled=True))

    def _note(self, url: Url, facts: LinkFacts | None) -> None:
        """A link that is listed twice may have led to two files."""
        self._facts[url] = facts if self._facts.get(url, facts) == facts else None

    def _look(self, pair: Pair) -> Info | None:
        """A fault shows again, in its own words, when the file is fetched."""
        with suppress(TransferError):
            return self._fetcher.stat(pair)
        return None

    def _stamp(self, listed: str, pair: Pair) -> _Stamped | None:
        """None for a file that is small, or of which the server does not tell enough to show a change."""
        url, info = pair.source, self._look(pair)
        if not info or info.is_folder or info.size is None or info.size < LEAST_BYTES:
            return None
        if not (info.version or (info.modified and url.scheme.startswith("webdav"))):
            return None
        mode = None if (info.mode, pair.widest_mode) == (None, ANY_MODE) else (info.mode, pair.widest_mode)
        stamp = f"{info.version} {info.modified} {info.changed} {info.weak_version} {mode}"
        source = source_of(listed, url.text, stamp, info.size, _shown(url))
        return _Stamped(source, info, self._fetcher.drivers.seen_times.settled_at(url, info))

    def _bring_unasked(self, listed: str, pair: Pair, cache: HostCache) -> dict[str, CacheSource]:
        """A link with a query may be good for one request, so its stamp is asked for only afterwards."""
        began = time.monotonic()
        (result,) = self._copy([pair])
        stamped = self._stamp(listed, pair) if result.size >= LEAST_BYTES else None
        if not stamped or stamped.settled_at > began or not _agree(result.source, stamped.info):
            return {}
        if draft := cache.look_up(stamped.source, pair.destination.path).draft:
            with draft.filling():
                draft.keep(pair.destination.path)
        return {pair.destination.path: stamped.source}

    def _bring(self, pair: Pair, stamped: _Stamped, cache: HostCache, will_be_sent: bool) -> bool:
        """Whether the copy is known to be as the stamp says."""
        is_hit, draft = cache.look_up(stamped.source, pair.destination.path)
        if is_hit:
            self._note_cached(pair.source, stamped)
            return True
        if draft or will_be_sent:
            with draft.filling() if draft else nullcontext():
                sleep(max(stamped.settled_at - time.monotonic(), 0))
                if self._look(pair) == stamped.info:  # or all who wait for this stamp would fetch in turn
                    (result,) = self._copy([pair])
                    is_right = _agree(result.source, stamped.info) and self._look(pair) == stamped.info
                    if is_right and draft:
                        draft.keep(pair.destination.path)
                    return is_right
        self._copy([pair])
        return False


def _shown(url: Url) -> str:
    return urls.shown(str(url))


def _agree(read: Info | None, asked: Info) -> bool:
    """Behind one name, a proxy or a mirror that lags may have answered the download, and another the question."""
    if not read or read.size != asked.size:
        return False
    if read.version and asked.version:
        return (read.version, read.weak_version) == (asked.version, asked.weak_version)
    return read.modified is not None and read.modified == asked.modified
