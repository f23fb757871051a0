"""Makes a call fail when it looks for a path that is in the workflow's folder, but was not sent to its sandbox.

It travels inside the pack, and call.py runs it for the few calls that have such a path.
"""

import os
import sys
from collections.abc import Callable
from typing import Any


def refuse_looks_at(absent: set[str]) -> None:
    """`exists` and `glob` would give another answer than at home, and no error. A call may still make such a path."""
    lstat = os.lstat

    def check(path: str) -> None:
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

    def guarded(look: Callable[..., Any]) -> Callable[..., Any]:
        def looking(path: Any = ".", **options: Any) -> Any:
            try:
                return look(path, **options)
            except FileNotFoundError:
                caller = sys._getframe(1).f_back
                if not (caller and caller.f_code.co_name in ("makedirs", "resolve")):
                    check(os.path.abspath(os.fsdecode(path)))
                raise

        return looking

    for name in ("stat", "scandir", "listdir"):
        setattr(os, name, guarded(getattr(os, name)))
