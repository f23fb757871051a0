"""What a run keeps of the one before it, and how commands find a run."""

import re
import shutil
import subprocess
import sys

import pytest


@pytest.fixture
def failed(project):
    """A run on the backend `big`, whose one node fails until it is mended."""
    project.write("dagman.toml", '[big]\ntype = "local"\n')
    project.dag("A")
    project.open("all")
    project.write("A.fails")
    project.run("submit", "--backend", "big", "-maxjobs", "3", "-include_env", "K", "d.dag", exits=1)
    return project


def flags(project):
    options = project.records("RunStarted")[-1]["options"]
    backend = project.records("Launched")[-1].get("backend", "local")
    return backend, options.get("overrides", {}).get("max_jobs"), options.get("include_env")


@pytest.mark.parametrize(
    ("given", "expected", "told"),
    [
        ("", ("big", 3, ["K"]), "last run: --backend big -include_env K -maxjobs 3."),
        ("-DoRescueFrom 1", ("big", 3, ["K"]), "last run: --backend big"),
        ("--backend local -maxjobs 0", ("local", 0, ["K"]), "last run: -include_env K."),
        ("--forget-flags", ("local", None, None), "Going on from"),
        ("-force", ("local", None, None), "keeps no flag of the last run, which had --backend big"),
    ],
)
def test_going_on_keeps_the_flags_that_are_not_given_and_says_so(failed, given, expected, told):
    assert told in failed.run("submit", *given.split(), "d.dag", exits=1)
    assert flags(failed) == expected
    failed.run("submit", "d.dag", exits=1)
    assert flags(failed) == expected, "and so does the run after that"


def test_a_preview_and_the_run_after_dag_rerun_keep_them_too(failed):
    (failed.folder / "A.fails").unlink()
    assert "--backend big" in failed.run("submit", "--dry-run", "d.dag")
    failed.run("submit", "d.dag")
    failed.run("rerun", "A", "--yes")
    failed.run("submit", "d.dag")
    assert (flags(failed), failed.ran) == (("big", 3, ["K"]), {"A": 3})


@pytest.mark.parametrize("how", ["failed", "crashed"])
def test_a_backend_is_kept_when_the_settings_that_named_it_are_not_read(project, monkeypatch, how):
    project.write("dagman.toml", '[big]\ntype = "local"\n')
    settings = project.write("site.toml", 'backend = "big"\n[big]\ntype = "local"\n')
    monkeypatch.setenv("DAGMAN_SETTINGS", str(settings))
    project.dag("AB", "PARENT A CHILD B")
    project.write("B.fails")
    manager = project.start()
    project.await_start("A")
    if how == "crashed":
        project.crash()
    project.open("all")
    manager.wait()
    monkeypatch.delenv("DAGMAN_SETTINGS")
    project.submit(exits=1)
    assert flags(project)[0] == "big"


def test_a_backend_that_the_settings_name_anew_replaces_the_one_that_they_named(project):
    project.dag("A")
    project.open("all")
    project.write("A.fails")
    for backend in ("big", "local"):
        project.write("dagman.toml", f'backend = "{backend}"\n[big]\ntype = "local"\n')
        assert "flags" not in project.run("submit", "d.dag", exits=1)
        assert flags(project)[0] == backend


def test_the_rescue_file_has_them_when_the_run_folder_is_gone(failed):
    rescue = failed.folder / "d.dag.rescue001"
    whole = rescue.read_bytes()
    shutil.rmtree(failed.folder / "d.dag.run")
    rescue.write_bytes(whole.replace(b"big", b"bag"))
    assert "rescue001:5: error: the flags of the last run are damaged" in failed.submit(exits=1)
    rescue.write_bytes(whole.replace(b"\n", b"\r\n"))
    assert "last run: --backend big" in failed.submit("-insert_env", "T=hunter2", exits=1)
    assert flags(failed) == ("big", 3, ["K"])
    shutil.rmtree(failed.folder / "d.dag.run")
    assert "Give -insert_env again" in failed.submit(exits=1)
    failed.submit("--forget-flags", exits=1)
    assert flags(failed) == ("local", None, None)


def test_a_rescue_file_does_not_show_the_values_of_submit_commands(project):
    settings = "job_commands={'environment': 'K=hunter2'}, insert_env={'T': 'hunter2'}, notify='true hunter2'"
    script = f"import dagman; wf = dagman.Workflow('d'); wf.shell('false'); wf.run({settings})"
    subprocess.run([sys.executable, "-c", script], cwd=project.folder, check=True, capture_output=True)
    text = (project.folder / "d.dag.rescue001").read_text()
    assert "environment" in text and "hunter2" not in text


@pytest.fixture
def half_done_sub_dag(project):
    """P has run, and of the sub-DAG after it X has, and Y has failed."""
    project.write("deep.dag", "JOB X gate.sub\nJOB Y gate.sub\nPARENT X CHILD Y\n")
    project.write("inner.dag", "SUBDAG EXTERNAL T deep.dag\n")
    project.dag("P", "SUBDAG EXTERNAL S inner.dag", "PARENT P CHILD S", "SAVE_POINT_FILE P start")
    project.open(*"PXY")
    project.write("Y.fails")
    project.submit(exits=1)
    (project.folder / "Y.fails").unlink()
    return project


def test_a_sub_dag_that_a_forced_run_did_not_reach_still_starts_over(half_done_sub_dag):
    project = half_done_sub_dag
    project.write("P.fails")
    project.submit("-force", exits=1)
    project.submit(exits=1)
    (project.folder / "P.fails").unlink()
    assert "S/T/X" in project.submit("--dry-run")
    project.write("Y.fails")
    project.submit(exits=1)
    assert project.ran["X"] == 2
    project.submit(exits=1)
    assert project.ran["X"] == 2, "once it has started over, it goes on"


def test_a_sub_dag_that_dag_rerun_did_not_reach_still_starts_over(half_done_sub_dag):
    project = half_done_sub_dag
    with open(project.folder / "d.dag", "a") as dag:
        dag.write("JOB L gate.sub\n")
    project.write("Y.fails")
    manager = project.start()
    project.await_records("NodeFailed", 6)
    project.write("P.fails")
    project.run("rerun", "P", "--yes")
    project.open("L")
    assert manager.wait() == 1
    for name in "PY":
        (project.folder / f"{name}.fails").unlink()
    project.submit()
    assert project.ran["X"] == 2


def test_a_sub_dag_after_a_save_point_starts_over(half_done_sub_dag):
    half_done_sub_dag.submit("-load_save", "start")
    assert half_done_sub_dag.ran == {"P": 2, "X": 2, "Y": 2}


def test_a_forced_sub_dag_starts_over_after_its_pre_script_has_failed(half_done_sub_dag):
    project = half_done_sub_dag
    project.dag("", "SUBDAG EXTERNAL S inner.dag", "SCRIPT PRE S /usr/bin/env test $RETRY = 1", "RETRY S 1")
    project.submit("-force")
    assert project.ran["X"] == 2


@pytest.mark.parametrize("file", ["d.dag", "inner.dag"])
def test_a_dag_that_was_emptied_under_a_dead_manager_is_no_success(project, file):
    project.write("inner.dag", "JOB X gate.sub\n")
    project.dag("", "SUBDAG EXTERNAL S inner.dag")
    project.start()
    project.await_start("X")
    project.crash()
    whole = (project.folder / file).read_text()
    project.write(file)
    assert f"{file}: error: this file has no nodes any more" in project.submit(exits=1)
    project.write(file, whole)
    project.open("X")
    project.submit()
    assert project.ran == {"X": 1}


def test_a_value_that_is_not_stored_is_asked_for(failed):
    said = failed.run("submit", "-insert_env", "T=hunter2", "d.dag", exits=1)
    assert "again, with the run's -insert_env:" in said
    assert "--forget-flags" in failed.run("submit", "d.dag", exits=1)
    assert failed.ran == {"A": 2}
    failed.run("submit", "-insert_env", "T=hunter2", "d.dag", exits=1)
    failed.run("submit", "--forget-flags", "d.dag", exits=1)
    assert failed.ran == {"A": 4}


def test_a_python_workflow_keeps_them_after_a_failure_only(project):
    project.write("dagman.toml", '[big]\ntype = "local"\n')

    def run(line, settings=""):
        script = f"import dagman; wf = dagman.Workflow('d'); wf.shell({line!r}, name='A'); wf.run({settings})"
        subprocess.run([sys.executable, "-c", script], cwd=project.folder, check=True, capture_output=True)
        return flags(project)

    assert run("false", "backend='big', include_env=['K']") == ("big", None, ["K"])
    assert run("false", "include_env=[]") == ("big", None, None)
    assert run("true") == ("big", None, None)
    assert run("true again") == ("local", None, None)


@pytest.mark.parametrize("words", ["sub/a.dag", "-usedagdir sub/a.dag sub/b.dag", "{far}/a.dag"])
def test_commands_find_a_run_whose_dag_lies_elsewhere(project, tmp_path_factory, words):
    far = tmp_path_factory.mktemp("far")
    (project.folder / "sub").mkdir()
    for path in (project.folder / "sub/a.dag", project.folder / "sub/b.dag", far / "a.dag"):
        path.write_text("JOB A {\nshell = true\n}\n")
    words = words.format(far=far).split()
    project.run("submit", *words)
    assert project.status()["state"] == "succeeded"
    assert "succeeded" in project.run("status", words[-1])
    assert "Name one of: " in project.run("status", "a.dag", exits=1)

    project.write("d.dag", "JOB A {\nshell = true\n}\n")
    project.submit()
    assert "2 DAGs have run" in project.run("status", exits=1)
    for folder in (project.folder / "sub", far):
        shutil.rmtree(folder)
    assert project.status()["file"].endswith("/d.dag")


@pytest.mark.parametrize("setting", ["true", "false"])
def test_the_suggested_command_skips_finished_nodes(project, setting):
    project.write("config", f"DAGMAN_AUTO_RESCUE = {setting}\n")
    project.dag("AB")
    project.open("all")
    project.write("B.fails")
    said = project.submit("-config", "config", exits=1)
    for _ in range(2):
        said = project.run(*re.search(r'run "dag (.*?)" again', said)[1].split(), exits=1)
    assert project.ran == {"A": 1, "B": 3}
