"""What `sinfo` and `scontrol` add to the answer of `sbatch --test-only`, which does not say which part of a request is
too large, takes a job that breaks its partition's limits, and refuses one whose nodes are only down for now."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dagman._backends.batch.dialect import BatchRequest
from dagman._backends.batch.settings import read_time
from dagman.common.problems import Problem, did_you_mean
from dagman.common.units import spell_duration

ROW_FORMAT = "%P|%c|%m|%l|%a|%T|%G"
_ROW = re.compile(r"^([^|\s*]+)(\*?)\|(\d+)\+?\|(\d+)\+?\|([^|]*)\|([^|]*)\|([^|]*)\|(.*)$", re.M)
_GPUS = re.compile(r"\bgpu:(?:([^:,(]+):)?(\d+)")
_USABLE_STATE = re.compile(r"(idle|mixed|allocated|completing|planned)[+~#%-]?")
_NO_FITTING_NODE = "node configuration is not available"
_MOST_NAMED = 8
_MIB_IN = {"K": 1 / 1024, "": 1, "M": 1, "G": 1 << 10, "T": 1 << 20}
# For each amount of a kind of node: the submit command that asks for it, and its unit.
_AMOUNTS = {
    "gpus": ("request_gpus", "GPUs"),
    "memory_mib": ("request_memory", "MiB"),
    "cpus": ("request_cpus", "CPUs"),
}


class _NodeKind(NamedTuple):
    partition: str
    is_default: bool
    cpus: int
    memory_mib: int
    gpus: int
    gpu_types: frozenset[str]
    most_seconds: float | None
    is_up: bool

    def fits(self, asked: dict[str, int]) -> bool:
        return all(getattr(self, key) >= amount for key, amount in asked.items())


def memory_limits(settings: str, config: str) -> dict[str, int]:
    """MaxMemPerNode in MiB, for the partitions that have one. The cluster's counts where a partition sets neither
    that nor MaxMemPerCPU, which only makes Slurm add CPUs."""
    usual = re.search(r"^MaxMemPerNode *= (\d+)", config, re.M)
    found = re.findall(r"^PartitionName=(\S+) .* MaxMemPerNode=(\d*)", settings, re.M)
    return {name: limit for name, own in found if (limit := int(own or (usual[1] if usual else 0)))}


class Partitions:
    def __init__(self, listing: str, memory_limits: Mapping[str, int], table: str) -> None:
        self._kinds = [_kind(*row) for row in _ROW.findall(listing)]
        self._memory_limits = memory_limits
        self._table = table

    def explained(self, refusal: Problem, request: BatchRequest) -> Problem:
        options = _options(request)
        known = _names(self._kinds)
        named = options["--partition"].split(",") if "--partition" in options else []
        if known and (unknown := next((name for name in named if name not in known), None)):
            guess = did_you_mean(unknown, known, f"The partitions are {_listed(known)}.")
            return refusal._replace(hint=f"{guess} Check {self._setting('partition')}.")
        own = [kind for kind in self._kinds if (kind.partition in named if named else kind.is_default)]
        if not own:
            return refusal
        asked = _amounts(request)
        if hint := self._too_large(own, asked) or self._wrong_gpu_type(own, options):
            return refusal._replace(hint=hint)
        if excess := self._over_memory_limit(own, asked):
            return refusal._replace(hint=f"{excess.message}. {excess.hint}")
        if _NO_FITTING_NODE in refusal.message and any(kind.fits(asked) and not kind.is_up for kind in own):
            hint = "Nodes that may fit it are down or drained. If one does, the job will wait for it."
            return refusal._replace(hint=hint, warning=True)
        return refusal

    def endless_wait(self, request: BatchRequest, acceptance: str) -> Problem | None:
        """`acceptance` names the partition that the job would get, after the site's filters."""
        options, found = _options(request), re.search(r" in partition (\S+)", acceptance)
        names = {found[1], *options.get("--partition", "").split(",")} if found else set()
        if not (own := [kind for kind in self._kinds if kind.partition in names]):
            return None
        return self._over_memory_limit(own, _amounts(request)) or self._over_time_limit(own, options)

    def _over_memory_limit(self, own: list[_NodeKind], asked: dict[str, int]) -> Problem | None:
        limits, mib = self._memory_limits, asked["memory_mib"]
        allowing = [kind for kind in self._kinds if mib <= limits.get(kind.partition, mib)]
        if any(kind in allowing for kind in own):
            return None
        most = max(limits[kind.partition] for kind in own)
        message = (
            f"Slurm would never start a job with {mib:,} MiB of memory, "
            f"since {own[0].partition} allows {most:,} MiB (MaxMemPerNode)"
        )
        if fitting := _names(kind for kind in allowing if kind.fits(asked)):
            return Problem(message, hint=f"Choose {_listed(fitting)} with {self._setting('partition')}.")
        return Problem(message, hint="Lower request_memory.")

    def _over_time_limit(self, own: list[_NodeKind], options: dict[str, str]) -> Problem | None:
        seconds = _seconds(options.get("--time", ""))
        if not seconds or any(seconds <= (kind.most_seconds or seconds) for kind in own):
            return None
        most = max(kind.most_seconds or 0 for kind in own)
        longer = _names(kind for kind in self._kinds if seconds <= (kind.most_seconds or seconds))
        hint = f"Lower {self._setting('time')}" + (
            f", or choose the partition {_listed(longer)}." if longer else "."
        )
        message = (
            f"Slurm would never start a job with a time limit of {spell_duration(seconds)}, "
            f"since {own[0].partition} allows {spell_duration(most)}"
        )
        return Problem(message, hint=hint, warning="--qos" in options)  # a QOS can lift a partition's limit

    def _too_large(self, own: list[_NodeKind], asked: dict[str, int]) -> str | None:
        for key, (command, unit) in _AMOUNTS.items():
            if asked[key] > (most := max(getattr(kind, key) for kind in own)):
                limit = f"No node of {own[0].partition} has {f'more than {most:,} ' if most else ''}{unit}."
                if fitting := _names(kind for kind in self._kinds if kind.fits(asked)):
                    return f"{limit} Choose {_listed(fitting)} with {self._setting('partition')}."
                return f'{limit} Lower {command}, or have a rule in dagman.toml set {command} = "{most}".'
        return None

    def _wrong_gpu_type(self, own: list[_NodeKind], options: dict[str, str]) -> str | None:
        types = sorted({name for kind in own for name in kind.gpu_types})
        wanted = _GPUS.search(options.get("--gres", ""))
        if not (wanted and wanted[1]) or wanted[1] in types:
            return None
        have = f"are of the types {_listed(types)}" if types else "have no type"
        return f"The GPUs of {own[0].partition} {have}. Check {self._setting('gpu_type')}."

    def _setting(self, key: str) -> str:
        return f"slurm_{key}, or {key} in [{self._table}] of dagman.toml"


def _kind(
    name: str, star: str, cpus: str, memory: str, limit: str, up: str, state: str, resources: str
) -> _NodeKind:
    cards = _GPUS.findall(resources)
    count, types = sum(int(number) for _, number in cards), frozenset(kind for kind, _ in cards if kind)
    is_up = up == "up" and bool(_USABLE_STATE.fullmatch(state))
    return _NodeKind(name, bool(star), int(cpus), int(memory), count, types, _seconds(limit), is_up)


def _options(request: BatchRequest) -> dict[str, str]:
    """The last value of each, also where the user's own options give it in a word of its own."""
    text = "\n".join((*request.queue, *request.rest))
    text = re.sub(r"(?m)^(-p\n?|--partition\n)", "--partition=", text)
    text = re.sub(r"(?m)^(-t\n?|--time\n)", "--time=", text)
    text = re.sub(r"(?m)^(-q\n?|--qos\n)", "--qos=", text)
    text = re.sub(r"(?m)^--mem\n", "--mem=", text)
    return dict(word.partition("=")[::2] for word in text.split("\n"))


def _amounts(request: BatchRequest) -> dict[str, int]:
    options = _options(request)
    cpus = options.get("--cpus-per-task", "")
    memory = re.fullmatch(r"([0-9]{1,15})([KMGT]?)B?", options.get("--mem", "").upper())
    memory_mib = int(int(memory[1]) * _MIB_IN[memory[2]]) if memory else 0
    return {"cpus": int(cpus) if cpus.isdecimal() else 0, "memory_mib": memory_mib, "gpus": request.gpus}


def _seconds(text: str) -> float | None:
    """None for no limit."""
    try:
        return read_time(text)
    except ValueError:
        return None


def _names(kinds: Iterable[_NodeKind]) -> list[str]:
    return list(dict.fromkeys(kind.partition for kind in kinds))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
