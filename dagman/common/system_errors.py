"""Words for failures that are no fault of the user's input: the machine ran short, or the installation changed."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dagman.common.problems import DagmanError

_PROCESSES = (
    'no more processes or threads can be started. End some, or raise the limit that "ulimit -u" shows'
)
_THREADS = 'no more threads can be started. End some processes, or raise "ulimit -u" or "ulimit -v"'
_MEMORY = 'there is not enough memory. Free some, or raise the limit that "ulimit -v" shows'
_DESCRIPTORS = 'no more files can be opened. Raise the limit that "ulimit -n" shows'
_SHORTAGES = {
    errno.EAGAIN: _PROCESSES,
    errno.ENOMEM: _MEMORY,
    errno.EMFILE: _DESCRIPTORS,
    errno.ENFILE: "this machine has too many files open. Wait until it has fewer",
}
_CHANGED = (
    "the installation of dagman was upgraded or removed while this command ran. See that it is installed"
)


def _stamp_of_installation() -> tuple[int, int] | None:
    """An installer replaces every file of a package, so one stands for all."""
    try:
        status = os.stat(__file__)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns


_INSTALLED = _stamp_of_installation()


def installation_has_changed() -> bool:
    try:
        return _stamp_of_installation() != _INSTALLED
    except OSError as error:
        return error.errno == errno.ESTALE


def cause_of(error: BaseException) -> str | None:
    """The cause and its remedy, as sentences without the last stop. None for an error of another kind."""
    if isinstance(error, DagmanError):
        return None
    if isinstance(error, MemoryError):
        return _MEMORY
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return _SHORTAGES[error.errno]
    if isinstance(error, RuntimeError) and str(error).startswith("can't start new thread"):
        return _THREADS
    if isinstance(error, UnicodeEncodeError) and error.encoding == sys.getfilesystemencoding() != "utf-8":
        return f"this locale ({error.encoding}) cannot spell a name in the workflow. Set LC_ALL=C.UTF-8"
    # Modules of two versions can fail together in any way.
    if installation_has_changed():
        return _CHANGED
    if isinstance(error, ImportError):
        for number in (errno.EMFILE, errno.ENOMEM):  # the loader of a compiled module gives only words
            if os.strerror(number) in str(error):
                return _SHORTAGES[number]
        if "failed to map segment" in str(error):
            return _MEMORY
        return f"the installation of dagman lacks a part: {error}. Install dagman again"
    return None


@contextmanager
def explaining_failures(then: str) -> Iterator[None]:
    """Turn such failures into a `DagmanError`. `then` is the step that follows the remedy."""
    try:
        yield
    except Exception as error:
        if cause := cause_of(error):
            raise DagmanError(f"error: {cause}, then {then}") from error
        raise
