"""The backend of a batch system: its settings, its checks, and the contract's calls."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar

from dagman._backends.base import bundle
from dagman._backends.base.job_urls import url_problems
from dagman._backends.base.tasks import UNIVERSES, Tasks
from dagman._backends.base.threaded import ThreadedBackend
from dagman._backends.batch.dialect import BatchRequest, Dialect
from dagman._backends.batch.dispatcher import BackendParts, BatchDispatcher, tasks_for
from dagman._backends.batch.login.record import refuse_other_place
from dagman._backends.batch.memory_fit import MemoryFit
from dagman._backends.batch.packing.choice import Packable, PackChoice
from dagman._backends.batch.request_check import RequestCheck
from dagman._backends.batch.submit_host import LeftUnreached, ThisMachine
from dagman._backends.worker.job import containers
from dagman._backends.worker.system import machine
from dagman.backend import Context, Event, Launch, Notice, Refused
from dagman.common.problems import InvalidInput, Problem
from dagman.job import Job, Resources

if TYPE_CHECKING:
    from dagman._backends.batch.login.dispatcher import LoginDispatcher


class BatchBackend(ThreadedBackend):
    """A subclass names its `dialect`, and nothing else."""

    dialect: ClassVar[type[Dialect]]
    uses_earlier_runs = True

    queue_length_key = "max_pending"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._name = os.path.basename(context.folder)
        self._dialect = self.dialect(context.settings, self._name)
        self._here = ThisMachine(context, self._dialect)
        self._packed_worker = bundle.zip_bytes()  # now, as the package may be upgraded under a live run
        self.queue_length = self._dialect.settings.max_pending
        self._memory_fit = MemoryFit()
        self._warned: set[str] = set()
        self._login: LoginDispatcher | None = None
        if self._dialect.settings.login:
            from dagman._backends.batch.login import dispatcher  # which takes long, with its SSH client

            self._login = dispatcher.LoginDispatcher(self._parts())

    def _parts(self) -> BackendParts:
        return BackendParts(
            self.context, self._dialect, self._packed_worker, self._here.inherited, self.emit, self.call_soon
        )

    @cached_property
    def _dispatcher(self) -> "BatchDispatcher | LoginDispatcher":
        return self._login or BatchDispatcher(self._parts(), self._here)

    # In the manager's thread

    def check(self, job: Job) -> list[Problem]:
        return self._check(job, None)[0]

    def check_launch(self, launch: Launch) -> list[Problem]:
        problems, request = self._check(launch.job, launch.category)
        can_ask = launch.job.universe in UNIVERSES and (self._login or not self._missing_command)
        return [*problems, *self._request_check.problems(request)] if request and can_ask else problems

    def _check(self, job: Job, category: str | None) -> tuple[list[Problem], BatchRequest | None]:
        # What a cluster behind a login offers is not known before the run.
        is_checked_later = self._login and job.universe in UNIVERSES
        reasons = [
            None if is_checked_later else self._tasks.why_not(Launch("", job, "")),
            self._missing_program(job),
        ]
        problems = [
            *(Problem(reason) for reason in reasons if reason),
            *self._ignored_requests(job, category),
            *url_problems(job),
        ]
        try:
            return problems, self._dialect.request(job, category)
        except InvalidInput as error:
            return [*problems, *error.problems], None

    def _ignored_requests(self, job: Job, category: str | None) -> Iterator[Problem]:
        """Warnings about what the job asks for, and would run without."""
        settings, system = self._dialect.settings, self.dialect.node.system
        yield from settings.misspellings(job, system, self.dialect.programs[0])
        with suppress(InvalidInput):  # for which the job is refused
            if "RequireGPUs" in job.attributes and not settings.chooses_cards(job, category):
                message = f"{system} does not tell what its GPUs are like, so the job may get any"
                hint = f"Choose them with {self.dialect.prefix}options or a type of GPU, as by a rule in dagman.toml."
                yield Problem(message, hint=hint, warning=True)

    @cached_property
    def _request_check(self) -> RequestCheck:
        return RequestCheck(self._dialect, self._login.start_for_check if self._login else self._here.start)

    def packed_capacity(self, launch: Launch) -> Resources | None:
        self._pack_choice.launches_seen += 1
        if not isinstance(self._pack_choice.of(launch), Packable):
            return None
        bounds = self._dialect.settings.packing
        return Resources(
            bounds.pack_allocations * bounds.pack_cpus, bounds.pack_allocations * bounds.pack_memory
        )

    def reconfigure(self, context: Context) -> None:
        dialect, before = self.dialect(context.settings, self._name), self._dialect
        if bool(dialect.settings.login) != bool(before.settings.login):
            message = f"login in [{self._name}] cannot be added or removed while the manager runs"
            raise InvalidInput(Problem(message, hint='Change it back, or use "dag stop" and "dag submit".'))
        if dialect.cluster != before.cluster and self._dispatcher.has_sent_jobs():
            system = self.dialect.node.system
            message = f"cluster in [{self._name}] cannot change while this run has jobs in {system}"
            raise InvalidInput(Problem(message, hint="Change it back, or wait for those jobs to end."))
        if self._login:
            self._login.change_target(context, dialect)
        self.context, self._dialect, self.queue_length = context, dialect, dialect.settings.max_pending
        for cached in ("_tasks", "_missing_command"):
            vars(self).pop(cached, None)
        self.call_soon(partial(self._dispatcher.reconfigure, context, dialect))

    def submit(self, launches: Sequence[Launch]) -> None:
        if self._login:
            self._login.expect(launches)
        super().submit(launches)

    def close(self) -> None:
        if self._login:
            self._login.stop_waiting()
        with suppress(LeftUnreached):
            super().close()

    @cached_property
    def _tasks(self) -> Tasks:
        return tasks_for(self.context, self._dialect, self._here.facts.survey)

    @cached_property
    def _pack_choice(self) -> PackChoice:
        return PackChoice(self._dialect)

    @cached_property
    def _missing_command(self) -> str | None:
        return self._here.missing_program()

    def _missing_program(self, job: Job) -> str | None:
        if self._login:
            return None
        if self._missing_command:
            advice = f"Run dag on a login node of the cluster, or name one with login in [{self._name}] of dagman.toml."
            return f"there is no {self._missing_command} on PATH. {advice}"
        if (
            job.container
            and not self._dialect.settings.setup
            and not machine.find_runtime(job.container.image)
        ):
            advice = f"If only the compute nodes have it, give setup in [{self._name}] of dagman.toml."
            return f"{containers.why_no_runtime(job.container.image)} {advice}"
        return None

    # In the backend's thread

    def emit(self, *events: Event) -> None:
        super().emit(*map(self._memory_fit.heard, events))

    def _warn_of_ignored_requests(self, launch: Launch) -> None:
        for problem in self._ignored_requests(launch.job, launch.category):
            if problem.message not in self._warned:
                self._warned.add(problem.message)
                self.emit(Notice(time.time(), f"{launch.node}: {problem.message}. {problem.hint}"))

    def on_submit(self, launches: list[Launch]) -> None:
        for launch in launches:
            self._warn_of_ignored_requests(launch)
        if self._dialect.settings.fit_memory:
            launches = [self._memory_fit.fitted(launch, self.emit) for launch in launches]
        reasons = {each.tag: reason for each in launches if (reason := self._missing_program(each.job))}
        self.emit(*(Refused(time.time(), tag, reason) for tag, reason in reasons.items()))
        self._dispatcher.submit([launch for launch in launches if launch.tag not in reasons])

    def on_cancel(self, tags: list[str]) -> None:
        self._dispatcher.cancel(tags)

    def on_withdraw(self, tags: list[str]) -> None:
        self._dispatcher.withdraw(tags)

    def on_adopt(self, launches: list[Launch]) -> None:
        if launches:
            refuse_other_place(self.context, self._dialect.settings)
        for launch in launches if self._dialect.settings.fit_memory else ():
            self._memory_fit.adopt(launch)
        self._dispatcher.adopt(launches)

    def on_journalled(self, events: list[Event]) -> None:
        self._dispatcher.journalled(events)

    def step(self) -> float | None:
        return self._dispatcher.step()

    def on_close(self) -> None:
        if "_dispatcher" in vars(self):
            self._dispatcher.close()
