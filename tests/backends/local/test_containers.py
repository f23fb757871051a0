"""Jobs in a real Apptainer container, and the command that Podman and Docker are given."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from backends.worker import processes
from dagman.backend import HoldCode, Refused, Stopped
from dagman.job import Container, Resources, Transfer
from tests.backends.local.pools import is_alive, pid_in

needs_apptainer = pytest.mark.skipif(not shutil.which("apptainer"), reason="apptainer is not on PATH")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A folder with a few of this machine's programs and their libraries, and one file of its own."""
    root = tmp_path_factory.mktemp("image")
    for name in ("bin", "etc", "dev", "proc", "sys", "tmp", "var/tmp"):
        (root / name).mkdir(parents=True)
    for program in map(shutil.which, ("sh", "cat", "sleep")):
        shutil.copy(program, root / "bin")
        for library in re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True)):
            copy = root / library.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
    (root / "only-in-the-image").write_text("inside\n")
    return Container(str(root))


@needs_apptainer
def test_a_job_runs_inside_the_image_and_in_its_folder(driver, image):
    script = """cat /only-in-the-image; printf '%s\\n' "$1" "$WORD"; cat "$_CONDOR_JOB_AD" >ad; exit 3"""
    text, output = "a $b `c` \"d\", 'e'", str(driver.folder / "out")
    ended = driver.run(script, container=image, arguments=[text], environment={"WORD": text}, output=output)
    assert (ended.code, driver.lines("out")) == (3, ["inside", text, text]), ended
    assert 'DAGNodeName = "node1"' in driver.lines("ad")


@needs_apptainer
@pytest.mark.parametrize("target", [None, "/srv"])
def test_a_sandbox_is_mounted(driver, image, target):
    (driver.folder / "data").write_text("in\n")
    script = 'cat data /only-in-the-image >result; echo "$_CONDOR_SCRATCH_DIR" >>result; pwd >>result'
    transfer = Transfer(sandbox=True, inputs=("data",))
    assert driver.run(script, container=image._replace(target_folder=target), transfer=transfer).code == 0
    *contents, scratch, folder = driver.lines("result")
    assert (contents, folder) == (["in", "inside"], target or scratch)


@needs_apptainer
def test_the_program_may_be_the_images_or_lie_outside_an_oddly_named_folder(driver, image):
    folder = driver.folder / 'a,b:c "é"'
    folder.mkdir()
    fields = {"container": image, "folder": str(folder), "output": str(driver.folder / "out")}
    assert driver.run("pwd", **fields).code == 0
    assert driver.lines("out") == [str(folder)]
    driver.run(
        executable="/bin/cat", arguments=["/only-in-the-image"], transfer=Transfer(executable=False), **fields
    )
    assert driver.lines("out") == ["inside"]


@needs_apptainer
def test_cancel_ends_what_runs_in_the_container(driver, image):
    launch = driver.launch("sleep 60 & echo $! >pid; wait", container=image)
    driver.submit(launch)
    pid = pid_in(driver, "pid")
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    assert not is_alive(pid)


@needs_apptainer
def test_a_bad_image_holds_the_job(driver, image):
    (driver.folder / "junk.sif").write_text("not an image")
    for name in ("junk.sif", "absent.sif"):
        stopped = driver.run(container=Container(str(driver.folder / name)))
        assert (type(stopped), stopped.code) == (Stopped, HoldCode.BAD_CONTAINER)
        assert name in stopped.reason
    stopped = driver.run(executable="/bin/absent", transfer=Transfer(executable=False), container=image)
    assert isinstance(stopped, Stopped)
    assert "/bin/absent" in stopped.reason


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Makes a stand-in for Docker or Podman the only program on PATH. It notes each call in `calls`."""

    def install(name, then=""):
        path = tmp_path / "bin" / name
        path.parent.mkdir()
        path.write_text(
            f"#!{sys.executable}\nimport json, os, sys, time\n"
            f"with open({str(tmp_path / 'calls')!r}, 'a') as calls:\n"
            f"    print(json.dumps([sys.argv[1:], dict(os.environ)]), file=calls)\n{then}\n"
        )
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(path.parent))

    return install


@pytest.mark.parametrize(
    ("name", "card"), [("docker", '"device=GPU-a"'), ("podman", "--device=nvidia.com/gpu=GPU-a")]
)
def test_an_engine_gets_the_image_the_cards_and_no_secret_in_its_arguments(
    pool, engine, name, card, monkeypatch
):
    engine(name)
    monkeypatch.setenv("TOKEN", "the worker's own")
    driver = pool(gpus=["GPU-a"])
    fields = {"arguments": ["--rm"], "environment": {"TOKEN": "secret"}, "resources": Resources(gpus=1)}
    assert driver.run(container=Container("docker://debian:12"), **fields).code == 0
    words, environment = json.loads(driver.lines("calls")[0])
    image = "docker.io/library/debian:12" if name == "podman" else "debian:12"
    assert words[-3:] == [image, str(driver.folder / "job1.sh"), "--rm"]
    assert {card, "TOKEN"} <= set(words)
    assert "secret" not in " ".join(words)
    assert environment["TOKEN"] == "secret"


def test_a_killed_engine_is_told_to_remove_its_container(driver, engine):
    engine("docker", then="time.sleep(60 * (sys.argv[1] == 'run'))")
    launch = driver.launch(container=Container("docker://debian"))
    driver.submit(launch)
    driver.until(lambda: driver.lines("calls"))
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    (_, environment), (removal, _) = map(json.loads, driver.lines("calls"))
    assert removal == ["rm", "--force", environment[processes.MARK]]


def test_without_a_runtime_the_job_is_refused_before_the_run(driver, engine):
    engine("docker")  # which cannot run a folder
    launch = driver.launch(container=Container(os.getcwd()))
    (problem,) = driver.backend.check(launch.job)
    assert "needs Apptainer, and there is none on PATH" in problem.message
    driver.submit(launch)
    assert driver.wait_for(launch, Refused).reason == problem.message
