"""The kill campaign for a host that shares no folder, where the manager may also die in mid-transfer.

python -m tests.backends.ssh.kills 100
"""

import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.backends.ssh.servers import Server
from tests.waiting import until

CHAINS = 4
STEP = """executable = /bin/sh
transfer_executable = false
arguments = "-c 'echo $(JOB) >>{ledger}; (cat $(before); echo $(JOB)) >$(JOB); echo $(JOB)'"
transfer_input_files = $(before)
output = $(JOB).out
queue
"""


def campaign(server, folder, ledger, kills, length):
    """Chains of jobs, each of which adds its name to its parent's file. Returns the kills that were made."""
    chance, start = random.Random(kills), "x" * 300_000 + "\n"
    chains = [[f"n{chain}_{step}" for step in range(length)] for chain in range(CHAINS)]
    # So that the run cannot end before its first kill.
    lines = (
        ["JOB wait {\nuniverse = local\nshell = until [ -e killed ]; do /bin/sleep 0.2; done\n}"]
        if kills
        else []
    )
    for chain in chains:
        for before, name in zip(["start", *chain], chain, strict=False):
            lines += [f"JOB {name} step.sub", f'VARS {name} before="{before}"']
            lines += [f"PARENT {before} CHILD {name}"] * (before != "start")
    (folder / "w.dag").write_text("\n".join(lines))
    (folder / "start").write_text(start)
    (folder / "step.sub").write_text(STEP.format(ledger=ledger))
    (folder / "dagman.toml").write_text(f'backend = "ssh"\n{server.settings(node1="", node2="")}')
    journal, made = folder / "w.dag.run/journal", 0

    def count(kind):
        return journal.read_text().count(f'"e":"{kind}"') if journal.exists() else 0

    while not count("DagClosed"):
        ends = count("Ended")
        manager = subprocess.Popen(["dag", "submit", "w.dag"], cwd=folder, stdout=subprocess.DEVNULL)
        if made < kills:
            until(lambda: manager.poll() is not None or count("Ended") > ends)  # noqa: B023
            time.sleep(chance.uniform(0, 0.08))
            manager.kill()
            (folder / "killed").touch()
        assert manager.wait() in (0, -signal.SIGKILL)
        made += manager.returncode != 0
    assert sorted(ledger.read_text().split()) == sorted(name for chain in chains for name in chain)
    for chain in chains:
        assert (folder / chain[-1]).read_text().split() == [start.strip(), *chain]
        assert [(folder / f"{name}.out").read_text().strip() for name in chain] == chain
    return made


if __name__ == "__main__":
    wanted = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        (top / "run").mkdir()
        server = Server(top / "sshd", hidden=top / "run").start()
        try:
            made = campaign(server, top / "run", top / "ledger", wanted, length=2 * wanted)
        finally:
            server.stop()
    print(f"{made} kills: each of {2 * wanted * CHAINS} jobs ran once, and all their files came back")
