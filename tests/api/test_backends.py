"""Python and shell nodes are ordinary jobs, wherever they run."""

import os
from pathlib import Path

import pytest

from dagman import Workflow
from tests.backends.htcondor.conftest import folder, pool  # noqa: F401
from tests.backends.slurm.conftest import slurm_bed  # noqa: F401
from tests.backends.ssh.conftest import new_server, unshared  # noqa: F401


def check(where, backend, **options):
    """Files and values flow from job to job. Returns the environment and the folder of one."""

    def look(text):
        Path("out/double").write_text(2 * Path("made/é x").read_text())
        return text, dict(os.environ), os.getcwd()

    (where / "seed").write_text("ab")
    wf = Workflow("w", where)
    said = wf.shell("tee 'made/é x' < seed", inputs="seed", outputs="made/é x", **options)
    looked = wf.python(look, said, inputs="made/é x", outputs="out/double", **options)
    late = wf.map(str.upper, wf.python(list, said, **options), **options)
    broken = wf.python(int, "x", **options)
    run = wf.run(backend=backend, quiet=True)
    text, environment, cwd = run[looked]
    assert (text, (where / "out/double").read_text()) == ("ab", "abab")
    assert run[late] == ["A", "B"]
    with pytest.raises(ValueError, match="invalid literal"):
        run[broken]
    return environment, cwd


def test_slurm(slurm_bed, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SLURM_CONF", slurm_bed.config)
    assert "SLURM_JOB_ID" in check(tmp_path, "slurm")[0]


def test_an_ssh_host_that_does_not_share_the_folder(unshared):  # noqa: F811
    server, hidden = unshared
    (hidden / "dagman.toml").write_text(server.settings(node=""))
    assert check(hidden, "ssh")[1] != str(hidden)


def test_htcondor_in_a_sandbox(folder):  # noqa: F811
    assert "dir_" in check(folder, "htcondor", commands={"should_transfer_files": "YES"})[1]


def test_undeclared_files_come_back_from_htcondors_sandbox_and_replace_nothing_unseen(folder):  # noqa: F811
    for name in ("mine", "got"):
        (folder / name).write_text("old\n")
    wf, sandbox = Workflow("w", folder), {"should_transfer_files": "YES"}
    line = "mkdir -p a/b; echo new | tee -a out 'a/b/c d' $(echo mi)ne got $TMPDIR/junk; touch -d 2001-01-01 a/b/*"
    wf.shell(line, inputs="got", outputs="out", commands=sandbox)
    wf.shell("echo why >log; exit 3", commands=sandbox)
    wf.run(backend="htcondor", quiet=True)
    texts = [(folder / name).read_text() for name in ("out", "a/b/c d", "mine", "got", "log")]
    assert texts == ["new\n", "new\n", "new\n", "old\nnew\n", "why\n"]
    assert [each.read_text() for each in folder.glob(".dagman-kept/*")] == ["old\n"]
    assert not any(each.read_text() for each in folder.glob("w.files/logs/*.err"))
    assert not [*folder.rglob("junk"), *folder.glob(".dagman-made*"), *folder.glob("start.sh")]
