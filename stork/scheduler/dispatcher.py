"""Which task starts next, within the limits. A thread that ends one task goes straight on to another."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from dagman.common.transfer_errors import Cancelled, NoThread, PermanentError
from dagman.common.units import spell_duration
from stork.scheduler import retries
from stork.scheduler.outages import Outage, Outages
from stork.scheduler.tasks import (
    Began,
    DatabaseCall,
    FailedTry,
    Finished,
    News,
    Outcome,
    QueueTask,
    Route,
    Work,
)
from stork.settings import StorkSettings
from stork.urls import Url

_FIRST_WINDOW, _WIDEST_WINDOW = 16, 4096
_WIDENING_WHEN_DRY = 16  # small files would wait for a commit at each doubling

# By hosts key: why nothing starts, and until when (wall clock).
WaitReasons = dict[str, tuple[str, float | None]]


class HostQueue:
    """The first of the ready tasks that need the same hosts. The window widens while it keeps running dry."""

    def __init__(self, first: QueueTask) -> None:
        self.tasks: deque[QueueTask] = deque()
        self.window = _FIRST_WINDOW
        self.hosts_by_route = [first.routes[index].hosts for index in first.open_routes()]
        self.has_backlog = False


class TransferDispatcher:
    """Thread-safe. `perform` runs a task to its outcome, and `wake` asks for the news to be collected."""

    def __init__(self, perform: Callable[[QueueTask], Outcome], wake: Callable[[], None]) -> None:
        self.settings = StorkSettings()
        self._perform, self._wake = perform, wake
        self._lock = threading.Lock()
        self._queues: dict[str, HostQueue] = {}
        self._running: set[QueueTask] = set()
        self._on_host: defaultdict[str, int] = defaultdict(int)
        self._uploads = self._downloads = 0
        self._further_streams = 0
        self._outages = Outages()
        self._news: list[News] = []
        self._woken = self._stopped = False

    def wanted(self, key: str) -> tuple[int, int | None]:
        """How many more tasks a host queue has use for, and the lowest priority among those that it has."""
        with self._lock:
            if not (queue := self._queues.get(key)):
                return _FIRST_WINDOW, None
            if not queue.tasks:
                return min(_WIDENING_WHEN_DRY * queue.window, _WIDEST_WINDOW), None
            is_low = len(queue.tasks) <= queue.window // 2
            room = min(2 * queue.window, _WIDEST_WINDOW) - len(queue.tasks) if is_low else 0
            return room, queue.tasks[-1].priority

    def add(self, key: str, tasks: list[QueueTask], has_backlog: bool) -> None:
        """Tasks come in order. `start` sets them going."""
        with self._lock:
            queue = self._queues.get(key) or self._queues.setdefault(key, HostQueue(tasks[0]))
            in_order = not queue.tasks or queue.tasks[-1].rank < tasks[0].rank
            queue.tasks.extend(tasks)
            if not in_order:
                queue.tasks = deque(sorted(queue.tasks, key=attrgetter("rank")))
            queue.window = min(max(queue.window, len(queue.tasks)), _WIDEST_WINDOW)
            queue.has_backlog = has_backlog

    def make_way(self, key: str, priority: int) -> None:
        """Send a host queue's tasks below this priority back as news: the database has others that come first."""
        with self._lock:
            tasks = self._queues[key].tasks
            while tasks and tasks[-1].priority < priority:
                self._tell(FailedTry(tasks.pop(), Cancelled("put back"), 0), urgent=True)

    def start(self) -> None:
        """Start whatever new tasks, new settings or the passing of time allow."""
        with self._lock:
            now = time.monotonic()
            self._outages.forget_old(now)
            for key, queue in list(self._queues.items()):
                if outage := self._outage_of(queue):
                    self._give_up(queue, outage, now)
                elif not queue.tasks and not queue.has_backlog and not self._running:
                    del self._queues[key]
            self._start_threads()

    def collect(self) -> list[News]:
        with self._lock:
            news, self._news, self._woken = self._news, [], False
            return news

    def running(self) -> list[QueueTask]:
        with self._lock:
            return list(self._running)

    def wait_reasons(self) -> WaitReasons:
        with self._lock:
            outages = ((key, self._outage_of(queue)) for key, queue in self._queues.items())
            return {key: (outage.reason, outage.shown_probe) for key, outage in outages if outage}

    def next_probe(self, now: float) -> float:
        with self._lock:
            times = (outage.next_probe for outage in self._outages.values())
            return min((when for when in times if when > now), default=float("inf"))

    def probe_now(self) -> None:
        with self._lock:
            self._outages.probe_now(time.monotonic())

    def host_answers(self, task: QueueTask) -> None:
        with self._lock:
            self._outages.answered(task)
            self._start_threads()

    def take_stream(self, task: QueueTask) -> bool:
        """Count one more connection for a running task, if the limits allow. No task waits for that room,
        since each is started as soon as it can be."""
        with self._lock:
            route = task.routes[task.route]
            if self._is_full() or not self._has_room(route) or self._outages.barring(route.hosts, 0):
                return False
            self._further_streams += 1
            self._count(route, 1)
            return True

    def give_back_stream(self, task: QueueTask) -> None:
        with self._lock:
            self._further_streams -= 1
            self._count(task.routes[task.route], -1)
            self._start_threads()

    def upcoming_sources(self, task: QueueTask) -> Iterator[Url]:
        """Of the copies that wait for the same hosts, each to one caller. More are loaded for the next caller."""
        with self._lock:
            if not (queue := self._queues.get(task.hosts_key)):
                return
            waiting, queue.window = list(queue.tasks), _WIDEST_WINDOW
            self._refill_if_low(queue)
        for other in waiting:
            if other.action == "copy" and not other.was_previewed:
                other.was_previewed = True
                yield other.source()

    def ask(self, run: Callable[[], Any]) -> Any:
        """From a task's thread: have `run` called in the next transaction, and wait for its commit."""
        call = DatabaseCall(run)
        with self._lock:
            self._tell(call, urgent=True)
        call.committed.wait()
        return call.answer

    def withdraw(self, works: list[Work]) -> bool:
        """Mark these as removed, unless any has started."""
        with self._lock:
            if any(work.started for work in works):
                return False
            for work in works:
                work.removed = True
            return True

    def drop_removed(self) -> None:
        """Stop the tasks of removed requests. Each comes back as news."""
        with self._lock:
            for queue in self._queues.values():
                for task in queue.tasks:
                    if task.is_unwanted:
                        self._tell(FailedTry(task, Cancelled("removed"), 0), urgent=True)
                queue.tasks = deque(task for task in queue.tasks if not task.is_unwanted)
            for task in self._running:
                if task.is_unwanted and (attempt := task.attempt):
                    attempt.cancel()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for task in self._running:
                if attempt := task.attempt:
                    attempt.cancel()

    def _work(self, task: QueueTask | None) -> None:
        while task:
            outcome = self._perform(task)
            with self._lock:
                self._end(task, outcome)
                # No client waits for a single file of a folder, so only the last asks for a commit at once.
                urgent = not task.name or isinstance(outcome, FailedTry)
                task = self._take()
                self._tell(outcome, urgent or not task)
                if task:
                    self._start_threads()

    def _start_threads(self) -> None:
        while task := self._take():
            try:
                threading.Thread(target=self._work, args=[task], daemon=True).start()
            except RuntimeError:
                self._do_without_thread(task)
                return

    def _do_without_thread(self, task: QueueTask) -> None:
        """A thread that is busy takes the task later. If there is none, it has failed an attempt."""
        self._running.remove(task)
        self._count(task.routes[task.route], -1)
        self._outages.call_off_probe(task)
        if self._running:
            self._queues[task.hosts_key].tasks.appendleft(task)
        else:
            self._tell(retries.record_failure(task, NoThread(), self.settings), urgent=True)

    def _tell(self, news: News, urgent: bool) -> None:
        self._news.append(news)
        if urgent:
            self._wake_once()

    def _wake_once(self) -> None:
        if not self._woken and not self._stopped:
            self._woken = True
            self._wake()

    def _is_full(self) -> bool:
        return self._stopped or len(self._running) + self._further_streams >= self.settings.max_transfers

    def _take(self) -> QueueTask | None:
        if self._is_full():
            return None
        best = None
        for queue in self._queues.values():
            comes_first = queue.tasks and (not best or queue.tasks[0].rank < best.tasks[0].rank)
            if comes_first and self._can_go(queue):
                best = queue
        if not best:
            return None
        task = self._prober(best) if self._outages else None
        task = task or best.tasks.popleft()
        self._count(task.routes[task.route], 1)
        self._running.add(task)
        if not task.work.started and not task.work.removed:
            task.work.started = True
            self._tell(Began(task.work, time.time()), urgent=False)
        self._refill_if_low(best)
        return task

    def _refill_if_low(self, queue: HostQueue) -> None:
        if queue.has_backlog and len(queue.tasks) <= queue.window // 2:
            queue.has_backlog = False
            self._wake_once()

    def _can_go(self, queue: HostQueue) -> bool:
        """Whether the first task may start, by the route that this chooses for it."""
        task = queue.tasks[0]
        if self._outages:
            now = time.monotonic()
            routes = (i for i in task.open_routes() if not self._outages.barring(task.routes[i].hosts, now))
            if (index := next(routes, None)) is None:
                return False
            task.route = index
        return self._has_room(task.routes[task.route])

    def _has_room(self, route: Route) -> bool:
        limits = self.settings
        for host in route.hosts:
            if 0 < limits.max_per_host <= self._on_host[host]:
                return False
        return not (
            (0 < limits.max_uploads <= self._uploads and route.uploads)
            or (0 < limits.max_downloads <= self._downloads and route.downloads)
        )

    def _prober(self, queue: HostQueue) -> QueueTask | None:
        """If the hosts are down, the task that tests them: the one with the fewest failures, as it may fail too."""
        first = queue.tasks[0]
        hosts = first.routes[first.route].hosts
        if not any(host in self._outages for host in hosts):
            return None
        task = (
            min(queue.tasks, key=lambda one: one.history.failures)
            if len(queue.hosts_by_route) == 1
            else first
        )
        queue.tasks.remove(task)
        self._outages.send_probe(task, hosts)
        return task

    def _end(self, task: QueueTask, outcome: Outcome) -> None:
        self._running.remove(task)
        self._count(task.routes[task.route], -1)
        if not isinstance(outcome, Finished):
            self._outages.failed(task, outcome.error, self.settings.retry_delay, time.monotonic())
        else:
            self._outages.answered(task)

    def _count(self, route: Route, step: int) -> None:
        for host in route.hosts:
            self._on_host[host] += step
        self._uploads += step * route.uploads
        self._downloads += step * route.downloads

    def _outage_of(self, queue: HostQueue) -> Outage | None:
        """An outage on its first route, if every route has one."""
        if not self._outages:
            return None
        found = [next(filter(None, map(self._outages.get, hosts)), None) for hosts in queue.hosts_by_route]
        return found[0] if all(found) else None

    def _give_up(self, queue: HostQueue, outage: Outage, now: float) -> None:
        oldest_kept = now - self.settings.host_patience
        if outage.is_down and outage.since < oldest_kept:
            error = PermanentError(f"{outage.reason} (for {spell_duration(now - outage.since)})")
            for task in [task for task in queue.tasks if task.work.waiting_since < oldest_kept]:
                queue.tasks.remove(task)
                self._tell(FailedTry(task, error, None), urgent=True)
