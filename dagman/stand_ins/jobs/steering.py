"""Sending a command about some jobs to the managers of their runs."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from dagman.common.problems import DagmanError, printable
from dagman.folder.layout import typed
from dagman.folder.lock import holder_of
from dagman.run.steering.inbox import UNSUBMITTED, Command, ask
from dagman.stand_ins.jobs.records import JobRecord
from dagman.stand_ins.jobs.runs import ListedRun, run_of

_START_SECONDS = 60  # for a queue's manager that was started again


def send(command: Command, jobs: Iterable[JobRecord]) -> set[JobRecord]:
    """Those that it has reached. The others have moved on since they were listed."""
    by_run: dict[ListedRun, list[JobRecord]] = defaultdict(list)
    for job in jobs:
        by_run[run_of(job)].append(job)
    return {job for run, theirs in by_run.items() for job in _send_to(run, command, theirs)}


def _send_to(run: ListedRun, command: Command, jobs: Sequence[JobRecord]) -> Sequence[JobRecord]:
    folder, deadline = run.entry.folder, time.monotonic() + _START_SECONDS
    if run.has_ended:
        return []
    if not (run.is_alive or run.is_queue):
        return _without_manager(run, command, jobs)
    while not (run.is_alive or holder_of(folder) or ListedRun(run.entry).has_ended):
        if time.monotonic() > deadline:
            raise DagmanError(
                printable(f"the manager of {folder.dag_file} is dead, and does not start here.")
            )
        time.sleep(0.1)
    by_address = {_address(job): job for job in jobs}
    reply = ask(folder, command._replace(selection=command.selection._replace(patterns=list(by_address))))
    if reply and reply.error:
        raise DagmanError(printable(reply.message))
    return [by_address[address] for address in reply.nodes] if reply else []


def _address(job: JobRecord) -> str:
    if job.submitted:
        return f"{job.submitted.cluster}.{job.process_in_node}"
    return str(job.cluster) if job.is_dagman else f"{UNSUBMITTED}{job.node}"


def _without_manager(run: ListedRun, command: Command, jobs: Sequence[JobRecord]) -> Sequence[JobRecord]:
    """Such a run can only be removed whole."""
    from dagman.run.unattended import steer_unattended

    assert run.root
    is_whole = run.root.job in jobs if run.is_dag else len(jobs) >= len(ListedRun(run.entry).listed())
    if command.verb != "remove jobs" or not is_whole:
        file = typed(run.entry.folder.dag_file)
        raise DagmanError(
            printable(f'the manager of {file} is dead. "dag submit {file}" goes on with its run.')
        )
    if (reply := steer_unattended(run.entry.folder, Command("stop"))).error:
        raise DagmanError(printable(reply.message))
    return jobs
