"""What a user asks of the queue, checked alike whether it comes from a file, a flag or Python."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dagman.common.problems import InvalidInput, Place, Problem, nearest
from dagman.common.transfer_errors import PermanentError
from dagman.common.units import MIB
from stork import values
from stork.places import place_of, read_place
from stork.protocols import check_scheme
from stork.urls import Url

if TYPE_CHECKING:  # a client that only submits does not load the transfer code
    from stork.settings import StorkSettings
    from stork.transfer.options import CopyOptions
    from stork.transfer.patterns import Filters

WITH_SOURCE = ("transfer", "move", "sync", "check")  # the kinds of request that have two ends
MAX_ROUTES = 60  # the scheduler keeps one bit for each


class Request(NamedTuple):
    """Fields are JSON values, named as in a submit file. URLs are absolute, and may hold secrets."""

    dap_type: str
    src_url: str = ""
    dest_url: str = ""  # what a remove deletes; where the free space of a reserve is measured
    mirrors: tuple[str, ...] = ()
    alt_protocols: tuple[tuple[str, str], ...] = ()
    max_retry: int | None = None
    restart_in: float | None = None
    verify_filesize: bool = False
    verify_checksum: bool = False
    checksum: str | None = None
    sync_only: bool = False
    recursive_copy: bool = False
    if_exists: Literal["replace", "skip", "fail"] = "replace"
    priority: int = 0
    log: str | None = None
    reserve_id: str | None = None
    reserve_size: int = 0
    duration: float | None = None
    output_file: str | None = None
    dest_host: str = ""  # a place; see `stork.places`
    node: str = ""  # the DATA node that it serves
    # Since format 2:
    update: bool = False
    replace_newer: bool = False
    inplace: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    bwlimit: int = 0  # bytes a second, over all the requests that were submitted with it
    multi_thread_streams: int | None = None
    one_way: bool = False
    size_only: bool = False
    deletions: tuple[str, ...] | None = None  # all that a sync may delete; None for any extra
    backup_folder: str = ""  # set for a DATA node: it gets the local files that are replaced or deleted
    uploads_folder: str = ""  # the same for files on servers
    # Set by the scheduler; see its `destinations`:
    shares_folder: str = ""  # names the group of requests that must not copy to the same file
    rival: int | None = None

    @property
    def format(self) -> int:
        """The oldest format of queue that can hold it."""
        newer = self._fields[self._fields.index("update") :]
        is_plain = all(getattr(self, name) == self._field_defaults[name] for name in newer)
        return 1 if is_plain and self.dap_type not in ("move", "sync", "check") else 2

    @property
    def replaces_files(self) -> bool:
        """Whether it writes, with no word from its user on what to do about a file that is there."""
        # A move would leave nothing of an older source.
        newest_wins = self.update and self.dap_type != "move"
        return self.writes and self.if_exists == "replace" and not newest_wins

    @property
    def writes(self) -> bool:
        return self.dap_type in ("transfer", "move", "sync")

    @property
    def writes_here(self) -> bool:
        return self.writes and Url.parse(self.dest_url).is_local

    @property
    def leaves_same_files(self) -> bool:
        return self.sync_only or self.update or self.replace_newer or self.dap_type == "sync"

    def filters(self) -> "Filters":
        from stork.transfer.patterns import Filters

        return Filters(self.include, self.exclude)

    def links(self) -> Literal["follow", "refuse"]:
        return "refuse" if self.dap_type == "move" else "follow"

    def options(self, settings: "StorkSettings") -> "CopyOptions":
        caps = [cap for cap in (settings.bandwidth, self.bwlimit) if cap]
        return settings.options(min(caps, default=0))._replace(
            verify_size=self.verify_filesize or self.dap_type == "move",
            verify_checksum=self.verify_checksum,
            checksum=self.checksum,
            sync_only=self.leaves_same_files,
            if_newer="keep" if self.update else "replace" if self.replace_newer else "fail",
            if_exists="fail" if self.rival else self.if_exists,
            is_move=self.dap_type == "move",
            in_place=self.inplace,
            streams=self.multi_thread_streams or settings.multi_thread_streams,
            restart_in=self.restart_in,
            backups=self.backups(),
            uploads_folder=self.uploads_folder,
        )

    def backups(self) -> tuple[str, ...]:
        """As in `CopyOptions`. The second folder lies outside the destination, where no sync comes upon it."""
        return (self.backup_folder, Url.parse(self.dest_url).parent.path) if self.backup_folder else ()

    def stored(self) -> dict[str, Any]:
        defaults = self._field_defaults
        return {name: value for name, value in self._asdict().items() if value != defaults.get(name)}

    def shown(self) -> tuple[str, str]:
        """Its source and destination, without secrets."""
        if self.dap_type in ("reserve", "release"):
            return "", self.dest_host
        return str(Url.parse(self.src_url)) if self.src_url else "", str(Url.parse(self.dest_url))


_FOR_ALL = {"priority", "log", "max_retry"}
_FOR_TWO_ENDS = {"src_url", "dest_url", "include", "exclude"}
_FOR_VERIFYING = {"verify_filesize", "verify_checksum"}
_FOR_REPLACING = {"update", "replace_newer", "inplace"}
_FOR_WRITING = (
    _FOR_TWO_ENDS | _FOR_VERIFYING | _FOR_REPLACING | {"restart_in", "bwlimit", "multi_thread_streams"}
)
_FOR_COPYING = _FOR_WRITING | {"checksum", "sync_only", "recursive_copy", "if_exists", "reserve_id"}
_ATTRIBUTES = {
    "transfer": _FOR_COPYING | {"mirrors", "alt_protocols"},
    "move": _FOR_COPYING,
    "sync": _FOR_WRITING,
    "check": _FOR_TWO_ENDS | {"checksum", "recursive_copy", "one_way", "size_only"},
    "reserve": {"dest_host", "reserve_size", "duration", "reserve_id", "output_file"},
    "release": {"dest_host", "reserve_id"},
    "remove": {"dest_url", "recursive_copy"},
}
_NEEDED = {
    **dict.fromkeys(WITH_SOURCE, ("src_url", "dest_url")),
    "reserve": ("dest_host",),
    "release": ("reserve_id",),
    "remove": ("dest_url",),
}
_SPELLINGS_IN_REMOVE = {"url": "dest_url", "src_url": "dest_url", "recursive": "recursive_copy"}
# The original's attributes for its external modules, which are of no use here.
_OBSOLETE = {"arguments", "input", "output", "err", "log_xml", "x509proxy", "spool_proxy", "cred_name"}

Locate = Callable[[str], Place | None]


def make_request(attributes: Mapping[str, object], folder: str) -> Request:
    """For callers with no file to point at, who are better served by an error than by a warning."""
    request, problems = read_request(attributes, folder, lambda name: None)
    if request is None or problems:
        raise InvalidInput(*(problem._replace(warning=False) for problem in problems))
    return request


def read_request(
    attributes: Mapping[str, object], folder: str, locate: Locate
) -> tuple[Request | None, list[Problem]]:
    """The request, unless it has errors, and all that is wrong with it. Names are in lower case."""
    kind = str(attributes.get("dap_type", "")).lower()
    if kind not in _ATTRIBUTES:
        message = f'there is no dap_type "{kind[:40]}"' if kind else "dap_type is missing"
        hint = "Write transfer, move, sync, check, reserve, release or remove."
        return None, [Problem(message, locate("dap_type"), hint)]
    known = _ATTRIBUTES[kind] | _FOR_ALL
    fields: dict[str, Any] = {}
    problems = []
    for written, value in attributes.items():
        name = _SPELLINGS_IN_REMOVE.get(written, written) if kind == "remove" else written
        if name in fields:
            problems.append(Problem(f"{written} says {name} a second time", locate(written), "Keep one."))
        elif name in known and value is not None:
            fields[name] = None
            try:
                fields[name] = _READERS[name](value, folder)
                if name == ("dest_url" if kind == "remove" else "src_url"):
                    refuse_star_in_folder(values.text(value), folder)
            except (ValueError, PermanentError) as error:
                joint = " " if isinstance(error, ValueError) else ": "
                problems.append(Problem(f"{written}{joint}{error}", locate(written)))
        elif name != "dap_type" and name not in known:
            problems.append(_unknown(name, kind, known, locate(written)))
    for name in _NEEDED[kind]:
        if name not in fields:
            problems.append(Problem(f"a {kind} needs {name}", locate(name), f'Add {name} = "...";'))
    if all(problem.warning for problem in problems):
        if "dest_host" in fields:
            fields["dest_host"], fields["dest_url"] = fields["dest_host"]
        if kind in WITH_SOURCE:
            source = Url.parse(fields["src_url"])
            is_any_kind = kind == "sync" or (kind == "check" and "checksum" not in fields)
            if is_any_kind or source.is_folder or source.has_wildcard:
                fields.setdefault("recursive_copy", True)
        request = Request(kind, **fields)
        if not (conflict := _conflict(request)):
            return request, problems
        problems.append(Problem(conflict[1], locate(conflict[0])))
    return None, problems


def refuse_star_in_folder(text: str, folder: str) -> None:
    """A relative path would become a pattern, and reach into the folders beside this one."""
    if "*" in folder and Url.parse(text, folder) != Url.parse(text, "/"):
        raise PermanentError(f"the * in {folder} would be taken for a pattern. Rename that folder.")


def _unknown(name: str, kind: str, known: set[str], place: Place | None) -> Problem:
    if name in _OBSOLETE:
        return Problem(f"{name} has no effect", place, "Transfers run inside the scheduler.", warning=True)
    guess = nearest(name, known)
    hint = f"Did you mean {guess}?" if guess else ""
    return Problem(f"{name[:40]} means nothing in a {kind}", place, hint, warning=True)


def _conflict(request: Request) -> tuple[str, str] | None:
    """The attribute that does not go with the others, and why."""
    if (1 + len(request.mirrors)) * (1 + len(request.alt_protocols)) > MAX_ROUTES:
        return "mirrors", f"mirrors and alt_protocols make more than {MAX_ROUTES} ways to try"
    if request.update and request.replace_newer:
        return "update", "update keeps a newer file, and replace_newer replaces it: choose one"
    if request.dap_type == "sync" and (reason := _unfit_for_sync(request)):
        return "src_url", reason
    if request.checksum or request.mirrors:
        source = Url.parse(request.src_url)
        if request.checksum and (source.is_folder or source.has_wildcard):
            return "checksum", "checksum is for one file; use verify_checksum for several"
        if any(Url.parse(mirror).has_wildcard != source.has_wildcard for mirror in request.mirrors):
            return "mirrors", "a mirror must have a * if, and only if, src_url has one"
    return None if request.dap_type in ("reserve", "release") else _unusable_scheme(request)


def _unusable_scheme(request: Request) -> tuple[str, str] | None:
    """A source that has other ways to try is left to fail on its own."""
    has_one_way = not (request.mirrors or request.alt_protocols)
    for name, text in (("src_url", has_one_way and request.src_url), ("dest_url", request.dest_url)):
        try:
            if text:
                is_changed = request.dap_type == "move" or (
                    name == "dest_url" and request.dap_type != "check"
                )
                check_scheme(Url.parse(text), writing=is_changed)
        except PermanentError as error:
            return name, error.reason
    return None


def _unfit_for_sync(request: Request) -> str | None:
    source, destination = Url.parse(request.src_url), Url.parse(request.dest_url)
    if source.has_wildcard:
        return "a sync takes a folder, not a pattern. Choose files in it with include."
    if source.is_local and os.path.isfile(source.path.rstrip("/")):
        return "a sync takes a folder, not a file. To copy one, use copy --sync-only (sync_only = true)."
    while source.archive:
        source = source.archive
    if source.host_key == destination.host_key and place_of(source).startswith(place_of(destination)):
        return "the source of a sync cannot lie within its destination, where it would be deleted"
    return None


def _patterns(value: object, folder: str) -> tuple[str, ...]:
    from stork.transfer.patterns import Filters

    return tuple(Filters(map(values.text, value if isinstance(value, (list, tuple)) else [value])).include)


def _bandwidth(value: object, folder: str) -> int:
    text = values.text(value).strip()
    return 0 if text.lower() == "off" else values.size(text.removesuffix("/s"), bare=1024)


def _url(value: object, folder: str) -> str:
    return Url.parse(values.text(value), folder).text


def _path(value: object, folder: str) -> str:
    url = Url.parse(values.text(value), folder)
    if not url.is_local:
        raise ValueError("must be a file on this machine")
    if url.is_folder or os.path.isdir(url.path):
        raise ValueError("must be a file, not a folder")
    return url.path


def _mirrors(value: object, folder: str) -> tuple[str, ...]:
    if not isinstance(value, (list, tuple)):
        # A comma may be part of a URL, so only one before another URL divides them.
        value = re.split(r",\s*(?=[A-Za-z][A-Za-z0-9+.-]{0,20}:/|/)", values.text(value))
        value = [mirror.strip() for mirror in value]
    return tuple(_url(mirror, folder) for mirror in value)


def _protocol_pairs(value: object, folder: str) -> tuple[tuple[str, str], ...]:
    texts = value if isinstance(value, (list, tuple)) else [value]
    words = " ".join(map(values.text, texts)).lower().replace(",", " ").split()
    pairs = [re.fullmatch(r"([a-z][a-z0-9+]*)-([a-z][a-z0-9+]*)", word) for word in words]
    if not all(pairs):
        raise ValueError('must list pairs of protocols, such as "ftp-file, http-file"')
    return tuple((pair[1], pair[2]) for pair in pairs if pair)


def _checksum(value: object, folder: str) -> str:
    from stork.transfer.options import parse_checksum

    return ":".join(parse_checksum(values.text(value)))


def _policy(value: object, folder: str) -> str:
    if (policy := values.text(value).lower()) not in ("replace", "skip", "fail"):
        raise ValueError('must be "replace", "skip" or "fail"')
    return policy


def _destination_host(value: object, folder: str) -> tuple[str, str]:
    place, url = read_place(values.text(value), folder)
    return place, url.text if url else ""


_SWITCHES = [name for name, default in Request._field_defaults.items() if default is False]
_READERS: dict[str, Callable[[object, str], object]] = {
    "src_url": _url,
    "dest_url": _url,
    "dest_host": _destination_host,
    "mirrors": _mirrors,
    "alt_protocols": _protocol_pairs,
    "checksum": _checksum,
    "if_exists": _policy,
    "include": _patterns,
    "exclude": _patterns,
    "bwlimit": _bandwidth,
    "multi_thread_streams": lambda value, _: max(1, values.count(value)),
    "log": _path,
    "output_file": _path,
    "reserve_id": lambda value, _: values.text(value),
    "max_retry": lambda value, _: max(1, values.count(value)),
    "priority": lambda value, _: values.integer(value),
    "restart_in": lambda value, _: values.duration(value) or None,
    "duration": lambda value, _: values.duration(value, bare=60) or None,
    "reserve_size": lambda value, _: values.size(value, bare=MIB),
} | dict.fromkeys(_SWITCHES, lambda value, _: values.flag(value))
