"""Whoever shows a run while it goes on. This one shows nothing."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dagman.common.problems import Problem
from dagman.engine.engine import Subject
from dagman.engine.facts import Fact
from dagman.journal.summary import RunSummary

if TYPE_CHECKING:
    from dagman.results.planning.plan import Plan


class Watcher:
    can_ask = False  # whether somebody is there to answer

    def ask(self, lines: Sequence[str], question: str, choices: Mapping[str, str]) -> str:
        """Show the lines, and return the letter of one of the choices. "n" is always among them, and runs nothing."""
        return "n"

    def planned(self, plan: "Plan") -> None:
        """Which nodes are to run, and why. It comes before `began`, unless this is the first run of a .dag file."""

    def began(self, summary: RunSummary) -> None:
        """The DAG is read and the run is ours: no error in the input can come after this."""

    def noted(self, fact: Fact, subject: Subject) -> None:
        """A fact has been applied. Called for every one, so it must be quick."""

    def said(self, message: str | Problem) -> None:
        """Something that the user should know, and that is no fact about a node."""

    def refreshed(self, summary: RunSummary) -> None:
        """About once a second."""

    def ended(self, summary: RunSummary) -> None:
        """The run is over, or the manager leaves it."""
