"""The words and variables with which a job's program is started."""

from __future__ import annotations

from ..files.scratch import Scratch
from ..protocol import Shape
from ..system import processes
from . import program
from .containers import ContainerCommand, ContainerRun

_MARK = processes.MARK.encode()


def command_for(
    shape: Shape,
    words: list[str],
    folder: str,
    scratch: Scratch,
    share: program.HostShare,
    container: ContainerRun | None,
    mark: str,
) -> tuple[list[str], dict[bytes, bytes]]:
    """The variables of a plain job are kept with its scratch folder, for the next job of its shape."""
    if share.gpus or container:
        variables = {**program.environment_of(shape, scratch.path, share), processes.MARK: mark}
        if container:
            words, variables = container.wrap(
                ContainerCommand(words, variables), scratch.path, folder, share.gpus
            )
        return words, program.encoded({**variables, processes.MARK: mark})
    if not scratch.prepared or scratch.prepared[0] is not shape:
        scratch.prepared = shape, program.encoded(program.environment_of(shape, scratch.path, share))
    environment = scratch.prepared[1]
    environment[_MARK] = mark.encode()
    return words, environment
