"""A run that fails under one manager is finished by the other, from the first one's rescue files."""

import getpass
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.backends.htcondor.pool import find_pool
from tests.conformance.runner import (
    POOL_SCRATCH,
    POOL_USER,
    Player,
    pool_player,
    run_script,
    sections,
    unpack,
)

# Four parts that do not wait for each other, in each of which one job fails. For a PARENT line with several on both
# sides DAGMan adds a hidden node, which its rescue files name: the first part fails below one, and the second above.
FILES = """
-- d.dag --
JOB P1 j.sub
JOB P2 j.sub
JOB C1 j.sub
JOB C2 j.sub
JOB Last j.sub
PARENT P1 P2 CHILD C1 C2
PARENT C1 C2 CHILD Last
RETRY P1 2 UNLESS-EXIT 9
RETRY Last 1

JOB Q1 j.sub
JOB Q2 j.sub
JOB D1 j.sub
JOB D2 j.sub
PARENT Q1 Q2 CHILD D1 D2

SPLICE L part.dag
SPLICE R part.dag
PARENT L CHILD R

JOB A j.sub
SUBDAG EXTERNAL S inner.dag
JOB B j.sub
PARENT A CHILD S
PARENT S CHILD B
-- part.dag --
JOB X j.sub
JOB Y j.sub
-- inner.dag --
JOB X j.sub
JOB Y j.sub
-- j.sub --
executable = j.sh
arguments = $(JOB)
queue
-- j.sh --
#!/bin/sh
echo "$1" >>ran
! grep -qxF "$1" broken
-- broken --
C2
Q2
R+Y
Y
"""
BEFORE = "P1 P2 C1 C2   Q1 Q2   L+X L+Y R+X R+Y   A X Y"
AFTER = "C2 Last   Q2 D1 D2   R+Y   Y B"


@pytest.fixture(scope="module")
def dagman():
    """The real DAGMan of the test bed. No other pool is ever used."""
    if os.geteuid() != 0 and getpass.getuser() != POOL_USER:
        pytest.skip(f"the HTCondor test bed takes jobs only from {POOL_USER}: run as root")
    pool = dict(zip(("CONDOR_CONFIG", "PATH"), find_pool() or (), strict=False))
    asking = "condor_q -allusers"
    if not pool or subprocess.run(asking, shell=True, env=os.environ | pool, capture_output=True).returncode:
        pytest.skip("no HTCondor pool: start one with `tests/testbed/htcondor start`")
    return pool_player()._replace(environment=pool)


@pytest.fixture
def top():
    with tempfile.TemporaryDirectory(dir=POOL_SCRATCH, ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


def submit(top, player, exits):
    """Submit d.dag, and give the nodes whose jobs ran."""
    outcome = run_script("submit d.dag", top, player)
    assert outcome.printed == f"exit {exits}\n", outcome.said()
    ran = top / "case" / "ran"
    nodes = sorted(ran.read_text().split())
    ran.unlink()
    return nodes


@pytest.mark.parametrize("first", ["dag", "condor_submit_dag"])
def test_the_other_manager_runs_only_what_is_left(dagman, top, first):
    starter, finisher = (Player(), dagman) if first == "dag" else (dagman, Player())
    unpack(sections(FILES), top / "case")
    assert submit(top, starter, exits=1) == sorted(BEFORE.split())
    (top / "case" / "broken").write_text("")
    assert submit(top, finisher, exits=0) == sorted(AFTER.split())
