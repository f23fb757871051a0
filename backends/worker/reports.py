"""What the worker tells about a task. Each report has the fields of its event in `dagman.backend`.

On the wire and in records a report is the JSON list `[kind, time, tag, ...]`.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence, Union


class StartedReport(NamedTuple):
    time: float
    tag: str
    host: str = ""
    backend_id: str = ""  # in a pool, the id of the program's process and of its group


class EndedReport(NamedTuple):
    time: float
    tag: str
    code: int
    cpu_seconds: float = 0.0
    peak_memory_kib: int = 0
    bytes_moved: int = 0
    reason: str = ""
    stderr: str = ""


class StoppedReport(NamedTuple):
    time: float
    tag: str
    code: int
    reason: str
    subcode: int = 0
    peak_memory_kib: int = 0
    stderr: str = ""


class InterruptedReport(NamedTuple):
    time: float
    tag: str
    how: str
    reason: str = ""


class RefusedReport(NamedTuple):
    time: float
    tag: str
    reason: str


class WaitingReport(NamedTuple):
    time: float
    tag: str
    reason: str


class ProgressReport(NamedTuple):
    time: float
    tag: str
    memory_kib: int
    cpu_seconds: float


class CheckpointedReport(NamedTuple):
    time: float
    tag: str


class UnknownReport(NamedTuple):
    """A pool's answer to `adopt` for a task that never reached it. It has no event."""

    time: float
    tag: str


LastReport = Union[EndedReport, StoppedReport, InterruptedReport, RefusedReport]
Report = Union[LastReport, StartedReport, WaitingReport, ProgressReport, CheckpointedReport, UnknownReport]

#: For `isinstance`. Each task gets exactly one report of these classes.
LAST = (EndedReport, StoppedReport, InterruptedReport, RefusedReport)
CLASS_OF_KIND: dict[str, Callable[..., Report]] = {
    "started": StartedReport,
    "ended": EndedReport,
    "stopped": StoppedReport,
    "interrupted": InterruptedReport,
    "refused": RefusedReport,
    "waiting": WaitingReport,
    "progress": ProgressReport,
    "checkpointed": CheckpointedReport,
    "unknown": UnknownReport,
}
KIND_OF_CLASS = {report_class: kind for kind, report_class in CLASS_OF_KIND.items()}


def to_message(report: Report) -> tuple[Any, ...]:
    return (KIND_OF_CLASS[type(report)], *report)


def from_message(message: Sequence[Any]) -> Report:
    """Raises LookupError or TypeError for a list that is no report."""
    return CLASS_OF_KIND[message[0]](*message[1:])
