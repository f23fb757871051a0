"""Real clusters to test on, and a way to watch and spoil the calls that reach them."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

BED = Path(__file__).parents[2] / "testbed" / "slurm"
COMMANDS = ("sbatch", "squeue", "scancel", "scontrol", "sacct")
QUICK = {"poll_interval": 0.5, "file_wait": 1}


class Cluster:
    def __init__(self, **variables):
        self.variables = {**os.environ, **variables}
        self.config = self.bed("env").strip().partition("=")[2]
        self._programs = {name: shutil.which(name) for name in (*COMMANDS, "sinfo")}

    def bed(self, action):
        return subprocess.check_output([BED, action], env=self.variables, text=True)

    def call(self, name, *words):
        environment = {"SLURM_CONF": self.config, "PATH": os.environ["PATH"]}
        return subprocess.check_output([self._programs[name], *words], env=environment, text=True).strip()

    def is_running(self):
        if not (self._programs["scontrol"] and os.path.exists(self.config)):
            return False
        try:
            return "is UP" in self.call("scontrol", "ping")
        except subprocess.CalledProcessError:
            return False

    def field(self, job_id, code):
        """One of squeue's fields, or nothing for a job that Slurm does not know."""
        rows = self.call("squeue", "-h", "-r", "--all", "--states=all", "-o", f"%i %{code}").splitlines()
        return dict(row.split(" ", 1) for row in rows).get(job_id)

    def has_state(self, job_id, *states):
        """For waiting: it pauses before a no, as each look starts a program. None stands for a forgotten job."""
        if not (is_so := self.field(job_id, "T") in states):
            time.sleep(0.2)
        return is_so

    def controller(self):
        return int(Path(self.config).with_name("slurmctld.pid").read_text())


@contextmanager
def own_cluster(rules):
    """A further cluster, with these lines in its slurm.conf."""
    with (
        _claimed_ports() as port,
        tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True) as top,
    ):  # a socket's path is short
        cluster = Cluster(TESTBED=top, FIRST_PORT=str(port), MORE_CONFIG=rules)
        try:
            cluster.bed("start")
            yield cluster
        finally:
            cluster.bed("stop")


@contextmanager
def _claimed_ports():
    """The first of two in a row, below those that the system hands out. Whoever has bound the third owns them."""
    for port in range(16820, 17000, 3):
        with socket.socket() as claim:
            if _can_bind(claim, port + 2) and _are_unused(port, port + 1):
                yield port
                return
    raise AssertionError("no port is free")


def _are_unused(*ports):
    """A cluster may have outlived the test that owned it."""
    with ExitStack() as stack:
        return all(_can_bind(stack.enter_context(socket.socket()), port) for port in ports)


def _can_bind(unbound, port):
    with suppress(OSError):
        unbound.bind(("127.0.0.1", port))
        return True
    return False


class Calls:
    """Stands in front of Slurm's commands on PATH, and notes every call."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name in COMMANDS:
            path = folder / name
            path.write_text(
                f"#!/bin/bash\ncd '{folder}'\nreal={shutil.which(name)}\n"
                f"(IFS=$'\\t'; echo \"$*\") >>{name}.calls\n"
                f'[ -e {name}.fault ] && . ./{name}.fault\ncd "$OLDPWD"\nexec "$real" "$@"\n'
            )
            path.chmod(0o755)

    def of(self, name):
        path = self.folder / f"{name}.calls"
        return [line.split("\t") for line in path.read_text().splitlines()] if path.exists() else []

    def options(self, name):
        """The last value of an option, for each sbatch."""
        given = (dict(word.partition("=")[::2] for word in words) for words in self.of("sbatch"))
        return [each.get(name) for each in given]

    def spoil(self, name, script, once=False):
        """Run these shell commands before the real one, which they know as $real."""
        draft = self.folder / "draft"
        draft.write_text(f"rm {name}.fault\n{script}\n" if once else f"{script}\n")
        draft.rename(self.folder / f"{name}.fault")

    def mend(self, name):
        self.spoil(name, "")  # a call may have found the file, and be about to read it


def failing(*lines):
    """Shell commands that fail as sbatch does."""
    return "".join(f"echo {json.dumps(f'sbatch: error: {line}')} >&2; " for line in lines) + "exit 1"


def told(driver, launch, words):
    """Wait for the event whose reason has these words."""

    def found():
        return [event for event in driver.seen.get(launch.tag, []) if words in getattr(event, "reason", "")]

    driver.until(found)
    return found()[0]
