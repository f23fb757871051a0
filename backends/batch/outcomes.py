"""Deciding a launch's last event, from the worker's result, the job's log and Slurm's word."""

import time

from dagman._backends.batch.launches import BatchLaunch, BatchLaunches, Last
from dagman._backends.batch.slurm import verdicts
from dagman._backends.worker.batch.single import MEMORY_KILL
from dagman.backend import Ended, HoldCode, Interrupted, Refused, Stopped
from dagman.common.problems import printable

_FRESH_SECONDS = 300  # Slurm's usual MinJobAge: a job seen more lately than this cannot have been forgotten
_MOST_BAD_NODES = 20
_FALSE_START_POLLS = (0, 1, 4)  # so many intervals pass before each further try to start a job


class Outcomes:
    def __init__(self, tickets: BatchLaunches) -> None:
        self._tickets = tickets

    def settle(self, ticket: BatchLaunch, now: float, is_slurm_silent: bool) -> None:
        """Give the launch its last event, if enough is known."""
        result, tickets = ticket.result, self._tickets
        if last := ticket.last:
            tickets.conclude_once_gone(ticket, last)
        elif last := self._without_slurms_word(ticket):
            tickets.conclude(ticket, last)
        elif ticket.over_at is None:
            # By now the job's log shows all that Slurm has to say.
            if result and is_slurm_silent and now - ticket.result_at > self._tickets.settings.file_wait:
                tickets.conclude(ticket, self._after_start(ticket))
        elif ticket.begun_at is None:
            tickets.rule_out(ticket, self._never_begun(ticket, now))
        elif result or now - ticket.over_at >= self._tickets.settings.file_wait:
            tickets.conclude_once_gone(ticket, self._after_start(ticket))
        else:
            tickets.tell_waiting(ticket, "it is over in Slurm, and its result is not yet visible here")

    def _without_slurms_word(self, ticket: BatchLaunch) -> Last | None:
        """The last event, where the worker's result settles it. Most failures may be Slurm's doing."""
        result = ticket.result
        if result and is_success(result):
            return None if verdicts.needs_slurms_word(ticket.evidence, self._tickets.cluster) else result
        if isinstance(result, Stopped) and result.reason == MEMORY_KILL:
            return verdicts.by_cause(ticket, "OUT_OF_MEMORY", self._tickets.settings)
        return self._after_start(ticket) if result and ticket.cancelled_at is not None else None

    def _after_start(self, ticket: BatchLaunch) -> Last:
        result, log = ticket.result, self._log(ticket)
        cause = "" if verdicts.is_unharmed(ticket, log) else verdicts.cause_of(ticket.fate, log)
        by_slurm = verdicts.by_cause(ticket, cause, self._tickets.settings)
        if ticket.cancelled_at is not None and (by_slurm or not isinstance(result, Ended | Stopped)):
            return _cancelled(ticket)
        if last := by_slurm or result:
            return last
        state = f"ended as {ticket.fate.state}" if ticket.fate else "is gone"
        reason = f"Slurm's {verdicts.job_name(ticket)} {state}, and left no result{_last_words(log)}"
        return Interrupted(time.time(), ticket.tag, "lost", reason)

    def _never_begun(self, ticket: BatchLaunch, now: float) -> Last:
        tag, fate, log, job = ticket.tag, ticket.fate, self._log(ticket), verdicts.job_name(ticket)
        if ticket.cancelled_at is not None:
            return _cancelled(ticket)
        if last := verdicts.by_cause(ticket, verdicts.cause_of(fate, log), self._tickets.settings):
            return last
        if fate and fate.state == "COMPLETED" and not ticket.request:  # a power cut has taken its records
            return Interrupted(time.time(), tag, "lost", f"Slurm's {job} has ended, and left no record")
        if not fate and not log:
            if ticket.seen_at is None or now - ticket.seen_at > _FRESH_SECONDS:
                return Interrupted(time.time(), tag, "unsent", "Slurm does not know it, and it never began")
            # Slurm keeps no trace of an array's task that is cancelled while it is queued.
            return Refused(
                time.time(), tag, f"Slurm's {job} left the queue before it began, as after scancel"
            )
        failed = f"Slurm's {job} failed before the program could start{_last_words(log)}"
        # The start record is on the disk before the program starts, so it is certain never to have begun.
        if (fate and self._set_aside(ticket, fate.nodes, failed)) or self._may_try_again(ticket, log, now):
            return Interrupted(time.time(), tag, "unsent", failed)
        advice = "The compute nodes must see the DAG's folder; check also python and setup in dagman.toml."
        return Stopped(time.time(), tag, HoldCode.CANNOT_START, f"{failed}. {advice}")

    def _may_try_again(self, ticket: BatchLaunch, log: str, now: float) -> bool:
        """A file server that was away must not fail a node. But where no job has started yet, an error in the log
        most likely comes from the settings."""
        tries, _ = self._tickets.false_starts.pop(ticket.job_key, (0, 0))
        is_first_error = bool(log) and not self._tickets.good_nodes and ticket.request is not None
        if is_first_error or tries == len(_FALSE_START_POLLS):
            return False
        pause = _FALSE_START_POLLS[tries] * self._tickets.settings.poll_interval
        self._tickets.false_starts[ticket.job_key] = tries + 1, now + pause
        return True

    def _set_aside(self, ticket: BatchLaunch, node: str, failed: str) -> bool:
        """Whether to blame the node, and try elsewhere: so it is if jobs have started on others, and not there."""
        bad = self._tickets.bad_nodes
        if node in bad:
            return ticket.since < bad[node]  # or else the user's own options send it there
        if (
            not node
            or not self._tickets.good_nodes
            or node in self._tickets.good_nodes
            or len(bad) >= _MOST_BAD_NODES
        ):
            return False
        bad[node] = time.monotonic()
        self._tickets.notice(f"{failed}. Further jobs keep off {printable(node)}.")
        return True

    def _log(self, ticket: BatchLaunch) -> str:
        assert ticket.batch
        return self._tickets.spool.log(ticket.batch, ticket.position)


def is_success(result: Last) -> bool:
    return isinstance(result, Ended) and result.code == 0


def _cancelled(ticket: BatchLaunch) -> Interrupted:
    return Interrupted(time.time(), ticket.tag, "cancelled")


def _last_words(log: str) -> str:
    return f": {printable(log.splitlines()[-1][:300].rstrip('.'))}" if log else ""
