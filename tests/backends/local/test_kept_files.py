"""Jobs do not destroy each other's outputs, nor a stream a file that the job may read."""

import errno
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from dagman._backends.worker.files.kept_files import FOLDER, KeptFiles
from dagman._backends.worker.files.scratch import FEW_BYTES
from dagman._backends.worker.protocol import Shape, Task
from dagman.backend import Ended, HoldCode
from dagman.job import Transfer
from tests.backends.local.test_clashes import assert_held, write
from tests.stork.servers import storage  # noqa: F401

SANDBOX = "should_transfer_files = YES\n"


def submit(folder, dag, sub, *flags, code=0):
    (folder / "a.dag").write_text(dag)
    (folder / "a.sub").write_text(sub)
    words = [os.path.join(os.path.dirname(sys.executable), "dag"), "submit", *flags, "a.dag"]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    return result.stdout + result.stderr


def kept(folder):
    return sorted(path.read_text().split()[0] for path in folder.glob(f"{FOLDER}/*"))


@pytest.mark.parametrize("size", [0, 2 * FEW_BYTES])
def test_stray_files_are_kept_and_stop_no_job(tmp_path, size):
    job = f"shell = echo $(Process) >result; head -c {size} /dev/zero >>result; echo 1 | tee same >own$(Process)\n"
    said = submit(tmp_path, "JOB A a.sub\n", f"{SANDBOX}{job}queue 8", "--cpus", "8")
    assert sorted([*kept(tmp_path), (tmp_path / "result").read_text().split()[0]]) == list("01234567")
    assert said.count("several jobs wrote") == 1


@pytest.mark.parametrize("more", ["", "; echo 1 >$(JOB)\ntransfer_output_files = result, $(JOB)"])
def test_a_node_that_would_destroy_a_result_is_held_though_it_runs_later(tmp_path, more):
    dag = "JOB P a.sub NOOP\nJOB A a.sub\nJOB B a.sub\nPARENT P CHILD A B\n"
    said = submit(tmp_path, dag, f"{SANDBOX}shell = echo $(JOB) >result{more}\n", "-maxjobs", "1", code=1)
    assert "B: several jobs wrote" in said
    assert (kept(tmp_path), (tmp_path / "result").read_text()) == (["A"], "B\n")


def test_jobs_that_take_turns_may_update_one_input_and_share_a_stream(tmp_path):
    (tmp_path / "sum").touch()
    job = "shell = echo $(Process) | tee -a sum\ntransfer_input_files = sum\noutput = log\noutput_destination = .\n"
    submit(tmp_path, "JOB A a.sub\n", f"{job}queue 3", "--cpus", "1")
    assert (kept(tmp_path), (tmp_path / "sum").read_text()) == ([], "0\n1\n2\n")


def test_children_retries_and_later_runs_replace_a_file(tmp_path):
    dag = "JOB A a.sub\nJOB B a.sub\nFINAL F a.sub\nPARENT A CHILD B\nRETRY ALL_NODES 1\n"
    dag += "SCRIPT PRE A /bin/cp a.sub result\n"
    job = "shell = echo $(JOB) $$ >result; [ $(RETRY) = 1 -o $(JOB) = F ]\nmax_retries = 1\n"
    for _ in range(2):
        assert FOLDER not in submit(tmp_path, dag, SANDBOX + job, "-force")
        assert (kept(tmp_path), (tmp_path / "result").read_text()[0]) == ([], "F")


def test_a_file_is_kept_without_hard_links(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", link)
    files = KeptFiles(Task(Shape("", "", {}), "1", ready_at=time.time() - 5))
    for text in "ab":
        (tmp_path / "new").write_text(text)
        files.put(str(tmp_path / "new"), str(tmp_path / "result"))
    assert (kept(tmp_path), (tmp_path / "result").read_text()) == (["a"], "b")


@pytest.mark.parametrize("protocol", ["webdav", "s3"])
def test_at_a_url_the_first_job_keeps_the_name(storage, driver, monkeypatch, protocol):  # noqa: F811
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store = storage.store(protocol)

    def deliver(text, ready_at):
        launch = driver.launch(f"printf {text} >r#1", transfer=Transfer(sandbox=True, destination=store.base))
        driver.submit(replace(launch, ready_at=ready_at))
        return driver.last(launch).reason

    began = time.time()
    assert (deliver("a", began), FOLDER in deliver("b", began)) == ("", True)
    assert (store.get("r#1"), store.get(f"{FOLDER}/r#1.2.0.1")) == (b"a", b"b")
    assert (deliver("c", time.time()), store.get("r#1")) == ("", b"c")


@pytest.mark.parametrize("argument", ["data", "./data", "--in=data", "sort data | uniq"])
def test_a_stream_does_not_empty_a_file_that_the_arguments_name(driver, argument):
    write(driver, {"data": "kept"})
    fields = {"arguments": [argument], "output": str(driver.folder / "data")}
    assert_held(driver.run("echo log", **fields), HoldCode.CANNOT_OPEN_OUTPUT, "arguments name")
    assert driver.lines("data") == ["kept"]
    (driver.folder / "data").unlink()
    assert [type(driver.run("echo log", **fields)) for _ in range(2)] == [Ended, Ended]


@pytest.mark.parametrize("argument", ["other/data", "data.in", "echo x >> data"])
def test_other_arguments_do_not_count(driver, argument):
    write(driver, {"data": "old"})
    assert isinstance(driver.run(arguments=[argument], output=str(driver.folder / "data")), Ended)


def test_a_file_in_a_listed_folder_is_kept_once_when_a_stream_replaces_it(driver):
    write(driver, {"in/data": "old"})
    fields = {"transfer": Transfer(sandbox=True, inputs=("in/",)), "output": str(driver.folder / "in/data")}
    for _ in range(2):
        assert driver.run("echo new; cat data", **fields).code == 0
    assert (kept(driver.folder / "in"), driver.lines("in/data")) == (["old"], ["new", "new", "old"])
