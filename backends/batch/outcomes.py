"""Deciding a launch's last event, from the worker's result, the job's log and the batch system's word."""

import math
import time

from dagman._backends.base.launches import LastEvent
from dagman._backends.batch.dialect import QueueState
from dagman._backends.batch.launches import BatchLaunch, BatchLaunches, State
from dagman._backends.worker.batch.node import EndCause, logged_cause
from dagman._backends.worker.batch.single import MEMORY_KILL
from dagman.backend import MEMORY_SUBCODE, Ended, HoldCode, Interrupted, Refused, Stopped
from dagman.common.problems import printable

_FRESH_SECONDS = 300  # a job that was seen more lately than this has not just been forgotten
_MOST_BAD_NODES = 20
_SETUP_SECONDS = 60  # of its time limit, a job may have spent this much before its start record
_SAME_SECONDS = 5
_ALLOCATION_SECONDS = 3  # for the last processes of a killed allocation to die
_FALSE_START_POLLS = (0, 1, 4)  # so many intervals pass before each further try to start a job
_EVICTIONS = {
    EndCause.PREEMPTED: "{system} preempted {job}",
    EndCause.NODE_FAIL: "the node of {system}'s {job} failed",
    EndCause.BOOT_FAIL: "the node for {system}'s {job} did not boot",
    EndCause.REQUEUED: "{system} requeued {job}",
    EndCause.WARNED: "{system} was about to suspend or end {job}",
}


class Outcomes:
    def __init__(self, table: BatchLaunches) -> None:
        self._table = table

    def settle(self, entry: BatchLaunch, now: float, is_system_silent: bool) -> None:
        """Give the launch its last event, if enough is known."""
        table = self._table
        has_waited_for_files = now - entry.since >= self._file_wait(entry)
        if entry.last:
            if entry.state is State.GONE:
                table.conclude(entry.last._replace(time=time.time()))
        elif last := self._by_result_alone(entry):
            table.conclude(last)
        elif entry.state is State.REPORTED and is_system_silent and has_waited_for_files:
            # By now the job's log shows all that the system has to say.
            table.conclude(self._after_start(entry))
        elif entry.state is State.DROPPED:
            table.rule_out(self._never_begun(entry, now))
        elif entry.state is State.OVER and (entry.result or has_waited_for_files):
            table.conclude_once_gone(entry, self._after_start(entry))
        elif entry.state is State.OVER:
            table.explain(entry, f"it is over in {table.system}, and its result is not yet visible here")

    def _file_wait(self, entry: BatchLaunch) -> float:
        """An allocation's jobs wait for its end, and their own ends are in a file that needs no look-up in a folder,
        which is what NFS keeps longest. One that is merely missing from the queue may still run."""
        seconds = self._table.settings.file_wait
        is_allocation_over = entry.launch.cluster < 0 and entry.fate is not None
        return min(seconds, _ALLOCATION_SECONDS) if is_allocation_over else seconds

    def _by_result_alone(self, entry: BatchLaunch) -> LastEvent | None:
        """The last event, where the worker's result settles it. Most failures may be the system's doing."""
        result = entry.result
        if result and is_success(result):
            return None if self._may_hide_a_kill(entry) else result
        if isinstance(result, Stopped) and result.reason == MEMORY_KILL:
            return self._by_cause(entry, EndCause.OUT_OF_MEMORY)
        return self._after_start(entry) if result and entry.is_cancelled else None

    def _may_hide_a_kill(self, entry: BatchLaunch) -> bool:
        """Whether the system may know of a kill that the node did not see."""
        cluster, evidence = self._table.cluster, entry.evidence
        if not cluster or not evidence.log_was_clean or evidence.has_doubts:
            return True
        return cluster.preempts or (cluster.has_control_groups and not evidence.counts_memory_kills)

    def _after_start(self, entry: BatchLaunch) -> LastEvent:
        result, log = entry.result, self._log(entry)
        cause = (
            EndCause.NONE if self._is_unharmed(entry, log) else self._table.dialect.cause_of(entry.fate, log)
        )
        by_system = self._by_cause(
            entry, EndCause.TIMEOUT if self._has_met_hidden_limit(entry, cause) else cause
        )
        if entry.is_cancelled and (by_system or not isinstance(result, Ended | Stopped)):
            return Interrupted(time.time(), entry.tag, "cancelled")
        if last := by_system or result:
            return last
        state = f"ended as {entry.fate.state}" if entry.fate else "is gone"
        reason = f"{self._table.system}'s {_job_name(entry)} {state}, and left no result{_last_words(log)}"
        return Interrupted(time.time(), entry.tag, "lost", reason)

    def _has_met_hidden_limit(self, entry: BatchLaunch, cause: EndCause) -> bool:
        table, launch = self._table, entry.launch
        if not (table.dialect.hides_time_limits and entry.started and entry.result):
            return False
        seconds = entry.result.time - entry.started.time
        if cause is EndCause.WARNED:  # a suspension would hardly come twice at the same age
            before, table.warned_after[entry.job_key] = (
                table.warned_after.get(entry.job_key, -math.inf),
                seconds,
            )
            return abs(seconds - before) < _SAME_SECONDS
        asked = table.settings.asked(launch.job, launch.category).get("time", math.inf)
        limit = float(entry.time_limit) if entry.time_limit.isdecimal() else asked
        return cause is EndCause.CANCELLED and seconds >= limit - min(_SETUP_SECONDS, limit / 2)

    def _is_unharmed(self, entry: BatchLaunch, log: str) -> bool:
        """Whether the program ended by itself, whatever the log says of a cancel: that came later, or was another
        job's. A cancel is logged before its signal is sent, but a kill for memory only at the job's end."""
        ended_first = isinstance(entry.result, Ended) and entry.evidence.log_was_clean
        if not ended_first or logged_cause(self._table.dialect.node, log) in (
            EndCause.NONE,
            EndCause.OUT_OF_MEMORY,
        ):
            return False
        return not entry.evidence.has_doubts or self._has_succeeded(entry)

    def _has_succeeded(self, entry: BatchLaunch) -> bool:
        return entry.fate is not None and self._table.dialect.state_of(entry.fate) is QueueState.SUCCEEDED

    def _by_cause(self, entry: BatchLaunch, cause: EndCause) -> LastEvent | None:
        """The last event of a launch that the system brought to its end. None if it did not."""
        now, tag, result, launch, job = time.time(), entry.tag, entry.result, entry.launch, _job_name(entry)
        dialect, system = self._table.dialect, self._table.system
        peak, stderr = (
            (result.peak_memory_kib, result.stderr) if isinstance(result, Ended | Stopped) else (0, "")
        )
        if cause is EndCause.OUT_OF_MEMORY:
            instead, asked = (
                dialect.advice_on_memory(launch.job, launch.category),
                launch.job.resources.memory_mib,
            )
            amount = f"the {asked:,} MiB that it asked for" if asked and not instead else "it was given"
            killed = f"{system} killed a process of {job} for using more memory than {amount}"
            reason = f"{killed}. {instead or 'Raise request_memory.'}"
            return Stopped(now, tag, HoldCode.OUT_OF_RESOURCES, reason, MEMORY_SUBCODE, peak, stderr)
        if cause is EndCause.TIMEOUT:
            limit = f" of {entry.fate.time_limit}" if entry.fate and entry.fate.time_limit else ""
            ended = f"{system} ended {job} at its time limit{limit}"
            if launch.job.supervision.checkpoint_exit_code is not None:
                if entry.checkpointed:
                    return Interrupted(now, tag, "evicted", f"{ended}, and it goes on from its checkpoint")
                ended += ", before it had made a new checkpoint"
            reason = f"{ended}. {dialect.advice_on_time(launch.job, launch.category)}"
            return Stopped(now, tag, HoldCode.JOB_DURATION, reason, 0, peak, stderr)
        if cause is EndCause.DEADLINE:
            return Stopped(
                now, tag, HoldCode.JOB_DURATION, f"{system}'s {job} missed its deadline. Give a later one."
            )
        if cause in _EVICTIONS:
            return Interrupted(now, tag, "evicted", _EVICTIONS[cause].format(system=system, job=job))
        if cause is EndCause.CANCELLED:  # which removes it, as condor_rm does under DAGMan
            by_whom = f"with {self._table.cancel_program}, by you or an administrator"
            doubt = (
                ", unless it met a time limit that its node did not log" if dialect.hides_time_limits else ""
            )
            return Refused(now, tag, f"{system}'s {job} was cancelled {by_whom}{doubt}")
        return None

    def _never_begun(self, entry: BatchLaunch, now: float) -> LastEvent:
        table, tag, fate, log = self._table, entry.tag, entry.fate, self._log(entry)
        job = f"{table.system}'s {_job_name(entry)}"
        if entry.is_cancelled:
            return Interrupted(time.time(), tag, "cancelled")
        if last := self._by_cause(entry, table.dialect.cause_of(fate, log)):
            return last
        if self._has_succeeded(entry) and not entry.request:  # a power cut has taken its records
            return Interrupted(time.time(), tag, "lost", f"{job} has ended, and left no record")
        if not fate and not log:
            if now - entry.seen_at > _FRESH_SECONDS:
                return Interrupted(
                    time.time(), tag, "unsent", f"{table.system} does not know it, and it never began"
                )
            # A job that is cancelled while it is queued may leave no trace.
            return Refused(
                time.time(), tag, f"{job} left the queue before it began, as after {table.cancel_program}"
            )
        failed = f"{job} failed before the program could start{_last_words(log)}"
        # The start record is on the disk before the program starts, so it is certain never to have begun.
        if (fate and self._set_aside(entry, fate.nodes, failed)) or self._may_try_again(entry, log, now):
            return Interrupted(time.time(), tag, "unsent", failed)
        advice = "The compute nodes must see the DAG's folder; check also python and setup in dagman.toml."
        return Stopped(time.time(), tag, HoldCode.CANNOT_START, f"{failed}. {advice}")

    def _may_try_again(self, entry: BatchLaunch, log: str, now: float) -> bool:
        """A file server that was away must not fail a node. But where no job has started yet, an error in the log
        most likely comes from the settings."""
        tries, _ = self._table.false_starts.pop(entry.job_key, (0, 0))
        is_first_error = bool(log) and not self._table.good_nodes and entry.request is not None
        if is_first_error or tries == len(_FALSE_START_POLLS):
            return False
        pause = _FALSE_START_POLLS[tries] * self._table.settings.poll_interval
        self._table.false_starts[entry.job_key] = tries + 1, now + pause
        return True

    def _set_aside(self, entry: BatchLaunch, node: str, failed: str) -> bool:
        """Whether to blame the node, and try elsewhere: so it is if jobs have started on others, and not there."""
        good, bad = self._table.good_nodes, self._table.bad_nodes
        if node in bad:
            return entry.sent_at < bad[node]  # or else the user's own options send it there
        if not node or not good or node in good or len(bad) >= _MOST_BAD_NODES:
            return False
        bad[node] = time.monotonic()
        self._table.notice(f"{failed}. Further jobs keep off {printable(node)}.")
        return True

    def _log(self, entry: BatchLaunch) -> str:
        assert entry.batch
        return self._table.spool.log(entry.batch, entry.position)


def is_success(result: LastEvent | None) -> bool:
    return isinstance(result, Ended) and result.code == 0


def _job_name(entry: BatchLaunch) -> str:
    number = entry.job_id or (entry.started.backend_id if entry.started else "")
    node = (entry.fate and entry.fate.nodes) or (entry.started and entry.started.host)
    return printable(f"job {number}".strip() + (f" on {node}" if node else ""))


def _last_words(log: str) -> str:
    return f": {printable(log.splitlines()[-1][:300].rstrip('.'))}" if log else ""
