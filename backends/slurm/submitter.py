"""When, and in what arrays, launches go to sbatch."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

from backends.slurm.commands import Answer, Lane, Pace, job_id_in
from backends.slurm.options import Request
from backends.slurm.spool import Batch
from backends.slurm.tickets import Stage, Ticket, Tickets, cannot_write
from backends.slurm.verdicts import Failure, failure_of
from dagman.backend import Refused
from dagman.problems import printable

_LARGEST_ARRAY = 1000
_CALL_SECONDS, _CALL_BURST = 0.2, 20
_SLOW_SECONDS = 3
_FIRST_PAUSE_SECONDS = 0.5
_GATHER_SHARE = 4


@dataclass
class _Gate:
    """How a partition, account and QOS have lately answered. Nothing tells how much room a limit leaves,
    so the size of arrays is halved at each refusal, and doubled at each success."""

    size: int = _LARGEST_ARRAY
    pause: float = _FIRST_PAUSE_SECONDS
    opens_at: float = 0
    reason: str = ""  # why it is shut


class Submitter:
    def __init__(self, tickets: Tickets, lane: Lane, longest_pause: float) -> None:
        self._tickets = tickets
        self._lane = lane
        self._longest_pause = longest_pause
        self._pace = Pace(_CALL_SECONDS, _CALL_BURST)
        self._gates: dict[tuple[str, ...], _Gate] = {}
        self._sending: list[Ticket] = []

    def step(self, now: float) -> None:
        if self._lane.busy:
            for ticket in self._sending:
                if now - ticket.since > _SLOW_SECONDS and not ticket.waiting:
                    self._tickets.tell_waiting(ticket, "sbatch has not answered: Slurm is busy, or full")
        elif self._tickets.cluster and self._pace.allows(now) and (like := self._next(now)):
            self._pace.spend(now)
            self._send(like, now)

    def _gate(self, request: Request) -> _Gate:
        return self._gates.get(request.queue) or self._gates.setdefault(request.queue, _Gate())

    def _next(self, now: float) -> list[Ticket]:
        """The like launches among which is the one that should start first, in their order."""
        groups: dict[tuple[Request, Batch | None], list[Ticket]] = {}
        pending: Counter[Request] = Counter()
        for ticket in self._tickets.live.values():
            if not ticket.request or ticket.begun_at is not None or ticket.cancelled_at is not None:
                continue
            if ticket.stage is not Stage.UNSENT:
                pending[ticket.request] += 1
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

    def _send(self, like: list[Ticket], now: float) -> None:
        request, cluster, spool = like[0].request, self._tickets.cluster, self._tickets.spool
        assert request and cluster
        gate = self._gate(request)
        like = like[: min(gate.size, cluster.array_size) if spool.allows_arrays else 1]
        try:
            batch = like[0].batch or spool.write(cluster.owner, [each.task for each in like if each.task])
        except OSError as error:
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
        self._lane.run(words, partial(self._answered, gate, is_array))

    def _answered(self, gate: _Gate, is_array: bool, answer: Answer) -> None:
        like, self._sending = self._sending, []
        tickets, now = self._tickets, time.monotonic()
        tickets.touch()
        if answer.code == 0 and (job_id := job_id_in(answer.output)):
            gate.size, gate.pause = min(2 * gate.size, _LARGEST_ARRAY), _FIRST_PAUSE_SECONDS
            for ticket in like:
                ticket.job_id = f"{job_id}_{ticket.position}" if is_array else job_id
                ticket.stage, ticket.since, ticket.seen_at = Stage.SENT, now, now
                tickets.tell_waiting(ticket, "")
                if ticket.tag not in tickets.live and not ticket.started:
                    tickets.strays.add(ticket.job_id)
            return
        failure = failure_of(answer, len(like))
        like = [ticket for ticket in like if ticket.tag in tickets.live]
        for ticket in like:
            # Only squeue can say more of one that an earlier, unsure call has started.
            is_unsure = failure is Failure.UNSURE or ticket.begun_at is not None
            ticket.stage, ticket.since = Stage.UNSURE if is_unsure else Stage.UNSENT, now
        if failure is Failure.FINAL:
            hint = "Check the job's requests, and the Slurm settings in dagman.toml."
            for ticket in like:
                tickets.rule_out(
                    ticket, Refused(time.time(), ticket.tag, f"Slurm refused it: {answer.complaint}. {hint}")
                )
        elif failure is Failure.UNSURE:
            self._shut(gate, f"sbatch failed, and will be tried again: {answer.complaint}", like)
        else:
            gate.size = max(1, len(like) // 2)
            if len(like) <= 1:
                self._shut(gate, f"Slurm takes no more jobs for now: {answer.complaint}", like)

    def _shut(self, gate: _Gate, reason: str, like: list[Ticket]) -> None:
        gate.reason, gate.opens_at = reason, time.monotonic() + min(gate.pause, self._longest_pause)
        gate.pause = min(2 * gate.pause, self._longest_pause)
        self._tickets.notice(reason)
        for ticket in like:
            self._tickets.tell_waiting(ticket, reason)


def _job_name(like: list[Ticket]) -> str:
    others = len({ticket.launch.node for ticket in like}) - 1
    return printable(like[0].launch.node)[:100] + (f"+{others}" if others else "")


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = (number for number in numbers if number - 1 not in present)
    lasts = (number for number in numbers if number + 1 not in present)
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
