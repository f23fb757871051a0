"""Commands to a live run are files in its inbox: they work from any login node, and permissions guard them.

A command is named for the lock of the manager that it is meant for. So one that a killed sender or a power cut has
left behind, whole or torn, means nothing to a later manager.
"""

import json
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from dagman.common.problems import DagmanError
from dagman.common.users import user_name
from dagman.common.whole_files import replacing
from dagman.folder.layout import RunFolder, shown, typed
from dagman.folder.lock import holder_of, newest_lock
from dagman.folder.permissions import PRIVATE, close_to_outsiders, group_that_may_write
from dagman.job import NOTHING

VERSION = 1
UNSUBMITTED = "node "  # begins the address of a job that has no cluster yet
_TIMEOUT_SECONDS = 120


class Selection(NamedTuple):
    """Nodes that meet all of these. Those of a sub-DAG are named OUTER/INNER."""

    patterns: Sequence[str] = ()
    category: str | None = None
    state: str | None = None
    reason: str | None = None  # a hold code, or words of the reason


class Command(NamedTuple):
    verb: Literal[
        "stop", "drain", "kill", "pause", "resume", "throttle", "hold", "release", "edit", "rerun", "reload",
        "add clusters", "remove jobs", "hold jobs", "release jobs", "edit jobs",  # see `single_jobs`
    ]  # fmt: skip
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
    lock = newest_lock(folder)
    stem = os.path.join(folder.inbox, f"{time.time_ns()}-{os.urandom(4).hex()}.{lock}")
    _post(folder, lock, f"{stem}.command", command)
    see_status = f'See "dag status {typed(folder.dag_file)}"'
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    pause = 0.01
    try:
        while True:
            alive = holder_of(folder) is not None and newest_lock(folder) == lock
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
                    f"error: the manager died while it had the command. {see_status}, then try again."
                )
            if time.monotonic() > deadline + _TIMEOUT_SECONDS:
                raise DagmanError(
                    f"error: the manager took the command, and does not answer. Is its disk full? {see_status}."
                )
            time.sleep(pause)
            pause = min(pause * 1.5, 0.2)
    finally:
        for ending in ("command", "reply"):
            with suppress(FileNotFoundError):
                os.unlink(f"{stem}.{ending}")


def _post(folder: RunFolder, lock: int, path: str, command: Command) -> None:
    text = json.dumps({"version": VERSION, **command._asdict()}, default=dict)
    manager = os.stat(folder.path).st_uid
    with suppress(FileNotFoundError):  # it has been replaced, and the sender will notice
        manager = os.stat(os.path.join(folder.path, f"lock.{lock}")).st_uid
    try:
        _make_inbox(folder)
        _write_for(manager, path, text)
    except PermissionError:
        raise DagmanError(
            f"error: you may not steer this run. Ask {user_name(manager)} for full access to {shown(folder.inbox)}."
        ) from None


def _write_for(reader: int, path: str, text: str) -> None:
    """A file for another user is guarded only by the inbox, which is closed to those who cannot steer."""
    with replacing(path, mode=PRIVATE) as file:
        file.write(text.encode(errors="surrogateescape"))
        if reader != os.geteuid():
            with suppress(OSError):  # the file system keeps no modes
                os.fchmod(file.fileno(), 0o644)


def _make_inbox(folder: RunFolder) -> None:
    try:
        os.mkdir(folder.inbox)
    except FileExistsError:
        pass
    else:
        # A group that may replace the DAG's files may steer it, whatever the umask.
        inbox = os.stat(folder.inbox)
        if group_that_may_write(os.path.dirname(folder.dag_file)) == inbox.st_gid:
            with suppress(OSError):
                os.chmod(folder.inbox, stat.S_IMODE(inbox.st_mode) | stat.S_IRWXG)
    close_to_outsiders(folder.inbox)


def _take_back(stem: str) -> bool:
    try:
        os.unlink(f"{stem}.command")
    except FileNotFoundError:
        return False
    return True


class Inbox:
    """The manager's side."""

    def __init__(self, folder: RunFolder) -> None:
        """The caller holds the lock."""
        self._path, self._lock = folder.inbox, str(newest_lock(folder))
        self._senders: dict[str, int] = {}
        _make_inbox(folder)

    def take(self) -> Iterator[tuple[str, Command | None]]:
        """Each waiting command with its reply's address. None stands for one that we cannot read.
        A sender waits for its reply, so the order in which commands take effect depends on no clock."""
        try:
            names = os.listdir(self._path)
        except FileNotFoundError:
            return  # a sweep of empty folders took it, and the next sender makes it again
        for name in sorted(names):
            if name.endswith(f".{self._lock}.command"):
                path = os.path.join(self._path, name)
                try:
                    with open(path, "rb") as file:
                        text, sender = file.read(), os.fstat(file.fileno()).st_uid
                    os.unlink(path)  # whoever removes it has it: the sender may be giving up just now
                except OSError:
                    continue
                self._senders[address := f"{path.removesuffix('.command')}.reply"] = sender
                yield address, _parse(text)

    def answer(self, address: str, reply: Reply) -> None:
        _write_for(self._senders.pop(address), address, json.dumps(reply._asdict()))


def _parse(text: bytes) -> Command | None:
    try:
        fields = json.loads(text)
        if fields.pop("version") != VERSION:
            return None
        return Command(**{**fields, "selection": Selection(*fields["selection"])})
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
