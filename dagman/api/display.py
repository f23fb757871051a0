"""What a run shows while it goes on: as `dag submit` does, or in one updating cell of a notebook."""

import sys
from collections.abc import Callable
from html import escape
from typing import Any

from dagman.cli.progress import ProgressPrinter
from dagman.common.problems import printable
from dagman.common.units import plural
from dagman.journal.summary import RunSummary
from dagman.results.comparing.assessment import NEW
from dagman.results.planning.plan import STARTS_OVER, Plan
from dagman.settings import Options
from dagman.views.python_words import in_python
from dagman.views.status import next_step, status_lines

_MOST_REASONS = 10


class Display(ProgressPrinter):
    def __init__(self, options: Options) -> None:
        super().__init__(lambda _: None)
        self._is_built = options.by_records

    def _reworded(self, line: str) -> str:
        return in_python(line, is_built=self._is_built)

    def planned(self, plan: Plan) -> None:
        total = len(plan.done) + len(plan.reasons)
        if kept := len(plan.done):
            self._print(f"{kept} of {plural(total, 'node')} {'is' if kept == 1 else 'are'} up to date.")
        again = [(name, reason) for name, reason in plan.reasons.items() if reason not in (NEW, STARTS_OVER)]
        again.sort(key=lambda each: each[0] in plan.may_stay)  # causes come before what follows from them
        for name, reason in again[:_MOST_REASONS]:
            self._print(f"again     {name}: {reason}")
        if len(again) > _MOST_REASONS:
            self._print(f"again     {len(again) - _MOST_REASONS} more, which run.reasons lists")


class NotebookDisplay(Display):
    def __init__(self, options: Options, show: Callable[..., Any]) -> None:
        super().__init__(options)
        self._show = show
        self._handle: Any = None
        self._shown: dict[str, str] = {}

    def began(self, summary: RunSummary) -> None:
        self._handle = self._show(_bundle(summary), raw=True, display_id=True)

    def refreshed(self, summary: RunSummary) -> None:
        if (bundle := _bundle(summary)) != self._shown:
            self._shown = bundle
            self._handle.update(bundle, raw=True)

    def ended(self, summary: RunSummary) -> None:
        self.refreshed(summary)
        if summary["exit_code"] != 0:
            super().ended(summary)


def display_for(options: Options) -> Display:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return NotebookDisplay(options, sys.modules["IPython.core.display_functions"].display)
    return Display(options)


def _bundle(summary: RunSummary) -> dict[str, str]:
    text = "\n".join(printable(line) for line in status_lines(summary) if line and line != next_step(summary))
    bar = f'<progress value="{summary["counts"].get("done", 0)}" max="{max(summary["total"], 1)}"></progress>'
    return {"text/plain": text, "text/html": f"{bar}<pre>{escape(text)}</pre>"}
