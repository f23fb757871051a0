"""Jobs that use Chirp, through htchirp and condor_chirp, wherever a job can run."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conformance.runner import CASES, Player, expected_of, play
from tests.run.project import Project
from tests.waiting import processes_in, until

BINDINGS = importlib.util.find_spec("htcondor2")
JOB = """
import os, subprocess, htchirp
with htchirp.HTChirp() as chirp:
    number = int(chirp.get_job_attr("Round")) + 1
    chirp.write(f"round {number}\\n".encode(), "the rounds", flags="wca")
    if number == 1:
        chirp.getfile("large", "copy")
        chirp.putfile("copy", "returned", 0o400)
        os.remove("copy")
        assert chirp.read("digits", 4, 1, 2, 4) == b"1256"
        try:
            chirp.getfile("../secret", "stolen")
        except chirp.NotAuthorized:
            chirp.ulog("kept inside")
subprocess.run(["condor_chirp", "set_job_attr", "Round", str(number)], check=True)
"""


def runs_twice_by_its_own_attribute(top, *flags):
    folder = top / "work"
    folder.mkdir()
    project, large = Project(folder), os.urandom(5_000_000)
    (top / "secret").touch()
    (folder / "large").write_bytes(large)
    project.write("digits", "0123456789")
    project.write("job.py", f"#!{sys.executable} -S{JOB}").chmod(0o755)
    project.write(
        "d.dag",
        f"JOB A {{\nexecutable = job.py\ntransfer_input_files = {Path(BINDINGS.origin).parent}/htchirp/htchirp.py\n"
        "should_transfer_files = YES\nenvironment = PYTHONDONTWRITEBYTECODE=1\nlog = log\nwant_io_proxy = true\n"
        "+Round = 0\non_exit_remove = Round == 2 || ExitCode != 0\n}\n",
    )
    project.run("submit", *flags, "d.dag")
    assert (folder / "the rounds").read_text() == "round 1\nround 2\n"
    assert (folder / "returned").read_bytes() == large
    assert (folder / "returned").stat().st_mode & 0o777 == 0o400
    assert (folder / "log").read_text().count(" kept inside\n") == 1
    assert not list(folder.glob(".chirp*"))


needs_htchirp = pytest.mark.skipif(not BINDINGS, reason="HTCondor's Python package is not installed")


@needs_htchirp
def test_on_the_local_pool(tmp_path):
    runs_twice_by_its_own_attribute(tmp_path)


@needs_htchirp
def test_on_a_host_without_the_folder(unshared, monkeypatch):
    server, hidden = unshared
    top = Path(tempfile.mkdtemp(dir=hidden))
    (top / "dagman.toml").write_text(server.settings(node=""))
    monkeypatch.setenv("DAGMAN_SETTINGS", str(top / "dagman.toml"))
    runs_twice_by_its_own_attribute(top, "--backend", "ssh")


@needs_htchirp
@pytest.mark.parametrize("pack", ["never", "always"])
def test_on_slurm(slurm_bed, tmp_path, monkeypatch, pack):
    (tmp_path / "dagman.toml").write_text(f'[slurm]\npack = "{pack}"\npoll_interval = 0.5\n')
    monkeypatch.setenv("DAGMAN_SETTINGS", str(tmp_path / "dagman.toml"))
    monkeypatch.setenv("SLURM_CONF", slurm_bed.config)
    runs_twice_by_its_own_attribute(tmp_path, "--backend", "slurm")


@pytest.mark.skipif(not shutil.which("condor_config_val"), reason="needs HTCondor: tests/testbed/htcondor")
def test_with_htcondors_own_condor_chirp(tmp_path):
    folder = subprocess.check_output(["condor_config_val", "LIBEXEC"], text=True).strip()
    assert os.access(f"{folder}/condor_chirp", os.X_OK)
    case, environment = CASES / "chirp/files.case", {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}"}
    assert play(case, Player(scratch=tmp_path, environment=environment)).printed == expected_of(case)


def test_attributes_show_in_status_stay_private_and_outlive_the_manager(project):
    project.write(
        "job.sh",
        """#!/bin/sh
        cp "$_CONDOR_CHIRP_CONFIG" config
        condor_chirp set_job_attr Token '"swordfish"'
        condor_chirp set_job_attr Phase warming up || condor_chirp set_job_attr Phase 'warming up'
        condor_chirp ulog before
        ./gate.sh A
        condor_chirp ulog after
        condor_chirp set_job_attr_delayed ChirpLoss 7
        """,
    ).chmod(0o755)
    project.write(
        "d.dag",
        "JOB A {\nexecutable = job.sh\nlog = log\n+WantRemoteUpdates = true\n"
        'on_exit_hold = ChirpLoss > 5 && Token == "swordfish"\non_exit_hold_reason = "it has diverged"\n}\n',
    )
    project.start()
    until(lambda: (project.folder / "log").exists() and " before\n" in (project.folder / "log").read_text())
    until(lambda: 'Token = "swordfish"' in project.run("status"))
    until(lambda: "A could not set the attribute Phase: warming up is no ClassAd expression" in project.said)
    assert (
        "swordfish" not in project.journal.read_text() + (project.journal.parent / "status.json").read_text()
    )

    host, port, _ = (project.folder / "config").read_text().split()
    assert host == "127.0.0.1"
    with socket.create_connection((host, int(port))) as stranger:
        stranger.sendall(b"cookie wrong\n")
        assert stranger.makefile().read() == "-1\n"

    project.crash()
    project.open("A")
    until(lambda: not processes_in(project.folder), "the pool has ended")
    assert "it has diverged" in project.submit(exits=1)
    lines = (project.folder / "log").read_text().splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("008")] == ["before", "after"]


def test_a_job_that_does_not_ask_gets_no_port(project):
    project.write("d.dag", "JOB A {\nshell = env; ls -A $_CONDOR_SCRATCH_DIR\noutput = out\n}\n")
    project.submit()
    assert "chirp." not in (out := (project.folder / "out").read_text()) and "_CHIRP_" not in out
    client = Path(importlib.util.find_spec("dagman._backends.worker.chirp.client").origin)
    ended = subprocess.run([sys.executable, "-IS", client, "ulog", "x"], capture_output=True, text=True)
    assert ended.returncode == 255 and "want_io_proxy = true" in ended.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_put_that_fails_after_its_client_has_gone_holds_the_job(project):
    project.write(
        "put.sh",
        """#!/bin/bash
        read -r host port cookie <"$_CONDOR_CHIRP_CONFIG" && exec 3<>"/dev/tcp/$host/$port"
        printf 'cookie %s\\nputfile /dev/full 420 4\\n' "$cookie" >&3
        read -ru 3 && read -ru 3 && printf data >&3
        """,
    ).chmod(0o755)
    project.write(
        "d.dag", 'JOB A {\nexecutable = put.sh\nwant_io_proxy = true\n+LimitDirectoryAccess = "/dev"\n}\n'
    )
    assert "which the job put through Chirp: No space left on device" in project.submit(exits=1)
