"""From launches to the tasks that the cluster's nodes run, and back to events. All in the backend's thread."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from dagman._backends.base.tasks import Tasks, ad_of_survey
from dagman._backends.batch.dialect import Dialect
from dagman._backends.batch.jobs import BatchJobs
from dagman._backends.batch.spool import Spool
from dagman._backends.batch.submit_host import SubmitHost
from dagman._backends.worker.protocol import Task
from dagman.backend import Context, Event, Launch

# Whether a request fits some node is for the batch system to say.
BOUNDLESS = {"cpus": 2**16, "memory_mib": 2**30, "disk_kib": 2**44}
BOUNDLESS_GPUS = 2**10


class BackendParts(NamedTuple):
    """What a backend hands to the code that works in its thread."""

    context: Context
    dialect: Dialect
    packed_worker: bytes
    emit: Callable[[Event], None]
    call_soon: Callable[[Callable[[], object]], None]


def tasks_for(context: Context, dialect: Dialect, survey: dict[str, Any]) -> Tasks:
    """The compute nodes are taken to be like the host that was surveyed."""
    described = survey | BOUNDLESS | {"name": dialect.settings.table}
    return Tasks(context, ad_of_survey(described, BOUNDLESS_GPUS, dialect.settings.attributes))


class BatchDispatcher:
    def __init__(
        self, parts: BackendParts, host: SubmitHost, inherited: Collection[tuple[str, str]] = ()
    ) -> None:
        """`inherited` are the manager's variables that must not reach a job by `getenv`."""
        self._emit = parts.emit
        self._host = host
        self._inherited = inherited
        self._spool = Spool(parts.context, host, parts.packed_worker)
        self._jobs = BatchJobs(parts.dialect, self._spool, parts.emit, partial(parts.call_soon, lambda: None))
        self._tasks = tasks_for(parts.context, parts.dialect, host.facts.survey)
        self._has_failed_to_adopt = False

    def reconfigure(self, context: Context, dialect: Dialect) -> None:
        self._tasks = tasks_for(context, dialect, self._host.facts.survey)
        self._jobs.reconfigure(dialect)

    def has_sent_jobs(self) -> bool:
        """From any thread."""
        return any(entry.batch for entry in list(self._jobs.table.live.values()))

    def submit(self, launches: Sequence[Launch]) -> None:
        ready = []
        for launch in launches:
            settled = self._tasks.settle(launch)
            if isinstance(settled, Launch):
                ready.append((settled, self._without_inherited(self._tasks.make(settled))))
            else:
                self._emit(settled)
        self.run(ready)

    def run(self, ready: Sequence[tuple[Launch, Task]]) -> None:
        """Each launch is settled, and its task has the paths that the nodes see."""
        for launch, task in ready:
            self._jobs.submit(launch, task)

    def cancel(self, tags: Sequence[str]) -> None:
        self._jobs.cancel(tags)

    def withdraw(self, tags: Sequence[str]) -> None:
        self._jobs.withdraw(tags)

    def adopt(self, launches: Sequence[Launch]) -> None:
        self._has_failed_to_adopt = True
        self._jobs.adopt(launches)
        self._has_failed_to_adopt = False

    def journalled(self, events: Sequence[Event]) -> None:
        self._jobs.journalled(events)

    def step(self) -> float | None:
        return self._jobs.step()

    def close(self) -> bool:
        """Whether nothing is left for a later manager, so that the spool has been removed."""
        self._jobs.close()
        is_done = self._jobs.is_empty and not self._has_failed_to_adopt
        if is_done:
            self._spool.remove()
        return is_done

    def _without_inherited(self, task: Task) -> Task:
        given = task.shape.environment
        if not any(given.get(name) == value for name, value in self._inherited):
            return task
        kept = {name: value for name, value in given.items() if (name, value) not in self._inherited}
        return task._replace(shape=task.shape._replace(environment=kept))
