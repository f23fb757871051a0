"""condor_wait. Like the real one it goes by the log."""

import os
import re
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from dagman.common.problems import InvalidInput, Problem
from dagman.stand_ins.flags import ToolFlag, read_flags, whole_number

_FLAGS = (
    ToolFlag("wait", 1, 1),
    ToolFlag("num", 1, 1),
    ToolFlag("status", 1),
    ToolFlag("echo", 1),
    ToolFlag("debug", 1, refusal="Use -status."),
)
_HEAD = re.compile(r"^(\d{3}) \((\d+)\.(-?\d+)\.(-?\d+)\) (.*)", re.M)
_END = b"\n...\n"
_SUBMITTED, _EXECUTING = 0, 1
_ENDS = {5: "completed", 9: "aborted"}
_PAUSE_SECONDS = (0.02, 1.0)  # at first, and at most
_LOOK_SECONDS = 5.0  # between two looks for dead managers


class _Event(NamedTuple):
    code: int
    job: tuple[int, ...]
    heading: str
    text: str


def main(words: list[str]) -> int:
    given = list(read_flags("condor_wait", _FLAGS, words))
    numbers = {each.name: whole_number(each) for each in given if each.name in ("wait", "num")}
    flags, plain = {each.name for each in given}, [each.value for each in given if not each.name]
    if not 1 <= len(plain) <= 2 or not re.fullmatch(
        r"([0-9]{1,18}(\.[0-9]{1,18}){0,2})?", "".join(plain[1:])
    ):
        raise InvalidInput(
            Problem("condor_wait needs a log file", hint="Write: condor_wait LOG [CLUSTER[.PROCESS]]")
        )
    wanted = tuple(int(part) for word in plain[1:] for part in word.split("."))
    enough, ended, unfinished = numbers.get("num"), 0, set()
    deadline = time.monotonic() + numbers.get("wait", float("inf"))
    look_at, deaths_seen = time.monotonic() + _LOOK_SECONDS, set[tuple[str, int]]()
    for events in _follow(plain[0]):
        for event in (each for each in events if each.job[: len(wanted)] == wanted):
            _show(event, flags)
            if event.code == _SUBMITTED:
                unfinished.add(event.job)
            elif event.code in _ENDS:
                unfinished.discard(event.job)
                ended += 1
            if enough and ended >= enough:
                print(f"Specifed number of jobs ({enough}) done.")  # HTCondor's spelling
                return 0
        if not (enough or unfinished or (wanted and not ended and _is_queued(wanted))):
            print("All jobs done.")
            return 0
        if time.monotonic() >= look_at:
            _look_after_managers({job[0] for job in unfinished}, deaths_seen)
            look_at = time.monotonic() + _LOOK_SECONDS
        if time.monotonic() >= deadline:
            break
    print("Time expired.")
    return 1


def _show(event: _Event, flags: set[str]) -> None:
    if "echo" in flags:
        print(re.sub(r"\d{4}-(\d\d)-(\d\d) ", r"\1/\2 ", event.text, count=1), "...", sep="\n", flush=True)
    words = {
        _SUBMITTED: "submitted",
        _EXECUTING: f"executing on host {event.heading.partition('host: ')[2]}",
        **_ENDS,
    }
    if "status" in flags and event.code in words:
        print(".".join(map(str, event.job)), words[event.code], flush=True)


def _follow(path: str) -> Iterator[list[_Event]]:
    """All the whole events that have come since the last time, for ever."""
    offset, (pause, most) = 0, _PAUSE_SECONDS
    while True:
        with open(path, "rb") as file:  # opening makes NFS ask the server
            file.seek(offset)
            *whole, rest = file.read().split(_END)
        offset += sum(len(text) + len(_END) for text in whole)
        heads = [_HEAD.search(os.fsdecode(text)) for text in whole]
        if not offset and any(mark in rest[:200] for mark in (b"<c>", b'"MyType"')):
            raise InvalidInput(
                Problem(f"{path} is a log in XML or JSON", hint="Leave log_xml out of the submit file.")
            )
        yield [
            _Event(int(each[1]), tuple(map(int, each.group(2, 3, 4))), each[5], each.string)
            for each in heads
            if each
        ]
        sys.stdout.flush()
        time.sleep(pause := min(pause * 1.2, most))


def _is_queued(wanted: tuple[int, ...]) -> bool:
    """A real pool writes the log with ids of its own, so the log does not tell of a job by ours."""
    from dagman.stand_ins.jobs.runs import by_id, jobs_in_queue

    return any(by_id(job)[: len(wanted)] == wanted[:2] for job in jobs_in_queue(wanted[:1]))


def _look_after_managers(clusters: set[int], deaths_seen: set[tuple[str, int]]) -> None:
    """One that has died writes no more events. The wait goes on, as for a held job, since the next one will."""
    from dagman.stand_ins.jobs.runs import dead_runs, revive_queues

    revive_queues()
    for run in dead_runs(clusters, deaths_seen):
        print(run.warning_of_death(), file=sys.stderr, flush=True)
