"""The code and settings that the manual shows for the pool and for a stranger's backend."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.fixture
def run_beside_the_package(tmp_path):
    backend, tests = blocks("writing-a-backend.md", "python")
    (tmp_path / "my_package.py").write_text(backend)
    (tmp_path / "test_children.py").write_text(tests)
    project = tomllib.loads(blocks("writing-a-backend.md", "toml")[0])["project"]
    ((group, points),) = project["entry-points"].items()
    metadata = tmp_path / "my_package-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\nchildren = {points['children']}\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return lambda *words: subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)


def test_the_first_backend_runs_a_dag(run_beside_the_package, tmp_path):
    (tmp_path / "job.sub").write_text("shell = echo $(JOB) $_CONDOR_SLOT >>ran\nqueue\n")
    (tmp_path / "a.dag").write_text("JOB a job.sub\nJOB b job.sub\nPARENT a CHILD b\n")
    result = run_beside_the_package("dag", "submit", "--backend", "children", "a.dag")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "ran").read_text() == "a\nb\n"  # the local pool would have named a slot


def test_the_contract_suite_finds_what_the_first_backend_leaves_out(run_beside_the_package):
    chosen = "starts_and_ends or told_apart or through_a_sandbox or end_of_stderr"
    result = run_beside_the_package(sys.executable, "-m", "pytest", "-q", "-k", chosen)
    assert "2 failed, 2 passed" in result.stdout


def test_the_settings_are_accepted(pool):
    (example,) = (text for text in blocks("reference/settings.md", "toml") if text.startswith("[local]"))
    driver = pool(**tomllib.loads(example)["local"])
    assert driver.backend.check(driver.launch(attributes={"Requirements": 'Site == "lab"'}).job) == []
