"""The sub-DAG of `expand`, which a job writes while the run goes on."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dagman.api.nodes import Node
from dagman.api.writing.paths import WorkflowPaths

_VARIABLE = "_DAGMAN_EXPANSION"


class Surroundings(NamedTuple):
    """What the job must know of the outer workflow. That is settled only when the outer workflow is written."""

    stem: str  # of the inner workflow's files
    python: str | None
    limits: Mapping[str, int]
    shared_generators: Sequence[str]  # the states of the random generators that other calls get too

    @classmethod
    def of_this_job(cls) -> "Surroundings | None":
        """None unless this process is the job of `expand`."""
        return cls(*json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None


def writer_as_job(
    writer: Node,
    paths: WorkflowPaths,
    python: str | None,
    limits: Mapping[str, int],
    shared_generators: Sequence[str],
) -> Node:
    """A copy of the node, with its `Surroundings` in its environment and the inner DAG file as its output."""
    inner, job = paths.inner(writer), copy.copy(writer)
    variable = _VARIABLE, json.dumps(Surroundings(inner.stem, python, limits, shared_generators))
    job.settings = writer.settings._replace(environment=(variable,))
    job.outputs = (inner.dag,)
    return job
