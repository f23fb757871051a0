import json
import os

import pytest

from dagman.engine.facts import NodeDone
from dagman.engine.state.nodes import DONE
from dagman.folder.layout import RunFolder
from dagman.journal.file import read_facts, survey
from dagman.journal.records import encode
from dagman.recovery.replay import loader_for, replay
from dagman.run.manager import StopRequests
from dagman.run.submit import run_dag
from dagman.run.watcher import Watcher
from dagman.settings import Options


@pytest.fixture
def finished(project):
    """A run that has succeeded: the records of its journal."""
    project.write("inner.dag", "JOB X gate.sub\n")
    project.dag(
        "AB",
        "SCRIPT POST A gate.sh post",
        "SUBDAG EXTERNAL S inner.dag",
        "PARENT A CHILD S",
        "PARENT S CHILD B",
    )
    project.open("all")
    project.submit()
    (project.folder / "ledger").write_text("")
    return project.journal.read_bytes().splitlines(keepends=True)


def steps_that_ended(records):
    steps, ended = {}, set()
    for record in map(json.loads, records):
        if record["e"] == "Submitted":
            steps[str(record["cluster"])] = record["node"]
        elif record["e"] == "ScriptLaunched":
            steps[record["tag"]] = record["kind"]
        elif record["e"] == "Ended":
            ended.add(steps[record["tag"].partition(".")[0]])
    return ended


def test_a_cut_at_any_byte_keeps_exactly_the_whole_records(project, finished):
    folder = RunFolder(str(project.folder / "d.dag"))
    for count, torn in enumerate(finished):
        sound = b"".join(finished[:count])
        done = {record["node"] for record in map(json.loads, finished[:count]) if record["e"] == "NodeDone"}
        project.journal.write_bytes(sound + torn)
        for length in reversed(range(len(torn))):
            os.truncate(project.journal, len(sound) + length)
            run, sound_length, torn_bytes = survey(folder.journal)
            assert (sound_length, torn_bytes) == (len(sound), length)
            assert (run is not None) == (b"DagOpened" in sound)
            # A replay costs far more than a survey. The last cuts are in the checksum and just after it.
            if run and length in (0, 1, len(torn) // 2, *(len(torn) - lost for lost in (8, 2, 1))):
                root = replay(folder, run, loader_for(run)).engine.root
                assert {root.graph.names[node] for node in root.nodes.having(DONE)} == done - {"X"}


def test_after_a_cut_in_any_record_the_run_does_just_what_is_left(project, finished):
    for count, torn in enumerate(finished):
        project.journal.write_bytes(b"".join(finished[:count]) + torn[:30])
        (project.folder / "ledger").write_text("")
        summary = run_dag(Options(("d.dag",)), str(project.folder), Watcher(), StopRequests())
        assert summary["exit_code"] == 0
        assert project.ran == dict.fromkeys({"A", "post", "X", "B"} - steps_that_ended(finished[:count]), 1)


def test_a_zeroed_tail_costs_only_its_records_and_is_reported(project, finished):
    project.journal.write_bytes(b"".join(finished[:-3]) + bytes(4096))
    assert "the last 4096 bytes of the journal" in project.submit()
    assert not project.ran


def test_damage_in_the_middle_is_never_read_as_success(project):
    project.dag("AB")
    project.write("A.fails")
    project.open("A")
    project.start()
    project.await_records("NodeFailed")
    project.crash()
    project.open("B")
    damaged = project.journal.read_bytes().replace(b'"code":3', b'"code":0', 1)
    project.journal.write_bytes(damaged)
    assert "the journal is damaged here" in project.submit(exits=1)
    assert project.journal.read_bytes() == damaged
    project.submit("-DoRecovery", exits=1)
    assert project.marked_done() == {"B"}


def test_a_journal_from_a_newer_version_is_refused_and_left_alone(project, finished):
    newer = b"".join(finished).replace(b'"version":2', b'"version":3')
    project.journal.write_bytes(newer)
    (project.journal.parent / "status.json").unlink()
    for command in (["submit", "-force"], ["status"], ["rerun"]):
        assert "Upgrade dagman" in project.run(*command, "d.dag", exits=1)
    assert project.journal.read_bytes() == newer


@pytest.mark.parametrize("damaged", [0, 1, *range(400, 500, 9), 1998])
def test_damage_in_a_long_journal_costs_its_line_alone_and_is_placed(tmp_path, damaged):
    facts = [NodeDone(1.0, 1, f"n{number}") for number in range(2000)]
    lines = list(map(encode, facts))
    lines[damaged] = lines[damaged].replace(b'"n', b'"m')
    (tmp_path / "journal").write_bytes(b"".join(lines) + lines[5][:20])
    problems = []
    assert (
        list(read_facts(str(tmp_path / "journal"), 0, problems.append))
        == facts[:damaged] + facts[damaged + 1 :]
    )
    assert [problem.place.line for problem in problems] == [damaged + 1]
