"""Signals, terminals, and coming back."""

import fcntl
import os
import pty
import signal
import termios

import pytest

from dagman._backends.worker.system.processes import identity
from tests.waiting import until


@pytest.fixture
def terminal(project):
    """Start the manager on a terminal of its own, and give the keyboard's end."""

    def start():
        keyboard, line = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), line)
        environment = {**os.environ, "TERM": "xterm"}
        project.start(
            **streams,
            env=environment,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )
        os.close(line)
        return keyboard

    return start


def test_a_terminal_shows_what_runs_and_ctrl_c_removes_it(project, terminal):
    project.dag("ABC", "PARENT A CHILD B", "PARENT B CHILD C")
    project.open("A")
    keyboard, shown = terminal(), b""
    job, _ = project.pids_of("B")
    while b"running   B" not in shown:
        shown += os.read(keyboard, 4096)
    assert b"1 of 3 done" in shown
    os.write(keyboard, b"\x03")
    assert project.managers[0].wait() == 1
    os.close(keyboard)
    assert (identity(job), project.marked_done()) == (None, {"A"})


def test_ctrl_c_runs_the_final_node_and_a_second_one_ends_that(project):
    project.dag("A", "FINAL F gate.sub")
    manager = project.start()
    project.await_start("A")
    manager.send_signal(signal.SIGINT)
    final, _ = project.pids_of("F")
    manager.send_signal(signal.SIGINT)
    assert (manager.wait(), identity(final), project.marked_done()) == (1, None, set())


def test_a_closed_terminal_leaves_the_run_going(project, terminal):
    project.dag("AB", "PARENT A CHILD B")
    keyboard = terminal()
    project.await_start("A")
    os.close(keyboard)
    output = project.journal.parent / "output"
    until(output.exists)
    project.open("all")
    assert project.managers[0].wait() == 0
    assert "2 of 2 done" in output.read_text()


def test_sigterm_leaves_the_jobs_running_for_the_next_manager(project):
    project.dag("A")
    manager = project.start()
    job, _ = project.pids_of("A")
    manager.terminate()
    assert manager.wait() == 143
    assert identity(job) is not None
    project.open("A")
    project.submit()
    assert project.ran == {"A": 1}


def test_a_detached_run_is_waited_for_from_another_shell(project):
    project.dag("A", "ABORT-DAG-ON A 3 RETURN 7")
    project.write("A.fails")
    assert "runs in the background" in project.submit("--detach")
    project.await_records("Started")
    length = project.journal.stat().st_size
    until(lambda: project.status()["counts"] == {"running": 1})
    assert project.journal.stat().st_size == length, "waiting and watching add nothing"
    project.open("A")
    assert "A is broken" in project.run("wait", exits=7)
    assert "failed" in project.run("status", "--watch")


def test_a_bad_dag_is_refused_before_it_detaches(project):
    project.dag("A", "RETRY A")
    assert "d.dag:2" in project.submit("--detach", exits=1)
    assert not project.journal.parent.exists()


def test_the_notify_command_hears_of_trouble_and_of_the_end_as_text(project):
    project.write("d.dag", "JOB $(touch${IFS}pwned) absent.sub\n")
    project.submit("--notify", 'echo "$DAG_EVENT $DAG_EXIT_CODE $DAG_MESSAGE" >>told', exits=1)
    attention, end = sorted((project.folder / "told").read_text().splitlines())
    assert attention.startswith("attention  $(touch${IFS}pwned) failed")
    assert end.startswith("failed 1 ")
    assert not (project.folder / "pwned").exists()
