"""The job ad: what policy expressions, requirements and the job itself can know about a launch.

The environment stays out of it, because it may hold secrets.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from dagman.backend import Launch
from dagman.common.users import own_name
from dagman.language.classad import Ad, ClassAdSyntaxError, is_true, literal, parse
from dagman.language.classad.spelling import string_in_ad_file, unparse_for_ad_file
from dagman.language.classad.words import join_words

_UNIVERSES = {"scheduler": 7, "grid": 9, "java": 10, "parallel": 11, "local": 12, "vm": 13}
_VANILLA = 5
_RUNNING = "2"
# Plain integers and strings, which tend to differ from job to job, need no parsing.
_SPELLED_ALIKE = re.compile(r'[1-9][0-9]{0,17}|"[^"\\\n\r]*"')
# What HTCondor puts in the ad of a job that does not say.
UNSTATED_MEMORY_MIB = 128
UNSTATED_DISK_KIB = 1024 * 1024
# A job that will only be removed is not worth a longer wait than this.
_REMOVAL_HORIZON_SECONDS = 600
_RELEASE_HORIZON_SECONDS = 10 * 365 * 86400

_AT_SUBMISSION = {
    "MyType": '"Job"',
    "TargetType": '"Machine"',
    "JobStatus": "1",
    "NumJobStarts": "0",
    "NumJobCompletions": "0",
    "NumRestarts": "0",
    "NumSystemHolds": "0",
    "NumCkpts": "0",
    "TotalSuspensions": "0",
    "CumulativeSuspensionTime": "0",
    "CommittedTime": "0",
    "RemoteUserCpu": "0.0",
    "RemoteSysCpu": "0.0",
    "RemoteWallClockTime": "0.0",
    "ExitBySignal": "false",
    "ExitStatus": "0",
    "DAG_Status": "0",
    "ExecutableSize": "1",
    "ImageSize": "1",
    "DiskUsage": "1",
    "Requirements": "true",
    "Rank": "0.0",
}
# The names of what `_own_values` gives, in its order.
_OWN_NAMES = (
    *("ClusterId", "ProcId", "DAGManJobId", "DAGNodeName", "QDate", "EnteredCurrentStatus"),
    *("Cmd", "Args", "Arguments", "Iwd", "In", "Out", "Err", "UserLog", "JobUniverse", "JobPrio"),
    *("RequestCpus", "RequestMemory", "RequestDisk", "RequestGPUs"),
)


_AT_SUBMISSION["Owner"] = literal(own_name())


def job_attributes(launch: Launch) -> dict[str, str]:
    """Every attribute as ClassAd text."""
    own = zip(_OWN_NAMES, _own_values(launch, literal), strict=True)
    stated = {name: str(value) for name, value in own if value is not None}
    return _overlaid(_AT_SUBMISSION, stated, launch.job.attributes, launch.history)


def job_ad(launch: Launch) -> Ad:
    return Ad(job_attributes(launch))


def clears_in_time(ad: Ad, now: float, *, releasable: bool) -> bool:
    """Whether its policy will move a job that cannot run. Nothing else in its ad changes, so we try the future."""
    horizons = {"PeriodicRemove": _REMOVAL_HORIZON_SECONDS}
    if releasable:
        horizons["PeriodicRelease"] = _RELEASE_HORIZON_SECONDS
    elif ad.evaluate("JobStatus") == 1:  # idle
        horizons["PeriodicHold"] = _REMOVAL_HORIZON_SECONDS
    return any(
        is_true(ad.evaluate(name, now=now + wait))
        for name, seconds in horizons.items()
        if name in ad
        for wait in _waits_up_to(seconds)
    )


def _waits_up_to(seconds: int) -> Iterator[float]:
    wait = 0.0
    while wait < seconds:
        yield wait
        wait = wait * 1.25 + 1
    yield seconds


def ad_file_text(attributes: Mapping[str, str]) -> str:
    """The `Name = value` lines of $_CONDOR_JOB_AD or $_CONDOR_MACHINE_AD."""
    return "".join([_ad_file_line(name, text) for name, text in attributes.items()])


def job_ad_text(launch: Launch) -> str:
    """The job's ad as the running job reads it. Every job pays for this, so it fills in a ready template."""
    job = launch.job
    added = {**job.attributes, **launch.history}
    template, names = _template(tuple(added), job.log is None, job.resources.gpus == 0)
    text = template % _own_values(launch, string_in_ad_file)
    return text + "".join([_ad_file_line(name, added[name]) for name in names])


def _own_values(launch: Launch, quote: Callable[[str], str]) -> tuple[str | int | None, ...]:
    job = launch.job
    cpus, memory, disk, gpus = job.resources
    queued_at = int(launch.queued_at)
    return (
        launch.cluster,
        launch.process,
        launch.dag_id,
        quote(launch.node),
        queued_at,
        queued_at,
        quote(job.executable),
        quote(" ".join(job.arguments)),
        quote(join_words(job.arguments)),
        quote(job.folder),
        quote(job.input) if job.input else '"/dev/null"',
        quote(job.output) if job.output else '"/dev/null"',
        quote(job.error) if job.error else '"/dev/null"',
        None if job.log is None else quote(job.log),
        _UNIVERSES.get(job.universe, _VANILLA),
        job.priority,
        cpus,
        memory or UNSTATED_MEMORY_MIB,
        disk or UNSTATED_DISK_KIB,
        gpus or None,
    )


@lru_cache(maxsize=256)
def _template(added: tuple[str, ...], no_log: bool, no_gpus: bool) -> tuple[str, list[str]]:
    """A format for `_own_values` without the lines that `added` replaces, and which of `added` count."""
    last_spelling = {name.lower(): name for name in added}
    left_out = {*last_spelling, "userlog" if no_log else "", "requestgpus" if no_gpus else ""}
    fixed = _AT_SUBMISSION | {"JobStatus": _RUNNING}
    head = ad_file_text({name: text for name, text in fixed.items() if name.lower() not in left_out})
    lines = ["%.0s" if name.lower() in left_out else f"{name} = %s\n" for name in _OWN_NAMES]
    return head.replace("%", "%%") + "".join(lines), [*last_spelling.values()]


def _ad_file_line(name: str, text: str) -> str:
    return f"{name} = {text if _SPELLED_ALIKE.fullmatch(text) else _respelled(text)}\n"


@lru_cache(maxsize=1024)
def _respelled(text: str) -> str:
    try:
        return unparse_for_ad_file(parse(text))
    except ClassAdSyntaxError:
        return "error"


def _overlaid(*layers: Mapping[str, str]) -> dict[str, str]:
    """Later layers win, in whatever letter case they spell a name."""
    return dict({name.lower(): (name, text) for layer in layers for name, text in layer.items()}.values())
