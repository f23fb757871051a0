"""Orders to the scheduler, one file each. An order is accepted once its file is on the disk, and carried
out once the file is gone. A crash in between repeats it, so every order can be repeated."""

import json
import os
import time
from typing import Any

from dagman.common.whole_files import replace_file
from stork.state.files import names_in, token
from stork.state.folder import FORMAT, QueueFolder

Order = dict[str, Any]

# An order of a newer format is left for a scheduler that knows it.
_SUFFIXES = tuple(f".v{number}.json" for number in range(1, FORMAT + 1))

_last_stamp = 0


def post(folder: QueueFolder, order: Order, format: int = 1) -> str:
    """The path of the order's file. Names sort in the order of posting. `format` is the oldest that can
    carry it out, so that a scheduler from before an upgrade goes on serving what it can."""
    global _last_stamp
    # After every order that still waits, even if the clock was set back or is another machine's.
    newest = max((int(name[:20]) for name in names_in(folder.inbox) if name[:20].isdecimal()), default=0)
    _last_stamp = stamp = max(time.time_ns(), _last_stamp + 1, newest + 1)
    path = os.path.join(folder.inbox, f"{stamp:020}-{token()}.v{format}.json")
    replace_file(path, [json.dumps(order, default=str)], durable=True, mode=0o600, many_writers=True)
    return path


def pending(folder: QueueFolder) -> list[str]:
    return [os.path.join(folder.inbox, name) for name in names_in(folder.inbox) if name.endswith(_SUFFIXES)]


def read(path: str) -> Order:
    with open(path, "rb") as file:
        return dict(json.load(file))


def set_aside(path: str) -> None:
    """For an order that cannot be carried out, and would otherwise stop every scheduler in turn."""
    os.rename(path, f"{path}.refused")


def is_pending(path: str) -> bool:
    # NFS may answer a `stat` from its cache, but not an `open`.
    try:
        os.close(os.open(path, os.O_RDONLY))
    except FileNotFoundError:
        return False
    return True
