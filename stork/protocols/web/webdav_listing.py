"""What a WebDAV server says of files and folders, in its answer to PROPFIND."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.protocols.driver import FOLDER, Info, seconds_of
from stork.protocols.web.http_client import Response

_ORIGIN = re.compile(r"(?i)^https?://[^/]*")
_STATUS = re.compile(r"\s([0-9]{3})\b")
_BEING_PROCESSED = 425  # ownCloud Infinite Scale says so of a new file, and still describes it


class WebDavEntry(NamedTuple):
    href: str
    status: int
    info: Info
    free_space: int | None


def described_in(response: Response) -> Iterator[WebDavEntry]:
    for element in response.elements("response"):
        statuses = []
        facts: dict[str, Element] = {}
        for group in element.iterfind("{*}propstat"):
            statuses.append(status := _status(group))
            if status < 300 or status == _BEING_PROCESSED:
                statuses[-1] = 200
                facts |= {fact.tag.rpartition("}")[2]: fact for fact in group.iterfind("{*}prop/*")}
        status = max(_status(element), min(statuses, default=200))
        href = element.findtext("{*}href", "")
        if href[:1].isspace() or href.rstrip(" ").endswith("\n"):  # else a last space is part of the name
            href = href.strip("\r\n\t ")
        yield WebDavEntry(href, status, _info(href, facts), _number(facts.get("quota-available-bytes")))


def entries_in(response: Response, folder: str, has_raw_links: bool) -> Iterator[tuple[str, Info]]:
    """The entries of the folder at the path `folder`, from an answer of depth 1."""
    found: dict[tuple[str, ...], WebDavEntry] = {}
    for one in described_in(response):
        path = _ORIGIN.sub("", one.href)
        names = [
            name if has_raw_links else unquote(name, errors="surrogateescape") for name in path.split("/")
        ]
        if not path.startswith("/"):
            names = [*folder.split("/"), *(name for name in names if name != ".")]
        if one.status == 507:  # RFC 6578, 3.6
            raise PermanentError("the server cut its listing of this folder short. Copy smaller folders.")
        found[tuple(filter(None, names))] = one
    if not found:
        raise TransientError("the server's listing of this folder is blank")
    top = _own_path(found, tuple(filter(None, folder.split("/"))))
    if itself := found.pop(top, None):
        if itself.status == 404:
            raise NotFound
        if itself.status >= 300:
            raise PermanentError(f"the server does not list this folder: it answered {itself.status}")
        if not itself.info.is_folder and not found:
            raise PermanentError("is a file, not a folder. Leave out the / at the end of its name.")
    for parts, one in found.items():
        if [name.lower() for name in parts[: len(top)]] != [name.lower() for name in top]:
            yield "/".join(parts), Info(problem="is listed in this folder, and lies outside it")
        elif one.status >= 300:
            yield parts[-1], Info(problem=f"is listed with the status {one.status}")
        elif len(parts) == len(top) + 1 or parts[: len(top) + 1] not in found:
            # Any other entry lies deeper than was asked for.
            yield "/".join(parts[len(top) :]), one.info


def _own_path(found: dict[tuple[str, ...], WebDavEntry], asked: tuple[str, ...]) -> tuple[str, ...]:
    """The server's name for the folder. It may differ from ours in letter case, or behind a proxy."""
    if asked in found or any(parts[:-1] == asked for parts in found):
        return asked
    shortest = min(found, key=len)
    is_above_all = all(parts[: len(shortest)] == shortest for parts in found)
    return shortest if is_above_all and found[shortest].info.is_folder else asked


def _status(element: Element) -> int:
    found = _STATUS.search(element.findtext("{*}status", ""))
    return int(found[1]) if found else 200


def _info(href: str, facts: dict[str, Element]) -> Info:
    kind = facts.get("resourcetype")
    flag = _text(facts.get("iscollection")).lower()  # Microsoft's way to say the same
    if (kind is not None and kind.find("{*}collection") is not None) or flag in ("1", "true"):
        return FOLDER
    size = _number(facts.get("getcontentlength"))
    if kind is None and size is None and href.endswith("/"):
        return FOLDER
    return Info(size, _seconds(_text(facts.get("getlastmodified"))))


def _seconds(date: str) -> float | None:
    if date[:4].isdecimal():
        with suppress(ValueError):
            moment = datetime.fromisoformat(date)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds_of(date)


def _text(fact: Element | None) -> str:
    return "" if fact is None else (fact.text or "").strip()


def _number(fact: Element | None) -> int | None:
    text = _text(fact)
    return int(text) if text.isdecimal() and len(text) < 20 else None
