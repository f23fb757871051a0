"""`dag logs`: what a node's jobs and scripts printed."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from dagman.engine.facts import DagOpened, RunStarted, ScriptLaunched, Submitted
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder, shown, typed
from dagman.folder.lock import holder_of
from dagman.journal.attempts import AttemptFold, AttemptHistory, Step
from dagman.journal.past_runs import earlier_attempts
from dagman.journal.private import reveal
from dagman.journal.records import decode, opening_of
from dagman.loading.dags import node_folder
from dagman.views.jobs import jobs_of
from dagman.views.rereading import Rereader
from dagman.views.words import node_word

_LOOK_SECONDS = 0.25
_OPENINGS = (opening_of(RunStarted), opening_of(DagOpened))
_LONGEST_LINE = 1 << 20  # a longer one comes in pieces


class LogLine(NamedTuple):
    source: str  # as people say it: "stderr of job 2", "PRE script"
    file: str | None  # None for what the journal has kept
    text: str


class Logs:
    """Reads only the node's own stretches of the latest run, and the DAG only where those do not say enough."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder, self._name = folder, name
        self._loader = Rereader(folder)
        self._fold = AttemptFold(self._note_end)
        self._read_to = self._loader.run.offset
        self._last: AttemptHistory | None = None  # of those that have ended
        self._under_way: AttemptHistory | None = None
        self._read_journal()
        if not (self._last or self._has_begun):
            self._last = next(reversed(earlier_attempts(folder, self._loader.run, name)), None)
        if not (self.attempt or self._place):
            raise self._loader.unknown_node(name)
        self._streams: dict[int, list[tuple[str, str]]] = {}  # by cluster
        self._positions: dict[tuple[str, str], int] = {}  # by tag and file
        self._told: set[str] = set()  # the tags of the scripts and lost files that are shown

    @property
    def attempt(self) -> AttemptHistory | None:
        """The latest. Until one has begun, the files still hold the output of the one before."""
        return self._under_way if self._has_begun else self._last or self._under_way

    @property
    def _has_begun(self) -> bool:
        return self._under_way is not None and any(step.started for step in self._under_way.steps)

    def lines(self, *, growing: bool = False) -> Iterator[LogLine]:
        """What has not been shown yet of the latest attempt, in the order in which its parts ran."""
        if not (attempt := self.attempt):
            return
        jobs = [step for step in attempt.steps if step.part == "job" and step.started]
        for step in attempt.steps:
            if step.part in ("pre", "post", "hold") and step.ended and step.tag not in self._told:
                self._told.add(step.tag)
                yield from self._of_script(attempt, step)
            elif jobs and step is jobs[0]:
                yield from self._of_jobs(attempt, jobs, growing)

    def follow(self) -> Iterator[LogLine]:
        """Through its retries, until the node or the run is over."""
        run = self._loader.run
        done_before = self._name in run.opened.done
        while True:
            alive = holder_of(self._folder) is not None
            self._read_journal()
            attempt = self.attempt
            is_of_this_run = attempt is not None and attempt.run.run_id == run.started.run_id
            has_verdict = attempt is not None and is_of_this_run and attempt.verdict in ("done", "failed")
            if not alive or (not self._under_way and (has_verdict or done_before)):
                yield from self.lines()
                return
            if is_of_this_run:
                yield from self.lines(growing=attempt is self._under_way)
            time.sleep(_LOOK_SECONDS)

    def why_empty(self) -> str:
        why = f"dag why {typed(self._folder.dag_file)} {node_word(self._name)}"
        if not self.attempt:
            return f'{self._name} has not run. "{why}" tells what it waits for.'
        if self.attempt.inner:
            return f"{self._name} is a sub-DAG. Name a node inside it: {self._name}/NODE."
        if not any(step.started for step in self.attempt.steps):
            return f'{self._name} has not started. "{why}" tells the cause.'
        files = [shown(file) for _, file in self._files(self.attempt)]
        if files:
            return f"{self._name} has left nothing in {' or '.join(files[:2])}."
        return f"What {self._name} printed was not kept. Set `output` and `error` in its submit file."

    @cached_property
    def _place(self) -> tuple[DagState, int] | None:
        return self._loader.locate(self._name)

    def _read_journal(self) -> None:
        """From where it stopped last time."""
        ending = json.dumps(self._name.rpartition("/")[2])[1:].encode()
        with open(self._folder.journal, "rb") as journal:
            journal.seek(self._read_to)
            for line in journal:
                if not line.endswith(b"\n"):
                    break
                self._read_to += len(line)
                may_concern_it = self._under_way or ending in line or line.startswith(_OPENINGS)
                if may_concern_it and (fact := decode(line)):
                    self._fold.note(reveal(fact, self._folder.journal))
                    if isinstance(fact, ScriptLaunched | Submitted | DagOpened):
                        key = fact.parent if isinstance(fact, DagOpened) else fact.dag, fact.node
                        if (attempt := self._fold.open.get(key)) and attempt.node == self._name:
                            self._under_way = attempt

    def _note_end(self, attempt: AttemptHistory) -> None:
        if attempt.node == self._name:
            self._last, self._under_way = attempt, None

    def _files(self, attempt: AttemptHistory) -> list[tuple[str, str]]:
        """The journal knows those of the first job, and the submit file those of the others."""
        if not (submitted := attempt.submitted):
            return []
        if submitted.cluster not in self._streams:
            others = jobs_of(self._loader, attempt)[1:] if submitted.jobs > 1 else ()
            pairs = [(submitted.output, submitted.error), *((job.output, job.error) for job in others)]
            sources: dict[str, str] = {}
            for process, pair in enumerate(pairs):
                for stream, file in zip(("stdout", "stderr"), pair, strict=True):
                    if file and file != os.devnull:
                        sources.setdefault(file, f"{stream} of job {process}" if others else stream)
            self._streams[submitted.cluster] = [(source, file) for file, source in sources.items()]
        return self._streams[submitted.cluster]

    def _of_jobs(self, attempt: AttemptHistory, jobs: list[Step], growing: bool) -> Iterator[LogLine]:
        files = self._files(attempt)
        # Each launch writes the files afresh.
        launch = jobs[-1].tag if attempt.submitted and attempt.submitted.jobs == 1 else jobs[0].tag
        for source, file in files:
            yield from self._new_lines(source, file, launch, growing)
        has_error_file = (
            attempt.submitted and attempt.submitted.error and files and os.path.isfile(files[-1][1])
        )
        if not has_error_file:
            for step in jobs:
                if step.outcome in ("failed", "stopped") and step.tag not in self._told:
                    self._told.add(step.tag)
                    yield from _kept(
                        "the end of stderr" if step.stderr else "cause", step.stderr or step.reason
                    )

    def _new_lines(self, source: str, file: str, launch: str, growing: bool) -> Iterator[LogLine]:
        if not os.path.isfile(file):
            return
        with open(file, "rb") as log:
            position = self._positions.get((launch, file), 0)
            log.seek(position if position <= os.fstat(log.fileno()).st_size else 0)
            while text := log.readline(_LONGEST_LINE):
                if growing and not text.endswith(b"\n") and len(text) < _LONGEST_LINE:
                    return
                self._positions[launch, file] = log.tell()
                yield LogLine(source, file, _decoded(text))

    def _of_script(self, attempt: AttemptHistory, step: Step) -> Iterator[LogLine]:
        source = f"{step.part.upper()} script"
        assert step.part in ("pre", "post", "hold")
        script = self._place[0].specs[self._place[1]].script(step.part) if self._place else None
        if self._place and script and script.debug_file:
            dag, node = self._place
            file = os.path.join(node_folder(dag, node), script.debug_file)
            opening = f"*** Node={dag.graph.names[node]} Type={step.part.upper()} "
            with suppress(FileNotFoundError):
                yield from (LogLine(source, file, text) for text in _last_section(file, opening))
                return
        yield from _kept(f"the end of the {source}'s stderr", step.stderr)


def _kept(source: str, text: str) -> Iterator[LogLine]:
    return (LogLine(source, None, line) for line in text.splitlines())


def _decoded(line: bytes) -> str:
    return line.decode(errors="replace").rstrip("\r\n")


def _last_section(file: str, opening: str) -> list[str]:
    """Scripts share a SCRIPT DEBUG file, each under a header."""
    section: list[str] = []
    ours = False
    with open(file, "rb") as lines:
        for line in map(_decoded, lines):
            if line.startswith("*** Node="):
                if ours := line.startswith(opening):
                    section = []
            elif ours:
                section.append(line)
    return section
