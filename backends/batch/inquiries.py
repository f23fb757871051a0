"""Asking why a job waits, for a system whose queue does not say whether it can ever start."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from dagman._backends.base.commands import Answer, CommandThread
from dagman._backends.batch.dialect import Inquiry, QueueRow
from dagman._backends.batch.launches import COMMAND_SECONDS, BatchLaunch, BatchLaunches

# For so many poll intervals an answer holds for all jobs with the same request.
_POLLS_IF_IT_CAN_START, _POLLS_IF_NOT = 120, 10


@dataclass(slots=True)
class _Verdict:
    trouble: str | None = None
    holds_until: float = math.inf  # for ever, while the inquiry goes on


class Inquiries:
    """One at a time, and one for all jobs with the same request."""

    def __init__(self, table: BatchLaunches, commands: CommandThread) -> None:
        self._table, self._commands = table, commands
        self._verdicts: dict[Hashable, _Verdict] = {}

    def trouble_of(self, entry: BatchLaunch, row: QueueRow) -> str | None:
        """As far as it is known of this queued job. If it is not, and the job has waited, the system is asked."""
        now, key = time.monotonic(), entry.request or row.number
        verdict = self._verdicts.get(key)
        has_waited = now - entry.since >= self._table.settings.poll_interval
        is_due = has_waited and not self._commands.busy and (not verdict or now >= verdict.holds_until)
        if is_due and (inquiry := self._table.dialect.inquiry(row)):
            self._verdicts = {key: each for key, each in self._verdicts.items() if now < each.holds_until}
            verdict = self._verdicts[key] = _Verdict()
            self._go_on(inquiry, verdict, None)
        return verdict.trouble if verdict and now < verdict.holds_until else None

    def _go_on(self, inquiry: Inquiry, verdict: _Verdict, answer: Answer | None) -> None:
        try:
            words = next(inquiry) if answer is None else inquiry.send(answer)
        except StopIteration as end:
            polls = _POLLS_IF_NOT if end.value else _POLLS_IF_IT_CAN_START
            verdict.trouble = end.value
            verdict.holds_until = time.monotonic() + polls * self._table.settings.poll_interval
        else:
            self._commands.run(words, partial(self._go_on, inquiry, verdict), COMMAND_SECONDS)
