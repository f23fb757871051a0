"""Kill the manager at random moments, and compare each run with one that nobody disturbed.

python -m tests.campaign.kills --kills 1000
python -m tests.campaign.kills --kills 300 --pool-too
python -m tests.campaign.kills --kills 300 --python         Python nodes; their fork servers are killed too
python -m tests.campaign.kills --kills 100 --backend slurm --pause 2
"""

import argparse
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from dagman._backends.worker.system.processes import read_proc, send
from dagman.engine.state.dag import MAX_LOSSES
from tests.campaign.python_workflow import write_python_workflow
from tests.campaign.workflow import FLAGS, ledger_of, limits_passed, results_in, starts_in, write_workflow
from tests.waiting import processes_in, until

_KILLS_PER_ROUND = 40


class Plan(NamedTuple):
    kills: int
    seed: int = 1
    pool_too: bool = False
    python: bool = False
    backend: str = "local"
    pause: float = 0.08  # the longest that a manager lives once it has taken over
    size: int = 30
    # A folder for them, if the working folder is on NFS, where appends overwrite each other.
    ledgers: str = ""


def campaign(plan: Plan, top: Path) -> Counter:
    """Raises AssertionError at the first round that breaks a promise, and leaves its folder."""
    totals = Counter()
    wanted = ["pool kills"] * plan.pool_too + ["server kills"] * plan.python
    while (left := plan.kills - totals["kills"]) > 0 or not all(totals[each] for each in wanted):
        seed = plan.seed * 10_000 + totals["rounds"]
        totals += _round(plan, top / str(seed), seed, min(left if left > 0 else plan.kills, _KILLS_PER_ROUND))
        shutil.rmtree(top / str(seed))
    return totals


def _round(plan: Plan, top: Path, seed: int, most_kills: int) -> Counter:
    calm, folder, chance = top / "calm", top / "disturbed", random.Random(seed)
    for each in (calm, folder):
        (write_python_workflow if plan.python else write_workflow)(each, seed, plan.size)
        if plan.ledgers:
            (each / "ledger").symlink_to(Path(plan.ledgers, f"{seed}-{each.name}"))
    expected_code = _submit(calm, "local").wait()
    totals = Counter(rounds=1)
    while True:
        managers_before = _count(folder, "ManagerStarted")
        manager = _submit(folder, plan.backend)
        if totals["kills"] < most_kills:
            if chance.random() < 0.85:  # or else while it starts up and replays
                await_takeover(manager, folder, managers_before)
                time.sleep(chance.uniform(0, plan.pause))
            else:
                time.sleep(chance.uniform(0, 0.5))
            if plan.python and chance.random() < 0.5:
                totals["server kills"] += _kill_fork_servers(manager, folder)
                time.sleep(chance.choice([0, 0.05]))
            if plan.pool_too and totals["pool kills"] < MAX_LOSSES - 1 and chance.random() < 0.4:
                totals["pool kills"] += _kill_pool(manager, folder)
                time.sleep(chance.choice([0, 0.05]))
            manager.kill()
        code = manager.wait()
        if code != -signal.SIGKILL:
            break
        if _count(folder, "RunReported"):  # it had done everything but exit
            code = subprocess.run(["dag", "wait"], cwd=folder, capture_output=True).returncode
            break
        totals["kills"] += 1

    assert code == expected_code, folder
    assert results_in(folder) == results_in(calm), folder
    lost = _lost(folder)
    repeated = starts_in(folder) - starts_in(calm)
    if plan.python:  # running a script again also tries its failed nodes again
        repeated = Counter({step: n for step, n in repeated.items() if (calm / "out" / step[0]).exists()})
    assert not starts_in(calm) - starts_in(folder), folder
    assert not repeated - lost, (folder, repeated, lost)
    if not plan.pool_too:
        assert not lost, (folder, lost)
    assert not limits_passed(folder), folder
    until(lambda: not processes_in(folder), f"no process is left in {folder}")
    until(lambda: not _fork_servers(folder), "no fork server is left")
    return totals + Counter(lost=lost.total(), repeated=repeated.total(), steps=starts_in(folder).total())


def _submit(folder: Path, backend: str) -> subprocess.Popen:
    command = ["dag", "submit", "--cpus", "8", "--backend", backend, *FLAGS, "w.dag"]
    if (folder / "flow.py").exists():
        command = [sys.executable, "flow.py", backend]
    with open(folder / "said", "a") as said:
        return subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=said, stderr=said)


def await_takeover(manager: subprocess.Popen, folder: Path, managers_before: int) -> None:
    until(lambda: manager.poll() is not None or _count(folder, "ManagerStarted") > managers_before)


def _journal(folder: Path) -> str:
    path = folder / "w.dag.run" / "journal"
    return path.read_text() if path.exists() else ""


def _count(folder: Path, kind: str) -> int:
    return _journal(folder).count(f'{{"e":"{kind}"')


def _lost(folder: Path) -> Counter:
    """The attempts that the journal records as lost, by node and part."""
    owners, lost = {}, Counter()
    for record in map(json.loads, _journal(folder).splitlines()):
        if record["e"] == "Submitted":
            owners[str(record["cluster"])] = record["node"], "job"
        elif record["e"] == "ScriptLaunched":
            owners[record["tag"]] = record["node"], record["kind"]
        elif record["e"] == "Interrupted" and record["how"] == "lost":
            lost[owners[record["tag"].partition(".")[0]]] += 1
    return lost


def _kill_pool(manager: subprocess.Popen, folder: Path) -> int:
    """Once there is one: on a busy machine, a manager needs longer than its pause to start the first step."""
    until(lambda: manager.poll() is not None or _pools(folder))
    return sum(send(pid, signal.SIGKILL) for pid in _pools(folder)[-1:])


def _pools(folder: Path) -> list[int]:
    """A pool is the parent of a step, and was started by one of our managers."""
    ours = processes_in(folder)
    return [pid for pid in _parents_of_steps(folder) if pid in ours and not _is_fork_server(pid, folder)]


def _kill_fork_servers(manager: subprocess.Popen, folder: Path) -> int:
    """Once there is one: each manager begins without."""
    until(lambda: manager.poll() is not None or _fork_servers(folder))
    return sum(send(pid, signal.SIGKILL) for pid in _fork_servers(folder))


def _fork_servers(folder: Path) -> list[int]:
    return [pid for pid in _parents_of_steps(folder) if _is_fork_server(pid, folder)]


def _parents_of_steps(folder: Path) -> list[int]:
    return list(dict.fromkeys(int(entry[4]) for entry in ledger_of(folder) if entry[0] == "start"))


def _is_fork_server(pid: int, folder: Path) -> bool:
    variables = read_proc(f"{pid}/environ")
    return f"_CONDOR_JOB_IWD={folder}\0".encode() in variables and b"-fork-server-" in variables


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--pool-too", action="store_true")
    parser.add_argument("--python", action="store_true")
    for name in ("seed", "backend", "pause", "size", "ledgers"):
        default = Plan._field_defaults[name]
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--folder", help="where to work; it must be shared with the backend")
    options = vars(parser.parse_args())
    top = Path(tempfile.mkdtemp(prefix="kills-", dir=options.pop("folder")))
    top.chmod(0o755)
    totals = campaign(Plan(**options), top)
    top.rmdir()
    print("Every promise held:", ", ".join(f"{count} {what}" for what, count in totals.items()))


if __name__ == "__main__":
    main()
