"""The worker on a cluster's login node, for a manager on another machine. It ends with its input.

Each line that comes in is [NUMBER, MODULE, FUNCTION, ARGUMENTS], a call of a function in this package. Its answer is
[NUMBER, "result", VALUE], [NUMBER, "error", ERRNO, TEXT, PATH] or [NUMBER, "bug", TEXT]. [null] says that we live.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, Sequence

from ..protocol import line
from ..system import processes
from ..system.users import user_name

ALIVE_SECONDS = 5.0
_CANNOT_RUN = 127  # as a shell has it
_PROFILE_SECONDS = 60
_PRINT_VARIABLES = "import json, os; print(); print(json.dumps(dict(os.environ)))"

_writing = threading.Lock()
_variables: dict[str, str] = {}  # for the commands
_commands: dict[str, subprocess.Popen[bytes]] = {}


def serve() -> None:
    threading.Thread(target=_show_life, daemon=True).start()
    for text in sys.stdin:
        if text.endswith("\n"):
            threading.Thread(target=_answer, args=json.loads(text), daemon=True).start()
    os._exit(0)  # and commands that still run are left to finish


def prepare(programs: Sequence[str], dropped_variables: str, managers_python: str) -> dict[str, Any]:
    """Take the variables of a login shell, since that is where sites put their batch system on PATH."""
    words = ["/bin/bash", "-l", "-c", 'exec "$@"', "bash", sys.executable, "-I", "-S", "-c", _PRINT_VARIABLES]
    _variables.update(os.environ)
    _, output, _ = run_command("", words, _PROFILE_SECONDS)
    with suppress(ValueError):  # a profile that ends the shell leaves us with our own
        _variables.update(json.loads(output.rstrip().rpartition("\n")[2]))
    for name in list(filter(re.compile(dropped_variables).match, _variables)):
        del _variables[name]
    return {
        "missing": next(
            (name for name in programs if not shutil.which(name, path=_variables.get("PATH"))), None
        ),
        "user_id": os.getuid(),
        "user_name": user_name(os.getuid()),
        "python": sys.executable,
        "has_our_python": os.path.exists(managers_python),
    }


def has_file(path: str) -> bool:
    folder = os.path.dirname(path)
    for each in (os.path.dirname(os.path.dirname(folder)), os.path.dirname(folder), folder):
        with suppress(OSError):
            os.scandir(each).close()  # so that NFS looks again
    return os.path.exists(path)


def make_folder(path: str) -> None:
    os.makedirs(path, mode=0o700, exist_ok=True)


def run_command(key: str, words: Sequence[str], timeout: float) -> tuple[int, str, str]:
    pipe = subprocess.PIPE
    try:
        process = _commands[key] = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=_variables, start_new_session=True
        )
    except OSError as error:
        return _CANNOT_RUN, "", f"cannot run {words[0]}: {error.strerror}"
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill_command(key)
        output, errors = process.communicate()[0], f"no answer in {timeout:g} s".encode()
    del _commands[key]
    return process.returncode, output.decode(errors="replace"), errors.decode(errors="replace")


def kill_command(key: str) -> None:
    if (process := _commands.get(key)) and process.returncode is None:
        processes.send(-process.pid, signal.SIGKILL)


def _answer(number: int, module: str, name: str, arguments: Sequence[Any]) -> None:
    try:
        function = getattr(importlib.import_module(f"..{module}", __package__), name)
        reply = line((number, "result", function(*arguments)))
    except OSError as error:
        reply = line((number, "error", error.errno, error.strerror, error.filename and str(error.filename)))
    except Exception:
        reply = line((number, "bug", traceback.format_exc()))
    _write(reply)


def _show_life() -> None:
    while True:
        time.sleep(ALIVE_SECONDS)
        _write(line((None,)))


def _write(data: bytes) -> None:
    with _writing:
        try:
            while data:
                data = data[os.write(1, data) :]
        except OSError:  # the manager is gone
            os._exit(0)
