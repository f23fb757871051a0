"""One transaction: the requests that it touches, their states, and their event logs."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dagman.common.problems import printable
from dagman.condor import eventlog
from dagman.condor.eventlog import LogEvent
from stork.scheduler.log import log_error
from stork.state.database import Connection, Row

_CLOCK_STEP = 2.0  # seconds by which the two clocks must part, for the wall clock to count as set
_SUCCEEDED, _FAILED = eventlog.terminated(0), eventlog.terminated(1)


class Transaction:
    def __init__(self, database: Connection) -> None:
        self.database = database
        self.now = time.time()
        self._lead = self.now - time.monotonic()  # of the wall clock, in this transaction
        self._committed_lead: float | None = None
        self._changes_before = 0
        self.touched: set[int] = set()  # requests
        self.touched_lots: set[int] = set()
        self.keys_with_ready_tasks: set[str] = set()  # where tasks have become ready
        self._events: list[tuple[bytes, int, LogEvent]] = []
        self._logged: set[tuple[bytes, int, LogEvent]] = set()
        self._change: int = self.value("SELECT max(changed) FROM requests") or 0

    def begin(self) -> None:
        self.now = time.time()
        self.touched, self.touched_lots, self.keys_with_ready_tasks, self._events = set(), set(), set(), []
        self.database.execute("BEGIN")
        self._changes_before = self.database.total_changes
        self._follow_the_clock()

    def _follow_the_clock(self) -> None:
        """When the wall clock is set, move the times that lie ahead with it, so that waits keep their length.
        Between two schedulers only a step back can be told from the passing of time."""
        self._lead = self.now - time.monotonic()
        if self._committed_lead is None:
            step = min(self.now - (self.value("SELECT value FROM facts WHERE name = 'time'") or 0), 0)
        else:
            step = self._lead - self._committed_lead
        if abs(step) > _CLOCK_STEP:
            self.run("UPDATE lots SET expires = expires + ? WHERE expires IS NOT NULL", step)
            self.run("UPDATE tasks SET due = due + ? WHERE state = 'later'", step)
            self.touched.update(
                row[0] for row in self.run("SELECT id FROM requests WHERE next_try IS NOT NULL")
            )

    def wall_time(self, monotonic: float) -> float:
        return monotonic + self._lead

    def commit(self) -> None:
        # Logs come first: a crash may then repeat an event, but cannot lose one that a reader waits for.
        self._write_logs()
        if self.database.total_changes != self._changes_before:
            self.run("REPLACE INTO facts VALUES ('time', ?)", self.now)
        self.database.execute("COMMIT")
        self._committed_lead = self._lead
        self._logged.clear()

    @contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """What fails inside is taken back, and the rest of the transaction stands."""
        touched, events = set(self.touched), len(self._events)
        self.run("SAVEPOINT part")
        try:
            yield
        except Exception:
            if self.database.in_transaction:  # a full disk ends it
                self.run("ROLLBACK TO part")
            self.touched, self._events = touched, self._events[:events]
            raise
        self.run("RELEASE part")

    def run(self, statement: str, *arguments: object) -> list[Row]:
        return self.database.execute(statement, arguments).fetchall()

    def insert(self, table: str, **columns: object) -> int:
        """Returns the id of the new row."""
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        return self.database.execute(statement, [*columns.values()]).lastrowid or 0

    def change(self, table: str, row: int, **columns: object) -> None:
        self.run(f"UPDATE {table} SET {' = ?, '.join(columns)} = ? WHERE id = ?", *columns.values(), row)

    def first(self, query: str, *arguments: object) -> Row | None:
        row: Row | None = self.database.execute(query, arguments).fetchone()
        return row

    def value(self, query: str, *arguments: object) -> Any:
        row = self.first(query, *arguments)
        return row[0] if row else None

    def distinct(self, table: str, column: str, condition: str) -> list[str]:
        """In one step of the index for each value, where DISTINCT would take one for each row."""
        query = f"SELECT {column} FROM {table} WHERE {condition} AND {column} > ? ORDER BY {column} LIMIT 1"
        found = [""]
        while (following := self.value(query, found[-1])) is not None:
            found.append(following)
        return found[1:]

    def request(self, number: int) -> Row:
        return self.run("SELECT * FROM requests WHERE id = ?", number)[0]

    def update(self, number: int, assignments: str, *arguments: object) -> None:
        self.run(f"UPDATE requests SET {assignments} WHERE id = ?", *arguments, number)
        self.touched.add(number)

    def make_ready(self, condition: str, *arguments: object) -> None:
        for request, hosts_key in self.run(
            f"SELECT DISTINCT request, lane FROM tasks WHERE {condition}", *arguments
        ):
            self.keys_with_ready_tasks.add(hosts_key)
            self.update(request, "lane = ?", hosts_key)
        self.run(f"UPDATE tasks SET state = 'ready', due = NULL WHERE {condition}", *arguments)

    def fail_tasks(self, reason: str, condition: str, *arguments: object) -> None:
        """For tasks that are not with the dispatcher."""
        is_file = "action IN ('copy', 'compare', 'problem')"
        query = f"SELECT request, total({is_file}) FROM tasks WHERE {condition} GROUP BY request"
        for request, files in self.run(query, *arguments):
            self.update(request, "files_failed = files_failed + ?", int(files))
        self.run(
            f"UPDATE tasks SET state = 'failed', error = ? WHERE {condition}", printable(reason), *arguments
        )

    def note(self, log: bytes | None, number: int, event: LogEvent) -> None:
        if log:
            self._events.append((log, number, event))

    def settle(self) -> None:
        """Give each touched request the state that its tasks call for, and its place in the list of changes."""
        for number in sorted(self.touched):
            self._change += 1
            state, log = self.run("SELECT state, log FROM requests WHERE id = ?", number)[0]
            # Of a task's states, "after" comes first in the alphabet, and then "failed".
            last = self.first("SELECT state, error FROM tasks WHERE request = ? ORDER BY state DESC", number)
            if state in ("queued", "removing") and (not last or last["state"] == "failed"):
                self._end(number, log, state == "removing", last["error"] if last else None)
            else:
                due = "(SELECT min(due) FROM tasks WHERE request = ?2 AND state = 'later')"
                self.run(
                    f"UPDATE requests SET changed = ?1, next_try = {due} WHERE id = ?2", self._change, number
                )

    def _end(self, number: int, log: bytes | None, is_removed: bool, failure: str | None) -> None:
        if failure is None or is_removed:
            self._forget_targets(number)
        ending = "changed = ?, ended = ?, next_try = NULL, lane = ''"
        if is_removed:
            self.update(number, f"{ending}, state = 'removed', spec = NULL", self._change, self.now)
            self.note(log, number, eventlog.aborted("removed from the Stork queue"))
        elif failure is not None:
            self.update(number, f"{ending}, state = 'failed', error = ?", self._change, self.now, failure)
            self.note(log, number, _FAILED)
        else:
            self.update(number, f"{ending}, state = 'done', error = '', spec = NULL", self._change, self.now)
            self.note(log, number, _SUCCEEDED)

    def _forget_targets(self, ending: int) -> None:
        """Once no other request that `shares_folder` with this one can list a folder again."""
        group_of = "json_extract(spec, '$.shares_folder')"
        if group := self.value(f"SELECT {group_of} FROM requests WHERE id = ?", ending):
            others = (
                f"SELECT 1 FROM requests WHERE state IN ('queued', 'failed') AND id != ? AND {group_of} = ?"
            )
            if not self.first(others, ending, group):
                self.run("DELETE FROM targets WHERE key = ?", group)

    def _write_logs(self) -> None:
        texts = defaultdict(list)
        for entry in self._events:
            if entry not in self._logged:  # by a transaction that then failed
                log, number, event = entry
                texts[os.fsdecode(log)].append(event.render(number, 0, self.now))
        self._logged.update(self._events)
        for path, parts in texts.items():
            try:
                eventlog.append(path, "".join(parts))
            except OSError as error:
                log_error(f"cannot write the log {path}: {error.strerror}")
