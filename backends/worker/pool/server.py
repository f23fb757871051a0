"""The pool: a detached process that runs the tasks of one run on one host, with or without a client."""

from __future__ import annotations

import json
import os
import signal
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Collection, Sequence

from ..files.scratch import remove_tree
from ..job.execution import Execution
from ..job.shortages import CannotRecord
from ..protocol import Config, Decoder, Shape, line, quoted, report_line
from ..reports import (
    ChirpedReport,
    EndedReport,
    LastReport,
    LendingReport,
    Report,
    StartedReport,
    SuspendedReport,
    UnknownReport,
)
from ..system import disks, processes
from ..system.loop import Timer, close_descriptors
from . import records
from .channel import PoolChannel
from .task_pool import TaskPool

if TYPE_CHECKING:
    from ..lending.loan import Loan

HEARTBEAT_SECONDS = 3.0  # while no client is attached
_BATCH_SECONDS = 0.03
_RETRY_SECONDS = 1.0
_AWAKE_SECONDS = 0.001


class Pool(TaskPool):
    def __init__(self, link: socket.socket, path: str) -> None:
        """`link` listens for clients, or is connected to the only one that can reach this pool."""
        self._header = records.Records(path).header
        super().__init__(self._header["name"], Config())
        self._records = records.RecordWriter(path)
        self._listener = link
        self._is_listening = False
        self._channel: PoolChannel | None = None
        self._last_channel: PoolChannel | None = None  # left open, so that a client can await the pool's end
        self._told: dict[str, bytes] = {}  # the starts, suspensions and ends that `adopt` would tell again
        self._chirped: dict[str, ChirpedReport] = {}  # all that each running task has said
        self._unsynced: set[str] = set()  # the ended tasks whose files only a client would get onto the disk
        self._is_syncing = False
        self._batch: Timer | None = None
        self._urgent = False
        self._retry: Timer | None = None
        self._heartbeat: Timer | None = None
        self._inbox_read = 0
        self._loan: Loan | None = None  # if the machine is lent, or an owner may yet say so
        self.note(["process", time.time(), os.getpid(), processes.identity(os.getpid())])
        self.note(["mount", time.time(), disks.mount_id(path)])
        disks.sync_name(path)  # or after a power cut nothing would tell that tasks may have run
        try:
            link.getpeername()
        except OSError:
            self._listen()
        else:
            self._attach(link)

    def serve(self) -> None:
        was_busy = False
        while not self._is_done():
            # Once the last job has ended the next often comes at once, and waking up would take as long again.
            just_idle, was_busy = was_busy and not self._running, bool(self._running)
            self.loop.turn(_AWAKE_SECONDS if just_idle else 0)
            if self._loan:
                self._loan.end_turn()
            self._start_tasks()
            self._send()
            self._flush_records()
            self.check_scratches()
        self._stop_listening()
        if self._loan:
            self._loan.close()
        self.clean_up()
        if self._unsynced:
            disks.sync([self._records.path])
        self.note(["closed", time.time()])
        remove_tree(os.path.dirname(self._header["socket"]))

    def _is_done(self) -> bool:
        if self.has_tasks:
            return False
        owes_records = self._records.unwritten and self._told
        client_has_left = bool(self._last_channel and not self._channel)
        return not owes_records and (self._ending or client_has_left)

    # Tasks

    def begin(self, tag: str, container_runtime: str | None) -> None:
        try:
            if self._retry:
                self._records.flush()  # adding a line for each try would only make things worse
            runtime = quoted(container_runtime) if container_runtime else "null"
            self._records.add(tag, f'["begin",{time.time()!r},{quoted(tag)},{runtime}]\n'.encode())
            self._records.flush()
        except OSError as error:
            raise CannotRecord(error.errno, error.strerror, self._records.path) from None

    def note(self, record: Sequence[object], tag: str = "") -> None:
        self._records.add(tag, line(record))
        self._flush_records()

    def report(self, report: Report) -> None:
        if isinstance(report, (StartedReport, SuspendedReport)):
            self._tell(report)
            return
        if isinstance(report, ChirpedReport) and report.tag in self._running:
            self._chirped[report.tag] = report.after(self._chirped.get(report.tag))
        is_open = report.tag in self._running or report.tag in self._packer.waiting
        if self._channel and (is_open or isinstance(report, LendingReport)):
            self._channel.unsent += report_line(report)

    def concluded(self, execution: Execution, report: LastReport) -> None:
        if self._loan:
            self._loan.concluding(execution)
        if isinstance(report, EndedReport) and execution not in self._disowned:
            self._unsynced.add(report.tag)
        if self._chirped and execution not in self._disowned and report.tag in self._chirped:
            self._tell(self._chirped.pop(report.tag))
        super().concluded(execution, report)
        if execution.task.shape.universe != "vanilla":
            self._urgent = True  # the depth of the queue says nothing about who waits for these

    # The machine's owner

    @property
    def executions(self) -> Collection[Execution]:
        return self._running.values()

    def vacate(self, tags: list[str], reason: str) -> None:
        self._end_fork_servers()  # for their memory
        self._interrupt(tags, "evicted", reason)

    def machine_ad_of(self, shape: Shape) -> str:
        return self._loan.machine_ad(shape.machine_ad) if self._loan else shape.machine_ad

    def stopping(self, execution: Execution) -> None:
        if self._loan:
            self._loan.stopping(execution)

    def grace_allowed(self, seconds: float) -> float:
        return self._loan.grace_allowed(seconds) if self._loan else seconds

    def more_grace(self, execution: Execution) -> float:
        return self._loan.more_grace(execution) if self._loan else 0

    def _configure_loan(self) -> None:
        if not self._loan and (self.config.is_guest or self.config.lend is not None):
            from ..lending.loan import Loan

            self._loan = Loan(self)
        if self._loan:
            self._loan.configure()

    # Messages

    def _obey(self, kind: str, body: Any) -> None:
        if kind == "forget":
            self._forget(body)
        elif kind == "adopt":
            self._adopt(body)
        else:
            super()._obey(kind, body)
        if kind == "configure":
            self._configure_loan()

    def _forget(self, tags: list[str]) -> None:
        for tag in tags:
            if tag not in self._running and tag not in self._packer.waiting:
                self._told.pop(tag, None)
                self._unsynced.discard(tag)
                self._records.forget(tag)

    def _adopt(self, tags: list[str]) -> None:
        """Tell all about these tasks, and drop every other."""
        wanted = set(tags)
        for tag in self._running.keys() - wanted:
            self._records.forget(tag)
            self._chirped.pop(tag, None)
        self._keep_only(wanted)
        self._forget([tag for tag in self._told if tag not in wanted])
        if self._channel:
            self._channel.unsent += line(("adopted", time.time()))
        for tag in tags:
            if tag in self._told:
                if self._channel:
                    self._channel.unsent += self._told[tag]
                    if tag in self._chirped:
                        self._channel.unsent += report_line(self._chirped[tag])
            elif tag not in self._running and tag not in self._packer.waiting:
                unknown = report_line(UnknownReport(time.time(), tag))
                if self._channel:
                    self._channel.unsent += unknown
                else:
                    self._records.unwritten += unknown
        if self._loan:
            self._loan.tell_state()
        self._urgent = True

    # Reports

    def _tell(self, report: Report) -> None:
        tag, text = report.tag, report_line(report)
        self._records.add(tag, text)
        self._told[tag] = self._told.get(tag, b"") + text
        if self._channel:
            self._channel.unsent += text

    def _flush_records(self) -> None:
        try:
            self._records.flush()
        except OSError:
            self._retry = self._retry or self.loop.after(_RETRY_SECONDS, self._retry_records)

    def _retry_records(self) -> None:
        self._retry = None
        self._flush_records()

    def _send(self) -> None:
        """With a deep queue no slot waits for the manager, which works faster on many reports at once."""
        channel = self._channel
        if not (channel and channel.unsent):
            return
        if self._urgent or len(self._packer.waiting) <= 2 * self.config.cpus + 4:
            self._urgent = False
            if self._batch:
                self._batch.cancel()
                self._batch = None
            self._write(channel)
        elif not self._batch:
            self._batch = self.loop.after(_BATCH_SECONDS, self._batch_is_due)

    def _batch_is_due(self) -> None:
        self._urgent = True

    def _write(self, channel: PoolChannel) -> None:
        if channel.write():
            self.loop.watch_writing(channel.fileno, channel.is_blocked)

    # Clients

    def _listen(self) -> None:
        self._is_listening = True
        self.loop.watch(self._listener.fileno(), self._accept)

    def _stop_listening(self) -> None:
        if self._is_listening:
            self._is_listening = False
            self.loop.unwatch(self._listener.fileno())

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:  # out of descriptors: the caller stays in line, and would wake us without end
            self._stop_listening()
            self.loop.after(_RETRY_SECONDS, self._listen)
            return
        # All that the last client sent counts, and must be known before the new one asks.
        while self._channel and self._read():
            pass
        self._detach()
        self._read_inbox()
        self._attach(connection)

    def _attach(self, connection: socket.socket) -> None:
        self._channel = PoolChannel(connection)
        self._decoder = Decoder()
        self.loop.watch(self._channel.fileno, self._serve_client)

    def _serve_client(self) -> None:
        self._read()
        if self._channel and self._channel.is_blocked:
            self._write(self._channel)

    def _read(self) -> bool:
        """Obey what has come, and say whether anything had."""
        channel = self._channel
        messages = channel.read() if channel else None
        for kind, body in messages or ():
            self._obey(kind, body)
        if channel and channel.ended:
            self._detach()
        return messages is not None

    def _detach(self) -> None:
        if self._channel:
            self.loop.unwatch(self._channel.fileno)
            if self._last_channel:
                self._last_channel.close()
            self._last_channel, self._channel = self._channel, None
            self._heartbeat = self._heartbeat or self.loop.after(HEARTBEAT_SECONDS, self._beat)

    def _beat(self) -> None:
        """Serve a client that shares nothing with this pool but the folder."""
        self._heartbeat = None
        if self._channel:
            return
        self._read_inbox()
        self._sync_files()
        self._flush_records()
        if not self._records.show_life():  # the run was removed, or has given this pool up for dead
            self._adopt([])
        self._heartbeat = self.loop.after(HEARTBEAT_SECONDS, self._beat)

    def _sync_files(self) -> None:
        """With no client to do it, get the ended tasks' files onto the disk, so that a power cut cannot undo them."""
        if self._is_syncing or not self._unsynced:
            return
        tags = list(self._unsynced)

        def done(error: Exception | None) -> None:
            self._is_syncing = False
            for tag in () if error else self._unsynced.intersection(tags):
                self._unsynced.remove(tag)
                self._records.add(tag, line(("synced", time.time(), tag)))
            self._flush_records()
            self._records.show_life()

        with suppress(OSError):  # out of processes: the next heartbeat tries again
            self.loop.in_helper(lambda: disks.sync([self._records.path]), done)
            self._is_syncing = True

    def _read_inbox(self) -> None:
        with suppress(OSError), open(records.inbox_of(self._records.path), "rb") as inbox:
            inbox.seek(self._inbox_read)
            for text in inbox.read().split(b"\n")[:-1]:
                self._inbox_read += len(text) + 1
                with suppress(ValueError):  # from a client that died as it wrote
                    self._obey(*json.loads(text))


def main(path: str) -> None:
    """Standard input is its socket. The terminal's signals come blocked."""
    os.setsid()
    for number in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        signal.signal(number, signal.SIG_IGN)  # drops one that is pending
    close_descriptors(3)
    link = socket.socket(fileno=os.dup(0))
    link.setblocking(False)
    os.dup2(1, 0)
    os.chdir("/")
    Pool(link, path).serve()
