"""The test bed's pool, as the tests reach it.

Each of HTCondor's tools has a wrapper on PATH. A test can put a fault into it, which leaves the shared pool alone.
HTCondor takes no job from root, so under root the wrapper also hands the test's files to the pool's user, and runs
the tool as that user.
"""

import os
import shutil
import subprocess
from pathlib import Path

from tests.conformance.runner import POOL_USER

TESTBED = Path(__file__).parents[2] / "testbed" / "htcondor"
TOOLS = ("submit", "q", "history", "rm", "hold", "release", "config_val", "vacate_job", "suspend", "continue")

_FIND_POOL = """
eval "$("$0" env)"
test -e "$CONDOR_CONFIG"
printf '%s\\n' "$CONDOR_CONFIG" "$PATH"
"""
_WRAPPER = """#!/bin/sh
real() {{ {become} {real} "$@"; }}
{prepare}
echo {name} >>"$HOME/tools-called"
if [ -e "$HOME/{name}.fault" ]; then . "$HOME/{name}.fault"; else real "$@"; fi
"""


def find_pool():
    """The test bed's CONDOR_CONFIG and PATH, if it is set up."""
    found = subprocess.run(["bash", "-ec", _FIND_POOL, TESTBED], capture_output=True, text=True)
    return None if found.returncode else found.stdout.splitlines()


def pool_environment(wrappers):
    """The variables that lead to the pool, or None if it is not running or will not serve this user.

    Jobs can use what is under $HOME, which the pool's user must be able to reach."""
    if not (found := find_pool()):
        return None
    configuration, path = found
    as_root = os.geteuid() == 0
    for name in (f"condor_{tool}" for tool in TOOLS):
        script = _WRAPPER.format(
            name=name,
            real=shutil.which(name, path=path) or Path(configuration).with_name("clients") / "bin" / name,
            become=f"setpriv --reuid {POOL_USER} --regid {POOL_USER} --clear-groups" if as_root else "",
            prepare=f'chown -R {POOL_USER} "$HOME" 2>/dev/null'
            if as_root and name == "condor_submit"
            else "",
        )
        (wrappers / name).write_text(script)
        (wrappers / name).chmod(0o755)
    variables = {"CONDOR_CONFIG": configuration, "PATH": f"{wrappers}{os.pathsep}{path}"}
    may_submit = ["condor_ping", "-type", "schedd", "QMGMT_WRITE_CMD"]
    user = POOL_USER if as_root else None
    asked = subprocess.run(may_submit, env=os.environ | variables, user=user, capture_output=True)
    return None if asked.returncode else variables


class Tools:
    """The wrappers, for one test."""

    def __init__(self, home):
        self.home = home

    def spoil(self, name, script):
        """Run these shell commands in place of the tool, which they can call as `real`."""
        (self.home / "new.fault").write_text(script + "\n")
        (self.home / "new.fault").rename(self.home / f"{name}.fault")

    def mend(self, name):
        self.spoil(name, 'real "$@"')  # a call may have found the file, and be about to read it

    def calls(self, name):
        path = self.home / "tools-called"
        return path.read_text().split().count(name) if path.exists() else 0

    def run(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
