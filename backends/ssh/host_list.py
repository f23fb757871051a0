"""Asking this machine and the SSH hosts who uses them, for `dag pool`."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypedDict

from dagman._backends.base.host_settings import HostSettings, read_host_settings
from dagman._backends.ssh.session import SshSession
from dagman._backends.ssh.settings import Target, read_targets
from dagman._backends.worker.account.overview import overview
from dagman._backends.worker.lending.status import describe
from dagman._backends.worker.system import machine
from dagman._backends.worker.system.gpus import find_gpus
from dagman.backend import Context
from dagman.common.setting_places import only
from dagman.common.site import Site
from dagman.common.tables import table_in
from dagman.common.transfer_errors import HostDown, TransferError

_ANSWER_SECONDS = 20.0


class HostRow(TypedDict):
    host: str
    backend: str
    state: str  # idle, busy, owner, asleep or away
    error: str  # why it is asleep or away
    cpus: int | None  # here and below: None for a host that has not answered
    memory_mib: int | None
    gpus: int | None
    lending: dict[str, Any] | None  # None if it is not lent
    account: str | None  # the folder
    is_lab: bool
    unusable_lab: (
        str | None
    )  # a lab's folder that is there, but not for this user to write together with others
    runs: list[dict[str, Any]]


def list_hosts(site: Site) -> list[HostRow]:
    settings = read_host_settings(table_in(site, "local"), "[local]")
    sessions: dict[SshSession, tuple[Target, str]] = {}
    for backend, table in site.items():
        if isinstance(table, dict) and table.get("type", backend) == "ssh":
            context = Context("pool", "", only(table, lambda key: key != "type"), site)
            targets = read_targets(context, may_be_none=True)
            sessions |= {SshSession(target, context): (target, backend) for target in targets}
    with ThreadPoolExecutor(len(sessions) or 1) as threads:
        try:
            answers = [threads.submit(_ask, session) for session in sessions]
            here = _row(os.uname().nodename, "local", settings, _facts_here(settings))
            late = wait(answers, _ANSWER_SECONDS).not_done
        finally:
            for session in sessions:
                session.close()
    rows = [here]
    for (target, backend), answer in zip(sessions.values(), answers, strict=True):
        facts = HostDown("it did not answer in time") if answer in late else answer.result()
        if isinstance(facts, TransferError):
            rows.append(_silent_row(target, backend, facts))
        else:
            rows.append(_row(target.name, backend, target.worker, facts))
    return rows


def _ask(session: SshSession) -> dict[str, Any] | TransferError:
    try:
        return session.open("survey")
    except TransferError as error:
        return error


def _facts_here(settings: HostSettings) -> dict[str, Any]:
    return {
        "survey": machine.survey(),
        "gpus": find_gpus() if settings.gpus is None else [],
        "lending": describe(settings.lend, is_guest=False),
        "account": overview(),
    }


def _row(name: str, backend: str, settings: HostSettings, facts: Mapping[str, Any]) -> HostRow:
    survey, account, lending = facts["survey"], facts["account"], facts["lending"]
    gpus = facts["gpus"] if settings.gpus is None else settings.gpus
    is_busy = any(run["cpus"] or run["memory_mib"] or run["gpus"] for run in account["runs"])
    return HostRow(
        host=name,
        backend=backend,
        state="owner" if lending and lending["reason"] else "busy" if is_busy else "idle",
        error="",
        cpus=max(survey["cpus"], settings.cpus or 0),  # smaller settings bind one run, and not the account
        memory_mib=max(survey["memory_mib"], settings.memory or 0),
        gpus=gpus if isinstance(gpus, int) else len(gpus),
        lending=lending,
        account=account["account"],
        is_lab=account["is_lab"],
        unusable_lab=account["unusable_lab"],
        runs=account["runs"],
    )


def _silent_row(target: Target, backend: str, error: TransferError) -> HostRow:
    return HostRow(
        host=target.name,
        backend=backend,
        state="asleep" if target.power.wake and isinstance(error, HostDown) else "away",
        error=str(error),
        cpus=None,
        memory_mib=None,
        gpus=None,
        lending=None,
        account=None,
        is_lab=False,
        unusable_lab=None,
        runs=[],
    )
