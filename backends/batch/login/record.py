"""The note, in the backend's folder, that a run's spool lies on a cluster which shares no folder with this machine.

A manager that looked for the spool anywhere else would find no job, and run them all again."""

import json
import os
from contextlib import suppress

from dagman._backends.batch.settings import BatchSettings
from dagman.backend import Context
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import refuse_newer
from dagman.common.whole_files import replace_file

VERSION = 1


def record_path(context: Context) -> str:
    return os.path.join(context.folder, f"{context.run_id}.login")


def write_record(context: Context, settings: BatchSettings) -> None:
    os.makedirs(context.folder, exist_ok=True)
    record = {"version": VERSION, "login": settings.login, "folder": settings.folder}
    replace_file(record_path(context), [json.dumps(record), "\n"], durable=True)


def remove_record(context: Context) -> None:
    with suppress(OSError):
        os.unlink(record_path(context))


def refuse_other_place(context: Context, settings: BatchSettings) -> None:
    path = record_path(context)
    try:
        with open(path, "rb") as file:
            record = json.load(file)
        refuse_newer("note of a login", record["version"], VERSION, Place(path))
        login, folder = record["login"], record["folder"]
    except FileNotFoundError:
        return
    except (ValueError, LookupError, TypeError):
        raise InvalidInput(Problem("this note of a login is damaged", Place(path), IF_NONE_IS_LEFT)) from None
    if (login, folder) != (settings.login, settings.folder):
        hint = f'Until they have ended, keep login = "{login}" and folder = "{folder}" in [{settings.table}].'
        raise InvalidInput(Problem(f"the jobs of this run went through {login}", Place(path), hint))


IF_NONE_IS_LEFT = "Make sure that none of this run's jobs is left in the queue, then remove this file."
