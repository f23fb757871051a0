"""The macros that every description has, unless it defines them itself."""

import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Protocol

from dagman.language.platforms import platform_attributes
from dagman.language.submit.context import NodeContext
from dagman.language.submit.macros.definitions import Table

HTCONDOR_VERSION = (25, 7, 2)  # what `if version` compares with
CLUSTER_MACROS = frozenset(("cluster", "clusterid", "joblistid", "jobid"))


class JobMacros(Protocol):
    """What predefined macros and functions use of a `MacroScope`."""

    table: Table
    context: NodeContext
    source: str
    submitted_at: float
    process: int
    row: int
    step: int

    def macro(self, name: str) -> str | None: ...
    def random_seed(self) -> str: ...


@cache
def _of_this_machine(attribute: str) -> str:
    import platform

    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    attributes = platform_attributes(os.uname().sysname, os.uname().machine, release)
    return next((str(value) for name, value in attributes.items() if name.lower() == attribute), "")


def _machine(attribute: str) -> Callable[[JobMacros], str]:
    return lambda _: _of_this_machine(attribute)


def _date(pattern: str) -> Callable[[JobMacros], str]:
    return lambda job: time.strftime(pattern, time.localtime(job.submitted_at))


PREDEFINED: dict[str, Callable[[JobMacros], str]] = {
    **dict.fromkeys(("cluster", "clusterid", "joblistid"), lambda job: str(job.context.cluster)),
    **dict.fromkeys(("process", "procid"), lambda job: str(job.process)),
    **dict.fromkeys(("itemindex", "row"), lambda job: str(job.row)),
    "step": lambda job: str(job.step),
    "jobid": lambda job: f"{job.context.cluster}.{job.process}",
    "dollar": lambda _: "$",
    "submit_file": lambda job: job.source,
    "submit_time": lambda job: str(int(job.submitted_at)),
    "year": _date("%Y"),
    "month": _date("%m"),
    "day": _date("%d"),
    **{name: _machine(name) for name in ("arch", "opsys", "opsysandver", "opsysmajorver", "opsysver")},
    "islinux": lambda _: str(int(sys.platform == "linux")),
    "iswindows": lambda _: "0",
}
