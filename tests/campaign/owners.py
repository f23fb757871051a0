"""How soon jobs stand still when the owner of a real sshd host types or starts a load, and what watching costs.

    python -m tests.campaign.owners --rounds 10

Each job keeps a CPU busy with a tree of processes. The time runs from the key, or from the start of the load,
until the last of those processes is stopped. Every other round has no manager.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from dagman._backends.ssh.backend import SshBackend
from dagman.testing import Driver
from tests.backends.lending.desks import Desk, type_at, why_no_desk
from tests.waiting import until

LIMIT_SECONDS = 2.0
STEPS = {"a load on every CPU": ":", "the same of short-lived programs": "/bin/true"}
JOB = "echo $$ >>pids; setsid sh -c 'echo $$ >>pids; exec sleep 9999' & sh -c 'echo $$ >>pids; while :; do :; done'"


def campaign(desk, folder, rounds):
    cpus, terminal = os.cpu_count(), desk.open_terminal()
    lend = {"keyboard_idle": "2 s", "other_load": 0.5, "vacate_after": "never"}
    settings = {"config_file": str(desk.server.config_file), "hosts": {"node": {"cpus": cpus, "lend": lend}}}
    driver = Driver(lambda context: SshBackend(context._replace(settings=settings)), folder)
    launches = [driver.launch(JOB) for _ in range(cpus)]
    seconds = {cause: [] for cause in ("a key", *STEPS)}

    def are_all(is_stopped):
        return all((desk.state_of(pid) == "T") == is_stopped for pid in driver.lines("pids"))

    def owner_comes_and_goes():
        for cause, taken in seconds.items():
            time.sleep(random.random())
            assert are_all(False), "they were suspended without a cause"
            began = time.monotonic()
            leave = type_at(terminal) if cause == "a key" else desk.load(cpus, STEPS[cause])
            until(lambda: are_all(True))
            taken.append(time.monotonic() - began)
            if leave:
                leave()
            until(lambda: are_all(False))

    try:
        driver.submit(*launches)
        driver.until(lambda: len(driver.lines("pids")) == 3 * cpus)
        print(f"pool and watcher, while the owner is away: {cost_of_watching(desk):.2%} of a core")
        for number in range(rounds):
            if number % 2:
                driver.restart(*launches, meanwhile=owner_comes_and_goes)
            else:
                owner_comes_and_goes()
    finally:
        driver.finish()
    return seconds


def cost_of_watching(desk, seconds=10):
    def used():
        pids = desk.processes_with("\0pool\0")
        return sum(int((desk.root / f"proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9

    time.sleep(3)  # new processes get a closer look
    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--bystanders", type=int, default=300, help="idle processes of the owner's")
    options = parser.parse_args()
    if reason := why_no_desk():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as top:
        desk = Desk(Path(top, "desk"), is_starved=True)
        try:
            desk.server.start()
            desk.start("sh", "-c", f"for n in $(seq {options.bystanders}); do sleep 9999 & done").wait()
            seconds = campaign(desk, Path(top), options.rounds)
        finally:
            desk.close()
    for cause, taken in seconds.items():
        print(f"{cause}: median {statistics.median(taken):.2f} s, worst {max(taken):.2f} s of {len(taken)}")
    sys.exit(max(map(max, seconds.values())) > LIMIT_SECONDS)


if __name__ == "__main__":
    main()
