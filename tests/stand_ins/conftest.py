"""The stand-ins are called in this process, which saves an interpreter's start for each. Managers are real."""

import os
import signal
from contextlib import suppress

import pytest

from dagman.common.stand_in_mark import FOLDER_VARIABLE
from dagman.condor.stand_in_scripts import write_stand_ins
from dagman.stand_ins.main import run
from tests.run.project import Project
from tests.waiting import processes_in, until


@pytest.fixture
def project(tmp_path, isolated_home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_ins("bin")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "bin"))
    monkeypatch.setattr("gc.disable", lambda: None)
    yield Project(tmp_path)

    def none_is_left():
        for process in (left := processes_in(tmp_path) | processes_in(isolated_home)):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        return not left

    until(none_is_left, "the test's processes are gone")


@pytest.fixture
def condor(project, capsys):
    def call(name, *words, exits=0):
        """What it printed: its errors, if it is to fail."""
        code = run(f"condor_{name}", list(words))
        output, errors = capsys.readouterr()
        assert code == exits, errors
        return (errors if exits else output).strip()

    return call
