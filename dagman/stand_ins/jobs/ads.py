"""A listed job's ClassAd. Its submit file is read only for an attribute that the journal does not have."""

import os
import re
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any

from dagman.backend import JOB_REMOVED, Launch
from dagman.common.users import own_name
from dagman.engine.state.dag import COMPLETED, HELD, RUNNING
from dagman.job import Job
from dagman.jobad import job_attributes
from dagman.language.classad import UNDEFINED, Ad, Expr, Value, evaluate, literal, references
from dagman.language.classad.tree import Name
from dagman.stand_ins.jobs.records import DagRecord, JobRecord
from dagman.stand_ins.jobs.runs import run_of

_Plain = bool | int | float | str | None  # None: the ad lacks it
_NODE_COUNTS = {
    "DAG_NodesDone": ("done",),
    "DAG_NodesFailed": ("failed",),
    "DAG_NodesFutile": ("blocked",),
    "DAG_NodesQueued": ("queued", "running", "stopping", "held"),
    "DAG_NodesReady": ("ready", "retrying"),
    "DAG_NodesUnready": ("waiting",),
}


def dag_around(job: JobRecord) -> DagRecord | None:
    if job.is_dagman:
        return job.dag.parent
    return job.dag if run_of(job).is_dag else None


def queued_at(job: JobRecord) -> int:
    return int(job.submitted.time if job.submitted else job.dag.opened.time)


def _exit(job: JobRecord) -> int | None:
    return None if job.code == JOB_REMOVED else job.code


def _of_hold(field: str, *, last: bool = False) -> Callable[[JobRecord], _Plain]:
    def value(job: JobRecord) -> _Plain:
        if job.hold is None or (job.status == HELD) == last:
            return None
        return job.hold.reason if field == "reason" else int(getattr(job.hold, field))

    return value


def _node_name(job: JobRecord) -> str | None:
    if dag_around(job) is None:
        return None
    return job.dag.opened.node if job.is_dagman else job.node_name


_OF_JOURNAL: dict[str, Callable[[JobRecord], _Plain]] = {
    "ClusterId": lambda job: job.cluster,
    "ProcId": lambda job: job.process,
    "JobStatus": lambda job: job.shown_status,
    "Owner": lambda _: own_name(),
    "User": lambda _: f"{own_name()}@{os.uname().nodename}",
    "GlobalJobId": lambda job: f"{os.uname().nodename}#{job.cluster}.{job.process}#{queued_at(job)}",
    "QDate": queued_at,
    "ServerTime": lambda _: int(time.time()),
    "EnteredCurrentStatus": lambda job: int(job.entered),
    "TotalSubmitProcs": lambda job: run_of(job).cluster_size(job),
    "DAGManJobId": lambda job: dag.opened.dag if (dag := dag_around(job)) else None,
    "DAGNodeName": _node_name,
    "NumJobStarts": lambda job: job.starts,
    "NumShadowStarts": lambda job: job.starts or None,
    "JobRunCount": lambda job: job.starts or None,
    "NumJobCompletions": lambda job: job.completions,
    "NumHolds": lambda job: job.holds or None,
    "TotalSuspensions": lambda job: job.suspensions,
    "JobStartDate": lambda job: int(job.first_started or job.started) or None,
    "JobCurrentStartDate": lambda job: int(job.started) or None,
    "JobCurrentStartExecutingDate": lambda job: int(job.started) or None,
    "CompletionDate": lambda job: int(job.entered) if job.status == COMPLETED else None,
    "RemoteHost": lambda job: job.host or None if job.status == RUNNING else None,
    "LastRemoteHost": lambda job: job.host or None if job.status != RUNNING else None,
    "RemoteWallClockTime": lambda job: float(int(job.wall_seconds)),
    "RemoteUserCpu": lambda job: float(int(job.ended.cpu_seconds)) if job.ended else 0.0,
    "ResidentSetSize": lambda job: job.ended.peak_memory_kib if job.ended else None,
    "MemoryUsage": lambda job: -(-job.ended.peak_memory_kib // 1024) if job.ended else None,
    "ExitBySignal": lambda job: (_exit(job) or 0) < 0,
    "ExitCode": lambda job: code if (code := _exit(job)) is not None and code >= 0 else None,
    "ExitSignal": lambda job: -code if (code := _exit(job)) is not None and code < 0 else None,
    "HoldReason": _of_hold("reason"),
    "HoldReasonCode": _of_hold("code"),
    "HoldReasonSubCode": _of_hold("subcode"),
    "LastHoldReason": _of_hold("reason", last=True),
    "LastHoldReasonCode": _of_hold("code", last=True),
    "LastHoldReasonSubCode": _of_hold("subcode", last=True),
    "RemoveReason": lambda job: job.removal_reason,
}
# The fields of a `Job` that these follow from. Any other attribute is stated, or the same for a whole DAG.
_FIELDS_BEHIND = {
    "cmd": ("executable",),
    **dict.fromkeys(("args", "arguments"), ("arguments",)),
    "iwd": ("folder",),
    "in": ("input", "folder"),
    "out": ("output", "folder"),
    "err": ("error", "folder"),
    "userlog": ("log",),
    **dict.fromkeys(("transferinput", "transferoutput"), ("transfer",)),
    "jobuniverse": ("universe",),
    "jobprio": ("priority",),
    **dict.fromkeys(("requestcpus", "requestmemory", "requestdisk", "requestgpus"), ("resources",)),
}
_PLAIN_VALUE = re.compile(r'-?[0-9.]+|"[^"\\]*"|true|false', re.I)
_MOST_KEPT = 4096
_BY_KEY = {name.lower(): value for name, value in _OF_JOURNAL.items()}


def is_from_journal(key: str) -> bool:
    return key in _BY_KEY


def value_reader(expression: Expr) -> Callable[[JobRecord], Value]:
    """Where the journal has all that it reads, it is evaluated once for each combination of those values."""
    keys = sorted(references(expression))
    if not keys:
        return lambda job: evaluate(expression, ad_of(job))
    if not _BY_KEY.keys() >= set(keys):
        return _reader_of_description(expression, keys)
    readers = [_BY_KEY[key] for key in keys]
    if isinstance(expression, Name):
        return lambda job: UNDEFINED if (value := readers[0](job)) is None else value

    @cache
    def value_for(*values: _Plain) -> Value:
        return evaluate(
            expression, Ad({key: literal(value) for key, value in zip(keys, values, strict=True)})
        )

    return lambda job: value_for(*[read(job) for read in readers])


def _reader_of_description(expression: Expr, keys: Sequence[str]) -> Callable[[JobRecord], Value]:
    """It is evaluated once for the jobs of a run that agree in all that it reads."""
    fields = ["attributes", *{field for key in keys for field in _FIELDS_BEHIND.get(key, ())}]
    readers = [_BY_KEY[key] for key in keys if key in _BY_KEY]
    values: dict[Hashable, Value] = {}

    def value(job: JobRecord) -> Value:
        if job.attributes or job.memory_mib or job.is_dagman:
            return evaluate(expression, ad_of(job))
        attributes, *parts = run_of(job).parts(job, fields)
        stated = [(name, text) for name, text in attributes.items() if name.lower() in keys]
        likeness = (job.dag, *parts, *stated, *[read(job) for read in readers])
        if likeness in values:
            return values[likeness]
        found = evaluate(expression, ad_of(job))
        if len(values) < _MOST_KEPT and not any(_may_read_more(text) for _, text in stated):
            values[likeness] = found
        return found

    return value


def _may_read_more(text: str) -> bool:
    return not _PLAIN_VALUE.fullmatch(text)


_last_ad: dict[JobRecord, Ad] = {}


def ad_of(job: JobRecord) -> Ad:
    if job not in _last_ad:
        _last_ad.clear()
        _last_ad[job] = Ad(attributes_of(job))
    return _last_ad[job]


def description_of(job: JobRecord) -> Job:
    if not job.is_dagman:
        return run_of(job).description(job)
    opened = job.dag.opened
    files = [file.removeprefix(os.path.join(opened.folder, "")) for file in opened.files]
    words = [word for file in files for word in ("-Dag", file)]
    log = f"{opened.files[0]}.dagman.log"
    return Job("/usr/bin/condor_dagman", words, opened.folder, log=log, universe="scheduler")


def parts_of(job: JobRecord, fields: Sequence[str]) -> Sequence[Any]:
    """These fields of `description_of`."""
    if job is job.dag.job:
        return [getattr(description_of(job), field) for field in fields]
    return run_of(job).parts(job, fields)


def root_batch(job: JobRecord) -> tuple[str, int]:
    """The batch name and id that DAGMan gives to itself and to all below it."""
    run = run_of(job)
    assert run.root
    opened = run.root.opened
    usual = f"{opened.files[0].removeprefix(os.path.join(opened.folder, ''))}+{opened.dag}"
    return run.batch_name or usual, opened.dag


def attributes_of(job: JobRecord) -> dict[str, str]:
    """Every attribute as ClassAd text."""
    description = description_of(job)
    texts = job_attributes(Launch("", description, ""))
    inside = literal(os.path.join(description.folder, ""))[:-1]
    for name in ("In", "Out", "Err"):  # HTCondor keeps these as they were written
        if texts.get(name, "").startswith(inside):
            texts[name] = f'"{texts[name][len(inside) :]}'
    for name, files in (("Input", description.transfer.inputs), ("Output", description.transfer.outputs)):
        if files:
            texts[f"Transfer{name}"] = literal(",".join(files))
    if not run_of(job).is_dag:
        del texts["DAG_Status"]
    else:
        name, dag_id = root_batch(job)
        texts.setdefault("JobBatchName", literal(name))
        texts["JobBatchId"] = f'"{dag_id}.0"'
    if job.is_dagman:
        texts.update(_of_dagman(job.dag))
    if job.memory_mib > description.resources.memory_mib:
        texts["RequestMemory"] = str(job.memory_mib)
    texts.update(job.attributes)
    for name, read in _OF_JOURNAL.items():
        if (value := read(job)) is None:
            texts.pop(name, None)
        else:
            texts[name] = literal(value)
    return texts


def _of_dagman(dag: DagRecord) -> Iterator[tuple[str, str]]:
    counts = run_of(dag.job).node_counts(dag)
    yield "DAG_NodesTotal", str(dag.opened.nodes)
    for name, states in _NODE_COUNTS.items():
        if dag.parent is None or states[0] in counts:
            yield name, str(sum(counts.get(state, 0) for state in states))
    yield "DAG_Status", "4" if dag.job.removal_reason is not None else "2" if counts.get("failed") else "0"
