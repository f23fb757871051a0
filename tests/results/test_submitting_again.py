"""What `dag submit` does where the journal has earlier results."""

import os
import pty
import shutil
import subprocess

import pytest

from tests.results.lab import Lab, job
from tests.warm.dag import run_dag_command


@pytest.fixture
def failed(lab):
    """a > b > c, and z beside them. c fails until there is a file "ok"."""
    lab.write("step.sh", "#!/bin/sh\ntest $1 != c || sh -c 'test -e o''k'\n")
    lab.write(
        "step.sub", "executable = step.sh\narguments = $(JOB) $(p)\nrequest_memory = $(memory:10)\nqueue\n"
    )
    nodes = "".join(f"JOB {name} step.sub\n" for name in "abcz")
    lab.write("d.dag", f'{nodes}VARS a p="1" memory="20"\nPARENT a CHILD b\nPARENT b CHILD c\n')
    assert (lab.submit(), lab.code) == ("a b c z", 1)
    lab.write("ok")
    return lab


@pytest.fixture
def finished(failed):
    assert (failed.submit(), failed.code) == ("c", 0)
    return failed


def test_a_finished_dag_is_left_alone_and_its_old_rescue_file_unread(finished):
    journal = finished.read("d.dag.run/journal")
    assert (finished.submit(), finished.code) == ("", "declined")
    assert "d.dag finished on" in finished.said and "-force" in finished.said
    assert finished.read("d.dag.run/journal") == journal
    assert finished.submit(force=True) == "a b c z"
    assert finished.submit() == ""


def test_what_changed_or_is_new_runs_with_its_descendants(finished):
    finished.edit("d.dag", 'p="1"', 'p="2"')
    finished.write("d.dag", finished.read("d.dag") + "JOB new step.sub\n")
    reasons = {
        "a": "its command changed",
        "b": "a runs again",
        "c": "b runs again",
        "new": "it has not run before",
    }
    assert finished.reasons() == reasons
    assert (finished.submit(), finished.code) == ("a b c new", 0)
    assert "  a: its command changed" in finished.said and "1 other node is current." in finished.said
    assert finished.submit() == ""


def test_a_terminal_is_asked_only_if_results_would_be_discarded(finished):
    finished.write("d.dag", finished.read("d.dag") + "JOB new step.sub\n")
    assert (finished.submit("n"), finished.was_asked) == ("new", False)
    finished.edit("d.dag", 'p="1"', 'p="2"')
    assert (finished.submit("n"), finished.was_asked) == ("", True)
    assert finished.submit("y") == "a b c"
    finished.edit("d.dag", 'p="2"', 'p="3"')
    assert finished.submit("k") == ""
    assert (finished.submit("y"), finished.was_asked) == ("", False)


def test_a_real_terminal_can_answer_before_the_manager_detaches(failed):
    failed.edit("d.dag", 'p="1"', 'p="2"')
    ours, theirs = pty.openpty()
    os.write(ours, b"what?\nr\n")
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "cwd": failed.folder}
    assert subprocess.run(["dag", "submit", "--detach", "d.dag"], **streams).returncode == 0
    shown = b""
    while b"runs in the background" not in shown:
        shown += os.read(ours, 10_000)
    assert shown.count(b"[r] redo them") == 2
    assert run_dag_command(["wait", "d.dag"], failed.folder).returncode == 0
    why = run_dag_command(["why", "d.dag", "a"], failed.folder).stdout
    assert "It ran again because its command changed." in why and "step.sh" in why
    os.close(ours)
    os.close(theirs)


def test_a_mended_program_goes_on_and_is_redone_only_on_request(failed):
    failed.edit("step.sh", "test $1", "true; test $1")
    assert (failed.submit(), failed.code) == ("c", 0)
    assert "3 finished nodes ran an older program" in failed.said
    assert (failed.submit(), failed.code) == ("", "declined")
    assert "3 finished nodes ran an older program" in failed.said
    assert failed.submit(changed="redo") == "a b c z"


def test_resources_retries_and_priorities_are_no_change(failed):
    failed.edit("d.dag", 'memory="20"', 'memory="30"\nRETRY a 3\nPRIORITY a 5\nCATEGORY a big')
    failed.edit("step.sub", "queue", "request_cpus = 2\n+MaxRuntime = $(memory:1)\n# a comment\nqueue")
    assert failed.submit() == "c"


@pytest.mark.parametrize(
    ("old", "new", "listed", "redone"),
    [
        ('p="1"', 'p="2"', "a: its command changed", "a b c"),
        ("PARENT b", "JOB n step.sub\nPARENT n CHILD b\nPARENT b", "b: it has a new parent, n", "b c n"),
        ("PARENT b", "PARENT b CHILD z\nPARENT b", "z: b has run since it did", "c z"),
    ],
)
def test_other_changes_after_a_failure_need_an_answer(failed, old, new, listed, redone):
    failed.edit("d.dag", old, new)
    assert (failed.submit(), failed.code) == ("", "declined")
    assert all(words in failed.said for words in (listed, "--redo-changed", "--keep-finished"))
    assert " ".join(sorted(failed.reasons())) == redone
    kept = Lab(shutil.copytree(failed.folder, failed.folder.with_name("copy")))
    assert failed.submit(changed="redo") == redone
    assert kept.submit(changed="keep") == ("c n" if "n" in redone else "c")
    assert kept.submit(changed="redo") == ""


def test_the_setting_answers_in_advance_and_a_flag_beats_it(failed):
    failed.write("dagman.toml", '[dag]\nchanged = "keep"\n')
    failed.edit("d.dag", 'p="1"', 'p="2"')
    assert list(failed.reasons()) == ["c"]
    assert failed.submit(changed="redo") == "a b c"


def test_an_edited_rescue_file_is_taken_at_its_word(failed):
    failed.edit("d.dag", 'p="1"', 'p="2"')
    failed.edit("d.dag.rescue001", "DONE z\n", "DONE c\n")
    assert (failed.submit(), failed.code) == ("z", 0)


def test_a_rescue_file_that_is_edited_after_the_end_is_read_once(finished):
    finished.edit("d.dag.rescue001", "DONE a\n", "")
    assert finished.submit() == "a c"
    assert finished.submit() == ""


def test_dagmans_ways_to_start_elsewhere_keep_their_meaning(finished):
    assert finished.submit(rescue_from=1) == "c"
    assert finished.submit(overrides={"auto_rescue": False}) == "a b c z"
    assert finished.submit() == ""


def test_without_its_rescue_file_a_failed_dag_starts_over(failed):
    failed.remove("d.dag.rescue001")
    assert failed.submit() == "a b c z"


def test_a_redo_that_fails_is_not_forgotten(finished):
    finished.edit("step.sh", "test $1", "test x$2 != xbad || exit 1; test $1")
    finished.submit(changed="keep")
    finished.edit("d.dag", 'p="1"', 'p="bad"')
    assert (finished.submit(), finished.code) == ("a", 1)
    finished.edit("d.dag", 'p="bad"', 'p="good"')
    assert (finished.submit(), finished.code) == ("a b c", 0)


def test_noop_switches_work_off_for_nothing_and_on_for_a_run(lab):
    lab.write("t.sub", "shell = true\nqueue\n")
    lab.write("d.dag", "JOB a t.sub\nJOB b t.sub NOOP\nJOB c t.sub\nPARENT a CHILD b\nPARENT b CHILD c\n")
    assert lab.submit() == "a c"
    lab.edit("d.dag", "a t.sub", "a t.sub NOOP")
    assert lab.submit() == ""
    lab.edit("d.dag", "b t.sub NOOP", "b t.sub")
    assert lab.submit() == "b c"


def test_a_final_node_runs_only_with_others(lab):
    lab.write("d.dag", job("a", "true") + job("f", "true").replace("JOB", "FINAL"))
    assert [lab.submit(), lab.reasons(), lab.submit()] == ["a f", {}, ""]
    lab.write("d.dag", lab.read("d.dag") + job("b", "true"))
    assert lab.submit() == "b f"


def test_a_weak_child_that_ran_after_its_parent_failed_is_not_asked_about(lab):
    nodes = job("a", "sh -c 'test -e o''k'") + job("weak", "true") + job("strong", "true")
    lab.write("d.dag", f"{nodes}WEAK PARENT a CHILD weak\nPARENT a CHILD strong\n")
    assert lab.submit() == "a weak"
    lab.write("ok")
    assert [lab.submit(), lab.submit()] == ["a strong", ""]


def test_skip_if_dataflow(lab):
    flow = "skip_if_dataflow = true", "transfer_input_files = in", "transfer_output_files = out"
    lab.write("d.dag", job("a", "cp in out", *flow))
    lab.write("in", "new")
    lab.write("out", "old")
    os.utime(lab.folder / "in", (1000, 1000))
    assert (lab.submit(), lab.code, lab.read("out")) == ("", 0, "old")
    lab.edit("d.dag", "cp in out", "cat in > out")
    assert (lab.submit(), lab.read("out")) == ("a", "new")
    os.utime(lab.folder / "out", (10, 10))
    assert lab.submit(force=True) == "a"


@pytest.mark.parametrize(("declared", "role"), [("dag_inputs = in", "input"), ("", "program")])
def test_a_result_is_not_destroyed_for_a_file_that_is_gone(lab, declared, role):
    lab.write("in", "1")
    lab.write("d.dag", job("a", "cp in out", declared, "dag_expected_outputs = out"))
    lab.submit()
    lab.remove("in")
    assert [lab.submit(), lab.code, lab.read("out")] == ["", "declined", "1"]
    assert f"a: its {role} in is gone" in lab.said and "--keep-finished" in lab.said
    lab.write("in", "1")
    assert lab.submit() == "" and "nothing is left to run" in lab.said


def test_a_slip_in_a_submit_file_does_not_void_its_results(lab):
    lab.write("a.sub", "shell = true\nqueue\n")
    lab.write("d.dag", "JOB a a.sub\nJOB b a.sub\n")
    lab.submit()
    lab.edit("a.sub", "queue", "request_memory 2G\nqueue")
    assert [lab.submit(), lab.code] == ["", "declined"]
    assert "2 finished nodes cannot run again" in lab.said and "dag check" in lab.said
    lab.edit("a.sub", "memory ", "memory = ")
    assert lab.submit() == "" and "nothing is left to run" in lab.said


@pytest.mark.parametrize(("changed", "code"), [(None, "declined"), ("redo", 1)])
def test_a_slip_in_a_sub_dag_is_told_of_and_voids_none_of_its_results(lab, changed, code):
    lab.write("inner.dag", job("a", "true"))
    lab.write("d.dag", "SUBDAG EXTERNAL S inner.dag\n")
    lab.submit()
    lab.write("inner.dag", job("a", "true") + job("b", "true") + "PARNT a CHILD b\n")
    assert [lab.submit(changed=changed), lab.code] == ["", code]
    assert "S: its description cannot be read" in lab.said
    lab.edit("inner.dag", "PARNT", "PARENT")
    assert [lab.submit(), lab.code] == ["S/b", 0]


def test_a_final_node_runs_by_itself_if_it_is_new_or_edited(lab):
    lab.write("d.dag", job("a", "true"))
    lab.submit()
    lab.write("report.sh")
    lab.write("end.sub", "shell = sh report.sh $(DAG_STATUS) d.dag.run/journal\nqueue\n")
    lab.write("d.dag", job("a", "true") + "FINAL end end.sub\n")
    assert [lab.submit(), lab.submit()] == ["end", ""]
    lab.write("report.sh", "true")
    assert lab.reasons() == {"end": "its program report.sh changed"}
    lab.edit("end.sub", "sh report", "sh -e report")
    assert [lab.submit(), lab.submit()] == ["end", ""]


def test_jobs_that_were_kept_with_an_older_program_can_be_redone(lab):
    lab.write("scan", "#!/bin/sh\ntest $1 = 0 && echo old > out$1\n")
    lab.write("d.dag", job("a", "./scan $(Process)", "queue 2") + "TOLERANCE a 0 WAIT\n")
    lab.submit()
    lab.write("scan", "#!/bin/sh\necho new > out$1\n")
    assert [lab.submit(), lab.read("out0"), lab.submit()] == ["a", "old\n", ""]
    assert "1 finished node ran an older program" in lab.said
    assert [lab.submit(changed="redo"), lab.read("out0"), lab.submit(changed="redo")] == ["a", "new\n", ""]
