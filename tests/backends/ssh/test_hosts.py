"""What a host may have: an old Python, a real Apptainer."""

import glob
import os
import pwd
import shutil

import pytest

from tests.backends.local import test_containers

image = test_containers.image


def python(version):
    found = glob.glob(f"{pwd.getpwuid(os.getuid()).pw_dir}/.pyenv/versions/{version}.*/bin/python3")
    return found[0] if found else shutil.which(f"python{version}") or pytest.skip(f"no Python {version}")


def test_python_3_8_is_enough(drive, server):
    driver = drive(server, python=python("3.8"), shared_filesystem=False)
    assert (driver.run("echo made >result").code, driver.lines("result")) == (0, ["made"])


def test_an_older_python_says_so(drive, server):
    assert "its Python is older than 3.8" in drive(server, python=python("3.6")).run().reason


@pytest.mark.skipif(not shutil.which("apptainer"), reason="apptainer is not on PATH")
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "travelling"])
def test_a_job_runs_in_a_real_container(drive, server, image, shared):
    path = f"PATH=$PATH:{os.path.dirname(shutil.which('apptainer'))}"
    driver = drive(server, python=f"{path} python3", shared_filesystem=shared)
    ended = driver.run("cat /only-in-the-image >seen", container=image)
    assert (ended.code, driver.lines("seen")) == (0, ["inside"]), ended
