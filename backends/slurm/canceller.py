"""Ending launches, and clearing from Slurm's queue the jobs of launches that are over."""

import time
from collections.abc import Iterable
from functools import partial

from backends.slurm.commands import Answer, Lane, Pace
from backends.slurm.tickets import Ticket, Tickets
from dagman.backend import Interrupted

_CALL_SECONDS, _CALL_BURST = 1, 10
_IDS_PER_CALL = 1000
_FROZEN = ("SUSPENDED", "STOPPED")
_WIND_UP_SECONDS = 20  # for the worker, after the job's grace period
_AGAIN_SECONDS = 30
_SIGNAL_SECONDS = 15  # scancel keeps trying for minutes to signal a job that is suspended


class Canceller:
    """A running job is first ended through its worker, which knows the job's own signal and grace period.
    If that does not do it, Slurm ends it."""

    def __init__(self, tickets: Tickets, lane: Lane, kill_grace: float) -> None:
        self._tickets = tickets
        self._lane = lane
        self._kill_grace = kill_grace
        self._pace = Pace(_CALL_SECONDS, _CALL_BURST)
        self._force_at: dict[Ticket, float | None] = {}  # None until its worker has been signalled

    def cancel(self, doomed: Iterable[Ticket]) -> None:
        for ticket in doomed:
            if ticket not in self._force_at and not self._rule_out(ticket):
                ticket.cancelled_at = time.monotonic()
                self._tickets.spool.note_cancel(ticket.tag)
                self._force_at[ticket] = 0 if ticket.state in _FROZEN else None

    def step(self, now: float) -> None:
        for ticket in list(self._force_at):
            if ticket.tag not in self._tickets.live or self._rule_out(ticket):
                del self._force_at[ticket]
        if not self._lane.busy and self._pace.allows(now) and self.send(now):
            self._pace.spend(now)

    def send(self, now: float) -> bool:
        """Start the next scancel, if one is owed."""
        running = {each: due for each, due in self._force_at.items() if each.job_id and each.over_at is None}
        strays = self._tickets.strays
        for ticket, due in running.items():
            if due is not None and due <= now:
                self._force_at[ticket] = now + _AGAIN_SECONDS
                strays.add(ticket.job_id)
        # The queued ones go first, or they would take the places that the running ones leave.
        if strays:
            ids = [strays.pop() for _ in range(min(len(strays), _IDS_PER_CALL))]
            self._lane.run(["scancel", "--quiet", *_folded(ids)], lambda _: None)  # squeue shows what is left
        elif fresh := [ticket for ticket, due in running.items() if due is None][:_IDS_PER_CALL]:
            for ticket in fresh:
                grace = ticket.launch.job.supervision.kill_grace_seconds
                self._force_at[ticket] = (
                    now + (self._kill_grace if grace is None else grace) + _WIND_UP_SECONDS
                )
            words = [
                "scancel",
                "--quiet",
                "--batch",
                "--signal=TERM",
                *_folded(each.job_id for each in fresh),
            ]
            self._lane.run(words, partial(self._signalled, fresh), _SIGNAL_SECONDS)
        return self._lane.busy

    def _signalled(self, tickets: list[Ticket], answer: Answer) -> None:
        for ticket in tickets:
            if answer.code and ticket in self._force_at:
                self._force_at[ticket] = 0

    def _rule_out(self, ticket: Ticket) -> bool:
        return self._tickets.rule_out(ticket, Interrupted(time.time(), ticket.tag, "cancelled"))


def _folded(ids: Iterable[str]) -> list[str]:
    """The tasks of an array as one word, which is one request to the controller."""
    tasks: dict[str, list[str]] = {}
    for job, _, task in (each.partition("_") for each in ids):
        tasks.setdefault(job, []).append(task)
    return [f"{job}_[{','.join(each)}]" if all(each) else job for job, each in tasks.items()]
