"""From a job to the options of sbatch."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from backends.slurm.settings import REQUESTS, SlurmSettings, minutes_of
from dagman.job import Job
from dagman.language.submit.words import unquoted
from dagman.language.tables import read_table
from dagman.problems import Problem, nearest
from dagman.units import parse_duration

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
# Slurm refuses these beside --mem, and adds these to --gres.
_OTHER_MEMORY = re.compile(r"--mem-per-[cg]pu")
_OTHER_GPUS = re.compile(r"--gpus|-G")


class Request(NamedTuple):
    """Jobs with equal requests can share an array."""

    queue: tuple[str, ...]  # the options that decide which submit limits apply
    rest: tuple[str, ...]


def request_of(job: Job, category: str | None, settings: SlurmSettings) -> Request:
    """Raises InvalidInput for a bad value in the submit file."""
    asked: dict[str, Any] = {}
    further: list[str] = []
    by_category = settings.categories.get(category or "", {})
    for key, value in (*settings.requests.items(), *by_category.items(), *_asked_by(job)):
        asked[key] = value
        further += value if key == "options" else ()
    cpus, memory_mib, _, gpus = job.resources
    words = ["--nodes=1", f"--cpus-per-task={max(cpus, 1)}"]
    if memory_mib and not any(map(_OTHER_MEMORY.match, further)):
        words.append(f"--mem={max(memory_mib, _LEAST_MEMORY_MIB)}M")
    if gpus and not any(map(_OTHER_GPUS.match, further)):
        words.append(
            f"--gres=gpu:{asked['gpu_type']}:{gpus}" if "gpu_type" in asked else f"--gres=gpu:{gpus}"
        )
    if "time" in asked:
        words.append(f"--time={asked['time']}")
    queue = tuple(f"--{key}={asked[key]}" for key in ("partition", "account", "qos") if key in asked)
    return Request(queue, (*words, *further))


def misspellings(job: Job) -> Iterator[Problem]:
    for name in job.commands:
        if name.startswith(_PREFIX) and name not in _COMMANDS:
            guess = nearest(name.removeprefix(_PREFIX), REQUESTS)
            hint = f'Did you mean "{_PREFIX}{guess}"?' if guess else "Put options of sbatch in slurm_options."
            yield Problem(f'"{name}" is not passed on to Slurm', hint=hint, warning=True)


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
