"""The Slurm backend: the contract's calls, and the pace at which its parts work."""

import os
import shutil
import time
from dataclasses import replace
from functools import cached_property, partial

from dagman._backends.base.job_urls import url_problems
from dagman._backends.base.tasks import Tasks, ad_of_survey
from dagman._backends.base.threaded import ThreadedBackend
from dagman._backends.batch.canceller import Canceller
from dagman._backends.batch.launches import BatchLaunch, BatchLaunches, Stage
from dagman._backends.batch.settings import SlurmSettings, read_settings
from dagman._backends.batch.slurm.options import misspellings, request_of
from dagman._backends.batch.slurm.replies import CommandThread, is_inherited
from dagman._backends.batch.spool import Spool
from dagman._backends.batch.submitter import Submitter
from dagman._backends.batch.watcher import QueueWatcher
from dagman._backends.worker.job import containers
from dagman._backends.worker.protocol import Task
from dagman._backends.worker.system import machine
from dagman.backend import Context, Event, Interrupted, Launch, Refused, Stopped
from dagman.common.problems import InvalidInput, Problem
from dagman.job import Job

_COMMANDS = ("sbatch", "squeue", "scancel", "scontrol")
# Whether a request fits some node is for Slurm to say.
_BOUNDLESS = {"cpus": 2**16, "memory_mib": 2**30, "disk_kib": 2**44}
_BOUNDLESS_GPUS = 2**10
_STEP_SECONDS = (0.03, 5.0)  # the least and most between two looks at the records
_STEP_SHARE = 0.05  # of the time, at most, goes into looking
_CLOSING_SECONDS = 5


class SlurmBackend(ThreadedBackend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._name = os.path.basename(context.folder)
        settings = self._settings = read_settings(context.settings, self._name)
        self.queue_length = settings.max_pending
        self._tickets = BatchLaunches(Spool(context, settings), self.emit)
        wake = partial(self.call_soon, lambda: None)
        self._asking, self._sending, self._ending = (CommandThread(settings.cluster, wake) for _ in range(3))
        self._watcher = QueueWatcher(self._tickets, self._asking)
        self._submitter = Submitter(self._tickets, self._sending)
        self._canceller = Canceller(self._tickets, self._ending)
        self._has_failed_to_adopt = False

    def check(self, job: Job) -> list[Problem]:
        reasons = [self._tasks.why_not(Launch("", job, "")), self._missing_program(job)]
        problems = [
            *(Problem(reason) for reason in reasons if reason),
            *misspellings(job),
            *url_problems(job),
        ]
        try:
            request_of(job, None, self._settings)
        except InvalidInput as error:
            problems += error.problems
        return problems

    def reconfigure(self, context: Context) -> None:
        settings = read_settings(context.settings, self._name)
        has_sent = any(ticket.batch for ticket in list(self._tickets.live.values()))
        if settings.cluster != self._settings.cluster and has_sent:
            message = f"cluster in [{self._name}] cannot change while this run has jobs in Slurm"
            raise InvalidInput(Problem(message, hint="Change it back, or wait for those jobs to end."))
        self.context, self._settings, self.queue_length = context, settings, settings.max_pending
        for cached in ("_tasks", "_missing_command"):
            vars(self).pop(cached, None)
        self.call_soon(partial(self._take_settings, settings))

    def _take_settings(self, settings: SlurmSettings) -> None:
        tickets = self._tickets
        if settings == tickets.settings:
            return
        if settings.cluster != tickets.settings.cluster:
            tickets.cluster = None
            for lane in (self._asking, self._sending, self._ending):
                lane.cluster = settings.cluster
        tickets.spool.settings = settings
        self._watcher.start_afresh()
        self._submitter.start_afresh()

    def on_submit(self, launches: list[Launch]) -> None:
        for launch in launches:
            outcome = self._ticket(launch)
            if isinstance(outcome, BatchLaunch):
                self._tickets.add(outcome)
            else:
                self.emit(outcome)

    def on_cancel(self, tags: list[str]) -> None:
        self._canceller.cancel(self._tickets.named(tags))
        self._tickets.touch()

    def on_withdraw(self, tags: list[str]) -> None:
        for ticket in self._tickets.named(tags):
            self._tickets.rule_out(ticket, Interrupted(time.time(), ticket.tag, "unsent"))

    def on_adopt(self, launches: list[Launch]) -> None:
        self._has_failed_to_adopt = True
        unfound = {launch.tag: launch for launch in launches}
        for batch in list(self._tickets.spool.found()) if launches else ():
            for position, tag in enumerate(batch.tags):
                if launch := unfound.pop(tag, None):
                    batch.remembered += 1
                    self._tickets.add(
                        BatchLaunch(launch, Stage.SENT, time.monotonic(), batch=batch, position=position)
                    )
        begun = self._tickets.spool.record_names(afresh=False) if unfound else set()
        for tag in unfound:
            if f"{tag}.start" in begun:
                self.emit(Interrupted(time.time(), tag, "lost", "it began, and the list of its jobs is gone"))
            else:
                self.emit(Interrupted(time.time(), tag, "unsent"))
        self._has_failed_to_adopt = False

    def on_journalled(self, events: list[Event]) -> None:
        self._tickets.journalled(events)

    def step(self) -> float | None:
        tickets, began = self._tickets, time.monotonic()
        for lane in (self._sending, self._asking, self._ending):
            lane.collect()
        for part in (self._watcher, self._canceller, self._submitter):
            part.step(time.monotonic())
        if not (tickets.live or tickets.strays):
            return None
        # Looks thin out while nothing happens, so that a long job costs the file server next to nothing.
        now, (least, most) = time.monotonic(), _STEP_SECONDS
        pause = min((now - tickets.changed_at) / 10, most, self._settings.poll_interval / 4)
        return max(least, pause, min((now - began) / _STEP_SHARE, most))

    def on_close(self) -> None:
        self._asking.finish(0)
        for lane in (self._sending, self._ending):
            lane.finish(_CLOSING_SECONDS)
            lane.collect()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while (left := deadline - time.monotonic()) > 0 and self._canceller.send(time.monotonic()):
            self._ending.finish(left)
            self._ending.collect()
        if not (self._tickets.live or self._tickets.concluded or self._has_failed_to_adopt):
            self._tickets.spool.remove()

    @cached_property
    def _tasks(self) -> Tasks:
        """The compute nodes are taken to be like this machine."""
        survey = machine.survey() | _BOUNDLESS | {"name": self._name}
        return Tasks(self.context, ad_of_survey(survey, _BOUNDLESS_GPUS, self._settings.attributes))

    @cached_property
    def _missing_command(self) -> str | None:
        return next((name for name in _COMMANDS if not shutil.which(name)), None)

    @cached_property
    def _inherited(self) -> set[tuple[str, str]]:
        return {(name, value) for name, value in os.environ.items() if is_inherited(name)}

    def _ticket(self, launch: Launch) -> BatchLaunch | Refused | Stopped:
        if reason := self._missing_program(launch.job):
            return Refused(time.time(), launch.tag, reason)
        task = self._tasks.match(launch)
        if not isinstance(task, Task):
            return task
        shape = task.shape
        if self._inherited:  # which `getenv` has copied
            environment = dict(item for item in shape.environment.items() if item not in self._inherited)
            task = task._replace(shape=shape._replace(environment=environment))
        settled = launch.job.resources._replace(cpus=shape.cpus, memory_mib=shape.memory_mib, gpus=shape.gpus)
        if settled != launch.job.resources:
            launch = replace(launch, job=replace(launch.job, resources=settled))
        try:
            request = request_of(launch.job, launch.category, self._settings)
        except InvalidInput as error:
            problem = error.problems[0]
            return Refused(time.time(), launch.tag, f"{problem.message}. {problem.hint}")
        if request.gpus != shape.gpus:
            task = task._replace(shape=task.shape._replace(gpus=request.gpus))
        return BatchLaunch(launch, Stage.UNSENT, time.monotonic(), request, task)

    def _missing_program(self, job: Job) -> str | None:
        if self._missing_command:
            advice = "Run dag on a login node of the cluster, or use another backend."
            return f"there is no {self._missing_command} on PATH. {advice}"
        if job.container and not self._settings.setup and not machine.find_runtime(job.container.image):
            advice = f"If only the compute nodes have it, give setup in [{self._name}] of dagman.toml."
            return f"{containers.why_no_runtime(job.container.image)} {advice}"
        return None
