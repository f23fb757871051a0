"""Ending the Slurm jobs of launches, again and again until they are seen gone."""

import shlex
import time
from collections.abc import Iterable
from functools import partial

from dagman._backends.batch.launches import BatchLaunch, BatchLaunches, Stage
from dagman._backends.batch.slurm import refusals
from dagman._backends.batch.slurm.replies import Answer, CommandThread, RateLimit
from dagman.backend import Interrupted
from dagman.common.problems import printable

_CALL_SECONDS, _CALL_BURST = 1, 10
_IDS_PER_CALL = 1000
_FROZEN = ("SUSPENDED", "STOPPED")
_WIND_UP_SECONDS = 20  # for the worker, after the job's grace period
_FIRST_PAUSE_SECONDS = 1  # before the next scancel; it doubles up to poll_interval
_PAUSE_AFTER_SUCCESS_SECONDS = 10
_SIGNAL_SECONDS = 15  # scancel keeps trying for minutes to signal a job that is suspended


class Canceller:
    """A running job is first ended through its worker, which knows the job's own signal and grace period.
    If that does not do it, Slurm ends it."""

    def __init__(self, tickets: BatchLaunches, lane: CommandThread) -> None:
        self._tickets = tickets
        self._lane = lane
        self._pace = RateLimit(_CALL_SECONDS, _CALL_BURST)

    def cancel(self, doomed: Iterable[BatchLaunch]) -> None:
        for ticket in doomed:
            if ticket.cancelled_at is None and not self._rule_out(ticket):
                ticket.cancelled_at = time.monotonic()
                self._tickets.spool.note_cancel(ticket.tag)
                self._tickets.tell_waiting(ticket, "")

    def step(self, now: float) -> None:
        if not self._lane.busy and self._pace.allows(now) and self.send(now):
            self._pace.spend(now)
        self._leave_lingering(now)

    def send(self, now: float) -> bool:
        """Start the next scancel, if one is owed."""
        owed = [each for each in self._tickets.live.values() if _is_owed_scancel(each, now)]
        forced = [each for each in owed if each.last or each.scancels or each.state in _FROZEN]
        strays = self._tickets.strays
        if any(each.cancelled_at is not None and not each.scancels for each in owed):
            self._tickets.spool.sync_cancel_notes()
        # The queued ones go first, or they would take the places that the running ones leave.
        if forced or strays:
            forced = forced[:_IDS_PER_CALL]
            # A stray would do nothing if it ran, and comes back with the next squeue if this call fails.
            ids = {each.job_id for each in forced} | {strays.pop() for _ in list(strays)[:_IDS_PER_CALL]}
            self._lane.run(["scancel", "--quiet", *_folded(sorted(ids))], partial(self._cancelled, forced))
        elif owed := owed[:_IDS_PER_CALL]:
            words = ["scancel", "--quiet", "--batch", "--signal=TERM", *_folded(each.job_id for each in owed)]
            self._lane.run(words, partial(self._signalled, owed), _SIGNAL_SECONDS)
        return self._lane.busy

    def _leave_lingering(self, now: float) -> None:
        """A job that can run nothing more is not worth an endless wait. If squeue shows it later, it is a stray."""
        patience = refusals.patience(self._tickets.settings.poll_interval, has_worked=False)
        overdue = []
        for ticket in self._tickets.live.values():
            if ticket.last and not ticket.is_gone and ticket.stage is not Stage.SENDING:
                ticket.lingers_since = ticket.lingers_since or now
                if now - ticket.lingers_since >= patience:
                    overdue.append((ticket, ticket.last))
        if not overdue:
            return
        ids = shlex.join(_folded(sorted(ticket.job_id for ticket, _ in overdue if ticket.job_id)))
        cluster = f" --clusters={self._lane.cluster}" if self._lane.cluster else ""
        step = f'"scancel{cluster} {ids}"' if ids else 'scancel; "squeue --me" lists them'
        cause = next((f" ({ticket.scancel_error})" for ticket, _ in overdue if ticket.scancel_error), "")
        more = f" and {len(overdue) - 1} more" if overdue[1:] else ""
        self._tickets.notice(
            f"Slurm has not confirmed that it cancelled {printable(overdue[0][0].launch.node)}{more}{cause}. "
            f"Such jobs may still be queued, but do nothing if they start. Remove them with {step}."
        )
        for ticket, last in overdue:
            self._tickets.conclude(ticket, last._replace(time=time.time()))

    def _signalled(self, tickets: list[BatchLaunch], answer: Answer) -> None:
        for ticket in tickets:
            grace = ticket.launch.job.supervision.kill_grace_seconds
            pause = (self._tickets.settings.kill_grace if grace is None else grace) + _WIND_UP_SECONDS
            self._note(ticket, answer, 0 if answer.code else pause)

    def _cancelled(self, tickets: list[BatchLaunch], answer: Answer) -> None:
        for ticket in tickets:
            pause = min(
                _FIRST_PAUSE_SECONDS * 2 ** min(ticket.scancels, 10), self._tickets.settings.poll_interval
            )
            self._note(ticket, answer, pause if answer.code else max(pause, _PAUSE_AFTER_SUCCESS_SECONDS))
        if answer.code and tickets:
            self._tickets.notice(f"scancel failed, and will be tried again: {answer.complaint}")

    def _note(self, ticket: BatchLaunch, answer: Answer, pause: float) -> None:
        now = time.monotonic()
        ticket.scancels += 1
        ticket.scancel_due = now + pause
        ticket.scancel_error = answer.complaint if answer.code else ""
        if not answer.code:
            ticket.scancelled_at = now
        self._tickets.tell_waiting(ticket, "")
        self._tickets.touch()

    def _rule_out(self, ticket: BatchLaunch) -> bool:
        return self._tickets.rule_out(ticket, Interrupted(time.time(), ticket.tag, "cancelled"))


def _is_owed_scancel(ticket: BatchLaunch, now: float) -> bool:
    is_wanted = ticket.last is not None or (ticket.cancelled_at is not None and not ticket.result)
    return is_wanted and bool(ticket.job_id) and not ticket.is_gone and ticket.scancel_due <= now


def _folded(ids: Iterable[str]) -> list[str]:
    """The tasks of an array as one word, which is one request to the controller."""
    tasks: dict[str, list[str]] = {}
    for job, _, task in (each.partition("_") for each in ids):
        tasks.setdefault(job, []).append(task)
    return [f"{job}_[{','.join(each)}]" if all(each) else job for job, each in tasks.items()]
