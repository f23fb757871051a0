"""A `BatchDispatcher` for a cluster that shares no folder with this machine. Files travel as they do to SSH hosts: to a
stage in the cluster's own file system before the job is submitted, and back from there once it has ended."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from dagman._backends.base.host_settings import HostSettings
from dagman._backends.base.launches import LastEvent, LaunchTable
from dagman._backends.base.synced_ends import SyncedEnds
from dagman._backends.batch.dialect import Dialect
from dagman._backends.batch.dispatcher import BOUNDLESS, BOUNDLESS_GPUS, BackendParts, BatchDispatcher
from dagman._backends.batch.login.host import LoginHost
from dagman._backends.batch.login.record import remove_record, write_record
from dagman._backends.pools.machine import Machine, in_a_sandbox, need_of
from dagman._backends.pools.placed import Placed
from dagman._backends.pools.staging import TRANSIT, HostStaging
from dagman._backends.worker.batch import login_server
from dagman._backends.worker.files.scratch import remove_tree
from dagman._backends.worker.protocol import Task
from dagman._backends.worker.system.disks import refresh_folders
from dagman.backend import Checkpointed, Context, Ended, Event, Interrupted, Launch, Refused, Started, Stopped

_TEND_SECONDS = 1.0
_CLOSING_SECONDS = 2.0


class StagingDispatcher:
    """It plays the host for `HostStaging`."""

    lost_after = math.inf  # the batch system alone says that a job is lost

    def __init__(self, parts: BackendParts, host: LoginHost) -> None:
        self.name, self.new_session, self.endpoint = host.name, host.new_session, host
        self.launches: LaunchTable[Placed] = LaunchTable(self._tell)
        self._host, self._context, self._to_manager = host, parts.context, parts.emit
        self._inner = BatchDispatcher(parts._replace(emit=self._hear), host)
        self._machine = self._describe(parts.context, parts.dialect)
        self._staging = HostStaging(self, parts.context, parts)
        self._ends = SyncedEnds(anywhere=False)
        self._arrived: list[Task] = []  # their files are there, and they are yet to be submitted
        self._ended: list[LastEvent] = []  # their files are yet to be asked for
        self._tend_at = 0.0
        host.call(login_server.make_folder, host.facts.folder, repeatable=True)
        write_record(parts.context, parts.dialect.settings)

    @property
    def machine(self) -> Machine:
        return self._machine

    def reconfigure(self, context: Context, dialect: Dialect) -> None:
        self._machine = self._describe(context, dialect)
        self._inner.reconfigure(context, dialect)

    def has_sent_jobs(self) -> bool:
        return self._inner.has_sent_jobs()

    def retry_now(self) -> None:
        self._staging.retry_now()

    def submit(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self.launches.add(Placed(launch, need_of(launch), True, time.monotonic()))
            offer = self._machine.offer(launch)
            if (
                last := Refused(time.time(), launch.tag, offer)
                if isinstance(offer, str)
                else self._staging.send(launch)
            ):
                self.conclude(last)

    def cancel(self, tags: Sequence[str]) -> None:
        self._inner.cancel(self._take_back(tags, Interrupted(time.time(), "", "cancelled")))

    def withdraw(self, tags: Sequence[str]) -> None:
        self._inner.withdraw(self._take_back(tags, Interrupted(time.time(), "", "unsent")))

    def adopt(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self.launches.add(Placed(launch, need_of(launch), True, time.monotonic(), is_sent=True))
        self._staging.open(self._machine)
        self._inner.adopt(launches)

    def journalled(self, events: Sequence[Event]) -> None:
        self._inner.journalled(events)
        self._staging.drop([placed.tag for placed in self.launches.journalled(events)])

    def step(self) -> float | None:
        self._submit_arrived()
        pause = self._inner.step()
        if self._ended:
            ended, self._ended = self._ended, []
            stages = [f"{self._host.stages}/{last.tag}" for last in ended]
            self._host.call(refresh_folders, [*stages, *(f"{each}/out" for each in stages)], repeatable=True)
            for last in ended:
                self._staging.collect(self.launches.live[last.tag].launch, last)
        if (now := time.monotonic()) >= self._tend_at or not self.launches.live:
            self._tend_at = now + _TEND_SECONDS
            self._staging.tend(now)
        for event in self._ends.take():
            self._to_manager(event)
        return min(pause or math.inf, _TEND_SECONDS) if self.launches.live else pause

    def close(self) -> None:
        self._staging.close()
        self._staging.join(time.monotonic() + _CLOSING_SECONDS)
        if self._inner.close(has_other_launches=bool(self.launches.live or self.launches.concluded)):
            remove_record(self._context)
            for name in (TRANSIT, "checkpoints"):
                with suppress(OSError):
                    os.rmdir(os.path.join(self._context.folder, name))
            self._host.call(remove_tree, self._host.facts.folder)

    # For `HostStaging`

    def send(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.launches.live[task.tag].is_sent = True
        self._arrived += tasks

    def conclude(self, event: LastEvent, is_suspect: bool = True) -> None:
        self._staging.abandon(event.tag)
        self.launches.conclude(event)

    def _describe(self, context: Context, dialect: Dialect) -> Machine:
        survey = self._host.facts.survey | BOUNDLESS
        settings = dialect.settings
        if settings.setup:  # which may bring one
            survey["container_runtime"] = survey["container_runtime"] or "apptainer"
        offered = HostSettings(
            gpus=BOUNDLESS_GPUS,
            attributes=settings.attributes,
            cache=settings.cache,
            cache_size=settings.cache_size,
        )
        facts = {"survey": survey, "gpus": [], "stages": self._host.stages}
        return Machine(self.name, offered, context, facts, is_shared=False)

    def _submit_arrived(self) -> None:
        arrived, self._arrived, live = self._arrived, [], self.launches.live
        if arrived:
            self._inner.run(
                [(self._machine.settled(in_a_sandbox(live[each.tag].launch)), each) for each in arrived]
            )

    def _take_back(self, tags: Sequence[str], last: Interrupted) -> list[str]:
        """End those whose files are still on their way there, and return the tags of the others."""
        self._submit_arrived()
        for placed in self.launches.named(tags):
            if not placed.is_sent:
                self.conclude(last._replace(tag=placed.tag))
        return [placed.tag for placed in self.launches.named(tags)]

    def _hear(self, event: Event) -> None:
        if isinstance(event, Started):
            self.launches.live[event.tag].started_at = event.time
        if isinstance(event, Checkpointed):
            self._staging.checkpointed(event)
        elif not isinstance(event, LastEvent):
            self._to_manager(event)
        elif self.launches.live[event.tag].started_at or isinstance(event, Ended | Stopped):
            self._ended.append(event)
        else:
            self.conclude(event)

    def _tell(self, event: Event) -> None:
        if isinstance(event, Ended):
            self._ends.add(event, self.launches.concluded[event.tag].launch.job)
        else:
            self._to_manager(event)
