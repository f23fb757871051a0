"""The link to a pool in an allocation: two files that only grow, each with one writer.

    NAME.orders     from the manager. Each line is [MANAGER, NUMBER, [MESSAGE, ...]], with the messages of any pool
                    and two more: ["ids", ID OF THE FIRST TASK] before each "run", and ["end", null]. A write that may
                    have failed is made again, so the pool passes over a line whose two numbers are not above those
                    of the last. That also shuts out an earlier manager.
    NAME.reports    from the pool: ["opened", TIME, VERSION, HOST, JOB ID, WHEN IT ENDS], the reports of its tasks,
                    and ["closed", TIME, WHY] once it has told the end of every task that it began.

A file is opened anew for each look and each write, which is when NFS asks its server. Each write begins with a line
break, so that a torn line spoils no other. The files are for the user alone, as tasks and reports may hold secrets.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any, Mapping, Sequence

VERSION = 1
ORDERS, REPORTS = ".orders", ".reports"

# Why a pool closes, which is also the reason of the evictions that follow.
IDLE = "it had no more work"
EXPIRED = "its time was up"
TERMINATED = "the batch system ended it"
#: The reason of the eviction of a job that put its neighbours at risk.
TOO_LARGE = "it took more than its share of the memory"
#: The reasons of the eviction of a job that takes its batch job for its own.
CALLED_SYSTEM = "it called the batch system"
MISSED_ITS_ID = "it missed something that is named by its job id"

_READ_BYTES = 1 << 20


def append(path: str, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(b"\n" + data)


def read_lines(path: str, offset: int, is_final: bool = False) -> tuple[bytes, bool]:
    """Whole lines from this offset on, and whether more follow. Until a file `is_final`, zero bytes in it are a
    write that has yet to reach the server."""
    with open(path, "rb") as file:
        file.seek(offset)
        data = file.read(_READ_BYTES)
        has_more = len(data) == _READ_BYTES
        if has_more:
            data += file.readline()
    if not is_final and b"\0" in data:
        data, has_more = data[: data.index(b"\0")], False
    return data[: data.rfind(b"\n") + 1], has_more


def messages_in(text: str) -> list[Any]:
    """Without the torn lines."""
    lines = list(filter(None, text.split("\n")))
    with suppress(ValueError):
        messages: list[Any] = json.loads(f"[{','.join(lines)}]")
        if len(messages) == len(lines):
            return messages
    messages = []
    for line in lines:
        with suppress(ValueError):
            messages.append(json.loads(line))
    return messages


def exchange(folder: str, visits: Mapping[str, Sequence[Any]], finished: Sequence[str]) -> dict[str, Any]:
    """All that the manager does to the files, in one call, since it may come through a login.

    `visits` has, by allocation, the orders to add, the offset of the unread reports (-1: make the files), and
    whether its batch job is over. The files of the `finished` ones go. Returns by allocation
    the new reports, whether more follow, and the words of an error.
    """
    answers = {}
    for name, (orders, offset, is_final) in visits.items():
        stem, data, has_more, error = os.path.join(folder, name), b"", False, ""
        try:
            if offset < 0:
                os.makedirs(folder, exist_ok=True)
                for ending in (ORDERS, REPORTS):
                    os.close(os.open(stem + ending, os.O_WRONLY | os.O_CREAT, 0o600))
            else:
                data, has_more = read_lines(stem + REPORTS, offset, is_final)
            if orders:
                append(stem + ORDERS, orders.encode())
        except OSError as fault:
            is_gone_for_good = is_final and isinstance(fault, FileNotFoundError)
            error = "" if is_gone_for_good else f"{fault.filename or stem}: {fault.strerror}"
        answers[name] = data.decode("latin-1"), has_more, error  # one character for each byte
    for name in finished:
        for ending in (ORDERS, REPORTS):
            with suppress(OSError):
                os.unlink(os.path.join(folder, name + ending))
    if finished and not visits:
        with suppress(OSError):
            os.rmdir(folder)
    return answers
