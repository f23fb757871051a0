"""Where text comes from: files, inline descriptions and programs."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.graph.spec import Inline
from dagman.language.submit import limits
from dagman.language.submit.cache import remember
from dagman.language.submit.syntax import Description
from dagman.language.text import open_text, shown

# How long a file must keep its times before a change is sure to alter them.
_FINE_TICK_SECONDS = 0.05
_COARSE_TICK_SECONDS = 2.5
_USUAL_SIZE = 65_536

_Signature = tuple[int, int, int, int]


class MissingFile(InvalidInput):
    """A description reads a file that is not there, as by `include` or `queue ... from`."""


class _ParsedFile(NamedTuple):
    path: str
    signature: _Signature
    # When the signature can be trusted, by our own clock since a file server's may differ; None once it is.
    settles_at: float | None
    description: Description


class Sources:
    """Parses a text once, and notices when its file changes."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, str], _ParsedFile] = {}
        self._texts: dict[Inline, Description] = {}

    def parse(self, source: Inline) -> Description:
        return self._texts.get(source) or remember(self._texts, source, Description(*source))

    def load(self, name: str, folder: str, asker: Place | None = None) -> Description:
        known = self._files.get((name, folder))
        path = known.path if known else os.path.join(folder, name)
        try:
            status = os.stat(path)
        except (OSError, ValueError) as error:
            raise _unreadable(path, error, asker) from None
        signature = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
        settles_at: float | None
        if known and known.signature == signature:
            if known.settles_at is None:
                return known.description
            settles_at = known.settles_at if time.monotonic() < known.settles_at else None
        else:
            is_fine = status.st_ctime_ns % 1_000_000_000
            settles_at = time.monotonic() + (_FINE_TICK_SECONDS if is_fine else _COARSE_TICK_SECONDS)
        description = self.parse(Inline(read_text(path, asker), shown(path), 1))
        remember(self._files, (name, folder), _ParsedFile(path, signature, settles_at, description))
        return description


def read_text(path: str, asker: Place | None) -> str:
    """The text of a file. `asker` is the line that names it."""
    try:
        with open_text(path) as file:
            # Asking for the whole limit at once would allocate it, even for a small file.
            text = file.read(_USUAL_SIZE)
            if len(text) == _USUAL_SIZE:
                text += file.read(limits.FILE_CHARACTERS)
    except (OSError, ValueError) as error:
        raise _unreadable(path, error, asker) from None
    return _checked(text, shown(path))


def run_program(words: list[str], folder: str, environment: Mapping[str, str], asker: Place) -> str:
    """What a program prints."""
    import signal
    import subprocess
    import threading

    def failure(what: str) -> InvalidInput:
        hint = f"Try the command by hand in {folder}."
        return InvalidInput(Problem(f'the program "{words[0]}" {what}', asker, hint))

    def kill() -> None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)

    try:
        process = subprocess.Popen(
            words,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
            encoding="utf-8-sig",
            errors="surrogateescape",
        )
    except (OSError, ValueError) as error:
        raise failure(f"cannot start: {_cause(error)}") from None
    deadline = time.monotonic() + limits.PROGRAM_SECONDS
    timer = threading.Timer(limits.PROGRAM_SECONDS, kill)
    timer.start()
    with process:
        assert process.stdout
        try:
            text = _checked(process.stdout.read(limits.FILE_CHARACTERS + 1), f"the output of {words[0]}")
            process.wait()
        finally:
            timer.cancel()
            if process.returncode is None:
                kill()
    if time.monotonic() >= deadline:
        raise failure(f"did not end within {limits.PROGRAM_SECONDS} seconds")
    if code := process.returncode:
        raise failure(f"exited with code {code}" if code > 0 else f"was killed by signal {-code}")
    return text


def _checked(text: str, name: str) -> str:
    if (position := text.find("\0")) >= 0:
        place = Place(name, text.count("\n", 0, position) + 1)
        message = "this is not plain text: it is binary, or was saved as UTF-16"
        raise InvalidInput(Problem(message, place, "Check the name, or save the file as UTF-8."))
    if len(text) > limits.FILE_CHARACTERS or text.count("\n") > limits.LINES:
        message = f"this is longer than {limits.FILE_CHARACTERS:,} characters or {limits.LINES:,} lines"
        raise InvalidInput(Problem(message, Place(name), "Check the name, or share the work among nodes."))
    return text


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _unreadable(path: str, error: Exception, asker: Place | None) -> InvalidInput:
    hint = "Check the name. A relative one starts from the node's folder."
    if asker:
        kind = MissingFile if isinstance(error, FileNotFoundError) else InvalidInput
        return kind(Problem(f"cannot read {shown(path)[:300]}: {_cause(error)}", asker, hint))
    return InvalidInput(Problem(f"cannot read the submit file: {_cause(error)}", Place(shown(path)), hint))
