"""The backend against a real pool, when the log, the tools or the schedd let it down."""

import fcntl
import json
import time
from dataclasses import replace

import pytest

from dagman._backends.htcondor import HTCondorBackend
from dagman.backend import (
    JOB_REMOVED,
    Ended,
    HeldThere,
    Interrupted,
    Notice,
    Refused,
    RequeuedThere,
    Started,
    Waiting,
)
from dagman.job import Transfer
from dagman.testing import Driver

# What the tools say, word for word.
UNREACHABLE = "echo '-- Failed to fetch ads from: <127.0.0.1:35047>' >&2; exit 1"
NOT_REMOVED = """printf '%s\\n' 'DCSchedd::actOnJobs:6001:Failed to connect to schedd' \\
    "Couldn't find/remove all jobs matching constraint (true)" >&2; exit 1"""
NOT_CONNECTED = "echo 'ERROR: Failed to connect to local queue manager' >&2; exit 1"
CUT_OFF = "echo 'ERROR: Failed to commit job submission into the queue.' >&2; exit 1"
OVER_LIMIT = """printf '%s\\n' 'ERROR: Failed to create proc' \\
    'Number of submitted jobs would exceed MAX_JOBS_PER_OWNER' >&2; exit 1"""
ONLY_THE_TEST_IS_ANSWERED = f'case "$*" in *-json*) {UNREACHABLE};; esac; real "$@"'
WITHOUT_LOG = "sed '/^dagman_log/d'"


@pytest.fixture
def notices():
    return []


@pytest.fixture
def driver(folder, tools, notices):
    class Overheard(HTCondorBackend):
        def emit(self, *events):
            notices.extend(event.text for event in events if isinstance(event, Notice))
            super().emit(*events)

    driver = Driver(lambda context: Overheard(context._replace(settings={"check_interval": 1})), folder, 120)
    yield driver
    for fault in list(folder.glob("condor_*.fault")):
        tools.mend(fault.stem)
    driver.finish()


def like_launches(driver, count, **commands):
    """Launches that can share a cluster. Each adds its number to the file `ran`."""
    first = driver.launch(f"echo $1 >>{driver.path('ran')}")
    return [
        driver.launch(executable=first.job.executable, commands={"arguments": str(number), **commands})
        for number in range(count)
    ]


def is_queued(tools, job_id):
    return bool(tools.run("condor_q", job_id, "-af", "ProcId"))


def reasons(driver, launch):
    return [event.reason for event in driver.seen.get(launch.tag, []) if isinstance(event, Waiting)]


def test_an_end_that_never_reaches_the_log_is_found_in_queue_and_history(driver, tools):
    tools.spoil("condor_submit", f'{WITHOUT_LOG} | real "$@"')
    tools.spoil("condor_q", ONLY_THE_TEST_IS_ANSWERED)
    exits, is_killed = driver.launch("exit 7"), driver.launch("kill -KILL $$")
    is_held = driver.launch(commands={"on_exit_hold": "true", "on_exit_hold_reason": '"too soon"'})
    driver.submit(exits, is_killed, is_held)
    for job_id in [driver.wait_for(launch, Waiting).backend_id for launch in (exits, is_killed)]:
        while is_queued(tools, job_id):
            time.sleep(0.2)
    tools.mend("condor_q")
    assert [driver.wait_for(launch, Ended).code for launch in (exits, is_killed)] == [7, -9]
    assert driver.wait_for(is_held, HeldThere).reason == "too soon"


def test_a_job_is_lost_only_if_the_history_answers_and_does_not_know_it(driver, tools, notices):
    tools.spoil("condor_submit", f'{WITHOUT_LOG} | real "$@"')
    tools.spoil("condor_history", UNREACHABLE)
    tools.spoil("condor_q", ONLY_THE_TEST_IS_ANSWERED)
    launch = driver.launch(commands={"requirements": "false"})
    driver.submit(launch)
    job_id = driver.wait_for(launch, Waiting).backend_id
    tools.run("condor_rm", job_id)
    driver.until(lambda: not is_queued(tools, job_id))
    tools.mend("condor_q")
    driver.until(lambda: tools.calls("condor_history") >= 3)
    assert not any(isinstance(event, Interrupted) for event in driver.seen[launch.tag])
    tools.spoil("condor_history", '_CONDOR_HISTORY= real "$@"')
    assert driver.wait_for(launch, Interrupted).how == "lost"
    assert any("neither queue nor history" in text for text in notices)


def test_while_condor_q_fails_or_hangs_jobs_keep_their_state_and_the_log_is_followed(driver, tools, notices):
    tools.spoil("condor_q", UNREACHABLE)
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch)
    driver.until(lambda: tools.calls("condor_q") >= 3)
    assert len(notices) == 1
    assert "Failed to fetch ads" in notices[0]
    tools.spoil("condor_q", f'{driver.gate("hung")}; real "$@"')
    driver.until(lambda: driver.lines("hung.ran"))
    driver.open_gate("gate")
    assert driver.wait_for(launch, Ended).code == 0
    driver.open_gate("hung")
    driver.until(lambda: "HTCondor serves us again." in notices)


def test_a_removal_that_does_not_get_through_is_tried_again(driver, tools, notices):
    launch = driver.launch(commands={"requirements": "false"})
    driver.submit(launch)
    driver.wait_for(launch, Waiting)
    tools.spoil("condor_rm", NOT_REMOVED)
    driver.backend.cancel([launch.tag])
    driver.until(lambda: any("Failed to connect" in text for text in notices))
    tools.mend("condor_rm")
    assert driver.wait_for(launch, Interrupted).how == "cancelled"


def test_suspension_and_eviction_are_not_ends(driver, tools):
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch)
    job_id = driver.wait_for(launch, Started).backend_id
    driver.until(lambda: driver.lines("gate.ran"))
    tools.run("condor_suspend", job_id)
    driver.until(lambda: "suspended by the machine that runs it" in reasons(driver, launch))
    tools.run("condor_continue", job_id)
    driver.until(lambda: reasons(driver, launch)[-1] == "")
    tools.run("condor_vacate_job", "-fast", job_id)
    driver.wait_for(launch, RequeuedThere)
    driver.until(lambda: len(driver.lines("gate.ran")) == 2)
    driver.open_gate("gate")
    assert driver.wait_for(launch, Ended).code == 0
    assert sum(isinstance(event, Started) for event in driver.seen[launch.tag]) >= 2


def test_an_exit_status_in_an_eviction_is_no_end_in_any_format(driver):
    formats = [{}, {"log_xml": "true"}, {"my.UserLogUseXML": "2"}]  # the last is JSON
    launches = []
    for number, commands in enumerate(formats):
        script = f"echo >>runs{number}; exit $(wc -l <runs{number})"
        policy = {"on_exit_remove": "ExitCode == 2", "log": f"{number}.log"}
        launches.append(driver.launch(script, commands=commands | policy))
    driver.submit(*launches)
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [2, 2, 2]
    assert all(driver.wait_for(launch, RequeuedThere) for launch in launches)
    assert [driver.lines(f"{number}.log")[0][:3] for number in range(3)] == ["000", "<c>", "{"]


def test_jobs_that_are_materialized_late_are_awaited(driver, tools):
    first = driver.launch(f"echo $1 >>{driver.path('ran')}; {driver.gate('gate')}")
    launches = [
        replace(first, tag=f"1.{n}.1", process=n, job=replace(first.job, commands=commands))
        for n in range(4)
        for commands in [{"arguments": str(n), "max_materialize": "1"}]
    ]
    driver.submit(*launches)
    driver.until(lambda: driver.lines("ran"))
    driver.restart(*launches)
    checks = tools.calls("condor_history")
    driver.until(lambda: tools.calls("condor_history") >= checks + 2)
    driver.backend.cancel([launches[2].tag])
    driver.open_gate("gate")
    assert [driver.wait_for(launches[n], Ended).code for n in (0, 1, 3)] == [0, 0, 0]
    driver.last(launches[2])
    assert [number for number in driver.lines("ran") if number != "2"] == ["0", "1", "3"]


def test_cancelling_a_whole_factory_ends_the_jobs_that_it_never_made(driver):
    first = driver.launch(commands={"max_materialize": "1", "requirements": "false"})
    launches = [replace(first, tag=f"1.{n}.1", process=n) for n in range(50)]
    driver.submit(*launches)
    driver.wait_for(launches[-1], Waiting)
    driver.backend.cancel([launch.tag for launch in launches])
    assert {driver.wait_for(launch, Interrupted).how for launch in launches} == {"cancelled"}


@pytest.mark.parametrize(
    ("fault", "reason"), [(OVER_LIMIT, "MAX_JOBS_PER_OWNER"), (NOT_CONNECTED, "connect")]
)
def test_a_limit_or_a_silent_schedd_is_a_wait(driver, tools, fault, reason):
    tools.spoil("condor_submit", fault)
    launches = like_launches(driver, 3)
    driver.submit(*launches)
    assert reason in driver.wait_for(launches[2], Waiting).reason
    tools.mend("condor_submit")
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [0, 0, 0]
    assert sorted(driver.lines("ran")) == ["0", "1", "2"]


def test_an_invalid_job_is_refused_at_once_and_alone(driver):
    launches = like_launches(driver, 4, **{"my.Size": "1"})
    launches[2].job.commands["my.Size"] = "(("
    driver.submit(*launches)
    assert "Parse error" in driver.wait_for(launches[2], Refused).reason
    assert [driver.wait_for(launches[n], Ended).code for n in (0, 1, 3)] == [0, 0, 0]
    assert sorted(driver.lines("ran")) == ["0", "1", "3"]


@pytest.mark.parametrize("before", [f'{WITHOUT_LOG} | real "$@" >/dev/null', ":"], ids=["taken", "not taken"])
def test_a_submission_that_is_cut_off_runs_once(driver, tools, before):
    tools.spoil("condor_submit", f'rm "$HOME/condor_submit.fault"; {before}; {CUT_OFF}')
    launches = like_launches(driver, 2)
    driver.submit(*launches)
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [0, 0]
    assert sorted(driver.lines("ran")) == ["0", "1"]
    assert tools.calls("condor_submit") == (2 if before == ":" else 1)


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_condor_submit_that_outlives_its_manager_is_awaited(driver, tools, monkeypatch, has_locks):
    def no_locks(*_):
        raise OSError(37, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    tools.spoil("condor_submit", f'{driver.gate("slow")}; real "$@"')
    launch = driver.launch(f"echo once >>{driver.path('ran')}")
    driver.submit(launch)
    driver.until(lambda: driver.lines("slow.ran"))
    driver.restart(launch)
    assert "still running" in driver.wait_for(launch, Waiting).reason
    driver.open_gate("slow")
    assert driver.wait_for(launch, Ended).code == 0
    assert driver.lines("ran") == ["once"]


def test_a_routers_copy_of_a_job_is_not_taken_for_the_job(driver, tools):
    # The copy has no log, and stays in the queue as a job that has ended.
    lines = r'noop_job = true\nleave_in_queue = time() - QDate < 10\nmy.RoutedFromJobId = "1.0"\n'
    copy = f"sed '/^dagman_log/d; s/^queue/{lines}queue/'"
    tools.spoil(
        "condor_submit", f'text=$(cat); echo "$text" | {copy} | real "$@" >&2; echo "$text" | real "$@"'
    )
    launch = driver.launch(driver.gate("gate") + "; exit 4")
    driver.submit(launch)
    driver.until(lambda: tools.calls("condor_q") >= 2)
    driver.open_gate("gate")
    assert driver.wait_for(launch, Ended).code == 4


def test_a_pool_that_forbids_getenv_is_obeyed(driver, monkeypatch):
    monkeypatch.setenv("_CONDOR_SUBMIT_ALLOW_GETENV", "false")
    assert "SUBMIT_ALLOW_GETENV" in driver.run(commands={"getenv": "True"}).reason


def test_a_job_that_the_user_removes_by_hand_has_failed(driver, tools, folder):
    launch = driver.launch(commands={"requirements": "false"})
    driver.submit(launch)
    tools.run("condor_rm", driver.wait_for(launch, Waiting).backend_id)
    ended = driver.wait_for(launch, Ended)
    assert ended.code == JOB_REMOVED
    assert "via condor_rm" in ended.reason
    driver.backend.close()
    assert not (folder / "backend").exists()


def test_a_hold_may_clear_only_if_some_policy_will_ever_act(driver, monkeypatch):
    monkeypatch.setenv("_CONDOR_SYSTEM_PERIODIC_RELEASE", "Lucky && time() - EnteredCurrentStatus > 3600")
    outlooks = [
        ({}, False),
        ({"periodic_release": "ExitCode == 3 && time() - EnteredCurrentStatus > 86400"}, True),
        ({"periodic_release": "ExitCode == 4"}, False),
        ({"my.Lucky": "true"}, True),
    ]
    launches = [driver.launch("exit 3", commands={"on_exit_hold": "true", **more}) for more, _ in outlooks]
    driver.submit(*launches)
    assert [driver.wait_for(each, HeldThere).may_clear for each in launches] == [
        clears for _, clears in outlooks
    ]


def test_jobs_that_share_a_cluster_keep_their_own_words(driver, tools):
    script = driver.launch("""printf '%s\\n' "$@" "$WORD" """).job.executable
    words = ["a,b", "$(JOB)", "$ENV(HOME)", "ends\\", ")", "#x", "né", "$"]
    launches = [
        driver.launch(
            executable=script, environment={"WORD": word}, commands={"arguments": word, "output": f"o{n}"}
        )
        for n, word in enumerate(words)
    ]
    launches.append(driver.launch(executable=script, commands={"arguments": "\"'a b'\"", "output": "quoted"}))
    driver.submit(*launches)
    assert {driver.wait_for(launch, Ended).code for launch in launches} == {0}
    assert [driver.lines(f"o{n}") for n in range(len(words))] == [[word, word] for word in words]
    assert driver.lines("quoted") == ["a b", ""]
    assert tools.calls("condor_submit") == 2


def test_a_job_has_the_same_ad_in_a_shared_cluster_as_alone(driver, tools, folder):
    (folder / "sub").mkdir()
    (folder / "big").write_bytes(bytes(3 << 20))
    (folder / "small").touch()
    base = {
        "arguments": "a",
        "input": "small",
        "output": "o",
        "error": "e",
        "log": "l",
        "priority": "1",
        "transfer_input_files": "big",
        "transfer_output_files": "x",
        "transfer_output_remaps": '"x=y"',
        "my.Mine": "1",
        "should_transfer_files": "YES",
        "hold": "true",
    }
    changes = [
        {},
        *({name: "/dev/null"} for name in ("input", "output", "error")),
        {"output": "sub/o", "error": "sub/o", "log": "sub/l", "input": "big"},
        {"arguments": '"b"'},
        {"priority": "0", "my.Mine": "undefined"},
        {"transfer_input_files": "small"},
        {"transfer_input_files": "file:///absent"},
        {"transfer_output_files": '""', "transfer_output_remaps": '""'},
        {"transfer_output_remaps": '"x=file:///absent"'},
    ]
    variants = [{"commands": base | change, "environment": {"A": "1"}} for change in changes]
    variants += [{"commands": base, "environment": {name: "2"}} for name in "AB"]
    together, alone = ([driver.launch(executable="/bin/true", **each) for each in variants] for _ in range(2))
    driver.submit(*together)
    for launch in alone:
        driver.submit(launch)
        driver.wait_for(launch, Waiting)
    found = json.loads(tools.run("condor_q", "-json", "-constraint", f'Iwd == "{folder}"'))
    own = ("Id", "Date", "Status", "Notes", "Name", "Procs", "Time", "DagLaunch", "AutoClusterAttrs")
    ads = {
        ad["DagLaunch"]: {name: value for name, value in ad.items() if not name.endswith(own)} for ad in found
    }
    assert len({ad["ClusterId"] for ad in found}) < len(found) - 3
    for one, other in zip(together, alone, strict=True):
        assert ads[one.tag] == ads[other.tag], one.job.commands


def test_missing_outputs_do_not_hide_a_jobs_own_failure(driver):
    launch = driver.launch("exit 3", transfer=Transfer(sandbox=True, outputs=("absent",)))
    driver.submit(launch)
    assert driver.wait_for(launch, HeldThere).reason.startswith("exit 3. Besides, ")
