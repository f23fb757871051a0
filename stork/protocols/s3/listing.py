"""Listing the keys below a prefix, to the store's own word that there are no more."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from urllib.parse import unquote_plus
from xml.etree.ElementTree import Element

from dagman.common.transfer_errors import PermanentError, TransientError
from stork.protocols.driver import FOLDER, Info
from stork.protocols.web.http_client import BadXml

_LISTING = re.compile(r"(?:\{.*\})?List(?:Bucket|Objects)(?:V2)?(?:Result|Response|Output)")


class UnknownRequest(PermanentError):
    """The store does not understand what it was asked, and may understand an older way to ask."""


class Lister:
    """It remembers which kind of listing its store knows."""

    def __init__(self, ask: Callable[[dict[str, str]], Element]) -> None:
        self._ask = ask
        self._knows_tokens = True

    def keys(self, prefix: str, page_size: int | None = None) -> Iterator[tuple[str, Info]]:
        """Objects, and the prefixes of those that lie deeper, with their slash."""
        query = {"delimiter": "/", "prefix": prefix} | ({"max-keys": str(page_size)} if page_size else {})
        position: dict[str, str] = {}
        passed: set[str] = set()
        while True:
            page = self._page(query | position)
            decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
            found = [
                (decode(one.findtext("{*}Key", "")), _listed(one)) for one in page.iterfind("{*}Contents")
            ]
            found += [
                (decode(one.text or ""), FOLDER) for one in page.iterfind("{*}CommonPrefixes/{*}Prefix")
            ]
            yield from found
            token = page.findtext("{*}NextContinuationToken", "")
            if page.findtext("{*}IsTruncated", "true" if token else "").strip().lower() not in ("true", "1"):
                return
            if token:
                position = {"continuation-token": token}
            else:
                self._knows_tokens = False
                last = max((key for key, _ in found), default="")
                position = {"marker": (token := decode(page.findtext("{*}NextMarker", "")) or last)}
            if not token or token in passed:
                raise PermanentError("the store cut its listing short, and gives no way to the rest")
            passed.add(token)

    def _page(self, query: dict[str, str]) -> Element:
        if not self._knows_tokens and "continuation-token" not in query:
            return self._readable_page(query)
        try:
            return self._readable_page(query | {"list-type": "2"})
        except UnknownRequest:
            if "continuation-token" in query:
                raise
            self._knows_tokens = False
            return self._readable_page(query)

    def _readable_page(self, query: dict[str, str]) -> Element:
        """Many stores encode keys wrongly when asked to, so they are asked only if XML cannot hold a key."""
        page = None
        with suppress(BadXml):
            page = self._ask(query)
        if page is None or any("\ufffd" in text for text in page.itertext()):
            page = self._ask(query | {"encoding-type": "url"})
        if not _LISTING.fullmatch(page.tag):
            raise TransientError(
                "the server's answer is not the listing of a bucket. Is the S3 endpoint right?"
            )
        return page


def _listed(entry: Element) -> Info:
    size = entry.findtext("{*}Size", "")
    if size == "0" and entry.find("{*}Type") is not None:
        return Info(0)  # Ceph lists a large object that came by Swift as its manifest, which is always empty
    info = Info(
        int(size) if size.isdecimal() and len(size) < 20 else None, version=entry.findtext("{*}ETag") or None
    )
    with suppress(ValueError):
        return info._replace(
            modified=datetime.fromisoformat(entry.findtext("{*}LastModified", "")).timestamp()
        )
    return info
