"""A whole second batch system, made of four shell scripts, passes the contract on the batch core."""

import os

import pytest

from dagman.batch import (
    BatchBackend,
    BatchRequest,
    ClusterFacts,
    CommandFailure,
    Dialect,
    NodeConventions,
    QueueRow,
    QueueState,
)
from dagman.testing import BackendContract

# Each job is a file in $TOY_QUEUE, for as long as it runs. The file holds a process id, and the job's script.
PROGRAMS = {
    "toysub": """script=$1 log=$2; shift 2
        for index; do
          (TOY_JOB=$$.$index TOY_INDEX=$index bash "$script" >>"$log.$index.log" 2>&1 &
           echo "$! $script" >"$TOY_QUEUE/$$.$index"; exec >&-; wait; rm "$TOY_QUEUE/$$.$index") 2>&- &
        done | cat
        echo "$$"
        """,
    "toystat": 'cd "$TOY_QUEUE" && for job in $(ls); do read -r _ script <$job && echo "$job $script"; done; echo END',
    "toykill": 'signal=$1; shift; for job; do read -r pid _ <"$TOY_QUEUE/$job" && kill "$signal" "$pid"; done; true',
    "toyinfo": "echo playground",
}


class Toy(Dialect):
    node = NodeConventions("Toy", id_variable="TOY_JOB", index_variable="TOY_INDEX")
    programs = tuple(PROGRAMS)
    prefix = "toy_"

    def cluster_command(self):
        return ["toyinfo"]

    def cluster_in(self, answer):
        return None if answer.code else ClusterFacts(answer.output.strip(), array_size=5)

    def request(self, job, category):
        return BatchRequest((), ())

    def submit_command(self, submission):
        return ["toysub", submission.script, submission.log_stem, *map(str, submission.indexes)]

    def job_id_in(self, output):
        return output.strip() or None

    def failure_of(self, answer, array_size, has_like_jobs):
        return CommandFailure.UNSURE

    def queue_command(self, user_id, user_name):
        return ["toystat"]

    def rows_in(self, answer):
        if not answer.output.endswith("END\n"):
            return None
        jobs = (line.split(" ", 1) for line in answer.output.splitlines()[:-1])
        return [
            QueueRow(
                job,
                job,
                int(job.split(".")[1]),
                "running",
                batch=os.path.basename(script).removesuffix(".sh"),
            )
            for job, script in jobs
        ]

    def state_of(self, row):
        return QueueState.RUNNING

    def signal_command(self, ids):
        return ["toykill", "-TERM", *ids]

    def cancel_command(self, ids):
        return ["toykill", "-KILL", *ids]


class ToyBackend(BatchBackend):
    dialect = Toy


@pytest.fixture
def toy_system(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("toy")
    for name, text in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    (folder / "queue").mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("TOY_QUEUE", str(folder / "queue"))


class TestToyBackend(BackendContract):
    @pytest.fixture
    def make_backend(self, toy_system):
        return lambda context: ToyBackend(context._replace(settings={"poll_interval": 0.5}))
