"""A link that is cut, silent or refused loses and repeats nothing."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from dagman._backends.batch.login import connection
from dagman._backends.batch.slurm.dialect import SlurmBackend
from dagman._backends.worker.system import processes
from dagman.backend import Context, Ended, Launch, Refused, Started
from dagman.common.problems import InvalidInput
from dagman.job import Job, Transfer
from tests.backends.slurm.clusters import told


def running(driver, script="", **fields):
    launch = driver.launch(f"{driver.gate('gate')}; {script}", **fields)
    driver.submit(launch)
    driver.wait_for(launch, Started)
    driver.until(lambda: driver.lines("gate.ran"))
    return launch


def test_one_login_carries_commands_and_files_and_leaves_nothing(node, drive):
    driver = drive(node)
    (driver.folder / "data").write_text("in\n")
    launches = [
        driver.launch(
            f"cat data >result{number}; echo said",
            transfer=Transfer(sandbox=True, inputs=("data",)),
            output=str(driver.folder / f"out{number}"),
        )
        for number in range(5)
    ]
    driver.submit(*launches)
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [0] * 5
    assert [driver.lines(f"result{n}") + driver.lines(f"out{n}") for n in range(5)] == [["in", "said"]] * 5
    assert (node.logins(), len(node.runs())) == (1, 0 if node.is_shared else 1)
    driver.restart(meanwhile=driver.assert_nothing_is_kept)
    assert node.runs() == []


def test_jobs_end_and_wait_while_the_host_is_away(node, drive):
    driver = drive(node)
    first = running(driver, f"echo kept; : >{driver.path('over')}", output=str(driver.folder / "out"))
    node.stop()
    told(driver, first, "unknown until node answers")
    second = driver.launch(f"echo >>{driver.path('ran')}")
    driver.submit(second)
    told(driver, second, "unknown until node answers")
    driver.open_gate("gate")
    driver.until((driver.folder / "over").exists)
    node.start()
    assert [driver.wait_for(launch, Ended).code for launch in (first, second)] == [0, 0]
    assert (len(driver.lines("gate.ran")), driver.lines("ran"), driver.lines("out")) == (1, [""], ["kept"])
    assert "node answers again" in driver.notices


def test_a_cancel_during_an_outage_is_carried_out_after_it(new_login_node, drive):
    driver = drive(node := new_login_node())
    launch = running(driver)
    node.stop()
    driver.backend.cancel([launch.tag])
    told(driver, launch, "unknown until node answers")
    node.start()
    assert driver.last(launch).how == "cancelled"
    assert not os.path.exists(f"/proc/{driver.lines('gate.ran')[0]}")


def test_a_manager_can_leave_during_an_outage_and_the_next_goes_on(node, drive):
    driver = drive(node)
    launch = running(driver, "exit 4")
    node.stop()
    told(driver, launch, "unknown until node answers")
    driver.restart(launch)
    told(driver, launch, "unknown until node answers")
    node.start()
    driver.open_gate("gate")
    assert (driver.wait_for(launch, Ended).code, len(driver.lines("gate.ran"))) == (4, 1)


def test_a_connection_that_is_silent_as_after_a_closed_lid_is_replaced(new_login_node, drive, monkeypatch):
    driver = drive(node := new_login_node())
    launch = running(driver)
    frozen = node.signal_connections(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(connection, "SILENCE_SECONDS", 1)
            driver.until(lambda: node.logins() > 1)
        driver.open_gate("gate")
        assert (driver.wait_for(launch, Ended).code, len(driver.lines("gate.ran"))) == (0, 1)
    finally:
        for pid in frozen:
            processes.send(pid, signal.SIGKILL)


def test_a_cut_that_takes_the_answer_of_sbatch_repeats_no_job(new_login_node, drive, tmp_path):
    node, sent = new_login_node(), tmp_path / "sent"
    node.add_program(
        "sbatch", f'{shutil.which("sbatch")} "$@" >>{sent}; until [ -e {sent}.cut ]; do sleep 0.1; done'
    )
    driver = drive(node)
    launch = driver.launch(f"echo >>{driver.path('ran')}")
    driver.submit(launch)
    driver.until(lambda: driver.lines("sent"))
    node.drop_connections()
    Path(f"{sent}.cut").touch()
    assert driver.wait_for(launch, Ended).code == 0
    assert (len(driver.lines("sent")), driver.lines("ran")) == (1, [""])


def test_a_host_that_will_not_do_refuses_the_launches_after_one_try(new_login_node, drive):
    node = new_login_node()
    (node.home / ".bash_profile").write_text(f"PATH={node.bin}\n")
    driver = drive(node)
    lasts = [driver.run(), driver.run()]
    assert all(isinstance(last, Refused) and "no sbatch on its PATH" in last.reason for last in lasts)
    assert node.logins() == 1


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"login": "node2"}, "went through node"),
        ({"folder": "/tmp/elsewhere"}, "went through node"),
        ({}, "does not have"),
    ],
)
def test_a_manager_that_would_not_find_the_jobs_refuses_to_go_on(new_login_node, drive, changed, words):
    driver = drive(node := new_login_node(), shared_filesystem=False)
    launch, before = running(driver), dict(driver.settings)
    (folder,) = node.runs()
    driver.settings.update(changed)
    driver.restart(launch, meanwhile=lambda: changed or folder.rename(folder.with_name("away")))
    with pytest.raises(InvalidInput, match=words):
        driver.last(launch)
    driver.settings.clear()
    driver.settings.update(before)
    driver.restart(launch, meanwhile=lambda: changed or folder.with_name("away").rename(folder))
    driver.open_gate("gate")
    assert (driver.wait_for(launch, Ended).code, len(driver.lines("gate.ran"))) == (0, 1)


def test_a_connection_that_the_user_has_opened_serves_the_whole_run(new_login_node, drive, tmp_path_factory):
    """As where a login needs a second factor: without the key, no further one can succeed."""
    node, socket = new_login_node(), tmp_path_factory.mktemp("m") / "s"
    with open(node.config_file, "a") as config:
        config.write(f"ControlMaster auto\nControlPath {socket}\n")
    with subprocess.Popen(["ssh", "-F", node.config_file, "-N", "node"]) as master:
        try:
            driver = drive(node, shared_filesystem=False)
            driver.until(socket.exists, listening=False)
            (node.folder / "key.pub").write_text("")
            assert driver.run("echo said", output=str(driver.folder / "out")).code == 0
            assert (driver.lines("out"), node.logins()) == (["said"], 1)
        finally:
            master.terminate()


@pytest.mark.parametrize(("version", "words"), [(1, 'keep login = "hpc"'), (2, "newer version")])
def test_the_stored_note_of_a_login_is_read_by_a_manager_without_one(tmp_path, version, words):
    sample = Path(__file__).parents[2] / "formats" / "cluster-login-1" / "run.login"
    (tmp_path / "run.login").write_text(sample.read_text().replace('"version": 1', f'"version": {version}'))
    backend = SlurmBackend(Context("run", str(tmp_path), {}, {}))
    backend.adopt([Launch("1.0.1", Job("/bin/true", (), "/"), "node")])
    with pytest.raises(InvalidInput, match=words):
        backend.close()
