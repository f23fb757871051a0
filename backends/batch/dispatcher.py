"""From launches to the tasks that the cluster's nodes run, and back to events. All in the backend's thread."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from dagman._backends.base.tasks import Tasks, ad_of_survey
from dagman._backends.batch.dialect import Dialect
from dagman._backends.batch.jobs import BatchJobs
from dagman._backends.batch.packing.packing import Packing
from dagman._backends.batch.spool import Spool
from dagman._backends.batch.submit_host import SubmitHost
from dagman._backends.worker.protocol import Task
from dagman.backend import Context, Event, Interrupted, Launch

# Whether a request fits some node is for the batch system to say.
BOUNDLESS = {"cpus": 2**16, "memory_mib": 2**30, "disk_kib": 2**44}
BOUNDLESS_GPUS = 2**10
_WINDING_UP_SECONDS = 8  # for which a manager that leaves waits until its idle allocations are gone


class BackendParts(NamedTuple):
    """What a backend hands to the code that works in its thread."""

    context: Context
    dialect: Dialect
    packed_worker: bytes
    inherited: Collection[tuple[str, str]]  # the manager's variables that must not reach a job by `getenv`
    emit: Callable[[Event], None]
    call_soon: Callable[[Callable[[], object]], None]


def tasks_for(context: Context, dialect: Dialect, survey: dict[str, Any]) -> Tasks:
    """The compute nodes are taken to be like the host that was surveyed."""
    described = survey | BOUNDLESS | {"name": dialect.settings.table}
    return Tasks(context, ad_of_survey(described, BOUNDLESS_GPUS, dialect.settings.attributes))


class BatchDispatcher:
    def __init__(self, parts: BackendParts, host: SubmitHost) -> None:
        self._emit = parts.emit
        self._host = host
        self._inherited = parts.inherited
        self._spool = Spool(parts.context, host, parts.packed_worker)
        self._wake = partial(parts.call_soon, lambda: None)
        self._jobs = BatchJobs(parts.dialect, self._spool, self._from_jobs, self._wake_jobs)
        self._packing = Packing(self._jobs, parts.context, parts.emit, self._wake)
        # Packing wakes this thread far more often than the batch jobs need a look.
        self._jobs_stepped_at = self._jobs_due = 0.0
        self._tasks = tasks_for(parts.context, parts.dialect, host.facts.survey)
        self._has_failed_to_adopt = False

    def reconfigure(self, context: Context, dialect: Dialect) -> None:
        self._tasks = tasks_for(context, dialect, self._host.facts.survey)
        self._jobs.reconfigure(dialect)
        self._packing.reconfigure()
        self._jobs_due = 0

    def has_sent_jobs(self) -> bool:
        """From any thread."""
        return any(entry.batch for entry in list(self._jobs.table.live.values()))

    def submit(self, launches: Sequence[Launch]) -> None:
        ready = []
        for launch in launches:
            settled = self._tasks.settle(launch)
            if isinstance(settled, Launch):
                ready.append((settled, self._tasks.make(settled)))
            else:
                self._emit(settled)
        self.run(ready)

    def run(self, ready: Sequence[tuple[Launch, Task]]) -> None:
        """Each launch is settled, and its task has the paths that the nodes see."""
        self._packing.submit([(launch, self._without_inherited(task)) for launch, task in ready])

    def cancel(self, tags: Sequence[str]) -> None:
        self._packing.recall("cancel", tags)
        self._jobs.cancel(tags)
        self._jobs_due = 0

    def withdraw(self, tags: Sequence[str]) -> None:
        self._packing.recall("withdraw", tags)
        self._jobs.withdraw(tags)
        self._jobs_due = 0

    def adopt(self, launches: Sequence[Launch]) -> None:
        self._has_failed_to_adopt = True
        self._jobs.adopt(self._packing.adopt(launches))
        self._has_failed_to_adopt, self._jobs_due = False, 0

    def journalled(self, events: Sequence[Event]) -> None:
        self._packing.journalled(events)
        self._jobs.journalled(events)

    def step(self) -> float | None:
        due = self._packing.step(time.monotonic())
        if time.monotonic() >= self._jobs_due or self._jobs.table.changed_at > self._jobs_stepped_at:
            self._jobs_due = math.inf
            seconds = self._jobs.step()
            self._jobs_stepped_at = time.monotonic()
            if seconds is not None and self._jobs_due:  # or else a command has answered meanwhile
                self._jobs_due = self._jobs_stepped_at + seconds
            due = self._packing.step(time.monotonic())  # which may have heard of its allocations
        due = min(due, 0 if self._jobs.table.changed_at > self._jobs_stepped_at else self._jobs_due)
        return None if due == math.inf else due - time.monotonic()

    def close(self, has_other_launches: bool = False) -> bool:
        """Whether nothing is left for a later manager, so that the spool has been removed. That manager would
        also look there for the launches that have not been handed to this dispatcher."""
        self._packing.wind_up()
        deadline = time.monotonic() + _WINDING_UP_SECONDS
        while not (self._packing.is_wound_up or self._has_failed_to_adopt) and time.monotonic() < deadline:
            self.step()
            time.sleep(0.005)
        self._jobs.close()
        is_needed = has_other_launches or self._has_failed_to_adopt
        is_done = self._packing.close() and self._jobs.is_empty and not is_needed
        if is_done:
            self._spool.remove()
        return is_done

    def _wake_jobs(self) -> None:
        self._jobs_due = 0
        self._wake()

    def _from_jobs(self, event: Event) -> None:
        is_adopting = self._has_failed_to_adopt
        if is_adopting and self._packing.may_have_sent_others and isinstance(event, Interrupted):
            event = event._replace(how="lost", reason=event.reason or "the list of packed jobs is damaged")
        if self._packing.overhear(event):
            self._emit(event)

    def _without_inherited(self, task: Task) -> Task:
        given = task.shape.environment
        if not any(given.get(name) == value for name, value in self._inherited):
            return task
        kept = {name: value for name, value in given.items() if (name, value) not in self._inherited}
        return task._replace(shape=task.shape._replace(environment=kept))
