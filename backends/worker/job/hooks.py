"""The programs of +PreCmd and +PostCmd, which run where the job does, but outside its container."""

from __future__ import annotations

import os

from ..protocol import POST_CMD, PRE_CMD, Hold, Hook, Shape
from ..system import processes
from . import program
from .shortages import may_pass


def start(hook: Hook, shape: Shape, scratch: str, share: program.HostShare, mark: str) -> int:
    """As under HTCondor, it gets neither the job's environment nor its streams."""
    folder = scratch if shape.sandbox else shape.folder
    program.enter(folder)
    path = os.path.join(folder, hook.program)
    variables = program.environment_of(shape._replace(environment=dict(hook.environment)), scratch, share)
    try:
        return program.spawn(
            [path, *hook.arguments], program.encoded({**variables, processes.MARK: mark}), {}
        )
    except OSError as error:
        if may_pass(error):
            raise
        code, reason, subcode = program.start_fault(path, error).args
        if shape.sandbox and not os.path.isabs(hook.program) and not os.path.exists(path):
            reason = f"{hook.program} is not in the sandbox. Add it to transfer_input_files."
        raise Hold(code, f"+{hook.when}Cmd: {reason}", subcode) from None


def fault(hook: Hook, code: int) -> Hold | None:
    """Why the job is held, now that its hook has ended with this code."""
    if hook.success in (None, code):
        return None
    ended = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
    reason = f"its +{hook.when}Cmd {hook.program} {ended}. Mend it, or change +Success{hook.when}ExitCode."
    return Hold(PRE_CMD if hook.when == "Pre" else POST_CMD, reason)
