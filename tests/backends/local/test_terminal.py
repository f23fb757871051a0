"""What the user's terminal does to jobs. It signals the manager's whole process group."""

import os
import signal
import subprocess
import time

import pytest

from tests.backends.local.pools import is_alive

JOB = """#!/bin/sh
trap 'echo INT >>signals' INT
trap 'echo HUP >>signals' HUP
trap 'echo TERM >>signals; exit 1' TERM
sleep 600 &
echo $$ $! >>pids
until [ -e gate ]; do sleep 0.05; done
"""


@pytest.fixture
def manager(tmp_path):
    (tmp_path / "job.sh").write_text(JOB)
    (tmp_path / "job.sub").write_text("executable = job.sh\nqueue\n")
    (tmp_path / "a.dag").write_text("JOB a job.sub\n")
    (tmp_path / "dagman.toml").write_text("[local]\nkill_grace = 600\n")
    pids = tmp_path / "pids"
    with subprocess.Popen(["dag", "submit", "a.dag"], cwd=tmp_path, start_new_session=True) as process:
        try:
            while not (pids.exists() and pids.read_text()):
                assert process.poll() is None
                time.sleep(0.02)
            yield process
        finally:
            (tmp_path / "gate").touch()


def test_ctrl_c_removes_the_jobs_and_writes_a_rescue_file(manager, tmp_path):
    os.killpg(manager.pid, signal.SIGINT)
    assert manager.wait() != 0
    assert (tmp_path / "signals").read_text() == "TERM\n"
    assert not any(map(is_alive, (tmp_path / "pids").read_text().split()))
    assert (tmp_path / "a.dag.rescue001").exists()


def test_jobs_do_not_notice_the_end_of_the_terminal_and_all_in_it(manager, tmp_path):
    os.killpg(manager.pid, signal.SIGHUP)
    os.killpg(manager.pid, signal.SIGKILL)
    manager.wait()
    (tmp_path / "gate").touch()
    subprocess.run(["dag", "submit", "a.dag"], cwd=tmp_path, check=True)
    assert len((tmp_path / "pids").read_text().splitlines()) == 1
    assert not (tmp_path / "signals").exists()
