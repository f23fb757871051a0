"""Declared outputs are whole and the node's own, in `.dag` files."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest


def job(project, script, outputs="out", *lines, dag="", queue=1):
    project.write("job.sh", f"#!/bin/sh\nset -e\n{script}\n").chmod(0o755)
    commands = [
        "executable = job.sh",
        "arguments = $(Process)",
        f'dag_expected_outputs = "{outputs}"',
        *lines,
    ]
    project.write("job.sub", "\n".join([*commands, f"queue {queue}\n"]))
    project.write("d.dag", f"JOB A job.sub\n{dag}\n")


def transfer(project, source, destination, more="", kind="transfer"):
    ends = f'src_url = "{project.folder}/{source}"; dest_url = "{project.folder}/{destination}";'
    project.write("t.stork", f'[ dap_type = "{kind}"; {ends} {more} ]\n')
    project.write("d.dag", "DATA T t.stork\n")


def tree(top):
    return {str(path.relative_to(top)): path.read_text() for path in Path(top).rglob("*") if path.is_file()}


def kept(project):
    return sorted(
        (name.partition("/")[2], text) for name, text in tree(project.folder / "d.files/kept").items()
    )


def failed(project):
    return tree(project.folder / "d.files/failed")


def test_a_folder_that_the_job_makes_is_gone_when_it_runs_again(project):
    job(project, "mkdir out out/in; ln -s in out/link; touch out/in/$(cat name); chmod 500 out/in")
    for name in "ab":
        project.write("name", name)
        project.submit("-force")
    assert tree(project.folder / "out") == {"in/b": ""}
    assert not (project.folder / "d.files").exists()


def test_a_folder_that_the_user_made_stays_and_their_files_in_it_are_kept(project):
    (project.folder / "out").mkdir()
    project.write("out/notes", "mine")
    job(project, "echo new > out/one; echo new > out/two")
    assert "'out/notes', which this workflow did not make" in project.submit()
    project.write("out/two", "edited")
    assert "'out/two', which has been edited" in project.submit("-force")
    assert tree(project.folder / "out") == {"one": "new\n", "two": "new\n"}
    assert kept(project) == [("out/notes", "mine"), ("out/two", "edited")]


def test_what_a_link_leads_to_is_not_the_nodes_own(project):
    (project.folder / "reference").mkdir()
    project.write("reference/genome", "ACGT")
    job(project, "ln -s reference out")
    project.submit()
    project.submit("-force")
    assert os.listdir(project.folder / "reference") == ["genome"]


def test_a_folder_that_the_user_linked_to_another_place_is_emptied_there(project):
    (project.folder / "scratch").mkdir()
    (project.folder / "out").symlink_to("scratch")
    job(project, "sleep 0.05; touch out/$(cat name)")
    for name in "ab":
        project.write("name", name)
        project.submit("-force")
    assert os.listdir(project.folder / "scratch") == ["b"]


def test_inputs_logs_and_other_nodes_outputs_stay_in_an_output_folder(project):
    (project.folder / "out").mkdir()
    project.write("out/settings", "given")
    other = 'JOB B {\nshell = echo b > out/b\ndag_expected_outputs = "out/b"\n}\nPARENT B CHILD A'
    job(
        project,
        "cat out/settings out/b > out/a",
        "out",
        "dag_inputs = out/settings",
        "log = out/log",
        dag=other,
    )
    project.submit()
    assert (tree(project.folder / "out")["a"], kept(project)) == ("givenb\n", [])


def test_what_a_pre_script_has_put_there_stays(project):
    project.write("pre.sh", "#!/bin/sh\nmkdir -p out; echo start > out/config\n").chmod(0o755)
    job(project, "cp out/config out/result", dag="SCRIPT PRE A pre.sh")
    project.submit()
    project.submit("-force")
    assert (tree(project.folder / "out")["result"], kept(project)) == ("start\n", [])


def test_a_failed_nodes_outputs_are_moved_aside_after_its_post_script_until_it_succeeds(project):
    project.write("post.sh", '#!/bin/sh\ncp file seen; exit "$1"\n').chmod(0o755)
    lines = "RETRY A 1\nSCRIPT POST A post.sh $RETURN"
    job(project, "mkdir out; echo half >> out/part; echo half >> file; test -e mended", "out file", dag=lines)
    assert "What A left unfinished is in d.files/failed/A" in project.submit(exits=1)
    assert failed(project) == {"A/out/part": "half\n", "A/file": "half\n"}
    assert [(project.folder / name).exists() for name in ("out", "file", "seen")] == [False, False, True]
    project.write("mended")
    project.submit()
    assert not (project.folder / "d.files").exists()


def test_only_the_failed_jobs_of_a_node_lose_their_outputs(project):
    wait = "until grep -q Ended d.dag.run/journal; do sleep 0.05; done"
    script = f"echo $1 > part$1; [ $1 = 0 ] || {{ {wait}; false; }}"
    job(project, script, "part$(Process)", queue=2)
    project.submit(exits=1)
    assert (failed(project), (project.folder / "part0").exists()) == ({"A/part1": "1\n"}, True)


def test_a_folder_that_all_its_jobs_fill_is_emptied_once(project):
    job(project, "mkdir -p out; touch out/$1", queue=40)
    project.submit()
    assert len(os.listdir(project.folder / "out")) == 40


@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_a_node_that_is_stopped_or_fails_without_its_manager_leaves_nothing(project, ending):
    job(project, "echo half > out; ./gate.sh A")
    project.write("A.fails")
    manager = project.start()
    project.await_start("A")
    if ending == "stop":
        project.run("stop")
        manager.wait()
    else:
        project.crash()
        project.open("A")
        project.submit(exits=1)
    assert (failed(project), (project.folder / "out").exists()) == ({"A/out": "half\n"}, False)


def test_a_job_that_is_released_starts_with_an_empty_folder(project):
    job(project, "mkdir out; touch out/$$; ./gate.sh A")
    manager = project.start()
    project.await_start("A")
    project.run("hold", "A")
    project.await_records("Interrupted")
    project.open("A")
    project.run("release", "A")
    assert (manager.wait(), len(os.listdir(project.folder / "out")), kept(project)) == (0, 1, [])


def test_a_job_is_held_if_a_file_in_its_way_cannot_be_kept(project):
    project.write("out", "mine")
    project.write("d.files", "in the way")
    job(project, "echo new > out")
    project.start()
    project.await_records("JobHeld")
    assert "Rename it" in project.records("JobHeld")[0]["reason"]
    assert (project.folder / "out").read_text() == "mine"


@pytest.fixture
def other_disk(project):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == project.folder.stat().st_dev:
        pytest.skip("needs a second file system")
    (project.folder / "far").symlink_to(folder := tempfile.mkdtemp(dir="/dev/shm"))
    yield Path(folder)
    shutil.rmtree(folder)


def test_a_file_on_another_file_system_is_kept_there(project, other_disk):
    project.write("far/out", "mine")
    job(project, "echo half > far/out; test -e mended", "far/out")
    project.submit(exits=1)
    assert (kept(project), failed(project)) == ([("far/out", "mine")], {"A/far/out": "half\n"})
    project.write("mended")
    project.submit()
    assert list(tree(other_disk / ".dagman-kept").values()) == ["mine"]


@pytest.mark.parametrize("mode", ["YES", "IF_NEEDED"])
def test_transfer_output_files_do_not_destroy_a_users_file(project, mode):
    project.write("result", "mine")
    job(project, "echo new > result", "", "transfer_output_files = result", f"should_transfer_files = {mode}")
    project.submit()
    project.submit("-force")
    assert kept(project) == [("result", "mine")]


@pytest.mark.parametrize("more", ["", "inplace = true;"])
def test_a_transfer_keeps_a_users_file_and_not_its_own(project, more):
    project.write("mine", "a week of work")
    transfer(project, "source", "mine", more)
    for text in ("new", "newer"):
        project.write("source", text)
        project.submit("-force")
    assert ((project.folder / "mine").read_text(), kept(project)) == ("newer", [("mine", "a week of work")])
    assert os.listdir(project.folder / "d.files") == ["kept"]


def test_a_sync_keeps_what_it_replaces_and_what_it_deletes(project):
    for name, text in {
        "out/a": "mine",
        "out/same": "=",
        "out/extra": "more",
        "in/a": "new",
        "in/same": "=",
    }.items():
        (project.folder / name).parent.mkdir(exist_ok=True)
        project.write(name, text)
    transfer(project, "in/", "out/", "replace_newer = true;", "sync")
    project.submit()
    assert tree(project.folder / "out") == {"a": "new", "same": "="}
    assert kept(project) == [("out/a", "mine"), ("out/extra", "more")]


def test_an_output_that_is_declared_only_by_an_edit_is_not_taken_for_a_leftover(project):
    project.write("other", "mine")
    job(project, "touch out; ./gate.sh A; echo new > other")
    manager = project.start()
    project.await_start("A")
    project.run("hold", "A")
    project.await_records("Interrupted")
    project.write("job.sub", (project.folder / "job.sub").read_text().replace('"out"', '"other"'))
    project.write("d.dag", "JOB first job.sub NOOP\nJOB A job.sub\n")
    project.run("reload")
    project.open("A")
    project.run("release", "A")
    assert (manager.wait(), kept(project)) == (0, [("other", "mine")])
