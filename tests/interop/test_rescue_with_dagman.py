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

JOB = """
-- j.sub --
executable = j.sh
arguments = $(JOB)
queue
-- j.sh --
#!/bin/sh
echo "$1" >>ran
[ ! -e "fail.$1" ]
"""

# For a PARENT line with several on both sides DAGMan adds a hidden node, which its rescue files name.
MANY_TO_MANY = """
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
"""

SPLICES = """
-- d.dag --
SPLICE L part.dag
SPLICE R part.dag
PARENT L CHILD R
-- part.dag --
JOB X j.sub
JOB Y j.sub
"""

SUBDAG = """
-- d.dag --
JOB A j.sub
SUBDAG EXTERNAL S inner.dag
JOB B j.sub
PARENT A CHILD S
PARENT S CHILD B
-- inner.dag --
JOB X j.sub
JOB Y j.sub
"""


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
@pytest.mark.parametrize(
    ("files", "broken", "before", "after"),
    [
        pytest.param(MANY_TO_MANY, "C2", "C1 C2 P1 P2", "C2 Last", id="below-a-join"),
        pytest.param(MANY_TO_MANY, "P2", "P1 P2", "C1 C2 Last P2", id="above-a-join"),
        pytest.param(SPLICES, "R+Y", "L+X L+Y R+X R+Y", "R+Y", id="splices"),
        pytest.param(SUBDAG, "Y", "A X Y", "B Y", id="subdag"),
    ],
)
def test_the_other_manager_runs_only_what_is_left(dagman, top, first, files, broken, before, after):
    starter, finisher = (Player(), dagman) if first == "dag" else (dagman, Player())
    unpack(sections(files) | sections(JOB), top / "case")
    fault = top / "case" / f"fail.{broken}"
    fault.touch()
    assert submit(top, starter, exits=1) == before.split()
    fault.unlink()
    assert submit(top, finisher, exits=0) == after.split()
