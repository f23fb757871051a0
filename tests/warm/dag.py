"""`dag` commands that the warm server forks for this process itself, with no `python` in between.

So a test has the command's own id, and can signal and kill it. What only a fresh interpreter shows, such as a terminal,
a locale or a late import, is tested with the real `dag`.
"""

import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache

from tests.warm.client import ask
from tests.warm.python import start_server

PACKAGES = ("cli", "condor", "engine", "journal", "loading", "recovery", "results", "run", "views")
EVERY_COMMAND = ("dagman._backends.local", *(f"dagman.{name}.*" for name in PACKAGES))


class ForkedCommand:
    """As much of a `Popen` as the tests use."""

    def __init__(self, pid, answers):
        self.pid, self._answers, self.returncode = pid, answers, None

    def poll(self):
        if self.returncode is None and select.select([self._answers], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            with self._answers:
                self.returncode = int(self._answers.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class DagServer:
    """`options` are those of `Popen`, such as another user."""

    def __init__(self, python=sys.executable, **options):
        self._python, self._options = python, options
        self._address = str(start_server(EVERY_COMMAND, python, **options))

    def start(self, words, *, cwd, env, stdout, stderr, umask=None, constants=None):
        """`constants` replace those of dagman, by full name. They are for waits that would only slow a test."""
        lines = ["from dagman.cli.main import main"]
        for name, value in (constants or {}).items():
            lines.append(f"import {name.rpartition('.')[0]}; {name}; {name} = {value!r}")  # it must exist
        arguments = ["-c", "\n".join([*lines, "main()"]), *map(str, words)]
        with open(os.devnull) as stdin:
            streams = [each.fileno() for each in (stdin, stdout, stderr)]
            pid, answers = ask(self._address, streams, arguments, os.path.abspath(cwd), env, umask)
            if pid:
                return ForkedCommand(pid, answers)
            answers.close()
            options = self._options | {"cwd": cwd, "env": env, "umask": -1 if umask is None else umask}
            command = [self._python, "-P", *arguments]
            return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, **options)

    def run(self, words, **options):
        """Like `subprocess.run`, it also waits for any process that has kept the command's output open."""
        reader, writer = os.pipe()
        with open(reader) as printed, tempfile.TemporaryFile("w+") as errors:
            with open(writer, "w") as stdout:
                command = self.start(words, stdout=stdout, stderr=errors, **options)
            try:
                text, code = printed.read(), command.wait()
            finally:
                command.kill()
            errors.seek(0)
            return subprocess.CompletedProcess(words, code, text, errors.read())


@cache
def own_server():
    return DagServer()


def start_dag(words, cwd, output, constants=None, **options):
    """With `options` of `Popen`, it is the real `dag`."""
    streams = {"stdout": output, "stderr": output}
    if options:
        return subprocess.Popen(["dag", *words], cwd=cwd, **{"stdin": subprocess.DEVNULL} | streams | options)
    return own_server().start(words, cwd=cwd, env=os.environ, constants=constants, **streams)


def run_dag_command(words, cwd=".", constants=None):
    return own_server().run(words, cwd=cwd, env=os.environ, constants=constants)
