"""The host on which a batch system's commands run, and which sees the files of its nodes."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from dagman._backends.base.commands import CommandProcess, RunningCommand
from dagman._backends.batch.dialect import Dialect
from dagman._backends.worker.system import gpus, machine
from dagman._backends.worker.system.users import user_name
from dagman.backend import Context


class HostFacts(NamedTuple):
    folder: str  # for the backend's files there, like `Context.folder`
    user_id: int
    user_name: str
    python: str  # for the nodes, unless the settings name one
    survey: dict[str, Any]
    clock_lag: float = 0  # the seconds by which its clock is behind ours


class LeftUnreached(Exception):
    """The manager is leaving, and does not wait for a host that is out of reach."""


class SubmitHost(Protocol):
    @property
    def facts(self) -> HostFacts: ...

    def call(self, function: Callable[..., Any], *arguments: Any, repeatable: bool = False) -> Any:
        """Have a function of the worker's package run there. Its arguments and result are fit for JSON.

        While the host is out of reach this waits. If the link is cut during the call, one that is `repeatable`
        is made again. Any other raises OSError, and may have been made or not."""

    def call_if_up(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The same from any thread. While the host is out of reach, it raises OSError."""

    def start(self, words: Sequence[str]) -> RunningCommand: ...


class ThisMachine:
    def __init__(self, context: Context, dialect: Dialect) -> None:
        self._folder = context.folder
        self._programs = dialect.programs
        names = {*gpus.VARIABLES, *filter(re.compile(dialect.dropped_variables).match, os.environ)}
        if dialect.node.id_variable in os.environ:
            names.add("TMPDIR")
        #: The manager's variables that belong to an enclosing job, or would steer the system's commands.
        self.inherited = {item for item in os.environ.items() if item[0] in names}

    @cached_property
    def facts(self) -> HostFacts:
        uid = os.getuid()
        return HostFacts(self._folder, uid, user_name(uid), sys.executable, machine.survey())

    def missing_program(self) -> str | None:
        return next((name for name in self._programs if not shutil.which(name)), None)

    def call(self, function: Callable[..., Any], *arguments: Any, repeatable: bool = False) -> Any:
        return function(*arguments)

    def call_if_up(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def start(self, words: Sequence[str]) -> CommandProcess:
        return CommandProcess(words, environment=dict(os.environ.items() - self.inherited))
