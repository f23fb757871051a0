"""Asking servers for the stamps of a node's inputs before its jobs are launched, off the manager's loop.

Whatever replaces a file after that has another stamp, whichever time it bears and however wrong its server's clock is.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from dagman.results.comparing.own_changes import Became
from dagman.results.files.remote import RemoteFiles, as_it_was_read, is_fetched_by_plug_in
from dagman.results.records.record import ABSENT, NOT_ASKED, Stamp, Stamps

_SILENT_SECONDS = 10.0  # after which the jobs start without their server's answer
_FILES_PER_ROUND = 200  # so that the first jobs do not wait for the files of thousands
_REUSE_PER_SECOND_ASKED = 20  # so that a folder of millions is not listed for each of its readers
_STEP_SECONDS = 1.02  # of a server's file times, with the tick by which they can lag behind its clock
_CLOCK_ERROR_SECONDS = 86400.0  # a wrong time zone makes hours


@dataclass(slots=True, eq=False)
class Question:
    """About the remote inputs of one node."""

    inputs: dict[str, Stamp]  # those without an answer so far, as its record has them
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

    def forget(self, name: str) -> Stamps | None:
        """For a node that has ended. Returns its inputs that got no stamp, unless it was never expected."""
        question = self._questions.pop(name, None)
        return question.inputs if question else None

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
            if now:
                then = question.inputs.pop(key)
                yield key, *then[:2], as_it_was_read(now, then) if question.is_overtaken else now

    def _pose(self, question: Question) -> None:
        keys = [key for key in question.inputs if not self._remote.may_be_used_up(key)]
        question.awaited = len(keys)
        if len(keys) < len(question.inputs):
            question.launch_at = _next_step()
        for key in keys:
            server = key.partition("/.../")[0]
            with self._lock:
                has_thread = server in self._unasked
                self._unasked.setdefault(server, deque()).append((question, key))
            if not has_thread:
                try:
                    threading.Thread(target=self._ask_all, args=[server], name="ask", daemon=True).start()
                except RuntimeError:  # no thread is to be had
                    del self._unasked[server]
                    self._answered.append((question, key, _Told(None, 0, _next_step(), 0)))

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
            told = self._remote.ask_afresh(keys, _SILENT_SECONDS, may_list=False)
        ended = time.monotonic()
        good_until = ended + max((ended - began) * _REUSE_PER_SECOND_ASKED, _STEP_SECONDS)
        answers = {}
        for key in keys:
            now = told.get(key)
            if isinstance(now, Stamp) and now != ABSENT:
                settled_at = ended + _STEP_SECONDS * _may_change_unseen(key, now)
                answers[key] = _Told(now, asked_at, settled_at, good_until)
            else:
                answers[key] = _Told(None, asked_at, _next_step(), 0)
        return answers


def _may_change_unseen(key: str, now: Stamp) -> bool:
    """Most servers tell times in whole seconds, and many make their ETags of those. S3's follow the content."""
    return not key.startswith("s3://") and abs(time.time() - now.modified_ns / 1e9) < _CLOCK_ERROR_SECONDS


def _next_step() -> float:
    """By the monotonic clock, when the next second begins. A file with no stamp is judged by `as_it_was_read`,
    and only what is written from then on has a later time than its node's start."""
    now = time.time()
    return time.monotonic() + math.floor(now) + _STEP_SECONDS - now
