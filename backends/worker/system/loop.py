"""One thread that waits for descriptors, timers, signals and children, and for nothing else."""

from __future__ import annotations

import errno
import heapq
import json
import os
import resource
import selectors
import signal
import sys
import time
from typing import Any, Callable

from ..protocol import Hold

GIVE_UP = signal.SIGUSR1  # ends a helper process, letting it remove what it has half written

Callback = Callable[[], object]
OnExit = Callable[[int, resource.struct_rusage], object]  # the exit code or minus the signal, and the usage


class Timer:
    def __init__(self, due: float, callback: Callback) -> None:
        self.due = due
        self.callback: Callback | None = callback

    def __lt__(self, other: Timer) -> bool:
        return self.due < other.due

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self, on_terminate: Callback) -> None:
        self.children: dict[int, OnExit] = {}
        #: Those that their parents report on, unless these die first and leave them to this process.
        self.grandchildren: dict[int, OnExit] = {}
        self._selector = selectors.DefaultSelector()
        self._timers: list[Timer] = []
        self._timers_to_sweep_at = 64
        self._on_terminate = on_terminate
        self._signals, signals_in = os.pipe()
        os.set_blocking(self._signals, False)
        os.set_blocking(signals_in, False)
        signal.set_wakeup_fd(signals_in, warn_on_full_buffer=False)
        # A job would inherit an ignored signal, but gets a handled one with its default action.
        ignored = [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *ignored):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self.watch(self._signals, self._signalled)

    def watch(self, descriptor: int, callback: Callback) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, callback)

    def watch_exit(self, pid: int, on_exit: OnExit) -> None:
        (self.grandchildren if pid in self.grandchildren else self.children)[pid] = on_exit

    def watch_writing(self, descriptor: int, wanted: bool) -> None:
        """Have a watched descriptor's callback also called when it can be written to."""
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wanted else 0)
        self._selector.modify(descriptor, events, self._selector.get_key(descriptor).data)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def after(self, seconds: float, callback: Callback) -> Timer:
        if len(self._timers) > self._timers_to_sweep_at:
            self._timers = sorted(timer for timer in self._timers if timer.callback)
            self._timers_to_sweep_at = 2 * len(self._timers) + 64
        timer = Timer(time.monotonic() + seconds, callback)
        heapq.heappush(self._timers, timer)
        return timer

    def turn(self, awake_seconds: float = 0) -> None:
        """Wait for something to happen, at first without sleeping, and call those whom it concerns."""
        if awake_seconds:
            until = time.monotonic() + awake_seconds
            while not self._selector.select(0) and time.monotonic() < until:
                os.sched_yield()
        timeout = min(self._timers[0].due - time.monotonic(), 86400) if self._timers else None
        for key, _ in self._selector.select(timeout):
            key.data()
        now = time.monotonic()
        if self._timers and self._timers[0].due <= now:
            self._signalled()  # first what has happened meanwhile, for this process may have been suspended
        while self._timers and self._timers[0].due <= now:
            timer = heapq.heappop(self._timers)
            callback, timer.callback = timer.callback, None
            if callback:
                callback()

    def in_helper(self, work: Callable[[], Any], done: Callable[[Any], object] | None = None) -> int:
        """Do slow work in a child process, which can be killed where a thread cannot, and return its id.

        `done` gets what the work returned, or the Hold or OSError that it raised.
        """
        reading, writing = os.pipe()
        try:
            pid = os.fork()
        except OSError:
            os.close(reading)
            os.close(writing)
            raise
        if pid == 0:
            _work_and_exit(work, writing)
        os.close(writing)
        os.set_blocking(reading, False)
        answer = bytearray()

        def exited(code: int, _: object) -> None:
            answer.extend(read_available(reading))
            self.unwatch(reading)
            os.close(reading)
            if done:
                done(_outcome(answer) if code == 0 else OSError(0, f"its process ended with status {code}"))

        self.watch(reading, lambda: answer.extend(read_available(reading)) if pid in self.children else None)
        self.children[pid] = exited
        return pid

    def _signalled(self) -> None:
        numbers = read_available(self._signals)
        # First, so that a job which the same signal has killed is not taken to have failed.
        if signal.SIGTERM in numbers or signal.SIGINT in numbers:
            self._on_terminate()
        self.reap()

    def reap(self) -> None:
        """Deal with the children that have exited. All are reaped first, so that none passes for a leftover."""
        exits = []
        try:
            while True:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if not pid:
                    break
                if on_exit := self.children.pop(pid, None) or self.grandchildren.pop(pid, None):
                    exits.append((on_exit, status, usage))
        except ChildProcessError:
            pass
        for on_exit, status, usage in exits:
            on_exit(-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status), usage)


def read_available(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""


def close_descriptors(first: int) -> None:
    """Close every descriptor from `first` on. Counting up to the limit could take minutes."""
    highest = max(map(int, os.listdir("/dev/fd")))
    os.closerange(first, highest + 1)


def _work_and_exit(work: Callable[[], Any], writing: int) -> None:
    code = 1
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(GIVE_UP, lambda *_: sys.exit())
        os.dup2(writing, 1)
        os.close(writing)  # listing the descriptors takes one, and there may be none left
        close_descriptors(3)  # a pool counts as alive for as long as anyone holds its socket
        try:
            answer = ["value", work()]
        except Hold as hold:
            answer = ["hold", hold.args]
        except MemoryError:
            answer = ["error", [errno.ENOMEM, os.strerror(errno.ENOMEM), None]]
        except OSError as error:
            answer = ["error", [error.errno, error.strerror or str(error), error.filename]]
        with open(1, "w", encoding="ascii") as pipe:
            json.dump(answer, pipe)
        code = 0
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def _outcome(answer: bytearray) -> Any:
    kind, body = json.loads(answer)
    if kind == "value":
        return body
    return Hold(*body) if kind == "hold" else OSError(*body)
