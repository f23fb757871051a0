"""A node's sandbox stands for the workflow's folder."""

import os
from pathlib import Path

from dagman import Workflow
from tests.backends.ssh.conftest import new_server, unshared  # noqa: F401


def test_a_url_among_the_inputs_is_fetched_under_its_last_name(wf, tmp_path):
    nodes = []
    for sample in "ab":
        Path(sample).mkdir()
        Path(sample, "reads.txt").write_text(sample)
        Path("show.sh").write_text("cat reads.txt")
        url = f"file://{tmp_path}/{sample}/reads.txt"
        nodes.append(wf.shell(f"sh show.sh | tee {sample}.out", inputs=url, outputs=f"{sample}.out"))
    run = wf.run(quiet=True)
    assert [run[node] for node in nodes] == ["a", "b"]
    assert (Path("b.out").read_text(), os.path.exists("reads.txt")) == ("b", False)


def test_on_another_host_nothing_that_a_job_made_or_replaced_is_lost(unshared):  # noqa: F811
    server, hidden = unshared
    (hidden / "dagman.toml").write_text(server.settings(node=""))
    (hidden / "mine").mkdir()
    (hidden / "notes").write_text("old\n")
    wf = Workflow("w", hidden)
    broken = wf.shell("echo half > out; echo why > debug.log; exit 3", name="broken", outputs="out")
    lazy = wf.shell("true", outputs="never")
    wf.shell("touch mine/file; n=not; echo new >> ${n}es; ln -s /usr everything", outputs="mine")
    outside = wf.shell("cat ../far", inputs="../far")
    (hidden.parent / "far").touch()
    run = wf.run(backend="ssh", quiet=True)
    assert [run.state(node) for node in (broken, lazy, outside)] == ["failed"] * 3
    assert (hidden / "w.files/failed/broken/out").read_text() == "half\n"
    assert [path.read_text() for path in hidden.glob(".dagman-kept/notes.*")] == ["old\n"]
    names = ("debug.log", "mine/file", "out", "everything")
    assert [os.path.lexists(hidden / name) for name in names] == [True, True, False, False]


def test_on_another_host_a_call_has_the_classes_of_the_values_that_it_gets(unshared, monkeypatch):  # noqa: F811
    server, hidden = unshared
    (hidden / "dagman.toml").write_text(server.settings(node=""))
    (hidden / "far_models.py").write_text("class Model:\n    score = 7\ndef train(_):\n    return Model()\n")
    monkeypatch.syspath_prepend(hidden)
    wf = Workflow("w", hidden)
    models = wf.map(__import__("far_models").train, [1])
    score = wf.python(lambda model: model.score, models[0])
    assert wf.run(backend="ssh", quiet=True)[score] == 7


def test_on_another_host_a_path_among_the_arguments_is_there(unshared):  # noqa: F811
    server, hidden = unshared
    (hidden / "dagman.toml").write_text(server.settings(node=""))
    for name in ("ref/a.csv", "out/other", "top/one"):
        (hidden / name).parent.mkdir()
        (hidden / name).write_text("1")

    def look(folder, file, out):
        seen = [each.name for each in folder.glob("*")], file.exists(), os.listdir(out)
        (out / "own").touch()
        return seen

    wf = Workflow("w", hidden)
    node = wf.python(look, Path("ref"), Path("top/one"), Path("out"), outputs="out/own")
    assert wf.run(backend="ssh", quiet=True)[node] == (["a.csv"], True, [])
