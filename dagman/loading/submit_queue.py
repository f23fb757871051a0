"""The queue of condor_submit: one run that takes cluster after cluster, so that they share a pool and a manager.

Its file has a version, and then the id of a cluster on each line. Beside it, `ID.json` holds what condor_submit
read for that cluster. A graph cannot grow, so this one has `PLACES` nodes from the start. Those that no cluster has
taken yet count as done, and the run ends when the others have ended.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import refuse_newer
from dagman.common.whole_files import replace_file
from dagman.folder.permissions import PRIVATE
from dagman.graph.model import Dag, Graph
from dagman.graph.spec import NodeSpec, Tolerance
from dagman.job import Job
from dagman.language.submit import NodeContext
from dagman.language.submit.lone import QueuedJobs, jobs_of
from dagman.language.submit.queue.items import Items
from dagman.language.submit.queue.rows import ItemRow
from dagman.language.submit.syntax import Assignment

VERSION = 1
PLACES = 10_000
TAKEN = NodeSpec(tolerance=Tolerance(0, fail_fast=False))  # each job succeeds or fails on its own
_FREE = TAKEN._replace(done=True)


class StoredCluster(NamedTuple):
    """One cluster. The user may rewrite the submit file and its lists as soon as condor_submit returns."""

    cluster: int
    time: float
    folder: str
    file: str  # as it was named
    environment: Mapping[str, str]  # empty, unless the jobs read it
    queued: Sequence[QueuedJobs]

    def jobs(self, edits: Mapping[str, str]) -> list[Job]:
        seed, nothing = f"{self.time}", lambda _: None
        context = NodeContext(
            self.folder, self.cluster, {}, edits, nothing, self.environment, seed, self.time
        )
        return jobs_of(self.queued, self.file, context)


def submission_file(queue_file: str, cluster: int) -> str:
    return os.path.join(os.path.dirname(queue_file), f"{cluster}.json")


def cluster_of(submission_path: str) -> int:
    return int(os.path.basename(submission_path).removesuffix(".json"))


def write_submission(queue_file: str, submission: StoredCluster) -> None:
    text = json.dumps({"version": VERSION, **submission._asdict()})
    replace_file(submission_file(queue_file, submission.cluster), [text], durable=True, mode=PRIVATE)


def read_submission(path: str) -> StoredCluster:
    try:
        with open(path, "rb") as file:
            fields = json.load(file)
        refuse_newer("submission", fields.pop("version"), VERSION, Place(path))
        return StoredCluster(**{**fields, "queued": [_queued_jobs(*each) for each in fields["queued"]]})
    except (OSError, ValueError, KeyError, TypeError) as error:
        message = f"cannot read what condor_submit stored: {getattr(error, 'strerror', error)}"
        raise InvalidInput(Problem(message, Place(path), "Remove the jobs, and submit them again.")) from None


def _queued_jobs(assignments: Any, items: Any, place: Any) -> QueuedJobs:
    repeats, names, rows, *origin = items
    numbered = [(index, ItemRow(line, fields)) for index, (line, fields) in rows]
    return QueuedJobs(
        [Assignment(name, text, Place(*where)) for name, text, where in assignments],
        Items(repeats, tuple(names), numbered, *origin),
        Place(*place),
    )


def write_queue(queue_file: str, clusters: Iterable[int]) -> None:
    lines = [f"version {VERSION}\n", *(f"{cluster}\n" for cluster in clusters)]
    replace_file(queue_file, lines, durable=True, mode=PRIVATE)


def read_queue(queue_file: str) -> Dag:
    with open(queue_file) as file:
        _, version, *clusters = file.read().split()
    refuse_newer("queue", int(version), VERSION, Place(queue_file))
    free = PLACES - len(clusters)
    graph = Graph(lambda _: [])
    graph.names = [str(place) for place in range(PLACES)]
    graph.index = {name: node for node, name in enumerate(graph.names)}
    graph.specs = [TAKEN] * len(clusters) + [_FREE] * free
    graph.sources = [*(submission_file(queue_file, int(cluster)) for cluster in clusters), *[""] * free]
    graph.files = [(0, queue_file)]
    graph.lines.extend([0] * PLACES)
    return Dag((queue_file,), os.path.dirname(queue_file), graph, is_queue=True)
