"""The `stork` command, as a process."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stork import Status
from tests.stork.queue.support import MIB, PATIENCE, Gate, noise, put, stork, tree, when, when_waiting
from tests.stork.transfer.scripted import WebServer, reply
from tests.stork.transfer.test_webdav import described, folder
from tests.waiting import until


@pytest.fixture(autouse=True)
def settings_name_the_queue(queue):
    put("dagman.toml", f'[stork]\nqueue = "{queue.folder}"\n')


def started(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "stork", *map(str, arguments)], **options)


def test_copy_waits_and_status_tells(tmp_path):
    put("a b", noise(2048))
    done = stork("copy", "a b", "out/", "--wait", "--verify-checksum")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"1    done     {tmp_path}/a b -> {tmp_path}/out/  (2.0 KiB)\n"
    assert stork("status").stdout.startswith(f"{tmp_path}/queue  1 done")
    told = json.loads(stork("status", "--json").stdout)
    assert told.keys() == {"queue", "scheduler", "totals", "lots", "requests"}
    assert told["totals"] == {"unfinished": 0, "done": 1, "failed": 0, "removed": 0}
    assert tuple(told["requests"][0]) == Status._fields


def test_a_failure_says_why_and_what_next_and_a_retry_mends_it():
    failed = stork("copy", "a", "b", "--wait")
    assert failed.returncode == 1
    assert "/a: no such file or folder" in failed.stderr
    assert '"stork retry 1"' in failed.stderr
    assert stork("wait", 1).returncode == 1
    put("a")
    assert stork("retry", "--all", "--wait").returncode == 0
    assert Path("b").exists()


def test_a_wait_for_all_tells_once_of_what_failed_before_it_began(queue):
    when(queue, queue.copy("missing", "b"), lambda status: status.finished)
    waited = stork("wait")
    assert waited.returncode == 1
    assert "request 1 failed" in waited.stderr
    assert stork("wait").returncode == 0


def test_submit_takes_variables_and_warns():
    put("a")
    put("f.stork", '[ dap_type = transfer; src_url = "a"; dest_url = "$(to)"; err = "x" ]\n' * 2)
    done = stork("submit", "f.stork", "--var", "TO=b=c", "--wait", "--json")
    assert [request["state"] for request in json.loads(done.stdout)["requests"]] == ["done", "done"]
    assert "f.stork:1:59: warning: err has no effect" in done.stderr
    assert Path("b=c").exists()


def test_submit_reads_standard_input():
    put("a")
    assert (
        stork("submit", "-", "--wait", input='[dap_type=transfer; src_url="a"; dest_url="b"]').returncode == 0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "bad.stork"], "bad.stork:2:1: error: a transfer needs src_url"),
        (["submit", "none.stork"], "cannot read the file"),
        (["copy", "a", "b", "--if-exists", "maybe"], 'must be "replace", "skip" or "fail"'),
        (["copy", "", "b"], "cannot be empty"),
        (["status", "5"], "has no request 5"),
        (["rm"], "give either ids or --all"),
    ],
)
def test_bad_input_exits_2_and_queues_nothing(queue, arguments, message):
    put("bad.stork", '[ dap_type = remove; url = "a" ]\n[ dap_type = transfer ]')
    refused = stork(*arguments)
    assert refused.returncode == 2
    assert message in refused.stderr
    assert "Traceback" not in refused.stderr
    assert queue.status() == []


def test_status_shows_the_last_error_and_the_next_try_and_rm_ends_it(open_queue, web):
    queue = open_queue(retry_delay="1 hour", max_retry=3)
    when_waiting(queue, queue.copy(web.offer("a", b"", 503), "a"))
    shown = stork("status").stdout
    assert "503" in shown
    assert "; next try in " in shown
    assert stork("rm", "--all").stdout.startswith("1    removed")


def test_a_name_cannot_steer_the_terminal():
    failed = stork("copy", "\x1b[2J\nforged", "b", "--wait")
    assert "\\x1b[2J\\nforged" in failed.stdout
    assert "\x1b" not in failed.stdout + failed.stderr + stork("status").stdout


def test_a_name_that_the_locale_cannot_spell(queue):
    queue.copy("café", "b")
    assert "caf\\xe9" in stork("status", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout


def test_a_terminal_gets_bars_and_ctrl_c_leaves_the_transfer_running(queue):
    put("big").open("r+b").truncate(900 * MIB)
    put("dagman.toml", Path("dagman.toml").read_text() + 'bandwidth = "8 MB/s"\n')
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "PYTHONIOENCODING": "utf-8"}
    with started("copy", "big", "copy", "--wait", stderr=theirs, env=environment) as process:
        seen = b""
        while b" left" not in seen or b"MiB/s" not in seen:
            assert select.select([ours], [], [], PATIENCE)[0]
            seen += os.read(ours, 2**16)
        process.send_signal(signal.SIGINT)
        while b"The transfers go on" not in seen:
            assert select.select([ours], [], [], PATIENCE)[0]
            seen += os.read(ours, 2**16)
        assert process.wait(PATIENCE) == 130
    os.close(ours)
    os.close(theirs)
    assert all(part in seen.decode(errors="replace") for part in ("━", "of 900.0 MiB"))
    assert queue.status(1)[0].state == "running"
    queue.remove(1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_password_does_not_stay_in_the_process_list(web):
    gate = Gate()
    url = web.offer("a", b"x", gate).replace("://", "://ana:hunter2@")
    with started("copy", url, "a", "--wait", stdout=subprocess.DEVNULL) as process:
        arguments = Path(f"/proc/{process.pid}/cmdline")
        assert gate.reached.wait(PATIENCE)
        until(lambda: b"\0wait\0" in arguments.read_bytes())
        assert b"hunter2" not in arguments.read_bytes()
        gate.set()
        assert process.wait(PATIENCE) == 0


def test_a_remote_as_rclone_writes_it_is_not_taken_for_a_local_folder():
    put("in/a")
    done = stork("move", "in/", "archive:bucket/run7", "--wait")
    assert (done.returncode, "s3://bucket/path" in done.stderr) == (2, True)
    assert (os.listdir("in"), os.path.exists("archive:bucket")) == (["a"], False)
    put("chr:x/a")
    assert stork("copy", "chr:x/a", "chr1:100-200.fa", "--dry-run").returncode == 0


def test_a_sync_from_a_listing_that_is_proved_short_fails_until_it_is_whole():
    listed = ["a"]

    def answer(request):
        if request.method != "PROPFIND":
            return reply(200, b"new", server="dCache/10.2")
        found = described(request.target)
        if request.target.rstrip("/") == "/d":
            found = folder("/d/") + "".join(described(f"/d/{name}") for name in listed)
        return reply(207, f'<multistatus xmlns="DAV:">{found}</multistatus>'.encode(), server="dCache/10.2")

    put("out/b", "older")
    with WebServer(answer) as server:
        short = stork("sync", f"webdav://127.0.0.1:{server.port}/d/", "out/", "--wait", "--replace-newer")
        assert short.returncode == 1 and "it lacks b, which the server has" in short.stderr, short
        assert tree("out") == {"a": b"new", "b": b"new"}
        listed += ["b", "c"]
        assert stork("retry", "--all", "--wait").returncode == 0
        assert tree("out").keys() == {"a", "b", "c"}
