"""When, and in what arrays, launches go to sbatch."""

import errno
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

from dagman._backends.batch.launches import BatchLaunch, BatchLaunches, Stage, cannot_write
from dagman._backends.batch.slurm import refusals
from dagman._backends.batch.slurm.options import BatchRequest
from dagman._backends.batch.slurm.refusals import CommandFailure
from dagman._backends.batch.slurm.replies import TIMEOUT_SECONDS, Answer, CommandThread, RateLimit, job_id_in
from dagman._backends.batch.spool import Batch
from dagman.backend import Refused
from dagman.common.problems import printable

_LARGEST_ARRAY = 1000
_CALL_SECONDS, _CALL_BURST = 0.2, 20
_SLOW_SECONDS = 3
_FIRST_PAUSE_SECONDS = 0.5
_GATHER_SHARE = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@dataclass
class _Gate:
    """How a partition, account and QOS have lately answered. Nothing tells how much room a limit leaves,
    so the size of arrays is halved at each refusal, and doubled at each success."""

    size: int = _LARGEST_ARRAY
    pause: float = _FIRST_PAUSE_SECONDS
    opens_at: float = 0
    reason: str = ""  # why it is shut
    has_worked: bool = False
    failing_since: float | None = None  # with errors that may never pass
    failed_at: float = 0
    patience: float = 0  # for the latest of them


class Submitter:
    def __init__(self, tickets: BatchLaunches, lane: CommandThread) -> None:
        self._tickets = tickets
        self._lane = lane
        self._pace = RateLimit(_CALL_SECONDS, _CALL_BURST)
        self._gates: dict[tuple[str, ...], _Gate] = {}
        self._sending: list[BatchLaunch] = []

    @property
    def _longest_pause(self) -> float:
        return self._tickets.settings.poll_interval

    def start_afresh(self) -> None:
        """The settings have changed, so earlier refusals say little."""
        self._gates = {queue: _Gate(has_worked=gate.has_worked) for queue, gate in self._gates.items()}

    def step(self, now: float) -> None:
        if self._lane.busy:
            if all(ticket.last and now - ticket.since > _SLOW_SECONDS for ticket in self._sending):
                self._lane.interrupt()
            for ticket in self._sending:
                if now - ticket.since > _SLOW_SECONDS and not ticket.waiting:
                    self._tickets.tell_waiting(ticket, "sbatch has not answered: Slurm is busy, or full")
        elif self._tickets.cluster and self._pace.allows(now) and (like := self._next(now)):
            self._pace.spend(now)
            self._send(like, now)

    def _gate(self, request: BatchRequest) -> _Gate:
        return self._gates.get(request.queue) or self._gates.setdefault(request.queue, _Gate())

    def _next(self, now: float) -> list[BatchLaunch]:
        """The like launches among which is the one that should start first, in their order."""
        groups: dict[tuple[BatchRequest, Batch | None], list[BatchLaunch]] = {}
        pending: Counter[BatchRequest] = Counter()
        for ticket in self._tickets.live.values():
            if not _may_be_sent(ticket):
                continue
            assert ticket.request
            if ticket.stage is not Stage.UNSENT:
                pending[ticket.request] += 1
            elif self._tickets.false_starts.get(ticket.job_key, (0, 0))[1] > now:
                self._tickets.tell_waiting(ticket, "it failed to start on a node, and is sent again shortly")
            elif (gate := self._gate(ticket.request)).opens_at > now:
                self._tickets.tell_waiting(ticket, gate.reason)
            else:
                groups.setdefault((ticket.request, ticket.batch), []).append(ticket)
        # While many like jobs are queued in Slurm, new ones lose nothing by gathering into a larger array.
        due = [
            sorted(like, key=lambda ticket: ticket.launch.order)
            for (request, batch), like in groups.items()
            if batch
            or len(like) >= pending[request] // _GATHER_SHARE
            or now - like[0].since > self._longest_pause
        ]
        return min(due, key=lambda like: like[0].launch.order, default=[])

    def _send(self, like: list[BatchLaunch], now: float) -> None:
        request, cluster, spool = like[0].request, self._tickets.cluster, self._tickets.spool
        assert request and cluster
        gate = self._gate(request)
        like = like[
            : min(gate.size, cluster.array_size) if spool.allows_arrays and spool.settings.arrays else 1
        ]
        try:
            batch = like[0].batch or spool.write(cluster.owner, [each.task for each in like if each.task])
        except OSError as error:
            if error.errno not in _NO_ROOM and self._is_hopeless(gate, self._patience(gate.has_worked), now):
                self._refuse(request, f"cannot write to {spool.batches}: {error.strerror}")
            else:
                self._shut(gate, cannot_write(error), like)
            return
        for position, ticket in enumerate(like):
            if not ticket.batch:
                ticket.batch, ticket.position, ticket.task = batch, position, None
            ticket.stage, ticket.since = Stage.SENDING, now
        is_array = len(batch.tags) > 1
        avoided = self._tickets.bad_nodes
        # Of two options the later wins: the user's follow our defaults, and precede what we rely on.
        words = [
            "sbatch",
            f"--job-name={_job_name(like)}",
            *([f"--exclude={','.join(avoided)}"] if avoided else []),
            *request.queue,
            *request.rest,
            "--open-mode=append",
            "--parsable",
            "--no-requeue",  # the manager is the only one to run a job again
            f"--chdir={spool.batches}",
            f"--output={spool.log_pattern(batch)}",
            *([f"--array={_ranges(sorted(ticket.position for ticket in like))}"] if is_array else []),
            str(spool.script(batch)),
        ]
        self._sending = like
        self._lane.run(words, partial(self._answered, request, words))

    def _answered(self, request: BatchRequest, words: list[str], answer: Answer) -> None:
        like, self._sending = self._sending, []
        tickets, gate, now = self._tickets, self._gate(request), time.monotonic()
        tickets.touch()
        job_id = job_id_in(answer.output)
        if answer.code == 0 and job_id:
            gate.size, gate.pause = min(2 * gate.size, _LARGEST_ARRAY), _FIRST_PAUSE_SECONDS
            gate.has_worked, gate.failing_since, tickets.is_queue_empty = True, None, False
            for ticket in like:
                assert ticket.batch
                ticket.job_id = f"{job_id}_{ticket.position}" if len(ticket.batch.tags) > 1 else job_id
                ticket.stage, ticket.since, ticket.seen_at = Stage.SENT, now, now
                tickets.tell_waiting(ticket, "")
            return
        has_like_jobs = any(each.request == request and each.job_id for each in tickets.live.values())
        failure = refusals.failure_of(answer, len(like), has_like_jobs)
        if job_id and failure is not CommandFailure.OUTAGE:  # a script around sbatch can fail after it
            failure = CommandFailure.UNSURE
        for ticket in like:
            # Only squeue can say more of one that an earlier, unsure call has started.
            is_unsure = (
                failure in (CommandFailure.OUTAGE, CommandFailure.UNSURE) or ticket.begun_at is not None
            )
            ticket.stage, ticket.since = Stage.UNSURE if is_unsure else Stage.UNSENT, now
        if any(map(_may_be_sent, like)):
            self._failed(request, words, like, failure, answer.complaint)

    def _failed(
        self,
        request: BatchRequest,
        words: list[str],
        like: list[BatchLaunch],
        failure: CommandFailure,
        complaint: str,
    ) -> None:
        tickets, gate, now = self._tickets, self._gate(request), time.monotonic()
        is_limit = failure in (CommandFailure.FULL, CommandFailure.QUEUE_LIMIT)
        if is_limit:
            gate.size = max(1, len(like) // 2)
            if len(like) > 1:
                return
        # A limit on the user's jobs that refuses a single one while the user has none will never let it in.
        if failure is CommandFailure.QUEUE_LIMIT and tickets.is_queue_empty:
            is_final = self._is_hopeless(gate, self._patience(has_worked=False), now)
        elif failure in (CommandFailure.UNSURE, CommandFailure.TROUBLE):
            is_final = self._is_hopeless(gate, self._patience(gate.has_worked), now)
        elif (
            failure is CommandFailure.OUTAGE
        ):  # squeue answers between two tries, so these may be a filter's words
            is_final = self._is_hopeless(gate, self._patience(has_worked=True), now)
        elif failure is CommandFailure.FULL and tickets.is_queue_empty:
            is_final = self._is_hopeless(gate, refusals.CLOSED_PATIENCE_SECONDS, now)
        else:
            is_final, gate.failing_since = failure is CommandFailure.FINAL, None
        if is_final:
            advice = refusals.advice(complaint, words, tickets.settings.table)
            what = "Slurm refused it" if failure is CommandFailure.FINAL else "sbatch kept failing"
            self._refuse(request, f"{what}: {complaint}. {advice}")
        elif is_limit:
            self._shut(gate, f"Slurm takes no more jobs for now: {complaint}", like)
        else:
            self._shut(gate, f"sbatch failed, and will be tried again: {complaint}", like)

    def _patience(self, has_worked: bool) -> float:
        return refusals.patience(self._longest_pause, has_worked)

    def _is_hopeless(self, gate: _Gate, patience: float, now: float) -> bool:
        """Note one more error that may never pass. Whether such errors have gone on for too long."""
        is_new_spell = now - gate.failed_at > TIMEOUT_SECONDS + 2 * self._longest_pause
        if gate.failing_since is None or is_new_spell or patience != gate.patience:
            gate.failing_since = now
        gate.failed_at, gate.patience = now, patience
        return now - gate.failing_since >= patience

    def _refuse(self, request: BatchRequest, reason: str) -> None:
        """With all like launches that Slurm has not taken, each of which would get the same answer."""
        for ticket in list(self._tickets.live.values()):
            if ticket.request == request and ticket.stage is not Stage.SENT:
                self._tickets.rule_out(ticket, Refused(time.time(), ticket.tag, reason))

    def _shut(self, gate: _Gate, reason: str, like: list[BatchLaunch]) -> None:
        gate.reason, gate.opens_at = reason, time.monotonic() + min(gate.pause, self._longest_pause)
        gate.pause = min(2 * gate.pause, self._longest_pause)
        self._tickets.notice(reason)
        for ticket in like:
            self._tickets.tell_waiting(ticket, reason)


def _may_be_sent(ticket: BatchLaunch) -> bool:
    return (
        bool(ticket.request) and not ticket.last and ticket.begun_at is None and ticket.cancelled_at is None
    )


def _job_name(like: list[BatchLaunch]) -> str:
    others = len({ticket.launch.node for ticket in like}) - 1
    return printable(like[0].launch.node)[:100] + (f"+{others}" if others else "")


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = (number for number in numbers if number - 1 not in present)
    lasts = (number for number in numbers if number + 1 not in present)
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
