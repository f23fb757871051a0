"""The batch jobs of a run, whether each runs one task or holds an allocation. All in the backend's thread."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from dagman._backends.base.commands import CommandThread
from dagman._backends.batch.canceller import Canceller
from dagman._backends.batch.dialect import BatchRequest, Dialect
from dagman._backends.batch.launches import BatchLaunch, BatchLaunches, State
from dagman._backends.batch.spool import Spool
from dagman._backends.batch.submitter import Submitter
from dagman._backends.batch.watcher import QueueWatcher
from dagman._backends.worker.batch.single import AllocationTask
from dagman._backends.worker.protocol import Task
from dagman.backend import Event, Interrupted, Launch, Refused
from dagman.common.problems import InvalidInput
from dagman.job import Resources, Supervision

_STEP_SECONDS = (0.03, 5.0)  # the least and most between two looks at the records
_STEP_SHARE = 0.05  # of the time, at most, goes into looking
_CLOSING_SECONDS = 5


class BatchJobs:
    def __init__(
        self, dialect: Dialect, spool: Spool, emit: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        self.table = BatchLaunches(dialect, spool, emit)
        self._asking, self._sending, self._ending = (CommandThread(spool.host.start, wake) for _ in range(3))
        self._watcher = QueueWatcher(self.table, self._asking)
        self._submitter = Submitter(self.table, self._sending)
        self._canceller = Canceller(self.table, self._ending)

    @property
    def is_empty(self) -> bool:
        """Whether no later manager could need the spool for these jobs."""
        return not (self.table.live or self.table.concluded)

    def reconfigure(self, dialect: Dialect) -> None:
        if dialect.cluster != self.table.dialect.cluster:
            self.table.cluster = None
        if dialect.settings != self.table.settings:
            self.table.dialect = dialect
            self._watcher.start_afresh()
            self._submitter.start_afresh()

    def submit(self, launch: Launch, task: Task) -> None:
        if request := self._request(launch):
            if request.gpus != task.shape.gpus:
                task = task._replace(shape=task.shape._replace(gpus=request.gpus))
            self.table.add(BatchLaunch(launch, State.UNSENT, request, task))

    def allocate(
        self,
        tag: str,
        like: Launch,
        resources: Resources,
        seconds: float,
        module: str,
        arguments: Sequence[Any],
    ) -> None:
        """Ask for a job in the queue of `like`, in which the worker calls `main(node, *arguments)` of this module."""
        commands = {**like.job.commands, f"{self.table.dialect.prefix}time": f"{seconds:.0f}s"}
        job = replace(like.job, resources=resources, supervision=Supervision(), commands=commands)
        launch = Launch(tag, job, "dagman-pool", like.category, cluster=-1, order=like.order)
        if request := self._request(launch):
            self.table.add(BatchLaunch(launch, State.UNSENT, request, AllocationTask(module, tag, arguments)))

    def _request(self, launch: Launch) -> BatchRequest | None:
        self.table.touch()
        try:
            return self.table.dialect.request(launch.job, launch.category)
        except InvalidInput as error:
            problem = error.problems[0]
            self.table.emit(Refused(time.time(), launch.tag, f"{problem.message}. {problem.hint}"))
            return None

    def cancel(self, tags: Iterable[str]) -> None:
        self._canceller.cancel(self.table.named(tags))

    def withdraw(self, tags: Iterable[str]) -> None:
        self.table.rule_out(
            *(Interrupted(time.time(), entry.tag, "unsent") for entry in self.table.named(tags))
        )

    def adopt(self, launches: Sequence[Launch]) -> None:
        table, unfound = self.table, {launch.tag: launch for launch in launches}
        for batch in list(table.spool.found(table.dialect)) if launches else ():
            for position, tag in batch.tags.items():
                if launch := unfound.pop(tag, None):
                    batch.remembered += 1
                    table.add(BatchLaunch(launch, State.QUEUED, batch=batch, position=position))
        begun = table.spool.record_names(afresh=False) if unfound else set()
        for tag in unfound:
            if f"{tag}.start" in begun:
                table.emit(
                    Interrupted(time.time(), tag, "lost", "it began, and the list of its jobs is gone")
                )
            else:
                table.emit(Interrupted(time.time(), tag, "unsent"))

    def journalled(self, events: Iterable[Event]) -> None:
        self.table.forget(events)

    def step(self) -> float | None:
        """Returns the seconds after which to call it again, or None if there is nothing to wait for."""
        table, began = self.table, time.monotonic()
        for commands in (self._sending, self._asking, self._ending):
            commands.collect()
        for part in (self._watcher, self._canceller, self._submitter):
            part.step(time.monotonic())
        if not (table.live or table.strays):
            return None
        # Looks thin out while nothing happens, so that a long job costs the file server next to nothing.
        least, most = _STEP_SECONDS
        pause = min((time.monotonic() - table.changed_at) / 10, most, table.settings.poll_interval / 4)
        return max(least, pause, min((time.monotonic() - began) / _STEP_SHARE, most))

    def close(self) -> None:
        self._asking.finish(0)
        for commands in (self._sending, self._ending):
            commands.finish(_CLOSING_SECONDS)
            commands.collect()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while (left := deadline - time.monotonic()) > 0 and self._canceller.send(time.monotonic()):
            self._ending.finish(left)
            self._ending.collect()
