"""Carrying out what clients have left in the inbox."""

import json
import os
import time

from dagman.common.problems import printable
from dagman.common.site import Site, overlay
from dagman.condor import eventlog
from stork import access
from stork.errors import NotFound, PermanentError
from stork.requests import WITH_SOURCE, Request
from stork.scheduler import destinations
from stork.scheduler.dispatcher import Dispatcher
from stork.scheduler.space.deadlocks import Stall
from stork.scheduler.space.reservations import Space
from stork.scheduler.task_store import Ledger
from stork.scheduler.tasks import FRESH_HISTORY, Work, lane_of
from stork.scheduler.transaction import Books
from stork.settings import Settings
from stork.state.database import Row
from stork.state.files import this_host, token
from stork.state.inbox import Order


class Orders:
    def __init__(self, books: Books, ledger: Ledger, space: Space, dispatcher: Dispatcher) -> None:
        self._books, self._ledger, self._space, self._dispatcher = books, ledger, space, dispatcher
        self.is_served = False  # by `stork serve`, whose limits stand while the queue is idle too

    def carry_out(self, order: Order) -> None:
        action = order["action"]
        if action in ("submit", "retry", "configure"):
            self._configure(order["settings"], self.is_served and action != "configure")
            self._adopt_credentials(order["credentials"])
            self._dispatcher.probe_now()
        if action == "submit":
            self._submit(order)
        elif action == "retry":
            for number in order["ids"]:
                self._retry(self._books.request(number), order["site"])
        elif action == "told":
            for number in order["ids"]:
                self._books.run("UPDATE requests SET told = true WHERE id = ? AND state = 'failed'", number)
        elif action == "unblock":
            self._space.unblock(Stall(**order["stall"]))
        elif action == "remove":
            for number in order["ids"]:
                self._remove(self._books.request(number), order["cause"])
        elif action in ("cancel", "withdraw"):
            for key in order["keys"]:
                self._cancel(key, order["cause"], only_unstarted=action == "withdraw")
        if action in ("remove", "cancel", "withdraw"):
            self._dispatcher.drop_removed()

    def apply_settings(self) -> None:
        self._dispatcher.settings = settings = Settings(**self._fact("settings"))
        self._space.quotas = settings.quotas
        self._ledger.pools.limit_silence(settings.stall_timeout)

    def recall_credentials(self) -> None:
        """Those of the last scheduler fill in what this one's own environment lacks."""
        own = access.credentials()
        access.adopt(self._fact("credentials"))
        access.adopt(own)

    def forget_credentials(self) -> None:
        self._books.run("DELETE FROM facts WHERE name = 'credentials'")

    def _adopt_credentials(self, given: Order) -> None:
        access.adopt(given)
        if access.credentials() != self._fact("credentials"):
            self._books.run("REPLACE INTO facts VALUES ('credentials', ?)", json.dumps(access.credentials()))

    def _fact(self, name: str) -> Order:
        fact: Order = json.loads(self._books.value("SELECT value FROM facts WHERE name = ?", name) or "{}")
        return fact

    def _configure(self, stated: Order, keep: bool) -> None:
        """While there is work or a lot, a client with no opinion does not lift the limits of the others."""
        books, before = self._books, self._fact("settings")
        in_use = (
            "SELECT 1 FROM requests WHERE state = 'queued' UNION ALL SELECT 1 FROM lots WHERE state = 'held'"
        )
        if keep or books.first(f"{in_use} LIMIT 1"):
            quotas = before.get("quotas", {}) | stated.get("quotas", {})
            stated = before | stated | ({"quotas": quotas} if quotas else {})
        if stated != before:
            books.run("REPLACE INTO facts VALUES ('settings', ?)", json.dumps(stated))
            self.apply_settings()
            if stated.get("quotas") != before.get("quotas"):
                self._space.redraw_areas()

    def _submit(self, order: Order) -> None:
        books, site = self._books, self._ledger.pools.number_of(order["site"])
        missing = set(order.get("missing", ()))
        works = [
            Work(0, Request(**fields), books.now, key)
            for key, stored in order["batches"].items()
            if not books.first("SELECT 1 FROM requests WHERE key = ?", key)
            for fields in stored
        ]
        destinations.group_by_folder(books, works, order["run"])
        for work in works:
            self._admit(work, printable(order["owner"]), order["run"], site, missing)

    def _admit(self, work: Work, owner: str, run: str, site: int, missing: set[str]) -> None:
        books, request = self._books, work.request
        action = request.dap_type
        if action in WITH_SOURCE:
            action = "list" if work.needs_listing else work.file_action
        lane, log = lane_of(work.routes), os.fsencode(request.log) if request.log else None
        books.run(
            "INSERT INTO requests (key, owner, run, site, spec, log, kind, source, destination, reserve_id, "
            "lane, submitted, files) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(
                work.key,
                owner,
                run,
                site,
                json.dumps(request.stored()),
                log,
                request.dap_type,
                *map(printable, request.shown()),
            ),
            *(
                request.reserve_id and printable(request.reserve_id),
                lane,
                books.now,
                action == work.file_action,
            ),
        )
        work.id = books.value("SELECT last_insert_rowid()")
        books.run(
            "INSERT INTO tasks (request, action, tag, lane, priority, state) VALUES (?, ?, ?, ?, ?, 'ready')",
            *(work.id, action, token(), lane, request.priority),
        )
        books.touched.add(work.id)
        books.note(log, work.id, eventlog.submitted(*([f"DAG Node: {request.node}"] if request.node else [])))
        if refusal := self._refusal(work, action, missing):
            books.fail_tasks(refusal, "request = ?", work.id)
            books.update(work.id, "attempts = 1")
            for event in (eventlog.executing(this_host()), eventlog.generic(f"Attempt failed: {refusal}")):
                books.note(log, work.id, event)
            return
        if action == "copy":
            self._ledger.inherit_leftovers(work)
        self._tie_to_lot(work, owner, run)

    def _refusal(self, work: Work, action: str, missing: set[str]) -> str | None:
        """Why a new request fails before it is tried."""
        if work.request.src_url in missing:
            return str(NotFound(url=work.routes[0].source))
        if action != "copy" or not work.replaces_files:
            return None
        try:
            if rival := destinations.rival_of(self._books, work):
                spec = work.request._replace(rival=rival).stored()
                self._books.update(work.id, "spec = ?", json.dumps(spec))
        except PermanentError as error:
            return str(error)
        if clash := work.request.shares_folder and destinations.claim(self._books, work, b""):
            self._books.run("UPDATE tasks SET action = 'problem' WHERE request = ?", work.id)
        return clash or None

    def _tie_to_lot(self, work: Work, owner: str, run: str) -> None:
        """Have the request's ready tasks wait for their lot, if it names one."""
        books, request, ready = self._books, work.request, "request = ? AND state = 'ready'"
        books.fresh_lanes.add(lane_of(work.routes))
        try:
            if request.dap_type == "reserve":
                lot, state = self._space.reserve(work, owner, books.request(work.id)["site"]), "reserving"
                books.update(work.id, "reserve_id = coalesce(reserve_id, CAST(id AS TEXT))")
            elif request.reserve_id is None:
                return
            elif request.dap_type == "release":
                if not (lot := self._space.lot_to_release(request.reserve_id, request.dest_host, owner) or 0):
                    books.run("DELETE FROM tasks WHERE request = ?", work.id)
                state = "releasing"
            else:
                lot, state = self._space.lot_to_fill(work, owner, run) or 0, "held"
        except PermanentError as error:
            books.fail_tasks(str(error), ready, work.id)
            return
        if lot:
            books.run(f"UPDATE tasks SET state = ?, lot = ? WHERE {ready}", state, lot, work.id)
            books.touched_lots.add(lot)

    def _retry(self, row: Row, mended: Site) -> None:
        books, number = self._books, row["id"]
        if row["state"] in ("queued", "failed"):
            pools = self._ledger.pools
            site = pools.number_of(overlay(pools.tables(row["site"]), mended))
            self._ledger.work(number).pool = pools.of(site)
            books.update(number, "site = ?, told = false", site)
        books.make_ready("request = ? AND state = 'later'", number)
        failed = "request = ? AND state = 'failed'"
        if row["state"] in ("queued", "failed") and books.first(
            f"SELECT 1 FROM tasks WHERE {failed}", number
        ):
            work = self._ledger.work(number)
            self._ledger.list_problems_again(work)
            work.waiting_since, lane = time.monotonic(), lane_of(work.routes)
            books.run(
                "UPDATE tasks SET state = 'ready', lane = ?, lot = NULL, target = NULL, "
                f"history = {FRESH_HISTORY} WHERE {failed}",
                *(lane, number),
            )
            assignments = (
                "state = 'queued', ended = NULL, error = '', files_failed = 0, lane = ?, submitted = ?"
            )
            books.update(number, assignments, lane, books.now)
            self._tie_to_lot(work, row["owner"], row["run"])

    def _cancel(self, key: str, cause: str, only_unstarted: bool) -> None:
        rows = self._books.run("SELECT * FROM requests WHERE key = ?", key)
        queued = [row for row in rows if row["state"] == "queued"]
        works = [self._ledger.work(row["id"]) for row in queued]
        if not only_unstarted or (len(queued) == len(rows) and self._dispatcher.withdraw(works)):
            for row in reversed(queued):
                self._remove(row, cause)

    def _remove(self, row: Row, cause: str) -> None:
        if row["state"] in ("queued", "failed"):
            work = self._ledger.work(row["id"])
            work.removed = True
            self._books.update(work.id, "state = 'removing', error = ?", cause)
            self._ledger.clean_up(work)
        elif (row["state"], row["kind"]) == ("done", "reserve"):
            self._books.update(row["id"], "state = 'removed', error = ?", cause)
        if row["kind"] == "reserve" and row["state"] in ("queued", "done"):
            self._space.give_back(row)
