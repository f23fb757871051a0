"""`NAME.dag.run/`: the one folder that a DAG's runs keep, and what is in it."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

SUFFIX = ".run"


class RunFolder(NamedTuple):
    dag_file: str  # absolute

    def has_run(self) -> bool:
        return os.path.exists(self.journal)

    @property
    def path(self) -> str:
        return self.dag_file + SUFFIX

    @property
    def journal(self) -> str:
        return os.path.join(self.path, "journal")

    @property
    def status(self) -> str:
        """The latest summary of the journal, so that a reader need not fold all of it."""
        return os.path.join(self.path, "status.json")

    @property
    def private_status(self) -> str:
        """The same with the texts that only the run's owner may read. It is there only while they differ."""
        return os.path.join(self.path, "status.private.json")

    @property
    def inbox(self) -> str:
        return os.path.join(self.path, "inbox")

    @property
    def dag_copy(self) -> str:
        """The DAG as the run read it, to show what was edited before a restart."""
        return os.path.join(self.path, "dag.copy")

    @property
    def output(self) -> str:
        """What the manager prints once it has no terminal."""
        return os.path.join(self.path, "output")

    def of_backend(self, name: str) -> str:
        return os.path.join(self.path, name)


def replace_file(path: str, parts: Iterable[str], *, durable: bool = False, mode: int = 0o666) -> None:
    """Write a file so that readers, and a crash, find the old one or the whole new one. If it is `durable`,
    that holds after a power cut too. The umask narrows `mode`."""
    encoded = (part.encode(errors="surrogateescape") for part in parts)
    replace_bytes(path, encoded, durable=durable, mode=mode)


def replace_bytes(path: str, parts: Iterable[bytes], *, durable: bool = False, mode: int = 0o666) -> None:
    temporary = f"{path}.tmp"
    with suppress(FileNotFoundError):
        os.unlink(temporary)  # one that a crash left would keep its mode and its owner
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            os.unlink(temporary)
        error.filename = path if error.filename in (None, temporary) else error.filename
        raise
    if durable:
        sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    """Put the names in a folder on the disk. Some file systems cannot be asked to, and do it by themselves."""
    with suppress(OSError):
        descriptor = os.open(path or ".", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def shown(path: str) -> str:
    """A path as it is seen from here."""
    try:
        relative = os.path.relpath(path)
    except FileNotFoundError:  # our working folder was deleted
        return path
    return path if relative.startswith("..") else relative


def typed(path: str) -> str:
    """A path as one word of a command that we suggest."""
    return as_word(shown(path))


def as_word(path: str) -> str:
    return shlex.quote(f"./{path}" if path.startswith("-") else path)
