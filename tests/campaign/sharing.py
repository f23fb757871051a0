"""Runs that share one machine: they never have more jobs than it has CPUs, waste none, and let a small run through.

python -m tests.campaign.sharing                three runs together, and a small one beside a large one
python -m tests.campaign.sharing --kills 200    and the same while managers and pools are killed

As root, it does each with one user and with two. Jobs only sleep, and say themselves when they began and ended.
With --cpus, the runs take the machine to have that many.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from dagman._backends.worker.pool.records import Records, paths_in
from dagman._backends.worker.system import machine, processes
from dagman.engine.state.dag import MAX_LOSSES
from tests.run.users import COLLEAGUE, OWNER, User, interpreter
from tests.waiting import processes_in, until

# A job that is killed writes no end. So each one, as it begins, counts those that have begun and are still alive.
_JOB = """\
#!/bin/sh
echo "begin $$ $1 $(date +%s.%N)" >>{ledger}
: >{present}/$$.$1
cpus=0
for file in {present}/*; do
    name=${{file##*/}}
    read -r _ program state _ 2>/dev/null </proc/${{name%.*}}/stat || continue
    case $program$state in "(job)"[RSDT]) [ -e "$file" ] && cpus=$((cpus + ${{name#*.}})) ;; esac
done
echo "beside $$ $cpus 0" >>{ledger}
sleep $2
rm {present}/$$.$1
echo "end $$ $1 $(date +%s.%N)" >>{ledger}
"""
MOST_OVER_WORK, MOST_OVER_ALONE = 1.1, 2.5
_KILLS_PER_ROUND = 25


class Plan(NamedTuple):
    cpus: int = machine.usable_cpus()
    seconds: float = 30.0  # of the whole machine, that the three runs have to do
    job_seconds: float = 0.5
    kills: int = 0
    seed: int = 1


class Run:
    def __init__(self, lab: "Lab", name: str, user: User | None, jobs: list[tuple[int, float]], chain=False):
        """Each job is its CPUs and its seconds."""
        self.folder, self.user, self.jobs, self._lab = lab.top / name, user, jobs, lab
        self.folder.mkdir()
        lines = [f'JOB n{n} job.sub\nVARS n{n} cpus="{c}" seconds="{s:.3f}"' for n, (c, s) in enumerate(jobs)]
        lines += [f"PARENT n{n} CHILD n{n + 1}" for n in range(len(jobs) - 1) if chain]
        (self.folder / "w.dag").write_text("\n".join(lines) + "\n")
        (self.folder / "job.sub").write_text(
            f"executable = {lab.top}/job\narguments = $(cpus) $(seconds)\nrequest_cpus = $(cpus)\nqueue\n"
        )
        if lab.cpus != machine.usable_cpus():
            (self.folder / "dagman.toml").write_text(f"[local]\ncpus = {lab.cpus}\n")
        if user:
            os.chown(self.folder, user.uid, user.gid)
        self.pool_kills = 0

    def start(self) -> "Run":
        with open(self.folder / "said", "a") as said:
            self.manager = self._lab.dag(self.user, self.folder, "submit", "w.dag", stdout=said, stderr=said)
        self.started = time.time()
        return self

    def wait(self) -> float:
        """How long it took."""
        assert self.manager.wait() == 0, (self.folder / "said").read_text()
        return time.time() - self.started

    def pools(self) -> list[int]:
        found = map(Records, paths_in(str(self.folder / "w.dag.run" / "local")))
        return [each.pid for each in found if each.pid and processes.identity(each.pid) == each.identity]

    def is_reported(self) -> bool:
        journal = self.folder / "w.dag.run" / "journal"
        return journal.exists() and '{"e":"RunReported"' in journal.read_text()


class Lab(ExitStack):
    """A folder of runs, with an account of their own."""

    def __init__(self, top: Path, cpus: int) -> None:
        super().__init__()
        self.top, self.cpus = Path(tempfile.mkdtemp(dir=top)), cpus
        self.top.chmod(0o755)
        self.account, self._ledger = self.top / "account", self.top / "ledger"
        for folder in (self.account, self.top / "present"):
            folder.mkdir()
            folder.chmod(0o1777)
        self._ledger.touch()
        self._ledger.chmod(0o666)
        (self.top / "job").write_text(_JOB.format(ledger=self._ledger, present=self.top / "present"))
        (self.top / "job").chmod(0o755)
        self.callback(self._end_all)

    def dag(self, user: User | None, folder: Path, *words: str, **streams) -> subprocess.Popen:
        variables = {"DAGMAN_ACCOUNT": str(self.account), "HOME": str(folder)}
        command = [
            interpreter() if user else sys.executable,
            "-c",
            "from dagman.cli.main import main; main()",
        ]
        how = user.popen_options(**variables) if user else {"env": os.environ | variables}
        return subprocess.Popen([*command, *words], cwd=folder, stdin=subprocess.DEVNULL, **how, **streams)

    def records(self, kind: str) -> list[tuple[int, int, float]]:
        rows = (
            line.split() for line in self._ledger.read_text().splitlines(keepends=True) if line[-1] == "\n"
        )
        return [(int(pid), int(cpus), float(when)) for word, pid, cpus, when in rows if word == kind]

    def most_cpus(self) -> int:
        return max(cpus for _, cpus, _ in self.records("beside"))

    def work(self) -> float:
        """In CPU seconds. No job may have been killed."""
        ends, begins = (sum(cpus * when for _, cpus, when in self.records(kind)) for kind in ("end", "begin"))
        return ends - begins

    def check(self) -> None:
        assert self.most_cpus() <= self.cpus, f"{self.most_cpus()} CPUs were in use at once in {self.top}"
        until(lambda: not processes_in(self.top), f"no process is left in {self.top}")
        listing = self.dag(None, self.top, "pool", "--json", stdout=subprocess.PIPE).communicate()[0]
        assert b'"runs":[]' in b"".join(listing.split()), listing

    def _end_all(self) -> None:
        for pid in processes_in(self.top):
            processes.send(pid, signal.SIGKILL)


def _jobs(plan: Plan, chance: random.Random, seconds: float) -> list[tuple[int, float]]:
    """For this many seconds of the whole machine."""
    count = max(1, round(seconds * plan.cpus / plan.job_seconds))
    return [(1, plan.job_seconds * chance.uniform(0.5, 1.5)) for _ in range(count)]


def three_together(plan: Plan, top: Path, users: list[User | None]) -> float:
    """The time that they took, over their work divided by the CPUs."""
    chance = random.Random(plan.seed)
    with Lab(top, plan.cpus) as lab:
        runs = [
            Run(lab, name, user, _jobs(plan, chance, plan.seconds / 3))
            for name, user in zip("abc", itertools.cycle(users))
        ]
        started = time.time()
        for run in [run.start() for run in runs]:
            run.wait()
        seconds = time.time() - started
        lab.check()
        return seconds / (lab.work() / plan.cpus)


def small_beside_large(plan: Plan, top: Path, users: list[User | None], chain: bool = False) -> float:
    """The time that the small one took, over its time alone."""
    chance = random.Random(plan.seed)
    small = _jobs(plan, chance, plan.seconds / 10 / (plan.cpus if chain else 1))
    with Lab(top, plan.cpus) as lab:
        alone = Run(lab, "alone", users[-1], small, chain).start().wait()
        before = len(lab.records("end"))
        large = Run(lab, "large", users[0], _jobs(plan, chance, 20 * plan.seconds)).start()
        until(lambda: len(lab.records("end")) > before + len(small), "the large run is under way")
        beside = Run(lab, "beside", users[-1], small, chain).start().wait()
        assert large.manager.poll() is None
        large.manager.terminate()
        large.manager.wait()
        lab.check()
        return beside / alone


def with_kills(plan: Plan, top: Path, users: list[User | None]) -> Counter:
    totals = Counter()
    while (left := plan.kills - totals["managers killed"] - totals["pools killed"]) > 0:
        chance = random.Random(plan.seed * 10_000 + totals["rounds"])
        totals += _round(plan, top, users, chance, min(left, _KILLS_PER_ROUND))
    return totals


def _round(plan: Plan, top: Path, users: list[User | None], chance: random.Random, kills: int) -> Counter:
    totals = Counter(rounds=1)
    with Lab(top, plan.cpus) as lab:
        runs = []
        for name, user in zip("abc", itertools.cycle(users)):
            jobs = _jobs(plan, chance, plan.seconds / 3)
            jobs[len(jobs) // 2] = plan.cpus, plan.job_seconds  # one that needs the whole machine
            runs.append(Run(lab, name, user, jobs).start())
        while kills > 0 and (alive := [run for run in runs if run.manager.poll() is None]):
            _await_another_job(lab, alive)
            time.sleep(chance.uniform(0, plan.job_seconds))
            killed = _kill(chance.choice(alive), chance, plan)
            totals, kills = totals + killed, kills - killed.total()
        for run in runs:
            assert run.manager.wait() == 0 or run.is_reported(), (run.folder / "said").read_text()
        lab.check()
        assert len(lab.records("end")) >= sum(len(run.jobs) for run in runs), lab.top
        return totals + Counter(jobs=len(lab.records("begin")))


def _await_another_job(lab: Lab, runs: list[Run]) -> None:
    begun = len(lab.records("begin"))
    until(lambda: len(lab.records("begin")) > begun or all(run.manager.poll() is not None for run in runs))


def _kill(run: Run, chance: random.Random, plan: Plan) -> Counter:
    """Its pool, its manager, or both. With both gone, its jobs live on and nobody minds them."""
    killed, victims = Counter(), chance.choice(["pool", "manager", "manager and pool"])
    if "manager" in victims:
        run.manager.kill()
        killed["managers killed"] += run.manager.wait() == -signal.SIGKILL
    # Otherwise a job could be lost so often that it is held.
    if "pool" in victims and run.pool_kills < MAX_LOSSES - 1:
        with suppress(OSError):
            killed["pools killed"] += sum(processes.send(pid, signal.SIGKILL) for pid in run.pools())
        run.pool_kills += killed["pools killed"]
    if killed["managers killed"] and not run.is_reported():
        time.sleep(chance.uniform(0, plan.job_seconds))
        run.start()
    return killed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in Plan._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    plan, top = Plan(**vars(parser.parse_args())), Path(tempfile.mkdtemp(prefix="sharing-"))
    top.chmod(0o755)
    missed = False
    for users in [[None], [OWNER, COLLEAGUE]][: 1 if os.geteuid() else 2]:
        who = "two users" if users[0] else "one user"
        for what, ratio, most in (
            ("three runs, over their work per CPU", three_together(plan, top, users), MOST_OVER_WORK),
            (
                "a small run beside a large one, over its time alone",
                small_beside_large(plan, top, users),
                MOST_OVER_ALONE,
            ),
            (
                "a chain beside a large run, likewise",
                small_beside_large(plan, top, users, True),
                MOST_OVER_ALONE,
            ),
        ):
            print(f"{who}: {what}: {ratio:.2f} (at most {most})", flush=True)
            missed |= ratio > most
    if plan.kills:
        totals = with_kills(plan, top, users)
        print(f"{who}:", ", ".join(f"{count} {what}" for what, count in totals.items()))
    shutil.rmtree(top)
    print(f"Never more than {plan.cpus} CPUs were in use, and no share was left taken.")
    sys.exit("A ratio was missed. Is the machine busy?" if missed else 0)


if __name__ == "__main__":
    main()
