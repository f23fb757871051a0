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
_SPARE_FOLDER = "/var/tmp/dagman-hosts-"  # which, unlike /tmp, outlasts a restart


def main(request: "dict[str, Any]") -> None:
    """`request` is what `SshSession` sends."""
    if request["own_name"] not in ("", os.uname().nodename):  # where our jobs would seem lost, and run again
        _greet({"stranger": os.uname().nodename})
        return
    try:
        if sys.version_info < (3, 8):  # noqa: UP036
            raise OSError(0, "its Python is older than 3.8. Name a newer one with `python`")
        folder = _prepare_folder(request)
        facts = _facts(folder, request)
    except OSError as error:
        advice = ". Make room there, or set `folder` to one that you can write" if error.errno else ""
        _greet({"fault": ": ".join(filter(None, (error.filename, error.strerror))) + advice})
        return
    try:
        _greet(facts)
        if request["mode"] == "files":
            _worker("files.stage_server").serve(folder + "/files")
        elif request["mode"] == "login":
            _worker("batch.login_server").serve()
        elif request["mode"] == "pool":
            _relay(folder, request["run_id"])
    finally:
        if request["mode"] == "pool":
            with suppress(OSError):
                os.rmdir(folder)


def _prepare_folder(request: "dict[str, Any]") -> str:
    """Put the worker in place, and return the run's folder. Without a usable home, that is under /var/tmp."""
    home = os.path.expanduser(request["folder"])
    if not request["has_spare_folder"]:
        return _prepare(home, request)
    spare = _SPARE_FOLDER + str(os.getuid())
    if _is_private(spare) and os.path.isdir(os.path.join(spare, request["run_folder"])):
        return _prepare(spare, request)
    try:
        if not os.path.isabs(home):
            raise OSError(0, "there is no home folder. Set `folder`")
        return _prepare(home, request)
    except OSError:
        with suppress(OSError):
            if not request["has_records"]:  # which a home that is only away for a while would have
                os.makedirs(spare, mode=0o700, exist_ok=True)
                if _is_private(spare):
                    return _prepare(spare, request)
        raise


def _is_private(folder: str) -> bool:
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _prepare(base: str, request: "dict[str, Any]") -> str:
    worker, folder = _install(base, request), os.path.join(base, request["run_folder"])
    if request["mode"] == "pool":
        os.makedirs(folder, mode=0o700, exist_ok=True)
    sys.path.insert(0, worker)
    return folder


def _relay(folder: str, run_id: str) -> None:
    # A manager that has gone does not answer, so a login that took long cannot disturb a later one.
    answer = sys.stdin.readline()
    if answer.endswith("\n"):
        _worker("files.stage_server").keep_only(folder + "/files", json.loads(answer))
        _worker("client.relay").main(folder + "/pool", run_id)
        if not os.path.exists(folder + "/pool"):  # no task is left
            _worker("files.scratch").remove_tree(folder + "/files")


def _install(base: str, request: "dict[str, Any]") -> str:
    """Unpack the worker, unless this version is there. Hosts that share a home may do so at the same time."""
    path = os.path.join(base, f"worker-{os.getuid()}-{request['digest']}")
    if not os.path.exists(path + "/worker/main.py"):
        os.makedirs(base, mode=0o700, exist_ok=True)
        draft = path + "." + os.urandom(4).hex()
        try:
            archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(request["worker"])))
            for name in archive.namelist():
                with open(archive.extract(name, draft), "rb") as file:
                    os.fsync(file.fileno())  # or a power cut could leave empty modules for good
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


def _facts(folder: str, request: "dict[str, Any]") -> "dict[str, object]":
    if request["mode"] == "files":
        return {}
    cache = _worker("files.cache").HostCache(*request["cache"])
    if request["mode"] in ("cache", "clear-cache"):
        return dict(cache.summary(request["mode"] == "clear-cache"))
    machine, is_survey = _worker("system.machine"), request["mode"] == "survey"
    return {
        "survey": machine.survey(request["scratch"]),
        "gpus": _worker("system.gpus").find_gpus() if request["find_gpus"] else [],
        "cards": _worker("system.gpus").describe_gpus() if request["find_gpus"] else [],
        "shared": _sees(request["marker"], request["run_id"]),
        "stages": folder + "/files",
        "cached": cache.bytes_by_origin(),
        "has_owner_files": bool(_worker("lending.owner_files").OwnerFiles().read()),
        "lending": _worker("lending.status").describe(request["lend"], True) if is_survey else None,
        "account": _worker("account.overview").overview() if is_survey else None,
        "sleep_fault": _take_sleep_fault(folder) if request["mode"] == "pool" else "",
        "utc_offset": time.localtime().tm_gmtoff,
        "time": time.time(),
    }


def _take_sleep_fault(folder: str) -> str:
    return str(_worker("lending.sleeper").take_fault(os.path.dirname(folder)))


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
