"""The process that puts a machine back to sleep after we woke it. It outlives the run and its manager."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, Mapping, NamedTuple

from ..system import processes
from .conditions import USUAL
from .keyboard import Keyboard
from .load import OtherLoad
from .observer import LOOK_SECONDS, OwnerObserver
from .status import is_pool

_LOGIN = b'exec(o["boot"])'  # in the command line of a manager's login
_LONGEST_LOOK_SECONDS = 5.0
_TAKEN_OVER_SECONDS = 300.0  # of input, which is more than a look at what the machine is doing


class SleepOrder(NamedTuple):
    command: str
    after: float  # seconds for which neither the owner nor any run must have used the machine
    lend: Mapping[str, Any]
    folder: str  # takes the last words of a command that fails, for the next manager to show


def main() -> None:
    """Standard input has the order, which may hold a secret."""
    order = SleepOrder(*json.load(sys.stdin))
    os.chdir("/")
    if _wait_until_unused(order):
        done = subprocess.run(
            order.command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if done.returncode:
            with open(_fault_file(order.folder), "wb") as file:
                file.write(done.stdout.strip().rpartition(b"\n")[2][:500] or b"exit %d" % done.returncode)


def take_fault(folder: str) -> str:
    if fault := processes.read_text(_fault_file(folder)):
        with suppress(OSError):
            os.unlink(_fault_file(folder))
    return fault


def _fault_file(folder: str) -> str:
    return os.path.join(folder, f"sleep-fault-{os.uname().nodename}")


def _wait_until_unused(order: SleepOrder) -> bool:
    """False if it is no longer ours to put to sleep: it has slept meanwhile, or its owner has taken it over."""
    observer, slept = OwnerObserver(Keyboard(), OtherLoad()), _seconds_slept()
    pause = min(max(order.after / 10, LOOK_SECONDS), _LONGEST_LOOK_SECONDS)
    used_at, seconds_of_input = time.monotonic(), 0.0
    while True:
        time.sleep(pause)
        observer.look(order.lend)
        seconds_of_input += pause if observer.keyboard_idle < pause else 0
        is_closed = any(file.fault or file.values.get("closed") for file in observer.files)
        if is_closed or seconds_of_input > _TAKEN_OVER_SECONDS or _seconds_slept() > slept + 1:
            return False
        if _is_loaded(observer) or _serves_a_run():
            used_at = time.monotonic()
        is_left_alone = observer.keyboard_idle >= max(order.after, observer.conditions.keyboard_idle or 0)
        if is_left_alone and time.monotonic() - used_at >= order.after:
            return True


def _is_loaded(observer: OwnerObserver) -> bool:
    limit = observer.conditions.other_load
    return observer.load is None or observer.load > (USUAL["other_load"] if limit is None else limit)


def _serves_a_run() -> bool:
    pids = (process.pid for process in processes.table())
    return any(is_pool(pid) or _LOGIN in processes.read_proc(f"{pid}/cmdline") for pid in pids)


def _seconds_slept() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic() if processes.LINUX else 0
