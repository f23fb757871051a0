"""The queue, as Python programs and the `stork` command use it."""

import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from dagman.common.site import read_site
from stork.client.batches import refuse_deleting_queue, refuse_shared_destinations, requests_for
from stork.client.connection import POLL_SECONDS, QueueClient, Watch
from stork.places import key_of
from stork.protocols.settings import check_tables
from stork.requests import Request, make_request
from stork.settings import StorkSettings, default_queue, read_settings
from stork.state import reports
from stork.state.database import Row
from stork.state.files import token
from stork.state.folder import QueueError
from stork.state.reports import Status, Summary
from stork.urls import Url

if TYPE_CHECKING:
    from stork.client.preview import Change, File
    from stork.transfer.driver_cache import DriverCache

Path = str | os.PathLike[str]
Ids = int | Iterable[int]

_SHOWN_OF_EACH_STATE = 10
_TO_WAIT_FOR = ("state = 'queued'", "state = 'removing'", "state = 'failed' AND NOT told AND owner = ''")


class Queue:
    """A queue of transfers, kept in `folder`: by default the one that `dagman.toml` names, or the user's.

    A call that adds a request returns its id once it is safely on the disk. The work is done by a
    scheduler process, which starts when needed and outlives this one. Keyword arguments are the attributes
    of a submit file. `settings` are laid over the `[stork]` table.

        with Queue() as queue:
            status = queue.wait(queue.copy("https://example.org/a.dat", "data/"))[0]

    Bad input raises `InvalidInput`, and a queue that cannot be used `QueueError`.
    """

    def __init__(self, folder: Path | None = None, settings: Mapping[str, object] | None = None) -> None:
        here = os.getcwd()
        site = read_site(here)
        check_tables(site)
        named, stated = read_settings(site.get("stork", {}), here)
        stated |= read_settings(settings or {}, here)[1]
        self._client = QueueClient(os.fspath(folder or named or default_queue()), site, stated, here)
        self._settings = StorkSettings(**stated)
        self._name = token()
        self.folder = self._client.folder.path
        weakref.finalize(self, self._client.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let an idle scheduler end at once. Unfinished requests go on."""
        self._client.close()

    def copy(self, source: Path, destination: Path, **attributes: Any) -> int:
        """Transfer a file, all that is in a folder, or what `*` matches."""
        return self.add("copy", [source], destination, **attributes)[0]

    def move(self, source: Path, destination: Path, **attributes: Any) -> int:
        """As `copy`, and delete each source once its copy is safe."""
        return self.add("move", [source], destination, **attributes)[0]

    def check(self, source: Path, destination: Path, **attributes: Any) -> int:
        """Compare contents. The request fails if they differ, and `failures` then names each file."""
        return self.add("check", [source], destination, **attributes)[0]

    def sync(
        self, source: Path, destination: Path, deletions: Iterable[str] | None = None, **attributes: object
    ) -> int:
        """Copy what differs in a folder, and then delete what only the destination has. To delete no more
        than somebody has agreed to, pass what the method `deletions` returned."""
        (request,) = _requests("sync", [source], destination, None, attributes)
        if deletions is not None:
            request = request._replace(deletions=tuple(deletions))
        return self._add([request], True)[0]

    def add(
        self,
        action: Literal["copy", "move", "check"],
        sources: Iterable[Path],
        destination: Path,
        from_list: Path | None = None,
        **attributes: object,
    ) -> list[int]:
        """One request for each source, or for each line of the file `from_list`, with one destination folder.
        With a list, a source is the folder in which its relative paths lie."""
        return self._add(_requests(action, sources, destination, from_list, attributes), True)

    def plan(
        self,
        action: Literal["copy", "move", "sync"],
        sources: Iterable[Path],
        destination: Path,
        from_list: Path | None = None,
        **attributes: object,
    ) -> Iterator["Change"]:
        """What such requests would do to each file. Nothing is queued or changed. Raises TransferError."""
        from stork.client.preview import changes_of

        def known(url: Url) -> bytes | None:
            return self._client.read(lambda database: reports.stamp(database, key_of(url)))

        requests = _requests(action, sources, destination, from_list, attributes)
        refuse_shared_destinations(requests)
        with self._drivers() as drivers:
            for request in requests:
                yield from changes_of(drivers, request, self._settings, known)

    def deletions(self, source: Path, destination: Path, **attributes: object) -> list[str]:
        """The paths in `destination` that a sync would delete. Raises TransferError."""
        from stork.client.preview import deletions_of

        with self._drivers() as drivers:
            return deletions_of(drivers, _requests("sync", [source], destination, None, attributes)[0])

    def ls(self, url: Path, include: Iterable[str] = (), exclude: Iterable[str] = ()) -> Iterator["File"]:
        """The files in a folder and below it, or what `*` matches. Raises TransferError."""
        from stork.client.preview import files_in

        patterns = {"include": include, "exclude": exclude}
        listed = {name: one if isinstance(one, str) else list(one) for name, one in patterns.items()}
        (request,) = _requests("check", [url], ".", None, listed)
        with self._drivers() as drivers:
            yield from files_in(drivers, Url.parse(request.src_url), request.filters())

    def reserve(self, place: Path, size: str | float, reserve_id: str, **attributes: object) -> int:
        """Take a lot of `size`, such as "20 GB", in a folder. The request is done once there is room."""
        return self._one("reserve", attributes, dest_host=place, reserve_size=size, reserve_id=reserve_id)

    def release(self, reserve_id: str, **attributes: object) -> int:
        """Free a lot, once the transfers into it are over."""
        return self._one("release", attributes, reserve_id=reserve_id)

    def delete(self, url: Path, **attributes: object) -> int:
        """Delete files: a request of the type `remove`."""
        return self._one("remove", attributes, dest_url=url)

    def submit(
        self, requests: Path | Iterable[Mapping[str, object]], variables: Mapping[str, str] | None = None
    ) -> list[int]:
        """Queue all the requests of a submit file, or of a list of attributes, or else none of them.

        This is the fast way to add many.
        """
        if not isinstance(requests, (str, os.PathLike)):
            here = os.getcwd()
            return self._add([make_request(attributes, here) for attributes in requests])
        from stork.submit_file import SubmitFile

        by_lower_case = {name.lower(): str(value) for name, value in (variables or {}).items()}
        parsed, problems = SubmitFile.read(os.fspath(requests)).requests(os.getcwd(), by_lower_case)
        for problem in problems:
            warnings.warn(str(problem), stacklevel=2)
        return self._add(parsed)

    def status(self, ids: Ids | None = None) -> list[Status]:
        """These requests as they stand, or all that the queue has ever had."""
        self._revive()
        live = self._client.live()
        rows = self._client.scan("id", 0) if ids is None else self._rows(ids)
        return [reports.status_of(row, live) for row in rows]

    def summary(self) -> Summary:
        """Totals, lots, and the requests that are worth a look."""
        self._revive()
        live = self._client.live()
        holder = self._client.scheduler()
        scheduler = f"{holder.pid}@{holder.host}" if holder else None
        totals, rows, lots = self._client.read(
            lambda database: (
                reports.totals(database),
                reports.noteworthy(database, live, _SHOWN_OF_EACH_STATE),
                reports.lots(database),
            )
        ) or (dict.fromkeys(("unfinished", "done", "failed", "removed"), 0), [], [])
        return Summary(scheduler, totals, [reports.status_of(row, live) for row in rows], lots)

    def failures(self, request: int, limit: int = 100) -> list[str]:
        """Why each failed file of a request failed."""
        found: list[str] = []
        after = 0
        while page := self._client.read(
            partial(reports.failures, request=request, after=after, limit=limit - len(found))
        ):
            found += [row["error"] for row in page]
            after = page[-1]["id"]
        return found

    def wait(
        self,
        ids: Ids | None = None,
        timeout: float | None = None,
        watch: Callable[[list[Status]], object] | None = None,
    ) -> list[Status]:
        """Wait until these requests are over, and return how they ended. Without ids: all that are unfinished,
        and those that failed while nobody waited for them.

        `watch` is called several times a second with those that changed. Raises TimeoutError."""
        statuses = self._follow(ids, lambda status: status.finished, timeout, watch)
        if failed := [status.id for status in statuses if status.state == "failed"]:
            with suppress(QueueError):  # a full disk must not hide the outcome
                self._client.post("told", ids=failed)
        return statuses

    def remove(self, ids: Ids) -> list[Status]:
        """Stop these requests, delete their partial files, and free the lots that they reserved. Where a
        host cannot be reached the state stays `removing`, and the scheduler keeps trying."""
        if numbers := self._numbers(ids):
            self._client.await_orders(
                [self._client.post("remove", ids=numbers, cause="removed by its owner")]
            )
        return self._follow(numbers, lambda status: status.finished or bool(status.next_try))

    def retry(self, ids: Ids) -> list[Status]:
        """Give the failed files of these requests new attempts, and try those that wait at once.
        The settings and credentials of this process are laid over those that they had."""
        if numbers := self._numbers(ids):
            self._client.await_orders([self._client.retry(numbers)])
        return self.status(numbers)

    def serve(self) -> None:
        """Be the scheduler, idle or not, until interrupted. Raises QueueError if there is one."""
        from stork.scheduler.loop import serve

        self._client.configure()
        self._client.close()
        if not serve(self._client.folder, forever=True):
            holder = self._client.scheduler()
            named = f": process {holder.pid} on {holder.host}" if holder else ""
            raise QueueError(f"{self.folder} has a scheduler already{named}")

    def _one(self, kind: str, attributes: dict[str, object], **needed: object) -> int:
        return self.submit([{**attributes, **needed, "dap_type": kind}])[0]

    def _drivers(self) -> "DriverCache":
        from stork.transfer.driver_cache import DriverCache

        drivers = DriverCache(self._client.tables())
        drivers.stall_seconds = self._settings.stall_timeout
        return drivers

    def _add(self, requests: list[Request], looks_for_sources: bool = False) -> list[int]:
        refuse_shared_destinations(requests)
        refuse_deleting_queue(requests, self.folder)
        missing = [one.src_url for one in requests if looks_for_sources and _lacks_local_source(one)]
        key = f"{self._name}/{token()}"
        self._client.await_orders([self._client.submit({key: requests}, missing=missing)])
        ids = [row["id"] for row in self._client.scan("id", 0, f"key = '{key}'")]
        if len(ids) != len(requests):
            raise QueueError(f"the scheduler did not take the requests: see {self._client.folder.log}")
        return ids

    def _numbers(self, ids: Ids) -> list[int]:
        return [row["id"] for row in self._rows(ids)]

    def _rows(self, ids: Ids) -> list[Row]:
        numbers = [ids] if isinstance(ids, int) else list(ids)
        storable = [number for number in numbers if 0 < number < 2**63]
        found = {row["id"]: row for row in self._client.rows("id", storable)}
        for number in numbers:
            if number not in found:
                raise QueueError(f"the queue {self.folder} has no request {number}")
        return [found[number] for number in numbers]

    def _rows_to_wait_for(self) -> list[Row]:
        """One state at a time, which an index gives in order."""
        found = {row["id"]: row for state in _TO_WAIT_FOR for row in self._client.scan("id", 0, state)}
        return [found[number] for number in sorted(found)]

    def _revive(self) -> None:
        """After a reboot, the first look at a queue with work left sets it going again."""
        totals = self._client.read(reports.totals)
        if self._client.pending_orders() or (totals and totals["unfinished"]):
            self._client.ensure_scheduler()

    def _follow(
        self,
        ids: Ids | None,
        is_over: Callable[[Status], bool],
        timeout: float | None = None,
        tell: Callable[[list[Status]], object] | None = None,
    ) -> list[Status]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        client = self._client
        if ids is None:
            client.await_orders(client.pending_orders())
        watch = Watch(client)
        rows = self._rows_to_wait_for() if ids is None else self._rows(ids)
        latest = {}
        news = watch.add(rows)
        while True:
            for status in news:
                latest[status.id] = status
                if is_over(status):
                    watch.forget(status.id)
            if tell:
                tell(news)
            if not watch:
                return [latest[row["id"]] for row in rows]
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"the requests are not over after {timeout:g} s")
            pipe = client.listen()
            client.ensure_scheduler()
            pipe.wait(min(left, POLL_SECONDS))
            news = watch.poll()


def _requests(
    action: str,
    sources: Iterable[Path],
    destination: Path,
    from_list: Path | None,
    attributes: Mapping[str, object],
) -> list[Request]:
    listed = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    kind = "transfer" if action == "copy" else action
    file = None if from_list is None else os.fspath(from_list)
    return requests_for(kind, [os.fspath(one) for one in listed], os.fspath(destination), file, attributes)


def _lacks_local_source(request: Request) -> bool:
    """Unless it has another source, needs none, or waits for a lot, by when the file may be there."""
    if request.mirrors or request.alt_protocols or request.reserve_id or request.if_exists == "skip":
        return False
    may_keep_destination = (
        request.dap_type == "check" or request.leaves_same_files or not request.replaces_files
    )
    if request.checksum and may_keep_destination:
        return False
    source = Url.parse(request.src_url)
    if not source.is_local:
        return False
    try:
        os.stat(os.path.dirname(source.path.partition("*")[0]) if source.has_wildcard else source.path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
