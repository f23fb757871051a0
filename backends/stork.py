"""DATA nodes: each launch is the requests of one Stork file, queued under a key made of its run and tag."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from dagman.backend import (
    Backend,
    Context,
    Ended,
    Event,
    Interrupted,
    Launch,
    Notice,
    Progress,
    Refused,
    Started,
    Waiting,
)
from dagman.job import Job
from dagman.problems import InvalidInput, Problem
from stork.client import POLL_SECONDS, Client, Watch
from stork.requests import Request
from stork.settings import read_settings
from stork.state import inbox
from stork.state.folder import QueueError
from stork.state.reports import Status
from stork.submit_file import SubmitFile

_CANCELLED, _WITHDRAWN = "cancelled by its DAG", "withdrawn by its DAG"
_PROGRESS_SECONDS = 0.5
_EXIT_SECONDS = 2.0


class StorkBackend(Backend):
    """Its methods hand chores to one thread, which does all that touches a file."""

    # Reserves that wait for room must never keep out the releases that would make it.
    queue_length = 10**9
    # A transfer that is found in the queue without a record in the journal would be run twice.
    outlives_host = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        here = os.getcwd()
        shared, settings = read_settings(context.settings, here)
        self._is_shared = shared is not None
        self._client = Client(shared or os.path.join(context.folder, "queue"), dict(context.site), settings, here)
        self._chores: deque[Callable[[], None]] = deque()
        self._events: deque[Event] = deque()
        self._pipe: tuple[int, int] | None = None
        self._thread: threading.Thread | None = None
        self._poked = threading.Event()
        self._is_closing = False
        self._orders: deque[tuple[str, list[str]]] = deque()  # posted, with the tags that each submits
        self._nodes: dict[int, _Node] = {}  # by request
        self._watch: Watch | None = None

    def check(self, job: Job) -> list[Problem]:
        try:
            return _read(job)[1]
        except InvalidInput as error:
            return list(error.problems)

    def submit(self, launches: Sequence[Launch]) -> None:
        batches: dict[str, list[Request]] = {}
        self._do(partial(self._prepare, list(launches), batches), partial(self._post_batches, batches))

    def cancel(self, tags: Sequence[str]) -> None:
        self._do(partial(self._post_removal, "cancel", list(tags), _CANCELLED))

    def withdraw(self, tags: Sequence[str]) -> None:
        self._do(partial(self._post_removal, "withdraw", list(tags), _WITHDRAWN))

    def adopt(self, launches: Sequence[Launch]) -> None:
        if launches:
            self._do(partial(self._adopt, [launch.tag for launch in launches]))

    def fileno(self) -> int:
        if self._pipe is None:
            self._pipe = os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)
        return self._pipe[0]

    def events(self) -> list[Event]:
        with suppress(BlockingIOError):
            os.read(self.fileno(), 2**16)
        return [self._events.popleft() for _ in range(len(self._events))]

    def close(self) -> None:
        if self._thread:
            self._is_closing = True
            self._poke()
            self._thread.join()
            self._client.close()
            if not (self._is_shared or self._nodes or self._orders):
                self._client.await_exit(_EXIT_SECONDS)
        for end in self._pipe or ():
            os.close(end)
        self._pipe = self._thread = None

    def _do(self, *chores: Callable[[], None]) -> None:
        self._chores.extend(chores)
        if not self._thread:
            self.fileno()
            self._thread = threading.Thread(target=self._serve, name="stork adapter", daemon=True)
            self._thread.start()
        self._poke()

    def _poke(self) -> None:
        self._poked.set()
        self._client.interrupt()

    def _tell(self, *events: Event) -> None:
        if events and self._pipe:
            self._events.extend(events)
            with suppress(BlockingIOError):
                os.write(self._pipe[1], b"!")

    def _serve(self) -> None:
        """A chore that fails is kept and tried again: the queue's disk may be full for a while."""
        trouble = ""
        while True:
            self._poked.clear()
            is_last_round = self._is_closing
            try:
                while self._chores:
                    self._chores[0]()
                    self._chores.popleft()
                self._look()
                trouble = ""
            except QueueError as error:
                if trouble != (trouble := str(error)):
                    self._tell(Notice(time.time(), f"transfers wait: {trouble}"))
            if is_last_round:
                return
            if trouble or not (self._nodes or self._orders):
                self._poked.wait(2.0 if trouble else None)
            elif not self._poked.is_set():
                self._client.listen().wait(POLL_SECONDS)

    def _key(self, tag: str) -> str:
        return f"{self.context.run_id}/{tag}"

    def _prepare(self, launches: list[Launch], batches: dict[str, list[Request]]) -> None:
        for launch in sorted(launches, key=lambda launch: launch.order):
            try:
                requests = _read(launch.job)[0]
            except InvalidInput as error:
                self._tell(Refused(time.time(), launch.tag, str(error)))
            else:
                raised = launch.job.priority
                batches[launch.tag] = [one._replace(priority=one.priority + raised) for one in requests]

    def _post_batches(self, batches: dict[str, list[Request]]) -> None:
        if batches:
            by_key = {self._key(tag): requests for tag, requests in batches.items()}
            # The folder is the same in every run of the DAG, so a rescued run finds the lots of the last.
            path = self._client.submit(by_key, owner=self.context.folder, run=self.context.run_id)
            self._orders.append((path, list(batches)))
            self._client.scheduler(wake=True)

    def _post_removal(self, action: str, tags: list[str], cause: str) -> None:
        if self._nodes or self._orders:
            self._orders.append((self._client.post(action, keys=list(map(self._key, tags)), cause=cause), []))
            self._client.scheduler(wake=True)

    def _adopt(self, tags: list[str]) -> None:
        # What the last manager posted may still be in the inbox. Once our own order is gone, that is too.
        self._orders.append((self._client.configure(), tags))
        self._client.scheduler(wake=True)

    def _look(self) -> None:
        if not (self._nodes or self._orders):
            return
        self._client.listen()
        self._client.summon()
        if self._watch is None:
            self._watch = Watch(self._client)
        while self._orders and not inbox.is_pending(self._orders[0][0]):
            self._follow(self._watch, self._orders[0][1])
            self._orders.popleft()
        self._report(self._watch.poll())

    def _follow(self, watch: Watch, tags: list[str]) -> None:
        nodes = {self._key(tag): _Node(tag) for tag in tags}
        rows = self._client.rows("key", list(nodes))
        statuses = watch.add(rows)
        for row, status in zip(rows, statuses, strict=True):
            self._nodes[status.id] = node = nodes[row["key"]]
            node.requests[status.id] = status
        self._tell(*(Interrupted(time.time(), node.tag, "unsent") for node in nodes.values() if not node.requests))
        self._report(statuses)

    def _report(self, statuses: list[Status]) -> None:
        changed = {}
        for status in statuses:
            if node := self._nodes.get(status.id):
                node.requests[status.id] = status
                changed[node.tag] = node
        for node in changed.values():
            self._tell(*node.news(time.time()))
            if node.is_over:
                for number in node.requests:
                    del self._nodes[number]
                    assert self._watch is not None
                    self._watch.forget(number)


class _Node:
    """The requests of one launch, and what the manager has been told of them."""

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.requests: dict[int, Status] = {}
        self.is_over = False
        self._has_started = False
        self._reason = ""
        self._bytes = (0, 0)
        self._bytes_told_at = 0.0

    def news(self, now: float) -> list[Event]:
        statuses = list(self.requests.values())
        backend_id = str(statuses[0].id)
        events: list[Event] = []
        starts = [status.started for status in statuses if status.started]
        if starts and not self._has_started:
            self._has_started = True
            events.append(Started(min(starts), self.tag, backend_id=backend_id))
        # A partial file on a host that is down is deleted later, and must not hold up a stop.
        if all(one.finished or (one.state == "removing" and one.next_try) for one in statuses):
            self.is_over = True
            return [*events, self._last_event(statuses, now)]
        if (reason := self._why_waiting(statuses)) != self._reason:
            self._reason = reason
            events.append(Waiting(now, self.tag, reason, backend_id))
        moved = sum(one.bytes_done for one in statuses), sum(one.bytes_total for one in statuses)
        if moved != self._bytes and now - self._bytes_told_at >= _PROGRESS_SECONDS:
            self._bytes, self._bytes_told_at = moved, now
            events.append(Progress(now, self.tag, bytes_done=moved[0], bytes_total=moved[1]))
        return events

    def _why_waiting(self, statuses: list[Status]) -> str:
        if any(one.bytes_per_second for one in statuses):
            return ""
        waiting = next((one for one in statuses if one.state == "waiting"), None)
        if not waiting:
            return self._reason if any(one.error and not one.finished for one in statuses) else ""
        if not waiting.next_try:
            return waiting.error
        return f"{waiting.error}; next try at {time.strftime('%H:%M:%S', time.localtime(waiting.next_try))}"

    def _last_event(self, statuses: list[Status], now: float) -> Event:
        ended = max(status.ended or now for status in statuses)
        removed = [status for status in statuses if status.state in ("removing", "removed")]
        if any(status.cause == _WITHDRAWN for status in removed):
            return Interrupted(ended, self.tag, "unsent")
        if any(status.cause == _CANCELLED for status in removed):
            return Interrupted(ended, self.tag, "cancelled")
        failures = [status for status in statuses if not status.ok]
        reason = failures[0].error if failures else ""
        if (others := sum(status.files_failed or 1 for status in failures) - 1) > 0:
            reason += f" (and {others} more)"
        moved = sum(status.bytes_moved for status in statuses)
        return Ended(ended, self.tag, 1 if failures else 0, bytes_moved=moved, reason=reason)


def _read(job: Job) -> tuple[list[Request], list[Problem]]:
    """A file is parsed once for all its nodes, but looked at for each: a PRE script may rewrite it."""
    assert job.data
    try:
        found = os.stat(job.data.path)
        parsed = _parse(job.data.path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    except OSError:
        parsed = SubmitFile.read(job.data.path)
    return parsed.requests(job.folder, job.data.variables)


@lru_cache(maxsize=64)
def _parse(path: str, version: tuple[int, ...]) -> SubmitFile:
    return SubmitFile.read(path)
