#!/usr/bin/env python3
"""Time short jobs on an SSH host beside the local pool. It starts an sshd of its own, on loopback.

Each time is that of a whole `dag submit`, login included, and counts only if every job made its file. The
host is this machine, so it shares its cores with the manager and with both ends of the encryption.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import print_beside, skip

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.backends.ssh.servers import Server, why_no_server

# For each: the backend, the lines that go into [ssh], and those that go into the submit file.
WAYS = {
    "local": ("local", "", ""),
    "ssh": ("ssh", "", ""),
    "ssh-command": ("ssh", 'ssh_command = "ssh"', ""),
    "local-sandbox": ("local", "", "should_transfer_files = YES"),
    "ssh-unshared": ("ssh", "shared_filesystem = false", ""),
}


def run(way: str, options: argparse.Namespace, server: Server) -> float:
    backend, lines, commands = WAYS[way]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "dagman.toml").write_text(
            f"{server.settings()}{lines}\n[ssh.hosts.node]\ncpus = {options.cpus}\n"
        )
        (folder / "j.sub").write_text(
            f"executable = /usr/bin/touch\ntransfer_executable = false\narguments = $(JOB).done\n{commands}\nqueue\n"
        )
        nodes = [f"JOB n{number} j.sub\n" for number in range(options.jobs)]
        edges = [f"PARENT n{number - 1} CHILD n{number}\n" for number in range(1, options.jobs)]
        (folder / "w.dag").write_text("".join(nodes + edges * options.chain))
        command = ["dag", "submit", "--backend", backend, "--cpus", str(options.cpus), "w.dag"]
        environment = {**os.environ, "DAGMAN_SETTINGS": str(folder / "dagman.toml"), "XDG_STATE_HOME": name}
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        seconds = time.perf_counter() - began
        assert len(list(folder.glob("*.done"))) == options.jobs
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=list(WAYS), help=", ".join(WAYS))
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--cpus", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chain", action="store_true", help="each job waits for the one before")
    options = parser.parse_args()
    if reason := why_no_server():
        skip(reason)
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder).start()
        try:
            rounds = [{way: run(way, options, server) for way in options.ways} for _ in range(options.rounds)]
        finally:
            server.stop()
    seconds = {f"`{way}`": statistics.median(each[way] for each in rounds) for way in options.ways}
    print_beside(f"{options.jobs:,} short jobs, `{options.ways[0]}`", seconds)


if __name__ == "__main__":
    main()
