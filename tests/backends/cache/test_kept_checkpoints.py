"""Which checkpoint a job goes on from in a later run."""

import os

import pytest

from dagman.backend import Checkpointed, Notice
from dagman.folder.layout import RunFolder
from dagman.journal.file import records_since
from dagman.journal.private import reveal
from dagman.run.manager import StopRequests
from dagman.run.steering.inbox import Command, Selection
from dagman.run.submit import run_dag
from dagman.run.unattended import steer_unattended
from tests.results.conftest import lab  # noqa: F401
from tests.results.lab import Listener

# Each run gets one step further, and is then held for want of an output, unless `last` is there.
STEPPING = """#!/bin/sh
if [ "$(tail -n 1 state 2>/dev/null)" != "$(cat FOLDER/run)" ]; then cat FOLDER/run | tee -a state; exit 85; fi
cp state FOLDER/found
[ ! -e FOLDER/fails ] || exit 1
while [ -e FOLDER/waits ]; do sleep 0.05; done
[ ! -e FOLDER/last ] || cp state result
"""
SUBMIT_FILE = """executable = step.sh
arguments = one
output = out
should_transfer_files = YES
transfer_input_files = data
transfer_output_files = result
checkpoint_exit_code = 85
transfer_checkpoint_files = state
request_memory = 10
queue
"""


@pytest.fixture
def steps(lab):  # noqa: F811
    """Runs the DAG once more, and returns the numbers of the runs that the job's state has come from."""
    lab.write("step.sh", STEPPING.replace("FOLDER", str(lab.folder)))
    lab.write("a.sub", SUBMIT_FILE)
    lab.write("data", "old")
    lab.write("d.dag", "JOB A a.sub\n")
    lab.write("run", "0\n")

    def run(**options):
        lab.write("run", f"{int(lab.read('run')) + 1}\n")
        lab.submit(**options)
        return "".join(lab.read("found").split())

    return run


def notices(lab):  # noqa: F811
    journal = str(lab.folder / "d.dag.run/journal")
    return [reveal(fact, journal).text for _, fact in records_since(journal, Notice, 0)]


def stop_at_checkpoint(lab):  # noqa: F811
    lab.write("waits")
    listener, stops = Listener(None), StopRequests()
    listener.noted = lambda fact, _: type(fact) is Checkpointed and stops.add("interrupt")
    assert run_dag(lab.options(), str(lab.folder), listener, stops)["exit_code"] == 1
    lab.remove("waits")


def checkpoints(lab):  # noqa: F811
    return [*lab.folder.glob("d.dag.run/*/checkpoints/*"), *lab.folder.glob("saved/*")]


@pytest.mark.parametrize("place", ["", "checkpoint_destination = saved\n"], ids=["run folder", "destination"])
def test_a_stopped_or_held_job_goes_on_in_the_next_run(lab, steps, place):  # noqa: F811
    lab.edit("a.sub", "queue", f"{place}queue")
    stop_at_checkpoint(lab)
    lab.write("data", "old")
    lab.edit("a.sub", "request_memory = 10", "request_memory = 20")
    assert steps() == "01" and lab.code == 1 and "A goes on from" in notices(lab)[-1]
    assert len(checkpoints(lab)) == 1
    lab.write("last")
    assert steps() == "012" and lab.code == 0
    assert lab.read("out").split() == ["0", "1", "2"]
    assert not checkpoints(lab)


def test_it_starts_afresh_and_says_why_once_anything_that_it_was_made_from_has_changed(lab, steps):  # noqa: F811
    def swap_input():
        then = os.stat(lab.folder / "data")
        lab.write("data", "new")
        os.utime(lab.folder / "data", ns=(then.st_atime_ns, then.st_mtime_ns))

    steps()
    for edit, why in [
        (swap_input, "its input data changed"),
        (lambda: lab.edit("step.sh", "\nif", "\n\nif"), "its program step.sh changed"),
        (
            lambda: lab.edit("a.sub", "= one", "= two"),
            "its command, environment or list of inputs has changed",
        ),
        (lambda: lab.edit("d.dag", "\n", "\nJOB P {\nshell = true\n}\nPARENT P CHILD A\n"), "P ran again"),
    ]:
        edit()
        assert steps() == lab.read("run").strip()
        assert f"A starts afresh, and not from its checkpoint: {why}." in notices(lab)
        assert len(checkpoints(lab)) == 1
    assert steps() == "56"


def test_a_checkpoint_outlasts_runs_that_do_not_reach_its_job_but_not_force_or_a_failure(lab, steps):  # noqa: F811
    def before_it(script, **options):
        lab.write("d.dag", f"JOB A a.sub\nSCRIPT PRE A /bin/{script}\n")
        return steps(**options)

    steps()
    before_it("false")
    assert before_it("true") == "13"
    before_it("false", force=True)
    assert not checkpoints(lab)
    lab.write("d.dag", "JOB A a.sub\n")
    assert steps() == "5"
    assert steps(force=True) == "6"
    lab.write("fails")
    assert steps() == "67" and not checkpoints(lab)


def test_dag_rerun_makes_a_stopped_job_start_afresh(lab, steps):  # noqa: F811
    stop_at_checkpoint(lab)
    command = Command("rerun", selection=Selection(["A"]))
    assert steer_unattended(RunFolder(str(lab.folder / "d.dag")), command).nodes == ["A"]
    assert steps() == "1"


def test_that_of_a_node_which_is_gone_is_removed_when_all_is_done(lab, steps):  # noqa: F811
    steps()
    lab.write("d.dag", "JOB B {\nshell = true\n}\n")
    steps()
    assert lab.code == 0 and not checkpoints(lab)
