"""Chirp for one job: its port, its files in the scratch folder, and the process that serves it.

The server has a process of its own, since a slow file or client must not stop the pool's loop. It tells of updates
through a socket, and ends when the worker's end of that closes.
"""

from __future__ import annotations

import os
import pkgutil
import shlex
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Callable

from ..files.scratch import remove_tree
from ..protocol import OUTPUT_TRANSFER, Hold, LineSplitter, Task, line
from ..reports import ChirpedReport, Report
from ..system import processes
from ..system.disks import write_all
from ..system.loop import Loop, Timer, close_descriptors, read_available
from . import CHIRP_CONFIG, CHIRP_PROGRAMS
from .mailbox import Mailbox
from .server import ChirpServer
from .submit_folder import SubmitFolder

_REPORT_SECONDS = 1.0  # the least between two reports, so that a talkative job does not swell the journal
_FAULT = "!"  # in place of an attribute's name


class ChirpService:
    def __init__(self, loop: Loop, task: Task, scratch: str, report: Callable[[Report], None]) -> None:
        """Raises OSError, and can then be tried again."""
        self._loop, self._tag, self._scratch, self._report = loop, task.tag, scratch, report
        self._awaits_manager = bool(task.shape.chirp_mailbox)
        self._lines = LineSplitter()
        self._updates = 0
        self._attributes: dict[str, str] = {}  # these two are not yet reported
        self._messages: list[tuple[int, str]] = []
        self._pause: Timer | None = None
        self._fault: Hold | None = None
        self._when_over: Callable[[Hold | None], object] | None = None
        cookie = os.urandom(16).hex()
        self._link, theirs = socket.socketpair()
        try:
            with theirs, socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
                self._write_files(f"127.0.0.1 {listener.getsockname()[1]} {cookie}\n")
                self._pid = os.fork()
                if not self._pid:
                    _serve_and_exit(task, cookie, listener.fileno(), theirs.fileno())
        except OSError:
            self._link.close()
            raise
        self._link.setblocking(False)
        loop.watch(self._link.fileno(), self._read)
        loop.children[self._pid] = self._exited

    def finish(self, then: Callable[[Hold | None], object]) -> None:
        """The job's processes are gone. Call `then` once what they have sent is written, with any fault in that."""
        if self._pid:
            self._when_over = then
            with suppress(OSError):
                self._link.shutdown(socket.SHUT_WR)
        else:
            then(self._fault)

    def close(self) -> None:
        """Report what is left. The server ends after the request that it is serving. It may be called again."""
        if self._link.fileno() < 0:
            return
        while self._read():
            pass
        self._send_report()
        if self._pause:
            self._pause.cancel()
        if self._pid and self._awaits_manager:  # which answers no more
            processes.send(self._pid, signal.SIGKILL)
        self._when_over = None
        self._loop.unwatch(self._link.fileno())
        self._link.close()
        for name in (CHIRP_CONFIG, CHIRP_PROGRAMS):
            remove_tree(f"{self._scratch}/{name}")

    def _write_files(self, config: str) -> None:
        """The host may have neither HTCondor nor dagman, so the job gets a condor_chirp too."""
        programs = f"{self._scratch}/{CHIRP_PROGRAMS}"
        os.makedirs(programs, exist_ok=True)
        command = shlex.join([sys.executable, "-I", "-S", f"{programs}/client.py"])
        for path, content, mode in (
            (f"{self._scratch}/{CHIRP_CONFIG}", config.encode(), 0o600),
            (f"{programs}/client.py", pkgutil.get_data(__package__, "client.py") or b"", 0o600),
            (f"{programs}/condor_chirp", os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'), 0o700),
        ):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(content)

    def _read(self) -> bool:
        data = read_available(self._link.fileno()) if self._link.fileno() >= 0 else b""
        for name, text in self._lines.feed(data):
            self._updates += 1
            if name == _FAULT:
                self._fault = Hold(OUTPUT_TRANSFER, text)
            elif name:
                self._attributes.pop(name, None)  # the last spelling of a name must come last
                self._attributes[name] = text
            else:
                self._messages.append((self._updates, text))
        if not (self._pause and self._pause.callback):
            self._send_report()
        return bool(data)

    def _send_report(self) -> None:
        if self._attributes or self._messages:
            self._report(
                ChirpedReport(time.time(), self._tag, self._updates, self._attributes, self._messages)
            )
            self._attributes, self._messages = {}, []
            if self._pause:
                self._pause.cancel()
            self._pause = self._loop.after(_REPORT_SECONDS, self._send_report)

    def _exited(self, *_: object) -> None:
        self._pid, then = 0, self._when_over
        self.close()
        if then:
            then(self._fault)


def _serve_and_exit(task: Task, cookie: str, listener: int, link: int) -> None:
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        os.dup2(listener, 0)
        os.dup2(link, 1)
        close_descriptors(3)  # a pool counts as alive for as long as anyone holds its socket
        worker, mailbox = os.getppid(), task.shape.chirp_mailbox
        calls = Mailbox(mailbox) if mailbox else SubmitFolder(task.shape)
        server = ChirpServer(
            cookie, task.shape.chirp, task.job_ad, calls, lambda *update: write_all(1, line(update))
        )
        threading.Thread(target=server.serve, args=[socket.socket(fileno=0)], daemon=True).start()
        with suppress(OSError):
            os.read(1, 1)
        while not server.turn.acquire(timeout=1) and os.getppid() == worker:
            pass
        for path, fault in server.failed_puts.items():
            server.tell(_FAULT, f"cannot write {path}, which the job put through Chirp: {fault.strerror}")
    except ConnectionError:
        pass  # the job is over, and nobody listens
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
