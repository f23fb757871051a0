"""The Chrome trace format: a process for each host, and as many threads in it as ran there at one time."""

import json
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any

from dagman.views.report.figures import RunFigures

_PARTS = {"pre": " PRE", "post": " POST", "hold": " HOLD"}


def trace_of(run: RunFigures) -> str:
    return json.dumps({"traceEvents": list(_events(run))}, separators=(",", ":")) + "\n"


def _events(run: RunFigures) -> Iterator[dict[str, Any]]:
    start, now = run.span

    def stretch(name: str, began: float, ended: float, process: int, thread: int) -> dict[str, Any]:
        since, until = (round((each - start) * 1e6) for each in (began, ended or now))
        length = max(until - since, 0)
        return {"ph": "X", "name": name, "ts": since, "dur": length, "pid": process, "tid": thread}

    for node in run.critical_path:
        yield stretch(node.name, node.attempts[0].began, node.attempts[-1].ended, 1, 1)
    processes = {"critical path": 1}
    lanes: dict[int, list[tuple[float, int]]] = {}  # by process: until when each thread is taken
    steps = [(step, attempt) for node in run.nodes for attempt in node.attempts for step in attempt.steps]
    for step, attempt in sorted(
        (pair for pair in steps if pair[0].started), key=lambda pair: pair[0].started
    ):
        place = {"job": step.host or step.backend, "subdag": "sub-DAGs"}.get(step.part, "scripts")
        process = processes.setdefault(place, len(processes) + 1)
        taken = lanes.setdefault(process, [])
        thread = heappop(taken)[1] if taken and taken[0][0] <= step.started else len(taken) + 1
        heappush(taken, (step.ended or now, thread))
        details = {"attempt": attempt.number, "outcome": step.outcome or "running", "reason": step.reason}
        event = stretch(attempt.node + _PARTS.get(step.part, ""), step.started, step.ended, process, thread)
        yield event | {"cat": step.part, "args": details}
    for name, process in processes.items():
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
