"""Tasks on their way out of the database and back into it."""

import json
import os
from collections import defaultdict
from operator import attrgetter
from weakref import WeakValueDictionary

from dagman.common.problems import printable
from dagman.common.transfer_errors import Cancelled
from dagman.condor import eventlog
from stork.places import key_of
from stork.scheduler import destinations
from stork.scheduler.sites import Sites
from stork.scheduler.space.lots import Lots
from stork.scheduler.tasks import (
    FRESH_HISTORY,
    TASK_COLUMNS,
    Began,
    DatabaseCall,
    FailedTry,
    Finished,
    News,
    QueueTask,
    Work,
    hosts_key_of,
)
from stork.scheduler.transaction import Transaction
from stork.state.files import this_host, token
from stork.transfer.bandwidth import Bandwidth
from stork.transfer.folders import ListedFile

CLEANUP_PRIORITY = 2**40  # above any that a user can give

Sums = defaultdict[str, int]  # what to add to a request's columns


class TaskStore:
    """For the scheduler's main thread. A transaction may fail and be repeated, so nothing here changes a task
    that has been handed out."""

    def __init__(self, transaction: Transaction, lots: Lots, sites: Sites) -> None:
        self._transaction = transaction
        self.lots, self.sites = lots, sites
        self._works: WeakValueDictionary[int, Work] = WeakValueDictionary()
        self._bandwidths: WeakValueDictionary[str, Bandwidth] = WeakValueDictionary()  # by key

    def work(self, number: int) -> Work:
        if not (work := self._works.get(number)):
            row = self._transaction.request(number)
            self._works[number] = work = Work.of(row)
            work.drivers = self.sites.of(row["site"])
            if work.request.bwlimit:
                work.bandwidth = self._bandwidths.setdefault(work.key, Bandwidth())
        return work

    def recover(self) -> None:
        """Any task that the last scheduler had in memory may have begun."""
        transaction = self._transaction
        query = "SELECT DISTINCT request FROM tasks INDEXED BY tasks_loaded WHERE state = 'loaded'"
        requests = [number for (number,) in transaction.run(query)]
        transaction.run(
            "UPDATE tasks SET state = 'ready', touched = action IN ('copy', 'discard') WHERE state = 'loaded'"
        )
        for number in requests:
            if transaction.request(number)["state"] == "removing":
                self.clean_up(self.work(number))

    def load(self, hosts_key: str, limit: int, above: int | None = None) -> list[QueueTask]:
        """The first ready tasks with this key; with `above`, only those of a higher priority."""
        first = (
            "SELECT * FROM tasks WHERE state = 'ready' AND lane = ? AND priority > ? "
            "ORDER BY priority DESC, id LIMIT ?"
        )
        # As one value, and likewise in `_for_each`: at each row, sqlite3 queues for the interpreter behind
        # the threads that transfer.
        packed = self._transaction.value(
            f"SELECT json_group_array(json_array({TASK_COLUMNS})) FROM ({first})",
            *(hosts_key, -CLEANUP_PRIORITY if above is None else above, limit),
        )
        rows = json.loads(packed)
        works = {number: self.work(number) for number in {row[1] for row in rows}}
        tasks = sorted((QueueTask(row, works[row[1]]) for row in rows), key=attrgetter("rank"))
        self._for_each([task.id for task in tasks], "UPDATE tasks SET state = 'loaded'")
        for task in tasks:
            if task.action == "copy" and task.work.request.leaves_same_files:
                query = "SELECT stamp FROM stamps WHERE target = ?"
                task.known = self._transaction.value(query, key_of(task.destination()))
            if task.lot is not None and task.listed_size and task.action == "copy":
                task.claimed = self.lots.claim(task, task.listed_size, task.listed_size)[0]
        return tasks

    def add(self, work: Work, action: str, state: str, **columns: object) -> None:
        own = {"request": work.id, "lane": hosts_key_of(work.routes), "priority": work.request.priority}
        self._transaction.insert("tasks", action=action, state=state, tag=token(), **own, **columns)

    def save_token(self, task: QueueTask) -> None:
        self._transaction.change(
            "tasks", task.id, token=_stored(task.token), history=json.dumps(task.history)
        )

    def add_listed(self, lister: QueueTask, files: list[ListedFile], is_first: bool) -> None:
        work, prefix = lister.work, token()
        if is_first:
            self._forget_listed(work.id)
        shared = (work.id, hosts_key_of(work.routes), lister.priority, lister.lot)
        action, rows = work.file_action, []
        for index, (path, size, widest_mode, problem) in enumerate(files):
            name, error = os.fsencode(path), problem and str(problem)
            if work.request.shares_folder and not error:
                error = destinations.claim(self._transaction, work, name)
            own = (name, None, "problem") if error else (name, size, action)
            rows.append((*own, error, widest_mode, f"{prefix}{index}", *shared))
        self._transaction.database.executemany(
            "INSERT INTO tasks (name, size, action, error, widest_mode, tag, request, lane, priority, lot, state) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'listed')",
            rows,
        )

    def inherit_leftovers(self, work: Work) -> None:
        """Have new tasks resume the partial files of failed ones, as when a DAG retries a node."""
        transaction = self._transaction
        if not transaction.first("SELECT 1 FROM tasks WHERE target IS NOT NULL"):
            return
        query = "SELECT id, name FROM tasks WHERE request = ? AND action = 'copy'"
        for number, name in transaction.run(query, work.id):
            target = _target(work, os.fsdecode(name))
            if old := transaction.first("SELECT id, tag, token FROM tasks WHERE target = ?", target):
                transaction.change(
                    "tasks", number, tag=old["tag"], token=old["token"], touched=True, target=None
                )
                transaction.change("tasks", old["id"], tag=token(), token=None, touched=False, target=None)

    def clean_up(self, work: Work) -> None:
        """Of a removed request's tasks that are not in memory, keep those with a partial file to delete."""
        transaction = self._transaction
        idle = "request = ? AND state != 'loaded' AND action != 'discard'"
        self.lots.abandon(
            work, transaction.run(f"SELECT lot, name, action FROM tasks WHERE {idle} AND lot", work.id)
        )
        transaction.run(f"DELETE FROM tasks WHERE {idle} AND NOT touched", work.id)
        hosts_key = hosts_key_of([work.cleanup_route]) if work.routes else ""
        transaction.run(
            "UPDATE tasks SET action = 'discard', state = 'ready', lane = ?, priority = ?, lot = NULL, "
            f"target = NULL, history = {FRESH_HISTORY} WHERE {idle}",
            *(hosts_key, CLEANUP_PRIORITY, work.id),
        )
        transaction.keys_with_ready_tasks.add(hosts_key)
        transaction.update(work.id, "lane = ?", hosts_key)

    def record(self, news: list[News]) -> None:
        sums: defaultdict[Work, Sums] = defaultdict(lambda: defaultdict(int))
        finished = []
        for item in news:
            if isinstance(item, Finished):
                self._finished(item, sums[item.task.work])
                if item.result and item.result.source_state:
                    self._go_on_to_source(item.task, item.result.source_state, item.result.size)
                else:
                    finished.append(item.task.id)
            elif isinstance(item, FailedTry):
                self._failed(item, sums[item.task.work])
            elif isinstance(item, Began):
                self._transaction.update(item.work.id, "started = ?", item.time)
                self._note(item.work, eventlog.executing(this_host()))
            elif isinstance(item, DatabaseCall):
                item.answer = item.run()
        self._for_each(finished, "DELETE FROM tasks")
        for work, added in sums.items():
            assignments = ", ".join(f"{column} = {column} + ?" for column in added)
            self._transaction.update(work.id, assignments, *added.values())
            if work.removed:
                self.clean_up(work)
            elif work.request.dap_type == "sync":
                self._prune_if_due(work)

    def _prune_if_due(self, work: Work) -> None:
        if not self._transaction.first("SELECT 1 FROM tasks WHERE request = ? AND state > 'after'", work.id):
            self._transaction.make_ready("request = ? AND state = 'after'", work.id)

    def list_problems_again(self, work: Work) -> None:
        """For a retry: what a listing could not use may have become a file, a folder, or nothing."""
        transaction, problems = self._transaction, "request = ? AND action = 'problem'"
        names = [
            os.fsdecode(row[0])
            for row in transaction.run(f"SELECT name FROM tasks WHERE {problems}", work.id)
        ]
        if names:
            transaction.run(f"DELETE FROM tasks WHERE {problems}", work.id)
            transaction.update(work.id, "files = files - ?", len(names))
            self.add(work, "list", "failed", token=json.dumps({"only": names}))

    def _finished(self, finished: Finished, sums: Sums) -> None:
        task, result, deleted, note = finished
        self._count_attempts(task, sums, successes=task.action in ("copy", "compare", "remove"))
        if note:
            self._transaction.update(task.work.id, "note = ?", printable(note))
        if result:
            sums["files_done"] += not result.source_state  # a move is done once its source is gone
            sums["bytes_done"] += result.size
            sums["bytes_total"] += result.size - task.listed_size
            if result.skipped:
                sums["files_skipped"] += 1
                sums["bytes_skipped"] += result.size
            if result.link_facts and not (task.name or task.route):  # of its one file, and from no mirror
                self._transaction.update(task.work.id, "link_facts = ?", json.dumps(result.link_facts))
            if result.stamp and result.stamp != task.known:
                self._transaction.run(
                    "REPLACE INTO stamps VALUES (?, ?)", key_of(task.destination()), result.stamp
                )
            if task.lot is not None:
                self.lots.land(task, result.size)
        elif task.action == "list":
            self._listed(task, sums)
        elif task.action == "remove":
            self.lots.refund(task.destination())
        elif task.action == "delete_source":
            sums["files_done"] += 1
            self.lots.refund(task.source())
        elif task.action == "prune":
            sums["files_deleted"] += deleted

    def _go_on_to_source(self, task: QueueTask, state: str, size: int) -> None:
        """The source of a move is deleted only once it is on record that its copy is safe."""
        self._transaction.run(
            "UPDATE tasks SET action = 'delete_source', state = 'ready', touched = false, history = NULL, "
            "token = ? WHERE id = ?",
            *(json.dumps({"state": state, "size": size}), task.id),
        )
        self._transaction.keys_with_ready_tasks.add(task.hosts_key)

    def _listed(self, task: QueueTask, sums: Sums) -> None:
        transaction, work, listed = self._transaction, task.work, "request = ? AND state = 'listed'"
        query = f"SELECT count(*), total(size), total(action = 'problem') FROM tasks WHERE {listed}"
        files, size, problems = transaction.run(query, work.id)[0]
        sums["files"] += files
        sums["bytes_total"] += int(size)
        sums["files_failed"] += int(problems)
        if problems:
            transaction.run(
                f"UPDATE tasks SET state = 'failed', lot = NULL WHERE {listed} AND action = 'problem'",
                work.id,
            )
        transaction.make_ready(listed, work.id)
        self.inherit_leftovers(work)
        if work.request.dap_type == "sync" and not task.token:
            self.add(work, "prune", "after")

    def _failed(self, failed: FailedTry, sums: Sums) -> None:
        task, error, due = failed
        transaction, work = self._transaction, task.work
        self._count_attempts(task, sums, successes=0)
        if task.action == "discard":
            if due is None:
                transaction.run("DELETE FROM tasks WHERE id = ?", task.id)
                transaction.update(work.id, "error = error || ?", f"; a partial file may be left: {error}")
                return
        elif not isinstance(error, Cancelled) and not work.removed:
            transaction.update(work.id, "error = ?", str(error))
        hosts_key = hosts_key_of(task.routes[index] for index in sorted(task.open_routes())) or task.hosts_key
        state = "failed" if due is None else "later" if due else "ready"
        target = _target(work, task.name) if due is None and task.token and task.action == "copy" else None
        transaction.change(
            "tasks",
            task.id,
            state=state,
            lane=hosts_key,
            due=due and transaction.wall_time(due),
            touched=task.touched,
            target=target,
            error=str(error),
        )
        self.save_token(task)
        transaction.keys_with_ready_tasks.add(hosts_key)
        if task.action == "list":
            self._forget_listed(work.id)
        if due is None and task.action in ("copy", "compare", "delete_source"):
            sums["files_failed"] += 1
            if task.action == "copy" and task.lot is not None and not task.touched:
                self.lots.unclaim(task.lot, task.destination())

    def _count_attempts(self, task: QueueTask, sums: Sums, successes: int) -> None:
        sums["attempts"] += len(task.errors) + successes
        sums["bytes_moved"] += task.moved
        if task.lot is not None:
            self._transaction.touched_lots.add(task.lot)
        for error in task.errors:
            self._note(task.work, eventlog.generic(f"Attempt failed: {error.reason}"))

    def _for_each(self, tasks: list[int], statement: str) -> None:
        if tasks:
            self._transaction.run(
                f"{statement} WHERE id IN (SELECT value FROM json_each(?))", json.dumps(tasks)
            )

    def _forget_listed(self, number: int) -> None:
        self._transaction.run("DELETE FROM tasks WHERE request = ? AND state = 'listed'", number)

    def _note(self, work: Work, event: eventlog.LogEvent) -> None:
        self._transaction.note(os.fsencode(work.request.log or ""), work.id, event)


def _target(work: Work, name: str) -> bytes:
    return os.fsencode(str(work.destination(work.routes[0], name)))


def _stored(token: dict[str, object] | None) -> str | None:
    return json.dumps(token) if token else None
