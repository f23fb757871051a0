"""Telling our stand-ins for HTCondor's commands from the real ones."""

import os
import shutil

MARK = "# dagman's stand-in for"
FOLDER_VARIABLE = "DAGMAN_STAND_INS"  # each script names its folder here, for the runs that it starts


def is_stand_in(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return MARK.encode() in file.read(100)
    except OSError:
        return False


def real_command(name: str) -> str | None:
    """The first on PATH that is no stand-in. One of those would hand the jobs back to us, for ever."""
    found = (shutil.which(name, path=folder or ".") for folder in os.get_exec_path())
    return next((path for path in found if path and not is_stand_in(path)), None)
