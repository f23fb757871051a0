"""What a host offers, from its own survey and the user's settings, and whether a job fits it."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dagman._backends.base.cards import card_attributes
from dagman._backends.base.host_settings import HostSettings, gpu_ids
from dagman._backends.base.tasks import Tasks, ad_of_survey
from dagman._backends.pools.holdings import Holdings
from dagman._backends.worker.job import containers
from dagman._backends.worker.lending.conditions import Conditions, machine_attributes
from dagman._backends.worker.pool import packing
from dagman._backends.worker.pool.packing import Amount
from dagman._backends.worker.system.machine import runtimes_for
from dagman.backend import Context, Launch
from dagman.job import Job
from dagman.language.classad import Ad
from dagman.language.submit.clashes import sandbox_clashes
from dagman.matching import UnsettledMacro, mismatch, rank, settle

_REASONS_SHOWN = 4
_OFFERS_KEPT = 256
_LEFT_ALONE = machine_attributes("Unclaimed", 2**31 - 1, 0)  # the most that a lent host can come to offer
_STATE_ATTRIBUTE = re.compile(rf"\b({'|'.join(_LEFT_ALONE)})\b", re.IGNORECASE)


class Offer(NamedTuple):
    need: Amount
    rank: float


class Machine:
    def __init__(
        self, name: str, settings: HostSettings, context: Context, facts: Mapping[str, Any], is_shared: bool
    ) -> None:
        """`facts` are the host's own: its `survey`, `gpus`, folder of `stages`, and what it has `cached`."""
        survey = facts["survey"]
        self.name = name
        self.is_shared = is_shared
        self.stages: str = facts["stages"]
        self.holdings = Holdings(facts.get("cached", {}))
        gpus = gpu_ids(settings.gpus, lambda: facts["gpus"])
        # Its Python is ours, as only a host that shares our folders is given URLs to fetch.
        self.config = settings.config(context, survey["cpus"], survey["memory_mib"], gpus)
        self.size = packing.size_of(self.config.cpus, self.config.memory_mib, len(gpus))
        described = {**survey, "name": self.name, "cpus": self.size[0], "memory_mib": self.size[1]}
        attributes = {**card_attributes(gpus, facts.get("cards", ())), **settings.attributes}
        has_owner_files = facts.get("has_owner_files", False)
        self.is_lent = settings.lend is not None or has_owner_files
        self._own_ad = ad_of_survey(described, len(gpus), attributes)
        self.tasks = Tasks(context, Ad(_LEFT_ALONE, self._own_ad) if self.is_lent else self._own_ad)
        self._known_conditions = Conditions() if has_owner_files else Conditions(**settings.lend or {})
        self._utc_offset: int = facts.get("utc_offset", 0)
        self._runtime = os.path.basename(survey["container_runtime"] or "")
        self._plain_offers: dict[object, Offer | str] = {}

    def offer(self, launch: Launch) -> Offer | str:
        """What the launch would take of this host and how well it likes it, or why it can never run here."""
        job = launch.job
        if not (self.is_shared or job.transfer.sandbox) and _forbids_transfer(job):
            return (
                f"it says should_transfer_files = NO, but {self.name} shares no folder with this machine. "
                "Remove that line, or set shared_filesystem = true for the host if it does."
            )
        if not (self.is_shared or job.transfer.sandbox):  # one that asks for a sandbox has been checked
            for clash in sandbox_clashes(job):
                return f"{self.name} shares no folder with this machine, so {clash.message}. {clash.hint}"
        if job.attributes or job.needs_match:
            return self._offer(launch)
        likeness = job.universe, job.resources, job.container, launch.is_service
        if likeness not in self._plain_offers:
            if len(self._plain_offers) >= _OFFERS_KEPT:
                self._plain_offers.clear()
            self._plain_offers[likeness] = self._offer(launch)
        return self._plain_offers[likeness]

    def set_state(self, reason: str, keyboard_idle: float | None, load: float | None) -> None:
        self.is_lent = True
        state = machine_attributes("Owner" if reason else "Unclaimed", keyboard_idle, load)
        self.tasks.machine = Ad(state, self._own_ad)

    def may_come_to_suit(self, launch: Launch) -> bool:
        """Whether it is only the host's present state that keeps this launch out."""
        if not (self.is_lent and reads_state(launch.job) and self.tasks.why_not(launch)):
            return False
        return not mismatch(launch, Ad(_LEFT_ALONE, self._own_ad))

    def why_out_of_hours(self) -> str:
        """As far as we can tell while it sleeps."""
        return self._known_conditions.why_out_of_hours(time.gmtime(time.time() + self._utc_offset))

    def settled(self, launch: Launch) -> Launch:
        """With its requests and `$$()` as they are here. Where one has no value, `Tasks` holds the job."""
        try:
            return settle(launch, self.tasks.machine)
        except UnsettledMacro:
            return launch

    def _offer(self, launch: Launch) -> Offer | str:
        if reason := self.tasks.why_not(launch):
            return reason
        settled = self.settled(launch)
        job = settled.job
        if job.container and self._runtime not in runtimes_for(job.container.image):
            return f"on {self.name}, {containers.why_no_runtime(job.container.image)}"
        return Offer(need_of(settled), rank(launch, self.tasks.machine))


def reads_state(job: Job) -> bool:
    """Whether its match with a lent host may change from one report to the next."""
    return any(map(_STATE_ATTRIBUTE.search, job.attributes.values()))


def need_of(launch: Launch) -> Amount:
    cpus, memory_mib, _, gpus = launch.job.resources
    return packing.need_of(launch.job.universe, cpus, memory_mib, gpus, launch.is_service)


def in_a_sandbox(launch: Launch) -> Launch:
    return replace(launch, job=replace(launch.job, transfer=launch.job.transfer._replace(sandbox=True)))


def in_one_reason(reasons: Sequence[str]) -> str:
    """Each host's reason ends in advice, which is given only once."""
    reasons = list(dict.fromkeys(reasons))
    if len(reasons) == 1:
        return reasons[0]
    parts = [reason.removesuffix(".").rpartition(". ") for reason in reasons[:_REASONS_SHOWN]]
    causes = [cause or last for cause, _, last in parts]
    more = [f"and {len(reasons) - len(parts)} more"] if len(reasons) > len(parts) else []
    advice = dict.fromkeys(f" {last}." for cause, _, last in parts if cause)
    return f"no host can take it: {'; '.join([*causes, *more])}.{''.join(advice)}"


def _forbids_transfer(job: Job) -> bool:
    return job.commands.get("should_transfer_files", "").strip('"').upper() in ("NO", "FALSE")
