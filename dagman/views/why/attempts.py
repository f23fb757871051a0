"""A node's attempts, as records and as lines."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from dagman.common.units import spell_duration, spell_size
from dagman.journal.attempts import AttemptHistory
from dagman.views.words import abridged, memory, moment

_MOST_ATTEMPTS = 21
_MOST_LINES = 21  # of one attempt
_PARTS = {"pre": "PRE script", "post": "POST script", "hold": "HOLD script", "subdag": "sub-DAG"}
_VERDICTS = {
    "done": "done",
    "failed": "failed",
    "retried": "failed, and was retried",
    "unfinished": "not finished",
}


def record_of(attempt: AttemptHistory) -> dict[str, Any]:
    steps = [
        asdict(step) | {name: getattr(step, name) or None for name in ("started", "ended", "suspended")}
        for step in attempt.steps
    ]
    return {
        "run_id": attempt.run.run_id,
        "number": attempt.number,
        "started": attempt.began,
        "ended": attempt.ended or None,
        "verdict": attempt.verdict,
        "reason": attempt.reason,
        "steps": steps,
        "rules": list(attempt.submitted.rules) if attempt.submitted else [],
        **({"job_id": attempt.submitted.lone_id} if attempt.submitted and attempt.submitted.lone_id else {}),
        "notes": [{"time": when, "text": text} for when, text in attempt.notes],
    }


def attempt_lines(attempts: list[dict[str, Any]]) -> Iterator[str]:
    runs = {run: number for number, run in enumerate(dict.fromkeys(each["run_id"] for each in attempts), 1)}
    if len(attempts) > _MOST_ATTEMPTS:
        yield ""
        yield f"The last {_MOST_ATTEMPTS} of {len(attempts):,} attempts; --json has them all."
    for attempt in attempts[-_MOST_ATTEMPTS:]:
        run = f"Run {runs[attempt['run_id']]}, attempt" if len(runs) > 1 else "Attempt"
        yield ""
        yield f"{run} {attempt['number']}, {moment(attempt['started'])}: {_VERDICTS[attempt['verdict']]}"
        yield from (f"  {rule[0].upper()}{rule[1:]}." for rule in attempt["rules"])
        job_id = attempt.get("job_id")
        events = [(step["started"] or step["queued"], _step_line(step, job_id)) for step in attempt["steps"]]
        events += [(note["time"], note["text"]) for note in attempt["notes"]]
        if not events and attempt["reason"]:
            events = [(attempt["started"], attempt["reason"])]
        lines = [
            f"{time.strftime('%H:%M:%S', time.localtime(when))}  {text}"
            for when, text in sorted(events, key=lambda event: event[0])
        ]
        yield from (f"  {line}" for line in abridged(lines, _MOST_LINES))


def _step_line(step: dict[str, Any], job_id: str | None) -> str:
    what = _PARTS.get(step["part"]) or f"job {job_id or step['tag'].rpartition('.')[0]}"
    if step["part"] == "job":
        where = f"{step['backend']} id {step['backend_id']}" if step["backend_id"] else step["backend"]
        where = f"packed in {where}" if step["packed"] else where
        what += f" ({where})" + (f" on {step['host']}" if step["host"] else "")
    details = []
    if step["started"] and step["started"] - step["queued"] >= 1:
        details.append(f"queued {spell_duration(step['started'] - step['queued'])}")
    if step["started"] and step["ended"]:
        details.append(f"ran {spell_duration(step['ended'] - step['started'] - step['suspended_seconds'])}")
    if step["suspended_seconds"]:
        details.append(f"suspended {spell_duration(step['suspended_seconds'])}")
    if step["part"] == "job" and step["cpu_seconds"]:
        details.append(f"CPU {spell_duration(step['cpu_seconds'])}")
    if step["part"] == "job" and step["peak_memory_kib"]:
        asked = f" of {memory(step['memory_mib'])}" if step["memory_mib"] else ""
        details.append(f"peak memory {memory(step['peak_memory_kib'] / 1024)}{asked}")
    if step["bytes_moved"]:
        details.append(f"moved {spell_size(step['bytes_moved'])}")
    if step["outcome"] in ("succeeded", "failed"):
        end = step["reason"]
    else:
        outcome = "taken back before it started" if step["outcome"] == "unsent" else step["outcome"]
        end = ": ".join(filter(None, [outcome, step["reason"]]))
    state = "suspended" if step["suspended"] else "running" if step["started"] else "queued"
    return ", ".join([what, *details]) + f": {end or state}"
