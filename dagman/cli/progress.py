"""What `dag submit` prints while a run goes on: a live view on a terminal, plain lines in a pipe."""

import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from dagman.backend import HeldThere, Interrupted, Notice, Refused
from dagman.common.problems import Problem, printable, without_passwords
from dagman.common.units import plural
from dagman.engine import facts
from dagman.engine.engine import Subject
from dagman.engine.facts import Fact
from dagman.engine.state.dag import HELD_BY_USER, DagState, JobState
from dagman.engine.status import order_for
from dagman.folder.layout import RunFolder, shown
from dagman.journal.summary import RunSummary
from dagman.run.detach import redirect_output
from dagman.run.watcher import Watcher
from dagman.views.status import ending_lines, group_line, totals
from dagman.views.unconfirmed import ConfirmationWatch

if TYPE_CHECKING:
    from dagman.cli.live import LiveView

_SMALL_DAG = 100  # up to this size, a pipe gets a line for each node
_TOTALS_SECONDS = (5.0, 600.0)  # between two lines of totals: at first, and at most
_MOST_TROUBLE_LINES = 20  # between two lines of totals
_WAITS_FOR_OTHERS = re.compile("other runs have the room|is not free: ")


class ProgressPrinter(Watcher):
    def __init__(self, on_begin: Callable[[RunSummary], None], *, begins_quietly: bool = False) -> None:
        """With `begins_quietly`, what is no warning waits until the run has begun, and so goes to its output file."""
        self._on_begin = on_begin
        self._held_back: list[str] | None = [] if begins_quietly else None
        self._live: LiveView | None = None
        self._output_file = ""
        self._name_each_node = False
        self._last_totals = ""
        self._totals_due = time.monotonic() + _TOTALS_SECONDS[0]
        self._told_waits: set[str] = set()
        self._trouble_lines = 0
        self._untold: Counter[str] = Counter()  # troubles beyond the limit of lines, by their first word
        self._confirmations = ConfirmationWatch()
        self._kept = 0
        self.can_ask = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))

    def ask(self, lines: Sequence[str], question: str, choices: Mapping[str, str]) -> str:
        for line in (*lines, question):
            self._print(line, sys.stderr)
        while True:
            print(
                ", ".join(f"[{letter}] {words}" for letter, words in choices.items()),
                end=": ",
                file=sys.stderr,
                flush=True,
            )
            answer = sys.stdin.readline().strip().lower()[:1] or "n"
            if answer in choices:
                return answer

    def began(self, summary: RunSummary) -> None:
        self._on_begin(summary)
        held_back, self._held_back = self._held_back, None
        for message in held_back or ():
            self.said(message)
        name = shown(summary["file"])
        self._output_file = RunFolder(summary["file"]).output
        if sys.stdout.isatty():
            from dagman.cli.live import LiveView

            self._live = LiveView(summary)
        else:
            self._name_each_node = summary["total"] <= _SMALL_DAG
            self._print(f"{name}: {plural(summary['total'], 'node')} on {summary['backend']}")

    def lose_terminal(self) -> None:
        """The run goes on, and what it prints goes to a file."""
        redirect_output(self._output_file)
        self._live = None

    def noted(self, fact: Fact, subject: Subject) -> None:
        if type(fact) is facts.NodeDone:
            self._kept += fact.kept
            if self._name_each_node and isinstance(subject, DagState):
                self._print(f"{'current' if fact.kept else 'done':<9} {subject.path}{fact.node}")
        elif type(fact) in _TROUBLES and (line := _trouble(fact, subject)):
            self._trouble_lines += 1
            is_of_run = isinstance(fact, Notice | facts.DagStopping)
            if self._trouble_lines <= _MOST_TROUBLE_LINES or self._name_each_node or is_of_run:
                self._print(line, sys.stderr)
            else:
                self._untold[line.split()[0]] += 1

    def said(self, message: str | Problem) -> None:
        if self._held_back is not None and isinstance(message, str):
            self._held_back.append(message)
            return
        for line in str(message).split("\n") if isinstance(message, Problem) else [message]:
            self._print(line, sys.stderr)

    def refreshed(self, summary: RunSummary) -> None:
        if self._live:
            with suppress(OSError):  # the terminal is closing, and its signal is on the way
                self._live.show(summary)
        for line in self._confirmations.news(summary["unconfirmed"]):
            self._print(line, sys.stderr)
        now = time.monotonic()
        if now >= self._totals_due:
            self._count_untold()
            least, most = _TOTALS_SECONDS
            self._totals_due = now + min(max(least, (time.time() - summary["started"]) / 10), most)
            self._trouble_lines = 0
            if not (self._live or self._name_each_node) and (line := totals(summary)) != self._last_totals:
                self._last_totals = line
                self._print(line)
            if not self._live:
                self._tell_wait(summary)

    def ended(self, summary: RunSummary) -> None:
        self.close()
        self._count_untold()
        if self._kept:
            self._print(f"{plural(self._kept, 'node')} did not need to run after all.")
        for line in ending_lines(summary):
            self._print(line, sys.stdout if summary["exit_code"] == 0 else sys.stderr)

    def close(self) -> None:
        if live := self._live:
            self._live = None
            with suppress(OSError):
                live.close()

    def _tell_wait(self, summary: RunSummary) -> None:
        """A run that waits for other people may print nothing else for days."""
        for group in () if summary["running"] else summary["groups"]:
            if _WAITS_FOR_OTHERS.search(group["reason"]) and group["reason"] not in self._told_waits:
                self._told_waits.add(group["reason"])
                self._print(group_line(group))

    def _count_untold(self) -> None:
        for word, count in self._untold.items():
            again = "; they run again" * (word in ("lost", "evicted"))
            self._print(f"{word:<9} and {count:,} more{again}", sys.stderr)
        self._untold.clear()

    def _reworded(self, line: str) -> str:
        return line

    def _print(self, line: str, stream: TextIO | None = None) -> None:
        stream, line = stream or sys.stdout, self._reworded(without_passwords(line))
        # A reader that has gone, or a full disk under our output, must not end the run.
        with suppress(OSError):
            if self._live and stream.isatty():
                self._live.print_above(printable(line))
            else:
                print(printable(line), file=stream, flush=True)


_TROUBLES = {
    facts.NodeFailed,
    facts.NodeRetried,
    facts.JobHeld,
    facts.JobRequeued,
    facts.DagStopping,
    HeldThere,
    Refused,
    Interrupted,
    Notice,
}


def _trouble(fact: Fact, subject: Subject) -> str | None:
    name = ""
    if isinstance(subject, JobState):
        name = subject.cluster.node_name
    match fact:
        case facts.NodeFailed() | facts.NodeRetried() if isinstance(subject, DagState):
            word = "failed" if isinstance(fact, facts.NodeFailed) else "retrying"
            return f"{word:<9} {subject.path}{fact.node}: {fact.reason}"
        case facts.JobHeld() | HeldThere() if isinstance(subject, JobState) and subject.hold is fact:
            if fact.reason != HELD_BY_USER:
                return f"{'holding' if order_for(subject) else 'held':<9} {name}: {fact.reason}"
        case facts.JobRequeued() if fact.memory_mib:
            return f"retrying  {name}: {fact.reason}"
        case Refused() if isinstance(subject, JobState) and subject.cluster.submitted.policy:
            return f"unmatched {name}: {fact.reason}"
        case Interrupted(how="lost" | "evicted") if name:
            return f"{fact.how:<9} {name}: {fact.reason or 'it vanished'}; it runs again, and that spends no RETRY"
        case facts.DagStopping(how="removed") if isinstance(subject, DagState) and not subject.parent:
            final = " Then the FINAL node runs; Ctrl-C again skips it." if subject.final is not None else ""
            return f"Removing the jobs ({fact.reason}).{final}"
        case facts.DagStopping(how="killed") if isinstance(subject, DagState) and not subject.parent:
            return f"Removing all jobs ({fact.reason}). Ctrl-C again leaves without waiting for them to stop."
        case Notice():
            return fact.text
    return None
