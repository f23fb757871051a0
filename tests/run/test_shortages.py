"""A full output, a machine that runs short, an installation that changes, a home folder that is of no use."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.waiting import until

ROOT = Path(__file__).parents[2]


def shell(project, line, **options):
    ended = subprocess.run(line, shell=True, cwd=project.folder, capture_output=True, text=True, **options)
    assert "Traceback" not in ended.stderr, ended.stderr
    assert "Exception ignored" not in ended.stderr, ended.stderr
    return ended


def install_copy(project):
    drafts = shutil.ignore_patterns("*.pyc.*")  # of byte code that another test is writing just now
    for package in ("dagman", "stork"):
        shutil.copytree(ROOT / package, project.folder / "lib" / package, ignore=drafts)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "command", ["dag graph --no-fold d.dag", "dag --help", "dag check d.dag", "stork --version"]
)
@pytest.mark.parametrize(
    ("where", "why"), [(">/dev/full", "No space left on device"), (">&-", "it is closed")]
)
def test_an_output_that_takes_nothing_is_named(project, command, where, why):
    project.dag(f"n{number}" for number in range(2000))
    ended = shell(project, f"{command} {where}")
    assert ended.returncode
    assert ended.stderr == f"error: cannot write to standard output: {why}\n"


def test_a_reader_that_has_gone_gets_no_complaint(project):
    project.dag(f"n{number}" for number in range(20_000))
    assert shell(project, "dag graph --no-fold d.dag | head -1").stderr == ""


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ('threading.Thread.start = failing(RuntimeError("can\'t start new thread"))', "ulimit -u"),
        ("os.fork = failing(OSError(errno.EAGAIN, 'no'))", "ulimit -u"),
        ("select.poll = failing(MemoryError())", "ulimit -v"),
        ("os.pipe = failing(OSError(errno.EMFILE, 'no'))", "ulimit -n"),
    ],
)
def test_a_shortage_is_named_and_the_next_submit_runs(project, fault, told):
    project.dag("A")
    project.open("A")
    program = f"""
import errno, os, select, threading
from dagman.cli.main import main
def failing(error):
    def fail(*_): raise error
    return fail
{fault}
main()
"""
    project.write("faulty.py", program)
    ended = shell(project, f"{sys.executable} faulty.py submit --detach d.dag")
    assert (ended.returncode, told in ended.stderr) == (1, True), ended.stderr
    project.submit()
    assert project.ran == {"A": 1}


@pytest.mark.parametrize("limit", [6, 9, 12])
def test_a_run_with_few_descriptors_ends_by_itself(project, limit):
    project.dag("A")
    project.open("A")
    ended = shell(
        project,
        "dag submit d.dag",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)),
        timeout=120,
    )
    assert ended.returncode == 0 or "ulimit -n" in ended.stderr or "Too many open files" in ended.stderr
    project.submit()
    assert project.ran == {"A": 1}


@pytest.mark.parametrize(
    "change",
    [
        "rm -rf lib",
        "echo 'raise AttributeError' >lib/dagman/_backends/stork/backend.py; echo >>lib/dagman/common/system_errors.py",
    ],
    ids=["removed", "upgraded"],
)
def test_a_changed_installation_is_named_and_the_next_submit_finishes_the_run(project, change):
    install_copy(project)
    project.write("source", "data")
    project.write("d.stork", '[dap_type=transfer; src_url="source"; dest_url="copy";]')
    project.write(
        "d.dag", f"JOB A {{\nshell = echo A >>ledger; {change}\n}}\nDATA D d.stork\nPARENT A CHILD D\n"
    )
    ended = shell(project, "PYTHONPATH=$PWD/lib dag submit d.dag")
    assert (ended.returncode, "the installation of dagman" in ended.stderr) == (1, True), ended.stderr
    project.submit()
    assert (project.ran, (project.folder / "copy").read_text()) == ({"A": 1}, "data")


def test_runs_without_a_home_keep_each_other_s_outputs(project):
    project.write("d.dag", "JOB A {\nshell = echo A\noutput = out.$(Cluster)\n}\n")
    homeless = f"env -u XDG_STATE_HOME -u XDG_CONFIG_HOME HOME={os.devnull}"
    for _ in range(2):
        assert shell(project, f"{homeless} dag submit -f d.dag").returncode == 0
    assert len(list(project.folder.glob("out.*"))) == 2
    assert "XDG_STATE_HOME" in shell(project, f"{homeless} dag history").stderr
    assert (
        "succeeded" in shell(project, f"{homeless} XDG_STATE_HOME=$PWD/s dag history --rebuild d.dag").stdout
    )


def test_a_first_job_after_the_installation_is_gone_does_not_fail_for_it(project):
    install_copy(project)
    project.dag("A", "CATEGORY A later", "MAXJOBS later 0")
    project.open("A")
    notify = """--notify 'echo "$DAG_MESSAGE" >told'"""
    assert shell(project, f"PYTHONPATH=$PWD/lib dag submit --detach {notify} d.dag").returncode == 0
    project.run("throttle", "--maxjobs", "5")  # once it has answered, it has loaded what a command needs
    shutil.rmtree(project.folder / "lib")
    project.run("throttle", "--category", "later=1")
    project.run("wait", exits=1)
    told = project.folder / "told"
    until(lambda: told.exists() and "the installation of dagman" in told.read_text())
    project.submit()
    assert (project.ran, project.records("NodeFailed")) == ({"A": 1}, [])
