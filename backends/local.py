"""The local pool: jobs run on this machine, under a worker that outlives the manager."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from dagman._backends.base.cards import card_attributes
from dagman._backends.base.host_settings import gpu_ids, read_host_settings
from dagman._backends.base.job_urls import url_problems
from dagman._backends.base.lend_settings import promised_attributes
from dagman._backends.base.tasks import Tasks, ad_of_survey, event_of, report_of
from dagman._backends.worker.client import recovery
from dagman._backends.worker.client.pool_client import PoolClient
from dagman._backends.worker.protocol import VERSION, Config, NewerRecords, Task
from dagman._backends.worker.reports import LAST
from dagman._backends.worker.system import disks, machine
from dagman._backends.worker.system.gpus import describe_gpus, find_gpus
from dagman.backend import Backend, Context, Event, Launch, Refused, Stopped
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import newer_format
from dagman.job import Job, Resources


class LocalBackend(Backend):
    outlives_host = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = self._settings = read_host_settings(context.settings, "[local]")
        gpus = None if settings.gpus is None else gpu_ids(settings.gpus, find_gpus)
        self._config = settings.config(context, machine.usable_cpus(), machine.usable_memory_mib(), gpus)
        self.queue_length = 120 + 4 * self._config.cpus
        # The tags of the last events that were delivered. Their records are the only evidence of how they ended,
        # until their files are on the disk and the journal says so, which it does by the time of the next sync.
        self._unsynced: list[str] = []
        self._synced: list[str] = []
        self._to_forget: list[str] = []
        self._top = os.path.dirname(context.folder)
        self._around_run = os.path.join(os.path.dirname(self._top), "")
        self._elsewhere: dict[str, str] = {}  # by tag: the folder of a job that may be on another file system
        self._lock = threading.Lock()
        self._cards: list[dict[str, Any]] | None = None  # until a job may care what they are like

    @cached_property
    def _client(self) -> PoolClient:
        return PoolClient(self.context.folder, self.context.run_id, self._config)

    @cached_property
    def _tasks(self) -> Tasks:
        config = self._config
        survey = machine.survey(config.scratch) | {"cpus": config.cpus, "memory_mib": config.memory_mib}
        attributes = {**card_attributes(config.gpus or (), self._cards or ()), **self._settings.attributes}
        attributes |= promised_attributes(config.lend)
        return Tasks(self.context, ad_of_survey(survey, len(config.gpus or ()), attributes))

    def prepare(self) -> None:
        with _reading_records():
            self._client.run([])  # the pool then loads while the first tasks are being made

    def submit(self, launches: Sequence[Launch]) -> None:
        tasks = []
        for launch in launches:
            outcome = self._match(launch)
            if isinstance(outcome, Task):
                tasks.append(outcome)
                self._note_folder(launch)
            else:
                self._client.end(report_of(outcome))
        if tasks:
            with _reading_records():
                self._client.run(tasks)

    def _note_folder(self, launch: Launch) -> None:
        """All local disks are synced anyway, but no FUSE mount, and only a named folder's disk errors count."""
        if not f"{launch.job.folder}/".startswith(self._around_run):
            self._elsewhere[launch.tag] = launch.job.folder

    def cancel(self, tags: Sequence[str]) -> None:
        self._client.cancel(tags)

    def withdraw(self, tags: Sequence[str]) -> None:
        self._client.withdraw(tags)

    def adopt(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self._note_folder(launch)
        with _reading_records():
            self._client.adopt([launch.tag for launch in launches])

    def fileno(self) -> int:
        return self._client.fileno()

    def events(self) -> list[Event]:
        reports = self._client.receive()
        with self._lock:
            self._unsynced += [report.tag for report in reports if isinstance(report, LAST)]
            to_forget, self._to_forget = self._to_forget, []
        if to_forget:
            self._client.forget(to_forget)
        return [event_of(report) for report in reports]

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.forget([*self._to_forget, *self._synced, *self._unsynced])
            self._client.close()
            del self._client

    def reconfigure(self, context: Context) -> None:
        fresh = LocalBackend(context)
        self.context, self._settings = context, fresh._settings
        self._configure(fresh._config)

    def _configure(self, config: Config) -> None:
        self._config = config
        vars(self).pop("_tasks", None)
        if "_client" in vars(self):
            self._client.configure(self._config)

    def sync_files(self) -> None:
        with self._lock:
            tags, self._unsynced = self._unsynced, []
        disks.sync([self._top, *(self._elsewhere.pop(tag, self._top) for tag in tags)])
        with self._lock:
            self._to_forget += self._synced
            self._synced = tags

    def kept_through_power_cut(self) -> set[str] | None:
        with _reading_records():
            return recovery.kept_through_power_cut(self.context.folder, self.context.run_id)

    def capacity(self) -> Resources:
        return Resources(self._config.cpus, self._config.memory_mib)

    def check(self, job: Job) -> list[Problem]:
        self._find_gpus_for(job)
        reasons = [self._tasks.why_not(Launch("", job, "")), _container_fault(job)]
        return [*(Problem(reason) for reason in reasons if reason), *url_problems(job)]

    def _match(self, launch: Launch) -> Task | Refused | Stopped:
        job = launch.job
        if job.resources.gpus or job.needs_match:
            self._find_gpus_for(job)
        if job.container and (reason := _container_fault(job)):
            return Refused(time.time(), launch.tag, reason)
        return self._tasks.match(launch)

    def _find_gpus_for(self, job: Job) -> None:
        """Looking can take seconds, so it waits until a job asks."""
        asks = job.resources.gpus or "requestgpus" in map(str.lower, job.attributes)
        if asks and self._config.gpus is None:
            self._configure(self._config._replace(gpus=find_gpus()))
        if asks and job.attributes and self._cards is None:
            self._cards = describe_gpus()
            vars(self).pop("_tasks", None)


def _container_fault(job: Job) -> str | None:
    if not job.container or machine.find_runtime(job.container.image):
        return None
    from dagman._backends.worker.job import containers

    return containers.why_no_runtime(job.container.image)


@contextmanager
def _reading_records() -> Iterator[None]:
    try:
        yield
    except NewerRecords as error:
        path, version = error.args
        raise InvalidInput(newer_format("file of records", version, VERSION, Place(path))) from None
    except PermissionError as error:
        hint = "Only the user who started these jobs can take them over or remove them. Ask them to."
        raise InvalidInput(Problem("cannot read this pool's records", Place(error.filename), hint)) from None
