"""`dag submit --dry-run` and `--order critical-path`."""

import os
import random

import pytest

from tests.views.recorded import Fate, record_run

LENGTHS = {"A": 100, "B": 300, "C": 50, "D": 50, "E": 50, "F": 20}
DIAMOND = (
    "".join(f"JOB {name} j.sub\n" for name in LENGTHS) + "PARENT A CHILD B C D E\nPARENT B C D E CHILD F\n"
)


def forecast(project, *flags, exits=0):
    return project.data("submit", "--dry-run", *flags, "d.dag", exits=exits)


def names(timed):
    return "".join(each["node"] for each in timed)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "flags, more, seconds, limit",
    [
        (["--cpus", "4"], "", 420, None),
        (["--cpus", "1"], "", 570, "the local pool's CPUs (1)"),
        (["--cpus", "4", "-maxjobs", "1"], "", 570, "-maxjobs 1"),
        (["--cpus", "4"], "CATEGORY ALL_NODES c\nMAXJOBS c 1\n", 570, 'the category "c" (MAXJOBS 1)'),
        (
            ["--cpus", "4", "--memory", "1G"],
            'VARS ALL_NODES request_memory="600M"\n',
            570,
            "memory (1,024 MiB)",
        ),
        (["--cpus", "4", "--starts-per-second", "0.005"], "", 1020, "--starts-per-second"),
    ],
)
def test_the_time_and_the_limit_that_binds(project, flags, more, seconds, limit):
    record_run(project.folder, DIAMOND, lambda name, _: Fate(LENGTHS[name]))
    project.write("d.dag", DIAMOND + more)
    result = forecast(project, "-force", *flags)
    assert (result["seconds"], names(result["critical_path"])) == (seconds, "ABF")
    assert result["binding_limit"].endswith(limit) if limit else result["binding_limit"] is None


@pytest.mark.parametrize("cpus, max_jobs", [(8, 0), (3, 0), (8, 5)])
def test_the_forecast_holds_for_a_next_run_whose_jobs_vary(project, tmp_path_factory, cpus, max_jobs):
    chance = random.Random(1)
    text = "".join(f"JOB n{number} j.sub\n" for number in range(120))
    text += "".join(f"PARENT n{chance.randrange(number)} CHILD n{number}\n" for number in range(10, 120))
    usual = {f"n{number}": chance.lognormvariate(4, 0.8) for number in range(120)}

    def fate_of(name, _):
        return Fate(usual[name] * chance.uniform(0.95, 1.05))

    record_run(project.folder, text, fate_of, cpus=8)
    expected = forecast(project, "-force", "--cpus", str(cpus), "-maxjobs", str(max_jobs))["seconds"]
    summary = project.data(
        "status", record_run(tmp_path_factory.mktemp("next"), text, fate_of, cpus, max_jobs).dag_file
    )
    assert expected == pytest.approx(summary["updated"] - summary["started"], rel=0.1)


def test_it_shows_what_is_done_and_changes_nothing(project):
    project.dag("ABC", "PARENT A CHILD B", "PARENT B CHILD C")
    before = files_in(project.folder)
    first = forecast(project)
    assert (names(first["would_run"]), first["seconds"]) == ("ABC", None)
    assert files_in(project.folder) == before
    project.open("all")
    project.write("B.fails")
    project.submit(exits=1)
    before = files_in(project.folder)
    again = forecast(project)
    assert (names(again["would_run"]), again["already_done"], names(again["critical_path"])) == (
        "BC",
        1,
        "BC",
    )
    assert names(forecast(project, "-force")["would_run"]) == "ABC"
    assert "2 nodes would run, and 1 are done already" in project.view("submit", "--dry-run", "d.dag")
    assert files_in(project.folder) == before


def test_after_a_crash_it_goes_on_from_the_journal(project):
    folder = record_run(project.folder, DIAMOND, lambda name, _: Fate(LENGTHS[name]))
    with open(folder.journal, "rb") as journal:
        os.truncate(folder.journal, journal.read().rindex(b'{"e":"Submitted"'))
    assert names(forecast(project)["would_run"]) == "F"


def test_it_copes_with_every_kind_of_node(project):
    project.write("inner.dag", "JOB X gate.sub\nSUBDAG EXTERNAL again inner.dag\n")
    lines = ["SERVICE V gate.sub", "FINAL Z gate.sub", "JOB N gate.sub NOOP", "JOB G generated.sub"]
    lines += [
        "SUBDAG EXTERNAL S inner.dag",
        "SCRIPT PRE A gate.sh",
        "SCRIPT POST N gate.sh",
        "PARENT A CHILD N G S",
    ]
    project.dag("A", *lines)
    assert {each["node"] for each in forecast(project)["would_run"]} == {"V", "A", "G", "S/X", "S/again", "Z"}


def test_it_tells_what_could_never_run(project):
    project.dag("ABC", 'VARS A request_cpus="3"', "CATEGORY B none", "MAXJOBS none 0")
    result = forecast(project, "--cpus", "2", exits=1)
    assert (names(result["would_run"]), result["would_not_run"]) == ("C", 2)
    assert result["would_fail"] == {"A": "it asks for more than the local pool's CPUs (2)"}


def test_critical_path_order_goes_by_depth_and_below_priority(project):
    project.dag("ABCDE", "PARENT B CHILD C", "PARENT C CHILD D", "PRIORITY E 1")
    project.open("all")
    project.submit("-maxjobs", "1", "--order", "critical-path")
    assert "".join(project.ran) == "EBCAD"
    assert names(forecast(project, "-force", "-maxjobs", "1")["would_run"]) == "EABCD"


def test_critical_path_order_goes_by_past_durations(project):
    text = "JOB A j.sub\nJOB B j.sub\nJOB C j.sub\nJOB L j.sub\nPARENT A CHILD B\n"
    record_run(project.folder, text, lambda name, _: Fate(300 if name == "L" else 100))
    assert forecast(project, "-force", "--cpus", "2")["seconds"] == 400
    ordered = forecast(project, "-force", "--cpus", "2", "--order", "critical-path")
    assert (names(ordered["would_run"])[0], ordered["seconds"]) == ("L", 300)


def test_work_behind_a_sub_dag_counts_for_its_nodes(project):
    project.write("inner.dag", "JOB X gate.sub\n")
    project.dag(
        "ABCDE", "SUBDAG EXTERNAL S inner.dag", "PARENT A CHILD B", "PARENT S CHILD C", "PARENT C CHILD D"
    )
    assert forecast(project, "--cpus", "1", "--order", "critical-path")["would_run"][0]["node"] == "S/X"
