"""DATA nodes: the adapter against the backend contract, and then in DAGs under the real manager."""

import os
import re
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from dagman._backends.stork.backend import StorkBackend
from dagman.backend import Ended, Interrupted, Notice, Progress, Refused, Started, Waiting
from dagman.common.problems import InvalidInput
from dagman.job import DataFile
from dagman.testing import Driver
from stork import Queue
from tests.stork.queue.support import (
    MIB,
    PATIENCE,
    Gate,
    Web,
    kill_scheduler,
    noise,
    partial_files,
    put,
    scheduler_of,
    tree,
)
from tests.waiting import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "dags" / "staging"
COPY = '[ dap_type = transfer; src_url = "$(from)"; dest_url = "out/$(JOB)"; log = "events"; max_retry = 1 ]'


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put("copy.stork", COPY)
    yield
    for log in tmp_path.rglob("scheduler.log"):
        kill_scheduler(log.parent)
        assert log.read_text() == ""


@pytest.fixture
def web():
    with closing(Web().start()) as server:
        yield server


@pytest.fixture
def driver(tmp_path):
    settings = {"max_transfers": 1, "retry_delay": "1 hour", "max_retry": 3}
    made = Driver(lambda context: StorkBackend(context._replace(settings=settings)), tmp_path, PATIENCE)
    made.queue = os.path.join(made.context.folder, "queue")
    yield made
    made.finish()


def copy(driver, source, name="a", file="copy.stork"):
    return driver.launch(executable="", data=DataFile(os.path.abspath(file), {"from": source, "job": name}))


def held_open(driver, web, name="a"):
    """A launch that has brought 2 of its 4 MiB, and the gate that holds back the rest."""
    gate = Gate(after=2 * MIB)
    launch = copy(driver, web.offer(name, noise(4 * MIB), gate), name)
    driver.submit(launch)
    driver.until(lambda: gate.reached.is_set() and partial_files("."))
    return launch, gate


def test_a_transfer_starts_reports_its_bytes_and_ends(driver, web):
    launch, gate = held_open(driver, web)
    assert driver.wait_for(launch, Started).backend_id == "1"
    driver.until(lambda: any(isinstance(one, Progress) and one.bytes_done for one in driver.seen[launch.tag]))
    assert driver.seen[launch.tag][-1].bytes_total == 4 * MIB
    gate.set()
    ended = driver.last(launch)
    assert (type(ended), ended.code, ended.bytes_moved) == (Ended, 0, 4 * MIB)
    driver.backend.close()
    until(lambda: not scheduler_of(driver.queue))


def test_a_node_of_several_requests_ends_with_the_last_and_fails_with_any(driver):
    put("a")
    put(
        "three.stork",
        "".join(f'[ dap_type = transfer; src_url = "{one}"; dest_url = "out/" ]' for one in "xya"),
    )
    launch = copy(driver, "", file="three.stork")
    driver.submit(launch)
    ended = driver.last(launch)
    assert ended.code == 1
    assert ended.reason.endswith("/x: no such file or folder (and 1 more)")
    assert tree("out") == {"a": b"content"}


def test_a_sync_that_would_delete_its_queue_is_refused(driver):
    put(
        "s.stork",
        f'[ dap_type = sync; src_url = "/absent/"; dest_url = "{os.path.dirname(driver.queue)}/"; ]',
    )
    driver.submit(launch := copy(driver, "", file="s.stork"))
    assert "its own queue" in driver.last(launch).reason


def test_a_bad_file_is_refused_with_its_line_and_no_queue_is_made(driver):
    put("bad.stork", "\n[ dap_type = transfer ]")
    bad, missing = copy(driver, "", file="bad.stork"), copy(driver, "", file="missing.stork")
    assert [problem.place.line for problem in driver.backend.check(bad.job)] == [2, 2]
    driver.submit(bad, missing)
    assert [type(driver.last(launch)) for launch in (bad, missing)] == [Refused, Refused]
    assert "bad.stork:2:1: error: a transfer needs src_url" in driver.last(bad).reason
    assert not os.path.exists(driver.queue)


def test_a_wait_is_told_with_its_cause(driver, web):
    put("patient.stork", COPY.replace("; max_retry = 1", ""))
    launch = copy(driver, web.offer("a", b"x", 500), file="patient.stork")
    driver.submit(launch)
    assert re.search(r"500.*; next try at \d\d:", driver.wait_for(launch, Waiting).reason)


def test_withdraw_takes_back_only_what_has_not_begun_and_cancel_leaves_no_partial_file(driver, web):
    running, _ = held_open(driver, web)
    queued = copy(driver, web.offer("b"), "b")
    driver.submit(queued)
    driver.until(lambda: len(Queue(driver.queue).status()) == 2)
    driver.backend.withdraw([running.tag, queued.tag])
    assert driver.last(queued).how == "unsent"
    assert Queue(driver.queue).status(1)[0].state != "removed"
    driver.backend.cancel([running.tag])
    assert driver.last(running).how == "cancelled"
    assert (web.asked_for(), tree("out")) == (["a"], {})


def test_a_new_manager_finds_what_ended_what_runs_and_what_was_never_sent(driver, web):
    ended, first_gate = held_open(driver, web)
    gate = Gate()
    running, unsent = copy(driver, web.offer("b", b"x", gate), "b"), copy(driver, web.offer("c"), "c")
    driver.submit(running)
    driver.restart(ended, running, unsent, meanwhile=lambda: (first_gate.set(), gate.reached.wait(PATIENCE)))
    assert driver.last(ended).code == 0
    assert (type(driver.last(unsent)), driver.last(unsent).how) == (Interrupted, "unsent")
    driver.wait_for(running, Started)
    gate.set()
    assert driver.last(running).code == 0
    assert web.asked_for() == ["a", "b"]


def test_a_scheduler_that_dies_is_replaced(driver, web):
    launch, _ = held_open(driver, web)
    kill_scheduler(driver.queue)
    assert driver.last(launch).code == 0
    assert tree("out") == {"a": noise(4 * MIB)}


def test_a_queue_that_cannot_be_written_is_a_notice_and_a_wait(driver):
    put("a")
    put(driver.queue + "/listeners")
    cancelled, patient = copy(driver, "a", "cancelled"), copy(driver, "a", "patient")
    driver.submit(cancelled, patient)
    told = until(driver.backend.events)
    assert [type(event) for event in told] == [Notice]
    assert "transfers wait: cannot use the queue" in told[0].text
    driver.backend.cancel([cancelled.tag])
    assert driver.last(cancelled).how == "cancelled"
    os.unlink(driver.queue + "/listeners")
    assert driver.last(patient).code == 0
    assert tree("out").keys() == {"patient"}


def test_a_queue_that_stays_unusable_fails_its_nodes_and_never_runs_them(driver, monkeypatch):
    monkeypatch.setattr("dagman._backends.stork.backend._GIVE_UP_SECONDS", 0)
    put("a")
    put(driver.queue + "/listeners")
    driver.submit(failed := copy(driver, "a", "failed"))
    assert (driver.last(failed).code, driver.last(failed).reason[:20]) == (1, "cannot use the queue")
    os.unlink(driver.queue + "/listeners")
    driver.submit(later := copy(driver, "a", "later"))
    assert driver.last(later).code == 0
    assert tree("out").keys() == {"later"}


def test_a_queue_of_a_newer_format_is_refused(driver):
    os.makedirs(driver.queue)
    with closing(sqlite3.connect(f"{driver.queue}/queue.db")) as newer:
        newer.execute("PRAGMA user_version = 99")
    with pytest.raises(InvalidInput, match="format 99"):
        StorkBackend(driver.context)


@pytest.fixture
def start():
    """Starts `dag submit` on a DAG file."""
    started = []

    def start_on(file, *flags):
        command = ["dag", "submit", *flags, file]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return started[-1]

    yield start_on
    for process in started:
        process.kill()
        process.communicate()


def finish(process, code=0):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == code, output
    return output


def dag(*arguments):
    return subprocess.run(["dag", *arguments], capture_output=True, text=True, timeout=PATIENCE)


def script(name, commands):
    put(name, f"#!/bin/sh\n{commands}\n").chmod(0o755)


def test_scripts_retry_vars_and_dir(start, web):
    script("sub/pre", f"echo '{COPY}' >written.stork")
    script("sub/post", 'echo "$@" >>posts; exit $1')
    put(
        "a.dag",
        f"""DATA get written.stork DIR sub
        VARS get From="{web.offer("a", b"x", 500)}"
        SCRIPT PRE get pre
        SCRIPT POST get post $RETURN $RETRY
        RETRY get 2
        DATA skipped missing.stork DONE
        """,
    )
    finish(start("a.dag"))
    assert Path("sub/posts").read_text() == "1 0\n0 1\n"
    assert tree("sub/out") == {"get": b"x"}
    assert Path("sub/events").read_text().count("DAG Node: get") == 2


def test_priority_orders_transfers_within_the_queue(start, web):
    put("dagman.toml", "[stork]\nmax_transfers = 1")
    nodes = {"plain": 0, "low": -5, "high": 9, "middle": 3}
    lines = [
        f'DATA {n} copy.stork\nVARS {n} from="{web.offer(n)}"\nPRIORITY {n} {p}\n' for n, p in nodes.items()
    ]
    put("a.dag", "".join(lines))
    finish(start("a.dag"))
    assert web.asked_for() == ["high", "middle", "plain", "low"]


def test_vars_name_other_vars_a_category_limits_data_nodes_and_a_misspelling_is_told_once(start):
    for node in "abc":
        put(f"in/x-{node}.0", node)
    put("copy.stork", COPY.replace("max_retry", "max_rerty"))
    nodes = "".join(f"DATA {node} copy.stork\n" for node in "abc")
    variables = 'VARS ALL_NODES stem="x-$(JOB)" from="in/$(stem).$(RETRY)"'
    put("a.dag", f"{nodes}{variables}\nCATEGORY ALL_NODES wan\nMAXJOBS wan 1")
    assert finish(start("a.dag")).count("Did you mean max_retry?") == 1
    assert tree("out") == {node: node.encode() for node in "abc"}
    assert re.findall(r"(?m)^00([05]) ", Path("events").read_text()) == ["0", "5"] * 3


def test_a_rescued_run_repeats_no_transfer_and_finds_its_lot(start, web):
    put("reserve.stork", '[ dap_type = reserve; dest_host = "out"; reserve_size = 1; output_file = "lot" ]')
    put("copy.stork", COPY.replace("]", '; reserve_id = "$read_from_file(lot, lot_id)" ]'))
    put(
        "a.dag",
        f"""DATA reserve reserve.stork
        DATA first copy.stork
        DATA second copy.stork
        VARS first from="{web.offer("first")}"
        VARS second from="{web.url("second")}"
        PARENT reserve CHILD first
        PARENT first CHILD second
        """,
    )
    assert dag("check", "a.dag").returncode == 0
    assert "second: no such file" in finish(start("a.dag"), code=1)
    web.offer("second")
    finish(start("a.dag"))
    assert web.asked_for() == ["first", "second", "second"]
    assert [lot.used for lot in Queue("a.dag.run/stork/queue").summary().lots] == [2 * len("content")]


def test_a_killed_manager_finds_its_transfer_again(start, web):
    gate = Gate(after=2 * MIB)
    url = web.offer("a", noise(4 * MIB), gate).replace("://", "://ana:hunter2@")
    put("copy.stork", COPY.replace("$(from)", url))
    put("a.dag", "DATA get copy.stork")
    manager = start("a.dag")
    assert gate.reached.wait(PATIENCE)
    manager.kill()
    manager.wait()
    listeners = Path("a.dag.run/stork/queue/listeners")
    dead = set(listeners.iterdir())
    manager = start("a.dag")
    until(lambda: set(listeners.iterdir()) - dead)
    gate.set()
    output = finish(manager)
    assert (web.asked_for(), tree("out")) == (["a"], {"get": noise(4 * MIB)})
    until(lambda: not scheduler_of("a.dag.run/stork/queue"))
    assert not any(b"hunter2" in content for content in (output.encode(), *tree("a.dag.run").values()))


def test_dag_stop_removes_the_transfer(start, web):
    put(
        "a.dag", f'DATA get copy.stork\nVARS get from="{web.offer("a", noise(4 * MIB), Gate(after=2 * MIB))}"'
    )
    manager = start("a.dag")
    until(lambda: partial_files("."))
    assert dag("stop", "a.dag").returncode == 0
    finish(manager, code=1)
    assert tree("out") == {}


def test_two_dags_share_a_queue_and_its_limit(start, web):
    put("dagman.toml", '[stork]\nqueue = "shared"\nmax_transfers = 1')
    gate = Gate()
    put("a.dag", f'DATA a copy.stork\nVARS a from="{web.offer("a", b"x", gate)}"')
    put("b.dag", f'DATA b copy.stork\nVARS b from="{web.offer("b")}"')
    first = start("a.dag")
    assert gate.reached.wait(PATIENCE)
    second = start("b.dag")
    until(lambda: [status.state for status in Queue().status()] == ["running", "queued"])
    gate.set()
    finish(first)
    finish(second)
    assert web.asked_for() == ["a", "b"]


def bytes_at_once(folder):
    """What two looks both saw, since one look takes time and could add files that never lay side by side."""
    looks = [{}, {}]
    for look in looks:
        for top, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):
                    look[top, name] = os.path.getsize(os.path.join(top, name))
    return sum(min(size, looks[1].get(path, 0)) for path, size in looks[0].items())


def write_staging_with_lots(fields):
    """Each field is fetched into a lot of its own, and sorted there. The quota has room for two."""
    requests = {
        "reserve": 'dap_type = reserve; dest_host = "scratch/$(field)"; reserve_size = 2 MB; duration = 1 hour',
        "fetch": 'dap_type = transfer; src_url = "archive/$(field).txt"; dest_url = "scratch/$(field)/raw"',
        "store": 'dap_type = transfer; src_url = "scratch/$(field)/sorted"; dest_url = "results/$(field).txt"',
        "clean": 'dap_type = remove; dest_url = "scratch/$(field)"; recursive_copy = true',
        "release": "dap_type = release",
    }
    for step, request in requests.items():
        lot = 'reserve_id = "$(field)";' * (step in ("reserve", "fetch", "release"))
        Path(f"{step}.stork").write_text(f"[ {request}; {lot} ]")
    Path("sort.sub").write_text(
        "shell = sort -o scratch/$(field)/sorted scratch/$(field)/raw; until [ -e gate ]; do sleep 0.1; done\nqueue\n"
    )
    Path("dagman.toml").write_text('[stork.quotas]\nscratch = "4 MB"\n')
    subprocess.run([EXAMPLE / "archive.sh", *fields], check=True)
    steps, lines = ("reserve", "fetch", "sort", "store", "clean", "release"), []
    for field in fields:
        for step in steps:
            lines.append(
                f"JOB sort_{field} sort.sub" if step == "sort" else f"DATA {step}_{field} {step}.stork"
            )
            lines.append(f'VARS {step}_{field} field="{field}"')
        lines += [f"PARENT {parent}_{field} CHILD {child}_{field}" for parent, child in pairwise(steps)]
    Path("staging.dag").write_text("\n".join(lines))


@pytest.mark.parametrize("flags", [[], ["-maxidle", "1"]])
def test_staging_with_lots_never_holds_more_than_its_space(start, flags):
    write_staging_with_lots(["north", "south", "east"])
    manager = start("staging.dag", *flags)
    try:
        until(lambda: len(list(Path().glob("scratch/*/raw"))) >= 2)
        most = bytes_at_once("scratch")
    finally:
        put("gate")
    while manager.poll() is None:
        most = max(most, bytes_at_once("scratch"))
        time.sleep(0.02)
    finish(manager)
    archive = tree("archive")
    assert tree("results") == {name: b"".join(sorted(raw.splitlines(True))) for name, raw in archive.items()}
    assert 0 < most <= 4 * MIB < 2 * sum(map(len, archive.values()))
    queue = Queue("staging.dag.run/stork/queue")
    ended = {(status.kind, status.reserve_id): status.ended for status in queue.status()}
    held = [(ended["reserve", name[:-4]], ended["release", name[:-4]]) for name in archive]
    assert max(sum(since <= moment < to for since, to in held) for moment, _ in held) == 2
    assert (tree("scratch"), queue.summary().lots) == ({}, [])
