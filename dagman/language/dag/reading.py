"""What all the files of one DAG share while they are read: the DAG so far, its problems and its limits."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.graph.model import Dag, Graph
from dagman.graph.spec import Inline
from dagman.language.dag import limits
from dagman.language.dag.variables import VariableTable

_MOST_SHARED = 100_000

Value = TypeVar("Value", bound=Hashable)


class StopReading(Exception):
    """Reading on would tell the user nothing more."""


class DagReading:
    def __init__(self, files: Sequence[str], folder: str) -> None:
        self._variables = VariableTable()
        self._graph = Graph(self._variables.of, self._variables.lines_of)
        paths = tuple(os.path.normpath(os.path.join(folder, file)) for file in files)
        self.dag = Dag(paths, folder, self._graph)
        self.problems: dict[Problem, None] = {}
        self.descriptions: dict[str, Inline] = {}  # one set of names for all files and splices
        self._warned: set[Problem] = set()
        self._files_read = 0
        self._shared: dict[Hashable, Hashable] = {}

    def attempt(self, step: Callable[..., object], *arguments: Any) -> None:
        try:
            step(*arguments)
        except InvalidInput as error:
            self.report(*error.problems)

    def report(self, *problems: Problem) -> None:
        self.problems.update(dict.fromkeys(problems))
        if len(self.problems) >= limits.PROBLEMS:
            self._give_up(
                Problem(f"stopped reading after {limits.PROBLEMS} errors", None, "Mend these first.")
            )

    def warn(self, problem: Problem) -> None:
        if problem not in self._warned and len(self._warned) < limits.PROBLEMS:
            self._warned.add(problem)
            self.dag.warnings.append(problem)

    def shared(self, value: Value) -> Value:
        """The one object that stands for all equal values."""
        if len(self._shared) > _MOST_SHARED:
            self._shared.clear()
        return cast(Value, self._shared.setdefault(value, value))

    def count_file(self, asker: Place | None, copies: int = 0) -> None:
        self._files_read += not copies
        if max(self._files_read, copies) > limits.FILES:
            message = f"the splices and includes come to more than {limits.FILES:,} files"
            self._give_up(
                Problem(message, asker, "Use SUBDAG EXTERNAL, which is read only when its turn comes.")
            )

    def check_size(self, nodes: int, place: Place | None) -> None:
        if nodes > limits.NODES:
            message = f"the DAG comes to more than {limits.NODES:,} nodes"
            self._give_up(
                Problem(message, place, "Use SUBDAG EXTERNAL, which is read only when its turn comes.")
            )

    def _give_up(self, problem: Problem) -> None:
        self.problems[problem] = None
        raise StopReading
