"""`dag history`: the accounts of the user's runs, in an SQLite file that the journals can rebuild."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from typing import Any, Literal

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.site import state_folder
from dagman.common.units import spell_duration, spell_size
from dagman.common.versions import refuse_newer
from dagman.engine.facts import Fact, RunStarted
from dagman.folder.layout import RunFolder, shown
from dagman.folder.lock import holder_of
from dagman.folder.permissions import open_private
from dagman.journal import history_entry
from dagman.journal.accounts import SHARES, RunAccount, account_of
from dagman.journal.file import read_facts, run_id_at, survey
from dagman.views.words import moment

VERSION = 1
_WAIT_SECONDS = 60
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (
    run_id TEXT PRIMARY KEY, file TEXT NOT NULL, host TEXT NOT NULL, started REAL NOT NULL, updated REAL NOT NULL,
    state TEXT NOT NULL, exit_code INTEGER, nodes INTEGER NOT NULL, done INTEGER NOT NULL, failed INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS usage (
    run_id TEXT NOT NULL REFERENCES runs, category TEXT NOT NULL, backend TEXT NOT NULL, starts INTEGER NOT NULL,
    useful_core_seconds REAL NOT NULL, failed_core_seconds REAL NOT NULL, lost_core_seconds REAL NOT NULL,
    cancelled_core_seconds REAL NOT NULL, cpu_seconds REAL NOT NULL, bytes_moved INTEGER NOT NULL,
    PRIMARY KEY (run_id, category, backend)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""
# It is made for the first run that needs it. Readers that do not know it lose nothing, so the version stays.
_ALLOCATIONS = """
CREATE TABLE IF NOT EXISTS allocations (
    run_id TEXT NOT NULL REFERENCES runs, backend TEXT NOT NULL, allocations INTEGER NOT NULL,
    core_seconds REAL NOT NULL, idle_core_seconds REAL NOT NULL, PRIMARY KEY (run_id, backend)
)
"""
_SUMS = ", ".join(
    f"coalesce(sum({column}), 0) AS {column}" for column in ("starts", *SHARES, "cpu_seconds", "bytes_moved")
)

Grouping = Literal["run", "category", "backend"]
Warn = Callable[[Problem], None]


def history_file() -> str:
    return os.path.join(state_folder(), "history.sqlite")


def read_history(
    by: Grouping, files: list[str], since: float, warn: Warn, *, rebuild: bool = False
) -> list[dict[str, Any]]:
    """Brings the database up to date first. With `files`, only the runs of those DAGs count."""
    with _database() as database:
        _take_in_entries(database, warn)
        if rebuild:
            known = [file for (file,) in database.execute("SELECT DISTINCT file FROM runs")]
            for file in files or known:
                _store(database, _accounts_in(RunFolder(file), warn))
        columns, key, order = ("runs.*", "run_id", "started") if by == "run" else (by, by, by)
        chosen = f"started >= ? AND (? OR file IN ({', '.join('?' * len(files))}))"
        values = [since, not files, *map(_storable, files)]
        found = database.execute(
            f"SELECT {columns}, {_SUMS} FROM runs {'LEFT' if by == 'run' else ''} JOIN usage USING (run_id)"
            f" WHERE {chosen} GROUP BY {key} ORDER BY {order}",
            values,
        )
        rows = list(map(dict, found))
        if by != "category" and database.execute("PRAGMA table_info(allocations)").fetchall():
            query = f"SELECT {key}, sum(idle_core_seconds) FROM runs JOIN allocations USING (run_id)"
            idle = dict(database.execute(f"{query} WHERE {chosen} GROUP BY {key}", values).fetchall())
            for row in rows:
                if row[key] in idle:
                    row["idle_core_seconds"] = idle[row[key]]
        return rows


def history_lines(rows: list[dict[str, Any]], by: Grouping) -> Iterator[str]:
    if not rows:
        yield 'No runs yet. "dag history --rebuild FILE" takes in those of a DAG from its journal.'
        return
    left = ["STARTED", "DAG", "STATE"] if by == "run" else [by.upper()]
    right = ["TOOK", "DONE"] * (by == "run") + [
        "STARTS",
        "CORE-HOURS",
        "OWN FAILURES",
        "LOST TO SYSTEM",
        "MOVED",
    ]
    has_idle = any("idle_core_seconds" in row for row in rows)
    table = [left + right + ["IDLE IN ALLOCATIONS"] * has_idle]
    for row in rows:
        if by == "run":
            cells = [moment(row["started"])[:-3], shown(row["file"]), row["state"]]
            cells += [spell_duration(row["updated"] - row["started"]), f"{row['done']}/{row['nodes']}"]
        else:
            cells = [row[by] or "(none)"]
        table.append(cells + _cost_cells([row], has_idle))
    if len(rows) > 1:
        costs = _cost_cells(rows, has_idle)
        table.append(["total", *[""] * (len(table[0]) - len(costs) - 1), *costs])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(
            cell.ljust(widths[column]) if column < len(left) else cell.rjust(widths[column])
            for column, cell in enumerate(cells)
        )


def _cost_cells(rows: list[dict[str, Any]], has_idle: bool) -> list[str]:
    def total(*columns: str) -> float:
        return sum(row.get(column, 0) for row in rows for column in columns)

    hours = (total(*SHARES), total("failed_core_seconds"), total("lost_core_seconds"))
    return [
        f"{total('starts'):,}",
        *(f"{each / 3600:,.2f}" for each in hours),
        spell_size(total("bytes_moved")),
        *[f"{total('idle_core_seconds') / 3600:,.2f}"] * has_idle,
    ]


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = history_file()
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        os.close(open_private(path, os.O_RDWR | os.O_CREAT))
    except OSError as error:
        hint = "It is kept in your home folder. Set XDG_STATE_HOME to a folder that you can write in."
        raise InvalidInput(Problem(f"cannot use the history: {error.strerror}", Place(path), hint)) from None
    try:
        with closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)) as database:
            database.row_factory = sqlite3.Row
            version = database.execute("PRAGMA user_version").fetchone()[0]
            refuse_newer("history", version, VERSION, Place(path))
            if not version:
                database.executescript(_SCHEMA)
            yield database
    except sqlite3.Error as error:
        hint = (
            "If its folder is full or has no file locks, set XDG_STATE_HOME to another. If it is damaged, move it away."
            ' Then "dag history --rebuild FILE..." makes a new one from the journals.'
        )
        raise InvalidInput(Problem(f"cannot use the history: {error}", Place(path), hint)) from None


def _take_in_entries(database: sqlite3.Connection, warn: Warn) -> None:
    """An entry stays for as long as its run may change, or its journal may be on a disk that is not mounted here."""
    journals: dict[str, list[RunAccount]] = {}
    for path, entry in sorted(_entries(), key=lambda pair: pair[1].get("offset", 0)):
        run_id, file = os.path.basename(path).removesuffix(".json"), entry["file"]
        if not entry["account"] and file not in journals:
            folder, offset = RunFolder(file), entry.get("offset", 0)
            journals[file] = _accounts_in(
                folder, warn, offset if run_id_at(folder.journal, offset) == run_id else 0
            )
        accounts = [entry["account"]] if entry["account"] else journals[file]
        ours = [account for account in accounts if account["run_id"] == run_id]
        _store(database, ours)
        if not ours:
            with database:
                database.execute(
                    "UPDATE runs SET state = 'dead' WHERE run_id = ? AND state = 'running'", [run_id]
                )
        elif ours[0]["exit_code"] is not None or ours[0] is not accounts[-1]:
            with suppress(FileNotFoundError):
                os.unlink(path)


def _entries() -> Iterator[tuple[str, dict[str, Any]]]:
    """Those of a newer version are left for it."""
    folder = history_entry.entry_folder()
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        path, entry = os.path.join(folder, name), None
        with suppress(FileNotFoundError, ValueError), open(path, encoding="utf-8") as file:
            entry = json.load(file)
        if (
            name.endswith(".json")
            and isinstance(entry, dict)
            and entry.get("version") == history_entry.VERSION
        ):
            yield path, entry


def _accounts_in(folder: RunFolder, warn: Warn, offset: int = 0) -> list[RunAccount]:
    runs = 0

    def run_of(fact: Fact) -> int:
        nonlocal runs
        runs += type(fact) is RunStarted
        return runs

    def pass_over(damage: Problem) -> None:
        warn(damage._replace(warning=True, hint="Its accounts lack what the damaged records told of."))

    try:
        alive = holder_of(folder) is not None
        if survey(folder.journal).last_run is None:
            return []
        every = (account_of(run) for _, run in groupby(read_facts(folder.journal, offset, pass_over), run_of))
        accounts = [account for account in every if account["file"] and account["run_id"]]
    except InvalidInput as error:
        warn(error.problems[0]._replace(warning=True))
        return []
    except OSError as error:
        warn(Problem(f"cannot read the journal: {error.strerror}", Place(folder.journal), warning=True))
        return []
    for account in accounts:
        account["file"] = folder.dag_file  # it may have been moved since
        if account["exit_code"] is None and not (alive and account is accounts[-1]):
            account["state"] = "dead"
    return accounts


def _store(database: sqlite3.Connection, accounts: Iterable[RunAccount]) -> None:
    def insert(table: str, row: dict[str, Any]) -> None:
        marks = ", ".join("?" * len(row))
        database.execute(
            f"INSERT OR REPLACE INTO {table} ({', '.join(row)}) VALUES ({marks})",
            list(map(_storable, row.values())),
        )

    with database:
        for account in accounts:
            insert(
                "runs", {key: value for key, value in account.items() if key not in ("usage", "allocations")}
            )
            for usage in account["usage"]:
                insert("usage", {"run_id": account["run_id"], **usage})
            for allocations in account.get("allocations", ()):
                database.execute(_ALLOCATIONS)
                insert("allocations", {"run_id": account["run_id"], **allocations})


def _storable(value: Any) -> Any:
    """SQLite takes no name that is not UTF-8."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
