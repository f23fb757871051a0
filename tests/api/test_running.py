"""Values, failures, parts, and runs that are watched, stopped or left alone."""

import json
import os
import pty
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from random import gauss, random

import pytest

from dagman import DagmanError, NodeError, Workflow
from tests.waiting import until

WAITS = "touch began; while [ ! -e go ]; do sleep 0.02; done"


@dataclass(frozen=True)
class Point:
    x: int


class Unusual(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_values_flow_through_arguments_closures_and_classes(wf):
    points = [wf.python(lambda: Point(x)) for x in (1, 2)]  # noqa: B023
    said = wf.shell(["echo", 3])
    both = wf.python(
        lambda given, *, text: (given == {"p": [Point(1), Point(2)]}, text),
        {"p": points},
        kwargs={"text": said},
    )
    run = wf.run(quiet=True)
    assert run.ok and run[both] == (True, "3\n")
    assert [run[point] for point in points] == [Point(1), Point(2)]


def test_arguments_and_globals_are_taken_when_the_node_is_added(wf):
    settings = {"n": 1}

    def read():
        return settings["n"]

    first = wf.python(read), wf.python(dict, settings)
    settings["n"] = 2
    second = wf.python(read), wf.python(dict, settings)
    run = wf.run(quiet=True)
    assert [run[node] for node in (*first, *second)] == [1, {"n": 1}, 2, {"n": 2}]


def test_jobs_draw_their_own_random_numbers_and_keep_them():
    def draws():
        wf = Workflow("w")
        nodes = [wf.python(lambda: (random(), gauss())) for _ in range(2)]
        run = wf.run(quiet=True)
        return [number for node in nodes for number in run[node]]

    first = draws()
    random()
    assert len(set(first)) == 4 and draws() == first


def test_failures_come_back_with_their_cause(wf, capsys):
    def divide(x):
        print("about to divide")
        return x / 0

    def unusual():
        raise Unusual(1, 2)

    broken = wf.python(divide, 1, retry=1)
    below = wf.python(str, wf.python(str, broken))
    odd, unstorable = wf.python(unusual), wf.python(lambda: (x for x in "ab"))
    shell, idle = wf.shell("echo no luck >&2; exit 3"), wf.shell("true", outputs="deep/never")
    fine = wf.shell("true", name="fine")
    run = wf.run()
    assert not run.ok and "test_running.py again" in capsys.readouterr().err
    assert [run.state(node) for node in (broken, below, fine)] == ["failed", "blocked", "done"]
    assert (run.attempts(broken), run.stdout(broken), run.stderr(shell)) == (
        2,
        "about to divide\n",
        "no luck\n",
    )
    with pytest.raises(ZeroDivisionError) as caught:
        run[broken]
    shown = "".join(traceback.format_exception(caught.value))
    assert (
        f"line {divide.__code__.co_firstlineno + 2}, in divide\n    return x / 0" in shown
        and "call.py" not in shown
    )
    for node, error, message in [
        (below, NodeError, 'did not run, because "divide_1" failed'),
        (odd, NodeError, "Unusual: 1 and 2"),
        (unstorable, TypeError, "cannot be stored"),
        (shell, NodeError, r"exit.* 3\n  \| no luck"),
        (idle, NodeError, "did not make deep/never"),
    ]:
        with pytest.raises(error, match=message):
            run[node]


@pytest.mark.filterwarnings("ignore:.*will replace")
def test_an_old_output_does_not_pass_for_a_new_one(wf):
    Path("out").write_text("old"), Path("odd\nout").write_text("old")
    nodes = [wf.shell("true", outputs=name) for name in ("out", "odd\nout")]
    run = wf.run(quiet=True)
    assert [run.state(node) for node in nodes] == ["failed", "failed"]


def test_splices_and_subdags(wf):
    def part(name):
        inner = Workflow(name)
        inner.limit("few", 1)
        inner.shell(f"cat seed > {name}", inputs="seed", outputs=name, category="few")
        return inner, inner.python(lambda: int(Path(name).read_text()) + 1, inputs=name, name="next")

    (left, in_left), (right, in_right) = part("left"), part("right")
    spliced, sub = wf.splice(left), wf.subdag(right, retry=1)
    wf.shell("echo 5 > seed", outputs="seed")
    total = wf.python(
        lambda a, b: a + b + int(Path("right").read_text()), spliced[in_left], in_left, inputs="right"
    )
    run = wf.run(quiet=True)
    assert (run[total], run["left.next"], run[in_right], run.state(sub)) == (17, 6, 6, "done")
    assert "MAXJOBS left.few 1" in Path("w.dag").read_text()


def test_space_is_reserved_filled_and_given_back(wf):
    Path("big").write_text("1"), Path("scratch").mkdir()
    lot = wf.reserve("scratch", "1 MB")
    wf.transfer("big", "scratch/", into=lot, verify_checksum=True)
    read = wf.shell("cat scratch/big", inputs="scratch/big")
    wf.release(lot, after=wf.remove("scratch/big"))
    assert wf.run(quiet=True)[read] == "1" and os.listdir("scratch") == []
    assert wf.run(quiet=True).reasons == {}
    Path("w.files/logs", f"{read.name}.out").unlink()
    text = wf.python(int, read)
    run = wf.run(quiet=True)
    assert run[text] == 1 and len(run.reasons) == len(wf)
    assert "needs scratch/big" in run.reasons["transfer_big"] and "released" in run.reasons[lot.name]


def test_settings_reach_the_engine(wf, monkeypatch):
    monkeypatch.setenv("FROM_SHELL", "a")
    nodes = [wf.shell('mkdir busy && echo "$FROM_SHELL$GIVEN" && rmdir busy') for _ in range(6)]
    run = wf.run(quiet=True, max_jobs=1, cpus=4, memory="1G", include_env="FROM_*", insert_env={"GIVEN": 1})
    assert [run[node] for node in nodes] == ["a1\n"] * 6
    assert len(wf.run(quiet=True, force=True, backend="local").reasons) == 6
    with pytest.raises(DagmanError, match="nowhere"):
        wf.start(backend="nowhere")


def test_start_does_not_wait_and_dag_commands_see_the_run(wf, dag):
    slow = wf.shell(f"{WAITS}; echo late", name="slow")
    run = wf.start()
    until(lambda: run.state(slow) == "running")
    assert not run.finished and json.loads(dag("status", "--json"))["state"] == "running"
    with pytest.raises(TimeoutError):
        run.wait(0.05)
    with pytest.raises(DagmanError, match="already running"):
        wf.run()
    assert not run.stop().ok
    with pytest.raises(NodeError, match="did not finish"):
        run[slow]
    run = wf.start()
    Path("go").touch()
    assert run[slow] == "late\n" and run.finished and run.ok
    assert "late" in dag("logs", "w.dag", "slow")
    assert wf.run(quiet=True).reasons == {}


def test_ctrl_c_in_a_terminal_removes_the_jobs_and_ends_the_script():
    Path("script.py").write_text(
        "import dagman\nwf = dagman.Workflow('w')\n"
        f"wf.shell('echo $$ > pid; {WAITS}', name='slow', after=wf.shell('echo >> quick'))\n"
        "print(*wf.run().reasons)\n"
    )
    ours, theirs = pty.openpty()
    script = subprocess.Popen(
        [sys.executable, "script.py"], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    while b"1 running" not in shown:
        shown += os.read(ours, 1 << 16)
    until(Path("began").exists)
    script.send_signal(2)
    while b"KeyboardInterrupt" not in shown:
        shown += os.read(ours, 1 << 16)
    assert script.wait() != 0
    os.close(ours)
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
    Path("go").touch()
    assert subprocess.check_output([sys.executable, "script.py"], text=True).endswith("\nslow\n")
    assert Path("quick").read_text() == "\n"


def test_a_function_that_exits_does_not_end_the_script(wf):
    node = wf.python(sys.exit, 3)
    with pytest.raises(NodeError, match="exit 3"):
        wf.run(quiet=True)[node]
