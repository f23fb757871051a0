"""`NAME.dag.run/`: the one folder that a DAG's runs keep, and what is in it."""

import os
import shlex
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
