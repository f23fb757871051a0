"""Errors that point at the user's line."""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType

from dagman.common.problems import InvalidInput, Place, Problem, nearest
from dagman.common.system_errors import explaining_failures
from dagman.folder.layout import shown

OUR_FOLDER = os.path.dirname(__file__) + os.sep
_NOT_THE_USERS = (OUR_FOLDER, contextlib.__file__)  # whose frames stand between those of our context managers


def users_frame() -> FrameType:
    """The innermost frame outside this package."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_NOT_THE_USERS) and frame.f_back:
        frame = frame.f_back
    return frame


def place_at(file: str, line: int) -> Place:
    text = linecache.getline(file, line).strip()
    return Place(shown(file) if os.path.isabs(file) else file, line, text=text)


def refusal(message: str, hint: str = "") -> InvalidInput:
    """An error about the call that is being made."""
    frame = users_frame()
    return InvalidInput(Problem(message, place_at(frame.f_code.co_filename, frame.f_lineno), hint))


def refuse_unknown(given: Mapping[str, object], known: frozenset[str], what: str) -> None:
    for name in given.keys() - known:
        guess = nearest(name, known)
        hint = f"Did you mean {guess}?" if guess else f"There are: {', '.join(sorted(known))}."
        raise refusal(f'there is no {what} "{name}"', hint)


@contextlib.contextmanager
def explaining_folder_errors(folder: str) -> Iterator[None]:
    try:
        with explaining_failures("run the workflow again."):
            yield
    except OSError as error:
        hint = "A workflow keeps its files in its folder, which must be writable and have room."
        raise InvalidInput(
            Problem(str(error.strerror or error), Place(shown(error.filename or folder)), hint)
        ) from error
