"""The state of this machine as a lent one, for people to read."""

from __future__ import annotations

import re
import time
from typing import Any, Mapping

from ..system import processes
from . import priority
from .keyboard import Keyboard
from .load import OtherLoad
from .observer import FIRST_LOOK_SECONDS, OwnerObserver
from .owner_files import OwnerFiles

_POOL = re.compile(rb"from worker\.main import main; main\(\)\0[^\0]*\0pool\0")


def describe(lend: Mapping[str, Any] | None, is_guest: bool) -> dict[str, Any] | None:
    """As a pool with these two fields in its `Config` would find it. None if it is not lent."""
    if lend is None and not (is_guest and OwnerFiles().read()):
        return None
    observer = OwnerObserver(Keyboard(), OtherLoad())
    time.sleep(FIRST_LOOK_SECONDS)
    reason = observer.look(lend or {}).reason
    return {
        "state": "Owner" if reason else "Unclaimed",
        "reason": reason,
        "keyboard_idle": int(observer.keyboard_idle),
        "other_load": observer.load,
        "conditions": ", ".join(f"{key} = {text}" for key, text in observer.conditions.spelled().items()),
        "files": [file.path for file in observer.files],
    }


def is_pool(pid: int) -> bool:
    """Of any run and user. So are its watcher and helpers."""
    return bool(_POOL.search(processes.read_proc(f"{pid}/cmdline")))


def borrowed_processes() -> list[int]:
    """What the lent pools of all users run."""
    table = processes.table()
    pools = {process.pid for process in table if priority.is_lowest(process.pid) and is_pool(process.pid)}
    children = (process.pid for process in table if process.parent in pools and not is_pool(process.pid))
    return [process.pid for process in processes.Families(table).of(children)]
