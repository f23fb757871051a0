"""Real second users, for the tests of who may read and steer. They need root."""

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.warm.dag import DagServer

ROOT = Path(__file__).parents[2]
LAB = 61000
LOCALE = {"LC_CTYPE": "C.UTF-8"}  # Python would set it by itself, and the server then differ from its clients


class User(NamedTuple):
    uid: int
    gid: int
    groups: tuple = ()

    def popen_options(self, **variables):
        """It has no home folder, no entry in the user database, and no part in the machine's own account."""
        libraries = os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")])
        usual = {"PATH": os.defpath, "PYTHONPATH": libraries, "PYTHONDONTWRITEBYTECODE": "1"}
        environment = {**usual, "DAGMAN_ACCOUNT": os.devnull, **variables}
        return {"env": environment, "user": self.uid, "group": self.gid, "extra_groups": self.groups}

    def call(self, *words, cwd="/", umask=0o022, **variables):
        return subprocess.run(
            list(map(str, words)),
            cwd=cwd,
            umask=umask,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **self.popen_options(**variables),
        )

    def python(self, *words, exits=0, **options):
        return checked(self.call(interpreter(), *words, **options), exits)

    def dag(self, *words, exits=0, **options):
        return checked(self.try_dag(*words, **options), exits)

    def try_dag(self, *words, cwd="/", umask=0o022, **variables):
        environment = self.popen_options(**LOCALE, **variables)["env"]
        return server_of(self).run(words, cwd=cwd, umask=umask, env=environment)

    def finds(self, text, folder):
        """The names of the files under `folder` in which this user can read `text`."""
        return {Path(path).name for path in self.call("grep", "-rlsa", text, folder).stdout.splitlines()}


OWNER, COLLEAGUE, STRANGER = User(61001, 61001, (LAB,)), User(61002, 61002, (LAB,)), User(61003, 61003)


def checked(ended, exits):
    """What it printed, on both streams."""
    said = ended.stdout + ended.stderr
    assert "Traceback" not in said, said
    assert ended.returncode == exits, said
    return said


@cache
def server_of(user):
    return DagServer(interpreter(), **user.popen_options(**LOCALE))


@cache
def interpreter():
    """Ours may lie in root's home folder."""
    if os.geteuid():
        pytest.skip("acting as other users needs root")
    name = "python{}.{}".format(*sys.version_info)
    for path in filter(None, [sys.executable, shutil.which(name, path=os.defpath)]):
        try:
            if STRANGER.call(path, "-c", "import dagman.cli.main").returncode == 0:
                return path
        except PermissionError:
            continue
    return pytest.skip("other users cannot run this installation")
