"""What the owner of a host that others borrow over SSH does with `dag lend`."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dagman._backends.worker.lending import owner_files, status
from dagman._backends.worker.lending.conditions import READERS, Conditions
from dagman.common.problems import InvalidInput, Place, Problem

_CLEARING_SECONDS = 120.0
_KEPT_SECONDS = 10 * 365 * 86400


def state_conditions(texts: Mapping[str, str], close: bool | None, reset: bool) -> None:
    """Change the user's own file, and remove it if nothing is left in it."""
    path = owner_files.own_path()
    if not owner_files.may_be_stated_by_us():
        hint = "Ask its administrator to add you to `owners` there."
        raise InvalidInput(
            Problem("you are no owner of this machine", Place(owner_files.administrators_path()), hint)
        )
    before = None if reset else owner_files.read_file(path)
    if before and before.fault and not close:  # nothing may stand in the way of closing
        raise InvalidInput(Problem(before.fault, hint='"dag lend --reset" begins afresh.'))
    values = {**(before.values if before else {}), **{key: _read(key, text) for key, text in texts.items()}}
    spelled = Conditions(**{key: values[key] for key in READERS if key in values}).spelled()
    rows = [f"{key} = {text if key == 'other_load' else json.dumps(text)}\n" for key, text in spelled.items()]
    if values.get("closed") if close is None else close:
        rows.append("closed = true\n")
    try:
        _write(path, "".join(rows))
    except OSError as error:
        hint = "Remove what is in the way, or ask an administrator to."
        raise InvalidInput(Problem(f"cannot write: {error.strerror}", Place(path), hint)) from None


def _read(key: str, text: str) -> Any:
    read, wanted = READERS[key]
    try:
        return read(text)
    except ValueError:
        raise InvalidInput(
            Problem(f'--{key.replace("_", "-")} cannot be "{text}"', hint=f"Give {wanted}.")
        ) from None


def _write(path: str, text: str) -> None:
    if not text:
        with suppress(FileNotFoundError):
            os.unlink(path)
        return
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:  # since all may write beside it
        with open(draft := os.path.join(folder, "draft"), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(draft, 0o644)
        os.utime(draft, (time.time() + _KEPT_SECONDS, time.time()))  # or a cleaner of old files takes it
        os.replace(draft, path)


def await_clearing(say: Callable[[str], None]) -> int:
    """Returns how many processes of borrowers' jobs are left in the end."""
    deadline = time.monotonic() + _CLEARING_SECONDS
    if status.borrowed_processes():
        say("Waiting for the jobs to save their work and leave. They do so even if you press Ctrl-C.")
    while (left := status.borrowed_processes()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return len(left)


def state_of_this_machine() -> dict[str, Any]:
    return {**(status.describe({}, is_guest=True) or {}), "processes": len(status.borrowed_processes())}
