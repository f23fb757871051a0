"""Jobs in real Apptainer and Podman containers, and the command that each runtime is given."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from dagman._backends.worker.job import containers
from dagman._backends.worker.system import gpus, processes
from dagman.backend import HoldCode, Refused, Stopped
from dagman.job import Container, Resources, Transfer
from tests.backends.local.pools import is_alive, pid_in

# A kill for memory anywhere on the machine is laid on each container of Podman or Docker that ends just then.
pytestmark = apart_from_memory_kills = pytest.mark.xdist_group("memory-kills")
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


@pytest.fixture(scope="module")
def podman_environment(image):
    """A Podman with its own storage and no network, which knows `image` as Docker Hub's `dagman-test`."""
    if not shutil.which("podman"):
        pytest.skip("podman is not on PATH")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Podman refuses a long path
        top = Path(folder)
        (top / "bin").mkdir()
        (top / "bin/podman").symlink_to(shutil.which("podman"))
        (top / "storage").write_text(
            f'[storage]\ndriver = "vfs"\ngraphroot = "{top}/g"\nrunroot = "{top}/r"\n'
        )
        (top / "registries").write_text(
            'short-name-mode = "enforcing"\n[[registry]]\nlocation = "docker.io"\nblocked = true\n'
        )
        (top / "containers").write_text(
            '[containers]\nnetns = "none"\ndefault_ulimits = []\n'
            f'[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\ntmp_dir = "{top}/t"\n'
        )
        variables = {
            "PATH": str(top / "bin"),  # no other runtime is in reach
            "CONTAINERS_CONF": str(top / "containers"),
            "CONTAINERS_STORAGE_CONF": str(top / "storage"),
            "CONTAINERS_REGISTRIES_CONF": str(top / "registries"),
        }
        with tarfile.open(top / "image.tar", "w") as archive:
            archive.add(image.image, ".")
        name = "docker.io/library/dagman-test"
        for words in (
            ["import", top / "image.tar", name],
            ["run", "--rm", "--init", name, "/bin/sh", "-c", ":"],
        ):
            done = subprocess.run(
                ["podman", *words], env=os.environ | variables, capture_output=True, text=True
            )
            if done.returncode:
                pytest.skip(f"podman does not run here: {done.stderr.strip()[-300:]}")
        yield variables


@pytest.fixture
def podman(podman_environment, monkeypatch):
    for name, value in podman_environment.items():
        monkeypatch.setenv(name, value)
    return Container("docker://dagman-test")


def test_podman_runs_a_job_with_its_variables_and_in_its_folder(podman, driver):
    folder = driver.folder / 'a,b:c "é"'
    folder.mkdir()
    environment = {"HOME": ' /a "b" #c ', "PATH": "/bin", "LINES": "1\n2", "CONTAINER_HOST": "not for podman"}
    script = """cat /only-in-the-image; printf '%s\\n' "$HOME" "$LINES" "$CONTAINER_HOST"; : >made; exit 3"""
    output = str(driver.folder / "out")
    ended = driver.run(script, container=podman, environment=environment, folder=str(folder), output=output)
    assert (ended.code, driver.lines("out")) == (
        3,
        ["inside", environment["HOME"], "1", "2", "not for podman"],
    ), ended
    assert (folder / "made").stat().st_uid == os.getuid()


def test_podman_mounts_a_sandbox(podman, driver):
    (driver.folder / "data").write_text("in\n")
    transfer = Transfer(sandbox=True, inputs=("data",))
    ended = driver.run(
        '/bin/cat data >result; echo "$TMPDIR" >>result',
        container=podman._replace(target_folder="/srv"),
        transfer=transfer,
    )
    assert (ended.code, driver.lines("result")) == (0, ["in", "/srv"]), ended


@pytest.mark.parametrize("trap", ["exit 0", ""])
def test_cancel_leaves_no_podman_container(podman, pool, trap):
    driver = pool(kill_grace=1)
    launch = driver.launch(f"/bin/sleep 600 & trap '{trap}' TERM; : >ready; wait", container=podman)
    driver.submit(launch)
    driver.until(lambda: (driver.folder / "ready").exists() or len(driver.seen.get(launch.tag, ())) > 1)
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    assert subprocess.check_output(["podman", "ps", "--all", "--quiet"]) == b""


def test_podman_says_why_a_job_did_not_start(podman, driver):
    stopped = driver.run(container=Container("docker://absent"))
    assert (stopped.code, "docker.io" in stopped.reason) == (HoldCode.BAD_CONTAINER, True), stopped
    stopped = driver.run(executable="/bin/absent", transfer=Transfer(executable=False), container=podman)
    assert (type(stopped), "/bin/absent" in stopped.reason) == (Stopped, True), stopped


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("debian:12", "docker.io/library/debian:12"),
        ("rocker/r-ver:4.4", "docker.io/rocker/r-ver:4.4"),
        ("python@sha256:ab", "docker.io/library/python@sha256:ab"),
        *((name, name) for name in ("quay.io/a/b", "localhost/mine", "registry:5000/a")),
    ],
)
def test_short_image_names_mean_what_they_do_to_docker(name, full):
    assert containers.full_name(name) == full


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
    fields = {
        "arguments": ["--rm"],
        "environment": dict.fromkeys(("TOKEN", "PATH", "HOME", "LD_X"), "secret"),
        "resources": Resources(gpus=1),
    }
    assert driver.run(container=Container("docker://debian:12"), **fields).code == 0
    words, environment = json.loads(driver.lines("calls")[-1])
    image = "docker.io/library/debian:12" if name == "podman" else "debian:12"
    assert words[-3:] == [image, str(driver.folder / "job1.sh"), "--rm"]
    assert {card, "TOKEN", "--security-opt=label=disable", "--log-driver=none"} <= set(words)
    assert "secret" not in " ".join(words)
    assert [name for name, value in environment.items() if value == "secret"] == ["TOKEN"]


@pytest.mark.skipif(gpus.maker() != gpus.NVIDIA, reason="this host has other cards")
@pytest.mark.parametrize(
    ("name", "option", "variable"),
    [
        ("apptainer", "--rocm", "APPTAINERENV_ROCR_VISIBLE_DEVICES"),
        ("podman", "--device=/dev/kfd", "ROCR_VISIBLE_DEVICES"),
    ],
)
def test_a_runtime_gets_amds_cards(driver, engine, monkeypatch, name, option, variable):
    engine(name)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3")
    gpus.maker.cache_clear()
    try:
        assert driver.run(container=Container("docker://debian"), resources=Resources(gpus=1)).code == 0
    finally:
        gpus.maker.cache_clear()
    words, environment = json.loads(driver.lines("calls")[-1])
    assert (option in words, "--nv" in words, environment[variable]) == (True, False, "3")


@pytest.mark.parametrize("on_term", ["signal.SIG_DFL", "lambda *_: sys.exit(1)"])
def test_a_stopped_engine_is_told_to_remove_its_container(driver, engine, on_term):
    ready = driver.folder / "ready"
    then = f"import signal; signal.signal(15, {on_term}); open({str(ready)!r}, 'w').close()"
    engine("docker", then=f"{then}; time.sleep(60 * (sys.argv[1] == 'run'))")
    launch = driver.launch(container=Container("docker://debian"))
    driver.submit(launch)
    driver.until(ready.exists)
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    (_, environment), _, (removal, _) = map(json.loads, driver.lines("calls"))
    assert removal == ["rm", "--force", environment[processes.MARK]]


@pytest.mark.parametrize("name", ["apptainer", "podman"])
def test_one_job_pulls_an_image_for_all(pool, engine, tmp_path, name):
    then = f"""
is_pull = sys.argv[-1] == "true" or sys.argv[1] == "pull"
if is_pull:
    open({str(tmp_path / "pulled")!r}, "x").close()
sys.exit(not os.path.exists({str(tmp_path / "pulled")!r}))"""
    engine(name, then)
    driver = pool(cpus=3)
    launches = [driver.launch(container=Container("docker://debian")) for _ in range(4)]
    driver.submit(*launches)
    assert [driver.last(launch).code for launch in launches] == [0] * 4
    assert len(driver.lines("calls")) == 4 + (1 if name == "apptainer" else 2)


def test_without_a_runtime_the_job_is_refused_before_the_run(driver, engine):
    engine("docker")  # which cannot run a folder
    launch = driver.launch(container=Container(os.getcwd()))
    (problem,) = driver.backend.check(launch.job)
    assert "needs Apptainer, and there is none on PATH" in problem.message
    driver.submit(launch)
    assert driver.wait_for(launch, Refused).reason == problem.message
