"""The macros that every description has, unless it defines them itself."""

import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Protocol

from dagman.language.submit.context import NodeContext

HTCONDOR_VERSION = (25, 7, 2)  # what `if version` compares with

_DISTRIBUTIONS = {
    "almalinux": "AlmaLinux",
    "centos": "CentOS",
    "opensuse-leap": "openSUSE",
    "rhel": "RedHat",
    "sles": "SLES",
}


class _Job(Protocol):
    context: NodeContext
    source: str
    submitted_at: float
    process: int
    row: int
    step: int


@cache
def _release() -> tuple[str, int, int]:
    """The operating system's name, and its major and minor version."""
    import platform

    if sys.platform == "darwin":
        name, version = "macOS", platform.mac_ver()[0]
    else:
        try:
            facts = platform.freedesktop_os_release()
        except OSError:
            facts = {"ID": "linux"}
        name, version = _DISTRIBUTIONS.get(facts["ID"], facts["ID"].title()), facts.get("VERSION_ID", "")
    major, minor, *_ = (int(part) if part.isdecimal() else 0 for part in f"{version}.0".split("."))
    return name, major, minor


def _date(pattern: str) -> Callable[[_Job], str]:
    return lambda job: time.strftime(pattern, time.localtime(job.submitted_at))


PREDEFINED: dict[str, Callable[[_Job], str]] = {
    **dict.fromkeys(("cluster", "clusterid"), lambda job: str(job.context.cluster)),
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
    "arch": lambda _: os.uname().machine.replace("x86_64", "X86_64"),
    "opsys": lambda _: "macOS" if sys.platform == "darwin" else "LINUX",
    "opsysandver": lambda _: "{}{}".format(*_release()),
    "opsysmajorver": lambda _: str(_release()[1]),
    "opsysver": lambda _: str(_release()[1] * 100 + _release()[2]),
    "islinux": lambda _: str(int(sys.platform == "linux")),
    "iswindows": lambda _: "0",
}
