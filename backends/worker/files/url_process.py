"""Asking dagman's own Python, which has Stork, for what needs a URL."""

from __future__ import annotations

import json
import os
import re
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from ..protocol import INPUT_TRANSFER, OUTPUT_TRANSFER, SERVER_IS_AWAY, Hold, Task
from .cache import CacheSettings, CacheSource

_GLANCE_SECONDS = 0.2


class StorkFailed(Exception):
    """With the last line that its process wrote."""


class StorkProcess(NamedTuple):
    """Each request starts one. Stork's watchdog ends it if a server falls silent."""

    python: str
    site_folder: str
    meanwhile: Callable[[], object] | None = None  # is called again and again while it runs, and may raise
    has_own_session: bool = False  # so that a Ctrl-C for the caller does not reach it

    def ask(self, *request: Any) -> Any:
        """`stork.job_requests` among the backends answers."""
        answer = self.run(["dagman._backends.stork.job_requests"], request)
        return json.loads(answer.splitlines()[-1])  # a plug-in may have printed before it

    def run(self, words: list[str], request: Any) -> bytes:
        """`words` are a module and its arguments."""
        import subprocess

        with subprocess.Popen(
            [self.python, "-m", *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self.site_folder if os.path.isdir(self.site_folder) else "/",
            env={**os.environ, "PYTHONSAFEPATH": "1"},  # no file of the user's may pass for a module
            start_new_session=self.has_own_session,
        ) as process:
            assert process.stdin
            try:
                # Once `communicate` has timed out, it sends no more of its input.
                with suppress(BrokenPipeError):
                    process.stdin.write(json.dumps(request).encode())
                while True:
                    with suppress(subprocess.TimeoutExpired):
                        answer, errors = process.communicate(
                            None, _GLANCE_SECONDS if self.meanwhile else None
                        )
                        break
                    if self.meanwhile:
                        self.meanwhile()
            finally:
                process.terminate()  # if this work is given up, so that it removes its partial files
        if not process.returncode:
            return answer
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        if re.search(r"No module named '?(stork|dagman)\b", cause):
            advice = "Install the manager's version there."
            cause = f"a URL needs dagman on this host, and {self.python} cannot import it. {advice}"
        raise StorkFailed(cause or f"the transfer ended with status {process.returncode}")


class UrlInputs(NamedTuple):
    cacheable: dict[str, CacheSource]
    link_facts: dict[str, list[Any]]  # Stork's `LinkFacts`, by URL


class UrlProcess(NamedTuple):
    """A task's requests. Each method starts one process, and raises Hold."""

    python: str
    task: Task

    def upload(self, pairs: Sequence[tuple[str, str]]) -> None:
        run_folder = os.path.dirname(self.task.shape.claims_folder)
        with _holding(OUTPUT_TRANSFER):
            self._process.run(["stork.fetch", run_folder and os.path.join(run_folder, "uploads")], pairs)

    def download(
        self, pairs: Sequence[tuple[str, str]], cache: CacheSettings, will_be_sent: bool
    ) -> UrlInputs:
        """Its `cacheable` files are by path."""
        return self._ask_for_inputs("download", pairs, cache, will_be_sent)

    def sources(self, urls: Sequence[str]) -> UrlInputs:
        """What those of these URLs that are single files, and may be cached, are at this moment. All by URL."""
        return self._ask_for_inputs("sources", urls)

    def save_checkpoint(self, files: Sequence[tuple[str, str]], work: str) -> None:
        """`files` has the path and the name of each file and folder. `work` is a free name for a folder."""
        if passing_fault := self._ask(OUTPUT_TRANSFER, "save", self._checkpoints, work, files):
            raise Hold(OUTPUT_TRANSFER, passing_fault, SERVER_IS_AWAY)

    def restore_checkpoint(self, folder: str, work: str) -> list[str] | None:
        """Returns the names in it, or None if the job has none."""
        names: list[str] | None = self._ask(INPUT_TRANSFER, "restore", self._checkpoints, work, folder)
        return names

    def remove_checkpoint(self) -> str:
        """Returns a notice if that failed, which is no reason to give up the job's result."""
        try:
            self._ask(OUTPUT_TRANSFER, "remove", self._checkpoints)
        except Hold as hold:
            return str(hold.args[1])
        return ""

    @property
    def _checkpoints(self) -> tuple[str | None, str, str]:
        shape = self.task.shape
        return shape.checkpoint_destination, shape.folder, os.path.basename(self.task.checkpoints or "")

    def _ask_for_inputs(self, *request: Any) -> UrlInputs:
        sources, link_facts = self._ask(INPUT_TRANSFER, *request)
        return UrlInputs({name: CacheSource(*source) for name, source in sources.items()}, link_facts)

    def _ask(self, hold_code: int, *request: Any) -> Any:
        with _holding(hold_code):
            return self._process.ask(*request)

    @property
    def _process(self) -> StorkProcess:
        return StorkProcess(self.python, self.task.shape.site_folder)


@contextmanager
def _holding(code: int) -> Iterator[None]:
    try:
        yield
    except StorkFailed as failure:
        raise Hold(code, str(failure), 1) from None
