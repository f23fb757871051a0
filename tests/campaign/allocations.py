"""Kill the manager of a packed run again and again, while its allocations expire, are cancelled and are preempted.

python -m tests.campaign.allocations --kills 200

It starts a Slurm cluster of its own, which preempts, and so needs root on Debian.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.backends.slurm.clusters import Cluster, own_cluster
from tests.campaign.kills import await_takeover
from tests.waiting import processes_in, until

_KILLS_PER_ROUND = 25
PREEMPTING = """PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""
# A job holds a lock for as long as any of its processes lives, so a second run at the same time finds it taken.
_JOB = """#!/bin/sh
exec 9>"locks/$1"
flock -n 9 || echo "twice $1" >>ledger
echo "start $1" >>ledger
sleep "$2" || exit
echo "end $1" >>ledger
"""
_SETTINGS = """[slurm]
pack = "always"
pack_cpus = 3
pack_allocations = 2
pack_time = "8s"
pack_idle = "5s"
kill_grace = 1
poll_interval = 1
file_wait = 2
"""


def campaign(cluster: Cluster, top: Path, kills: int, seed: int = 1, size: int = 250) -> Counter:
    """Raises AssertionError at the first round that breaks a promise, and leaves its folder."""
    totals = Counter()
    while (left := kills - totals["kills"]) > 0:
        folder = top / f"round{totals['rounds']}"
        chance = random.Random(seed * 10_000 + totals["rounds"])
        _write_workflow(folder, chance, size)
        totals += _disturb(cluster, folder, chance, min(left, _KILLS_PER_ROUND))
        totals += _check(cluster, folder, size)
        shutil.rmtree(folder)
    return totals


def _write_workflow(folder: Path, chance: random.Random, size: int) -> None:
    for name in ("locks", "killed"):
        (folder / name).mkdir(parents=True)
    (folder / "job.sh").write_text(_JOB)
    (folder / "job.sh").chmod(0o755)
    (folder / "job.sub").write_text(
        "executable = job.sh\narguments = $(JOB) $(seconds)\nshould_transfer_files = NO\ngetenv = PATH\nqueue\n"
    )
    (folder / "dagman.toml").write_text(_SETTINGS)
    lines = ["RETRY ALL_NODES 1"]
    for number in range(size):
        seconds = chance.choice([0, 0.1, 0.3, 0.6, 1] * 6 + [4])
        lines += [f"JOB n{number} job.sub", f'VARS n{number} seconds="{seconds}"']
        lines += [f"PARENT n{chance.randrange(number)} CHILD n{number}"] if number > 8 else []
    (folder / "w.dag").write_text("\n".join(lines))


def _disturb(cluster: Cluster, folder: Path, chance: random.Random, most_kills: int) -> Counter:
    totals = Counter(rounds=1)
    while True:
        managers_before = _count(folder, "ManagerStarted")
        with open(folder / "said", "a") as said:
            manager = subprocess.Popen(
                ["dag", "submit", "--backend", "slurm", "w.dag"],
                cwd=folder,
                env={**os.environ, "SLURM_CONF": cluster.config},
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
            )
        if totals["kills"] < most_kills:
            if chance.random() < 0.9:  # or else while it starts up and replays
                await_takeover(manager, folder, managers_before)
            time.sleep(chance.uniform(0, 2.5))
            totals.update(_harm_an_allocation(cluster, folder, chance))
            time.sleep(chance.uniform(0, 0.5))
            manager.kill()
        if manager.wait() != -signal.SIGKILL or _count(folder, "RunReported"):
            return totals
        totals["kills"] += 1


def _harm_an_allocation(cluster: Cluster, folder: Path, chance: random.Random) -> list[str]:
    """Jobs that run by themselves are never cancelled, since that would remove them."""
    rows = map(str.split, cluster.call("squeue", "-h", "-r", "-t", "R", "-o", "%i %A %j").splitlines())
    allocations = [(job, number) for job, number, name in rows if name.startswith("dagman-pool")]
    harm = chance.choice(["cancelled", "preempted", "killed", "", "", ""]) if allocations else ""
    with suppress(subprocess.CalledProcessError):  # it has ended meanwhile
        if harm == "preempted":
            cluster.call(
                "sbatch", "--partition=urgent", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true"
            )
        elif harm == "cancelled":
            cluster.call("scancel", chance.choice(allocations)[0])
        elif harm == "killed":  # as when its node dies
            job, number = chance.choice(allocations)
            (folder / "killed" / number).touch()
            cluster.call("scancel", "--full", "--signal=KILL", job)
        return [harm] if harm else []
    return []


def _records(folder: Path) -> list[dict]:
    path = folder / "w.dag.run" / "journal"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _count(folder: Path, kind: str) -> int:
    return sum(record["e"] == kind for record in _records(folder))


def _check(cluster: Cluster, folder: Path, size: int) -> Counter:
    records = _records(folder)
    kinds = Counter(record["e"] for record in records)
    assert (kinds["NodeDone"], kinds["NodeRetried"], kinds["NodeFailed"]) == (size, 0, 0), folder
    nodes = {str(record["cluster"]): record["node"] for record in records if record["e"] == "Submitted"}
    interruptions = [record for record in records if record.get("how") in ("evicted", "lost")]
    excused = Counter(nodes[record["tag"].partition(".")[0]] for record in interruptions)
    ledger = Counter(tuple(line.split()) for line in (folder / "ledger").read_text().splitlines())
    for node in nodes.values():
        assert not ledger["twice", node], (folder, node)
        assert 1 <= ledger["end", node] <= ledger["start", node] <= 1 + excused[node], (folder, node)
    for job_id in cluster.call("squeue", "-h", "-r", "-o", "%i").split():
        is_over = partial(
            cluster.has_state, job_id, "COMPLETED", "FAILED", "CANCELLED", "PREEMPTED", "TIMEOUT", None
        )
        until(is_over, "no allocation is left", seconds=60)
    until(lambda: not processes_in(folder), f"no process is left in {folder}")
    over = {record["name"]: record.get("reason", "") for record in records if record.get("state") == "over"}
    killed = [f"job {path.name} on " for path in (folder / "killed").iterdir()]
    of_killed = {
        nodes[record["tag"].partition(".")[0]]
        for record in interruptions
        if any(words in record.get("reason", "") for words in killed)
    }
    repeats = Counter({node: ledger["end", node] - 1 for node in nodes.values()})
    return Counter(
        jobs=size,
        evictions=excused.total(),
        expired=sum("time was up" in reason for reason in over.values()),
        **{
            "ended again as their node had died before the end was on file": sum(map(repeats.get, of_killed)),
            # No test can rule these out: the signal may come between a job's last line and its exit.
            "ended again otherwise": sum(repeats[node] for node in repeats.keys() - of_killed),
        },
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=int, default=250, help="jobs in each round")
    options = parser.parse_args()
    top = Path(tempfile.mkdtemp(prefix="allocations-"))
    top.chmod(0o755)
    with own_cluster(PREEMPTING) as cluster:
        totals = campaign(cluster, top, options.kills, options.seed, options.size)
    shutil.rmtree(top)
    print("Every promise held:", ", ".join(f"{count} {what}" for what, count in totals.items()))


if __name__ == "__main__":
    main()
