"""`NAME.dag.run/`: the one folder that a DAG's runs keep, and what is in it."""

import os
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from dagman.problems import DagmanError, printable

SUFFIX = ".run"


class RunFolder(NamedTuple):
    dag_file: str  # absolute

    @classmethod
    def find(cls, file: str | None) -> "RunFolder":
        """The folder of `file`, which must have run; or of the only DAG that has run in the current folder."""
        if file is None:
            stems = (name.removesuffix(SUFFIX) for name in os.listdir() if name.endswith(SUFFIX))
            names = sorted(stem for stem in stems if cls(stem).has_run())
            if len(names) != 1:
                found = (
                    f"Name one of: {', '.join(map(as_word, names))}"
                    if names
                    else 'Name the DAG file, or start one with "dag submit"'
                )
                raise DagmanError(
                    printable(f"error: {len(names) or 'no'} DAGs have run in this folder. {found}.")
                )
            file = names[0]
        for candidate in (file, file.rstrip("/").removesuffix(SUFFIX)):
            if (folder := cls(os.path.abspath(candidate))).has_run():
                return folder
        raise DagmanError(
            printable(f'error: {file} has not been run. Check the name, or start it with "dag submit".')
        )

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


def replace_file(path: str, parts: Iterable[str], *, durable: bool = False) -> None:
    """Write a file so that readers, and a crash, find the old one or the whole new one."""
    temporary = f"{path}.tmp"
    with open(temporary, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.writelines(parts)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(temporary, path)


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
