"""The SSH backend as the manager sees it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property, partial

from dagman._backends.base.job_urls import url_problems
from dagman._backends.base.synced_ends import SyncedEnds
from dagman._backends.base.threaded import ThreadedBackend
from dagman._backends.pools.host import Host, given_up
from dagman._backends.pools.machine import Amount, Machine, in_one_reason
from dagman._backends.pools.placement import UnplacedLaunches
from dagman._backends.pools.placement_log import Placement, Placements
from dagman._backends.pools.staging import TRANSIT, Last
from dagman._backends.ssh.session import SshSession, out_of_resources
from dagman._backends.ssh.settings import Target, read_targets
from dagman._backends.worker.job.scratch import remove_tree
from dagman.backend import Context, Ended, Event, Interrupted, Launch, Notice
from dagman.common.problems import InvalidInput, Problem
from dagman.common.transfer_errors import PermanentError, TransferError
from dagman.job import Job

CHORE_SECONDS = 1.0
_GATHER_SECONDS = 3.0  # for which the first launches wait until every host has answered, so that rank counts
_SURVEY_SECONDS = 20.0
_CLOSE_SECONDS = 12.0


class SshBackend(ThreadedBackend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._targets = read_targets(context)
        self._hosts = {target.name: Host(target, context, self) for target in self._targets}
        self._folders = {target.name: target.folder for target in self._targets}
        self._queue = UnplacedLaunches(list(self._hosts.values()), self.emit)
        self._placements = Placements(context)
        self._has_read = self._must_review = False
        self._began = 0.0  # when the placements were first written
        self._chores_due = self._blocked_until = 0.0
        self._set_aside: set[Host] = set()
        self._ends = SyncedEnds(anywhere=False)

    @classmethod
    def check_settings(cls, context: Context) -> None:
        read_targets(context, may_be_none=True)

    def reconfigure(self, context: Context) -> None:
        targets = read_targets(context)
        self._refuse_other_folders({target.name: target.folder for target in targets})
        self.context = context
        self.call_soon(partial(self._retarget, targets))

    def check(self, job: Job) -> list[Problem]:
        machines = [found for found in self._survey.values() if isinstance(found, Machine)]
        faults = {name: found for name, found in self._survey.items() if isinstance(found, TransferError)}
        may_come = not all(isinstance(fault, PermanentError) for fault in faults.values())
        problems = [
            Problem(f"cannot use {name}: {fault}", warning=bool(machines) or may_come)
            for name, fault in faults.items()
        ]
        offers = [machine.offer(Launch("", job, "")) for machine in machines]
        reasons = [offer for offer in offers if isinstance(offer, str)]
        if machines and len(reasons) == len(machines):
            problems.append(Problem(in_one_reason(reasons), warning=may_come))
        return [*problems, *url_problems(job)]

    @cached_property
    def _survey(self) -> dict[str, Machine | TransferError]:
        """Ask every host what it has. With no run to look for, its folders are taken to be shared."""

        def ask(session: SshSession) -> dict[str, object] | TransferError:
            try:
                return {**session.open("survey"), "shared": True}
            except TransferError as error:
                return error

        sessions = [SshSession(target, self.context) for target in self._targets]
        with ThreadPoolExecutor(len(sessions)) as threads:
            try:
                answers = [threads.submit(ask, session) for session in sessions]
                late = wait(answers, _SURVEY_SECONDS).not_done
            except RuntimeError as error:  # no thread is to be had
                return {target.name: out_of_resources(error) for target in self._targets}
            finally:
                for session in sessions:
                    session.close()
        found: dict[str, Machine | TransferError] = {}
        for target, answer in zip(self._targets, answers, strict=True):
            facts = TransferError("it did not answer in time") if answer in late else answer.result()
            found[target.name] = Machine(target, self.context, facts) if isinstance(facts, dict) else facts
        return found

    def on_adopt(self, launches: list[Launch]) -> None:
        self._has_read = True
        self._placements.read(launch.tag for launch in launches)
        self._refuse_other_folders(self._folders)
        for launch in launches:
            placement = self._placements.live.get(launch.tag)
            if placement and placement.host in self._hosts:
                self._hosts[placement.host].adopt(launch, placement.travels, placement.own_name)
            elif placement:
                reason = f"its host {placement.host} is no longer in dagman.toml"
                self.emit(given_up([launch], reason), Interrupted(time.time(), launch.tag, "lost", reason))
            elif self._placements.is_damaged:
                self.emit(Interrupted(time.time(), launch.tag, "lost", f"{self._placements.path} is damaged"))
            else:
                self.emit(Interrupted(time.time(), launch.tag, "unsent"))

    def on_submit(self, launches: list[Launch]) -> None:
        if not self._has_read:
            self.on_adopt([])  # a newer version's file must be left untouched
        self._queue.add(launches)

    def on_cancel(self, tags: list[str]) -> None:
        self.emit(*(Interrupted(time.time(), tag, "cancelled") for tag in self._queue.remove(tags)))
        for host, theirs in self._by_host(tags).items():
            host.recall("cancel", theirs)

    def on_withdraw(self, tags: list[str]) -> None:
        self.emit(*(Interrupted(time.time(), tag, "unsent") for tag in self._queue.remove(tags)))
        for host, theirs in self._by_host(tags).items():
            host.recall("withdraw", theirs)

    def on_journalled(self, events: list[Event]) -> None:
        tags = [event.tag for event in events if isinstance(event, Last)]
        for host, theirs in self._by_host(tags).items():
            host.forget(theirs)
        for tag in tags:
            self._placements.live.pop(tag, None)

    def host_changed(self, unsent: list[Launch]) -> None:
        self._queue.add(unsent)
        self._must_review = True

    def emit_when_synced(self, ended: Ended, job: Job) -> None:
        self._ends.add(ended, job)

    def step(self) -> float | None:
        self.emit(*self._ends.take())
        now, hosts = time.monotonic(), self._hosts.values()
        if not (self._began or self._record({}, now)):
            return CHORE_SECONDS
        self._began = self._began or now
        due = min(host.connection.keep_up(now) for host in hosts if host.placed or not host.is_retired)
        if now >= self._chores_due:
            self._chores_due = now + CHORE_SECONDS
            for host in hosts:
                host.tend(now, has_company=len(hosts) > 1)
        if self._must_review:
            self._must_review = False
            self._queue.review()
        self._name_failing_hosts()
        is_gathering = now < self._began + _GATHER_SECONDS and any(host.is_untried for host in hosts)
        if self._queue and not is_gathering and now >= self._blocked_until:
            self._place(now)
        return min(self._chores_due, due) - now

    def on_close(self) -> None:
        hosts = self._hosts.values()
        for host in hosts:
            host.let_go()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for host in hosts:
            host.finish(deadline)
        self._placements.close()
        if self._began:
            remove_tree(os.path.join(self.context.folder, TRANSIT))
            for folder in (os.path.join(self.context.folder, "checkpoints"), self.context.folder):
                with suppress(OSError):
                    os.rmdir(folder)

    def _refuse_other_folders(self, folders: dict[str, str]) -> None:
        """In another folder a host would find no record of its jobs, and they would run again. From any thread."""
        for name, _, folder, _ in set(self._placements.live.copy().values()):
            if folders.get(name, folder) != folder:
                hint = f'Set folder = "{folder}" for it in dagman.toml again, until those jobs are over.'
                raise InvalidInput(Problem(f"the jobs on {name} have their records in {folder}", hint=hint))

    def _retarget(self, targets: list[Target]) -> None:
        for name in self._hosts.keys() - {target.name for target in targets}:
            self._hosts[name].retire()
        for target in targets:
            if not (host := self._hosts.get(target.name)):
                self._hosts[target.name] = Host(target, self.context, self)
            elif host.placed and target.folder != self._folders[target.name]:
                continue  # it has got a job since `reconfigure` looked
            else:
                host.retarget(target)
            self._folders[target.name] = target.folder
        self._queue.hosts = [self._hosts[target.name] for target in targets]
        self._must_review = True

    def _by_host(self, tags: list[str]) -> dict[Host, list[str]]:
        found: dict[Host, list[str]] = {}
        for tag in tags:
            if (placement := self._placements.live.get(tag)) and (host := self._hosts.get(placement.host)):
                found.setdefault(host, []).append(tag)
        return found

    def _place(self, now: float) -> None:
        shares: dict[Host, list[tuple[Launch, Amount]]] = {}
        for launch, host, need in self._queue.choose(now):
            shares.setdefault(host, []).append((launch, need))
        placed: dict[str, Placement] = {}
        for host, share in shares.items():
            assert host.machine
            placement = Placement(
                host.name, not host.machine.is_shared, self._folders[host.name], host.own_name
            )
            placed.update((launch.tag, placement) for launch, _ in share)
        if placed and not self._record(placed, now):
            self._queue.add(launch for share in shares.values() for launch, _ in share)
            return
        for host, share in shares.items():
            host.run(share, now)

    def _record(self, placed: dict[str, Placement], now: float) -> bool:
        try:
            self._placements.add(placed)
        except OSError as error:
            if not self._blocked_until:
                cause = f"cannot write {self._placements.path}: {error.strerror}"
                self.emit(Notice(time.time(), f"{cause}. No job goes to an SSH host until that is mended."))
            self._blocked_until = now + CHORE_SECONDS
            return False
        self._blocked_until = 0
        return True

    def _name_failing_hosts(self) -> None:
        failing = {host for host in self._hosts.values() if host.health.is_failing}
        for host in self._set_aside - failing:
            self.emit(Notice(time.time(), f"{host.name} has run a job well, and is in use again"))
        self._set_aside &= failing
        if failing and any(
            host.connection.is_up and not host.health.failures for host in self._hosts.values()
        ):
            for host in failing - self._set_aside:
                cause = (
                    f"{host.health.failures} jobs in a row failed there (last, {host.health.last_failure})"
                )
                self.emit(Notice(time.time(), f"{host.name} is set aside: {cause}. It is tried again later."))
            self._set_aside = failing
