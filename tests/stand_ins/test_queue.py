"""What the recorded cases cannot show: how the stand-ins share a run, and what they do when a manager dies."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from dagman.common.site import state_folder
from dagman.common.stand_in_mark import real_command
from dagman.folder import register
from dagman.folder.layout import RunFolder
from dagman.folder.lock import holder_of
from dagman.journal import records
from dagman.loading.submit_queue import read_queue, read_submission
from dagman.stand_ins.main import run
from tests.waiting import until

SAMPLE = Path(__file__).parents[1] / "formats" / "submit-queue-1"
GATED = "executable = gate.sh\narguments = $(name)\nlog = job.log\nqueue\n"


def queues(home):
    return [RunFolder(str(path)) for path in home.glob(".local/state/dagman/queues/*/*/condor_submit.queue")]


def test_rival_submits_share_one_pool_which_survives_its_manager(project, condor, isolated_home):
    project.write("dagman.toml", "[local]\ncpus = 1\n")
    project.write("job.sub", GATED)
    commands = (["bin/condor_submit", "-terse", "job.sub", f"name={name}"] for name in "abc")
    rivals = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    assert len({rival.communicate()[0] for rival in rivals} - {b""}) == 3
    (project.folder / "job.sub").unlink()
    until(lambda: sorted(condor("q", "-af", "JobStatus").split()) == ["1", "1", "2"], "just one job runs")
    [queue] = queues(isolated_home)

    os.kill(holder_of(queue).pid, signal.SIGKILL)
    until(lambda: not holder_of(queue))
    assert sorted(condor("q", "-af", "Args").split()) == ["a", "b", "c"]
    project.open("all")
    assert condor("wait", "job.log") == "All jobs done."
    assert condor("q", "-af", "ProcId") == ""
    assert project.ran == dict.fromkeys("abc", 1)
    assert condor("history", "-af", "ExitCode").split() == ["0", "0", "0"]


def test_a_job_has_the_umask_of_its_own_submit(project, condor):
    project.write("job.sub", GATED)
    project.write("secret.sub", "shell = touch secret\nlog = secret.log\nqueue\n")
    usual = os.umask(0o022)
    try:
        condor("submit", "job.sub", "name=a")
        os.umask(0o077)
        condor("submit", "secret.sub")
    finally:
        os.umask(usual)
    condor("wait", "secret.log")
    assert (project.folder / "secret").stat().st_mode & 0o777 == 0o600


def test_a_job_finds_the_stand_ins_and_what_it_submits_outlives_its_run(project, condor):
    project.write("job.sub", GATED)
    project.write("a.sh", "#!/bin/sh\ncondor_submit job.sub name=inner\n").chmod(0o755)
    project.write("d.dag", "JOB A {\nexecutable = a.sh\n}\n")
    project.submit()
    project.open("inner")
    project.await_files("ended", "inner")
    assert project.ran == {"inner": 1}


def test_a_dag_stays_in_the_queue_when_its_manager_has_died(project, condor, capsys, monkeypatch):
    project.dag("AB", "PARENT A CHILD B")
    project.start()
    project.await_start("A")
    dag_id = condor("q", "-constraint", "JobUniverse == 7", "-af", "ClusterId")
    assert condor("q", dag_id, "-dag", "-af", "DAGNodeName", "Args").splitlines() == [
        "undefined -Dag d.dag",
        "A A",
    ]
    project.crash()
    assert condor("q", dag_id, "-af", "JobStatus", "HoldReason").startswith("5 its manager is dead")
    assert run("condor_q", []) == 0 and "the manager of d.dag is dead" in capsys.readouterr().err
    monkeypatch.setattr("dagman.stand_ins.wait._LOOK_SECONDS", 0)
    for cluster, warnings in ((dag_id, 1), (1, 0)):
        project.write("some.log", f"000 ({cluster}.000.000) 2026-01-01 00:00:00 Job submitted\n...\n")
        assert condor("wait", "-wait", "1", "some.log", exits=1).count('"dag submit d.dag"') == warnings
    assert "dag submit d.dag" in condor("release", dag_id, exits=1)
    condor("rm", dag_id)
    assert condor("q", "-af", "ProcId") == ""
    assert condor("history", "-af", "JobStatus").split() == ["3", "3"]


def test_the_jobs_of_a_lone_file_have_its_ids_before_they_are_submitted(project, condor):
    project.write("d.dag", "executable = gate.sh\narguments = $(name)\nqueue name in a, b, c\n")
    manager = project.start("-maxjobs", "1")
    project.await_start("a")
    cluster = condor("q", "-limit", "1", "-af", "ClusterId")
    assert condor("q", cluster, "-af", "ProcId", "Args").splitlines() == ["0 a", "1 b", "2 c"]
    condor("rm", f"{cluster}.1")
    condor("qedit", f"{cluster}.2", "Args", '"edited"')
    project.open("all")
    assert manager.wait() == 1
    assert project.ran == {"a": 1, "edited": 1}


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("request_cpus = 100000", "request_cpus"),
        ("request_memory = lots and lots", "job.sub:2"),
        ("queue\nexecutable = missing", "the program missing does not exist"),
    ],
)
def test_nothing_is_queued_if_any_job_could_never_start(project, condor, isolated_home, lines, said):
    project.write("job.sub", f"executable = /bin/true\n{lines}\nqueue\n")
    assert said in condor("submit", "job.sub", exits=1)
    assert not queues(isolated_home)


def test_no_real_command_is_replaced_or_shadowed_for_the_htcondor_backend(project, monkeypatch):
    (project.folder / "real").mkdir()
    (real := project.write("real/condor_q", "#!/bin/sh\n")).chmod(0o755)
    assert "is no stand-in" in project.run("stand-ins", "real", exits=1)
    assert os.listdir("real") == ["condor_q"]
    monkeypatch.setenv("PATH", f"{project.folder}/bin:{real.parent}")
    assert (real_command("condor_q"), real_command("condor_rm")) == (str(real), None)


def test_the_first_formats_open(isolated_home):
    dag = read_queue(str(SAMPLE / "condor_submit.queue"))
    jobs = read_submission(dag.graph.sources[0]).jobs({})
    assert [list(job.arguments) for job in jobs] == [["a", "0"], ["b", "1"], ["c", "2"]]
    shutil.copytree(SAMPLE / "live-runs", isolated_home / ".local/state/dagman/live-runs")
    [entry] = register.registered("live")
    assert entry.folder.dag_file == json.loads((SAMPLE / "live-runs" / entry.run_id).read_text())["file"]


def test_quick_columns_agree_with_whole_ads(project, condor):
    lines = "executable = /bin/$(x)\narguments = $(JOB) $(x)\n+Tag = $(tag)\n+Twice = 2 * RequestMemory\nhold = true\n"
    lines += "transfer_input_files = $(x).txt, /etc/passwd\n"
    project.write("plain.sub", f"{lines}request_memory = $(mib:5)\nqueue\n")
    project.write("if.sub", f"{lines}if $(tag)\nrequest_memory = 7\nendif\nqueue\n")
    nodes = [(file, x, tag) for file in ("plain", "if") for x in ("echo", "true") for tag in (0, 1)]
    project.write(
        "d.dag",
        "".join(
            f'JOB n{n} {file}.sub\nVARS n{n} x="{x}" tag="{tag}" mib="{n + 1}"\nPRIORITY n{n} {n % 3}\n'
            for n, (file, x, tag) in enumerate(nodes)
        ),
    )
    project.run("submit", "--detach", "d.dag")
    project.await_records("JobHeld", len(nodes))
    names, jobs = (
        ["Cmd", "Args", "RequestMemory", "JobPrio", "Tag", "TransferInput"],
        ("-constraint", "JobUniverse == 5"),
    )
    ads = json.loads(condor("q", *jobs, "-json"))
    assert len({ad["Args"] for ad in ads}) == len(nodes)
    assert ads[0]["TransferInput"].endswith(".txt,/etc/passwd")
    expected = [" ".join(map(str, [*map(ad.get, names), 2 * ad["RequestMemory"]])) for ad in ads]
    assert condor("q", *jobs, "-af", *names, "Twice").splitlines() == expected
    rows = [line.split()[-5:] for line in condor("q", *jobs, "-nobatch").splitlines() if " H " in line]
    assert rows == [[str(ad["JobPrio"]), "0.0", ad["Cmd"][5:], *ad["Args"].split()] for ad in ads]


def test_a_job_with_no_policy_is_not_told_that_it_has_got_one(project, condor):
    project.write("job.sub", f"{GATED}queue\n")
    cluster = condor("submit", "-terse", "job.sub", "name=a").partition(".")[0]
    for jobs in (cluster, f"{cluster}.1"):
        assert "no policy" in condor("qedit", jobs, "PeriodicRemove", "true", exits=1)


def test_a_later_cluster_replaces_the_result_of_one_that_had_ended(project, condor):
    project.write("keeps_queue.sub", "executable = /bin/true\nhold = true\nqueue\n")
    condor("submit", "keeps_queue.sub")
    lines = "should_transfer_files = YES\nperiodic_remove = JobStatus == 5\nlog = job.log\nqueue\n"
    project.write("job.sub", f"shell = echo $(word) >result\n{lines}")
    for word in ("first", "second"):
        condor("submit", "job.sub", f"word={word}")
        condor("wait", "job.log")
    assert "held" not in (project.folder / "job.log").read_text()
    assert (project.folder / "result").read_text() == "second\n"


def test_an_edit_of_the_users_rules_counts_for_the_next_cluster(project, condor, isolated_home):
    project.write("keeps_queue.sub", "executable = /bin/true\nhold = true\nqueue\n")
    project.write("job.sub", "executable = /bin/echo\noutput = out\nlog = job.log\nqueue\n")
    (folder := isolated_home / ".config/dagman").mkdir(parents=True, exist_ok=True)
    for word, file in (("old", "keeps_queue.sub"), ("new", "job.sub")):
        (folder / "dagman.toml").write_text(f'[[rules]]\nset = {{ arguments = "{word}" }}\n')
        condor("submit", file)
    condor("wait", "job.log")
    assert (project.folder / "out").read_text() == "new\n"


def test_the_entries_of_runs_that_ended_long_ago_go_without_condor_history(project, monkeypatch):
    def end(run_id, days_from_now):
        register.enter(register.RegisteredRun(run_id, RunFolder("/d.dag"), 0))
        with monkeypatch.context() as patch:
            patch.setattr(register, "time", Mock(time=lambda: time.time() + days_from_now * 86400))
            register.mark_ended(run_id)
        return {run.run_id for run in register.registered("ended")}

    assert end("old", 0) == {"old"}
    os.utime(Path(state_folder(), "ended-runs", "old"), (time.time() - 29 * 86400,) * 2)
    assert end("second", 0) == {"old", "second"}
    assert end("third", 2) == {"second", "third"}


def test_a_submit_decodes_no_record_of_the_clusters_before_it(project, condor, monkeypatch):
    project.write("job.sub", GATED.replace("queue", "hold = true\nqueue"))
    for name in "abc":
        condor("submit", "job.sub", f"name={name}")
    monkeypatch.setattr(records, "decode_all", decoding := Mock(wraps=records.decode_all))
    cluster = condor("submit", "-terse", "job.sub", "name=d").partition(".")[0]
    lines = [line for call in decoding.call_args_list for line in call.args[0]]
    assert lines
    assert all(f'"cluster":{cluster},'.encode() in line for line in lines)
