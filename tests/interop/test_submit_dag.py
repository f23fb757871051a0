"""Users' tools submit through the stand-in for condor_submit_dag, and read the files that its run writes."""

import os
import re
import signal
import subprocess
import sys

import pytest

from dagman.condor.stand_in_scripts import write_stand_ins
from dagman.folder.layout import RunFolder
from dagman.folder.lock import holder_of
from dagman.stand_ins.main import run
from tests.run.conftest import project  # noqa: F401
from tests.waiting import processes_in, until

pytestmark = pytest.mark.filterwarnings("ignore:.*CONDOR_CONFIG.*")


@pytest.fixture
def here(project, tmp_path_factory, monkeypatch):  # noqa: F811
    folder = tmp_path_factory.mktemp("stand-ins")
    write_stand_ins(str(folder))
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.chdir(project.folder)
    yield project
    project.open("all")
    until(lambda: not processes_in(project.folder), "the run has ended")


def printed(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_pycondor_submits_and_its_monitor_sees_the_end(here):
    pycondor = pytest.importorskip("pycondor")
    dag = pycondor.Dagman("d", submit="submit")
    first, second, third = (
        pycondor.Job(name, str(here.folder / "gate.sh"), arguments=name, submit="submit", dag=dag)
        for name in "ABC"
    )
    second.add_parent(first)
    third.add_parent(second)
    here.write("B.fails")
    dag.build_submit(fancyname=False)
    here.open("all")
    shown = printed(
        os.path.join(os.path.dirname(sys.executable), "pycondor"), "monitor", "-t", "0.1", dag.submit_file
    )
    assert "1 done, 0 queued, 0 ready, 1 unready, 1 failed" in shown.splitlines()[-1]


def test_a_run_whose_manager_was_killed_is_taken_over_and_htcondor_reads_its_logs(here):
    htcondor = pytest.importorskip("htcondor2")
    here.dag("AB", "JOB N gate.sub NOOP", "SCRIPT POST B /bin/true", "PARENT A CHILD N", "PARENT N CHILD B")
    cluster = int(re.fullmatch(r"(\d+)\.0 - \1\.0\n", printed("condor_submit_dag", "-terse", "d.dag"))[1])
    here.await_records("Started")
    until(lambda: "Job executing" in (here.folder / "d.dag.nodes.log").read_text())
    os.kill(here.records("ManagerStarted")[0]["pid"], signal.SIGKILL)
    until(lambda: not holder_of(RunFolder(str(here.folder / "d.dag"))))
    assert f"submitted to cluster {cluster}." in printed("condor_submit_dag", "d.dag")
    here.open("all")
    here.run("wait", "d.dag")
    until(lambda: not processes_in(here.folder), "the manager has written its last lines")
    assert here.ran == {"A": 1, "B": 1} and not (here.folder / "d.dag.lock").exists()

    def events(name):
        with htcondor.JobEventLog(name) as log:
            return [
                (each.type.name, each.get("LogNotes") or each.get("DAGNodeName")) for each in log.events(0)
            ]

    ran = [("EXECUTE", None), ("JOB_TERMINATED", None)]
    assert events("d.dag.dagman.log") == [("SUBMIT", None), ("EXECUTE", None), *ran]
    assert events("d.dag.nodes.log") == [
        *(("SUBMIT", "DAG Node: A"), *ran),
        *(("SUBMIT", "DAG Node: N"), ran[1]),
        *(("SUBMIT", "DAG Node: B"), *ran, ("POST_SCRIPT_TERMINATED", "B")),
    ]


def test_its_submit_file_runs_the_dag_and_dag_submit_leaves_no_such_files(here):
    here.write("in $ner.dag", "JOB A gate.sub\n")
    here.open("all")
    assert run("condor_submit_dag", ["-no_submit", "-maxjobs", "2", "in $ner.dag"]) == 0
    os.rename("in $ner.dag.condor.sub", "inner.sub")
    here.write("d.dag", "JOB inner inner.sub\n")
    here.submit()
    assert here.ran == {"A": 1}
    assert sorted(path.name for path in here.folder.glob("d.dag.*")) == ["d.dag.metrics", "d.dag.run"]


@pytest.mark.parametrize(
    "flag", ["-insert_sub_file x", "-append on_exit_remove=false", "-remote far", "-bogus"]
)
def test_a_flag_that_is_not_built_is_refused_by_name(here, capsys, flag):
    here.dag("A")
    assert run("condor_submit_dag", [*flag.split(), "d.dag"]) == 1
    assert flag.split()[0] in capsys.readouterr().err
    assert not list(here.folder.glob("d.dag.*"))


def test_a_fault_in_the_dag_stands_in_dagman_out_too(here):
    here.dag("A", "PARENT A CHILD nobody")
    ended = subprocess.run(["condor_submit_dag", "d.dag"], capture_output=True, text=True)
    out = (here.folder / "d.dag.dagman.out").read_text()
    assert ended.returncode == 1 and "nobody" in ended.stderr
    assert "nobody" in out and out.endswith("EXITING WITH STATUS 1\n")


def test_a_dag_that_a_job_submits_outlives_that_job(here):
    here.write("next.dag", "JOB A gate.sub\n")
    here.write("d.dag", "JOB first {\nshell = condor_submit_dag next.dag\ngetenv = true\n}\n")
    here.submit()
    here.open("all")
    here.run("wait", "next.dag")
    assert here.ran == {"A": 1}
