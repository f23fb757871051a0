"""The tables that condor_q and condor_history print for people, and that scripts cut up all the same."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from dagman.common.problems import printable
from dagman.common.users import own_name
from dagman.engine.state.dag import COMPLETED, HELD, IDLE, REMOVED, RUNNING
from dagman.jobad import UNSTATED_MEMORY_MIB
from dagman.language.classad import Ad
from dagman.language.classad.words import join_words
from dagman.stand_ins.jobs.ads import (
    attributes_of,
    dag_around,
    description_of,
    parts_of,
    queued_at,
    root_batch,
    value_reader,
)
from dagman.stand_ins.jobs.records import SUSPENDED, JobRecord
from dagman.stand_ins.jobs.runs import by_id, run_of
from dagman.stand_ins.printing import AdSource

JOBS = AdSource[JobRecord](value_reader, attributes_of, by_id)
_LISTED_FIELDS = ("priority", "executable", "arguments")
_LETTERS = {IDLE: "I", RUNNING: "R", REMOVED: "X", COMPLETED: "C", HELD: "H", SUSPENDED: "S"}


def banner() -> str:
    return f"\n\n-- Schedd: {os.uname().nodename} : <127.0.0.1:0?... @ {time.strftime('%m/%d/%y %H:%M:%S')}"


def totals(whose: str, jobs: Iterable[JobRecord]) -> str:
    """As under HTCondor, the job that stands for a DAG does not count."""
    counts = Counter([job.shown_status for job in jobs if job is not job.dag.job])
    return (
        f"Total for {whose}: {counts.total()} jobs; {counts[COMPLETED]} completed, {counts[REMOVED]} removed, "
        f"{counts[IDLE]} idle, {counts[RUNNING]} running, {counts[HELD]} held, {counts[SUSPENDED]} suspended"
    )


def batches(jobs: Sequence[JobRecord]) -> Iterator[str]:
    """A line for each DAG, batch name, or cluster that has none."""
    groups: dict[object, list[JobRecord]] = defaultdict(list)
    names: dict[int, str] = {}
    for job in jobs:
        if (run := run_of(job)).is_dag:
            groups[run].append(job)
        else:
            groups[names.get(job.cluster) or names.setdefault(job.cluster, _batch_name(job))].append(job)
    named = [
        (key if isinstance(key, str) else root_batch(group[0])[0], group) for key, group in groups.items()
    ]
    states = [RUNNING, IDLE, *[HELD] * any(job.status == HELD for job in jobs)]
    owner, width = own_name() if jobs else "", max([11 if jobs else 13, *(len(name) for name, _ in named)])
    held = "   HOLD" if HELD in states or not jobs else ""
    yield f"{'OWNER':<{len(owner)}} {'BATCH_NAME':<{width}}   SUBMITTED   DONE   RUN    IDLE{held}  TOTAL JOB_IDS"
    for name, group in named:
        own = [job for job in group if job is not job.dag.job]
        counts = Counter([job.status for job in own])
        done, total = _progress(group)
        numbers = "".join(
            f" {number or '_':>6}" for number in (done, *map(counts.__getitem__, states), total)
        )
        yield f"{owner:<5} {printable(name):<{width}} {_date(queued_at(group[0]))}{numbers} {_id_range(own or group)}"


def _batch_name(job: JobRecord) -> str:
    name = Ad(description_of(job).attributes).evaluate("JobBatchName")
    return name if isinstance(name, str) and name else f"ID: {job.cluster}"


def _progress(group: Sequence[JobRecord]) -> tuple[int, int]:
    run = run_of(group[0])
    if run.is_dag and run.root:
        return run.node_counts(run.root).get("done", 0), run.root.opened.nodes
    total = sum(run_of(job).cluster_size(job) for job in {job.cluster: job for job in group}.values())
    return total - len(group), total


def _id_range(jobs: Sequence[JobRecord]) -> str:
    first, last = jobs[0], jobs[-1]
    start = f"{first.cluster}.{first.process}"
    if first is last:
        return start
    return (
        f"{start}-{last.process}"
        if first.cluster == last.cluster
        else f"{start} ... {last.cluster}.{last.process}"
    )


def each_job(jobs: Sequence[JobRecord], *, by_dag: bool) -> Iterator[str]:
    user, owners = own_name(), "OWNER/NODENAME   " if by_dag else "OWNER         "
    yield f"{_id_heading(jobs)} {owners}   SUBMITTED     RUN_TIME ST PRI SIZE CMD"
    middles: dict[object, str] = {}  # most jobs agree in all between their id and their command
    for job in sorted(jobs, key=_place_under_dag) if by_dag else jobs:
        owner, (priority, executable, arguments) = user, parts_of(job, _LISTED_FIELDS)
        if by_dag and (dag := dag_around(job)):
            owner = f"{' ' * (dag.path.count('/') + 1)}|-{job.dag.opened.node if job.is_dagman else job.node_name}"
        queued, kib = queued_at(job), job.ended.peak_memory_kib if job.ended else 0
        key = (owner, queued, job.wall_seconds, job.started, job.shown_status, priority, kib)
        if not (middle := middles.get(key)):
            state = f"{_run_time(job)} {_LETTERS[job.shown_status]}  {priority:<3} {kib / 1024:4.1f}"
            middle = middles[key] = f"{owner:<{len(owners)}} {_date(queued)} {state}"
        yield f"{_id(job)} {middle} {_command(job, executable, arguments)}"


def _place_under_dag(job: JobRecord) -> list[tuple[int, int]]:
    place, dag = [by_id(job)], dag_around(job)
    while dag:
        place.insert(0, by_id(dag.job))
        dag = dag.parent
    return place


def held_jobs(jobs: Sequence[JobRecord]) -> Iterator[str]:
    yield f"{_id_heading(jobs)} OWNER          HELD_SINCE  CODE/SUB HOLD_REASON"
    for job in jobs:
        if hold := job.hold:
            codes = f"{int(hold.code):4}{f'/{hold.subcode}' if hold.subcode else '':<4}"
            yield f"{_id(job)} {own_name():<14} {_date(int(job.entered))} {codes} {printable(hold.reason)}"


def running_jobs(jobs: Sequence[JobRecord]) -> Iterator[str]:
    yield f"{_id_heading(jobs)} OWNER            SUBMITTED     RUN_TIME HOST(S)"
    for job in jobs:
        yield f"{_id(job)} {own_name():<14} {_date(queued_at(job))} {_run_time(job)} {job.host or os.uname().nodename}"


def idle_jobs(jobs: Sequence[JobRecord]) -> Iterator[str]:
    yield f"{_id_heading(jobs)} OWNER          UNIVERSE  CPUS MEMORY STARTS LAST_HOST"
    for job in jobs:
        universe, (cpus, memory_mib, *_) = parts_of(job, ("universe", "resources"))
        numbers = f"{cpus:4} {memory_mib or UNSTATED_MEMORY_MIB:6} {job.starts:6}"
        yield f"{_id(job)} {own_name():<14} {universe.title():<9} {numbers} {job.host or 'undefined'}"


def past_jobs(jobs: Sequence[JobRecord]) -> Iterator[str]:
    yield " ID          OWNER            SUBMITTED   RUN_TIME   ST   COMPLETED CMD"
    for job in jobs:
        executable, arguments = parts_of(job, ("executable", "arguments"))
        completed = _date(int(job.entered)) if job.status == COMPLETED else ""
        yield (
            f"{f'{job.cluster}.{job.process}':<12} {own_name():<14} {_date(queued_at(job))} {_run_time(job)} "
            f"{_LETTERS[job.status]}  {completed:<11} {_command(job, executable, arguments)}"
        )


def _id_heading(jobs: Sequence[JobRecord]) -> str:
    return " ID".ljust(len(_id(jobs[0])) if jobs else 8)


def _id(job: JobRecord) -> str:
    return f"{job.cluster:4}.{job.process:<3}"


def _command(job: JobRecord, executable: str, arguments: Sequence[str]) -> str:
    text = f"{executable.rpartition('/')[2] or job.node_name} {join_words(arguments)}".rstrip()
    return text if text.isprintable() else printable(text)


@lru_cache(maxsize=4096)
def _date(seconds: int) -> str:
    moment = time.localtime(seconds)
    return f"{moment.tm_mon:2}/{moment.tm_mday:<2} {moment.tm_hour:02}:{moment.tm_min:02}"


def _run_time(job: JobRecord) -> str:
    seconds = int(job.wall_seconds + (max(0, time.time() - job.started) if job.status == RUNNING else 0))
    return f"{seconds // 86400:3}+{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
