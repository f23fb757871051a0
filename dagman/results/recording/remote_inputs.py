"""Asking servers for the stamps of a node's inputs before its jobs are launched, off the manager's loop.

Whatever replaces a file after that has another stamp, whichever time it bears and however wrong its server's clock is.
A link that may be good for one request is not asked about: the jobs that fetch it tell its stamp.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import Cluster, JobState
from dagman.results.comparing.own_changes import Became
from dagman.results.files.remote import RemoteFiles, is_fetched_by_plug_in, launched_unasked
from dagman.results.nodes.observing import Begun
from dagman.results.records.record import NOT_ASKED, Stamp, Stamps

_SILENT_SECONDS = 10.0  # after which the jobs start without their server's answer
_FILES_PER_ROUND = 200  # so that the first jobs do not wait for the files of thousands
_REUSE_PER_SECOND_ASKED = 20  # so that a folder of millions is not listed for each of its readers
_LEAST_REUSE_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class Question:
    """About the remote inputs of one node."""

    inputs: dict[str, Stamp]  # as its record has them
    since: float  # an answer to what was asked before this time does not serve
    awaited: int | None = None  # how many files; None until its first launch
    launch_at: float = 0.0  # by the monotonic clock
    is_overtaken: bool = False  # a job was launched, so a later answer may tell of another file than it read

    def is_settled(self) -> bool:
        return not self.awaited and time.monotonic() >= self.launch_at


class _Told(NamedTuple):
    stamp: Stamp | None  # None if the server told of no file
    asked_at: float
    # These two are by the monotonic clock. Until the first, the file could be written again and keep its stamp.
    settled_at: float
    good_until: float


_NOTHING = _Told(None, 0, 0, 0)


class RemoteInputs:
    """Each server that is being asked has a thread, so that a silent one holds up only its own readers."""

    def __init__(self, remote: RemoteFiles) -> None:
        self._remote = remote
        self._questions: dict[str, Question] = {}  # by node
        self._lock = threading.Lock()
        self._unasked: dict[str, deque[tuple[Question, str]]] = {}  # by server, while it has a thread
        self._recent: dict[str, dict[str, _Told]] = {}  # by server and key
        self._answered: deque[tuple[Question, str, _Told]] = deque()

    def expect(self, name: str, inputs: Stamps, since: float) -> None:
        """For a node that begins."""
        if unknown := {
            key: then
            for key, then in inputs.items()
            if then.size == NOT_ASKED and not is_fetched_by_plug_in(key)
        }:
            self._questions[name] = Question(unknown, since)

    def forget(self, name: str) -> None:
        """For a node that has ended."""
        self._questions.pop(name, None)

    def before_launch(self, path: str, node: str) -> list[Question]:
        """What a job of the node must wait for. That includes the inputs of the sub-DAG nodes around it."""
        if not self._questions:
            return []
        around = [path[:end] for end, letter in enumerate(path) if letter == "/"]
        questions = [each for name in (*around, path + node) if (each := self._questions.get(name))]
        for question in questions:
            if question.awaited is None:
                self._pose(question)
        return [question for question in questions if not question.is_settled()]

    def take_answers(self) -> Iterator[Became]:
        while self._answered:
            question, key, (now, _, settled_at, _) = self._answered.popleft()
            assert question.awaited
            question.awaited -= 1
            question.launch_at = max(question.launch_at, settled_at)
            then = question.inputs[key]
            yield key, *then[:2], now if now and not question.is_overtaken else launched_unasked(then)

    def as_fetched(self, cluster: Cluster, begun: Begun) -> Iterator[Became]:
        """For a node that has succeeded: the links that were not asked about, if all that read one got the same."""
        if not (cluster.descriptions and any(job.ended and job.ended.links_read for job in cluster.jobs)):
            return
        salt = begun.work.salt.secret
        read: defaultdict[str, set[Stamp | None]] = defaultdict(set)
        for job in cluster.jobs:
            if not job.ended or _may_have_resumed(job):
                return
            try:
                stamps = self._remote.stamps_read(job.description, job.ended.links_read or {}, salt)
            except InvalidInput:  # a DATA node's file, which has changed since
                return
            for key, stamp in stamps.items():
                read[key].add(stamp)
        for key, (stamp, *others) in read.items():
            then = begun.result.inputs.get(key)
            if then and stamp and not others:
                yield key, *then[:2], stamp

    def _pose(self, question: Question) -> None:
        question.awaited = len(question.inputs)
        for key in question.inputs:
            if self._remote.may_be_used_up(key):
                self._answered.append((question, key, _NOTHING))
                continue
            server = key.partition("/.../")[0]
            with self._lock:
                has_thread = server in self._unasked
                self._unasked.setdefault(server, deque()).append((question, key))
            if not has_thread:
                try:
                    threading.Thread(target=self._ask_all, args=[server], name="ask", daemon=True).start()
                except RuntimeError:  # no thread is to be had
                    del self._unasked[server]
                    self._answered.append((question, key, _NOTHING))

    def _ask_all(self, server: str) -> None:
        while True:
            with self._lock:
                waiting = self._unasked[server]
                if not waiting:
                    del self._unasked[server]
                    return
                files = [waiting.popleft() for _ in range(min(len(waiting), _FILES_PER_ROUND))]
            now, earlier = time.monotonic(), self._recent.get(server, {})
            known = {key: answer for key, answer in earlier.items() if now < answer.good_until}
            known |= self._ask(
                {key for question, key in files if key not in known or known[key].asked_at < question.since}
            )
            self._recent[server] = known
            self._answered.extend((question, key, known[key]) for question, key in files)

    def _ask(self, keys: set[str]) -> dict[str, _Told]:
        asked_at, began, told = time.time(), time.monotonic(), {}
        with suppress(Exception):  # whatever went wrong, no job may wait for ever
            told = self._remote.ask_before_reading(keys, _SILENT_SECONDS)
        ended = time.monotonic()
        good_until = ended + max((ended - began) * _REUSE_PER_SECOND_ASKED, _LEAST_REUSE_SECONDS)
        return dict.fromkeys(keys, _NOTHING) | {
            key: _Told(now, asked_at, settled_at, good_until) for key, (now, settled_at) in told.items()
        }


def _may_have_resumed(job: JobState) -> bool:
    """From a checkpoint, which was made of whatever an earlier launch had fetched."""
    return job.description.keeps_checkpoints and bool(job.launches > 1 or job.inherited_checkpoint)
