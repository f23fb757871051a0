"""Secret salts, so that a reader of the journal cannot test guesses at a password against the digest of a command.

A node needs one only if some who can read the journal cannot read all that its command was made of. Each salt is a
file of random bytes beside the journal, `salt.user.ID` or `salt.group.ID`, which just those can read who can read all
that. A record names its salt, so a later `chmod`, or a copy of the project, changes no result.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

from dagman.common.whole_files import replace_file
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder
from dagman.folder.permissions import mode_for_writers, mode_like
from dagman.journal.private import without_private_commands
from dagman.journal.redaction import is_name_of_a_secret
from dagman.language.dag.extras import own_files

# An audience is the read bits of those, other than the user, who may know a text.
_USER, _GROUP, _EVERYONE = 0, 0o040, 0o044
_BYTES = 16


class Salt(NamedTuple):
    name: str  # of its file
    secret: bytes


NO_SALT = Salt("", b"")


class Salts:
    """A new salt is only in memory until `store`, so a look at a run changes nothing."""

    def __init__(self, files: tuple[str, ...], job_commands: Mapping[str, str]) -> None:
        self._files, self._folder = files, RunFolder(files[0])
        self._has_private_commands = _are_private(job_commands)  # as from -append
        self._by_name: dict[str, Salt] = {"": NO_SALT}
        self._by_audience: dict[int, Salt] = {}
        self._of_dags: dict[int, int] = {}  # audiences, by the DAG's id
        self._unstored: list[tuple[Salt, int]] = []
        self._of_version = lru_cache(1024)(self._of_file)

    def of_dag(self, dag: DagState) -> Salt:
        """For what its own lines say."""
        return self._salt_for(self._audience_of_dag(dag))

    def of_node(self, dag: DagState, node: int, files: Iterable[str]) -> Salt:
        """`files` are those that its description was read from."""
        audience, source = self._audience_of_dag(dag), dag.graph.sources[node]
        if not isinstance(source, str):
            audience &= self._of_text(source.text)
        if "$ENV" in (variables := str(dag.graph.variable_lines(node))):
            audience &= self._of_text(variables)
        if node in dag.edits and _are_private(dag.edits[node]):
            audience = _USER
        for path in files:
            try:
                audience &= self._of_version(path, os.stat(path).st_ctime_ns)
            except OSError:
                audience = _USER
        return self._salt_for(audience)

    def named(self, name: str) -> Salt | None:
        """None if it is lost, or private to somebody else."""
        if name not in self._by_name:
            with suppress(OSError), open(os.path.join(self._folder.path, name), "rb") as file:
                if len(secret := file.read(_BYTES)) == _BYTES:
                    self._by_name[name] = Salt(name, secret)
        return self._by_name.get(name)

    def readable(self) -> list[Salt]:
        """All that this user may have used, `NO_SALT` among them."""
        return [NO_SALT, *filter(None, map(self.named, self._stored_names("salt.")))]

    def store(self) -> None:
        """Before a record that may name one. If the disk is full, the next call tries again."""
        while self._unstored:
            salt, audience = self._unstored[-1]
            try:
                path = os.path.join(self._folder.path, salt.name)
                replace_file(path, [salt.secret], durable=True, mode=0o600 | audience, many_writers=True)
            except OSError:
                return
            self._unstored.pop()

    @cached_property
    def _writers(self) -> int:
        """Those who can replace the DAG file, and so can have its user run any command. They take its runs over."""
        return mode_for_writers(os.path.dirname(self._folder.dag_file), self._folder.path) & _EVERYONE

    @cached_property
    def _readers(self) -> int:
        """Of the journal."""
        return self._writers | mode_like(self._files, self._folder.path) & _EVERYONE

    def _audience_of_dag(self, dag: DagState) -> int:
        if (audience := self._of_dags.get(dag.id)) is None:
            files = filter(os.path.exists, own_files(dag.dag))
            readers = _USER if self._has_private_commands else mode_like(files, self._folder.path)
            audience = self._of_dags[dag.id] = readers & _EVERYONE | self._writers
        return audience

    def _of_file(self, path: str, _changed_ns: int) -> int:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return mode_like([path], self._folder.path) & self._of_text(file.read())

    def _of_text(self, text: str) -> int:
        """Who may know what it takes from the environment, or from a program that it includes."""
        if "$ENV" in text:
            names = re.findall(r"\$ENV\((\w+)", text)
            return _USER if any(map(is_name_of_a_secret, names)) else self._writers
        return self._writers if includes_program(text) else _EVERYONE

    def _salt_for(self, audience: int) -> Salt:
        if not self._readers & ~audience:
            return NO_SALT
        audience &= _GROUP
        if audience not in self._by_audience:
            self._by_audience[audience] = self._earlier_salt(audience) or self._new_salt(audience)
        return self._by_audience[audience]

    def _earlier_salt(self, audience: int) -> Salt | None:
        """One that has been opened to more people serves no new record."""
        for name in self._stored_names(_prefix(audience)):
            with suppress(OSError):
                is_closed = not os.stat(os.path.join(self._folder.path, name)).st_mode & _EVERYONE & ~audience
                if is_closed and (salt := self.named(name)):
                    return salt
        return None

    def _new_salt(self, audience: int) -> Salt:
        salt = Salt(_prefix(audience) + os.urandom(4).hex(), os.urandom(_BYTES))
        self._by_name[salt.name] = salt
        self._unstored.append((salt, audience))
        return salt

    def _stored_names(self, prefix: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self._folder.path) if name.startswith(prefix))
        except OSError:
            return []


def includes_program(text: str) -> bool:
    """Whether a description takes in what a program prints."""
    return "include" in text.lower() and bool(
        re.search(r"(?im)^[ \t]*include\b.*(?:\bcommand\b|\|[ \t\r]*$)", text)
    )


def _are_private(commands: Mapping[str, str]) -> bool:
    """Whether the journal leaves out the value of any."""
    options = {"job_commands": dict(commands)}
    return without_private_commands(options) != options


def _prefix(audience: int) -> str:
    return "salt.group." if audience else "salt.user."
