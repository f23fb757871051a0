"""What the worker tells about a task. Each report has the fields of its event in `dagman.backend`.

On the wire and in records a report is the JSON list `[kind, time, tag, ...]`.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence, Union

NOT_FREE = "the machine is not free: "  # begins the reason of a job that gives way to its owner
_MESSAGES_KEPT = 10_000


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
    links_read: Mapping[str, Sequence[Any]] | None = None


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


class SuspendedReport(NamedTuple):
    time: float
    tag: str
    reason: str
    seconds: float = 0.0


class ChirpedReport(NamedTuple):
    time: float
    tag: str
    updates: int
    attributes: Mapping[str, str]
    messages: Sequence[tuple[int, str]]

    def after(self, earlier: ChirpedReport | None) -> ChirpedReport:
        """One report for both, for a manager that may have heard neither."""
        if not earlier:
            return self
        changed = {name.lower() for name in self.attributes}
        kept = {name: text for name, text in earlier.attributes.items() if name.lower() not in changed}
        messages = [*earlier.messages, *self.messages][-max(_MESSAGES_KEPT, len(self.messages)) :]
        return self._replace(attributes={**kept, **self.attributes}, messages=messages)


class UnknownReport(NamedTuple):
    """A pool's answer to `adopt` for a task that never reached it. It has no event."""

    time: float
    tag: str


class LendingReport(NamedTuple):
    """The state of a lent host. It concerns no task, so its tag is empty."""

    time: float
    tag: str
    reason: str  # why it is not free
    is_fault: bool  # somebody may have to act before that passes
    keyboard_idle: float | None
    load: float | None


LastReport = Union[EndedReport, StoppedReport, InterruptedReport, RefusedReport]
Report = Union[
    LastReport,
    StartedReport,
    WaitingReport,
    ProgressReport,
    CheckpointedReport,
    SuspendedReport,
    ChirpedReport,
    UnknownReport,
    LendingReport,
]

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
    "suspended": SuspendedReport,
    "lending": LendingReport,
    "chirped": ChirpedReport,
    "unknown": UnknownReport,
}
KIND_OF_CLASS = {report_class: kind for kind, report_class in CLASS_OF_KIND.items()}


def to_message(report: Report) -> tuple[Any, ...]:
    return (KIND_OF_CLASS[type(report)], *report)


def from_message(message: Sequence[Any]) -> Report:
    """Raises LookupError or TypeError for a list that is no report."""
    return CLASS_OF_KIND[message[0]](*message[1:])
