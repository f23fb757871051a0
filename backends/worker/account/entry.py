"""What a pool says of itself in the account. It holds no command or variable, and no path where others read it.

    dagman-account VERSION TIME CRC
    {"pool": ...}

TIME is when it was written. It is written in place, so CRC, of the file's name and the second line, tells a reader who
came in the middle, and what follows is left over. Readers pass over keys that they do not know.
"""

from __future__ import annotations

import json
import math
import re
import time
import zlib
from typing import Any, Callable, Mapping, NamedTuple, Sequence

VERSION = 1
HALF_LIFE_SECONDS = 600.0  # of past use
_HEADER = re.compile(rb"dagman-account %d (\d{1,12}\.\d{3}) ([0-9a-f]{8})\n" % VERSION)
_ENDLESS_NUMBER = re.compile(rb"[\[,:] *-?\d{25}")  # which would take long to parse
_LARGEST_NUMBER = 1 << 50
_LONGEST_TEXT = 255
_LONGEST_MASK = 4096
MOST_WANTS = 8
_MOST_LIMITS = 32


def clock() -> float:
    """The same for all processes of one boot, and never set."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class Portion(NamedTuple):
    """Of a machine. Cards are named as `gpus.true_names` names them."""

    cpus: int = 0
    memory_mib: int = 0
    cards: Sequence[str] = ()


class RunningJob(NamedTuple):
    tag: str
    group: int  # of its processes; 0 while its files are moved
    started: float
    holds: Portion


class Want(NamedTuple):
    """Like jobs that would start now if their pool had the machine to itself."""

    since: float  # when the first of them came to the front
    jobs: int
    cpus: int  # for each, like the next two
    memory_mib: int
    gpus: int = 0
    cards: Sequence[str] = ()  # those that suit them


class Bounds(NamedTuple):
    """The part of the machine that a pool's jobs can reach."""

    cpu_mask: int
    memory_mib: int  # of the whole machine
    cpu_limits: Mapping[str, int] = {}  # here and below: of control groups, by their inodes
    memory_limits: Mapping[str, int] = {}


class PastUse(NamedTuple):
    """In seconds of the whole machine, which fade."""

    time: float = 0.0
    seconds: float = 0.0
    rate: float = 0.0  # the part of the machine that is in use since `time`
    earlier_seconds: float = 0.0  # of this user's runs that are over

    def at(self, now: float) -> PastUse:
        left = 0.5 ** (max(0.0, now - self.time) / HALF_LIFE_SECONDS)
        added = self.rate * (1 - left) * HALF_LIFE_SECONDS / math.log(2)
        return PastUse(now, self.seconds * left + added, self.rate, self.earlier_seconds * left)


class Entry(NamedTuple):
    pool: str  # its name, with which the marks of its jobs begin
    pid: int  # also the session of its jobs
    identity: str  # of that process
    pid_space: str  # in which `pid` and the jobs' groups are valid
    run_id: str
    run_name: str
    parent: str  # the mark of the job that started the run
    bounds: Bounds
    size: Portion  # of the pool
    stated: Portion = Portion()  # as much of `size` as the settings give
    has_own_budget: bool = False  # then only `size` and `using` tell of CPUs and memory
    claim: Portion = Portion()  # what nobody else may take; more than it uses only while it is alone
    is_alone: bool = False  # it starts jobs without looking at the account, until it is woken
    using: Portion = Portion()
    widest: Portion = Portion()  # the most that a job holds which has started since this was written
    jobs: Sequence[RunningJob] = ()
    wants: Sequence[Want] = ()  # in the pool's own order
    queued: int = 0
    past: PastUse = PastUse()
    is_lent: bool = False  # it and its jobs have the lowest priority
    is_suspended: bool = False  # its jobs stand still for the machine's owner
    run_folder: str = ""  # of its DAG file, if that is on this machine and the account is not a lab's


def body_of(entry: Entry) -> bytes:
    fields = {**entry._asdict(), "bounds": (f"{entry.bounds.cpu_mask:x}", *entry.bounds[1:])}
    return json.dumps(fields, separators=(",", ":")).encode()


def with_header(name: str, body: bytes, now: float) -> bytes:
    return b"dagman-account %d %.3f %08x\n%s\n" % (VERSION, now, zlib.crc32(name.encode() + body), body)


def without_header(name: str, text: bytes) -> tuple[bytes, float]:
    """The body, and when it was written. Raises ValueError."""
    header = _HEADER.match(text)
    body = text[header.end() :].partition(b"\n")[0] if header else b""
    if not header or zlib.crc32(name.encode() + body) != int(header[2], 16):
        raise ValueError("not a whole entry")
    return body, float(header[1])


def entry_of(body: bytes) -> Entry:
    """Whatever another user has written, this gives an entry that is safe to reckon with, or raises ValueError."""
    if _ENDLESS_NUMBER.search(body):
        raise ValueError("a number is too long")
    try:
        fields = json.loads(body)
        return Entry(**{name: read(fields[name]) for name, read in _READERS.items() if name in fields})
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("not an entry") from error


def _whole(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= _LARGEST_NUMBER:
        raise ValueError("not a count")
    return value


def _seconds(value: Any) -> float:
    if not 0 <= value <= _LARGEST_NUMBER:
        raise ValueError("not a time")
    return float(value)


def _text(value: Any) -> str:
    text: str = value[:_LONGEST_TEXT]
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)


def _pid(value: Any) -> int:
    return _whole(value) & 0x7FFFFFFF


def _portion(fields: Any) -> Portion:
    return Portion(_whole(fields[0]), _whole(fields[1]), tuple(map(_text, fields[2])))


def _job(fields: Any) -> RunningJob:
    return RunningJob(_text(fields[0]), _pid(fields[1]), _seconds(fields[2]), _portion(fields[3]))


def _want(fields: Any) -> Want:
    jobs, cpus, memory_mib, gpus = map(_whole, fields[1:5])
    return Want(_seconds(fields[0]), jobs, cpus, memory_mib, gpus, tuple(map(_text, fields[5])))


def _limits(table: Any) -> dict[str, int]:
    return {group: _whole(limit) for group, limit in list(table.items())[:_MOST_LIMITS]}


def _bounds(fields: Any) -> Bounds:
    mask = abs(int(fields[0][:_LONGEST_MASK], 16))
    return Bounds(mask, _whole(fields[1]), _limits(fields[2]), _limits(fields[3]))


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("pool", "identity", "pid_space", "run_id", "run_name", "run_folder", "parent"), _text),
    **dict.fromkeys(("size", "stated", "claim", "using", "widest"), _portion),
    "pid": _pid,
    "bounds": _bounds,
    "has_own_budget": bool,
    "is_alone": bool,
    "is_lent": bool,
    "is_suspended": bool,
    "jobs": lambda jobs: tuple(map(_job, jobs)),
    "wants": lambda wants: tuple(map(_want, wants[:MOST_WANTS])),
    "queued": _whole,
    "past": lambda fields: PastUse(*map(_seconds, fields[:4])),
}
