"""Which part of a request no partition can meet, by what `sinfo` lists. Slurm's own refusal does not tell."""

import re
from typing import NamedTuple

from dagman._backends.batch.dialect import BatchRequest
from dagman.common.problems import did_you_mean

ROW_FORMAT = "%P|%c|%m|%G"
_ROW = re.compile(r"^([^|\s*]+)(\*?)\|(\d+)\+?\|(\d+)\+?\|(.*)$", re.M)
_GPUS = re.compile(r"\bgpu:(?:([^:,(]+):)?(\d+)")
_MOST_NAMED = 8


class _NodeKind(NamedTuple):
    partition: str
    is_default: bool
    cpus: int
    memory_mib: int
    gpus: int
    gpu_types: frozenset[str]


def advice(listing: str, request: BatchRequest, table: str) -> str | None:
    kinds = [_kind(*row) for row in _ROW.findall(listing)]
    options = dict(word.partition("=")[::2] for word in (*request.queue, *request.rest))
    known = list(dict.fromkeys(kind.partition for kind in kinds))
    named = options["--partition"].split(",") if "--partition" in options else []
    where = f"slurm_partition, or partition in [{table}] of dagman.toml"
    if known and (unknown := next((name for name in named if name not in known), None)):
        return f"{did_you_mean(unknown, known, f'The partitions are {_listed(known)}.')} Check {where}."
    own = [kind for kind in kinds if (kind.partition in named if named else kind.is_default)]
    if not own or any(word.startswith("-p") for word in request.rest):
        return None
    asked = {
        "cpus": _number(options.get("--cpus-per-task", "")),
        "memory_mib": _number(options.get("--mem", "").removesuffix("M")),
        "gpus": request.gpus,
    }
    fitting = [kind.partition for kind in kinds if all(getattr(kind, key) >= asked[key] for key in asked)]
    for key, command, unit in (
        ("gpus", "request_gpus", "GPUs"),
        ("memory_mib", "request_memory", "MiB"),
        ("cpus", "request_cpus", "CPUs"),
    ):
        if asked[key] > (most := max(getattr(kind, key) for kind in own)):
            limit = f"No node of {own[0].partition} has {f'more than {most:,} ' if most else ''}{unit}."
            if fitting:
                return f"{limit} Choose {_listed(list(dict.fromkeys(fitting)))} with {where}."
            return f'{limit} Lower {command}, or have a rule in dagman.toml set {command} = "{most}".'
    types = sorted(frozenset[str]().union(*(kind.gpu_types for kind in own)))
    wanted = _GPUS.search(options.get("--gres", ""))
    if wanted and wanted[1] and wanted[1] not in types:
        have = f"are of the types {_listed(types)}" if types else "have no type"
        return f"The GPUs of {own[0].partition} {have}. Check slurm_gpu_type, or gpu_type in [{table}] of dagman.toml."
    return None


def _kind(partition: str, star: str, cpus: str, memory: str, resources: str) -> _NodeKind:
    cards = _GPUS.findall(resources)
    count, types = sum(int(number) for _, number in cards), frozenset(name for name, _ in cards if name)
    return _NodeKind(partition, bool(star), int(cpus), int(memory), count, types)


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
