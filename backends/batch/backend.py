"""The backend of a batch system: the contract's calls, and the pace at which its parts work."""

import os
import re
import shutil
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import ClassVar

from dagman._backends.base.commands import CommandProcess, CommandThread
from dagman._backends.base.job_urls import url_problems
from dagman._backends.base.tasks import Tasks, ad_of_survey
from dagman._backends.base.threaded import ThreadedBackend
from dagman._backends.batch.canceller import Canceller
from dagman._backends.batch.dialect import Dialect
from dagman._backends.batch.launches import BatchLaunch, BatchLaunches, State
from dagman._backends.batch.spool import Spool
from dagman._backends.batch.submitter import Submitter
from dagman._backends.batch.watcher import QueueWatcher
from dagman._backends.worker.job import containers
from dagman._backends.worker.system import gpus, machine
from dagman.backend import Context, Event, Interrupted, Launch, Refused, Stopped
from dagman.common.problems import InvalidInput, Problem
from dagman.job import Job

# Whether a request fits some node is for the batch system to say.
_BOUNDLESS = {"cpus": 2**16, "memory_mib": 2**30, "disk_kib": 2**44}
_BOUNDLESS_GPUS = 2**10
_STEP_SECONDS = (0.03, 5.0)  # the least and most between two looks at the records
_STEP_SHARE = 0.05  # of the time, at most, goes into looking
_CLOSING_SECONDS = 5


class BatchBackend(ThreadedBackend):
    """A subclass names its `dialect`, and nothing else."""

    dialect: ClassVar[type[Dialect]]

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._name = os.path.basename(context.folder)
        self._dialect = self.dialect(context.settings, self._name)
        self.queue_length = self._dialect.settings.max_pending
        self._table = BatchLaunches(self._dialect, Spool(context), self.emit)
        wake = partial(self.call_soon, lambda: None)
        self._asking, self._sending, self._ending = (CommandThread(self._start, wake) for _ in range(3))
        self._watcher = QueueWatcher(self._table, self._asking)
        self._submitter = Submitter(self._table, self._sending)
        self._canceller = Canceller(self._table, self._ending)
        self._has_failed_to_adopt = False

    def check(self, job: Job) -> list[Problem]:
        reasons = [self._tasks.why_not(Launch("", job, "")), self._missing_program(job)]
        problems = [
            *(Problem(reason) for reason in reasons if reason),
            *self._dialect.settings.misspellings(job, self._table.system, self._table.submit_program),
            *url_problems(job),
        ]
        try:
            self._dialect.request(job, None)
        except InvalidInput as error:
            problems += error.problems
        return problems

    def reconfigure(self, context: Context) -> None:
        dialect = self.dialect(context.settings, self._name)
        if dialect.cluster != self._dialect.cluster and any(
            each.batch for each in list(self._table.live.values())
        ):
            message = (
                f"cluster in [{self._name}] cannot change while this run has jobs in {self._table.system}"
            )
            raise InvalidInput(Problem(message, hint="Change it back, or wait for those jobs to end."))
        self.context, self._dialect, self.queue_length = context, dialect, dialect.settings.max_pending
        for cached in ("_tasks", "_missing_command"):
            vars(self).pop(cached, None)
        self.call_soon(partial(self._take_settings, dialect))

    def _take_settings(self, dialect: Dialect) -> None:
        if dialect.cluster != self._table.dialect.cluster:
            self._table.cluster = None
        if dialect.settings != self._table.settings:
            self._table.dialect = dialect
            self._watcher.start_afresh()
            self._submitter.start_afresh()

    def on_submit(self, launches: list[Launch]) -> None:
        self._table.touch()
        for launch in launches:
            outcome = self._entry(launch)
            if isinstance(outcome, BatchLaunch):
                self._table.add(outcome)
            else:
                self.emit(outcome)

    def on_cancel(self, tags: list[str]) -> None:
        self._canceller.cancel(self._table.named(tags))

    def on_withdraw(self, tags: list[str]) -> None:
        for entry in self._table.named(tags):
            self._table.rule_out(entry, Interrupted(time.time(), entry.tag, "unsent"))

    def on_adopt(self, launches: list[Launch]) -> None:
        self._has_failed_to_adopt = True
        table, unfound = self._table, {launch.tag: launch for launch in launches}
        for batch in list(table.spool.found(table.dialect)) if launches else ():
            for position, tag in batch.tags.items():
                if launch := unfound.pop(tag, None):
                    batch.remembered += 1
                    table.add(BatchLaunch(launch, State.QUEUED, batch=batch, position=position))
        begun = table.spool.record_names(afresh=False) if unfound else set()
        for tag in unfound:
            if f"{tag}.start" in begun:
                self.emit(Interrupted(time.time(), tag, "lost", "it began, and the list of its jobs is gone"))
            else:
                self.emit(Interrupted(time.time(), tag, "unsent"))
        self._has_failed_to_adopt = False

    def on_journalled(self, events: list[Event]) -> None:
        self._table.forget(events)

    def step(self) -> float | None:
        table, began = self._table, time.monotonic()
        for commands in (self._sending, self._asking, self._ending):
            commands.collect()
        for part in (self._watcher, self._canceller, self._submitter):
            part.step(time.monotonic())
        if not (table.live or table.strays):
            return None
        # Looks thin out while nothing happens, so that a long job costs the file server next to nothing.
        now, (least, most) = time.monotonic(), _STEP_SECONDS
        pause = min((now - table.changed_at) / 10, most, table.settings.poll_interval / 4)
        return max(least, pause, min((now - began) / _STEP_SHARE, most))

    def on_close(self) -> None:
        self._asking.finish(0)
        for commands in (self._sending, self._ending):
            commands.finish(_CLOSING_SECONDS)
            commands.collect()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while (left := deadline - time.monotonic()) > 0 and self._canceller.send(time.monotonic()):
            self._ending.finish(left)
            self._ending.collect()
        if not (self._table.live or self._table.concluded or self._has_failed_to_adopt):
            self._table.spool.remove()

    def _start(self, words: Sequence[str]) -> CommandProcess:
        return CommandProcess(words, environment=dict(os.environ.items() - self._inherited))

    @cached_property
    def _inherited(self) -> set[tuple[str, str]]:
        """The manager's variables that belong to an enclosing job, or would steer the system's commands."""
        names = {*gpus.VARIABLES, *filter(re.compile(self.dialect.dropped_variables).match, os.environ)}
        if self.dialect.node.id_variable in os.environ:
            names.add("TMPDIR")
        return {item for item in os.environ.items() if item[0] in names}

    @cached_property
    def _tasks(self) -> Tasks:
        """The compute nodes are taken to be like this machine."""
        survey = machine.survey() | _BOUNDLESS | {"name": self._name}
        return Tasks(self.context, ad_of_survey(survey, _BOUNDLESS_GPUS, self._dialect.settings.attributes))

    @cached_property
    def _missing_command(self) -> str | None:
        return next((name for name in self.dialect.programs if not shutil.which(name)), None)

    def _entry(self, launch: Launch) -> BatchLaunch | Refused | Stopped:
        if reason := self._missing_program(launch.job):
            return Refused(time.time(), launch.tag, reason)
        settled = self._tasks.settle(launch)
        if not isinstance(settled, Launch):
            return settled
        try:
            request = self._dialect.request(settled.job, settled.category)
        except InvalidInput as error:
            problem = error.problems[0]
            return Refused(time.time(), launch.tag, f"{problem.message}. {problem.hint}")
        task = self._tasks.make(settled)
        environment = {
            name: value
            for name, value in task.shape.environment.items()
            if (name, value) not in self._inherited
        }
        if (
            environment != task.shape.environment or request.gpus != task.shape.gpus
        ):  # `getenv` copies them all
            task = task._replace(shape=task.shape._replace(environment=environment, gpus=request.gpus))
        return BatchLaunch(settled, State.UNSENT, request, task)

    def _missing_program(self, job: Job) -> str | None:
        if self._missing_command:
            advice = "Run dag on a login node of the cluster, or use another backend."
            return f"there is no {self._missing_command} on PATH. {advice}"
        if (
            job.container
            and not self._dialect.settings.setup
            and not machine.find_runtime(job.container.image)
        ):
            advice = f"If only the compute nodes have it, give setup in [{self._name}] of dagman.toml."
            return f"{containers.why_no_runtime(job.container.image)} {advice}"
        return None
