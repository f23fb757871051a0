import json

import pytest
from typer.testing import CliRunner

from dagman.cli.main import dag_app
from tests.run.project import Project


class Viewed(Project):
    """Runs are real processes, and views run in this one, which saves starting Python for each."""

    def view(self, *words, exits=0):
        result = CliRunner().invoke(dag_app(words[0]), words, catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result.output

    def data(self, *words, exits=0):
        result = CliRunner().invoke(dag_app(words[0]), [*words, "--json"], catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return json.loads(result.stdout)

    def script(self, name, body):
        self.write(name, f"#!/bin/sh\n{body}\n").chmod(0o755)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Viewed(tmp_path)
    yield project
    project.tidy_up()


@pytest.fixture(autouse=True)
def collector_restored():
    """Commands tune the garbage collector, as they may in a process of their own."""
    import gc

    thresholds = gc.get_threshold()
    yield
    gc.enable()
    gc.set_threshold(*thresholds)
