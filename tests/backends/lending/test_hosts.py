"""Real sshd hosts, with a real terminal and a real load."""

import json
import os
import subprocess
import sys

from dagman.backend import Ended, Interrupted, Started, Suspended, Waiting
from dagman.job import Supervision
from tests.backends.lending.desks import ssh_config_for, type_at
from tests.waiting import until

# It takes a step for each line of `allowed`, and saves its place only when it is told to leave.
STEPS = """#!/bin/sh
step=$(cat place 2>/dev/null || echo 0)
trap 'leave=1' TERM
while [ $step -lt 4 ]; do
  [ "$leave" ] && { echo $step >place; exit 85; }
  if [ $step -lt $(cat "$1/allowed") ]; then step=$((step + 1)); echo $step $2 >>"$1/steps"; else sleep 0.1; fi
done
"""
# It sheds its parent, its group and its variables, so that nothing tells whose it is.
DAEMON = "(setsid env -i /bin/sh -c 'echo $$ >daemon; exec /bin/sleep 999' &); until [ -s daemon ]; do sleep 0.1; done"
CALLS = """
import os, pathlib, time
from dagman import Workflow

def call(folder, is_second):
    if not is_second:  # the first of a kind is not forked
        return True
    pathlib.Path(folder, "pids").write_text(f"{os.getpid()} {os.getppid()}")
    while not os.path.exists(f"{folder}/go"):
        time.sleep(0.1)

wf = Workflow("calls")
wf.python(call, os.getcwd(), wf.python(call, os.getcwd(), False))
raise SystemExit(not wf.run(quiet=True).ok)
"""


def dag(folder, *words):
    return " ".join(
        subprocess.run(["dag", *words], cwd=folder, capture_output=True, text=True).stdout.split()
    )


def suspensions(driver, launch):
    return [event for event in driver.seen.get(launch.tag, ()) if isinstance(event, Suspended)]


def waits_for(driver, launch, words):
    reasons = (event.reason for event in driver.seen.get(launch.tag, ()) if isinstance(event, Waiting))
    return any(words in reason for reason in reasons)


def test_typing_suspends_a_job_which_then_finishes_elsewhere_with_each_step_run_once(new_desk, tmp_path):
    desk7, desk8 = new_desk(), new_desk()
    terminal, closing = desk7.open_terminal(), desk8.write_owners_file(b"closed = true\n")
    (tmp_path / "dagman.toml").write_text(
        f'backend = "ssh"\n[ssh]\nconfig_file = "{ssh_config_for(tmp_path, desk7=desk7, desk8=desk8)}"\n'
        'shared_filesystem = false\nkill_grace = 120\nlend = { keyboard_idle = "15 min" }\n'
        '[ssh.hosts.desk7]\nlend = { vacate_after = "never" }\n[ssh.hosts.desk8]\n'
    )
    (tmp_path / "steps.sh").write_text(STEPS)
    (tmp_path / "w.dag").write_text(
        f"JOB a {{\nexecutable = steps.sh\narguments = {tmp_path} $$(Machine)\n"
        "checkpoint_exit_code = 85\ntransfer_checkpoint_files = place\n}\n"
    )
    steps, allowed = tmp_path / "steps", tmp_path / "allowed"
    allowed.write_text("2")
    with subprocess.Popen(
        ["dag", "submit", "w.dag"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as manager:
        try:
            until(lambda: steps.exists() and "2" in steps.read_text())
            type_at(terminal)
            until(lambda: '"Suspended"' in (tmp_path / "w.dag.run/journal").read_text())
            assert "suspended on desk7, as the machine is not free: its keyboard" in dag(
                tmp_path, "why", "w.dag", "a"
            )
            desk7.write_owners_file(b"vacate_after = 0\n")
            until(lambda: '"evicted"' in (tmp_path / "w.dag.run/journal").read_text())
            until(lambda: "desk7 is not free: its keyboard" in dag(tmp_path, "why", "w.dag", "a"))
            allowed.write_text("4")
            closing.unlink()
            said = manager.communicate(timeout=120)[1]
        finally:
            manager.kill()
    assert manager.returncode == 0 and "made way for the machine's owner" in said
    assert steps.read_text().splitlines() == ["1 desk7", "2 desk7", "3 desk8", "4 desk8"]
    (attempt,) = json.loads(dag(tmp_path, "why", "w.dag", "a", "--json"))["attempts"]
    first, second = (step for step in attempt["steps"] if step["started"])
    assert (first["outcome"], second["outcome"]) == ("evicted", "succeeded") and first[
        "suspended_seconds"
    ] > 0


def test_a_foreign_load_suspends_the_whole_job_with_no_manager_and_it_goes_on(desk, drive):
    driver = drive(desk.server, lend={"other_load": 0.05, "keyboard_idle": "1 h"})
    terminal = desk.open_terminal()
    own_use = (
        "import os, pty, time; a, b = pty.openpty(); os.write(a, b'\\n'); os.read(b, 1); time.sleep(999)"
    )
    launch = driver.launch(
        f"echo $(nice) $(ionice) $(chrt -p $$) $(cat $_CONDOR_MACHINE_AD) >seen\n"
        f'(setsid {sys.executable} -S -c "{own_use}" & echo $! >stray)\n'
        "timeout 1.5 sh -c 'while :; do /bin/true; done'\n" + driver.gate("go")
    )
    driver.submit(launch)
    os.write(terminal[1], b"output is not the owner\n")
    driver.until(lambda: driver.lines("go.ran"))
    (seen,), pids = driver.lines("seen"), driver.lines("go.ran") + driver.lines("stray")
    assert seen.startswith("19 idle") and "SCHED_IDLE" in seen
    assert all(words in seen for words in ('State = "Claimed"', "KeyboardIdle = ", "LoadAvg = 0."))
    assert not suspensions(driver, launch)

    def owner_comes_and_goes():
        unload = desk.load()
        until(lambda: {*map(desk.state_of, pids)} == {"T"})
        unload()
        until(lambda: "T" not in map(desk.state_of, pids))

    driver.restart(launch, meanwhile=owner_comes_and_goes)
    driver.until(lambda: suspensions(driver, launch)[1:])
    driver.open_gate("go")
    assert driver.wait_for(launch, Ended).code == 0
    stopped, resumed = suspensions(driver, launch)[:2]
    assert "other programs use more than 0.05" in stopped.reason
    assert not resumed.reason and resumed.seconds > 0


def test_an_owners_file_that_comes_in_mid_run_binds_a_borrower_who_stated_nothing(desk, drive):
    driver = drive(desk.server, kill_grace=120)
    cancelled = driver.launch(f"trap 'echo >told; exit' TERM; {driver.gate('a')}")
    limits = Supervision(job_seconds=3600, execute_seconds=3600)
    vacated = driver.launch(f"{DAEMON}; {driver.gate('b')}", supervision=limits)
    driver.submit(cancelled, vacated)
    driver.until(lambda: driver.lines("a.ran") and driver.lines("b.ran"))
    (pid,), (daemon,) = driver.lines("b.ran"), driver.lines("daemon")

    path = desk.write_owners_file(b'\xef\xbb\xbf# mine\r\nkeybord_idle = "15 min"\r\n')
    assert f'{path}:2: there is no setting "keybord_idle"' in driver.wait_for(cancelled, Suspended).reason
    driver.backend.cancel([cancelled.tag])
    assert driver.last(cancelled).how == "cancelled" and driver.lines("told")
    until(lambda: desk.state_of(pid) == desk.state_of(daemon) == "T")
    desk.run("sh", "-c", f"kill -KILL {daemon}")  # or closing the machine would wait for it
    assert (desk.root / f"proc/{pid}/stat").read_text().split()[18] == "19"
    driver.until(lambda: any("keybord_idle" in notice for notice in driver.notices))

    said, code = desk.run("dag", "lend", "--close")
    assert code == 0 and "has closed it" in said and not desk.state_of(pid), said
    assert driver.last(vacated).how == "evicted"
    path.unlink()
    later = driver.launch()
    driver.submit(later)
    driver.until(lambda: waits_for(driver, later, "node is not free: root has closed it"))
    assert desk.run("dag", "lend", "--open")[1] == 0
    assert driver.wait_for(later, Ended).code == 0


def test_a_killed_watcher_is_replaced_and_a_killed_pool_leaves_nothing_stopped(desk, drive):
    terminal, driver = desk.open_terminal(), drive(desk.server, lend={"keyboard_idle": "1 h"})
    launch = driver.launch(
        f"{DAEMON}; echo $PPID >pool; trap '' HUP; setsid sh -c '{driver.gate('go')}' & wait"
    )
    driver.submit(launch)
    driver.until(lambda: driver.lines("go.ran"))
    (pid,), (pool,) = driver.lines("go.ran"), driver.lines("pool")
    (watcher,) = set(desk.processes_with("\0pool\0")) - {int(pool)}
    desk.run("sh", "-c", f"kill -KILL {watcher}")
    driver.until(lambda: suspensions(driver, launch)[1:])
    assert "no process watches" in suspensions(driver, launch)[0].reason
    type_at(terminal)
    until(lambda: desk.state_of(pid) == "T")

    def kill_the_pool():
        until(lambda: not desk.processes_with('exec(o["boot"])'))
        desk.run("sh", "-c", f"kill -KILL {pool}")
        until(lambda: not desk.state_of(pid) and desk.state_of(*driver.lines("daemon")) != "T")

    driver.restart(launch, meanwhile=kill_the_pool)
    assert driver.wait_for(launch, Interrupted).how == "lost"


def test_requirements_on_the_state_wait_for_it_and_are_not_refused(desk, drive):
    terminal, driver = desk.open_terminal(), drive(desk.server, lend={})
    type_at(terminal)
    patient = driver.launch(attributes={"Requirements": "KeyboardIdle > 3600"})
    hopeless = driver.launch(attributes={"Requirements": "KeyboardIdle > 3600 && Cpus > 2"})
    easy = driver.launch(attributes={"Requirements": 'LoadAvg >= 0 && State == "Unclaimed"'})
    driver.submit(patient, hopeless, easy)
    assert driver.wait_for(easy, Ended).code == 0
    assert "do not match node" in driver.last(hopeless).reason
    driver.until(lambda: waits_for(driver, patient, "do not match the present state of node"))
    assert not any(isinstance(event, Started) for event in driver.seen[patient.tag])


def test_on_ones_own_laptop_a_forked_call_is_suspended_and_scripts_run_on(desk, tmp_path):
    (tmp_path / "dagman.toml").write_text('[local]\nlend = { keyboard_idle = "15 min" }\n')
    (tmp_path / "calls.py").write_text(CALLS)
    (tmp_path / "w.dag").write_text("JOB a {\nshell = touch ran\n}\nSCRIPT PRE a /bin/touch pre\n")
    managers, pids = [desk.start(sys.executable, "calls.py", cwd=tmp_path)], tmp_path / "pids"
    call, parent = until(lambda: pids.exists() and pids.read_text().split())
    assert int(parent) in desk.processes_with("\0serve\0")
    type_at(desk.open_terminal())
    until(lambda: desk.state_of(call) == "T")
    managers.append(desk.start("dag", "submit", "w.dag", cwd=tmp_path))
    until((tmp_path / "pre").exists)
    until(lambda: "its keyboard has been used in the last 15 min" in dag(tmp_path, "why", "w.dag", "a"))
    assert not (tmp_path / "ran").exists()
    (tmp_path / "go").touch()
    desk.write_owners_file(b"lend = { keyboard_idle = 0 }")
    assert [manager.wait(120) for manager in managers] == [0, 0] and (tmp_path / "ran").exists()
