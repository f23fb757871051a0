"""The base of a backend that runs its launches on pools which come and go."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from dagman._backends.base.launches import LastEvent
from dagman._backends.base.synced_ends import SyncedEnds
from dagman._backends.base.threaded import ThreadedBackend
from dagman._backends.pools.crowding import Crowding
from dagman._backends.pools.host import Host, given_up
from dagman._backends.pools.link import Endpoint
from dagman._backends.pools.placement import UnplacedLaunches
from dagman._backends.pools.placement_log import Placement, Placements
from dagman._backends.pools.staging import TRANSIT
from dagman._backends.worker.files.scratch import remove_tree
from dagman._backends.worker.pool.packing import Amount
from dagman.backend import Context, Ended, Event, Interrupted, Launch, Notice
from dagman.common.problems import InvalidInput, Problem
from dagman.job import Job

TEND_SECONDS = 1.0
_GATHER_SECONDS = 3.0  # for which the first launches wait until every host has answered, so that rank counts
_CLOSE_SECONDS = 12.0


class PoolSet(ThreadedBackend):
    def __init__(self, context: Context, endpoints: Sequence[Endpoint], format_name: str) -> None:
        """`format_name` heads the file of placements."""
        super().__init__(context)
        self._hosts = {endpoint.name: Host(endpoint, context, self) for endpoint in endpoints}
        self._crowding = Crowding()
        self._queue = UnplacedLaunches(list(self._hosts.values()), self.emit)
        self._placements = Placements(context, format_name)
        self._has_read = self._must_review = False
        self._began = 0.0  # when the placements were first written
        self._tend_at = self._blocked_until = 0.0
        self._set_aside: set[Host] = set()
        self._ends = SyncedEnds(anywhere=False)

    def set_endpoints(self, endpoints: Sequence[Endpoint]) -> None:
        """From any thread. A host that is left out gets no more launches."""
        self._refuse_other_folders({endpoint.name: endpoint.folder for endpoint in endpoints})
        self.call_soon(partial(self._take_endpoints, endpoints))

    def on_adopt(self, launches: list[Launch]) -> None:
        self._has_read = True
        self._placements.read(launch.tag for launch in launches)
        self._refuse_other_folders({name: host.endpoint.folder for name, host in self._hosts.items()})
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
        self._queue.take_back(tags, "cancelled")
        for host, theirs in self._by_host(tags).items():
            host.recall("cancel", theirs)

    def on_withdraw(self, tags: list[str]) -> None:
        self._queue.take_back(tags, "unsent")
        for host, theirs in self._by_host(tags).items():
            host.recall("withdraw", theirs)

    def on_journalled(self, events: list[Event]) -> None:
        lasts = {event.tag: event for event in events if isinstance(event, LastEvent)}
        for host, theirs in self._by_host(list(lasts)).items():
            host.journalled([lasts[tag] for tag in theirs])
        for tag in lasts:
            self._placements.live.pop(tag, None)

    def host_changed(self, unsent: list[Launch]) -> None:
        self._queue.add(unsent)
        self._must_review = True

    def ad_changed(self) -> None:
        self._must_review |= self._queue.may_read_state

    def emit_when_synced(self, ended: Ended, job: Job) -> None:
        self._ends.add(ended, job)

    def step(self) -> float | None:
        self.emit(*self._ends.take())
        now, hosts = time.monotonic(), self._hosts.values()
        if not (self._began or self._record({}, now)):
            return TEND_SECONDS
        self._began = self._began or now
        due = min(host.connection.keep_up(now) for host in hosts if host.has_launches or not host.is_retired)
        if is_tending := now >= self._tend_at:
            self._tend_at = now + TEND_SECONDS
            for host in hosts:
                host.tend(now, has_other_hosts=len(hosts) > 1)
            self._crowding.relieve(hosts, now)
        if self._must_review:
            self._must_review = False
            self._queue.review()
        self._name_failing_hosts()
        is_gathering = now < self._began + _GATHER_SECONDS and any(host.is_untried for host in hosts)
        if self._queue and not is_gathering and now >= self._blocked_until:
            self._place(now)
        if is_tending and not is_gathering:  # only what no awake host has taken is worth waking one for
            self._tend_power(now)
        return min(self._tend_at, due) - now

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

    def _take_endpoints(self, endpoints: Sequence[Endpoint]) -> None:
        for name in self._hosts.keys() - {endpoint.name for endpoint in endpoints}:
            self._hosts[name].is_retired = True
        for endpoint in endpoints:
            if not (host := self._hosts.get(endpoint.name)):
                self._hosts[endpoint.name] = Host(endpoint, self.context, self)
            # It may have got a job since `set_endpoints` looked.
            elif not host.has_launches or endpoint.folder == host.endpoint.folder:
                host.reconfigure(endpoint)
        self._queue.hosts = [self._hosts[endpoint.name] for endpoint in endpoints]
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
            placement = Placement(host.name, not host.machine.is_shared, host.endpoint.folder, host.own_name)
            placed.update((launch.tag, placement) for launch, _ in share)
        if placed and not self._record(placed, now):
            self._queue.add(launch for share in shares.values() for launch, _ in share)
            return
        for host, share in shares.items():
            host.run(share, now)

    def _tend_power(self, now: float) -> None:
        if not (hosts := [host for host in self._hosts.values() if host.can_be_woken]):
            return
        if any(host.launches.concluded for host in hosts):
            self.ask_for_journalled()  # until then they keep their host awake
        wanted = self._queue.hosts_to_keep_awake()
        for host in hosts:
            host.tend_power(now, is_wanted=host in wanted)

    def _record(self, placed: dict[str, Placement], now: float) -> bool:
        try:
            self._placements.add(placed)
        except OSError as error:
            if not self._blocked_until:
                cause = f"cannot write {self._placements.path}: {error.strerror}"
                self.emit(Notice(time.time(), f"{cause}. No job goes to a host until that is mended."))
            self._blocked_until = now + TEND_SECONDS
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
