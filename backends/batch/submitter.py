"""When, and in what arrays, launches go to the submit command."""

import errno
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from dagman._backends.base.commands import Answer, CommandThread, RateLimit
from dagman._backends.batch.dialect import BatchRequest, BatchSubmission, CommandFailure
from dagman._backends.batch.launches import (
    COMMAND_SECONDS,
    BatchLaunch,
    BatchLaunches,
    News,
    State,
    cannot_write,
)
from dagman._backends.batch.spool import Batch
from dagman.backend import Refused
from dagman.common.back_off import back_off
from dagman.common.problems import printable

_LARGEST_ARRAY = 1000
_CALL_SECONDS, _CALL_BURST = 0.2, 20
_SLOW_SECONDS = 3
_FIRST_PAUSE_SECONDS = 0.5
# For so long a cluster may take no job of the user's, as maintenance can last days.
_CLOSED_SECONDS = 7 * 24 * 3600
_GATHER_SHARE = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_BEFORE_TAKEN = (State.UNSENT, State.SENDING, State.UNSURE)


@dataclass
class _QueueBackoff:
    """How one `BatchRequest.queue` has lately answered. Nothing tells how much room a limit leaves,
    so the size of arrays is halved at each refusal, and doubled at each success."""

    array_size: int = _LARGEST_ARRAY
    pauses: int = 0
    next_try_at: float = 0
    reason: str = ""  # for the pause
    has_worked: bool = False
    failing_since: float | None = None  # with errors that may never pass
    failed_at: float = 0
    retry_seconds: float = 0  # for the latest of them


class Submitter:
    def __init__(self, table: BatchLaunches, commands: CommandThread) -> None:
        self._table = table
        self._commands = commands
        self._pace = RateLimit(_CALL_SECONDS, _CALL_BURST)
        self._backoffs: dict[tuple[str, ...], _QueueBackoff] = {}
        self._sending: list[BatchLaunch] = []
        self._sending_since = 0.0

    def start_afresh(self) -> None:
        """The settings have changed, so earlier refusals say little."""
        self._backoffs = {
            queue: _QueueBackoff(has_worked=old.has_worked) for queue, old in self._backoffs.items()
        }

    def step(self, now: float) -> None:
        table = self._table
        if not self._commands.busy:
            if table.cluster and self._pace.allows(now) and (like := self._next(now)):
                self._pace.spend(now)
                self._send(like, now)
        elif now - self._sending_since > _SLOW_SECONDS:
            if all(entry.last for entry in self._sending):
                self._commands.finish(0)
            for entry in self._sending:
                if not entry.waiting:
                    table.explain(
                        entry, f"{table.submit_program} has not answered: {table.system} is busy, or full"
                    )

    def _backoff(self, request: BatchRequest) -> _QueueBackoff:
        return self._backoffs.get(request.queue) or self._backoffs.setdefault(request.queue, _QueueBackoff())

    def _next(self, now: float) -> list[BatchLaunch]:
        """The like launches among which is the one that should start first, in their order."""
        table = self._table
        groups: dict[tuple[BatchRequest, Batch | None], list[BatchLaunch]] = {}
        pending: Counter[BatchRequest] = Counter()
        for entry in table.live.values():
            if not entry.request or entry.is_cancelled:
                continue
            if entry.state is not State.UNSENT:
                pending[entry.request] += entry.state in (State.UNSURE, State.QUEUED)
            elif table.false_starts.get(entry.job_key, (0, 0))[1] > now:
                table.explain(entry, "it failed to start on a node, and is sent again shortly")
            elif (backoff := self._backoff(entry.request)).next_try_at > now:
                table.explain(entry, backoff.reason)
            else:
                groups.setdefault((entry.request, entry.batch), []).append(entry)
        # While many like jobs are queued, new ones lose nothing by gathering into a larger array.
        due = [
            sorted(like, key=lambda entry: entry.launch.order)
            for (request, batch), like in groups.items()
            if batch
            or len(like) >= pending[request] // _GATHER_SHARE
            or now - like[0].since > table.settings.poll_interval
        ]
        return min(due, key=lambda like: like[0].launch.order, default=[])

    def _send(self, like: list[BatchLaunch], now: float) -> None:
        table, request, batch = self._table, like[0].request, like[0].batch
        dialect, spool = table.dialect, table.spool
        assert request and table.cluster
        backoff = self._backoff(request)
        uses_arrays = table.settings.arrays and dialect.allows_arrays(spool.batches)
        like = like[: min(backoff.array_size, table.cluster.array_size) if uses_arrays else 1]
        try:
            batch = batch or spool.write(dialect, table.cluster, [each.task for each in like if each.task])
        except OSError as error:
            retry_seconds = table.settings.retry_seconds(backoff.has_worked)
            if error.errno not in _NO_ROOM and self._is_hopeless(backoff, retry_seconds):
                self._refuse(request, f"cannot write to {spool.batches}: {error.strerror}")
            else:
                self._pause(backoff, cannot_write(error), like)
            return
        for position, entry in enumerate(like, dialect.first_index):
            if not entry.batch:
                entry.batch, entry.position, entry.task = batch, position, None
        # Launches that were ruled out leave gaps in a batch. What follows a gap goes with the next call.
        like.sort(key=lambda entry: entry.position)
        like = [entry for position, entry in enumerate(like, like[0].position) if entry.position == position]
        for entry in like:
            entry.note(News.SUBMITTING)
            entry.sent_at = math.inf
        stem, indexes = f"{spool.batches}/{batch.name}", range(like[0].position, like[-1].position + 1)
        words = dialect.submit_command(
            BatchSubmission(
                request, f"{stem}.sh", stem, indexes, batch.is_array, _label(like), list(table.bad_nodes)
            )
        )
        self._sending, self._sending_since = like, now
        self._commands.run(words, partial(self._answered, request, batch, words), COMMAND_SECONDS)

    def _answered(self, request: BatchRequest, batch: Batch, words: Sequence[str], answer: Answer) -> None:
        like, self._sending = self._sending, []
        table, backoff, now = self._table, self._backoff(request), time.monotonic()
        table.touch()
        for entry in like:
            entry.sent_at = now
        job_id = table.dialect.job_id_in(answer.output)
        if answer.code == 0 and job_id:
            self._backoffs[request.queue] = _QueueBackoff(
                min(2 * backoff.array_size, _LARGEST_ARRAY), has_worked=True
            )
            table.is_queue_empty = False
            for entry in like:
                in_array = table.dialect.node.array_task_id.format(array=job_id, index=entry.position)
                entry.job_id, entry.seen_at = in_array if batch.is_array else job_id, now
                entry.note(News.TAKEN)
                table.explain(entry, "")
            return
        has_like_jobs = any(each.request == request and each.job_id for each in table.live.values())
        failure = table.dialect.failure_of(answer, len(like), has_like_jobs)
        if job_id and failure is not CommandFailure.OUTAGE:  # a script around the command can fail after it
            failure = CommandFailure.UNSURE
        for entry in like:
            entry.note(
                News.UNCLEAR if failure in (CommandFailure.OUTAGE, CommandFailure.UNSURE) else News.NOT_TAKEN
            )
        if not any(entry.state in _BEFORE_TAKEN and not entry.is_cancelled for entry in like):
            return
        is_limit = failure in (CommandFailure.FULL, CommandFailure.QUEUE_LIMIT)
        if is_limit:
            backoff.array_size = max(1, len(like) // 2)
            if len(like) > 1:
                return
        complaint, program = answer.complaint, table.submit_program
        if self._is_hopeless(backoff, self._retry_seconds(failure, backoff.has_worked)):
            what = (
                f"{table.system} refused it" if failure is CommandFailure.FINAL else f"{program} kept failing"
            )
            self._refuse(request, f"{what}: {complaint}. {table.dialect.advice_on_refusal(complaint, words)}")
        elif is_limit:
            self._pause(backoff, f"{table.system} takes no more jobs for now: {complaint}", like)
        else:
            self._pause(backoff, f"{program} failed, and will be tried again: {complaint}", like)

    def _retry_seconds(self, failure: CommandFailure, has_worked: bool) -> float:
        settings = self._table.settings
        if failure is CommandFailure.FINAL:
            return 0
        # The queue answers between two tries, so these may be a filter's words.
        if failure is CommandFailure.OUTAGE:
            return settings.retry_seconds(has_worked=True)
        if failure in (CommandFailure.UNSURE, CommandFailure.TROUBLE):
            return settings.retry_seconds(has_worked)
        if not self._table.is_queue_empty:
            return math.inf
        # A limit on the user's jobs that refuses a single one while the user has none will never let it in.
        return _CLOSED_SECONDS if failure is CommandFailure.FULL else settings.retry_seconds(has_worked=False)

    def _is_hopeless(self, backoff: _QueueBackoff, retry_seconds: float) -> bool:
        """Note one more error. Whether errors of its kind have gone on for too long."""
        now = time.monotonic()
        is_new_spell = now - backoff.failed_at > COMMAND_SECONDS + 2 * self._table.settings.poll_interval
        if backoff.failing_since is None or is_new_spell or retry_seconds != backoff.retry_seconds:
            backoff.failing_since = now
        backoff.failed_at, backoff.retry_seconds = now, retry_seconds
        return now - backoff.failing_since >= retry_seconds

    def _refuse(self, request: BatchRequest, reason: str) -> None:
        """With all like launches that the system has not taken, each of which would get the same answer."""
        like = [
            each
            for each in self._table.live.values()
            if each.request == request and each.state in _BEFORE_TAKEN
        ]
        self._table.rule_out(*(Refused(time.time(), each.tag, reason) for each in like))

    def _pause(self, backoff: _QueueBackoff, reason: str, like: list[BatchLaunch]) -> None:
        pause = back_off(_FIRST_PAUSE_SECONDS, backoff.pauses, self._table.settings.poll_interval)
        backoff.reason, backoff.next_try_at = reason, time.monotonic() + pause
        backoff.pauses += 1
        self._table.notice(reason)
        for entry in like:
            self._table.explain(entry, reason)


def _label(like: list[BatchLaunch]) -> str:
    others = len({entry.launch.node for entry in like}) - 1
    return printable(like[0].launch.node)[:100] + (f"+{others}" if others else "")
