"""For each way to fail or to wait, the first line is the true cause, and a next step follows."""

import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dagman.journal.summary import Running
from dagman.views.status import transfer_progress
from tests.backends.slurm.clusters import Cluster
from tests.waiting import until

HOG = f"executable = {sys.executable}\narguments = hog.py\nrequest_memory = 32M"
FAILURES = {
    "syntax error": (
        'executable = /bin/echo\narguments = "one\nqueue',
        "a.sub:2: arguments: the double quotes do not match",
        "The value must end with a double quote",
    ),
    "program of the wrong format": ("executable = junk\nqueue", "junk: it has the wrong format", "#!/bin/sh"),
    "missing input": (
        "executable = /bin/true\ntransfer_input_files = reads.fq\nqueue",
        "reads.fq: No such file",
        "transfer_input_files",
    ),
    "missing output": (
        "executable = /bin/true\ntransfer_output_files = out.bam\nqueue",
        "the job did not make out.bam",
        "Check transfer_output_files",
    ),
    "memory kill": (f"{HOG}\nqueue", "of memory, and asked for 32", "Raise request_memory"),
    "time-out": (
        "executable = /bin/sleep\narguments = 600\nallowed_execute_duration = 1\nqueue",
        "longer than its allowed_execute_duration of 1 s",
        "Raise the limit",
    ),
    "request that fits nowhere": (
        "executable = /bin/true\nrequest_cpus = 4096\nqueue",
        "asks for 4,096 CPUs",
        "Lower request_cpus",
    ),
}


@pytest.mark.parametrize("description, cause, step", FAILURES.values(), ids=FAILURES)
def test_a_job_that_fails(project, description, cause, step):
    (project.folder / "junk").write_bytes(b"\x7fELF" + bytes(100))
    (project.folder / "junk").chmod(0o755)
    project.write("hog.py", "import time\nheld = b'x' * 200_000_000\ntime.sleep(600)\n")
    project.write("dagman.toml", "[local]\nenforce_memory = true\n")
    project.write("a.sub", description)
    project.write("d.dag", "JOB A a.sub\nJOB B gate.sub\nPARENT A CHILD B\n")
    project.submit(exits=1)
    for asked in ((), ("A",), ("B",)):
        said = project.view("why", *asked)
        assert said.startswith("A failed: ")
        assert cause in said.splitlines()[0]
        assert step in said
        assert 'run "dag submit d.dag" again' in said
    assert cause in project.view("status").splitlines()[3]


def test_a_syntax_error_in_the_dag_file(project):
    project.write("d.dag", "JOB align gate.sub\nPARENT algin CHILD align\n")
    project.submit(exits=1)
    said = project.run("why", "d.dag", exits=1)
    assert said.startswith('d.dag:2:8: error: no node is named "algin"')
    assert 'Did you mean "align"' in said


def test_a_failed_pre_script(project):
    project.script("check.sh", "echo no licence >&2; exit 4")
    project.dag("A", "SCRIPT PRE A check.sh")
    project.submit(exits=1)
    first, second, step = project.view("why", "A").splitlines()[:3]
    assert (first, second) == ("A failed: PRE script check.sh: exit 4", "  | no licence")
    assert "dag logs d.dag A" in step
    assert project.view("logs", "A").splitlines()[1:] == ["no licence"]


def test_a_full_category(project):
    project.dag("ABC", "CATEGORY ALL_NODES heavy", "MAXJOBS heavy 1", "PARENT B CHILD C")
    project.start()
    project.await_start("A")
    project.await_records("Started")
    cause = 'B is ready, but not started: category "heavy" is full (1 of 1)'
    assert project.view("why", "B").splitlines()[:2] == [
        cause,
        'Wait, or raise the limit: "dag throttle d.dag --category heavy=N".',
    ]
    assert project.view("why", "C").startswith(f"{cause}. So C waits for it.")
    until(lambda: 'category "heavy" is full' in project.view("why").splitlines()[0])
    assert "category  heavy         1 of 1 in use, 1 waiting" in project.view("status")


def test_a_slurm_pending_reason(project, monkeypatch):
    cluster = Cluster()
    if not cluster.is_running():
        pytest.skip("the Slurm test bed is not running: tests/testbed/slurm start")
    monkeypatch.setenv("SLURM_CONF", cluster.config)
    project.write("dagman.toml", '[slurm]\npoll_interval = 1\noptions = "--begin=now+1hour"\n')
    project.dag("A")
    project.start("--backend", "slurm")
    try:
        until(lambda: any("BeginTime" in each["reason"] for each in project.records("Waiting")))
        why = project.data("why", "A")
    finally:
        project.run("stop")
    assert why["answer"] == "A is queued: pending in Slurm (BeginTime)"
    assert "squeue --me --start" in why["next_step"]
    assert why["attempts"][0]["steps"][0]["backend_id"][0].isdigit()


class Forbidding(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_refused_transfer_shows_no_password(project):
    with HTTPServer(("127.0.0.1", 0), Forbidding) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.write("f.stork", '[ dap_type = "transfer"; src_url = "$(from)"; dest_url = "file:c.fq"; ]\n')
        url = f"http://ana:hunter22@127.0.0.1:{server.server_port}/c.fq?signature=abc123"
        project.write("d.dag", f'DATA fetch f.stork\nVARS fetch from="{url}"\n')
        project.submit(exits=1)
        server.shutdown()
    said = project.view("why", "fetch")
    assert said.startswith("fetch failed: ")
    assert "403" in said.splitlines()[0]
    assert "your access to it" in said
    said += "".join(project.view(*words) for words in (["status"], ["logs", "fetch"], ["report", "--json"]))
    assert "hunter22" not in said
    assert "abc123" not in said


def test_a_failure_three_sub_dags_deep(project):
    project.write("d.dag", "SUBDAG EXTERNAL a a.dag\nJOB last gate.sub\nPARENT a CHILD last\n")
    project.write("a.dag", "SUBDAG EXTERNAL b b.dag\n")
    project.write("b.dag", "SUBDAG EXTERNAL c c.dag\n")
    project.write("c.dag", "JOB X gate.sub\nJOB Y gate.sub\nPARENT X CHILD Y\n")
    project.open("all")
    project.write("X.fails")
    project.submit(exits=1)
    assert project.view("why", "a/b/c/Y").startswith("a/b/c/X failed: exit 3. So a/b/c/Y cannot run.")
    assert project.view("why", "a/b/c/X").endswith("/gate.sh X\n")
    os.unlink("d.dag.run/status.json")
    assert project.view("status").splitlines()[3] == "failed    a/b/c/X       exit 3 | X is broken"
    for name in ("a.dag", "b.dag", "c.dag"):
        os.unlink(name)
    for asked in ("last", "a", "a/b", "a/b/c/X"):
        first, second, _, step = project.view("why", asked).splitlines()[:4]
        assert first.startswith("a/b/c/X failed: exit 3")
        assert second == "  | X is broken"
        assert "dag logs d.dag a/b/c/X" in step
    assert "X is broken" in project.view("logs", "a/b/c/X")


def test_a_dead_manager(project):
    project.dag("AB", "PARENT A CHILD B")
    project.start()
    project.await_records("Started")
    project.crash()
    project.write("d.dag.run/output", "done      X\nerror: no thread can be started.\n")
    for words in (["status"], ["why"], ["why", "B"]):
        said = project.view(*words)
        assert "Its last words: no thread can be started." in said
        assert said.startswith("d.dag  not running: its manager died")
        assert '"dag submit d.dag" takes them up' in said
    assert project.data("status")["state"] == "dead"
    assert [run["state"] for run in project.data("history")] == ["dead"]


def test_a_wait_that_only_the_live_manager_knows_of(project):
    project.write("d.dag", "JOB A {\nexecutable = /bin/true\ndeferral_time = time() + 9000\n}\n")
    project.start()
    project.await_records("Submitted")
    until(lambda: "deferral_time" in project.view("status"))
    cause = "the time of its deferral_time or cron_ commands has not come"
    assert project.view("why", "A").startswith(f"A is queued: {cause}, in 2h")
    assert project.view("status", "--state", "queued") == f"A\t{cause}\n"


def test_a_transfer_that_stands_still_promises_no_time():
    moving = Running(node="A", since=time.time() - 10, detail="", transfer=True, bytes_done=1, bytes_total=9)
    assert "left" in transfer_progress(moving)
    assert transfer_progress({**moving, "detail": "connection refused"}) == "1 B of 9 B"
