"""DATA nodes: each launch is the requests of one Stork file, queued under a key made of its run and tag."""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Literal

from dagman._backends.base.launches import LastEvent, LaunchEntry, LaunchTable
from dagman._backends.base.threaded import ThreadedBackend
from dagman._backends.stork.queues import UserQueues
from dagman.backend import (
    Context,
    Ended,
    Event,
    Interrupted,
    Launch,
    Notice,
    Progress,
    Refused,
    Started,
)
from dagman.common.kept_files import UPLOADS
from dagman.common.problems import InvalidInput, Problem, printable
from dagman.job import Job
from stork.client.batches import refuse_deleting_queue, refuse_shared_destinations
from stork.client.connection import POLL_SECONDS, QueueClient, Watch
from stork.protocols.settings import check_tables
from stork.requests import Request
from stork.settings import read_settings
from stork.state import inbox
from stork.state.folder import QueueError
from stork.state.reports import Status
from stork.state.wakeup import WakeupPipe
from stork.submit_file import SubmitFile

Removal = Literal["cancel", "withdraw"]

# The queue keeps these as the cause of a removal, so that a later manager can tell the two apart.
_CAUSES: dict[Removal, str] = {"withdraw": "withdrawn by its DAG", "cancel": "cancelled by its DAG"}
_OUTCOMES: dict[Removal, Literal["unsent", "cancelled"]] = {"withdraw": "unsent", "cancel": "cancelled"}
_PROGRESS_SECONDS = 0.5
_TROUBLE_SECONDS = 2.0
_CALM_SECONDS = 10.0
_GIVE_UP_SECONDS = 20.0
# A full disk, or a file server that is away, is waited for.
_PASSING_TROUBLE = re.compile("disk is full|No space left|quota exceeded|Stale file|Input/output|timed out")
_EXIT_SECONDS = 2.0
_NO_ROOM = "no room in "  # how the scheduler's reason begins, for a request whose lot does not fit
# A run that is going to fail anyway waits no longer than this for its own lots to expire.
_EXPIRY_WAIT_SECONDS = 600


class StorkBackend(ThreadedBackend):
    """The manager's calls are noted, and `step` posts them: the queue's disk may be full for a while."""

    # Reserves that wait for room must never keep out the releases that would make it.
    queue_length = 10**9

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        here = os.getcwd()
        shared, settings = read_settings(context.settings, here)
        self._is_shared = shared is not None
        self._queues = UserQueues(context.folder)
        self._uploads_folder = os.path.join(os.path.dirname(context.folder), UPLOADS)
        self._client = QueueClient(shared or self._queues.own, context.site, settings, here)
        try:
            self._client.check()
        except QueueError as error:
            raise InvalidInput(Problem(str(error))) from None
        self._launches = LaunchTable[_DataLaunch](self.emit)
        self._to_find: list[str] = []
        self._to_submit: dict[str, list[Request]] = {}  # by tag
        self._to_remove: dict[Removal, list[str]] = {"withdraw": [], "cancel": []}
        self._posted: deque[tuple[str, list[str]]] = deque()  # orders, with the tags to follow after each
        self._by_request: dict[int, _DataLaunch] = {}
        self._watch: Watch | None = None
        self._listener: threading.Thread | None = None
        self._is_closing = False
        self._trouble = ""
        self._trouble_times = 0.0, -_CALM_SECONDS  # when it began, and when it was last seen
        self._warned: set[Problem] = set()
        self._to_unblock: tuple[list[str], bool, Callable[[str], bool]] | None = None  # as given to `unblock`
        self._failures_in_a_row = 0

    @classmethod
    def check_settings(cls, context: Context) -> None:
        read_settings(context.settings, os.getcwd())
        check_tables(context.site)

    def check(self, job: Job) -> list[Problem]:
        assert job.data
        try:
            return parsed(job.data.path).check(job.folder, job.data.variables)
        except InvalidInput as error:
            return list(error.problems)

    def adopt(self, launches: Sequence[Launch]) -> None:
        if launches and not self._is_shared and (user := self._queues.colleague_with_the_transfers()):
            message = f"this run's transfers are in a queue that only {user} can use, and may still go on"
            hint = f'Ask {user} to take the run over with "dag submit", or to end it with "dag stop".'
            raise InvalidInput(Problem(message, hint=hint))
        super().adopt(launches)

    def unblock(
        self, tags: Sequence[str], *, run_has_failed: bool, is_abandoned: Callable[[str], bool]
    ) -> None:
        self.call_soon(partial(self._note_stall, list(tags), run_has_failed, is_abandoned))

    def on_submit(self, launches: list[Launch]) -> None:
        for launch in sorted(launches, key=lambda launch: launch.order):
            job = launch.job
            assert job.data
            try:
                requests, warnings = parsed(job.data.path).requests(job.folder, job.data.variables)
                refuse_deleting_queue(requests, self._client.folder.path)
                if any(request.dap_type == "move" for request in requests):
                    refuse_shared_destinations(requests)
            except InvalidInput as error:
                fault = next(one for one in error.problems if not one.warning)
                place = f"{fault.place}: " if fault.place else ""
                self.emit(
                    Refused(time.time(), launch.tag, f"{place}error: {fault.message}. {fault.hint}".rstrip())
                )
            else:
                self.emit(*(Notice(time.time(), str(one)) for one in warnings if one not in self._warned))
                self._warned.update(warnings)
                self._launches.add(_DataLaunch(launch))
                self._to_submit[launch.tag] = [
                    one._replace(
                        priority=one.priority + job.priority,
                        node=launch.node,
                        backup_folder=job.data.backup_folder if one.writes_here else "",
                        uploads_folder=self._uploads_folder if one.writes and not one.writes_here else "",
                    )
                    for one in requests
                ]

    def on_cancel(self, tags: list[str]) -> None:
        self._note_removal("cancel", tags)

    def on_withdraw(self, tags: list[str]) -> None:
        self._note_removal("withdraw", tags)

    def on_adopt(self, launches: list[Launch]) -> None:
        for launch in launches:
            self._launches.add(_DataLaunch(launch))
            self._to_find.append(launch.tag)

    def on_journalled(self, events: list[Event]) -> None:
        self._launches.journalled(events)

    def step(self) -> float | None:
        try:
            self._post()
            self._look()
        except QueueError as error:
            self._wait_out(str(error))
            return _TROUBLE_SECONDS
        return POLL_SECONDS if self._by_request or self._posted else None

    def on_close(self) -> None:
        self.step()
        if self._listener:
            self._is_closing = True
            self._client.listen().wake()
            self._listener.join()
        self._client.close()
        if not (self._is_shared or self._by_request or self._posted):
            self._client.await_exit(_EXIT_SECONDS)

    def _wait_out(self, trouble: str) -> None:
        """A scheduler that cannot run is started again and again, so trouble is over only after a calm."""
        now, (began, seen) = time.monotonic(), self._trouble_times
        is_new = now - seen >= _CALM_SECONDS
        if is_new or trouble != self._trouble:
            self.emit(Notice(time.time(), f"transfers wait: {trouble}"))
        self._trouble, self._trouble_times = trouble, (now if is_new else began, now)
        if not is_new and now - began >= _GIVE_UP_SECONDS and not _PASSING_TROUBLE.search(trouble):
            self._fail_all(trouble)

    def _fail_all(self, reason: str) -> None:
        """Their requests are cancelled, or a later scheduler would carry them out behind the run's back."""
        self._to_remove["cancel"] += self._launches.live.keys() - self._to_submit.keys()
        for tag in list(self._launches.live):
            self._launches.conclude(Ended(time.time(), tag, 1, reason=reason))
        self._posted.clear()
        self._by_request, self._to_submit, self._to_find, self._watch = {}, {}, [], None

    def _key(self, tag: str) -> str:
        return f"{self.context.run_id}/{tag}"

    def _note_removal(self, action: Removal, tags: list[str]) -> None:
        for tag in tags:
            if self._to_submit.pop(tag, None):
                self._launches.conclude(Interrupted(time.time(), tag, _OUTCOMES[action]))
            elif self._by_request or self._posted or self._to_find:
                self._to_remove[action].append(tag)

    def _note_stall(self, tags: list[str], run_has_failed: bool, is_abandoned: Callable[[str], bool]) -> None:
        if not self._posted:  # else the scheduler is behind, and we are asked again
            self._to_unblock = tags, run_has_failed, is_abandoned

    def _post(self) -> None:
        if self._to_find:
            # What the last manager posted may still be in the inbox. Once our own order is gone, that is too.
            self._posted.append((self._client.configure(), self._to_find))
            self._to_find = []
        if self._to_submit:
            if not self._is_shared:
                with self._client.explaining():
                    self._queues.note_use()
            by_key = {self._key(tag): requests for tag, requests in self._to_submit.items()}
            # The folder is the same in every run of the DAG, so a rescued run finds the lots of the last.
            order = self._client.submit(by_key, owner=self.context.folder, run=self.context.run_id)
            self._posted.append((order, list(self._to_submit)))
            self._to_submit = {}
        for action, tags in self._to_remove.items():
            if tags:
                order = self._client.post(action, keys=list(map(self._key, tags)), cause=_CAUSES[action])
                self._posted.append((order, []))
                tags.clear()
        if self._to_unblock:
            self._post_stall(*self._to_unblock)
            self._to_unblock = None

    def _post_stall(self, tags: list[str], run_has_failed: bool, is_abandoned: Callable[[str], bool]) -> None:
        owner, query = printable(self.context.folder), "SELECT DISTINCT owner FROM lots WHERE granted"
        holders = self._client.read(lambda database: database.execute(query).fetchall()) or []
        stall = {
            "owner": owner,
            "keys": list(map(self._key, tags)),
            # One at first, since a POST script or a WEAK child may answer its failure by freeing room.
            "most_failures": self._failures_in_a_row + 1,
            "expiry_wait": _EXPIRY_WAIT_SECONDS if run_has_failed else None,
            "abandoned": [each for (each,) in holders if each not in ("", owner) and is_abandoned(each)],
        }
        self._posted.append((self._client.post("unblock", stall=stall), []))

    def _look(self) -> None:
        if not (self._by_request or self._posted):
            return
        if self._listener is None:
            listener = threading.Thread(target=self._listen, args=[self._client.listen()], daemon=True)
            with suppress(RuntimeError):  # no thread can be had, and polling brings the news a little later
                listener.start()
                self._listener = listener
        self._client.ensure_scheduler()
        if self._watch is None:
            self._watch = Watch(self._client)
        while self._posted and not inbox.is_pending(self._posted[0][0]):
            self._follow(self._watch, self._posted[0][1])
            self._posted.popleft()
        self._report(self._watch, self._watch.poll())

    def _listen(self, pipe: WakeupPipe) -> None:
        """Have a step follow each of the scheduler's commits."""
        while not self._is_closing:
            pipe.wait(None)
            self.call_soon(lambda: None)

    def _follow(self, watch: Watch, tags: list[str]) -> None:
        entries = {self._key(entry.tag): entry for entry in self._launches.named(tags)}
        rows = self._client.rows("key", list(entries))
        statuses = watch.add(rows)
        for row, status in zip(rows, statuses, strict=True):
            self._by_request[status.id] = entry = entries[row["key"]]
            entry.requests[status.id] = status
        for entry in entries.values():
            if not entry.requests:
                self._launches.conclude(Interrupted(time.time(), entry.tag, "unsent"))
        self._report(watch, statuses)

    def _report(self, watch: Watch, statuses: list[Status]) -> None:
        changed = {}
        for status in statuses:
            if entry := self._by_request.get(status.id):
                entry.requests[status.id] = status
                changed[entry.tag] = entry
        for entry in changed.values():
            entry.tell_news(self._launches, time.time())
            if entry.tag not in self._launches.live:
                has_succeeded = all(status.ok for status in entry.requests.values())
                self._failures_in_a_row = 0 if has_succeeded else self._failures_in_a_row + 1
                for number in entry.requests:
                    del self._by_request[number]
                    watch.forget(number)


@dataclass(eq=False, slots=True)
class _DataLaunch(LaunchEntry):
    """The requests of one launch, and what the manager has been told of them."""

    requests: dict[int, Status] = field(default_factory=dict)
    has_started: bool = False
    bytes_told: tuple[int, int] = (0, 0)
    bytes_told_at: float = 0.0

    def tell_news(self, launches: "LaunchTable[_DataLaunch]", now: float) -> None:
        statuses = list(self.requests.values())
        backend_id = str(statuses[0].id)
        starts = [status.started for status in statuses if status.started]
        if starts and not self.has_started:
            self.has_started, self.waiting = True, None
            launches.emit(Started(min(starts), self.tag, backend_id=backend_id))
        # A partial file on a host that is down is deleted later, and must not hold up a stop.
        if all(one.finished or (one.state == "removing" and one.next_try) for one in statuses):
            launches.conclude(self._last_event(statuses, now))
            return
        left = [one for one in statuses if not one.finished]
        for_room = all(one.state == "waiting" and one.error.startswith(_NO_ROOM) for one in left)
        takes_slot = not for_room or any(one.kind not in ("reserve", "release") for one in left)
        launches.tell_waiting(
            self, self._why_waiting(statuses), backend_id, for_room=for_room, takes_slot=takes_slot
        )
        moved = sum(one.bytes_done for one in statuses), sum(one.bytes_total for one in statuses)
        if moved != self.bytes_told and now - self.bytes_told_at >= _PROGRESS_SECONDS:
            self.bytes_told, self.bytes_told_at = moved, now
            launches.emit(Progress(now, self.tag, bytes_done=moved[0], bytes_total=moved[1]))

    def _why_waiting(self, statuses: list[Status]) -> str:
        if any(one.bytes_per_second for one in statuses):
            return ""
        waiting = next((one for one in statuses if one.state == "waiting"), None)
        if not waiting:
            is_retrying = any(one.error and not one.finished for one in statuses)
            return self.waiting.reason if self.waiting and is_retrying else ""
        if not waiting.next_try:
            return waiting.error
        return f"{waiting.error}; next try at {time.strftime('%H:%M:%S', time.localtime(waiting.next_try))}"

    def _last_event(self, statuses: list[Status], now: float) -> LastEvent:
        ended = max(status.ended or now for status in statuses)
        removed = [status for status in statuses if status.state in ("removing", "removed")]
        for action, cause in _CAUSES.items():
            if any(status.error.startswith(cause) for status in removed):
                return Interrupted(ended, self.tag, _OUTCOMES[action])
        failures = [status for status in statuses if not status.ok]
        reason = failures[0].error if failures else ""
        if (others := sum(status.files_failed or 1 for status in failures) - 1) > 0:
            reason += f" (and {others} more)"
        moved = sum(status.bytes_moved for status in statuses)
        links = {str(place): one.link_facts for place, one in enumerate(statuses) if one.link_facts}
        code = 1 if failures else 0
        return Ended(ended, self.tag, code, bytes_moved=moved, reason=reason, links_read=links or None)


def parsed(path: str) -> SubmitFile:
    """A file is parsed once for all its nodes, but looked at for each: a PRE script may rewrite it."""
    try:
        found = os.stat(path)
    except OSError:
        return SubmitFile.read(path)  # which says what is wrong
    return _parse(path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


@lru_cache(maxsize=64)
def _parse(path: str, version: tuple[int, ...]) -> SubmitFile:
    return SubmitFile.read(path)
