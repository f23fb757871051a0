"""HTCondor's event log format, as its own readers expect it."""

import os
import time
from typing import NamedTuple

from dagman.common.problems import printable
from dagman.language.text import open_to_append

# Readers want an address here. Nothing listens on it.
_ADDRESS = "<127.0.0.1:0>"


class LogEvent(NamedTuple):
    code: int
    lines: tuple[str, ...]

    def render(self, cluster: int, process: int, when: float, part: int = 0) -> str:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
        body = "\n".join(map(printable, self.lines))
        return f"{self.code:03} ({cluster:03}.{process:03}.{part:03}) {stamp} {body}\n...\n"


def append(path: str, text: str) -> None:
    """Add rendered events in one write, so that several writers can share a log."""
    try:
        log = open_to_append(path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        log = open_to_append(path)
    with log:
        log.write(text.encode(errors="surrogateescape"))


def submitted(*notes: str) -> LogEvent:
    return LogEvent(0, (f"Job submitted from host: {_ADDRESS}", *(f"    {note}" for note in notes)))


def executing(host: str) -> LogEvent:
    return LogEvent(1, (f"Job executing on host: {_ADDRESS[:-1]}?alias={host}>",))


def evicted(reason: str) -> LogEvent:
    usage = (_usage(0, 0, "Run Remote"), _usage(0, 0, "Run Local"))
    traffic = ("\t0  -  Run Bytes Sent By Job", "\t0  -  Run Bytes Received By Job")
    return LogEvent(4, ("Job was evicted.", "\t(0) CPU times", *usage, *traffic, f"\t{reason}"))


def terminated(code: int, user_seconds: float = 0, system_seconds: float = 0) -> LogEvent:
    """`code` is the exit code, or minus the signal."""
    how = [_termination(code)] if code >= 0 else [_termination(code), "\t(0) No core file"]
    for span in ("Run", "Total"):
        how += [_usage(user_seconds, system_seconds, f"{span} Remote"), _usage(0, 0, f"{span} Local")]
    how += [f"\t0  -  {span} Bytes {way} By Job" for span in ("Run", "Total") for way in ("Sent", "Received")]
    return LogEvent(5, ("Job terminated.", *how))


def post_script_terminated(code: int, node: str) -> LogEvent:
    return LogEvent(16, ("POST Script terminated.", _termination(code), f"    DAG Node: {node}"))


def generic(text: str) -> LogEvent:
    return LogEvent(8, (text[:120],))


def aborted(reason: str) -> LogEvent:
    return LogEvent(9, ("Job was aborted.", f"\t{reason}"))


def suspended() -> LogEvent:
    """Readers insist on a number here. We have none, so the job counts as one process."""
    return LogEvent(10, ("Job was suspended.", "\tNumber of processes actually suspended: 1"))


def unsuspended() -> LogEvent:
    return LogEvent(11, ("Job was unsuspended.",))


def held(reason: str, code: int, subcode: int) -> LogEvent:
    return LogEvent(12, ("Job was held.", f"\t{reason}", f"\tCode {code} Subcode {subcode}"))


def released(reason: str) -> LogEvent:
    return LogEvent(13, ("Job was released.", f"\t{reason}"))


def _termination(code: int) -> str:
    if code >= 0:
        return f"\t(1) Normal termination (return value {code})"
    return f"\t(0) Abnormal termination (signal {-code})"


def _usage(user_seconds: float, system_seconds: float, label: str) -> str:
    def spell(seconds: float) -> str:
        days, rest = divmod(int(seconds), 86400)
        return f"{days} {time.strftime('%H:%M:%S', time.gmtime(rest))}"

    return f"\t\tUsr {spell(user_seconds)}, Sys {spell(system_seconds)}  -  {label} Usage"
