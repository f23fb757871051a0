#!/usr/bin/env python3
"""How busy the real manager keeps many allocations, whose batch system and pools are simulated.

    many_allocations.py                                     1,000 allocations of 100 cores, a million 60 s jobs
    many_allocations.py --allocations 100 --seconds 1       more jobs a second than it can feed: the rate it reaches

The manager is `dag submit`, in real time, with the real batch core and the real files. This process plays the batch
system, which starts every allocation at once, and all the pools, which run nothing. A pool reads its orders and writes
its reports twice a second, and a job takes between 0.5 and 1.5 times --seconds.

"Busy" is the share of all cores that had a job, from the start of the last allocation to that of the last job.
"""

import argparse
import heapq
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from dagman._backends.batch.backend import BatchBackend
from dagman._backends.batch.dialect import (
    BatchRequest,
    ClusterFacts,
    CommandFailure,
    Dialect,
    QueueRow,
    QueueState,
)
from dagman._backends.worker.batch import allocation_files as files
from dagman._backends.worker.batch.node import NodeConventions
from dagman._backends.worker.batch.single import AllocationTask
from dagman._backends.worker.protocol import VERSION, line

LOOK_SECONDS = 0.5


class Simulated(Dialect):
    """Its queue is a folder with a file for each job, named BATCH.INDEX, that holds the path of the job's task."""

    node = NodeConventions("Simulated", id_variable="SIMULATED_JOB", index_variable="SIMULATED_INDEX")
    programs = ("sh", "ls", "rm")
    prefix = "simulated_"

    def cluster_command(self):
        return ["true"]

    def cluster_in(self, answer):
        return ClusterFacts("simulated", array_size=1000)

    def request(self, job, category):
        return BatchRequest((), ())

    def submit_command(self, submission):
        script = 'for index; do echo "$0.$index.task" >"$QUEUE/${0##*/}.$index"; done; echo "${0##*/}"'
        return ["sh", "-c", script, submission.script.removesuffix(".sh"), *map(str, submission.indexes)]

    def job_id_in(self, output):
        return output.strip()

    def failure_of(self, answer, array_size, has_like_jobs):
        return CommandFailure.UNSURE

    def queue_command(self, user_id, user_name):
        return ["ls", os.environ["QUEUE"]]

    def rows_in(self, answer):
        jobs = answer.output.split()
        return [
            QueueRow(job, job, int(job.split(".")[1]), "running", batch=job.split(".")[0]) for job in jobs
        ]

    def state_of(self, row):
        return QueueState.RUNNING

    def cancel_command(self, ids):
        return ["rm", "-f", *(os.path.join(os.environ["QUEUE"], job) for job in ids)]


class SimulatedBackend(BatchBackend):
    dialect = Simulated


class SimulatedPool:
    def __init__(self, job, task_file, starts):
        task = AllocationTask(*json.loads(task_file.read_text())[2])
        self.tag, (self.stem, config, terms) = task.tag, task.arguments
        self.job, self.cpus, self.idle_seconds, self.starts = job, config[0], terms[1], starts
        self.records = task_file.parents[1] / "records"
        self.waiting, self.running, self.offset = deque(), [], 0
        self.opened_at = self.busy_at = time.time()
        self.record("start", "started", time.time(), self.tag, "node", job)
        self.reports = [("opened", time.time(), files.VERSION, "node", job, time.time() + terms[0])]

    def record(self, ending, *report):
        with open(self.records / f"{self.tag}.{ending}", "x") as file:
            file.write(json.dumps([VERSION, report]))

    def look(self, length):
        """Returns whether it lives on."""
        now, is_ending = time.time(), False
        while self.running and self.running[0][0] <= now:
            ended_at, tag = heapq.heappop(self.running)
            self.reports.append(("ended", ended_at, tag, 0))
            self.start_next(ended_at, length)
        data, _ = files.read_lines(self.stem + files.ORDERS, self.offset)
        self.offset += len(data)
        for kind, body in (
            message for *_, messages in files.messages_in(data.decode()) for message in messages
        ):
            if kind == "run":
                self.waiting += [task[2][0] for task in body]
            elif kind == "withdraw":
                self.reports += [("interrupted", now, tag, "unsent") for tag in self.waiting if tag in body]
                self.waiting = deque(tag for tag in self.waiting if tag not in body)
            is_ending |= kind == "end"
        while self.waiting and len(self.running) < self.cpus:
            self.start_next(now, length)
        self.busy_at = now if self.running else self.busy_at
        is_ending |= now > self.busy_at + self.idle_seconds
        self.reports += [("closed", now, files.IDLE)] * is_ending
        if self.reports:
            files.append(self.stem + files.REPORTS, b"".join(map(line, self.reports)))
            self.reports = []
        if is_ending:
            self.record("result", "ended", now, self.tag, 0)
        return not is_ending

    def start_next(self, now, length):
        if self.waiting:
            tag, seconds = self.waiting.popleft(), length()
            heapq.heappush(self.running, (now + seconds, tag))
            self.reports.append(("started", now, tag))
            self.starts.append((now, seconds))


def write_run(top, options):
    (top / "queue").mkdir()
    (top / "simulated-1.dist-info").mkdir()
    (top / "simulated-1.dist-info" / "METADATA").write_text("Name: simulated\nVersion: 1\n")
    entry_point = f"[dagman.backends]\nsimulated = {Path(__file__).stem}:SimulatedBackend\n"
    (top / "simulated-1.dist-info" / "entry_points.txt").write_text(entry_point)
    (top / f"{Path(__file__).stem}.py").symlink_to(Path(__file__).resolve())
    (top / "j.sub").write_text("executable = /bin/true\nqueue\n")
    (top / "w.dag").write_text("".join(f"JOB {number} j.sub\n" for number in range(options.jobs)))
    settings = {
        "pack_cpus": options.cores,
        "pack_allocations": options.allocations,
        "max_pending": options.max_pending,
    }
    lines = "".join(f"{key} = {value}\n" for key, value in settings.items())
    (top / "dagman.toml").write_text(
        f'[dag]\nmax_idle = {options.max_pending}\n[simulated]\npack = "always"\npoll_interval = 2\n{lines}'
    )


def simulate(top, options):
    """The manager's exit code, when each allocation began, and the start and length of each job."""
    environment = {
        **os.environ,
        "QUEUE": str(top / "queue"),
        "PYTHONPATH": str(top),
        "XDG_STATE_HOME": str(top),
    }
    command = ["dag", "submit", "--backend", "simulated", "w.dag"]
    chance, pools, seen, opened, starts = random.Random(1), [], set(), [], []
    with open(top / "said", "w") as said:
        manager = subprocess.Popen(command, cwd=top, env=environment, stdout=said, stderr=said)
    try:
        while manager.poll() is None:
            began = time.monotonic()
            for job in set(os.listdir(top / "queue")) - seen:
                try:
                    pools.append(SimulatedPool(job, Path((top / "queue" / job).read_text().strip()), starts))
                    opened.append(time.time())
                    seen.add(job)
                except OSError:  # it is being submitted, or was withdrawn
                    continue
            for pool in list(pools):
                if not pool.look(lambda: options.seconds * chance.uniform(0.5, 1.5)):
                    pools.remove(pool)
                    (top / "queue" / pool.job).unlink(missing_ok=True)
            time.sleep(max(0, began + LOOK_SECONDS - time.monotonic()))
    finally:
        manager.kill()
    return manager.wait(), opened, starts


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    defaults = {"allocations": 1000, "cores": 100, "jobs": 1_000_000, "seconds": 60.0, "max-pending": 30_000}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="many-allocations-") as top:
        write_run(Path(top), options)
        code, opened, starts = simulate(Path(top), options)
        if code or len(starts) != options.jobs:
            sys.exit(
                f"{len(starts)} jobs began, and the manager said:\n{Path(top, 'said').read_text()[-3000:]}"
            )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    count = min(len(opened), options.allocations)
    first, last = opened[count - 1], max(at for at, _ in starts)
    share = "all began before the last allocation"
    if last > first:
        busy = sum(max(min(at + seconds, last) - max(at, first), 0) for at, seconds in starts)
        rate = sum(at >= first for at, _ in starts) / (last - first)
        share = f"{busy / (last - first) / count / options.cores:.1%} busy, at {rate:,.0f} jobs a second"
    work = f"{options.jobs:,} jobs of {options.seconds:g} s in {count:,} simulated allocations of {options.cores} cores"
    cpu = usage.ru_utime + usage.ru_stime
    cost = f"{usage.ru_maxrss / 1024:,.0f} MiB, and {options.jobs / cpu:,.0f} jobs to a second of CPU time"
    print(f"| {work} | {share} | {cost} |")


if __name__ == "__main__":
    main()
