"""Which cell of a notebook added which nodes, so that a cell that runs again replaces them."""

import ast
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dagman.api.nodes import Edges, Node

_LEAST_SIMILARITY = 0.6


@dataclass(eq=False)
class CellRun:
    """One execution of a cell, and what it added to one workflow."""

    request: str  # the id of the message that asked for it
    cell_id: str | None  # JupyterLab, Notebook 7 and VS Code send one
    source: str
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edges] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # also as they were before a number told twins apart


class Cells:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._runs: list[CellRun] = []
        self._compared: set[CellRun] = set()  # with the current one, by their text

    @property
    def current(self) -> CellRun:
        return self._runs[-1]

    def replaced_runs(self, name: str | None) -> list[CellRun]:
        """Call it before adding a node of this name, or an edge. Returns, once, the earlier runs of the cell."""
        message = self._shell.get_parent()
        request = message.get("header", {}).get("msg_id", "")
        replaced = []
        if not self._runs or self.current.request != request:
            cell_id, source = (
                message.get("metadata", {}).get("cellId"),
                message.get("content", {}).get("code"),
            )
            new = CellRun(request, cell_id, source or "")
            replaced = [run for run in self._runs if _is_same_cell(run, new)]
            self._runs.append(new)
            self._compared = {new, *replaced}
        if name is not None:
            self.current.names.add(name)
            for run in self._runs:
                if name in run.names and run not in self._compared:
                    self._compared.add(run)
                    if _seems_edited(run, self.current):
                        replaced.append(run)
        if replaced:
            self._runs = [run for run in self._runs if run not in replaced]
        return replaced

    def is_from_other_cell(self, node: Node) -> bool:
        return node not in self.current.nodes


def notebook_cells() -> Cells | None:
    """None outside a Jupyter kernel."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    return Cells(shell) if hasattr(shell, "kernel") and hasattr(shell, "get_parent") else None


def _is_same_cell(old: CellRun, new: CellRun) -> bool:
    if old.cell_id and new.cell_id:
        return old.cell_id == new.cell_id
    return bool(new.source) and old.source == new.source


def _seems_edited(old: CellRun, new: CellRun) -> bool:
    """For cells without ids that add a node of one name. A pasted copy is similar too, but sets other variables."""
    from difflib import SequenceMatcher

    if old.cell_id and new.cell_id:
        return False
    then, now = _variables(old.source), _variables(new.source)
    similarity = SequenceMatcher(None, old.source.split(), new.source.split(), autojunk=False).ratio()
    return similarity >= _LEAST_SIMILARITY and (then <= now or now <= then)


def _variables(source: str) -> set[str]:
    """Those that the cell's own statements assign."""
    with suppress(SyntaxError):  # a cell with magics
        targets = (
            each for line in ast.parse(source).body if isinstance(line, ast.Assign) for each in line.targets
        )
        return {name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)}
    return set()
