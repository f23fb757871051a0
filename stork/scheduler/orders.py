"""Carrying out what clients have left in the inbox."""

import json
import os
import time
from dataclasses import dataclass

from dagman.common.problems import printable
from dagman.common.setting_places import overlay
from dagman.common.site import Site
from dagman.common.transfer_errors import NotFound, PermanentError
from dagman.condor import eventlog
from stork import access
from stork.requests import WITH_SOURCE, Request
from stork.scheduler import destinations
from stork.scheduler.dispatcher import TransferDispatcher
from stork.scheduler.space.deadlocks import Stall
from stork.scheduler.space.reservations import Space
from stork.scheduler.task_store import TaskStore
from stork.scheduler.tasks import FRESH_HISTORY, Work, hosts_key_of
from stork.scheduler.transaction import Transaction
from stork.settings import StorkSettings
from stork.state.database import Row
from stork.state.files import this_host
from stork.state.inbox import Order


@dataclass
class Orders:
    _transaction: Transaction
    _task_store: TaskStore
    _space: Space
    _dispatcher: TransferDispatcher
    is_served: bool = False  # by `stork serve`, whose limits stand while the queue is idle too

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
                self._retry(self._transaction.request(number), order["site"])
        elif action == "told":
            for number in order["ids"]:
                self._transaction.run(
                    "UPDATE requests SET told = true WHERE id = ? AND state = 'failed'", number
                )
        elif action == "unblock":
            self._space.unblock(Stall(**order["stall"]))
        elif action == "remove":
            for number in order["ids"]:
                self._remove(self._transaction.request(number), order["cause"])
        elif action in ("cancel", "withdraw"):
            for key in order["keys"]:
                self._cancel(key, order["cause"], only_unstarted=action == "withdraw")
        if action in ("remove", "cancel", "withdraw"):
            self._dispatcher.drop_removed()

    def apply_settings(self) -> None:
        self._dispatcher.settings = settings = StorkSettings(**self._fact("settings"))
        self._space.quotas = settings.quotas
        self._task_store.sites.limit_silence(settings.stall_timeout)

    def recall_credentials(self) -> None:
        """Those of the last scheduler fill in what this one's own environment lacks."""
        own = access.credentials()
        access.adopt(self._fact("credentials"))
        access.adopt(own)

    def forget_credentials(self) -> None:
        self._transaction.run("DELETE FROM facts WHERE name = 'credentials'")

    def _adopt_credentials(self, given: Order) -> None:
        access.adopt(given)
        if (credentials := access.credentials()) != self._fact("credentials"):
            self._transaction.run("REPLACE INTO facts VALUES ('credentials', ?)", json.dumps(credentials))

    def _fact(self, name: str) -> Order:
        return dict(
            json.loads(self._transaction.value("SELECT value FROM facts WHERE name = ?", name) or "{}")
        )

    def _configure(self, stated: Order, keep: bool) -> None:
        """While there is work or a lot, a client with no opinion does not lift the limits of the others."""
        transaction, before = self._transaction, self._fact("settings")
        in_use = (
            "SELECT 1 FROM requests WHERE state = 'queued' UNION ALL SELECT 1 FROM lots WHERE state = 'held'"
        )
        if keep or transaction.first(f"{in_use} LIMIT 1"):
            quotas = before.get("quotas", {}) | stated.get("quotas", {})
            stated = before | stated | ({"quotas": quotas} if quotas else {})
        if stated != before:
            transaction.run("REPLACE INTO facts VALUES ('settings', ?)", json.dumps(stated))
            self.apply_settings()
            if stated.get("quotas") != before.get("quotas"):
                self._space.redraw_areas()

    def _submit(self, order: Order) -> None:
        transaction, site = self._transaction, self._task_store.sites.number_of(order["site"])
        missing = set(order.get("missing", ()))
        works = [
            Work(0, Request(**fields), transaction.now, key)
            for key, stored in order["batches"].items()
            if not transaction.first("SELECT 1 FROM requests WHERE key = ?", key)
            for fields in stored
        ]
        destinations.group_by_folder(transaction, works, order["run"])
        for work in works:
            self._admit(work, printable(order["owner"]), order["run"], site, missing)

    def _admit(self, work: Work, owner: str, run: str, site: int, missing: set[str]) -> None:
        transaction, request = self._transaction, work.request
        action = request.dap_type
        if action in WITH_SOURCE:
            action = "list" if work.needs_listing else work.file_action
        hosts_key, log = hosts_key_of(work.routes), os.fsencode(request.log) if request.log else None
        source, destination = map(printable, request.shown())
        work.id = transaction.insert(
            "requests",
            key=work.key,
            owner=owner,
            run=run,
            site=site,
            spec=json.dumps(request.stored()),
            log=log,
            kind=request.dap_type,
            source=source,
            destination=destination,
            reserve_id=request.reserve_id and printable(request.reserve_id),
            lane=hosts_key,
            submitted=transaction.now,
            files=action == work.file_action,
        )
        self._task_store.add(work, action, "ready")
        transaction.touched.add(work.id)
        transaction.note(
            log, work.id, eventlog.submitted(*([f"DAG Node: {request.node}"] if request.node else []))
        )
        if refusal := self._refusal(work, action, missing):
            transaction.fail_tasks(refusal, "request = ?", work.id)
            transaction.update(work.id, "attempts = 1")
            for event in (eventlog.executing(this_host()), eventlog.generic(f"Attempt failed: {refusal}")):
                transaction.note(log, work.id, event)
            return
        if action == "copy":
            self._task_store.inherit_leftovers(work)
        self._tie_to_lot(work, owner, run)

    def _refusal(self, work: Work, action: str, missing: set[str]) -> str | None:
        """Why a new request fails before it is tried."""
        if work.request.src_url in missing:
            return str(NotFound(url=work.routes[0].source))
        if action != "copy" or not work.request.replaces_files:
            return None
        try:
            if rival := destinations.rival_of(self._transaction, work):
                spec = work.request._replace(rival=rival).stored()
                self._transaction.update(work.id, "spec = ?", json.dumps(spec))
        except PermanentError as error:
            return str(error)
        if clash := work.request.shares_folder and destinations.claim(self._transaction, work, b""):
            self._transaction.run("UPDATE tasks SET action = 'problem' WHERE request = ?", work.id)
        return clash or None

    def _tie_to_lot(self, work: Work, owner: str, run: str) -> None:
        """Have the request's ready tasks wait for their lot, if it names one."""
        transaction, request, ready = self._transaction, work.request, "request = ? AND state = 'ready'"
        transaction.keys_with_ready_tasks.add(hosts_key_of(work.routes))
        try:
            if request.dap_type == "reserve":
                site = transaction.request(work.id)["site"]
                lot, state = self._space.reserve(work, owner, site), "reserving"
                transaction.update(work.id, "reserve_id = coalesce(reserve_id, CAST(id AS TEXT))")
            elif request.reserve_id is None:
                return
            elif request.dap_type == "release":
                if not (lot := self._space.lot_to_release(request.reserve_id, request.dest_host, owner) or 0):
                    transaction.run("DELETE FROM tasks WHERE request = ?", work.id)
                state = "releasing"
            else:
                lot, state = self._space.lot_to_fill(work, owner, run) or 0, "held"
        except PermanentError as error:
            transaction.fail_tasks(str(error), ready, work.id)
            return
        if lot:
            transaction.run(f"UPDATE tasks SET state = ?, lot = ? WHERE {ready}", state, lot, work.id)
            transaction.touched_lots.add(lot)

    def _retry(self, row: Row, mended: Site) -> None:
        transaction, number = self._transaction, row["id"]
        if row["state"] in ("queued", "failed"):
            sites = self._task_store.sites
            site = sites.number_of(overlay(sites.tables(row["site"]), mended))
            self._task_store.work(number).drivers = sites.of(site)
            transaction.update(number, "site = ?, told = false", site)
        transaction.make_ready("request = ? AND state = 'later'", number)
        failed = "request = ? AND state = 'failed'"
        if row["state"] in ("queued", "failed") and transaction.first(
            f"SELECT 1 FROM tasks WHERE {failed}", number
        ):
            work = self._task_store.work(number)
            self._task_store.list_problems_again(work)
            work.waiting_since, hosts_key = time.monotonic(), hosts_key_of(work.routes)
            transaction.run(
                "UPDATE tasks SET state = 'ready', lane = ?, lot = NULL, target = NULL, "
                f"history = {FRESH_HISTORY} WHERE {failed}",
                *(hosts_key, number),
            )
            assignments = (
                "state = 'queued', ended = NULL, error = '', files_failed = 0, lane = ?, submitted = ?"
            )
            transaction.update(number, assignments, hosts_key, transaction.now)
            self._tie_to_lot(work, row["owner"], row["run"])

    def _cancel(self, key: str, cause: str, only_unstarted: bool) -> None:
        rows = self._transaction.run("SELECT * FROM requests WHERE key = ?", key)
        queued = [row for row in rows if row["state"] == "queued"]
        works = [self._task_store.work(row["id"]) for row in queued]
        if not only_unstarted or (len(queued) == len(rows) and self._dispatcher.withdraw(works)):
            for row in reversed(queued):
                self._remove(row, cause)

    def _remove(self, row: Row, cause: str) -> None:
        if row["state"] in ("queued", "failed"):
            work = self._task_store.work(row["id"])
            work.removed = True
            self._transaction.update(work.id, "state = 'removing', error = ?", cause)
            self._task_store.clean_up(work)
        elif (row["state"], row["kind"]) == ("done", "reserve"):
            self._transaction.update(row["id"], "state = 'removed', error = ?", cause)
        if row["kind"] == "reserve" and row["state"] in ("queued", "done"):
            self._space.give_back(row)
