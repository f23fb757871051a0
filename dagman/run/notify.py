"""The user's own command for mail or chat, called when a run ends or needs attention."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from dagman.common.problems import Problem, without_passwords

if TYPE_CHECKING:
    from subprocess import Popen

_QUIET_SECONDS = 600  # between two calls for attention, so that 10,000 failures are not 10,000 mails
_TIMEOUT_SECONDS = 60


class Notifier:
    """The command is a shell line. What happened reaches it only in variables, so no node's name is ever run.
    Its message goes on to mail or chat, so callers pass reasons in their redacted form."""

    def __init__(self, command: str | None, dag_file: str, warn: Callable[[Problem], None]) -> None:
        self._command = command
        self._dag_file = dag_file
        self._warn = warn
        self._quiet_until = 0.0
        self._untold: str | None = None
        self._calls: list[Popen[bytes]] = []

    def attention(self, message: str) -> None:
        self._untold = self._untold or message
        self.refresh()

    def refresh(self) -> None:
        if self._untold and time.monotonic() >= self._quiet_until:
            self._call(DAG_EVENT="attention", DAG_MESSAGE=self._untold)
            self._untold, self._quiet_until = None, time.monotonic() + _QUIET_SECONDS
        self._calls = [call for call in self._calls if not self._is_over(call)]

    def gave_up(self, message: str) -> None:
        """The manager ends before its run. No later call could tell of it, so this one is never put off."""
        self._call(DAG_EVENT="attention", DAG_MESSAGE=message)

    def ended(self, state: str, code: int, message: str) -> None:
        self._call(DAG_EVENT=state, DAG_MESSAGE=message, DAG_EXIT_CODE=str(code))
        for call in self._calls:
            import subprocess

            try:
                call.wait(_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                with suppress(OSError):
                    os.killpg(call.pid, signal.SIGKILL)  # the shell, and what it has started
                call.wait()
            self._is_over(call)

    def _call(self, **variables: str) -> None:
        if not self._command:
            return
        import subprocess

        variables["DAG_MESSAGE"] = without_passwords(variables["DAG_MESSAGE"]).replace("\0", "")[:10_000]
        environment = {**os.environ, "DAG_FILE": self._dag_file, **variables}
        try:
            self._calls.append(
                subprocess.Popen(
                    self._command,
                    shell=True,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
            )
        except OSError as error:
            self._warn(Problem(f"cannot start the notify command: {error.strerror}", warning=True))

    def _is_over(self, call: "Popen[bytes]") -> bool:
        if call.poll():
            self._warn(Problem(f"the notify command ended with {call.returncode}", warning=True))
        return call.returncode is not None
