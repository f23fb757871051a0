"""Commands to a live run are files in its inbox: they work from any login node, and permissions guard them."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from dagman.job import NOTHING
from dagman.problems import DagmanError
from dagman.run.folder import RunFolder, replace_file
from dagman.run.lock import holder_of

VERSION = 1
_PATIENCE_SECONDS = 120


class Selection(NamedTuple):
    """Nodes that meet all of these. Those of a sub-DAG are named OUTER/INNER."""

    patterns: Sequence[str] = ()
    category: str | None = None
    state: str | None = None
    reason: str | None = None  # a hold code, or words of the reason


class Command(NamedTuple):
    verb: Literal["stop", "drain", "kill", "pause", "resume", "throttle", "hold", "release", "edit", "rerun"]
    selection: Selection = Selection()
    settings: Mapping[str, str] = NOTHING  # of edit: name to value; of throttle: category to limit
    max_jobs: int | None = None
    dry_run: bool = False


class Reply(NamedTuple):
    message: str
    nodes: Sequence[str] = ()
    discards: int = 0  # how many of them have results or running jobs that would be lost
    error: bool = False


def ask(folder: RunFolder, command: Command) -> Reply | None:
    """The manager's answer, or None if it ended without taking the command."""
    os.makedirs(folder.inbox, exist_ok=True)
    stem = os.path.join(folder.inbox, f"{time.time_ns()}-{os.urandom(4).hex()}")
    replace_file(f"{stem}.command", [json.dumps({"version": VERSION, **command._asdict()}, default=dict)])
    deadline = time.monotonic() + _PATIENCE_SECONDS
    pause = 0.01
    try:
        while True:
            alive = holder_of(folder) is not None
            # Listing the folder makes NFS see new files.
            if f"{os.path.basename(stem)}.reply" in os.listdir(folder.inbox):
                with open(f"{stem}.reply") as file:
                    return Reply(**json.load(file))
            if (not alive or time.monotonic() > deadline) and _take_back(stem):
                if alive:
                    raise DagmanError(
                        "error: the manager does not answer, so nothing was done. Is its disk full?"
                    )
                return None
            if not alive:
                raise DagmanError(
                    'error: the manager died while it had the command. See "dag status", then try again.'
                )
            time.sleep(pause)
            pause = min(pause * 1.5, 0.2)
    finally:
        for ending in ("command", "reply"):
            with suppress(FileNotFoundError):
                os.unlink(f"{stem}.{ending}")


def _take_back(stem: str) -> bool:
    try:
        os.unlink(f"{stem}.command")
    except FileNotFoundError:
        return False
    return True


class Inbox:
    """The manager's side."""

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.inbox
        os.makedirs(self._path, exist_ok=True)

    def take(self) -> Iterator[tuple[str, Command | None]]:
        """Each waiting command with its reply's address, oldest first. None stands for one that we cannot read."""
        try:
            names = os.listdir(self._path)
        except FileNotFoundError:
            return  # a sweep of empty folders took it, and the next sender makes it again
        for name in sorted(names):
            if name.endswith(".command"):
                path = os.path.join(self._path, name)
                try:
                    with open(path, "rb") as file:
                        text = file.read()
                    os.unlink(path)  # whoever removes it has it: the sender may be giving up just now
                except OSError:
                    continue
                yield f"{path.removesuffix('.command')}.reply", _parse(text)

    @staticmethod
    def answer(address: str, reply: Reply) -> None:
        replace_file(address, [json.dumps(reply._asdict())])


def _parse(text: bytes) -> Command | None:
    try:
        fields = json.loads(text)
        if fields.pop("version") != VERSION:
            return None
        return Command(**{**fields, "selection": Selection(*fields["selection"])})
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
