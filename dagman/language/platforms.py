"""HTCondor's names for operating systems and processors, in machine ads and in macros."""

import re
from collections.abc import Mapping

_SYSTEMS = {"Darwin": "macOS"}
_ARCHITECTURES = {"x86_64": "X86_64", "amd64": "X86_64", "i386": "INTEL", "i686": "INTEL"}
_DISTRIBUTIONS = {
    "almalinux": "AlmaLinux",
    "amzn": "AmazonLinux",
    "centos": "CentOS",
    "opensuse-leap": "openSUSE",
    "rhel": "RedHat",
    "scientific": "SL",
    "sles": "SLES",
}


def platform_attributes(system: str, machine: str, os_release: Mapping[str, str]) -> dict[str, object]:
    """`system` and `machine` are as uname gives them, and `os_release` is /etc/os-release."""
    names = {"OpSys": _SYSTEMS.get(system, system.upper()), "Arch": _ARCHITECTURES.get(machine, machine)}
    return {**names, **_distribution(os_release)}


def _distribution(os_release: Mapping[str, str]) -> dict[str, object]:
    if "ID" not in os_release:
        return {}
    name = _DISTRIBUTIONS.get(os_release["ID"], os_release["ID"].capitalize())
    major, minor, *_ = (*map(int, re.findall(r"\d{1,9}", os_release.get("VERSION_ID", ""))), 0, 0)
    return {
        "OpSysName": name,
        "OpSysShortName": name,
        "OpSysLongName": os_release.get("PRETTY_NAME", name),
        "OpSysAndVer": f"{name}{major or ''}",
        "OpSysMajorVer": major,
        "OpSysVer": major * 100 + minor,
    }
