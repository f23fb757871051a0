"""Whole runs of `dag` on the pool, and the commands that steer them."""

import json
import subprocess

import pytest

from tests.conformance.runner import sections, unpack
from tests.examples import run_example
from tests.stork.servers import storage  # noqa: F401
from tests.waiting import until

GATED = """
-- d.dag --
JOB A j.sub
-- j.sub --
executable = j.sh
arguments = first
queue
-- j.sh --
#!/bin/sh
echo "$1" >>ran
until [ -e gate ]; do sleep 0.1; done
"""
LACKS_INPUT = """
-- d.dag --
JOB A j.sub
JOB Other wait.sub
-- j.sub --
executable = /bin/cat
arguments = data
output = out
should_transfer_files = YES
transfer_input_files = data
queue
-- wait.sub --
universe = local
executable = /bin/sh
arguments = "-c 'until [ -s out ]; do sleep 0.1; done'"
queue
"""


class Run:
    def __init__(self, folder, tools):
        self.folder, self.tools, self.manager = folder, tools, None

    def start(self, files=""):
        unpack(sections(files), self.folder)
        with open(self.folder / "said", "a") as said:
            command = ["dag", "submit", "--backend", "htcondor", "d.dag"]
            self.manager = subprocess.Popen(command, cwd=self.folder, stdout=said, stderr=said)

    def dag(self, *words):
        return subprocess.run(["dag", *words], cwd=self.folder, capture_output=True, text=True)

    def steer(self, *words):
        done = self.dag(words[0], "d.dag", *words[1:])
        assert done.returncode == 0, done.stderr

    def held_because(self):
        if not any(line.startswith("held") for line in self.lines("said")):
            return None  # asking is costly
        groups = json.loads(self.dag("status", "--json").stdout or "{}").get("groups", [])
        return next((group["reason"] for group in groups if group["state"] == "held"), None)

    def in_queue(self, *attributes):
        return self.tools.run("condor_q", "-constraint", f'Iwd == "{self.folder}"', "-af", *attributes)

    def lines(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    def exit_code(self):
        return self.manager.wait(120)


@pytest.fixture
def run(folder, tools):
    run = Run(folder, tools)
    yield run
    if run.manager and run.manager.poll() is None:
        run.dag("stop")
        run.exit_code()


def test_the_example(folder):
    run_example("htcondor", folder)
    assert (folder / "ranking.txt").read_text() == "8 the\n6 job\n4 a\n"


def test_each_job_of_a_lone_file_is_judged_by_its_own_proc_id(run):
    (run.folder / "j.sub").write_text("shell = touch ran.$(Process)\nnoop_job = ProcId == 1\nqueue 3\n")
    done = run.dag("submit", "--backend", "htcondor", "j.sub")
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(each.name for each in run.folder.glob("ran.*")) == ["ran.0", "ran.2"]


def test_a_node_that_condor_submit_refuses_is_not_retried(run):
    job = "JOB A {\nexecutable = /bin/true\ninitialdir = nowhere\n}\nRETRY A 2\n"
    run.start(
        f'-- d.dag --\n{job}SCRIPT POST A post.sh $RETURN $RETRY\n-- post.sh --\n#!/bin/sh\necho "$*" >>ran; false\n'
    )
    assert (run.exit_code(), run.lines("ran")) == (1, ["-1001 2"])


def test_the_stand_ins_wait_for_what_the_pool_does(run):
    (run.folder / "j.sub").write_text("shell = sleep 2; touch ran\nlog = j.log\nqueue\n")
    script = """
        dag stand-ins bin >&2; PATH=$PWD/bin:$PATH
        unset XDG_STATE_HOME  # so that the queue is in the home folder, which the pool can write in
        condor_submit -disable initialdir=nowhere j.sub >&2; echo refused $?
        id=$(condor_submit -terse j.sub | cut -d. -f1); grep -c 'Job submitted' j.log
        condor_wait j.log $id; ls ran
    """
    (run.folder / "dagman.toml").write_text('backend = "htcondor"\n')
    done = subprocess.run(["sh", "-c", script], cwd=run.folder, capture_output=True, text=True)
    assert done.stdout == "refused 1\n1\nAll jobs done.\nran\n", done.stderr
    assert "condor_submit refused it" in done.stderr


def test_a_servers_file_is_kept_before_htcondor_uploads_over_it_unless_the_workflow_made_it(run, storage):  # noqa: F811
    store = storage.store("dav")
    for name in ("named/a", "named/other", "any/a"):
        store.put(name, b"theirs")
    job = "JOB {0} {{\nshell = echo $(Cluster) >a\nshould_transfer_files = YES\noutput_destination = {1}\n{2}\n}}\n"
    lines = (
        job.format("A", store.url("named"), "transfer_output_files = a"),
        job.format("B", store.url("any"), ""),
    )
    (run.folder / "d.dag").write_text("".join(lines))
    for _ in range(2):
        done = run.dag("submit", "--backend", "htcondor", "-force", "d.dag")
        assert done.returncode == 0, done.stdout + done.stderr
    kept = [
        (each.parent.name, each.read_text())
        for each in run.folder.glob("d.files/kept/**/*")
        if each.is_file()
    ]
    assert sorted(kept) == [("any", "theirs"), ("named", "theirs")]
    assert b"theirs" not in (store.get("named/a"), store.get("any/a"))


def test_hold_release_and_a_killed_manager_leave_it_the_same_job(run):
    run.start(GATED)
    until(lambda: run.lines("ran"))
    job = run.in_queue("ClusterId", "JobBatchName", "DAGNodeName")
    assert job.split()[1:] == ["d.dag", "A"]
    run.steer("hold", "A")
    until(lambda: '"e":"HeldThere"' in (run.folder / "d.dag.run/journal").read_text(), "the pool confirms it")
    until(lambda: run.in_queue("JobStatus", "HoldReasonCode") == "5 1")
    until(lambda: "0 of 1 done: 1 held" in run.dag("status").stdout)
    run.steer("release", "A")
    until(lambda: len(run.lines("ran")) == 2)
    run.manager.kill()
    run.exit_code()
    assert run.in_queue("ClusterId") == job.split()[0]
    run.start()
    (run.folder / "gate").touch()
    assert run.exit_code() == 0
    assert (run.lines("ran"), run.tools.calls("condor_submit")) == (["first", "first"], 1)
    assert not (run.folder / "d.dag.run" / "htcondor").exists()


def test_commands_and_universes_that_only_htcondor_knows_reach_it(run):
    description = "universe = grid\ngrid_resource = batch slurm\nconcurrency_limits = db\nhold = true\nqueue"
    run.start(LACKS_INPUT.replace("queue", description, 1))
    assert "submitted on hold" in until(run.held_because)
    assert run.in_queue("JobUniverse", "GridResource", "ConcurrencyLimits") == "9 batch slurm db"
    assert not any("warning" in line for line in run.lines("said"))


def test_stop_removes_the_jobs(run):
    run.start(GATED)
    until(lambda: run.lines("ran"))
    run.steer("stop")
    assert run.exit_code() == 1
    until(lambda: not run.in_queue("ClusterId"))
    assert (run.folder / "d.dag.rescue001").exists()


def test_a_hold_shows_with_its_reason_and_an_edit_reaches_the_job(run):
    run.start(LACKS_INPUT)
    assert "data" in until(run.held_because)
    (run.folder / "other").write_text("mended\n")
    run.steer("edit", "--reason", "13", "transfer_input_files=other", "args=other")
    run.steer("release", "A")
    assert run.exit_code() == 0
    assert run.lines("out") == ["mended"]


def test_a_release_takes_up_the_edited_submit_file(run):
    run.start(LACKS_INPUT)
    until(lambda: any(line.startswith("held") for line in run.lines("said")))
    (run.folder / "other").write_text("mended")
    (run.folder / "j.sub").write_text((run.folder / "j.sub").read_text().replace("data", "other"))
    run.steer("release", "A")
    assert (run.exit_code(), run.lines("out")) == (0, ["mended"])


def test_a_hold_that_nothing_will_clear_ends_a_run_in_the_foreground(run):
    run.start(LACKS_INPUT.replace("JOB Other wait.sub\n", ""))
    assert run.exit_code() == 1
    assert any("Transfer input files failure" in line for line in run.lines("said"))
    until(lambda: not run.in_queue("ClusterId"))
