"""The node that builds a conda environment from its file, before the jobs that run in it."""

from dagman.api.building.builder import Builder
from dagman.api.building.options import ON_THIS_MACHINE, Paths, is_environment_file, paths_from
from dagman.api.nodes import After

_BUILD_ONLY = ["--build-only"]  # job/conda.bash takes this in the place of a program


def with_environment(builder: Builder, conda: str, after: After, inputs: Paths) -> tuple[After, Paths]:
    """The parents and inputs of a node that runs in this environment.

    A job would build it too, but this machine is likelier to reach the internet, and no job waits for it in a slot.
    """
    if not is_environment_file(conda):
        return after, inputs
    name = builder.namer.stem(f"conda {conda}")
    build = builder.nodes.get(name) or builder.add(
        _BUILD_ONLY, ON_THIS_MACHINE._replace(conda=conda), name, (), conda, ()
    )
    return [after, build], (*paths_from(inputs), conda)
