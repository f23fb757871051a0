"""The database: one writer, and readers that take no lock and cannot disturb it."""

import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar
from urllib.parse import quote

from stork.state.files import open_private
from stork.state.folder import FORMAT, QueueFolder

Connection = sqlite3.Connection
Row = sqlite3.Row
T = TypeVar("T")

_RESERVED_BYTE = 0x40000001  # where SQLite looks for a writer's lock

_FORMAT_1 = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE sites (id INTEGER PRIMARY KEY, tables TEXT UNIQUE);

CREATE TABLE requests (
    id INTEGER PRIMARY KEY, key TEXT, owner TEXT, run TEXT, site INTEGER, spec TEXT, log BLOB,
    kind TEXT, source TEXT, destination TEXT, reserve_id TEXT, lane TEXT DEFAULT '',
    state TEXT DEFAULT 'queued', submitted REAL, started REAL, ended REAL, changed INTEGER,
    files INTEGER DEFAULT 0, files_done INTEGER DEFAULT 0, files_failed INTEGER DEFAULT 0,
    bytes_total INTEGER DEFAULT 0, bytes_done INTEGER DEFAULT 0, bytes_moved INTEGER DEFAULT 0,
    attempts INTEGER DEFAULT 0, error TEXT DEFAULT '', next_try REAL, told INTEGER DEFAULT 0);
CREATE INDEX requests_by_key ON requests (key);
CREATE INDEX requests_by_state ON requests (state);
CREATE INDEX requests_by_change ON requests (changed);
CREATE INDEX requests_put_off ON requests (next_try) WHERE next_try IS NOT NULL;

CREATE TABLE totals (state TEXT PRIMARY KEY, requests INTEGER DEFAULT 0) WITHOUT ROWID;
INSERT INTO totals (state) VALUES ('queued'), ('removing'), ('done'), ('failed'), ('removed');
CREATE TRIGGER count_new AFTER INSERT ON requests BEGIN
    UPDATE totals SET requests = requests + 1 WHERE state = new.state; END;
CREATE TRIGGER count_changed AFTER UPDATE OF state ON requests BEGIN
    UPDATE totals SET requests = requests - 1 WHERE state = old.state;
    UPDATE totals SET requests = requests + 1 WHERE state = new.state; END;

CREATE TABLE tasks (
    id INTEGER PRIMARY KEY, request INTEGER, action TEXT, name BLOB DEFAULT x'', size INTEGER, tag TEXT,
    state TEXT, lane TEXT, priority INTEGER, lot INTEGER, due REAL, touched INTEGER DEFAULT 0,
    history TEXT, token TEXT, target BLOB, error TEXT);
CREATE INDEX tasks_by_request ON tasks (request, state);
CREATE INDEX tasks_ready ON tasks (lane, priority DESC, id) WHERE state = 'ready';
CREATE INDEX tasks_loaded ON tasks (id) WHERE state = 'loaded';
CREATE INDEX tasks_put_off ON tasks (due) WHERE state = 'later';
CREATE INDEX tasks_by_lot ON tasks (lot, state) WHERE lot IS NOT NULL;
CREATE INDEX tasks_with_leftovers ON tasks (target) WHERE target IS NOT NULL;

CREATE TABLE holds (lane TEXT PRIMARY KEY, reason TEXT, next_try REAL) WITHOUT ROWID;

CREATE TABLE lots (
    id INTEGER PRIMARY KEY, owner TEXT, name TEXT, place TEXT, url BLOB, site INTEGER, area TEXT,
    size INTEGER, duration REAL, priority INTEGER, state TEXT, expires REAL, released_in TEXT,
    granted INTEGER DEFAULT 0, claimed INTEGER DEFAULT 0, landed INTEGER DEFAULT 0);
CREATE INDEX lots_by_name ON lots (name);
CREATE INDEX lots_by_area ON lots (state, area, priority DESC, id);
CREATE INDEX lots_granted ON lots (area) WHERE granted;
CREATE INDEX lots_by_expiry ON lots (expires) WHERE expires IS NOT NULL;

CREATE TABLE claims (
    place TEXT, lot INTEGER, size INTEGER, landed INTEGER DEFAULT 0, PRIMARY KEY (lot, place)) WITHOUT ROWID;
CREATE INDEX claims_by_place ON claims (place);
CREATE TRIGGER claim_made AFTER INSERT ON claims BEGIN
    UPDATE lots SET claimed = claimed + new.size, landed = landed + new.landed WHERE id = new.lot; END;
CREATE TRIGGER claim_dropped AFTER DELETE ON claims BEGIN
    UPDATE lots SET claimed = claimed - old.size, landed = landed - old.landed WHERE id = old.lot; END;

"""

_FORMAT_2 = """
ALTER TABLE requests ADD COLUMN files_skipped INTEGER DEFAULT 0;
ALTER TABLE requests ADD COLUMN bytes_skipped INTEGER DEFAULT 0;
ALTER TABLE requests ADD COLUMN files_deleted INTEGER DEFAULT 0;
ALTER TABLE requests ADD COLUMN note TEXT DEFAULT '';
ALTER TABLE requests ADD COLUMN target BLOB;
ALTER TABLE requests ADD COLUMN origin BLOB;
CREATE INDEX requests_by_target ON requests (target) WHERE target IS NOT NULL;
ALTER TABLE tasks ADD COLUMN widest_mode INTEGER;

CREATE TABLE targets (key TEXT, target BLOB, source BLOB, request INTEGER, PRIMARY KEY (key, target)) WITHOUT ROWID;
CREATE TABLE stamps (target BLOB PRIMARY KEY, stamp BLOB) WITHOUT ROWID;

-- Partial files had another ending, which a tag with this start keeps.
UPDATE tasks SET tag = '1:' || tag WHERE touched OR token IS NOT NULL OR state = 'loaded';
"""

_FORMAT_3 = "ALTER TABLE requests ADD COLUMN link_facts TEXT;"

_STEPS = (_FORMAT_1, _FORMAT_2, _FORMAT_3)  # each leads from the format before it


def open_for_writing(folder: QueueFolder) -> Connection:
    """For the holder of the lease alone. It undoes a commit that a crash left half made."""
    folder.header()
    os.close(open_private(folder.database, os.O_WRONLY | os.O_CREAT))
    database = _connect(folder, "mode=rw")
    # The journal keeps its blocks, so that work can still be recorded on a disk that has filled.
    database.executescript(
        "PRAGMA journal_mode = PERSIST; PRAGMA journal_size_limit = 4194304; PRAGMA synchronous = FULL;"
        "PRAGMA cache_size = -16384; PRAGMA temp_store = MEMORY; PRAGMA secure_delete = ON;"
    )
    if steps := "".join(_STEPS[database.execute("PRAGMA user_version").fetchone()[0] :]):
        database.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT}; COMMIT;")
    with suppress(RuntimeError):  # no thread to spare
        threading.Thread(target=_warn_off_strangers, args=[folder.database], daemon=True).start()
    return database


def drop_journal(database: Connection) -> None:
    """Its old pages hold the passwords of requests that are over."""
    database.execute("PRAGMA journal_mode = DELETE")


def _warn_off_strangers(path: str) -> None:
    """Somebody's `sqlite3` shell would take our journal for a crash's, and undo a commit in progress. Where
    locks work, this stops it. Nothing of ours depends on it, or waits for it."""
    import fcntl

    with suppress(OSError):
        fcntl.lockf(os.open(path, os.O_WRONLY), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _RESERVED_BYTE)


class Torn(Exception):
    """A commit was under way during a read, or was cut short by a crash."""


def read(folder: QueueFolder, query: Callable[[Connection], T]) -> T | None:
    """What `query` makes of one committed state, or None if there is no database yet.

    SQLite marks its journal before it touches the database, and counts the commit in the header before it
    clears the mark. So a read is sound if there is no mark, and the same count, on both sides of it.
    """
    before = folder.header()
    if _is_committing(folder):
        raise Torn
    if not before:
        return None
    try:
        with closing(_connect(folder, "immutable=1")) as database:
            return query(database)
    except sqlite3.DatabaseError as error:
        raise folder.damaged(str(error)) from None
    finally:
        if _is_committing(folder) or folder.header() != before:
            raise Torn from None


def _is_committing(folder: QueueFolder) -> bool:
    try:
        with open(folder.journal, "rb", buffering=0) as journal:
            return any(journal.read(8))
    except FileNotFoundError:
        return False


def _connect(folder: QueueFolder, options: str) -> Connection:
    address = f"file:{quote(os.fsencode(folder.database))}?vfs=unix-none&{options}"
    database = sqlite3.connect(address, uri=True, isolation_level=None)
    database.row_factory = Row
    return database
