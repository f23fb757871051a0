"""Settling what a pool left behind when it ended."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Iterable, Sequence

from ..files.scratch import end_of_file, last_lines, remove_tree
from ..pool import records
from ..pool.records import Records
from ..protocol import VERSION, line
from ..reports import InterruptedReport, RefusedReport, Report, UnknownReport, to_message
from ..system import disks, processes
from .links import is_alive, is_here, reap

_SPAWN_SECONDS = 30  # the longest that a process may take to appear after its `begin` record
_EXIT_TIMEOUT_SECONDS = 30
_HEARTBEAT_TIMEOUT_SECONDS = 15  # five heartbeats of a pool that has no client


def kept_through_power_cut(folder: str, run_id: str) -> set[str] | None:
    """None unless a pool of this run has met a power cut. Else the tasks whose files are whole all the same."""
    pools = [Records(path) for path in records.paths_in(folder)]
    pools = [found for found in pools if found.header.get("run") == run_id]
    cut = [found for found in pools if _may_have_lost_power(found) and not _shows_life_elsewhere(found)]
    if not cut:
        return None
    return {tag for found in pools for tag in found.last if not (found in cut and found.is_unsynced(tag))}


def _may_have_lost_power(found: Records) -> bool:
    if found.mount is None or found.closed:
        return False
    if not is_here(found):
        return True
    is_running = found.header["boot"] == processes.boot_id() and is_alive(found)
    return not is_running and found.mount != disks.mount_id(found.path)


def _shows_life_elsewhere(found: Records) -> bool:
    def last_change() -> int:
        with open(found.path, "rb") as file:  # opening makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime_ns

    if is_here(found):
        return False
    before, deadline = last_change(), time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
    while last_change() == before:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def settle(path: str, tags: Iterable[str], child: int) -> list[Report]:
    """End what still runs of the pool's tasks, and report on these. It takes time, and can be done twice."""
    crash = _last_words(path) if child and reap(child, wait=True) else ""
    found = Records(path)
    here = bool(found.header) and is_here(found)
    same_boot = here and found.header["boot"] == processes.boot_id()
    if same_boot:
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while is_alive(found) and time.monotonic() < deadline:  # its socket closes a moment before it is gone
            time.sleep(0.002)
        found = Records(path)
        if not found.closed:
            _end_processes(found)
    was_cut = _may_have_lost_power(found)
    if crash and not found.begun:  # the next pool would fare no better
        reports: list[Report] = [
            RefusedReport(time.time(), tag, f"the pool does not start: {crash}") for tag in tags
        ]
    else:
        if was_cut:
            found.last = {tag: last for tag, last in found.last.items() if not found.is_unsynced(tag)}
        elif any(map(found.is_unsynced, found.last)):
            with suppress(OSError):  # the manager's own sync reports a failing disk
                disks.sync([path])
        # After a power cut, or from another host, the last records may be missing.
        complete = not found.damaged and (found.closed or (same_boot and not was_cut))
        cause = f"the pool crashed: {crash}" if crash else _cause(found, here, same_boot and not was_cut)
        reports = [report for tag in tags for report in _reports(found, tag, complete, cause)]
        if here and not complete:
            _close_records(found, reports)
    if here:
        for folder in (*found.folders, os.path.dirname(found.header["socket"])):
            if os.path.basename(folder).startswith(found.header["name"]):
                remove_tree(folder)
    return reports


def _close_records(found: Records, reports: list[Report]) -> None:
    """Leave only these verdicts. A later client, asking after a task of a newer pool, would be told that it is lost."""
    kept: list[Sequence[object]] = [
        [records.FORMAT, VERSION, found.header],
        *(["folder", 0, folder] for folder in found.folders),
        *map(to_message, reports),
        ["closed", time.time()],
    ]
    with suppress(OSError), disks.replacing(found.path, durable=True) as file:
        file.writelines(records.without_texts(found.path, line(record)) for record in kept)


def _reports(found: Records, tag: str, complete: bool, cause: str) -> list[Report]:
    started: list[Report] = [found.started[tag]] if tag in found.started else []
    started += [found.suspended[tag]] if tag in found.suspended else []
    if tag in found.last:
        chirped = [found.chirped[tag]] if tag in found.chirped else []
        return [*started, *chirped, found.last[tag]]
    if tag in found.begun or not (complete or tag in found.unknown):
        return [*started, InterruptedReport(time.time(), tag, "lost", cause)]
    return [UnknownReport(time.time(), tag)]


def _cause(found: Records, here: bool, is_intact: bool) -> str:
    if found.damaged:
        return f"the pool's records in {found.path} are damaged or gone"
    if not here:
        return f"the pool on {found.header.get('host')} has gone silent"
    return (
        "the pool's process ended while the job ran"
        if is_intact
        else "the machine lost power or was restarted"
    )


def _last_words(path: str) -> str:
    """The last line of the traceback of a pool that crashed."""
    return last_lines(end_of_file(records.log_of(path))).rpartition("\n")[2] or "it gave no reason"


def _end_processes(found: Records) -> None:
    """A process id alone proves nothing, for it may have been reused. A process is a lost task's if it
    bears the task's mark, or is both in the pool's session and in a group that the task had or was making."""
    lost = {tag: begun for tag, begun in found.begun.items() if tag not in found.last}
    marks = {f"{found.header['name']}-{tag}" for tag in lost}
    groups = {int(found.started[tag].backend_id) for tag in lost if tag in found.started}
    groups.update(spawn.helper for begun in lost.values() for spawn in begun if spawn.helper)
    unnamed = [begun[-1].time for tag, begun in lost.items() if tag not in found.started or len(begun) > 1]

    def roots(table: list[processes.Process]) -> list[int]:
        session = found.pid if all(process.pid != found.pid for process in table) else None
        now = time.time()

        def is_lost(process: processes.Process) -> bool:
            if process.session == session:
                just_spawned = any(-2 < now - process.age - begun < _SPAWN_SECONDS for begun in unnamed)
                if process.group in groups or (just_spawned and process.group == process.pid):
                    return True
            return processes.mark_of(process.pid) in marks

        return [process.pid for process in table if is_lost(process)]

    if lost:
        processes.kill_families(roots, _EXIT_TIMEOUT_SECONDS)
    for tag, begun in lost.items():
        for runtime in {spawn.runtime for spawn in begun if spawn.runtime}:
            from ..job import containers

            containers.remove(runtime, f"{found.header['name']}-{tag}")
