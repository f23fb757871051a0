"""The requests that one command stands for: its sources, or the lines of a list or a manifest."""

import codecs
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dagman.common.paths import is_url
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.transfer_errors import PermanentError
from stork.requests import Request, make_request, refuse_star_in_folder
from stork.urls import Url

_LARGEST_LIST = 256 << 20
_DIGITS = r"[0-9A-Fa-f]{128}|[0-9A-Fa-f]{64}|[0-9A-Fa-f]{40}|[0-9A-Fa-f]{32}"
_GNU_LINE = re.compile(rf"(?P<escaped>\\?)(?P<digits>{_DIGITS})(?: [ *]|[ \t])(?P<name>.+)")
_BSD_LINE = re.compile(rf"(?P<escaped>\\?)(?:MD5|SHA[0-9-]+) ?\((?P<name>.+)\) ?= (?P<digits>{_DIGITS})")
_ESCAPES = {"n": "\n", "r": "\r"}


class _ListLine(NamedTuple):
    place: Place
    name: str
    checksum: str | None


def requests_for(
    kind: str,
    sources: Sequence[str],
    destination: str,
    from_list: str | None,
    attributes: Mapping[str, object],
) -> list[Request]:
    """With `from_list`, there may be one source: the folder in which its names lie."""
    is_into_folder = len(sources) > 1 or from_list is not None or kind == "sync"
    destination, here = _marked(destination, is_into_folder), os.getcwd()

    try:
        for source in sources if "*" in here else ():
            refuse_star_in_folder(source, here)
    except PermanentError as error:
        raise InvalidInput(Problem(error.reason)) from None

    def request(source: str, target: str, **more: object) -> Request:
        return make_request(
            {**attributes, **more, "dap_type": kind, "src_url": source, "dest_url": target}, here
        )

    if from_list is None:
        if not sources or (kind == "sync" and len(sources) > 1):
            raise InvalidInput(
                Problem(f"give {'one' if kind == 'sync' else 'a'} source and then a destination")
            )
        return [request(_marked(source, kind == "sync"), destination) for source in sources]
    if len(sources) > 1 or kind == "sync":
        raise InvalidInput(
            Problem("a list goes with a destination and at most one source folder, and not with sync")
        )
    requests = []
    for line in _lines(from_list):
        try:
            source, target = _ends(line.name, sources[0] if sources else None, destination)
            requests.append(request(source, target, **({"checksum": line.checksum} if line.checksum else {})))
        except PermanentError as error:
            raise InvalidInput(Problem(error.reason, line.place)) from None
        except InvalidInput as error:
            raise InvalidInput(*(one._replace(place=line.place) for one in error.problems)) from None
    if not requests:
        raise InvalidInput(Problem("the list names no file", Place(from_list)))
    return requests


def refuse_shared_destinations(requests: Sequence[Request]) -> None:
    """For single files. Those in folders are known only to the scheduler, once it has listed them."""
    sources: dict[Url, Url] = {}
    moved = {request.src_url for request in requests if request.dap_type == "move"}
    for request in requests:
        if not request.replaces_files:
            continue
        source, destination = Url.parse(request.src_url), Url.parse(request.dest_url)
        is_many_files = source.is_folder or source.has_wildcard or request.recursive_copy
        if is_many_files or source.name in ("", ".", ".."):
            continue
        if destination.is_folder:
            destination = destination.below(source.name)
        if (other := sources.setdefault(destination, source)) != source:
            message = f"{other} and {source} would both be copied to {destination}"
            raise InvalidInput(Problem(message, hint="Give each a destination of its own."))
        if destination != source and destination.text in moved:
            message = f"{source} could replace {destination} before that has been moved"
            raise InvalidInput(Problem(message, hint="Move it first, and wait for that request."))


def refuse_deleting_queue(requests: Sequence[Request], queue: str) -> None:
    for request in requests:
        text = {"sync": request.dest_url, "move": request.src_url}.get(request.dap_type)
        if not (text and request.recursive_copy and (emptied := Url.parse(text)).is_local):
            continue
        path = os.path.relpath(os.path.realpath(queue), os.path.realpath(emptied.path))
        if path.partition("/")[0] != ".." and request.filters().takes(f"{path}/queue.db".removeprefix("./")):
            message = f"this {request.dap_type} would delete its own queue, {queue}"
            raise InvalidInput(Problem(message, hint=f'Exclude "/{path}/", or keep the queue elsewhere.'))


def _marked(end: str, is_folder: bool) -> str:
    """With the slash that says that it is a folder."""
    if not end or not (is_folder or os.path.isdir(end)):
        return end
    try:
        url = Url.parse(end)
    except PermanentError:
        return end  # for the request to refuse
    return url.with_path(url.written_path.removesuffix("/") + "/").text


def _ends(name: str, folder: str | None, destination: str) -> tuple[str, str]:
    """A URL or an absolute path goes into the destination by its name. A relative path keeps its folders."""
    if is_url(name) or (name.startswith("/") and folder is None):
        return name, destination
    source, target = Url.parse(_marked(folder or ".", True)), Url.parse(destination)
    path = "/".join(source.checked(part) for part in name.split("/") if part not in ("", "."))
    path += "/" * name.endswith("/")
    if source.below(path).has_wildcard:
        raise PermanentError("a path in a list cannot hold a *. Choose such files with --include.")
    return source.below(path).text, target.below(path).text


def _lines(path: str) -> Iterator[_ListLine]:
    try:
        with open("/dev/stdin" if path == "-" else path, "rb") as file:
            data = file.read(_LARGEST_LIST + 1)
    except OSError as error:
        raise InvalidInput(Problem(f"cannot read the list: {error.strerror}", Place(path))) from None
    if len(data) > _LARGEST_LIST:
        raise InvalidInput(
            Problem(f"a list can be at most {_LARGEST_LIST >> 20} MiB", Place(path), "Split it.")
        )
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = os.fsdecode(data.removeprefix(codecs.BOM_UTF8))
    is_manifest = None
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        place = Place(path, number)
        found = _GNU_LINE.fullmatch(line) or _BSD_LINE.fullmatch(line)
        if is_manifest not in (None, bool(found)):
            message = f"this line has {'a' if found else 'no'} checksum, unlike those before it"
            raise InvalidInput(
                Problem(message, place, "Give every line one or none. Begin a comment with #.")
            )
        is_manifest = bool(found)
        if not found:
            yield _ListLine(place, line, None)
        elif found["escaped"]:
            name = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), found["name"])
            yield _ListLine(place, name, found["digits"])
        else:
            yield _ListLine(place, found["name"], found["digits"])
