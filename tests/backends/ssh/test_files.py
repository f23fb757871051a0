"""Files on their way to and from a host that cannot see the manager's folder."""

import os
import shutil
import signal
import stat
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dagman._backends.pools import staging
from dagman._backends.ssh.session import SshSession
from dagman._backends.worker.files import file_stream
from dagman._backends.worker.protocol import line
from dagman._backends.worker.system import disks, processes
from dagman.backend import Ended, HoldCode, Refused, Started, Stopped, Waiting
from dagman.common.transfer_errors import PermanentError
from dagman.job import Container, Supervision, Transfer
from tests.waiting import until


@pytest.fixture
def folder(unshared):
    return Path(tempfile.mkdtemp(prefix="né ", dir=unshared[1]))


@pytest.fixture
def driver(drive, unshared, folder):
    return drive(unshared[0], folder=folder)


@pytest.fixture
def gate(tmp_path):
    """A file that both sides see, and the shell commands that wait for it."""
    return tmp_path / "gate", f"until [ -e {tmp_path}/gate ]; do sleep 0.05; done"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_that_no_folder_is_shared_is_found_out(driver, folder):
    streams = {name: str(folder / "logs" / name) for name in ("output", "error")}
    write(folder, {"fed": "in\n"})
    script = f"test -e {driver.path('fed')} && exit 9; cat; echo new >made; echo oh >&2"
    assert driver.run(script, input=str(folder / "fed"), **streams).code == 0
    assert [driver.lines(name) for name in ("made", "logs/output", "logs/error")] == [["new"], ["in"], ["oh"]]


def test_a_shared_folder_is_found_out_too(drive, server):
    driver = drive(server)
    driver.run("pwd >where")
    assert driver.lines("where") == [str(driver.folder)]


def test_folders_modes_and_remaps_mean_what_they_do_locally(driver, folder):
    write(folder, {"tree/a/b": "1\n", "loose/c": "2\n", "sub/tool": "#!/bin/sh\necho 3\n", "kept": "old\n"})
    (folder / "sub/tool").chmod(0o755)
    transfer = Transfer(
        inputs=("tree", "loose/", "sub/tool"),
        outputs=("results", "one", "deep/two", "tool"),
        remaps=(("one", "else/where"), ("results/y", str(folder / "why"))),
    )
    script = "mkdir -p results/empty deep; { cat tree/a/b c; ./tool; } >one; touch results/x results/y deep/two kept"
    assert driver.run(script, transfer=transfer).code == 0
    assert (driver.lines("else/where"), driver.lines("kept")) == (["1", "2", "3"], ["old"])
    assert sorted(os.listdir(folder / "results")) == ["empty", "x"]
    assert (folder / "why").exists() and (folder / "two").exists()
    assert stat.S_IMODE((folder / "tool").stat().st_mode) == 0o755


def test_a_job_may_update_its_input_but_not_replace_the_result_of_another(driver, folder):
    def run(script, *inputs):
        launch = driver.launch(script, transfer=Transfer(sandbox=True, inputs=inputs))
        launch.ready_at = 1.0
        driver.submit(launch)
        return driver.last(launch)

    assert (run("echo a >r").code, run("echo b >>r", "r").code) == (0, 0)
    assert run("echo c >r").code == HoldCode.OUTPUT_TRANSFER
    assert [path.read_text() for path in folder.glob(".dagman-kept/*")] == ["a\nb\n"]
    assert "several jobs wrote" in run("echo d | tee own >r").reason


def test_relative_paths_can_be_preserved(driver, folder):
    write(folder, {"a/b/in": "x\n"})
    transfer = Transfer(inputs=("a/b/in",), outputs=("a/b/out",), preserve_paths=True)
    assert driver.run("cp a/b/in a/b/out", transfer=transfer).code == 0
    assert driver.lines("a/b/out") == ["x"]


def test_a_destination_takes_the_streams_too(driver, folder):
    both = str(folder / "log")
    driver.run("echo a; echo b >&2; touch c", output=both, error=both, transfer=Transfer(destination="to"))
    assert (sorted(os.listdir(folder / "to")), driver.lines("to/log")) == (["c", "log"], ["a", "b"])


def test_urls_are_fetched_by_the_manager(driver, folder):
    write(folder, {"served/data": "from afar\n"})
    os.utime(folder / "served/data", (1e9, 1e9))
    handler = partial(SimpleHTTPRequestHandler, directory=folder / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        transfer = Transfer(inputs=(f"http://127.0.0.1:{web.server_port}/data?id=5",))
        ended = driver.run("cp data copy", transfer=transfer)
        web.shutdown()
    assert (ended.code, driver.lines("copy"), driver.lines("data")) == (0, ["from afar"], [])
    assert ended.links_read["data"][:2] == [10, 1e9]


def test_faults_hold_the_job_in_the_users_own_words(driver, folder):
    write(folder, {"file": "", "windows.sh": "#!/bin/sh\r\n"})
    (folder / "taken").mkdir()
    faults = [
        driver.run(executable=str(folder / "absent")),
        driver.run(executable=str(folder / "windows.sh")),
        driver.run("touch ran", output=str(folder / "file/out")),
        driver.run("touch one", transfer=Transfer(outputs=("one", "other"))),
        driver.run("touch taken"),
    ]
    assert all(isinstance(fault, Stopped) for fault in faults)
    assert [fault.code for fault in faults] == [13, 6, 7, 12, 12]
    assert f"{folder}/absent" in faults[0].reason and "on node: cannot run windows.sh" in faults[1].reason
    assert (folder / "one").exists() and not (folder / "ran").exists()


def test_expected_outputs_are_looked_for_once_they_are_back(driver):
    supervision = Supervision(expected_outputs=("a", "b"))
    assert driver.run("touch a", supervision=supervision).reason.endswith("did not make b")
    assert driver.run("touch b", supervision=supervision).code == 0


def test_a_large_input_is_sent_once_until_it_changes(driver, folder, monkeypatch):
    sent, send = [], file_stream.send
    monkeypatch.setattr(file_stream, "send", lambda *words, **more: sent.append(send(*words, **more)))
    for content in (os.urandom(3 << 20), None, os.urandom(3 << 20)):
        if content:
            (folder / "big").write_bytes(content)
        assert driver.run(
            "cp big copy; echo spoilt >big", transfer=Transfer(inputs=("big",), outputs=("copy",))
        )
        assert (folder / "copy").read_bytes() == (folder / "big").read_bytes()
    assert sum(sent) >> 20 == 6


def test_an_image_file_travels(drive, new_server, folder):
    server = new_server(hidden=folder)
    server.add_program("apptainer", 'while [ $# -gt 2 ]; do shift; done; cat "$1" >seen')
    write(folder, {"tool.sif": "image\n"})
    driver = drive(server, folder=folder)
    assert driver.run(container=Container(str(folder / "tool.sif"))).code == 0
    assert driver.lines("seen") == ["image"]


def test_a_streamed_output_comes_while_the_job_runs(driver, folder, gate):
    streamed = Transfer(stream_output=True)
    launch = driver.launch(f"echo one; {gate[1]}; echo two", output=str(folder / "out"), transfer=streamed)
    driver.submit(launch)
    driver.until(lambda: driver.lines("out") == ["one"])
    gate[0].touch()
    assert (driver.last(launch).code, driver.lines("out")) == (0, ["one", "two"])


def test_outputs_made_while_no_manager_ran_are_brought_back(driver, folder, gate):
    launch = driver.launch(f"{gate[1]}; echo late >made", transfer=Transfer(remaps=(("made", "moved"),)))
    driver.submit(launch)
    driver.wait_for(launch, Started)
    driver.restart(launch, meanwhile=gate[0].touch)
    assert (driver.last(launch).code, driver.lines("moved")) == (0, ["late"])


@pytest.mark.parametrize("step", ["send", "receive"])
def test_a_transfer_that_is_cut_is_done_again(drive, new_server, folder, gate, monkeypatch, step):
    server, original, cuts = new_server(hidden=folder), getattr(file_stream, step), []

    def cutting(wire, *words, **more):
        if not cuts and (step == "send" or gate[0].exists()):
            cuts.append(server.drop_connections())
        return original(wire, *words, **more)

    monkeypatch.setattr(file_stream, step, cutting)
    (folder / "data").write_bytes(os.urandom(1 << 20))
    driver = drive(server, folder=folder)
    driver.submit(launch := driver.launch(f"{gate[1]}; cp data copy", transfer=Transfer(inputs=("data",))))
    driver.wait_for(launch, Started)
    gate[0].touch()
    assert driver.last(launch).code == 0
    assert cuts and (folder / "copy").read_bytes() == (folder / "data").read_bytes()


def test_finished_work_waits_for_room_on_a_full_disk(driver, folder):
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    (folder / "out").symlink_to("/dev/full")
    launch = driver.launch("echo precious", output=str(folder / "out"))
    driver.submit(launch)
    driver.until(lambda: "No space left" in str(driver.seen))
    (folder / "out").unlink()
    assert (driver.last(launch).code, driver.lines("out")) == (0, ["precious"])


def test_a_wiped_stage_is_a_hold_and_no_success(driver, unshared, gate):
    launch = driver.launch(f"{gate[1]}; echo lost", output=str(driver.folder / "out"))
    driver.submit(launch)
    driver.wait_for(launch, Started)
    (stage,) = unshared[0].home.glob(
        f".local/state/dagman/hosts/{driver.context.run_id}-*/files/{launch.tag}"
    )
    shutil.rmtree(stage)
    gate[0].touch()
    assert driver.last(launch).code == HoldCode.OUTPUT_TRANSFER


COUNTING = """
count=$(cat count 2>/dev/null || echo 0)
host=$(sed -n 's/^Machine = //p' "$_CONDOR_MACHINE_AD")
if [ $count = 2 ] && [ $host = '"node1"' ]; then echo $PPID >{pool}.new; mv {pool}.new {pool}; sleep 600; fi
[ $count = 4 ] && exit 0
echo $count on $host; echo $((count + 1)) >count; exit 85
"""


@pytest.mark.parametrize("fate", ["evicted", "lost"])
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "travelling"])
def test_a_job_goes_on_from_its_checkpoint_on_another_host(
    drive, server, unshared, folder, tmp_path, monkeypatch, shared, fate
):
    if fate == "evicted":  # then the checkpoint is fetched after the job has ended
        monkeypatch.setattr(staging, "FOLLOW_SECONDS", 600)
    hosts = {"node1": {"attributes": {"Speed": 2}}, "node2": {"attributes": {"Speed": 1}}}
    driver = drive(server if shared else unshared[0], hosts, folder=folder)
    first, again = (
        driver.launch(
            COUNTING.format(pool=tmp_path / "pool"),
            output=str(folder / "out"),
            transfer=Transfer(sandbox=True),
            supervision=Supervision(checkpoint_exit_code=85),
            attributes=attributes,
        )
        for attributes in ({"Requirements": "Speed == 2"}, {"Rank": "Speed"})
    )
    again.node, again.cluster = first.node, first.cluster
    assert driver.run(attributes={"Requirements": "Speed == 1"}).code == 0
    driver.submit(first)
    driver.until((tmp_path / "pool").exists)
    if fate == "lost":  # the checkpoint must be here before anything happens to the host
        driver.until(lambda: list(Path(driver.context.folder).glob("checkpoints/*/2")))
    processes.send(
        int((tmp_path / "pool").read_text()), signal.SIGTERM if fate == "evicted" else signal.SIGKILL
    )
    assert driver.last(first).how == fate
    driver.submit(again)
    assert driver.last(again).code == 0
    assert driver.lines("out") == ['0 on "node1"', '1 on "node1"', '2 on "node2"', '3 on "node2"']
    assert driver.lines("count") == ["4"]
    driver.until(lambda: not list(Path(driver.context.folder).glob("checkpoints/*")))


@pytest.mark.parametrize("name", ["../outside", "a/../../outside"])
def test_a_messages_stays_inside_its_folder(tmp_path, name):
    messages = [line(["file", name, 0o644, None]), line(["whole", True]), line(["end"])]
    wire = file_stream.Wire(lambda _: messages.pop(0), lambda _: None)
    with pytest.raises(OSError, match="leads out"):
        file_stream.receive(wire, str(tmp_path / "inside"))
    assert (messages, os.listdir(tmp_path)) == ([], [])


def test_inputs_that_would_land_on_each_other_keep_the_job_from_running(driver, folder):
    write(folder, {"p/twin": "p", "q/twin": "q"})
    listed, inside = (
        driver.run(transfer=Transfer(inputs=names)) for names in [("p/twin", "q/twin"), ("p/", "q/")]
    )
    assert (type(listed), type(inside)) == (Refused, Stopped)
    assert "twin" in listed.reason and "twin" in inside.reason


def test_an_end_is_told_only_after_its_files_are_synced(driver, folder, monkeypatch):
    synced = []
    monkeypatch.setattr(
        disks, "sync", lambda folders, **_: synced.append((folders, driver.lines("far/made")))
    )
    assert (
        driver.run("echo new >made", transfer=Transfer(sandbox=True, remaps=(("made", "far/made"),))).code
        == 0
    )
    assert synced == [({str(folder), str(folder / "far")}, ["new"])]


def test_a_failed_job_keeps_its_exit_code_when_its_files_cannot_come_back(driver, folder):
    (folder / "made").mkdir()
    ended = driver.run("echo new >made; exit 3")
    assert (type(ended), ended.code) == (Ended, 3)
    assert ended.reason.startswith("exit 3. Besides, ") and "made" in ended.reason


def test_a_private_folder_comes_back_private(driver, folder):
    transfer = Transfer(sandbox=True, outputs=("keys",))
    assert driver.run("mkdir -m 700 keys keys/deep; echo s >keys/deep/key", transfer=transfer).code == 0
    assert [stat.S_IMODE((folder / name).stat().st_mode) for name in ("keys", "keys/deep")] == [0o700] * 2


class FileLogins:
    """Lets only so many of the logins for files through."""

    def __init__(self, monkeypatch):
        self.left, self.let_in, self.refusals = 3, [], 0
        real = SshSession.open

        def limited(session, mode):
            if mode == "files":
                self.left -= 1
                if self.left < 0:
                    self.refusals += 1
                    raise PermanentError("login refused")
                self.let_in.append(session)
            return real(session, mode)

        monkeypatch.setattr(SshSession, "open", limited)

    def lock_out(self):
        self.left = 0
        for session in self.let_in:
            session.close()


@pytest.fixture
def logins(monkeypatch):
    return FileLogins(monkeypatch)


def locked_out_while_running(driver, logins, gate, script):
    launch = driver.launch(f"{gate[1]}; {script}")
    driver.submit(launch)
    driver.wait_for(launch, Started)
    logins.lock_out()
    return launch


def test_one_login_for_files_is_enough(driver, logins, monkeypatch):
    def send_late(*words, real=file_stream.send, **more):
        until(lambda: logins.refusals, "a second login has been tried")
        return real(*words, **more)

    monkeypatch.setattr(file_stream, "send", send_late)
    logins.left = 1
    launches = [driver.launch() for _ in range(6)]
    driver.submit(*launches)
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [0] * 6
    assert logins.refusals


def test_with_no_login_for_files_every_job_is_held_at_once(drive, unshared, folder, logins):
    logins.left = 0
    driver = drive(unshared[0], folder=folder, cpus=8)
    launches = [driver.launch() for _ in range(8)]
    driver.submit(*launches)
    assert {driver.wait_for(launch, Stopped).code for launch in launches} == {HoldCode.INPUT_TRANSFER}
    assert [driver.run().code for _ in range(4)] == [HoldCode.INPUT_TRANSFER] * 4  # while all logins pause


def test_results_wait_for_a_login_and_come_once_it_is_mended(driver, logins, gate):
    launch = locked_out_while_running(driver, logins, gate, "echo new >made")
    gate[0].touch()
    driver.until(lambda: any(type(e) is Waiting and "or until" in e.reason for e in driver.seen[launch.tag]))
    logins.left = 3
    driver.backend.reconfigure(driver.backend.context)
    assert (driver.wait_for(launch, Ended).code, driver.lines("made")) == (0, ["new"])


@pytest.mark.parametrize(("code", "told"), [(0, (Stopped, HoldCode.OUTPUT_TRANSFER)), (3, (Ended, 3))])
def test_results_wait_no_longer_than_lost_after(
    drive, unshared, folder, logins, gate, monkeypatch, code, told
):
    monkeypatch.setattr("dagman._backends.pools.file_sessions.pause_after", lambda *_: 0.1)
    driver = drive(unshared[0], folder=folder, lost_after=1)
    launch = locked_out_while_running(driver, logins, gate, f"exit {code}")
    gate[0].touch()
    last = driver.last(launch)
    assert (type(last), last.code) == told and "login refused" in last.reason


def test_a_cancel_does_not_wait_for_a_login_that_is_refused(driver, logins, gate):
    launch = locked_out_while_running(driver, logins, gate, "")
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
