"""What a release stored still opens."""

import json
import shutil

import pytest

from dagman.journal.records import decode
from tests.examples import ROOT

FORMATS = ROOT / "tests" / "formats"
SAMPLE = FORMATS / "journal-1"


@pytest.fixture
def sample(project):
    shutil.copytree(SAMPLE, project.folder, dirs_exist_ok=True)
    return project


@pytest.mark.parametrize(
    "file",
    [
        "journal-1/every-record",
        "journal-2/new-records",
        "journal-2/result-records",
        "journal-2/chirp-records",
        "journal-2/absent-records",
        "journal-2/data-records",
        "journal-2/kept-records",
    ],
)
def test_every_kind_of_record_keeps_its_fields(file):
    for line in (FORMATS / file).read_bytes().splitlines(keepends=True):
        fact, stored = decode(line), json.loads(line)
        assert type(fact).__name__ == stored.pop("e")
        del stored["crc"]
        assert {name: getattr(fact, name) for name in stored} == stored


def test_a_stored_run_tells_its_story_and_goes_on(sample):
    (sample.folder / "survey.dag.run").mkdir()
    shutil.copy(SAMPLE / "journal", sample.folder / "survey.dag.run")
    assert (sample.status()["state"], sample.status()["counts"]["done"]) == ("dead", 2)
    attempts = json.loads(sample.run("why", "flaky", "--json"))["attempts"]
    assert [attempt["verdict"] for attempt in attempts] == ["retried", "failed", "done"]
    sample.run("submit", "survey.dag")
    assert (sample.folder / "ran").read_text().split() == ["y", "last-edited"]


@pytest.mark.parametrize("name", ["pool-records-1", "journal-2"])
def test_a_job_that_ended_without_its_manager_is_collected_and_an_edit_holds(project, name):
    shutil.copytree(FORMATS / name, project.folder, dirs_exist_ok=True)
    (project.folder / "run").rename(project.folder / "survey.dag.run")
    assert (project.status()["state"], project.status()["counts"]["done"]) == ("dead", 1)
    project.run("submit", "survey.dag")
    assert (project.folder / "ran").read_text().split() == ["last-edited"]


def test_a_stored_rescue_file_is_taken_up_and_a_newer_one_refused(sample):
    text = (SAMPLE / "rescue").read_text()
    newer = sample.write("survey.dag.rescue001", text.replace("version: 2.0.1", "version: 3.0.0"))
    assert "Upgrade dagman" in sample.run("submit", "survey.dag", exits=1)
    assert "version: 3.0.0" in newer.read_text()
    newer.write_text(text)
    sample.run("submit", "survey.dag")
    assert (sample.folder / "ran").read_text().split() == ["flaky", "x", "y", "last"]
