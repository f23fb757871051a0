"""Waking one host when jobs wait for it, and letting go of it so that it can sleep. In the backend's thread."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

from dagman._backends.pools.connection import PoolConnection
from dagman._backends.pools.link import Power
from dagman.common.units import spell_duration

TRY_SECONDS = 100.0  # for the command to run, and the host to come up
_TRIES = 3
_PAUSE_SECONDS = 1800.0  # before a host that did not wake is tried again
_CONNECT_SECONDS = 2.0  # between tries to log in, while it wakes
_LET_GO_SECONDS = 60.0  # without a job. The host counts `sleep_after` from then on.


class HostPower:
    def __init__(
        self, name: str, connection: PoolConnection, folder: str, on_woken: Callable[[], None]
    ) -> None:
        """`wake` runs in `folder`. `on_woken` is called once the host answers after that has succeeded."""
        self.failure = ""  # why it did not wake, and what to do about it
        self.tries = 0
        self._name, self._connection, self._folder, self._on_woken = name, connection, folder, on_woken
        self._command: _WakeCommand | None = None
        self._due = 0.0  # of the next try, or of the end of the pause after a failure
        self._was_sent = False  # a command of these tries has succeeded
        self._last_words = ""
        self._used_at = time.monotonic()

    def start_over(self) -> None:
        self.close()
        self.failure, self.tries, self._due, self._was_sent, self._last_words = "", 0, 0.0, False, ""

    def close(self) -> None:
        if self._command:
            self._command.close()
            self._command = None

    def look_whether_woken(self, now: float) -> None:
        self._await_command(now)
        if self._was_sent and self._connection.is_up and not self.failure:
            self._was_sent = False
            self._on_woken()

    def tend(self, power: Power, is_wanted: bool, now: float) -> None:
        connection = self._connection
        self.look_whether_woken(now)
        if is_wanted or not connection.is_up:
            self._used_at = now
        if connection.is_up:
            if not self._command:
                self.start_over()
                if power.sleep and now - self._used_at >= min(power.sleep_after, _LET_GO_SECONDS):
                    connection.rest()
        elif now < self._due:
            if not self.failure:
                connection.connect_by(now + _CONNECT_SECONDS)
        elif self.failure or not is_wanted:
            self.start_over()
        elif connection.is_resting:
            connection.end_rest()  # only a login that fails shows that it is we who wake it
        elif self.tries == _TRIES:
            self._give_up(now)
        elif connection.fault and not connection.is_refused:
            self._wake(power.wake, now)

    def _wake(self, command: str, now: float) -> None:
        self.tries, self._due = self.tries + 1, now + TRY_SECONDS
        try:
            self._command = _WakeCommand(command, self._name, self._folder)
        except OSError as error:
            self._last_words = str(error.strerror)

    def _await_command(self, now: float) -> None:
        if not self._command:
            return
        outcome = self._command.outcome()
        if outcome is not None or now >= self._due:
            self._last_words = "it did not end" if outcome is None else outcome
            self._was_sent |= outcome == ""
            self.close()
            if outcome:  # no host is on its way
                self._due = now + TRY_SECONDS / 20

    def _give_up(self, now: float) -> None:
        if self._was_sent:
            cause = f"it did not answer within {spell_duration(_TRIES * TRY_SECONDS)} of its `wake` command"
        else:
            cause = f"its `wake` command failed: {self._last_words.removesuffix('.')}"
        fault = self._connection.fault.removesuffix(".")
        self.failure = f"{fault}, and {cause}. Switch it on, or mend `wake` in dagman.toml."
        self._due = now + _PAUSE_SECONDS


class _WakeCommand:
    def __init__(self, command: str, host: str, folder: str) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            env={**os.environ, "DAGMAN_HOST": host},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def outcome(self) -> str | None:
        """None while it runs, nothing if it has succeeded, and else its last words."""
        if not (code := self._process.poll()):
            return None if code is None else ""
        self._output.seek(max(os.fstat(self._output.fileno()).st_size - 500, 0))
        return self._output.read().decode(errors="replace").strip().rpartition("\n")[2] or f"exit {code}"

    def close(self) -> None:
        if self._process.poll() is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # under sudo it is not ours to kill
                self._process.wait(1)
        self._output.close()
