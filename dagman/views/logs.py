"""`dag logs`: what a node's jobs and scripts printed."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dagman.engine.attempt import spec_script
from dagman.engine.standing import standing
from dagman.run.attempts import Attempt, AttemptFold, Step
from dagman.run.folder import RunFolder, shown
from dagman.run.loading import node_folder
from dagman.run.lock import holder_of
from dagman.run.records import decode
from dagman.views.jobs import jobs_of
from dagman.views.past import read_past
from dagman.views.why import unknown_node

_LOOK_SECONDS = 0.25
_LONGEST_LINE = 1 << 20  # a longer one comes in pieces


class Line(NamedTuple):
    source: str  # as people say it: "stderr of job 2", "PRE script"
    file: str | None  # None for what the journal has kept
    text: str


class Logs:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder, self._name = folder, name
        self.attempt: Attempt | None = None  # its latest
        self._past = read_past(folder, self._keep, earlier_runs=True)
        self._place = self._past.reopen(name)
        if not (self._place or self.attempt):
            raise unknown_node(self._past, name)
        self._streams: dict[int, list[tuple[str, str]]] = {}  # by cluster
        self._positions: dict[tuple[str, str], int] = {}  # by tag and file
        self._told: set[str] = set()  # the tags of the scripts and lost files that are shown

    def lines(self, *, growing: bool = False) -> Iterator[Line]:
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

    def follow(self) -> Iterator[Line]:
        """Through its retries, until the node or the run is over."""
        found = self._past.find(self._name)
        if not self._past.alive or (found and standing(*found).word in ("done", "failed", "blocked")):
            yield from self.lines()
            return
        ended: list[Attempt] = []
        fold = AttemptFold(lambda attempt: ended.append(attempt) if attempt.node == self._name else None)
        with open(self._folder.journal, "rb") as journal:
            journal.seek(self._past.run.offset)
            while True:
                alive = holder_of(self._folder) is not None
                for text in journal:
                    if not text.endswith(b"\n"):
                        journal.seek(-len(text), os.SEEK_CUR)
                        break
                    if fact := decode(text):
                        fold.note(fact)
                under_way = next((each for each in fold.open.values() if each.node == self._name), None)
                is_over = not under_way and bool(ended) and ended[-1].verdict in ("done", "failed")
                # An attempt's files are those of the next one too, so of the past only the last can be read.
                has_begun = under_way and any(step.started for step in under_way.steps)
                self.attempt = ended[-1] if ended and not has_begun else under_way
                yield from self.lines(growing=alive and bool(has_begun))
                if is_over or not alive:
                    return
                time.sleep(_LOOK_SECONDS)

    def why_empty(self) -> str:
        if not self.attempt:
            return f'{self._name} has not run. "dag why" tells what it waits for.'
        if self.attempt.inner:
            return f"{self._name} is a sub-DAG. Name a node inside it: {self._name}/NODE."
        if not any(step.started for step in self.attempt.steps):
            return f'{self._name} has not started. "dag why" tells the cause.'
        files = [shown(file) for _, file in self._files(self.attempt)]
        if files:
            return f"{self._name} has left nothing in {' or '.join(files[:2])}."
        return f"What {self._name} printed was not kept. Set `output` and `error` in its submit file."

    def _keep(self, attempt: Attempt) -> None:
        if attempt.node == self._name:
            self.attempt = attempt

    def _files(self, attempt: Attempt) -> list[tuple[str, str]]:
        """The journal knows those of the first job, and the submit file those of the others."""
        if not (submitted := attempt.submitted):
            return []
        if submitted.cluster not in self._streams:
            others = jobs_of(self._past, attempt)[1:] if submitted.jobs > 1 else ()
            pairs = [(submitted.output, submitted.error), *((job.output, job.error) for job in others)]
            sources: dict[str, str] = {}
            for process, pair in enumerate(pairs):
                for stream, file in zip(("stdout", "stderr"), pair, strict=True):
                    if file and file != os.devnull:
                        sources.setdefault(file, f"{stream} of job {process}" if others else stream)
            self._streams[submitted.cluster] = [(source, file) for file, source in sources.items()]
        return self._streams[submitted.cluster]

    def _of_jobs(self, attempt: Attempt, jobs: list[Step], growing: bool) -> Iterator[Line]:
        files = self._files(attempt)
        # Each launch writes the files afresh.
        launch = jobs[-1].tag if attempt.submitted and attempt.submitted.jobs == 1 else jobs[0].tag
        for source, file in files:
            yield from self._new_lines(source, file, launch, growing)
        if not any(
            os.path.isfile(file) for _, file in files[-1:] if attempt.submitted and attempt.submitted.error
        ):
            for step in jobs:
                if step.outcome in ("failed", "stopped") and step.tag not in self._told:
                    self._told.add(step.tag)
                    yield from _kept(
                        "the end of stderr" if step.stderr else "cause", step.stderr or step.reason
                    )

    def _new_lines(self, source: str, file: str, launch: str, growing: bool) -> Iterator[Line]:
        if not os.path.isfile(file):
            return
        with open(file, "rb") as log:
            position = self._positions.get((launch, file), 0)
            log.seek(position if position <= os.fstat(log.fileno()).st_size else 0)
            while text := log.readline(_LONGEST_LINE):
                if growing and not text.endswith(b"\n") and len(text) < _LONGEST_LINE:
                    return
                self._positions[launch, file] = log.tell()
                yield Line(source, file, _decoded(text))

    def _of_script(self, attempt: Attempt, step: Step) -> Iterator[Line]:
        source = f"{step.part.upper()} script"
        assert step.part in ("pre", "post", "hold")
        script = spec_script(self._place[0].specs[self._place[1]], step.part) if self._place else None
        if self._place and script and script.debug_file:
            dag, node = self._place
            file = os.path.join(node_folder(dag, node), script.debug_file)
            opening = f"*** Node={dag.graph.names[node]} Type={step.part.upper()} "
            with suppress(FileNotFoundError):
                yield from (Line(source, file, text) for text in _last_section(file, opening))
                return
        yield from _kept(f"the end of the {source}'s stderr", step.stderr)


def _kept(source: str, text: str) -> Iterator[Line]:
    return (Line(source, None, line) for line in text.splitlines())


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
