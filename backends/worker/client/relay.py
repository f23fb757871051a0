"""A pool's client behind stdin and stdout, for a manager at the other end of an SSH connection."""

from __future__ import annotations

import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ..protocol import VERSION, Config, Decoder, LineSplitter, NewerRecords, line, report_line
from ..reports import EndedReport
from ..system import disks, processes
from ..system.machine import survey
from .links import worker_command
from .pool_client import PoolClient

ALIVE_SECONDS = 15.0  # the longest that it is silent, so that the manager can tell a dead connection


def main(folder: str, run_id: str) -> None:
    folder = os.path.abspath(os.path.expanduser(folder))
    os.makedirs(folder, mode=0o700, exist_ok=True)
    own_file = os.path.join(folder, "relay")
    _take_over(own_file)
    client = PoolClient(folder, run_id, Config())
    try:
        with suppress(BrokenPipeError):
            disks.write_all(1, line(("hello", VERSION, survey())))
            _relay(client, folder)
    except NewerRecords as error:
        sys.exit(f"dagman: {error.args[0]} was written by a newer version of dagman")
    with suppress(OSError):
        os.unlink(own_file)
    client.close()


def _take_over(path: str) -> None:
    """End the relay of a connection that broke unnoticed, which might yet pass on tasks."""
    with suppress(FileNotFoundError, ValueError), open(path, encoding="ascii") as file:
        number, identity = file.read().split(" ", 1)
        while processes.identity(int(number)) == identity:
            processes.send(int(number), signal.SIGKILL)
            time.sleep(0.005)
    with open(path, "w", encoding="ascii") as file:
        file.write(f"{os.getpid()} {processes.identity(os.getpid())}")


def _relay(client: PoolClient, folder: str) -> None:
    lines, decoder = LineSplitter(), Decoder()
    alive_due = time.monotonic() + ALIVE_SECONDS
    while True:
        if time.monotonic() >= alive_due:
            alive_due = time.monotonic() + ALIVE_SECONDS
            disks.write_all(1, line(["alive"]))
        if 0 in select.select([0, client.fileno()], [], [], max(0, alive_due - time.monotonic()))[0]:
            data = os.read(0, 1 << 16)
            if not data:
                return
            for kind, body in lines.feed(data):
                if kind == "run":
                    client.run(decoder.decode(body))
                elif kind == "configure":
                    client.configure(Config(*body))
                elif kind == "sleep":
                    _start_sleeper([*body, os.path.dirname(os.path.dirname(folder))])
                else:
                    getattr(client, kind)(body)  # adopt, cancel, withdraw or forget
        reports = client.receive()
        if any(isinstance(report, EndedReport) for report in reports):
            _sync_files(folder)
        disks.write_all(1, b"".join(map(report_line, reports)))


def _start_sleeper(order: list[Any]) -> None:
    from subprocess import DEVNULL, PIPE, Popen

    with suppress(OSError):  # the machine then stays awake
        sleeper = Popen(
            worker_command("sleep"), stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
        )
        assert sleeper.stdin
        with sleeper.stdin:
            sleeper.stdin.write(line(order))


def _sync_files(folder: str) -> None:
    """The manager takes an end as final, so a power cut on this host must not undo it. Tasks that end meanwhile
    share the next sync."""
    is_over = threading.Event()

    def show_life() -> None:
        while not is_over.wait(ALIVE_SECONDS):
            disks.write_all(1, line(["alive"]))

    thread = threading.Thread(target=show_life, daemon=True)
    with suppress(RuntimeError):  # with no thread to be had, a slow sync costs at worst a new connection
        thread.start()
    disks.sync([folder])
    is_over.set()
    if thread.is_alive():
        thread.join()
