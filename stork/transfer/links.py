"""Links: web URLs with a query. One may be good for a single request, so only its download can tell what it led to."""

from typing import NamedTuple

from stork.protocols.driver import Info
from stork.urls import Url


class LinkFacts(NamedTuple):
    """Of the file that a link led to. They hold no part of its URL."""

    size: int | None
    modified: float | None
    version: str | None


def link_facts(url: Url, info: Info, *, had_settled: bool) -> LinkFacts | None:
    """None for any other URL, and where the file could have been replaced with no change in its facts."""
    if not (url.query and url.scheme.startswith("http") and (info.modified or info.version)):
        return None
    has_strong_etag = (info.version or "").endswith('"')
    return LinkFacts(info.size, info.modified, info.version) if had_settled or has_strong_etag else None
