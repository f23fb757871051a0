"""The manager's loop: decide, write the journal, hand out work, wait for events."""

import os
import select
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from dagman.backend import Backend, Chirped, Ended, Notice, Progress
from dagman.engine import facts
from dagman.engine.state.dag import DagState
from dagman.folder.lock import Lock
from dagman.journal import history_entry
from dagman.journal.private import store_status
from dagman.journal.redaction import redacted
from dagman.journal.summary import VERSION, RunSummary, summarize
from dagman.recovery.replay import LAST_EVENTS
from dagman.run.chirp import take_chirp
from dagman.run.executor import Executor, halt_file
from dagman.run.notify import Notifier
from dagman.run.stalls import StallWatch
from dagman.run.steering.inbox import Inbox, Reply

if TYPE_CHECKING:
    from dagman.run.steering.live import LiveSteering

_ACTIONS_PER_TURN = 5000  # so that a million NOOP nodes do not keep events and commands waiting
_PERIOD_SECONDS = 0.25
_PUBLISH_SECONDS = 1.0
_SHORT_RUN_SECONDS = 1.0  # such a run should not wait for code that it does not need
_QUICK_SECONDS = 0.002
_STAMP_SECONDS = 0.05  # between looks for the answers of servers
_MOST_JOB_NOTICES = 10
_MOST_BUSY = 0.02  # the share of our time that summaries may take
_STEP_SECONDS = 2.0
_STEADY_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # which runs on while a laptop sleeps

Request = Literal["interrupt", "leave"]


class StopRequests:
    """How a signal handler or another thread asks the loop to stop. `descriptor` is readable while one waits."""

    def __init__(self) -> None:
        self.requests: deque[Request] = deque()
        self.descriptor, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)

    def add(self, request: Request) -> None:
        self.requests.append(request)
        with suppress(BlockingIOError):
            os.write(self._wakeup, b".")

    def __del__(self) -> None:
        os.close(self.descriptor)
        os.close(self._wakeup)


class Manager:
    def __init__(
        self,
        executor: Executor,
        lock: Lock,
        stop_requests: StopRequests,
        notifier: Notifier,
        *,
        wait_for_user: bool,
    ) -> None:
        """With `wait_for_user`, held jobs stay held for ever, instead of being given up when nothing else moves."""
        self._executor = executor
        self._steering: LiveSteering | None = None
        self._steering_due = time.monotonic() + (0 if wait_for_user else _SHORT_RUN_SECONDS)
        self._lock = lock
        self._stop_requests = stop_requests
        self._notifier = notifier
        self._stalls = StallWatch(executor, wait_for_user=wait_for_user)
        self._inbox = Inbox(executor.folder)
        self._poll = select.poll()
        self._poll.register(stop_requests.descriptor, select.POLLIN)
        self._poll.register(executor.syncer.descriptor, select.POLLIN)
        self._backends: dict[int, Backend] = {}
        self._periodic_work_due = self._publish_due = 0.0  # by the monotonic clock, which nobody sets back
        self._clock_lead = time.time() - time.clock_gettime(_STEADY_CLOCK)
        self._sync_due_in: float | None = None
        self._must_sync_journal = False
        self._published_length = -1
        self._progressed = self._leaving = self._events_come_quickly = False
        self._notices: set[str] = set()
        self._summary = self._publish(time.time())
        executor.on_trouble = notifier.attention
        executor.outboxes.on_first_use = self._listen_to
        for outbox in executor.outboxes.values():
            self._listen_to(outbox.backend)

    def run(self) -> RunSummary:
        """Returns when the run is over, or when asked to leave it to a later manager."""
        executor = self._executor
        executor.watcher.began(self._summary)
        while not self._leaving:
            now = self._read_clock()
            if time.monotonic() >= self._periodic_work_due:
                self._do_periodic_work(now)
            self._decide(now)
            self._send()
            if executor.engine.closed:
                break
            if self._steering is None:
                history_entry.load_accounts()
                if time.monotonic() >= self._steering_due:
                    self._load_steering()
            self._wait()
        executor.sync_files()
        executor.outboxes.close()
        summary = self._summarize(time.time())
        executor.watcher.ended(summary)
        if executor.engine.closed:
            executor.record(facts.RunReported(time.time()))
        self._store(summary)
        return summary

    def _load_steering(self) -> "LiveSteering":
        """Early in the run: by the first command, weeks may have passed, and dagman may have been upgraded."""
        from dagman.run.steering.live import LiveSteering

        self._steering = LiveSteering(self._executor)
        return self._steering

    def _read_clock(self) -> float:
        """If the clock was set, the engine hears of it before any time by the new one."""
        before = time.clock_gettime(_STEADY_CLOCK)
        now = time.time()
        step = now - before - self._clock_lead
        # We may have been stopped between the two readings, which proves nothing about the clock.
        if abs(step) > _STEP_SECONDS and time.clock_gettime(_STEADY_CLOCK) - before < _STEP_SECONDS / 2:
            self._clock_lead += step
            self._executor.record(facts.ClockStepped(now, step))
        return now

    def _decide(self, now: float) -> None:
        engine, perform = self._executor.engine, self._executor.perform
        if engine.root and not engine.closed:
            self._look_for_halt_file(engine.root, now)  # a job that has just ended may have made it
        for _ in range(_ACTIONS_PER_TURN):
            action = engine.next_action(now)
            if action is None:
                break
            perform(action, now)
        self._executor.results.begin_submitted()
        if self._executor.disk and not engine.closed:
            self._executor.disk.advance(now)
        while launched := engine.next_launch(now):
            perform(launched, now)

    def _send(self) -> None:
        """Nothing reaches a backend before the journal has it."""
        executor = self._executor
        self._lock.confirm()
        if executor.awaiting_stamps:
            executor.post_stamped()
        outboxes = executor.outboxes.values()
        is_awaited = bool(executor.disk and executor.disk.awaits_sync)
        for outbox in outboxes:
            if outbox.after_sync:
                outbox.admit(executor.syncer.rounds_done)
                self._must_sync_journal |= bool(outbox.launches)
                is_awaited |= bool(outbox.after_sync)
        executor.retry_on_full_disk(
            executor.journal.sync if self._must_sync_journal else executor.journal.flush
        )
        self._must_sync_journal = False
        executor.condor_files.flush()
        for outbox in outboxes:
            outbox.send()
        self._sync_due_in = executor.syncer.begin_if_due(is_awaited=is_awaited)

    def _wait(self) -> None:
        engine = self._executor.engine
        seconds = min(self._periodic_work_due - time.monotonic(), self._sync_due_in or _PERIOD_SECONDS)
        if self._executor.awaiting_stamps:
            seconds = min(seconds, _STAMP_SECONDS)
        if timer := engine.next_timer:
            seconds = min(seconds, timer - time.time())
        news = self._poll_for_events(0 if engine.busy else max(0, seconds))
        self._read_clock()
        for descriptor, _ in news:
            if backend := self._backends.get(descriptor):
                self._take_events(backend)
            elif descriptor == self._executor.syncer.descriptor:
                self._executor.syncer.finish()
            else:
                self._obey_stop_requests()

    def _poll_for_events(self, seconds: float) -> list[tuple[int, int]]:
        """In a chain of very short jobs, waking up is a fifth of each step, so there we stay awake a moment."""
        began = time.monotonic()
        ready: list[tuple[int, int]] = []
        if seconds and self._events_come_quickly and len(self._executor.engine.jobs.live) == 1:
            while not (ready := self._poll.poll(0)) and time.monotonic() < began + _QUICK_SECONDS:
                os.sched_yield()
        ready = ready or self._poll.poll(seconds * 1000)
        self._events_come_quickly = time.monotonic() < began + _QUICK_SECONDS
        return ready

    def _listen_to(self, backend: Backend) -> None:
        self._backends[backend.fileno()] = backend
        self._poll.register(backend.fileno(), select.POLLIN)

    def _take_events(self, backend: Backend) -> None:
        engine, record = self._executor.engine, self._executor.record
        if backend.outlives_host:
            self._executor.late_files.remote_backend_reported(time.monotonic())
        for event in backend.events():
            if not backend.outlives_host:
                if type(event) is Ended:
                    job = engine.jobs.live.get(event.tag)
                    seconds = event.time - job.started if job and job.started else 0
                    self._executor.syncer.job_ended(backend, seconds)
            elif isinstance(event, LAST_EVENTS):
                # At the next call of `events`, the backend deletes its own record.
                self._must_sync_journal = True
            if type(event) is Progress:
                engine.apply(event)  # samples stay out of the journal, so that waiting adds nothing to it
                self._progressed = True
            elif type(event) is Chirped:
                take_chirp(self._executor, event, self._pass_on_notice)
            elif engine.is_news(event):
                record(event)
                if type(event) is Notice:
                    self._notifier.attention(redacted(event.text))
                elif type(event) is Ended and event.reason and not event.code:
                    self._pass_on_notice(Notice(event.time, event.reason))

    def _pass_on_notice(self, notice: Notice) -> None:
        """Show what a job has reported, but each text once: a thousand jobs may report the same."""
        if notice.text not in self._notices and len(self._notices) < _MOST_JOB_NOTICES:
            self._notices.add(notice.text)
            self._executor.record(notice)

    def _obey_stop_requests(self) -> None:
        os.read(self._stop_requests.descriptor, 1024)
        root = self._executor.engine.root
        while self._stop_requests.requests and root:
            if self._stop_requests.requests.popleft() == "leave" or (root.stop and root.stop.how == "killed"):
                self._leaving = True
            else:
                again = root.winding_up or (root.stop is not None and root.stop.how == "removed")
                self._executor.record(
                    facts.DagStopping(time.time(), root.id, "killed" if again else "removed", "interrupted")
                )

    def _do_periodic_work(self, now: float) -> None:
        executor = self._executor
        self._periodic_work_due = time.monotonic() + _PERIOD_SECONDS
        self._obey_commands(now)
        length = executor.journal.length
        self._stalls.look(now)
        if time.monotonic() >= self._publish_due:
            for dag in self._executor.engine.dags.values():
                self._look_for_halt_file(dag, now)
            executor.condor_files.refresh(now)
            self._notifier.refresh()
            if length != self._published_length or self._progressed:
                self._summary = self._publish(now)
            self._publish_due = max(self._publish_due, time.monotonic() + _PUBLISH_SECONDS)
            executor.watcher.refreshed(self._summary)

    def _obey_commands(self, now: float) -> None:
        for address, command in self._inbox.take():
            if command is None:
                reply = Reply("the manager runs another version of dagman. Use that one.", error=True)
            else:
                reply = (self._steering or self._load_steering()).obey(command, now)
                self._publish_due = 0
            with suppress(OSError):  # the sender notices, and the run must not suffer
                self._inbox.answer(address, reply)

    def _look_for_halt_file(self, dag: DagState, now: float) -> None:
        if os.access(halt_file(dag.dag.files[0]), os.F_OK) != dag.halted:
            self._executor.record(facts.DagHalted(now, dag.id, not dag.halted))

    def _publish(self, now: float) -> RunSummary:
        began = time.thread_time()  # by the clock, one stall of the disk would freeze the view for long
        self._store(summary := self._summarize(now))
        self._publish_due = time.monotonic() + (time.thread_time() - began) / _MOST_BUSY
        return summary

    def _summarize(self, now: float) -> RunSummary:
        return summarize(self._executor.engine, self._executor.started, self._executor.backends.default, now)

    def _store(self, summary: RunSummary) -> None:
        executor = self._executor
        executor.retry_on_full_disk(executor.journal.flush)
        self._published_length, self._progressed = executor.journal.length, False
        stored = {"version": VERSION, "journal_length": self._published_length, **summary}
        with suppress(OSError):  # readers see that it is behind, and fold the journal themselves
            store_status(executor.folder, stored)
