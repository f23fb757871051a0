"""The scripts that `dag stand-ins` writes: one for each of HTCondor's commands that we answer for."""

import os
import shlex
import sys

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.stand_in_mark import FOLDER_VARIABLE, MARK, is_stand_in
from dagman.common.whole_files import replace_file

# By command, the module of dagman.stand_ins whose `main(words) -> int` it runs, or MODULE:FUNCTION.
MODULES: dict[str, str] = {
    "condor_chirp": "chirp",
    "condor_history": "history",
    "condor_hold": "steer:hold",
    "condor_q": "q",
    "condor_qedit": "qedit",
    "condor_release": "steer:release",
    "condor_rm": "steer:remove",
    "condor_status": "status",
    "condor_submit": "submit",
    "condor_wait": "wait",
    "condor_submit_dag": "submit_dag",
    "condor_version": "version",
}

# The release whose formats they have.
VERSION_LINES = "$CondorVersion: 25.7.2 2026-03-16 dagman stand-in $\n$CondorPlatform: dagman $"


def write_stand_ins(folder: str) -> None:
    """Earlier stand-ins are replaced, and nothing else is."""
    folder = os.path.abspath(folder)
    if os.pathsep in folder:
        message = f'a folder with "{os.pathsep}" in its name cannot be on PATH'
        raise InvalidInput(Problem(message, Place(folder), "Name another folder."))
    paths = {name: os.path.join(folder, name) for name in MODULES}
    for path in paths.values():
        if os.path.lexists(path) and not is_stand_in(path):
            hint = "Name a folder of its own, such as ~/condor-stand-ins. Nothing was written."
            raise InvalidInput(Problem("this file is there already, and is no stand-in", Place(path), hint))
    os.makedirs(folder, exist_ok=True)
    for name, path in paths.items():
        replace_file(path, [_script(name, folder)], mode=0o777, many_writers=True)


def _script(name: str, folder: str) -> str:
    # -P keeps the user's working folder, which may hold a dagman.py, from Python's path.
    return (
        f'#!/bin/sh\n{MARK} {name}, written by "dag stand-ins".\n'
        f"export {FOLDER_VARIABLE}={shlex.quote(folder)}\n"
        f'exec {shlex.quote(sys.executable)} -P -m dagman.stand_ins.main {name} "$@"\n'
    )
