"""The layout of a queue's folder. It needs no file locks or shared memory, so it can lie on NFS or Lustre.

queue.db        SQLite, with a rollback journal. Its `user_version` is the format. The tables are private.
inbox/          Orders from clients. One that cannot be carried out is renamed *.refused.
scheduler/      Numbered leases. The highest names the scheduler.
listeners/      Named pipes that wake the clients on the scheduler's machine.
progress.json   Live figures.
scheduler.log   Faults of Stork's own.
"""

import os
from contextlib import suppress

from dagman.common.problems import DagmanError, printable
from dagman.common.versions import UPGRADE
from stork.state.files import discard, open_private, token

FORMAT = 3  # of everything in the folder


class QueueError(DagmanError):
    """The queue cannot be used, or has no such request."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SchedulerCannotRun(QueueError):
    """No scheduler starts, or the one that runs can record nothing. The queue has lost nothing."""


class QueueFolder:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.database = os.path.join(self.path, "queue.db")
        self.journal = f"{self.database}-journal"
        self.inbox = os.path.join(self.path, "inbox")
        self.leases = os.path.join(self.path, "scheduler")
        self.listeners = os.path.join(self.path, "listeners")
        self.progress = os.path.join(self.path, "progress.json")
        self.log = os.path.join(self.path, "scheduler.log")
        # An empty file, which a full disk has room for: it stands while the database cannot be written.
        self.unwritable = os.path.join(self.leases, ".unwritable")

    def exists(self) -> bool:
        return os.path.isdir(self.inbox)

    def header(self) -> bytes:
        """The start of the database, which holds its version and counts its commits. Empty if it has none.
        Raises QueueError for a file that this version must leave alone."""
        try:
            with open(self.database, "rb", buffering=0) as file:
                header = file.read(64)
        except FileNotFoundError:
            return b""
        if header and not header.startswith(b"SQLite format 3\0"):
            raise self.damaged("it is not a database")
        if (version := int.from_bytes(header[60:])) > FORMAT:
            raise QueueError(
                f"{self.path} is a queue of format {version}, and this Stork knows only {FORMAT}. {UPGRADE}"
            )
        return header if version else b""

    def format(self) -> int:
        """That of the database, or 0 if there is none."""
        return int.from_bytes(self.header()[60:])

    def damaged(self, how: str) -> QueueError:
        return QueueError(f"{self.database} is damaged: {how}. Move the folder away and submit again.")

    def create(self) -> None:
        """Make whatever is missing, for the owner alone."""
        self.header()
        os.makedirs(self.path, 0o700, exist_ok=True)
        if not os.listdir(self.path):
            with suppress(OSError):  # a file system without modes
                os.chmod(self.path, 0o700)
        for part in (self.leases, self.listeners, self.inbox):
            os.makedirs(part, 0o700, exist_ok=True)
            if os.stat(part).st_uid != os.geteuid() != 0 and not _owns_new_files(part):
                raise QueueError(
                    f"the queue {self.path} belongs to another user. Name one of your own, "
                    "with --queue or with queue under [stork] in dagman.toml."
                )


def _owns_new_files(folder: str) -> bool:
    """Whether our files get the folder's owner, as on a file system that shows one owner for all."""
    probe = os.path.join(folder, f".{token()}")
    try:
        os.close(open_private(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    except OSError:
        return False
    try:
        return os.stat(probe).st_uid == os.stat(folder).st_uid
    finally:
        discard(probe)
