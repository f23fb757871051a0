"""What the recorded cases leave out: checkpoints between launches, URLs, and transfers that go wrong."""

import functools
import http.server
import os
import threading
from dataclasses import replace

import pytest

from dagman._backends.local import LocalBackend
from dagman._backends.worker.files.scratch import FEW_BYTES, FEW_FILES
from dagman.backend import HoldCode, Started
from dagman.job import Supervision, Transfer
from dagman.testing import Driver


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.path == "/stuck":
            self.server.asked.set()
            self.server.over.wait()
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.over = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.over.set()
        server.shutdown()


def test_a_later_launch_goes_on_from_the_checkpoint(driver):
    script = f"""echo step >>state; echo ran; [ "$(wc -l <state)" -ge 2 ] || exit 85
        {driver.gate("gate")}; cp state result"""
    transfer = Transfer(sandbox=True, outputs=("result",), checkpoint_files=("state",))
    supervision = Supervision(checkpoint_exit_code=85)
    first = driver.launch(
        script, transfer=transfer, supervision=supervision, output=str(driver.folder / "out")
    )
    driver.submit(first)
    driver.until(lambda: driver.lines("gate.ran"))
    driver.backend.cancel([first.tag])
    driver.last(first)
    assert [type(event) for event in driver.seen[first.tag]].count(Started) == 1
    driver.open_gate("gate")
    second = replace(first, tag="again")
    driver.submit(second)
    assert driver.last(second).code == 0
    assert (driver.lines("result"), driver.lines("out")) == (["step"] * 2, ["ran"] * 3)
    driver.until(lambda: not list(driver.folder.glob("backend/checkpoints/*")))


def test_urls_go_through_stork(driver, server):
    (driver.folder / "data").write_text("served\n")
    ended = driver.run("cp data result", transfer=Transfer(sandbox=True, inputs=(f"{server.url}/data",)))
    assert (ended.code, driver.lines("result")) == (0, ["served"])
    stopped = driver.run(transfer=Transfer(sandbox=True, inputs=(f"{server.url}/absent",)))
    assert stopped.code == HoldCode.INPUT_TRANSFER
    assert "absent" in stopped.reason


def test_urls_heed_the_settings_beside_the_dag_and_none_of_its_modules(tmp_path, server):
    (tmp_path / "dagman.toml").write_text("not TOML")
    (tmp_path / "tenacity.py").write_text("raise SystemExit('the wrong module')")
    driver = Driver(lambda context: LocalBackend(context._replace(site_folder=str(tmp_path))), tmp_path)
    stopped = driver.run(transfer=Transfer(sandbox=True, inputs=(f"{server.url}/data",)))
    driver.finish()
    assert "not valid TOML" in stopped.reason


def test_a_stuck_transfer_stops_nothing_else_and_can_be_cancelled(driver, server):
    stuck = driver.launch(transfer=Transfer(sandbox=True, inputs=(f"{server.url}/stuck",)))
    driver.submit(stuck)
    driver.until(server.asked.is_set)
    assert driver.run().code == 0
    driver.backend.cancel([stuck.tag])
    assert driver.last(stuck).how == "cancelled"


def test_the_job_duration_counts_the_transfer(driver, server):
    transfer = Transfer(sandbox=True, inputs=(f"{server.url}/stuck",))
    assert (
        driver.run(transfer=transfer, supervision=Supervision(job_seconds=0.3)).code == HoldCode.JOB_DURATION
    )


@pytest.mark.parametrize(("files", "size"), [(3, 10), (FEW_FILES + 5, 10), (3, FEW_BYTES // 2)])
def test_few_or_many_files_travel_alike_and_are_counted_once(driver, files, size):
    (driver.folder / "in").mkdir()
    for number in range(files):
        (driver.folder / f"in/{number}").write_bytes(bytes([number]) * size)
    transfer = Transfer(sandbox=True, executable=False, inputs=("in/",))
    ended = driver.run('for name in *; do cp "$name" "copy$name"; done', transfer=transfer)
    assert (ended.code, ended.bytes_moved) == (0, 2 * files * size)
    assert all((driver.folder / f"copy{n}").read_bytes() == bytes([n]) * size for n in range(files))
    driver.run(f"ls >{driver.path('listing')}", transfer=transfer._replace(inputs=()))
    assert driver.lines("listing") == []


def test_a_loop_of_links_is_an_error(driver):
    (driver.folder / "tree").mkdir()
    (driver.folder / "tree/up").symlink_to(".")
    stopped = driver.run(transfer=Transfer(sandbox=True, inputs=("tree",)))
    assert stopped.code == HoldCode.INPUT_TRANSFER
    assert "tree/up" in stopped.reason


def test_an_output_remapped_to_a_device_is_dropped(driver):
    assert driver.run("echo x >big", transfer=Transfer(sandbox=True, remaps=(("big", os.devnull),))).code == 0
    assert not os.path.isfile(os.devnull)
    assert driver.lines("big") == []


def test_names_that_are_not_utf8_travel(driver):
    if os.uname().sysname == "Darwin":
        pytest.skip("its file system refuses such names")
    assert driver.run("echo x >\"$(printf 'caf\\351\\nx')\"", transfer=Transfer(sandbox=True)).code == 0
    assert driver.lines(os.fsdecode(b"caf\xe9\nx")) == ["x"]
