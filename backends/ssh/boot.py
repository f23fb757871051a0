"""The first program on a host. It arrives as text, puts the worker in place, greets, and runs a part of it.

Python 3.6 must be able to read it, so as to say that it is too old.
"""

import base64
import importlib
import io
import json
import os
import shutil
import sys
import time
import zipfile
from contextlib import suppress
from typing import Any

GREETING = "dagman-host "  # begins its first line; a login script may have printed before it


def main(order: "dict[str, Any]") -> None:
    """`order` is what `session.Session` sends."""
    try:
        if sys.version_info < (3, 8):  # noqa: UP036
            raise OSError(0, "its Python is older than 3.8. Name a newer one with `python`")
        base = os.path.expanduser(order["folder"])
        sys.path.insert(0, _install(base, order))
        folder = os.path.join(base, order["run_folder"])
        facts = _survey(folder, order) if order["mode"] != "files" else {}
        if order["mode"] == "pool":
            os.makedirs(folder, mode=0o700, exist_ok=True)
    except OSError as error:
        advice = ". Make room there, or set `folder` to one that you can write" if error.errno else ""
        _greet({"fault": ": ".join(filter(None, (error.filename, error.strerror))) + advice})
        return
    try:
        _greet(facts)
        if order["mode"] == "files":
            _worker("depot").serve(folder + "/files")
        elif order["mode"] == "pool":
            _relay(folder, order["run_id"])
    finally:
        if order["mode"] == "pool":
            with suppress(OSError):
                os.rmdir(folder)


def _relay(folder: str, run_id: str) -> None:
    # A manager that has gone does not answer, so a login that took long cannot disturb a later one.
    answer = sys.stdin.readline()
    if answer.endswith("\n"):
        _worker("depot").keep_only(folder + "/files", json.loads(answer))
        _worker("relay").main(folder + "/pool", run_id)
        if not os.path.exists(folder + "/pool"):  # no task is left
            _worker("scratch").remove_tree(folder + "/files")


def _install(base: str, order: "dict[str, Any]") -> str:
    """Unpack the worker, unless this version is there. Hosts that share a home may do so at the same time."""
    path = os.path.join(base, f"worker-{os.getuid()}-{order['digest']}")
    if not os.path.exists(path + "/worker/main.py"):
        os.makedirs(base, mode=0o700, exist_ok=True)
        draft = path + "." + os.urandom(4).hex()
        try:
            zipfile.ZipFile(io.BytesIO(base64.b64decode(order["worker"]))).extractall(draft)
            if os.path.exists(path) and not os.path.exists(path + "/worker/main.py"):
                shutil.rmtree(path, ignore_errors=True)  # a cleaner of old files has been at it
            os.rename(draft, path)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if not os.path.exists(path + "/worker/main.py"):
                raise OSError(error.errno, error.strerror, base) from None
    if os.stat(path).st_uid != os.getuid():
        raise OSError(0, "it belongs to another user. Set `folder` to one of your own", path)
    return path


def _survey(folder: str, order: "dict[str, Any]") -> "dict[str, object]":
    machine = _worker("machine")
    return {
        "survey": machine.survey(order["scratch"]),
        "gpus": machine.find_gpus() if order["find_gpus"] else [],
        "shared": _sees(order["marker"], order["run_id"]),
        "stages": folder + "/files",
        "time": time.time(),
    }


def _sees(marker: str, run_id: str) -> bool:
    """Whether this file of the manager's is here too."""
    try:
        folder = os.path.dirname(marker)
        for each in (os.path.dirname(os.path.dirname(folder)), os.path.dirname(folder), folder):
            os.close(os.open(each, os.O_RDONLY))  # so that NFS looks again
        with open(marker, "rb") as file:
            return run_id.encode() in file.readline()
    except OSError:
        return False


def _worker(module: str) -> Any:
    return importlib.import_module("worker." + module)


def _greet(facts: "dict[str, object]") -> None:
    sys.stdout.write("\n" + GREETING + json.dumps(facts) + "\n")
    sys.stdout.flush()
