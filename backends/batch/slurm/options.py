"""From a job to the options of sbatch."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dagman._backends.batch.settings import REQUESTS, SlurmSettings, minutes_of
from dagman._backends.batch.slurm import gpus
from dagman.common.problems import Problem, nearest
from dagman.common.tables import read_table
from dagman.common.units import parse_duration
from dagman.job import Job
from dagman.language.submit.words import unquoted

_LEAST_MEMORY_MIB = 128  # the worker lives in the job's memory too
_MARGIN_SECONDS = 60  # so that the worker's limit, which names the submit command, comes before Slurm's
_PREFIX = "slurm_"
# Each submit command with the request that it makes. HTCondor's own come first, so that the others win.
_COMMANDS = {
    "batch_queue": "partition",
    "batch_project": "account",
    "batch_runtime": "time",
    "batch_extra_submit_args": "options",
    **{_PREFIX + key: key for key in REQUESTS},
}
_READERS = {command: REQUESTS[key] for command, key in _COMMANDS.items()} | {
    "batch_runtime": (lambda text: minutes_of(parse_duration(text)), "a number of seconds")
}
_OTHER_MEMORY = re.compile(r"--mem-per-[cg]")  # Slurm refuses these beside --mem
_MEMORY = re.compile(r"--mem(=|$|-per-)")
_TIME = re.compile(r"--time(=|$)|-t")


class BatchRequest(NamedTuple):
    """Jobs with equal requests can share an array."""

    queue: tuple[str, ...]  # the options that decide which submit limits apply
    rest: tuple[str, ...]
    gpus: int  # how many the job's first node must give it


def request_of(job: Job, category: str | None, settings: SlurmSettings) -> BatchRequest:
    """Raises InvalidInput for a bad value in the submit file."""
    asked, further = _asked(job, category, settings)
    cpus, memory_mib, _, count = job.resources
    words = ["--nodes=1", f"--cpus-per-task={max(cpus, 1)}"]
    if memory_mib and settings.send_memory and not any(map(_OTHER_MEMORY.match, further)):
        words.append(f"--mem={max(memory_mib, _LEAST_MEMORY_MIB)}M")
    if "time" in asked:
        words.append(f"--time={asked['time']}")
    further, needed = gpus.with_gpus([*_gpu_options_of_shell(), *further], count, asked.get("gpu_type"))
    queue = tuple(f"--{key}={asked[key]}" for key in ("partition", "account", "qos") if key in asked)
    return BatchRequest(queue, (*words, *further), needed)


def how_to_raise_time(job: Job, category: str | None, settings: SlurmSettings) -> str:
    """It names the setting that wins, as raising any other would do nothing."""
    if place := _place_of_option(_TIME, job, category, settings):
        return f"Raise --time in {place}."
    if "time" in dict(_asked_by(job)):
        return 'Raise slurm_time with "dag edit".'
    is_by_category = "time" in settings.categories.get(category or "", {})
    table = f"{settings.table}.categories.{category}" if is_by_category else settings.table
    return f'Raise time in [{table}] of dagman.toml, or slurm_time with "dag edit".'


def why_not_request_memory(job: Job, category: str | None, settings: SlurmSettings) -> str | None:
    """What to raise instead, if it is not request_memory that decides how much memory the job gets."""
    if place := _place_of_option(_MEMORY, job, category, settings):
        return f"Raise the memory option in {place}."
    if not settings.send_memory:
        return "As send_memory is false, raise request_cpus, or choose a partition with more memory."
    return None


def misspellings(job: Job) -> Iterator[Problem]:
    for name in job.commands:
        if name.startswith(_PREFIX) and name not in _COMMANDS:
            guess = nearest(name.removeprefix(_PREFIX), REQUESTS)
            hint = f'Did you mean "{_PREFIX}{guess}"?' if guess else "Put options of sbatch in slurm_options."
            yield Problem(f'"{name}" is not passed on to Slurm', hint=hint, warning=True)


def _asked(job: Job, category: str | None, settings: SlurmSettings) -> tuple[dict[str, Any], list[str]]:
    """The value that wins for each key of REQUESTS, and the further options of all three places."""
    asked: dict[str, Any] = {}
    further: list[str] = []
    by_category = settings.categories.get(category or "", {})
    for key, value in (*settings.requests.items(), *by_category.items(), *_asked_by(job)):
        asked[key] = value
        further += value if key == "options" else ()
    return asked, further


def _place_of_option(name: re.Pattern[str], job: Job, category: str | None, settings: SlurmSettings) -> str:
    table, by_category = settings.table, settings.categories.get(category or "", {})
    places = {
        'slurm_options, with "dag edit"': dict(_asked_by(job)),
        f"options in [{table}.categories.{category}] of dagman.toml": by_category,
        f"options in [{table}] of dagman.toml": settings.requests,
    }
    return next(
        (place for place, keys in places.items() if any(map(name.match, keys.get("options", ())))), ""
    )


def _gpu_options_of_shell() -> list[str]:
    """Inside a batch job, the variables were meant for that job."""
    variables = {} if "SLURM_JOB_ID" in os.environ else gpus.VARIABLES
    return [f"{option}={os.environ[name]}" for name, option in variables.items() if os.environ.get(name)]


def _asked_by(job: Job) -> Iterator[tuple[str, Any]]:
    limits = job.supervision
    # allowed_execute_duration starts afresh at each checkpoint, so it does not bound such a job.
    seconds = limits.job_seconds or (limits.checkpoint_exit_code is None and limits.execute_seconds)
    if seconds:
        yield "time", minutes_of(seconds + _MARGIN_SECONDS)
    written = {name: job.commands[name] for name in _COMMANDS if name in job.commands}
    given = {name: unquoted(text) for name, text in written.items() if text}
    for name, value in read_table(given, "the submit file", _READERS).items():
        yield _COMMANDS[name], value
