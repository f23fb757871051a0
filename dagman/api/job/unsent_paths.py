"""Makes a call fail when it looks for a path that is in the workflow's folder, but was not sent to its sandbox.

It travels inside the pack, and call.py runs it for the few calls that have such a path.
"""

import os
import sys
from typing import Any

# Audit events. To replace these functions would not do: Python 3.13's `glob` keeps those that it found at its import.
_LISTINGS = frozenset({"os.scandir", "os.listdir", "pathlib.Path.glob", "pathlib.Path.rglob"})


def refuse_looks_at(absent: set[str]) -> None:
    """`exists` and `glob` would give another answer than at home, and no error. A call may still make such a path."""
    stat, lstat = os.stat, os.lstat

    def check(given: Any) -> None:
        path = os.path.abspath(os.fsdecode(given))
        while path not in absent and path != os.path.dirname(path):
            path = os.path.dirname(path)
        if path in absent:
            try:
                lstat(path)
            except FileNotFoundError:
                name = os.path.relpath(path)
                raise RuntimeError(
                    f"{name} was not sent to this job, which does not share the workflow's folder. "
                    f'Give the node inputs="{name}", or outputs= for what it writes there.'
                ) from None

    def checked_stat(path: Any, **options: Any) -> Any:
        try:
            return stat(path, **options)
        except FileNotFoundError:
            caller = sys._getframe(1).f_back
            if not (caller and caller.f_code.co_name in ("makedirs", "resolve")):
                check(path)
            raise

    def checked_lstat(path: Any, **options: Any) -> Any:
        if sys._getframe(1).f_code.co_name == "lexists":  # as `glob` asks for a name without wildcards
            check(path)
        return lstat(path, **options)

    def check_listing(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _LISTINGS and isinstance(arguments[0], str | bytes | os.PathLike):
            check(arguments[0])

    os.stat, os.lstat = checked_stat, checked_lstat
    sys.addaudithook(check_listing)
