"""What a run shows while it goes on: as `dag submit` does, or in one updating cell of a notebook."""

import sys
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

from dagman.api.planning.prepare import DONE_FILE
from dagman.api.planning.staleness import NEW
from dagman.cli.progress import ProgressPrinter
from dagman.common.problems import Problem, printable
from dagman.common.units import plural
from dagman.journal.summary import RunSummary
from dagman.views.status import ending_lines, next_step, status_lines

_MOST_REASONS = 10


class Display(ProgressPrinter):
    def __init__(self, reasons: Mapping[str, str] | None) -> None:
        """`reasons` is None for a DAG file that runs as it is."""
        super().__init__(lambda: None, None)
        self._reasons = reasons

    def began(self, summary: RunSummary) -> None:
        self._explain(summary)
        super().began(summary)

    def said(self, message: str | Problem) -> None:
        if not (isinstance(message, str) and f".run/{DONE_FILE}" in message):
            super().said(message)

    def ended(self, summary: RunSummary) -> None:
        self.close()
        for line in ending_lines(summary):
            if self._reasons is not None and summary["rescue_file"] and line == next_step(summary):
                line = "Run the workflow again to go on: the nodes that are done will not be repeated."
            self._print(line, sys.stdout if summary["exit_code"] == 0 else sys.stderr)

    def _explain(self, summary: RunSummary) -> None:
        if self._reasons is None:
            return
        if (kept := summary["total"] - len(self._reasons)) > 0:
            self._print(
                f"{kept} of {plural(summary['total'], 'node')} {'is' if kept == 1 else 'are'} up to date."
            )
        again = [(name, reason) for name, reason in self._reasons.items() if reason != NEW]
        again.sort(key=lambda each: each[1].endswith("runs again"))  # causes before their effects
        for name, reason in again[:_MOST_REASONS]:
            self._print(f"again     {name}: {reason}")
        if len(again) > _MOST_REASONS:
            self._print(f"again     {len(again) - _MOST_REASONS} more, which run.reasons lists")


class NotebookDisplay(Display):
    def __init__(self, reasons: Mapping[str, str] | None, show: Callable[..., Any]) -> None:
        super().__init__(reasons)
        self._show = show
        self._handle: Any = None
        self._shown: dict[str, str] = {}

    def began(self, summary: RunSummary) -> None:
        self._explain(summary)
        self._handle = self._show(_bundle(summary), raw=True, display_id=True)

    def refreshed(self, summary: RunSummary) -> None:
        if (bundle := _bundle(summary)) != self._shown:
            self._shown = bundle
            self._handle.update(bundle, raw=True)

    def ended(self, summary: RunSummary) -> None:
        self.refreshed(summary)
        if summary["exit_code"] != 0:
            super().ended(summary)


def display_for(reasons: Mapping[str, str] | None) -> Display:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return NotebookDisplay(reasons, sys.modules["IPython.core.display_functions"].display)
    return Display(reasons)


def _bundle(summary: RunSummary) -> dict[str, str]:
    text = "\n".join(printable(line) for line in status_lines(summary) if line and line != next_step(summary))
    bar = f'<progress value="{summary["counts"].get("done", 0)}" max="{max(summary["total"], 1)}"></progress>'
    return {"text/plain": text, "text/html": f"{bar}<pre>{escape(text)}</pre>"}
