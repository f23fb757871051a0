"""A call that is forked from a warm server gives what a fresh process would."""

import os
import signal
import sys
import textwrap
import time
from pathlib import Path

import pytest

from dagman import NodeError, Workflow
from tests.api.forked import is_forked
from tests.backends.slurm.conftest import slurm_bed  # noqa: F401
from tests.backends.ssh.conftest import new_server, unshared  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems start each call afresh")

LIBRARY = """
import os, random, sys
PID, VARIABLE = os.getpid(), os.environ.get("SETTING")
THREADS = os.environ.get("OMP_NUM_THREADS")
UNSEEDED, SEEDED = random.Random(), random.Random(1)
VERSION = 1
state = []
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Installs a library named `lib`, with further code of the test's."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def install(more=""):
        (folder / "lib.py").write_text(LIBRARY + textwrap.dedent(more))
        return folder / "lib.py"

    install()
    return install


def values(wf, nodes, **options):
    run = wf.run(quiet=True, **{"cpus": 1, "include_env": ["PYTHONDONTWRITEBYTECODE"], **options})
    return [run[node] for node in nodes]


def test_calls_share_an_import_and_nothing_else(wf, library):
    library("print('imported'); print('warned', file=sys.stderr)")

    def look(number):
        import random
        import tempfile

        import lib

        lib.state.append(number)
        print("call", number)
        drawn = random.random(), lib.UNSEEDED.random()
        same = lib.state == [number], lib.SEEDED.random(), os.listdir("/proc/self/fd"), sys.stdin.read()
        is_own = tempfile.gettempdir() == os.environ["TMPDIR"], os.getpgrp() == os.getpid()
        return is_forked(), drawn, (same, is_own, os.getcwd(), sorted(os.environ))

    nodes = [wf.python(look, number) for number in range(4)]
    run = wf.run(cpus=1, quiet=True)
    forked, drawn, same = zip(*[run[node] for node in nodes], strict=True)
    assert forked == (False, True, True, True)
    assert len({number for pair in drawn for number in pair}) == 8
    assert same == (same[0],) * 4
    assert [(run.stdout(node), run.stderr(node)) for node in nodes] == [
        (f"imported\ncall {number}\n", "warned\n") for number in range(4)
    ]


@pytest.mark.parametrize(("at_import", "distinct"), [("random.random()", 3), ("random.seed(3)", 1)])
def test_a_library_may_draw_from_the_default_generator_or_seed_it(wf, library, at_import, distinct):
    library(at_import)

    def draw(_):
        import lib

        return is_forked(), lib.random.random()

    forked, drawn = zip(*values(wf, [wf.python(draw, number) for number in range(3)]), strict=True)
    assert (forked, len(set(drawn))) == ((False, True, True), distinct)


def test_numpys_generators_repeat_only_if_they_were_seeded(wf, library):
    pytest.importorskip("numpy")
    library("import numpy.random as r; FREE, FIXED = r.default_rng(), r.default_rng(1)")

    def draw(_):
        import lib

        return is_forked(), lib.r.rand(), lib.FREE.random(), lib.FIXED.random()

    columns = zip(*values(wf, [wf.python(draw, number) for number in range(4)]), strict=True)
    assert [len(set(column)) for column in columns] == [2, 4, 4, 1]


def test_variables_and_thread_counts_are_read_by_an_import_of_their_own(wf, library):
    def look(_):
        import lib

        return lib.VARIABLE, lib.THREADS, os.environ["TMP"] == "mine"

    kinds = [("a", 1), ("b", 1), ("a", 2)] * 3
    nodes = [
        wf.python(look, number, env={"SETTING": setting, "TMP": "mine"}, cpus=cpus)
        for number, (setting, cpus) in enumerate(kinds)
    ]
    assert values(wf, nodes, cpus=2) == [(setting, str(cpus), True) for setting, cpus in kinds]


def test_each_call_has_its_own_gpu(wf, library):
    library("CARD = os.environ['CUDA_VISIBLE_DEVICES']")
    Path("dagman.toml").write_text("[local]\ngpus = [4, 7]\n")

    def look(_):
        import lib

        return lib.CARD, os.environ["CUDA_VISIBLE_DEVICES"]

    seen = values(wf, [wf.python(look, number, gpus=1) for number in range(6)], cpus=2)
    assert set(seen) == {("4", "4"), ("7", "7")}


def test_a_library_is_not_imported_ahead_of_code_that_sets_its_variable(wf, library):
    def look(setting):
        os.environ["SETTING"] = setting
        import lib

        return lib.VARIABLE

    assert values(wf, [wf.python(look, setting) for setting in "abc"]) == list("abc")


@pytest.mark.parametrize(
    "hazard",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
        "FILE = open(__file__)",
        "import mmap; SHARED = mmap.mmap(-1, 4096)",
        "import tempfile; FOLDER = tempfile.mkdtemp()",
    ],
)
def test_where_a_fork_is_not_safe_calls_start_afresh(wf, library, hazard):
    library(hazard)
    assert values(wf, [wf.python(lambda _: is_forked(), number) for number in range(3)]) == [False] * 3


def test_the_first_of_a_crowd_of_calls_is_forked_too(wf, library):
    assert all(values(wf, [wf.python(lambda _: is_forked(), number) for number in range(12)]))


def test_a_crowd_of_calls_runs_although_every_server_is_killed(wf, library):
    library("if sys.argv[-1] == 'serve': os.kill(os.getpid(), 9)")
    assert not any(values(wf, [wf.python(lambda _: is_forked(), number) for number in range(10)]))


def test_a_node_can_refuse_the_server(wf, library):
    commands = {"dag_fork_server": "false"}
    assert (
        values(wf, [wf.python(lambda _: is_forked(), n, commands=commands) for n in range(3)]) == [False] * 3
    )


def test_an_edited_library_is_not_served_from_an_old_server(wf, library):
    path = library()

    def version(_):
        import lib

        return lib.VERSION

    before = [wf.python(version, number) for number in range(3)]
    edit = wf.shell(f"sed -i 's/VERSION = 1/VERSION = 2/' {path}", after=before)
    after = [wf.python(version, number, after=edit) for number in range(3, 7)]
    assert values(wf, before + after) == [1] * 3 + [2] * 4


def test_a_forked_call_ends_as_a_process_does(wf, library):
    def end(how):
        import atexit
        import ctypes
        import threading

        import lib

        if how == "tidily":
            lib.state.append(open("unclosed", "w"))  # noqa: SIM115
            lib.state[0].write("flushed")
            threading.Timer(0.05, print, ["thread"]).start()
            atexit.register(print, "handler")
            ctypes.CDLL(None).printf(b"from C\n")
        elif how == "in C":
            ctypes.CDLL(None).printf(b"no line break")
        elif how == "exit":
            os._exit(7)
        elif how == "signal":
            os.kill(os.getpid(), signal.SIGUSR1)
        elif how == "raise":
            raise KeyError(is_forked())
        return is_forked()

    _, tidily, in_c, exited, killed, raised = (
        wf.python(end, how, retry=int(how == "exit"))
        for how in ("", "tidily", "in C", "exit", "signal", "raise")
    )
    run = wf.run(cpus=1, quiet=True)
    assert run[tidily] and run[in_c]
    assert run.stdout(in_c) == "no line break"
    assert sorted(run.stdout(tidily).splitlines()) == ["from C", "handler", "thread"]
    assert Path("unclosed").read_text() == "flushed"
    with pytest.raises(NodeError, match=r"exit.* 7"):
        run[exited]
    assert run.attempts(exited) == 2
    with pytest.raises(NodeError, match=r"signal 10|SIGUSR1"):
        run[killed]
    with pytest.raises(KeyError, match="True"):
        run[raised]


def test_limits_hold_and_what_a_call_leaves_running_is_killed(wf, library):
    def work(how):
        if how == "slow":
            time.sleep(600)
        reading, writing = os.pipe()
        if (daemon := os.fork()) == 0:
            os.setsid()
            os.write(writing, b".")
            time.sleep(600)
        os.read(reading, 1)
        return is_forked(), daemon

    _, leaves = (wf.python(work, how) for how in ("first", "second"))
    slow = wf.python(work, "slow", after=leaves, commands={"allowed_execute_duration": "1"})
    run = wf.run(cpus=1, quiet=True)
    forked, daemon = run[leaves]
    assert forked
    assert not os.path.exists(f"/proc/{daemon}")
    with pytest.raises(NodeError, match="allowed_execute_duration"):
        run[slow]


def test_a_call_outlives_its_server_and_later_ones_get_a_new_one(wf, library):
    def work(number):
        with open("ran", "a") as file:
            print(number, file=file)
        if number == 1:
            server = os.getppid()
            assert is_forked()
            os.kill(server, signal.SIGKILL)
            while os.getppid() == server:
                time.sleep(0.01)
        return is_forked()

    nodes = []
    for number in range(6):
        nodes.append(wf.python(work, number, after=nodes[-1:]))
    assert values(wf, nodes) == [False, True, False, True, True, True]
    assert Path("ran").read_text().split() == list("012345")


@pytest.mark.filterwarnings("ignore:.*which this workflow did not make")
def test_a_link_can_be_an_output_and_one_to_a_folder_is_kept(wf, library):
    def link(name, target):
        os.symlink(os.path.abspath(target), name)
        return is_forked()

    os.mkdir("disk")
    os.symlink("disk", "results")
    wf.shell("touch results/made", outputs="results")
    names = ["1", "2", "é 3"]
    for name in names:
        os.symlink("nowhere", name)
    nodes = [wf.python(link, name, "site-packages/lib.py", outputs=name) for name in names]
    for _ in range(2):
        assert values(wf, nodes, force=True)[1]
    assert all(os.path.islink(name) and os.path.isfile(name) for name in names)
    assert os.listdir("disk") == ["made"]


def test_a_call_that_prints_nothing_leaves_one_file(wf):
    nodes = [wf.python(abs, -number) for number in range(4)]
    wf.python(print, "said", name="loud")
    assert values(wf, nodes) == [0, 1, 2, 3]
    assert (os.listdir("w.files/logs"), len(os.listdir("w.files/values"))) == (["loud.out"], 5)


def test_on_a_host_without_a_shared_folder(unshared):  # noqa: F811
    server, hidden = unshared
    (hidden / "dagman.toml").write_text(server.settings(node="cpus = 1"))

    def look(number, large):
        Path(f"out/{number}").write_text(str(len(large)))
        return b"serve\0" in Path("/proc/self/cmdline").read_bytes()

    wf, large = Workflow("w", hidden), bytes(2 << 20)
    nodes = [wf.python(look, number, large, outputs=f"out/{number}") for number in range(4)]
    run = wf.run(backend="ssh", quiet=True)
    assert sorted(run[node] for node in nodes) == [False, True, True, True]
    assert [path.read_text() for path in (hidden / "out").iterdir()] == [str(2 << 20)] * 4
    assert os.listdir(hidden / "w.files/logs") == []


@pytest.mark.parametrize("reads_id", [False, True], ids=["plain", "an import reads the job's id"])
def test_in_an_allocation(wf, library, slurm_bed, monkeypatch, reads_id):  # noqa: F811
    def look(_):
        import lib

        return is_forked(), lib.ID or os.environ["SLURM_JOB_ID"]

    library(f"ID = {reads_id} and os.environ.get('SLURM_JOB_ID', 'none')")
    monkeypatch.setenv("SLURM_CONF", slurm_bed.config)
    Path("dagman.toml").write_text('[slurm]\npack = "always"\n')
    nodes = [wf.python(look, number) for number in range(12)]
    run = wf.run(backend="slurm", quiet=True)
    forks, ids = zip(*(run[node] for node in nodes), strict=True)
    assert (any(forks), len(set(ids))) == (not reads_id, 12)
