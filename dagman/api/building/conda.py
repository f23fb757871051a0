"""The node that builds a conda environment from its file, before the jobs that run in it."""

import os
import re
from contextlib import suppress

from dagman.api.building.builder import Builder
from dagman.api.building.options import ON_THIS_MACHINE, Paths, is_environment_file, paths_from
from dagman.api.nodes import After

_BUILD_ONLY = ["--build-only"]  # job/conda.bash takes this in the place of a program
_FILE_FOR_PIP = re.compile(
    r"""^\s*(?:-\s+)?["']?(?:-[rc]|--requirement|--constraint)[ \t=]*(?:file:)?([^\s"']+)""", re.MULTILINE
)


def with_environment(builder: Builder, conda: str, after: After, inputs: Paths) -> tuple[After, Paths]:
    """The parents and inputs of a node that runs in this environment.

    A job would build it too, but this machine is likelier to reach the internet, and no job waits for it in a slot.
    """
    if not is_environment_file(conda):
        return after, inputs
    name = builder.namer.stem(f"conda {conda}")
    files = _with_files_for_pip(builder.folder, conda)
    build = builder.nodes.get(name) or builder.add(
        _BUILD_ONLY, ON_THIS_MACHINE._replace(conda=conda), name, (), files, ()
    )
    build.inputs = paths_from(files)  # in a notebook, the file may have been edited since
    return [after, build], (*paths_from(inputs), *files)


def _with_files_for_pip(folder: str, environment: str) -> list[str]:
    """Such as the one of `- -r requirements.txt`, and those that it names in turn. job/conda.bash finds the same."""
    files = [environment]
    for path in files:
        with suppress(OSError), open(os.path.join(folder, path), errors="replace") as file:
            for name in _FILE_FOR_PIP.findall(file.read()):
                named = os.path.normpath(os.path.join(os.path.dirname(path), name))
                if named not in files and os.path.isfile(os.path.join(folder, named)):
                    files.append(named)
    return files
