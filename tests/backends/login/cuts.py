"""Run a DAG through a login to the Slurm test bed, while its connections are cut and its manager is killed.

python -m tests.backends.login.cuts --jobs 200 --pack always
"""

import argparse
import random
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from tests.backends.login.conftest import LoginNode
from tests.backends.slurm.clusters import Cluster

_CHAINS = 8


def run(top: Path, jobs: int, pack: str, seed: int) -> Counter:
    """Each job adds a line to its parent's output. The login does not see the DAG's folder."""
    folder, ledger, chance, done = top / "dag", top / "ledger", random.Random(seed), Counter()
    folder.mkdir()
    node = LoginNode(top / "sshd", Cluster(), hidden=folder).start()
    (folder / "dagman.toml").write_text(f'{node.settings()}[slurm]\nlogin = "node"\npack = "{pack}"\n')
    with open(folder / "w.dag", "w") as dag:
        for number in range(jobs):
            parent = number - _CHAINS
            if parent < 0:
                (folder / f"out{parent}").touch()
            script = f"echo {number} >>{ledger}; sleep 0.5; (cat out{parent}; echo {number}) >out{number}"
            dag.write(f"JOB n{number} {{\nshell = {script}\ntransfer_input_files = out{parent}\n}}\n")
            dag.write(f"PARENT n{parent} CHILD n{number}\n" if parent >= 0 else "")
    words = ["dag", "submit", "--backend", "slurm", "w.dag"]
    manager = subprocess.Popen(words, cwd=folder)
    try:
        while manager.returncode is None:
            try:
                manager.wait(chance.uniform(1, 8))
            except subprocess.TimeoutExpired:
                if chance.random() < 0.25:
                    manager.kill()
                    if manager.wait() < 0:
                        done["kills"] += 1
                        manager = subprocess.Popen(words, cwd=folder)
                else:
                    node.drop_connections()
                    done["cuts"] += 1
    finally:
        manager.kill()
        node.stop()
    assert manager.returncode == 0
    assert sorted(map(int, ledger.read_text().split())) == list(range(jobs))
    for number in range(jobs):
        expected = list(range(number % _CHAINS, number + 1, _CHAINS))
        assert list(map(int, (folder / f"out{number}").read_text().split())) == expected
    return done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=80)
    parser.add_argument("--pack", default="auto")
    parser.add_argument("--seed", type=int, default=1)
    top = Path(tempfile.mkdtemp(prefix="cuts-"))
    print(dict(run(top, **vars(parser.parse_args()))), "and each job ran once")
    shutil.rmtree(top)
