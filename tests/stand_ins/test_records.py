"""condor_q follows a journal without the engine, and must agree with it after every record."""

import random

import pytest

from dagman.backend import Ended, Interrupted, Stopped
from dagman.engine import facts
from dagman.engine.state.dag import HELD, REMOVED
from dagman.folder.layout import RunFolder
from dagman.folder.register import RegisteredRun
from dagman.job import Job, Policy
from dagman.journal.records import encode
from dagman.stand_ins.jobs.records import RunRecord
from tests.engine.simulation import Simulation

PLAIN = Job("/bin/true", (), "/")
RETRIED = Job("/bin/true", (), "/", policy=Policy(), attributes={"OnExitRemove": "ExitCode == 0"})


def unfinished(run):
    return [job for cluster in run.engine.jobs.clusters.values() for job in cluster.jobs if not job.finished]


def disturb(run, draw):
    job = draw.choice(unfinished(run))
    if draw.random() < 0.3 and not job.removal:
        flip = (
            facts.JobReleased(*job.stamp(0), "")
            if job.status == HELD
            else facts.JobHeld(*job.stamp(0), 1, "")
        )
        run.record(draw.choice([flip, flip, facts.JobRemoved(*job.stamp(0), "")]))
    elif job.tag in run.queued:
        run.start(job.tag)
    elif tag := job.tag:
        ends = [Ended(0, tag, 0), Ended(0, tag, 1), Interrupted(0, tag, "evicted"), Stopped(0, tag, 6, "")]
        run.end(tag, draw.choice(ends))


@pytest.mark.parametrize("seed", range(10))
def test_it_has_the_jobs_and_states_of_the_engine(tmp_path, seed):
    text = "JOB A a\nJOB B b\nRETRY ALL_NODES 2\n"
    run, draw = Simulation(tmp_path, text, jobs={"A": [PLAIN] * 3, "B": [RETRIED] * 3}), random.Random(seed)
    (tmp_path / "d.dag.run").mkdir()
    entry = RegisteredRun("", RunFolder(str(tmp_path / "d.dag")), 0)
    for _ in range(100):
        if not run.step() and unfinished(run):
            disturb(run, draw)
        (tmp_path / "d.dag.run/journal").write_bytes(
            b"".join(map(encode, run.journal)) + b'{"e":"Ended","time":'
        )
        listed = {(job.cluster, job.process): job.status for job in RunRecord(entry).jobs}
        assert listed == {job.stamp(0)[1:]: REMOVED if job.removal else job.status for job in unfinished(run)}
