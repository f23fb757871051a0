"""Whoever shows a run while it goes on. This one shows nothing."""

from dagman.common.problems import Problem
from dagman.engine.engine import Subject
from dagman.engine.facts import Fact
from dagman.journal.summary import RunSummary


class Watcher:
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
