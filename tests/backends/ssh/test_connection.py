"""Logging in, and every way of losing the connection."""

import json
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import pytest

from dagman._backends.pools import connection, host
from dagman._backends.pools.placement_log import Placements
from dagman._backends.ssh import link
from dagman._backends.worker.pool.records import Records
from dagman._backends.worker.system import processes
from dagman.backend import Context, Ended, Interrupted, Refused, Started, Waiting
from dagman.common.problems import InvalidInput
from dagman.job import Resources
from dagman.ssh.connect import connection_to
from tests.backends.ssh.servers import new_key

both_clients = pytest.mark.parametrize("client", [{}, {"ssh_command": "ssh"}], ids=["paramiko", "ssh"])
both_ways = pytest.mark.parametrize("shared", [True, False], ids=["shared", "travelling"])


def running(driver, name="gate", then="", **fields):
    launch = driver.launch(f"{driver.gate(name)}; {then or ':'}", **fields)
    driver.submit(launch)
    driver.wait_for(launch, Started)
    return launch


def reason_of(driver, launch):
    waits = [event for event in driver.seen.get(launch.tag, []) if isinstance(event, Waiting)]
    return waits[-1].reason if waits else ""


def reconfigure(driver, **settings):
    driver.backend.reconfigure(driver.context._replace(settings={**driver.settings, **settings}))


def with_config(driver, tmp_path, text):
    (tmp_path / "config").write_text(text)
    driver.settings["config_file"] = str(tmp_path / "config")
    driver.restart()
    return driver


@both_clients
def test_aliases_keys_and_jump_hosts_are_honoured(drive, new_server, client):
    server = new_server()  # the shared one may yet log a login of the test before
    driver = drive(server, {"behind": {"shared_filesystem": False}}, **client)
    launch = driver.launch("echo made >result")
    driver.submit(launch)
    assert driver.last(launch).code == 0
    assert (driver.wait_for(launch, Started).host, driver.lines("result")) == ("behind", ["made"])
    assert server.logins() == 4  # one for the pool and one for files, each through the jump host


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_leaving_through_a_jump_host_prints_no_traceback(server):
    for _ in range(6):
        login = connection_to("behind", {"ssh": {"config_file": str(server.config_file)}})
        login.open()
        assert login.run("echo in").recv(10) == b"in\n"
        login.close()


@both_clients
@pytest.mark.parametrize("known", ["another", "none"])
def test_a_host_with_an_unknown_key_gets_no_job(drive, new_server, tmp_path, client, known):
    server, known_hosts = new_server(), tmp_path / "known"
    known_hosts.write_text(f"[127.0.0.1]:{server.port} {new_key(tmp_path / 'other')}" * (known == "another"))
    text = f"UserKnownHostsFile {known_hosts}\n{server.client_settings('node')}"
    driver = with_config(drive(server, **client), tmp_path, text)
    refused = driver.run("echo >ran")
    assert isinstance(refused, Refused)
    assert "cannot use node" in refused.reason and "host key" in refused.reason.lower()
    assert server.logins() == 0


def test_a_refused_login_is_named_and_other_hosts_go_on(drive, server, tmp_path):
    new_key(tmp_path / "other")
    wrong = server.client_settings("locked").replace(f"{server.folder}/key", str(tmp_path / "other"))
    driver = drive(server, {"locked": {}, "node": {}})
    with_config(driver, tmp_path, wrong + server.client_settings("node"))
    assert driver.run().code == 0
    driver.until(lambda: driver.notices)
    assert driver.notices[0].startswith("cannot use locked: login refused")


@both_clients
def test_a_host_without_python_says_so(drive, server, client):
    refused = drive(server, python="/absent/python3", **client).run()
    assert "/absent/python3 does not start there" in refused.reason and "Set `python`" in refused.reason


def test_a_folder_that_cannot_be_made_is_named(drive, server):
    refused = drive(server, folder_there="/dev/null/dagman").run()
    assert "/dev/null/dagman: Not a directory" in refused.reason and "`folder`" in refused.reason


def test_what_a_login_script_prints_is_passed_over(drive, new_server):
    server = new_server(prelude="""printf 'Welcome\\n["hello"]\\n\\377 and no newline'; echo noise >&2""")
    assert drive(server, shared_filesystem=False).run("exit 3").code == 3


@both_clients
@both_ways
def test_a_job_outlives_its_connection_and_keeps_its_own_status(drive, new_server, client, shared):
    server = new_server()
    driver = drive(server, shared_filesystem=shared, **client)
    launch = running(driver, then="echo done >result; exit 255")
    logins = server.logins()
    server.drop_connections()
    driver.until(lambda: server.logins() > logins)
    driver.open_gate("gate")
    assert driver.last(launch).code == 255
    assert (len(driver.lines("gate.ran")), driver.lines("result")) == (1, ["done"])
    assert sum(isinstance(event, Started) for event in driver.seen[launch.tag]) == 1


@both_ways
def test_no_job_runs_twice_however_often_the_connection_drops(drive, new_server, shared):
    server = new_server()
    driver = drive(server, shared_filesystem=shared)
    ended = []
    for round in range(3):
        launches = [driver.launch(f"echo {round}.{number} >>{driver.path('ran')}") for number in range(10)]
        driver.submit(*launches)
        driver.last(launches[round])
        server.drop_connections()
        for number, launch in enumerate(launches):
            last = driver.last(launch)
            assert isinstance(last, Ended) or last.how == "unsent"
            ended += [f"{round}.{number}"] if isinstance(last, Ended) else []
    assert sorted(driver.lines("ran")) == ended


def test_a_host_that_goes_silent_is_connected_anew(drive, new_server, monkeypatch):
    server = new_server()
    driver = drive(server)
    launch = running(driver)
    frozen = server.signal_connections(signal.SIGSTOP)
    try:
        monkeypatch.setattr(connection, "SILENCE_SECONDS", 0)
        driver.until(lambda: server.log().count("Connection from") > 1)
        monkeypatch.undo()
        driver.open_gate("gate")
        assert driver.last(launch).code == 0
    finally:
        for pid in frozen:
            processes.send(pid, signal.SIGKILL)


def test_an_unreachable_hosts_jobs_are_unknown_while_the_rest_goes_on(drive, server, new_server, tmp_path):
    other = new_server()
    driver = drive(other, {"far": {}, "node": {}})
    with_config(driver, tmp_path, other.client_settings("far") + server.client_settings("node"))
    far = running(driver, then="exit 7", attributes={"Requirements": 'Machine == "far"'})
    unsent = driver.launch()
    driver.restart(far, unsent, meanwhile=other.stop)
    assert driver.last(unsent).how == "unsent"
    assert driver.run().code == 0
    driver.until(lambda: driver.notices)
    assert reason_of(driver, far).startswith("unknown until far answers, or until ")
    assert all(event.is_unknown for event in driver.seen[far.tag] if isinstance(event, Waiting))
    assert "cannot reach far" in driver.notices[0] and "Its job is unknown" in driver.notices[0]
    driver.open_gate("gate")
    other.start()
    assert driver.last(far).code == 7
    assert len(driver.lines("gate.ran")) == 1
    assert driver.notices[1:] == ["far answers again"]


def test_at_the_deadline_a_job_is_lost_and_is_ended_when_its_host_returns(drive, new_server):
    server = new_server()
    driver = drive(server, lost_after=0.5)
    launch = running(driver)
    driver.until(lambda: driver.lines("gate.ran"))
    server.stop()
    lost = driver.last(launch)
    assert (lost.how, lost.reason.startswith("node has not answered for")) == ("lost", True)
    assert any("may still run there" in notice for notice in driver.notices)
    pid = int(driver.lines("gate.ran")[0])
    assert processes.identity(pid)
    server.start()
    driver.until(lambda: not processes.identity(pid))


def test_a_cancel_that_cannot_be_delivered_says_so_until_the_host_is_taken_out(drive, new_server):
    server = new_server()
    driver = drive(server, lost_after="never")
    launch = running(driver)
    server.stop()
    driver.until(lambda: reason_of(driver, launch))
    driver.backend.cancel([launch.tag])
    driver.until(lambda: "cannot be stopped" in reason_of(driver, launch))
    assert "cannot reach node" in reason_of(driver, launch)
    assert not any(isinstance(event, Interrupted) for event in driver.seen[launch.tag])
    reconfigure(driver, hosts={"node2": {}})
    last = driver.last(launch)
    driver.open_gate("gate")
    assert last.how == "lost"
    assert any("Giving up node1, which may still run" in text for text in driver.notices)


def test_a_cancel_on_a_line_that_is_dead_unnoticed_is_not_taken_for_done(drive, new_server, monkeypatch):
    monkeypatch.setattr(host, "CONFIRM_SECONDS", 0.1)
    server = new_server()
    driver = drive(server)
    launch = running(driver)
    frozen = server.signal_connections(signal.SIGSTOP)
    try:
        driver.backend.cancel([launch.tag])
        driver.until(lambda: "has not confirmed" in reason_of(driver, launch))
    finally:
        for pid in frozen:
            processes.send(pid, signal.SIGCONT)
    assert driver.last(launch).how == "cancelled"


def test_a_name_that_is_never_resolved_fails_its_jobs(drive, server, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "UNKNOWN_NAME_SECONDS", 0)
    proxy = "sh -c 'echo Could not resolve hostname node: Name or service not known >&2'"
    refused = with_config(drive(server), tmp_path, f"Host node\nProxyCommand {proxy}\n").run()
    assert isinstance(refused, Refused) and "Check the host's name" in refused.reason


def test_launches_wait_for_a_host_no_longer_than_lost_after(drive, new_server):
    server = new_server()
    server.stop()
    refused = drive(server, lost_after=0.1).run()
    assert isinstance(refused, Refused) and "cannot reach node" in refused.reason


def test_mended_settings_count_at_once(drive, server):
    driver = drive(server, python="/absent/python3")
    assert "Set `python`" in driver.run().reason
    reconfigure(driver, python="python3")
    launch = running(driver)
    assert isinstance(driver.run(resources=Resources(cpus=3)), Refused)
    with pytest.raises(InvalidInput, match="have their records in"):
        reconfigure(driver, python="python3", folder="/elsewhere")
    reconfigure(driver, python="python3", cpus=4)
    assert driver.run(resources=Resources(cpus=3)).code == 0
    driver.open_gate("gate")
    assert (driver.last(launch).code, len(driver.lines("gate.ran"))) == (0, 1)


def test_a_lack_of_threads_is_a_wait(drive, server, monkeypatch):
    start, failures = threading.Thread.start, iter(range(8))

    def start_now_and_then(thread):
        if threading.current_thread() is not threading.main_thread() and next(failures, 1) % 3 == 0:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_now_and_then)
    assert drive(server, shared_filesystem=False).run().code == 0


@both_ways
def test_a_host_needs_no_home_folder(drive, new_server, shared):
    server = new_server(prelude="export HOME=/dev/null/home")
    driver = drive(server, shared_filesystem=shared)
    launch = running(driver, then="echo done >result")
    driver.restart(launch)
    driver.open_gate("gate")
    assert (driver.last(launch).code, driver.lines("result")) == (0, ["done"])


def test_a_cancel_reaches_a_host_that_was_away(drive, new_server):
    server = new_server()
    driver = drive(server)
    launch = running(driver)
    server.stop()
    driver.until(lambda: reason_of(driver, launch))
    driver.backend.cancel([launch.tag])
    server.start()
    assert driver.last(launch).how == "cancelled"


def test_launches_wait_for_a_host_that_is_down(drive, new_server):
    server = new_server()
    server.stop()
    driver = drive(server)
    launch = driver.launch()
    driver.submit(launch)
    assert "cannot reach node" in driver.wait_for(launch, Waiting).reason
    server.start()
    assert driver.last(launch).code == 0
    assert reason_of(driver, launch) == ""


def test_dozens_of_jobs_share_a_few_logins_and_refusals_cost_nothing(drive, new_server):
    server = new_server(options=["MaxStartups 1", "MaxSessions 1"])
    driver = drive(server, cpus=30, shared_filesystem=False)
    launches = [driver.launch(f"echo {number} >out{number}") for number in range(30)]
    with socket.create_connection(("127.0.0.1", server.port)) as in_the_way:
        in_the_way.recv(100)
        driver.submit(*launches)
        driver.until(lambda: "MaxStartups" in server.log())
    assert [driver.last(launch).code for launch in launches] == [0] * 30
    assert [driver.lines(f"out{number}") for number in range(30)] == [[str(number)] for number in range(30)]
    assert server.logins() <= 4


def test_a_job_whose_pool_is_killed_is_lost_and_the_next_one_runs(drive, new_server):
    server = new_server()
    driver = drive(server)
    launch = running(driver)
    (records,) = server.runs()[0].glob("pool/*.jsonl")
    processes.send(Records(str(records)).pid, signal.SIGKILL)
    assert driver.last(launch).how == "lost"
    assert driver.run().code == 0


def test_a_started_job_whose_records_are_gone_is_not_called_unsent(drive, new_server):
    server = new_server()
    driver = drive(server)
    launch = running(driver)
    server.stop()
    shutil.rmtree(server.runs()[0])
    server.start()
    driver.wait_for(launch, Interrupted)
    driver.open_gate("gate")
    assert driver.last(launch).how == "lost"


@both_ways
def test_a_finished_run_leaves_nothing_at_either_end(drive, new_server, shared):
    server = new_server()
    driver = drive(server, shared_filesystem=shared)
    driver.run("echo >result")
    assert server.runs()
    driver.backend.close()
    assert (server.runs(), Path(driver.context.folder).exists()) == ([], False)
    driver.backend = driver._make_backend(driver.context)


def test_a_host_that_was_taken_out_of_the_settings_loses_its_jobs(drive, server):
    driver = drive(server)
    launch = running(driver)
    driver.settings["hosts"] = {"node2": {}}
    driver.restart(launch)
    assert driver.last(launch)[2:] == ("lost", "its host node is no longer in dagman.toml")
    driver.open_gate("gate")


def test_jobs_are_not_given_up_because_the_name_leads_to_another_machine(drive, server):
    def rename(old, new):
        path = Path(driver.context.folder, "placements")
        path.write_text(path.read_text().replace(f'"{old}"]', f'"{new}"]'))

    driver, name = drive(server), socket.gethostname()
    launch = running(driver)
    driver.restart(launch, meanwhile=lambda: rename(name, "login2"))
    driver.until(lambda: "its jobs are on login2" in reason_of(driver, launch))
    driver.restart(launch, meanwhile=lambda: rename("login2", name))
    driver.open_gate("gate")
    assert driver.last(launch).code == 0


@pytest.mark.parametrize(("version", "own_name"), [(1, ""), (2, "login1")])
def test_each_version_of_the_placements_is_read(version, own_name):
    folder = Path(__file__).parents[2] / "formats" / f"ssh-placements-{version}"
    placements = Placements(Context("run", str(folder), {}, {}))
    placements.read(["2.0.1"])
    assert placements.live == {"2.0.1": ("node", True, "~/.local/state/dagman/hosts", own_name)}


def test_jobs_are_not_given_up_because_their_hosts_folder_was_changed(drive, server, tmp_path):
    driver = drive(server)
    launch = running(driver)
    driver.settings["folder"] = str(tmp_path / "elsewhere")
    driver.restart(launch)
    with pytest.raises(InvalidInput, match="the jobs on node have their records in ~/"):
        driver.last(launch)
    del driver.settings["folder"]
    driver.restart(launch)
    driver.open_gate("gate")
    assert driver.last(launch).code == 0


@pytest.mark.parametrize(("damage", "how"), [(b'["node",false,["9', "unsent"), (b"\0\0\0\n", "lost")])
def test_a_torn_record_hides_no_launch_and_a_damaged_one_may(drive, server, damage, how):
    def spoil():
        with open(f"{driver.context.folder}/placements", "ab") as file:
            file.write(damage)

    driver = drive(server)
    launch, unlisted = running(driver), driver.launch()
    driver.restart(launch, unlisted, meanwhile=spoil)
    driver.open_gate("gate")
    assert (driver.last(launch).code, driver.last(unlisted).how) == (0, how)


def test_placements_from_a_newer_version_are_left_untouched(drive, server):
    driver = drive(server)
    path, text = Path(driver.context.folder, "placements"), json.dumps(["dagman-ssh", 3, {"new": 1}]) + "\n"
    path.parent.mkdir()
    path.write_text(text)
    driver.backend.submit([driver.launch()])
    with pytest.raises(InvalidInput, match="newer version"):
        driver.until(lambda: False)
    assert path.read_text() == text


def test_no_launch_is_sent_before_its_placement_can_be_written(drive, server):
    driver = drive(server)
    in_the_way = Path(driver.context.folder, "placements.tmp")
    in_the_way.mkdir(parents=True)
    launch = driver.launch("echo >ran")
    driver.submit(launch)
    driver.until(lambda: driver.notices)
    assert "cannot write" in driver.notices[0] and not driver.lines("ran")
    in_the_way.rmdir()
    assert driver.last(launch).code == 0


def test_times_are_told_by_the_managers_clock(drive, server, monkeypatch):
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 86400)
    assert abs(drive(server).run().time - time.time()) < 600
