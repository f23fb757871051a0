"""`container=` and `conda=`, under the real Apptainer and micromamba. The packages come from a channel on disk."""

import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
from hashlib import sha256
from pathlib import Path

import pytest

from dagman import InvalidInput, Workflow

needs_micromamba = pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is not on PATH")


@pytest.fixture
def environment_file(tmp_path, monkeypatch):
    """Writes env.yml for version 1 or 2 of a package with the programs `greet` and `python`."""
    packages = {}
    (channel := tmp_path / "channel" / "noarch").mkdir(parents=True)
    for version in "12":
        index = {"name": "greet", "version": version, "build": "0", "build_number": 0, "depends": []}
        files = {
            "bin/greet": f"#!/bin/sh\necho $GREETING {version}\n",
            "bin/python": f'#!/bin/sh\nBY=greet exec "{sys.executable}" "$@"\n',
            "etc/conda/activate.d/greet.sh": "export GREETING=hello\n",
        }
        files |= {"info/files": "\n".join(files), "info/index.json": json.dumps(index)}
        with tarfile.open(path := channel / f"greet-{version}-0.tar.bz2", "w:bz2") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mode = len(text.encode()), 0o755
                archive.addfile(member, io.BytesIO(text.encode()))
        packages[path.name] = index | {
            "size": path.stat().st_size,
            "sha256": sha256(path.read_bytes()).hexdigest(),
        }
    (channel / "repodata.json").write_text(json.dumps({"packages": packages}))
    (tmp_path / "condarc").write_text("channels: []\n")
    for name, value in {
        "DAGMAN_CONDA_DIR": "root/envs",
        "MAMBA_ROOT_PREFIX": "root",
        "CONDARC": "condarc",
    }.items():
        monkeypatch.setenv(name, str(tmp_path / value))
    monkeypatch.setenv("MAMBA_EXE", shutil.which("micromamba"))
    return lambda version: Path("env.yml").write_text(
        f"channels: [{channel.parent.as_uri()}]\ndependencies: [greet={version}]\n"
    )


@needs_micromamba
def test_a_file_is_built_once_and_counts_as_an_input(environment_file):
    def greetings():
        wf = Workflow("w")
        nodes = [wf.shell("greet | cat", conda="env.yml"), wf.shell(["greet"], conda=Path("env.yml"))]
        nodes.append(wf.python(lambda: __import__("os").environ["BY"], conda="env.yml"))
        run = wf.run(quiet=True)
        return [run[node] for node in nodes], sum(map(run.attempts, wf))

    environment_file(1)
    assert greetings() == (["hello 1\n", "hello 1\n", "greet"], 4)
    assert greetings()[1] == 0
    environment_file(2)
    assert greetings() == (["hello 2\n", "hello 2\n", "greet"], 4)
    assert len(list(Path("root/envs").glob("*/conda-meta"))) == 2


def test_the_files_that_it_names_for_pip_count_as_a_part_of_it(tmp_path, monkeypatch):
    """The tool is a stand-in, since pip would need an index."""
    Path("envs").mkdir()
    Path("envs/env.yml").write_text("dependencies:\r\n  - pip:\r\n    - -r requirements.txt\r\n")
    Path("envs/requirements.txt").write_text("--constraint=../pins.txt")
    Path("micromamba").write_text(
        '#!/bin/sh\nif [ $1 = env ]; then mkdir "$4"; cp pins.txt "$4"; else echo "export ENV=$5"; fi\n'
    )
    Path("micromamba").chmod(0o755)
    monkeypatch.setenv("MAMBA_EXE", str(tmp_path / "micromamba"))
    monkeypatch.setenv("DAGMAN_CONDA_DIR", str(tmp_path / "built"))
    for pin in ("numpy==1", "numpy==2"):
        Path("pins.txt").write_text(pin)
        wf = Workflow("w")
        node = wf.shell("cat $ENV/pin*", conda="envs/env.yml")
        assert wf.run(quiet=True)[node] == pin


@needs_micromamba
def test_names_folders_and_what_is_said_when_they_are_not_there(wf, environment_file):
    environment_file(1)
    made = wf.shell("micromamba create -qy -n mine -f env.yml", outputs="root/envs/mine")
    wf.shell("greet", name="name", conda="mine", after=made)
    wf.shell("greet", name="folder", conda="root/envs/mine")
    wf.shell("greet", name="no_tool", conda="root/envs/mine", env={"MAMBA_EXE": "", "PATH": "/usr/bin:/bin"})
    wf.shell("greet", name="no_name", conda="yours")
    wf.shell("greet", name="no_folder", conda=Path("yours"))
    Path("bad.yml").write_text(Path("env.yml").read_text().replace("=1", "=3"))
    unbuilt = wf.shell("greet", conda="bad.yml")
    run = wf.run(quiet=True)
    assert run["name"] == run["folder"] == run["no_tool"] == "hello 1\n"
    assert "there is no conda environment yours" in run.stderr("no_name")
    assert "./yours is not the folder of a conda environment" in run.stderr("no_folder")
    assert run.state(unbuilt) == "blocked"
    assert "bad.yml could not be built" in run.stderr("conda_bad.yml")


def make_image(root):
    """A folder with this machine's shells, and a python3 that starts this Python from a copy of its own."""
    for name in ("bin", "etc", "dev", "proc", "sys", "tmp", "var/tmp"):
        (root / name).mkdir(parents=True)
    python = Path(sys.executable).resolve()
    shutil.copytree(
        library := Path(re.__file__).parents[1],
        root / library.relative_to("/"),
        ignore=shutil.ignore_patterns(
            "site-packages", "test", "config-*", "idlelib", "*.opt-?.pyc", "*.pyc.*"
        ),
    )
    for program in (*map(shutil.which, ("sh", "bash", "cat", "mkdir")), python):
        needed = re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))
        for file in (program, *needed):
            (copy := root / Path(file).relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    for shell in ("/bin/sh", "/bin/bash"):
        shutil.copy(shell, root / "bin")
    (root / "bin/python3").symlink_to(python)
    (root / "only-in-the-image").write_text("inside")


@pytest.mark.skipif(not shutil.which("apptainer"), reason="apptainer is not on PATH")
def test_shell_and_python_nodes_run_in_a_container(wf, tmp_path_factory):
    make_image(image := tmp_path_factory.mktemp("image"))
    said = wf.shell("cat /only-in-the-image | cat", container=image)
    both = wf.python(lambda text: text + Path("/only-in-the-image").read_text(), said, container=image)
    assert wf.run(quiet=True)[both] == "insideinside"


def test_a_node_waits_for_the_one_that_makes_its_image(wf):
    wf.shell("true", name="use", container="tools.sif")
    wf.shell("apptainer build tools.sif tools.def", name="build", outputs="tools.sif")
    assert list(wf.to_networkx().edges) == [("build", "use")]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda wf: wf.shell("true", container="python:3.13"), 'write "docker://python:3.13"'),
        (lambda wf: wf.shell("true", container="a.sif", conda="env.yml"), "cannot be built for a container"),
        (lambda wf: wf.submit("a.sub", conda="mine"), "submit node cannot take conda"),
        (lambda wf: (wf.shell("true", conda="env.yml"), wf.run()), "env.yml .* is not there"),
    ],
)
def test_mistakes_are_refused(wf, add, message):
    with pytest.raises(InvalidInput, match=message):
        add(wf)
