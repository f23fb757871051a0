"""Secrets stay with their owner, and those who share a folder still see and steer its runs."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.run.users import COLLEAGUE, LAB, OWNER, STRANGER, interpreter
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("colleagues")  # so that each user's `DagServer` starts once

WAITS = "shell = touch $(JOB).began; until [ -e open ] || [ ! -e d.dag ]; do sleep 0.1; done; echo $K >>$(JOB).got\n"


class Lab:
    def __init__(self, folder):
        self.folder, self.umask = folder, 0o022

    def share(self, how):
        if how == "acl":
            if not shutil.which("setfacl"):
                pytest.skip("needs setfacl")
            entries = f"u:{COLLEAGUE.uid}:rwx,u:{OWNER.uid}:rwx"
            subprocess.run(["setfacl", "-m", entries, "-d", "-m", entries, self.folder], check=True)
            subprocess.run(["setfacl", "-m", entries, self.folder], check=True)
        else:
            os.chown(self.folder, OWNER.uid, LAB)
            self.folder.chmod(0o2775)
            self.umask = {"umask 002": 0o002, "setgid alone": 0o022}[how]

    def write(self, name, text, mode=0o644):
        (path := self.folder / name).write_text(text)
        os.chown(path, OWNER.uid, -1)
        path.chmod(mode)

    def dag(self, user, *words, **options):
        return user.dag(*words, cwd=self.folder, umask=self.umask, **options)

    def counts(self):
        return json.loads((self.folder / "d.dag.run/status.json").read_text())["counts"]

    def kill_manager(self):
        (lock,) = (self.folder / "d.dag.run").glob("lock.*")
        os.kill(json.loads(lock.read_text())["pid"], signal.SIGKILL)
        until(lambda: "died" in self.dag(OWNER, "status"))


@pytest.fixture
def lab():
    interpreter()
    # pytest's own folders are closed to other users
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        os.chown(name, OWNER.uid, OWNER.gid)
        os.chmod(name, 0o755)
        yield Lab(Path(name))
        OWNER.try_dag("stop", cwd=name)


@pytest.mark.parametrize("how", ["umask 002", "setgid alone", "acl"])
def test_a_colleague_sees_and_steers_and_reads_no_secret(lab, how):
    lab.share(how)
    owner, colleague = partial(lab.dag, OWNER), partial(lab.dag, COLLEAGUE)
    OWNER.call("mkdir", "-m", "700", lab.folder / "private")
    fails = "executable = /bin/sh\narguments = \"-c 'set -x; false $T'\"\nenvironment = T=$ENV(T)\n"
    lab.write("fails.sub", f"{fails}error = private/err\nqueue\n", 0o600)
    lab.write("held.sub", "executable = /bin/cat\ninput = SECRETinput\nlog = held.log\nqueue\n", 0o600)
    lab.write("d.dag", "JOB A fails.sub\nJOB H held.sub\nNODE_STATUS_FILE nodes\n")
    notify = 'echo "$DAG_MESSAGE" >>told'
    owner("submit", "--detach", "--notify", notify, "-include_env", "T", "d.dag", T="SECRETvariable")
    until(lambda: lab.counts() == {"held": 1, "failed": 1})
    assert "1 held, 1 failed" in colleague("status")
    owner("edit", "H", "environment=K=SECRETedited")
    assert "1 node edited" in colleague("edit", "H", "arguments=SECRETcolleague")
    assert "Paused" in colleague("pause")
    assert COLLEAGUE.finds("SECRET", lab.folder) == set()
    assert "may not steer" in lab.dag(STRANGER, "resume", exits=1)

    assert "SECRETvariable" in owner("why", "A")
    assert "SECRETvariable" in owner("why")
    assert "SECRETinput" in owner("status")
    told = colleague("why", "A") + colleague("why", "H")
    assert "exit 1" in told
    assert "No such file" in told
    assert "private to user 61001" in told
    assert "SECRET" not in told

    colleague("stop")
    owner("report")
    owner("report", "--trace")
    assert "d.dag.html" in OWNER.finds("SECRETvariable", lab.folder)
    assert COLLEAGUE.finds("SECRET", lab.folder) | STRANGER.finds("SECRET", lab.folder) == set()


def test_a_colleague_takes_over_but_not_without_an_edit_that_is_private(lab):
    lab.share("umask 002")
    lab.write("d.dag", f"JOB A {{\n{WAITS}}}\nJOB B {{\n{WAITS}}}\nPARENT A CHILD B\n")
    lab.dag(OWNER, "submit", "--detach", "d.dag")
    until((lab.folder / "A.began").exists)
    lab.dag(OWNER, "edit", "B", "environment=K=SECRET")
    lab.kill_manager()
    assert "its manager is dead" in lab.dag(COLLEAGUE, "edit", "B", "request_memory=64M").lower()
    assert '"dag stop d.dag"' in lab.dag(COLLEAGUE, "submit", "d.dag", exits=1)
    lab.dag(COLLEAGUE, "stop", "d.dag")
    lab.write("open", "")
    lab.dag(COLLEAGUE, "submit", "--detach", "d.dag")
    lab.dag(OWNER, "wait")
    assert [(lab.folder / f"{node}.got").read_text() for node in "AB"] == ["\n", "\n"]


def test_colleagues_take_turns_with_transfers_and_reports(lab):
    lab.share("umask 002")
    lab.write("d.dag", "DATA D d.stork\n")
    lab.write("d.stork", '[dap_type=transfer; src_url="d.dag"; dest_url="copy";]\n')
    for user in (OWNER, COLLEAGUE, OWNER):
        lab.dag(user, "submit", "--dry-run", "d.dag")
        lab.dag(user, "submit", "d.dag")
        lab.dag(user, "report")
        assert [(lab.folder / name).stat().st_uid for name in ("copy", "d.dag.html")] == [user.uid] * 2
        (lab.folder / "copy").unlink()


def test_nobody_takes_over_the_transfers_in_a_colleague_s_queue(lab):
    lab.share("umask 002")
    lab.write("d.dag", "DATA D d.stork\n")
    for user, other in (OWNER, COLLEAGUE), (COLLEAGUE, OWNER):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            silent.settimeout(60)
            source = f"http://127.0.0.1:{silent.getsockname()[1]}/a?once"  # so the first to call is Stork
            lab.write("d.stork", f'[dap_type=transfer; src_url="{source}"; dest_url="copy";]\n')
            lab.dag(user, "submit", "--detach", "d.dag")
            with silent.accept()[0]:
                lab.kill_manager()
                assert f"only user {user.uid} can use" in lab.dag(other, "submit", "d.dag", exits=1)
        lab.dag(user, "stop")


def test_the_names_in_a_private_dag_reach_no_stranger(lab):
    lines = "JOB SECRETdone {\nshell = true\n}\nJOB SECRETfails {\nshell = false\n}\n"
    script = "SCRIPT DEBUG debug ALL PRE SECRETdone /bin/echo SECRETword\n"
    lab.write("d.dag", f"{lines}{script}NODE_STATUS_FILE nodes\nJOBSTATE_LOG steps\nDOT dot\n", 0o600)
    lab.dag(OWNER, "submit", "d.dag", exits=1)
    lab.dag(OWNER, "report")
    assert {"nodes", "steps", "dot", "debug", "d.dag.rescue001"} <= OWNER.finds("SECRET", lab.folder)
    assert STRANGER.finds("SECRET", lab.folder) == set()
    assert "Permission denied" in lab.dag(STRANGER, "status", "d.dag", exits=1)


def test_a_python_workflow_keeps_what_its_script_knew_and_a_colleague_can_run_it_again(lab):
    lab.share("umask 002")
    script = """
import os, dagman
wf = dagman.Workflow("d")
wf.shell(f"true {os.environ['T']}", env={"K": os.environ["T"]}, name="a")
wf.python(len, os.environ["T"], name="b")
wf.shell("echo printed$K >&2", env={"K": os.environ["T"][:3]}, name="c")
assert wf.run(quiet=True).ok
"""
    OWNER.python("-c", script, cwd=lab.folder, umask=0o002, T="SECRET")
    assert "d.dag" in OWNER.finds("SECRET", lab.folder)
    assert COLLEAGUE.finds("SECRET", lab.folder) | STRANGER.finds("SEC", lab.folder) == set()
    assert "3 of 3 done" in lab.dag(COLLEAGUE, "status")
    assert "a is done" in lab.dag(COLLEAGUE, "why", "a")
    COLLEAGUE.python("-c", script, cwd=lab.folder, umask=0o002, T="other")


def test_a_colleague_can_check_a_salted_command_and_a_stranger_cannot_read_the_salt(lab):
    lab.share("umask 002")
    lab.write("a.sub", "shell = true $ENV(PIN)\nqueue\n", 0o640)
    lab.write("d.dag", "ENV GET PIN\nJOB a a.sub\n")
    lab.dag(OWNER, "submit", "d.dag", PIN="1234")
    (salt,) = (lab.folder / "d.dag.run").glob("salt.*")
    assert STRANGER.finds("command=", lab.folder) == {"journal"}
    assert STRANGER.call("test", "-r", salt).returncode == 1
    assert "nothing is left to run" in lab.dag(COLLEAGUE, "submit", "d.dag", PIN="1234", exits=1)
    assert "a: its command changed" in lab.dag(COLLEAGUE, "submit", "d.dag", PIN="4321")
