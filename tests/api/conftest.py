import os
import subprocess
import sys
import textwrap

import pytest

from dagman import Workflow
from tests.warm.dag import run_dag_command


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wf():
    return Workflow("w")


@pytest.fixture
def script(tmp_path):
    """Save a text as script.py, run it, and return what it printed last."""

    def run(text, **environment):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        ended = subprocess.run(
            [sys.executable, "-B", "script.py"], env=os.environ | environment, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout.splitlines()[-1]

    return run


@pytest.fixture
def dag():
    """Run a `dag` command, check its exit code, and return what it printed."""

    def run(*arguments, exits=0, cwd="."):
        ended = run_dag_command(arguments, cwd)
        assert ended.returncode == exits, ended.stdout + ended.stderr
        return ended.stdout

    return run
