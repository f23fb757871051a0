"""Requests and tasks while they are in memory, and what can come of running one."""

import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from threading import Event
from typing import Any, NamedTuple

from dagman.common.problems import printable
from dagman.common.transfer_errors import PermanentError, TransferError
from stork.requests import Request
from stork.settings import StorkSettings
from stork.state.database import Row
from stork.transfer.bandwidth import Bandwidth
from stork.transfer.driver_cache import DriverCache
from stork.transfer.file_copy import FileCopy
from stork.transfer.folders import ANY_MODE, source_of
from stork.transfer.options import CopyOptions, CopyResult
from stork.urls import Url


class Route(NamedTuple):
    """One way to carry a request out. A removal has only a destination."""

    source: Url | None
    destination: Url
    hosts: tuple[str, ...]  # whose limits it counts against; this machine is ""
    downloads: bool
    uploads: bool

    @staticmethod
    def between(source: Url | None, destination: Url) -> "Route":
        hosts = {url.host_key for url in (source, destination) if url and not url.is_local}
        directions = (not source.is_local, not destination.is_local) if source else (False, False)
        return Route(source, destination, tuple(sorted(hosts)) or ("",), *directions)


def hosts_key_of(routes: Iterable[Route]) -> str:
    """Names the hosts that a task needs; the database has it in the column `lane`. Tasks queue by this key,
    so that none waits behind one whose host is busy or down."""
    ways = (
        f"{route.source.host_key if route.source else '-'}>{route.destination.host_key}" for route in routes
    )
    return printable(" ".join(dict.fromkeys(ways)))


class Work:
    """A request, shared by its tasks."""

    drivers: DriverCache  # set before a task is handed out
    bandwidth: Bandwidth | None = None  # of its own `bwlimit`
    options: tuple[StorkSettings, CopyOptions] | None = None  # for its attempts, while the settings are these

    def __init__(self, number: int, request: Request, submitted: float, key: str = "") -> None:
        self.id = number
        self.key = key  # shared by the requests that were submitted together
        self.request = request
        self.waiting_since = time.monotonic() - max(time.time() - submitted, 0)
        self.started = self.removed = False
        self.routes = _routes(request)

    @classmethod
    def of(cls, row: Row) -> "Work":
        work = cls(row["id"], Request(**json.loads(row["spec"])), row["submitted"], row["key"])
        work.started = row["started"] is not None
        return work

    @property
    def needs_listing(self) -> bool:
        source = self.routes[0].source if self.routes else None
        request = self.request
        if source is None:
            return False
        return bool(
            source.is_folder
            or source.has_wildcard
            or request.recursive_copy
            or request.include
            or request.exclude
        )

    @property
    def file_action(self) -> str:
        return "compare" if self.request.dap_type == "check" else "copy"

    @property
    def cleanup_route(self) -> Route:
        return Route.between(None, self.routes[0].destination)

    def destination(self, route: Route, name: str) -> Url:
        if name:
            return route.destination.below(name)
        if route.destination.is_folder and (source := self.routes[0].source):
            with suppress(PermanentError):  # a source with no name, which the attempt will refuse
                return route.destination.child(source.name)
        return route.destination


def _routes(request: Request) -> list[Route]:
    if request.dap_type in ("reserve", "release"):
        return []
    destination = Url.parse(request.dest_url)
    if request.dap_type == "remove":
        return [Route.between(None, destination)]
    sources = [Url.parse(text) for text in (request.src_url, *request.mirrors)]
    routes = [Route.between(source, destination) for source in sources]
    for reading, writing in request.alt_protocols:
        routes += [
            Route.between(one.with_scheme(reading), destination.with_scheme(writing)) for one in sources
        ]
    return list(dict.fromkeys(routes))


class FailureHistory(NamedTuple):
    """What the failures of a task leave behind for its next attempt."""

    failures: int = 0  # those that count against max_retry
    waits: int = 0  # each is longer than the last
    route: int = 0  # the one to try next
    spent: int = 0  # a bit for each route that has failed for good
    furthest: int = 0  # bytes
    scheme: str = ""  # by which the partial file was written
    waited_for_room: float = 0  # seconds


_NO_HISTORY = FailureHistory()
FRESH_HISTORY = "json_array(0, 0, 0, 0, 0, coalesce(json_extract(history, '$[5]'), ''))"  # keeps the scheme


class QueueTask:
    """One thing to do on a thread. Its action is one of:

    list           turn a folder into tasks; a token's `only` names the entries to look at again
    copy, compare  one file
    delete_source  end the move of one file; its token holds the source's `state` and `size`
    prune          end a sync; its state is "after" until all the other tasks are done
    remove         what a request of that type names
    discard        a partial file
    problem        an entry of a listing that has failed, and is never run
    """

    def __init__(self, row: Sequence[Any], work: Work) -> None:
        """`row` holds `TASK_COLUMNS`."""
        number, _, action, name, size, tag, hosts_key, priority, lot, touched, history, token, widest_mode = (
            row
        )
        self.id: int = number
        self.work = work
        self.action: str = action
        self.name = os.fsdecode(bytes.fromhex(name))
        self.listed_size: int = size or 0
        self.size: int | None = size
        self.tag: str = tag
        self.hosts_key: str = hosts_key
        self.rank: tuple[int, int] = (-priority, number)
        self.lot: int | None = lot
        self.widest_mode: int = ANY_MODE if widest_mode is None else widest_mode
        self.known: bytes | None = None  # the stamp of its destination
        self.touched = bool(touched)  # whether a partial file may exist
        self.history = FailureHistory(*json.loads(history)) if history else _NO_HISTORY
        self.token: dict[str, Any] | None = json.loads(token) if token else None
        self.routes = [work.cleanup_route] if action == "discard" else work.routes
        self.route = self.history.route
        self.probes: tuple[str, ...] = ()  # the hosts, thought to be down, that it tries for all
        self.was_previewed = False  # its source was looked at while another task waited
        self.attempt: FileCopy | None = None
        self.errors: list[TransferError] = []
        self.began = 0.0
        self.position = self.moved = self.claimed = 0

    @property
    def priority(self) -> int:
        return -self.rank[0]

    @property
    def is_unwanted(self) -> bool:
        return self.work.removed and self.action != "discard"

    def destination(self) -> Url:
        return self.work.destination(self.work.routes[self.route], self.name)

    def source(self) -> Url:
        whole = self.work.routes[self.route].source
        assert whole
        return source_of(whole, self.name)

    def open_routes(self) -> list[int]:
        """The routes that may yet work, starting with the one whose turn it is."""
        count, history = len(self.routes), self.history
        turns = ((history.route + step) % count for step in range(count))
        return [index for index in turns if not history.spent >> index & 1]


TASK_COLUMNS = (
    "id, request, action, hex(name), size, tag, lane, priority, lot, touched, history, token, widest_mode"
)


class Began(NamedTuple):
    """The first task of a request has started."""

    work: Work
    time: float


class Finished(NamedTuple):
    task: QueueTask
    result: CopyResult | None = None  # of a copy or a comparison
    deleted: int = 0  # files, by a prune
    note: str = ""  # for the user


class FailedTry(NamedTuple):
    task: QueueTask
    error: TransferError
    due: float | None  # the next try, on the monotonic clock; 0 for when its hosts allow; None for never


class DatabaseCall:
    """Something that a thread needs in the database before it can go on."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self.run = run
        self.answer: Any = None
        self.committed = Event()


Outcome = Finished | FailedTry
News = Began | Outcome | DatabaseCall
