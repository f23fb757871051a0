"""Ending the batch jobs of launches, again and again until they are seen gone."""

import shlex
import time
from collections.abc import Callable, Iterable
from functools import partial

from dagman._backends.base.commands import Answer, CommandThread, RateLimit
from dagman._backends.batch.dialect import QueueState
from dagman._backends.batch.launches import COMMAND_SECONDS, BatchLaunch, BatchLaunches, State
from dagman.backend import Interrupted
from dagman.common.back_off import back_off
from dagman.common.problems import printable

_CALL_SECONDS, _CALL_BURST = 1, 10
_IDS_PER_CALL = 1000
_WIND_UP_SECONDS = 20  # for the worker, after the job's grace period
_FIRST_PAUSE_SECONDS = 1  # before the next call; it doubles up to poll_interval
_PAUSE_AFTER_SUCCESS_SECONDS = 10
_SIGNAL_SECONDS = 15  # the command may keep trying for minutes to signal a job that is suspended


class Canceller:
    """A running job is first ended through its worker, which knows the job's own signal and grace period.
    If that does not do it, the batch system ends it."""

    def __init__(self, table: BatchLaunches, commands: CommandThread) -> None:
        self._table = table
        self._commands = commands
        self._pace = RateLimit(_CALL_SECONDS, _CALL_BURST)

    def cancel(self, entries: Iterable[BatchLaunch]) -> None:
        table, fresh = self._table, [entry for entry in entries if not entry.is_cancelled]
        table.rule_out(*(Interrupted(time.time(), entry.tag, "cancelled") for entry in fresh))
        if begun := [entry for entry in fresh if not entry.last]:
            table.spool.note_cancels([entry.tag for entry in begun])
        for entry in begun:
            entry.is_cancelled = True
            table.explain(entry, "")
        table.touch()

    def step(self, now: float) -> None:
        if not self._commands.busy and self._pace.allows(now) and self.send(now):
            self._pace.spend(now)
        self._leave_lingering(now)
        # A full disk may have kept these from being ruled out. They have no job that a command could end.
        unsent = [
            each for each in self._table.live.values() if each.is_cancelled and each.state is State.UNSENT
        ]
        self._table.rule_out(*(Interrupted(time.time(), each.tag, "cancelled") for each in unsent))

    def send(self, now: float) -> bool:
        """Start the next command, if one is owed."""
        dialect, strays = self._table.dialect, self._table.strays
        owed = [each for each in self._table.live.values() if _is_owed_a_call(each, now)]
        forced = [
            each
            for each in owed
            if each.last or each.cancel_calls or each.queue_state is QueueState.SUSPENDED
        ]
        # The queued ones go first, or they would take the places that the running ones leave.
        if forced or strays:
            forced = forced[:_IDS_PER_CALL]
            # A stray would do nothing if it ran, and comes back with the next query if this call fails.
            ids = {each.job_id for each in forced} | {strays.pop() for _ in list(strays)[:_IDS_PER_CALL]}
            self._commands.run(
                dialect.cancel_command(sorted(ids)),
                partial(self._answered, self._cancelled, forced),
                COMMAND_SECONDS,
            )
        elif owed := owed[:_IDS_PER_CALL]:
            if words := dialect.signal_command([each.job_id for each in owed]):
                self._commands.run(words, partial(self._answered, self._signalled, owed), _SIGNAL_SECONDS)
            else:
                self._signalled(owed, Answer(0, "", ""))
        return self._commands.busy

    def _leave_lingering(self, now: float) -> None:
        """A job that can run nothing more is not worth an endless wait. If the queue shows it later, it is a stray."""
        table = self._table
        cutoff = now - table.settings.retry_seconds(has_worked=False)
        leaving = (each for each in table.live.values() if each.state is State.LEAVING)
        overdue = [each for each in leaving if max(each.since, each.sent_at) <= cutoff]
        if not overdue:
            return
        ids = sorted(each.job_id for each in overdue if each.job_id)
        command = shlex.join(word for word in table.dialect.cancel_command(ids) if word != "--quiet")
        step = f'"{command}"' if ids else f"{table.cancel_program}; {table.queue_program} lists them"
        cause = next((f" ({each.cancel_error})" for each in overdue if each.cancel_error), "")
        more = f" and {len(overdue) - 1} more" if overdue[1:] else ""
        table.notice(
            f"{table.system} has not confirmed that it cancelled {printable(overdue[0].launch.node)}{more}{cause}. "
            f"Such jobs may still be queued, but do nothing if they start. Remove them with {step}."
        )
        for entry in overdue:
            assert entry.last
            table.conclude(entry.last._replace(time=time.time()))

    def _answered(
        self, then: Callable[[list[BatchLaunch], Answer], None], entries: list[BatchLaunch], answer: Answer
    ) -> None:
        then(entries, answer._replace(code=int(self._table.dialect.has_cancel_failed(answer))))

    def _signalled(self, entries: list[BatchLaunch], answer: Answer) -> None:
        for entry in entries:
            grace = entry.launch.job.supervision.kill_grace_seconds
            pause = (self._table.settings.kill_grace if grace is None else grace) + _WIND_UP_SECONDS
            self._note(entry, answer, 0 if answer.code else pause)

    def _cancelled(self, entries: list[BatchLaunch], answer: Answer) -> None:
        for entry in entries:
            pause = back_off(_FIRST_PAUSE_SECONDS, entry.cancel_calls, self._table.settings.poll_interval)
            self._note(entry, answer, pause if answer.code else max(pause, _PAUSE_AFTER_SUCCESS_SECONDS))
        if answer.code and entries:
            self._table.notice(
                f"{self._table.cancel_program} failed, and will be tried again: {answer.complaint}"
            )

    def _note(self, entry: BatchLaunch, answer: Answer, pause: float) -> None:
        now = time.monotonic()
        entry.cancel_calls += 1
        entry.cancel_due = now + pause
        entry.cancel_error = answer.complaint if answer.code else ""
        if not answer.code:
            entry.cancel_taken_at = now
        self._table.explain(entry, "")
        self._table.touch()


def _is_owed_a_call(entry: BatchLaunch, now: float) -> bool:
    must_end = entry.state is State.LEAVING or (
        entry.is_cancelled and entry.state in (State.QUEUED, State.RUNNING)
    )
    return must_end and bool(entry.job_id) and entry.cancel_due <= now
