"""Requests and queues as plain lines and as JSON."""

import json
import time

from dagman.common.units import spell_duration, spell_size
from stork.requests import WITH_SOURCE
from stork.state.reports import Status, Summary


def subject(status: Status) -> str:
    if status.kind == "transfer":
        return f"{status.source} -> {status.destination}"
    if status.kind in ("move", "sync", "check"):
        return f"{status.kind} {status.source} -> {status.destination}"
    if status.kind == "remove":
        return f"remove {status.destination}"
    where = f" in {status.destination}" if status.destination else ""
    return f'{status.kind} "{status.reserve_id}"{where}'


def amounts(status: Status) -> str:
    parts = []
    if status.files > 1 or (status.ok and status.kind in WITH_SOURCE and not status.files):
        parts.append(f"{status.files_done} of {status.files} files")
    if status.files_failed and status.files > 1:
        parts.append(f"{status.files_failed} failed")
    if status.bytes_done < status.bytes_total:
        parts.append(f"{spell_size(status.bytes_done)} of {spell_size(status.bytes_total)}")
    elif status.bytes_done:
        parts.append(spell_size(status.bytes_done))
    if status.files_skipped:
        parts.append(f"{status.files_skipped} left alone with {spell_size(status.bytes_skipped)}")
    if status.files_deleted:
        parts.append(f"{status.files_deleted} deleted")
    if status.bytes_per_second:
        parts.append(f"{spell_size(status.bytes_per_second)}/s")
        if (left := status.bytes_total - status.bytes_done) > 0:
            parts.append(f"{spell_duration(left / status.bytes_per_second)} left")
    return ", ".join(parts)


def trouble(status: Status) -> str:
    if status.next_try:
        return f"{status.error}; next try in {spell_duration(status.next_try - time.time())}"
    return f"last error: {status.error}" if status.error and status.state == "running" else status.error


def lines(status: Status) -> list[str]:
    figures = amounts(status)
    first = f"{status.id:<4} {status.state:<8} {subject(status)}" + (f"  ({figures})" if figures else "")
    more = [trouble(status)] if status.error else []
    return [first, *(f"{'':14}{line}" for line in (*more, status.note) if line)]


def summary_lines(folder: str, summary: Summary, command_for_all: str) -> list[str]:
    if not any(summary.totals.values()):
        return [f"{folder}  no requests"]
    totals = ", ".join(f"{count} {state}" for state, count in summary.totals.items() if count)
    scheduler = f"  (scheduler {summary.scheduler})" if summary.scheduler else ""
    shown = [f"{folder}  {totals}{scheduler}", ""]
    shown += [line for status in summary.requests for line in lines(status)]
    if more := sum(summary.totals.values()) - len(summary.requests):
        shown.append(f"and {more} more: {command_for_all}")
    for lot in summary.lots:
        ends = f", expires in {spell_duration(lot.expires - time.time())}" if lot.expires else ""
        filled = f"{spell_size(lot.used)} of {spell_size(lot.size)} used"
        shown.append(f'lot "{lot.reserve_id}" in {lot.place}: {filled}{ends}')
    return shown


def as_json(statuses: list[Status], **more: object) -> str:
    requests = ", ".join(json.dumps(status._asdict()) for status in statuses)  # one dict at a time
    before = "".join(f'"{key}": {json.dumps(value)}, ' for key, value in more.items())
    return f'{{{before}"requests": [{requests}]}}'
