"""The scheduler's life: take the lease, commit and dispatch until there is nothing to do, and let go."""

import os
import signal
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from dagman.common.system_errors import installation_has_changed
from dagman.common.transfer_errors import NoThread
from stork.scheduler import progress, retries
from stork.scheduler.dispatcher import WaitReasons
from stork.scheduler.log import describe_fault, log_error
from stork.scheduler.orders import Orders
from stork.scheduler.runner import TaskRunner
from stork.scheduler.sites import Sites
from stork.scheduler.space.lots import Lots
from stork.scheduler.space.reservations import Space
from stork.scheduler.task_store import TaskStore
from stork.scheduler.tasks import DatabaseCall, Finished, News, QueueTask
from stork.scheduler.transaction import Transaction
from stork.state import database, inbox, lease, wakeup
from stork.state.files import discard, open_private
from stork.state.folder import QueueFolder, SchedulerCannotRun
from stork.transfer.durable import make_durable

_POLL_SECONDS = 0.5  # for orders from other machines
_LINGER_SECONDS = 5.0  # when idle, for a client that is still there and may have more
_BLIND_LINGER_SECONDS = 1.0  # the same where there are no named pipes, by which to see the clients
_GATHER_SECONDS = 0.02  # between commits under load: groups grow, and readers get their turn
_LARGEST_REUSED_BLOCK = 4 << 20
_ORDERS_AT_ONCE = 200
_URGENT_AT_ONCE = 256


class LoadedTasks(NamedTuple):
    hosts_key: str
    tasks: list[QueueTask]
    has_more: bool
    has_more_urgent: bool  # than some of those that the dispatcher has


def serve(folder: QueueFolder, forever: bool) -> bool:
    """Be the queue's scheduler. False if another process is."""
    if not forever and not folder.exists():
        return False
    folder.create()
    # Once glibc has seen a block of this size freed, it keeps twice as much for reuse. Otherwise it returns
    # each chunk's memory to the kernel, and the page faults add half to the processor time of a large file.
    bytes(_LARGEST_REUSED_BLOCK)
    served = False
    while held := lease.acquire(folder.leases):
        served = True
        try:
            with closing(database.open_for_writing(folder)) as connection:
                scheduler = Scheduler(folder, held, connection)
                scheduler.run(forever)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError as error:
            raise folder.damaged(str(error)) from None
        finally:
            held.release()
        if scheduler.runner.is_outdated and not scheduler.is_stopping:
            _start_again(folder, forever)
        # A client that posted while we were leaving saw a live scheduler, and started none.
        if scheduler.is_stopping or not inbox.pending(folder):
            break
    return served


def _start_again(folder: QueueFolder, forever: bool) -> None:
    """Go on as the version that is installed now. Somebody's own program cannot be started again."""
    if forever:
        raise SchedulerCannotRun("dagman was upgraded or removed meanwhile. Run stork serve again.")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "stork.scheduler", folder.path])


class Scheduler:
    def __init__(self, folder: QueueFolder, held: lease.PipeLease, connection: database.Connection) -> None:
        self._folder, self._lease = folder, held
        self._transaction = transaction = Transaction(connection)
        lots = Lots(transaction)
        self._sites = Sites(transaction)
        self._task_store = TaskStore(transaction, lots, self._sites)
        self.runner = TaskRunner(self._task_store, held.pipe.wake)
        self._dispatcher = self.runner.dispatcher
        self._space = Space(transaction, lots, self._sites.of, held.pipe.wake)
        self._orders = Orders(transaction, self._task_store, self._space, self._dispatcher)
        self._progress = progress.LiveProgress(folder.progress, transaction)
        self._news: list[News] = []  # collected, and not committed yet
        self._backlog: set[str] = set()  # hosts keys that may have ready tasks in the database
        self._wait_reasons: WaitReasons | None = None  # as committed; None before the first commit
        self._disk_error = ""
        self._disk_error_since = 0.0
        self.is_stopping = False

    def run(self, forever: bool) -> None:
        self._orders.is_served = forever
        self._orders.apply_settings()
        self._orders.recall_credentials()
        discard(self._folder.unwritable)
        busy_at = time.monotonic()
        with self._heartbeat(), self._stopping_on_signals():
            try:
                while not (self.is_stopping or self.runner.is_outdated):
                    if self._commit_and_dispatch() or self._has_work():
                        busy_at = time.monotonic()
                    if not forever and not self._has_work() and not self._is_expected_to_stay(busy_at):
                        self._orders.forget_credentials()
                        database.drop_journal(self._transaction.database)
                        return
                    self._lease.pipe.wait(self._seconds_to_wait())
                self._dispatcher.stop()
                self._commit_and_dispatch()
            finally:
                self._dispatcher.stop()
                self._progress.clear()
                self._sites.close()

    def _has_work(self) -> bool:
        query = "SELECT total(requests) FROM totals WHERE state IN ('queued', 'removing')"
        return bool(self._disk_error or self._transaction.value(query) or inbox.pending(self._folder))

    def _is_expected_to_stay(self, busy_at: float) -> bool:
        idle = time.monotonic() - busy_at
        if not self._lease.pipe.is_named_pipe:
            return idle < _BLIND_LINGER_SECONDS
        return idle < _LINGER_SECONDS and wakeup.anyone_listens(self._folder.listeners)

    def _seconds_to_wait(self) -> float:
        if self._disk_error:
            return _POLL_SECONDS
        now = time.monotonic()
        due = self._transaction.value("SELECT min(due) FROM tasks WHERE state = 'later'") or float("inf")
        longest = progress.INTERVAL if self._dispatcher.running() else _POLL_SECONDS
        return min(longest, due - self._transaction.wall_time(now), self._dispatcher.next_probe(now) - now)

    def _commit_and_dispatch(self) -> bool:
        """Commit all that has gathered, and act on it. Whether there was anything."""
        self._check_lease()
        self._news += self._made_durable(self._dispatcher.collect())
        paths = inbox.pending(self._folder)[:_ORDERS_AT_ONCE]
        connection = self._transaction.database
        changes = connection.total_changes
        try:
            loaded, wait_reasons = self._transact(paths)
        except sqlite3.OperationalError as error:
            self._wait_out_disk_error(error)
            return False
        if self._disk_error:
            discard(self._folder.unwritable)
        news, self._news, self._wait_reasons, self._disk_error = self._news, [], wait_reasons, ""
        for call in news:
            if isinstance(call, DatabaseCall):
                call.committed.set()
        for hosts_key, tasks, has_more, has_more_urgent in loaded:
            if tasks:
                self._dispatcher.add(hosts_key, tasks, has_more)
            if has_more_urgent:
                self._dispatcher.make_way(hosts_key, tasks[-1].priority)
            if not has_more:
                self._backlog.discard(hosts_key)
        self._dispatcher.start()
        for path in paths:
            discard(path)
        self._progress.publish(self._dispatcher.running(), time.monotonic())
        if len(paths) == _ORDERS_AT_ONCE:
            self._lease.pipe.wake()
        if has_changed := bool(paths) or connection.total_changes != changes:
            wakeup.wake_all(self._folder.listeners)
        if len(news) > 2 * self._dispatcher.settings.max_transfers and self._dispatcher.running():
            time.sleep(_GATHER_SECONDS)
        return has_changed

    def _transact(self, paths: list[str]) -> tuple[list[LoadedTasks], WaitReasons]:
        transaction = self._transaction
        transaction.begin()
        if self._wait_reasons is None:
            self._task_store.recover()
            self._backlog.update(transaction.distinct("tasks", "lane", "state = 'ready'"))
        self._task_store.record(self._news)
        self._space.expire()
        for path in paths:
            self._carry_out(path)
        transaction.make_ready("state = 'later' AND due <= ?", transaction.now)
        wait_reasons = self._space.grant() | self._dispatcher.wait_reasons()
        if wait_reasons != self._wait_reasons:
            transaction.run("DELETE FROM holds")
            for hosts_key, (reason, until) in wait_reasons.items():
                transaction.run("INSERT INTO holds VALUES (?, ?, ?)", hosts_key, reason, until)
        self._backlog |= transaction.keys_with_ready_tasks
        loaded = [self._load(hosts_key) for hosts_key in self._backlog]
        transaction.settle()
        self._check_lease()
        transaction.commit()
        return loaded, wait_reasons

    def _carry_out(self, path: str) -> None:
        try:
            with self._transaction.undoing_on_error():
                self._orders.carry_out(inbox.read(path))
        except (sqlite3.DatabaseError, OSError):
            raise
        except Exception as error:
            if installation_has_changed():
                raise
            inbox.set_aside(path)
            log_error(f"cannot carry out {path}: {describe_fault(error)}")

    def _load(self, hosts_key: str) -> LoadedTasks:
        room, lowest = self._dispatcher.wanted(hosts_key)
        tasks = self._task_store.load(hosts_key, room) if room else []
        has_more = len(tasks) == room
        urgent = []
        if has_more and lowest is not None and hosts_key in self._transaction.keys_with_ready_tasks:
            urgent = self._task_store.load(hosts_key, _URGENT_AT_ONCE, above=lowest)
        return LoadedTasks(hosts_key, tasks + urgent, has_more, len(urgent) == _URGENT_AT_ONCE)

    def _made_durable(self, news: list[News]) -> list[News]:
        """A file is not called done while a power cut could still take it."""
        copies = {at: item for at, item in enumerate(news) if isinstance(item, Finished) and item.result}
        places = list(copies)
        for index, error in make_durable([item.result for item in copies.values() if item.result]).items():
            news[places[index]] = retries.record_failure(
                copies[places[index]].task, error, self._dispatcher.settings
            )
        return news

    def _wait_out_disk_error(self, error: sqlite3.OperationalError) -> None:
        """The queue's own disk is full or failing. All is kept, to be committed when it can be."""
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise error
        self._transaction.database.rollback()
        self._orders.apply_settings()
        if not self._disk_error:
            self._disk_error_since = time.monotonic()
            with suppress(OSError):
                os.close(open_private(self._folder.unwritable, os.O_WRONLY | os.O_CREAT))
        elif time.monotonic() - self._disk_error_since > self._dispatcher.settings.host_patience:
            raise error
        if self._disk_error != str(error):
            self._disk_error = str(error)
            log_error(f"cannot write {self._folder.database}: {error}. Waiting until it can be written.")

    def _check_lease(self) -> None:
        if not self._lease.renew():
            # Threads that write partial files must stop with us, at once: a successor has their tasks.
            if trouble := self._lease.renewal_error:
                log_error(f"cannot touch {trouble.filename}: {trouble.strerror}")
                os._exit(1)
            log_error("the queue is gone, or another scheduler has taken it over")
            os._exit(0)

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """On a thread of its own, since syncing a large file can keep the main one for minutes."""
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(lease.HEARTBEAT_SECONDS):
                self._check_lease()

        try:
            threading.Thread(target=beat, daemon=True).start()
        except RuntimeError:
            raise NoThread from None
        try:
            yield
        finally:
            ended.set()

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def stop(*_: object) -> None:
            self.is_stopping = True
            self._lease.pipe.wake()

        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        before = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
