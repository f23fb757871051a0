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
