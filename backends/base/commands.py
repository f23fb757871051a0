"""Running a scheduler's commands."""

import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol

from dagman._backends.worker.system import processes
from dagman.common.problems import printable

_GLANCE_SECONDS = 0.05
_CANNOT_RUN = 127  # as a shell has it
# Of what a site's filter prints, with its banner: the last lines, and those before them that sound like a cause.
_LAST_LINES, _MOST_LINES, _LINE_LENGTH = 3, 6, 300
_CAUSE = re.compile(
    r"(?i)\b(error|fatal|fail\w*|denied|refused|rejected|invalid|exceed\w*|no such|not allowed)\b"
)


class Answer(NamedTuple):
    """What a command printed."""

    code: int  # negative if it was killed
    output: str
    errors: str

    @property
    def telling_lines(self) -> list[str]:
        telling = []
        for stream in (self.output, self.errors):
            plain = re.sub(r"\x1b\[[0-9;]*m", "", stream)
            lines = [line.strip() for line in plain.splitlines() if re.search(r"\w", line)]
            causes = filter(_CAUSE.search, lines[:-_LAST_LINES])
            telling += [*causes, *lines[-_LAST_LINES:]][-_MOST_LINES:]
        return [re.sub(r"^[bqs][a-z]+: (error: )?", "", line)[:_LINE_LENGTH] for line in telling]

    @property
    def complaint(self) -> str:
        """The telling lines as one, for a message."""
        return printable("; ".join(line.rstrip(".") for line in self.telling_lines)) or "it gave no answer"


class RunningCommand(Protocol):
    def wait(self, timeout: float) -> Answer: ...

    def kill(self) -> None: ...


class CommandProcess:
    """One that has been started, in a session of its own, since Ctrl-C is for the manager."""

    def __init__(
        self,
        words: Sequence[str],
        *,
        given: str | None = None,
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """With `given` as its input, files stand in for pipes, so that a command that outlives us neither reads
        half its input nor dies writing."""
        with ExitStack() as stack:
            self._files = (
                [] if given is None else [stack.enter_context(tempfile.TemporaryFile()) for _ in "012"]
            )
            if given:
                self._files[0].write(os.fsencode(given))
                self._files[0].seek(0)
            stdin, stdout, stderr = self._files or (subprocess.DEVNULL, subprocess.PIPE, subprocess.PIPE)
            self._process = subprocess.Popen(
                words, stdin=stdin, stdout=stdout, stderr=stderr, env=environment, pass_fds=pass_fds,
                start_new_session=True,
            )  # fmt: skip
            self._closing = stack.pop_all()
        self.pid = self._process.pid

    def wait(self, timeout: float, meanwhile: Callable[[], object] = lambda: None) -> Answer:
        """`meanwhile` is called again and again. If it raises, the command is left to finish."""
        deadline = time.monotonic() + timeout
        with self._closing:
            while time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    return self._answer(_GLANCE_SECONDS)
                meanwhile()
            self.kill()
            return self._answer(None)._replace(errors=f"no answer in {timeout:g} s")

    def kill(self) -> None:
        """With its group: at many sites the command is a script around the real one."""
        if self._process.returncode is None:
            processes.send(-self.pid, signal.SIGKILL)

    def _answer(self, timeout: float | None) -> Answer:
        piped = self._process.communicate(timeout=timeout)
        for file in self._files:
            file.seek(0)
        output, errors = [file.read() for file in self._files[1:]] or piped
        return Answer(
            self._process.returncode, output.decode(errors="replace"), errors.decode(errors="replace")
        )


class CommandThread:
    """Runs one command at a time in a thread. Its answer is acted on by whoever calls `collect`."""

    def __init__(self, start: Callable[[Sequence[str]], RunningCommand], wake: Callable[[], None]) -> None:
        self._start = start
        self._wake = wake
        self._thread: threading.Thread | None = None
        self._command: RunningCommand | None = None
        self._answer: Answer | None = None
        self._then: Callable[[Answer], None] | None = None

    @property
    def busy(self) -> bool:
        return self._then is not None

    def run(self, words: Sequence[str], then: Callable[[Answer], None], timeout: float) -> None:
        self._then = then
        try:
            self._command = self._start(words)
        except OSError as error:
            self._answer = Answer(_CANNOT_RUN, "", f"cannot run {words[0]}: {error.strerror}")
            self._wake()
            return
        self._thread = threading.Thread(target=self._listen, args=[self._command, timeout], daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # the user's limit of processes is reached
            self._thread = None
            self._listen(self._command, timeout)

    def collect(self) -> None:
        if self._answer and self._then:
            answer, then = self._answer, self._then
            self._answer = self._then = None
            then(answer)

    def finish(self, seconds: float) -> None:
        """Give the command this much longer, then kill it."""
        if self._thread and self._command:
            self._thread.join(seconds)
            self._command.kill()
            self._thread.join()

    def _listen(self, command: RunningCommand, timeout: float) -> None:
        self._answer = command.wait(timeout)
        self._wake()


class RateLimit:
    """Lets a few calls through at once, and in the long run one in each period."""

    def __init__(self, period: float, burst: int) -> None:
        self._period, self._credit = period, period * (burst - 1)
        self._paid_until = float("-inf")

    def allows(self, now: float) -> bool:
        return self._paid_until - self._credit <= now

    def spend(self, now: float) -> None:
        self._paid_until = max(self._paid_until, now) + self._period
