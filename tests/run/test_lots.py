"""A DAG whose reserves compete for a quota finishes what it can, or ends saying why it cannot."""

import re
import shutil
import subprocess
from itertools import pairwise

import pytest

from stork import Queue
from tests.stork.queue.support import kill_scheduler
from tests.waiting import until

TAKE = '[dap_type=reserve; dest_host="stage"; reserve_size="$(size)"; reserve_id="$(lot)"; duration="$(duration)"]'


@pytest.fixture(autouse=True)
def staging(project):
    project.write("dagman.toml", '[stork.quotas]\nstage = "10 MB"\n')
    project.write("take.stork", TAKE)
    project.write("give.stork", '[dap_type=release; reserve_id="$(lot)"]')
    project.open("all")
    yield
    for log in project.folder.rglob("scheduler.log"):
        kill_scheduler(log.parent)
        assert log.read_text() == ""


def take(lot, size=6, duration=0):
    return f'DATA take_{lot} take.stork\nVARS take_{lot} lot="{lot}" size="{size}" duration="{duration}"'


def give(lot):
    return f'DATA give_{lot} give.stork\nVARS give_{lot} lot="{lot}"'


def chain(*nodes):
    return "\n".join(f"PARENT {parent} CHILD {child}" for parent, child in pairwise(nodes))


def branch(lot, size=6, duration=0):
    """Its job has the name of the lot."""
    return "\n".join(
        [
            take(lot, size, duration),
            f"JOB {lot} gate.sub",
            give(lot),
            chain(f"take_{lot}", lot, f"give_{lot}"),
        ]
    )


def held_lots(project):
    return [lot.reserve_id for lot in Queue(str(project.folder / "d.dag.run/stork/queue")).summary().lots]


@pytest.mark.parametrize(
    "flags, line",
    [(["-maxjobs", "1"], ""), (["-maxidle", "1"], ""), ([], "CATEGORY ALL_NODES all\nMAXJOBS all 2")],
)
def test_reserves_that_wait_fill_no_limit(project, flags, line):
    project.dag("", *map(branch, "abcd"), line)
    project.submit(*flags)
    assert project.ran == dict.fromkeys("abcd", 1)


def test_transfers_and_sub_dags_that_wait_give_up_their_slots_only_at_a_standstill(project):
    project.write("input", "x")
    project.write(
        "fill.stork", TAKE + '[dap_type=transfer; src_url="input"; dest_url="stage/"; reserve_id="$(lot)"]'
    )
    project.write("inner.dag", branch("c"))
    filling = branch("b").replace("take.stork", "fill.stork")
    project.dag("", branch("a"), filling, "SUBDAG EXTERNAL S inner.dag", "PRIORITY a -1", "PRIORITY b -1")
    project.submit("-maxjobs", "1")
    assert project.ran == dict.fromkeys("abc", 1)
    assert [each["nodes"] for each in project.records("NodesUncounted")] == [["take_b"], ["S"]]


@pytest.mark.parametrize("detached", [False, True])
def test_a_failed_node_keeps_its_lot_and_the_run_ends_saying_so(project, detached):
    project.dag("", *map(branch, "abc"), branch("small", 2))
    fault = project.write("a.fails")
    if detached:
        project.submit("--detach")
    said = project.run("wait", exits=1) if detached else project.submit(exits=1)
    assert 'the quota of 10.0 MiB is held by "a" (6.0 MiB)' in said
    assert (project.ran, held_lots(project)) == ({"a": 1, "small": 1}, ["a"])
    assert project.run("why").startswith("a failed: exit 3")
    fault.unlink()
    project.submit("-maxjobs", "1")
    assert (project.ran, held_lots(project)) == ({"a": 2, "b": 1, "c": 1, "small": 1}, [])


def test_the_advice_frees_a_lot_that_no_node_releases(project):
    project.dag("", take("old"), branch("a"))
    said = project.submit(exits=1)
    command = re.search(r'"(stork rm .*?)" frees', said)[1]
    subprocess.run(command, shell=True, cwd=project.folder, check=True, capture_output=True)
    project.submit()
    assert project.ran == {"a": 1}


def test_two_branches_that_each_want_a_second_lot_end_and_go_on_under_a_larger_quota(project):
    lines = [take("a", 4), take("b", 4), branch("c", 4), branch("d", 4), give("a"), give("b")]
    project.dag(
        "", *lines, "PARENT take_a take_b CHILD take_c take_d", chain("c", "give_a"), chain("d", "give_b")
    )
    said = project.submit(exits=1)
    assert '"a" (4.0 MiB), "b" (4.0 MiB)' in said
    assert "raise the quota in [stork.quotas]" in said
    project.write("dagman.toml", '[stork.quotas]\nstage = "12 MB"\n')
    project.submit()
    assert project.ran == {"c": 1, "d": 1}


def test_a_lot_that_fits_passes_one_that_waits_for_it(project):
    lines = [take("a", 4), branch("large", 8), branch("small", 2), give("a"), "PRIORITY take_large 1"]
    project.dag("", *lines, "PARENT take_a CHILD take_large take_small", chain("small", "give_a"))
    project.submit()
    assert (project.folder / "ledger").read_text().split() == ["small", "large"]


def test_a_lot_is_waited_for_until_it_expires_but_not_for_long_after_a_failure(project):
    project.dag("", take("old", duration="2 s"), branch("a"))
    project.submit()
    project.dag("", branch("b", duration="1 hour"), branch("c"))
    project.write("b.fails")
    assert 'no room for the lot "c"' in project.submit(exits=1)


def test_lots_deadlock_on_a_disk_too(project):
    project.write("dagman.toml")
    share = f"{int(shutil.disk_usage(project.folder).free * 0.6)} B"
    project.dag("", branch("a", share), branch("b", share))
    project.write("a.fails")
    assert 'the free space is held by "a"' in project.submit(exits=1)


def test_a_held_node_keeps_reserves_waiting_with_no_forecast_and_a_halt_ends_the_wait(project):
    (project.folder / "all.open").unlink()
    project.dag("", branch("a"), branch("b"))
    manager = project.start()
    project.await_start("a")
    project.run("hold", "give_a")
    project.open("all")
    until(lambda: project.status()["counts"] == {"done": 2, "queued": 1, "held": 1, "waiting": 2})
    assert project.status()["seconds_left"] is None
    project.write("d.dag.halt")
    assert (manager.wait(), project.records("NodeFailed")) == (1, [])


SHARED = '[stork]\nqueue = "shared"\nquotas = { stage = "10 MB" }\n'


def test_the_lot_of_another_dag_is_waited_for_only_while_that_runs(project):
    project.write("dagman.toml", SHARED)
    (project.folder / "all.open").unlink()
    project.write("other.dag", branch("a"))
    project.run("submit", "--detach", "other.dag")
    project.await_start("a")
    project.dag("", branch("b"))
    project.constants["dagman.run.stalls._NOTICE_SECONDS"] = 1
    manager = project.start()
    until(lambda: "Nothing runs, with 1 node waiting" in project.said)
    project.write("a.fails")
    project.open("all")
    assert manager.wait() == 1
    assert f'"a" (6.0 MiB) of {project.folder}/other.dag.run' in project.said


def test_two_dags_that_each_want_the_others_room_both_end(project):
    project.write("dagman.toml", SHARED)
    (project.folder / "all.open").unlink()
    for file, first, second in (("other.dag", "a", "b"), ("d.dag", "c", "d")):
        project.write(file, "\n".join([branch(first, 4), branch(second, 4), chain(first, f"take_{second}")]))
        with open(project.folder / file, "a") as dag:
            dag.write(f"\nPARENT {second} CHILD give_{first}\n")
    managers = [subprocess.Popen(["dag", "submit", "other.dag"], cwd=project.folder), project.start()]
    project.managers.append(managers[0])
    project.await_start("a", "c")
    project.open("all")
    assert [manager.wait() for manager in managers] == [1, 1]
    assert 'no room for the lot "d"' in project.said
