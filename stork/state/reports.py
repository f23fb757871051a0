"""What the database and the scheduler's live figures say of requests and lots."""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from dagman.common.problems import printable
from stork.state.database import Connection, Row
from stork.state.folder import FORMAT, QueueFolder

PAGE = 500  # rows in one read, which must fit between two commits

Live = dict[str, list[float]]  # by request: bytes done, bytes in all, bytes a second


class Status(NamedTuple):
    """One request, without its secrets. Times are seconds since 1970."""

    id: int
    kind: str  # its dap_type
    state: str  # queued, running, waiting or removing; then done, failed or removed
    source: str
    destination: str
    reserve_id: str | None
    files: int
    files_done: int
    files_failed: int
    bytes_total: int  # as far as it is known
    bytes_done: int
    bytes_moved: int  # over all attempts, without what was there already
    bytes_per_second: float
    attempts: int
    error: str  # why it waits or failed
    next_try: float | None
    submitted: float
    started: float | None
    ended: float | None
    files_skipped: int = 0  # of those that are done: left alone at the destination
    bytes_skipped: int = 0
    files_deleted: int = 0  # by a sync
    note: str = ""  # what it left out, and why
    link_facts: Sequence[Any] | None = None  # the `LinkFacts` of its source, once that is copied

    @property
    def finished(self) -> bool:
        return self.state in ("done", "failed", "removed")

    @property
    def ok(self) -> bool:
        return self.state == "done"


class Lot(NamedTuple):
    """Space that is reserved."""

    reserve_id: str
    place: str
    size: int
    used: int
    expires: float | None


class Summary(NamedTuple):
    """A queue at a glance, at a cost that does not grow with it."""

    scheduler: str | None  # its process and machine, as PID@HOST
    totals: dict[str, int]  # unfinished, done, failed, removed
    requests: list[Status]  # those that run, and some of each other state
    lots: list[Lot]


def read_live(folder: QueueFolder) -> Live:
    try:
        with open(folder.progress, "rb") as file:
            figures = json.load(file)
    except (OSError, ValueError):
        return {}
    return figures["running"] if figures.get("format") in range(1, FORMAT + 1) else {}


def select(database: Connection, condition: str, arguments: Sequence[object] = ()) -> list[Row]:
    return database.execute(
        "SELECT requests.*, holds.reason AS hold, holds.next_try AS hold_ends "
        f"FROM requests LEFT JOIN holds USING (lane) WHERE {condition}",
        arguments,
    ).fetchall()


def among(database: Connection, column: str, wanted: Sequence[object]) -> list[Row]:
    return select(database, f"{column} IN ({','.join('?' * len(wanted))}) ORDER BY id", wanted)


def totals(database: Connection) -> dict[str, int]:
    counts = dict(database.execute("SELECT state, requests FROM totals").fetchall())
    unfinished = counts["queued"] + counts["removing"]
    return {"unfinished": unfinished} | {state: counts[state] for state in ("done", "failed", "removed")}


def noteworthy(database: Connection, live: Live, each: int) -> list[Row]:
    rows = among(database, "id", [int(number) for number in live][:PAGE])
    rows += select(database, "requests.next_try IS NOT NULL ORDER BY requests.next_try LIMIT ?", [each])
    rows += select(database, "state = 'queued' ORDER BY id LIMIT ?", [each])
    for state in ("removing", "failed", "removed", "done"):
        rows += select(database, "state = ? ORDER BY id DESC LIMIT ?", [state, each])
    return sorted({row["id"]: row for row in rows}.values(), key=lambda row: row["id"])


def lots(database: Connection) -> list[Lot]:
    rows = database.execute(
        "SELECT name, place, granted, claimed, expires FROM lots "
        "WHERE state IN ('held', 'waiting') AND (state = 'held' OR granted) AND coalesce(expires > ?, true) LIMIT ?",
        [time.time(), PAGE],
    )
    return [Lot(*row) for row in rows]


def failures(database: Connection, request: int, after: int, limit: int) -> list[Row]:
    query = (
        "SELECT id, error FROM tasks WHERE request = ? AND state = 'failed' AND id > ? ORDER BY id LIMIT ?"
    )
    return database.execute(query, [request, after, min(limit, PAGE)]).fetchall()


def stamp(database: Connection, target: bytes) -> bytes | None:
    if database.execute("PRAGMA user_version").fetchone()[0] < 2:
        return None
    row = database.execute("SELECT stamp FROM stamps WHERE target = ?", [target]).fetchone()
    return row[0] if row else None


def status_of(row: Row, live: Live) -> Status:
    columns = row.keys()
    fields: dict[str, Any] = {name: row[name] for name in Status._fields if name in columns}
    fields.update(bytes_per_second=0.0, error=printable(row["error"]))
    if fields.get("link_facts"):
        fields["link_facts"] = json.loads(fields["link_facts"])
    running = live.get(str(row["id"]))
    if row["state"] == "queued" and running:
        done, total, rate = running
        fields.update(state="running", bytes_per_second=rate, next_try=None)
        fields.update(bytes_done=max(done, row["bytes_done"]), bytes_total=max(total, row["bytes_total"]))
    elif row["state"] in ("queued", "removing"):
        if row["hold"]:
            cause = f"{fields['error']}; " if row["state"] == "removing" else ""
            fields.update(
                error=cause + row["hold"], next_try=max(row["hold_ends"] or 0, row["next_try"] or 0) or None
            )
        if row["state"] == "queued" and (row["hold"] or row["next_try"]):
            fields["state"] = "waiting"
    return Status(**fields)
