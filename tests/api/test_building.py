"""Edges, names and errors; writing; loading; networkx."""

import os
import sys
import threading
from pathlib import Path

import networkx
import pytest

from dagman import InvalidInput, Script, Workflow
from dagman.graph.spec import NodeSpec
from dagman.language.dag import read_dag


def edges(wf):
    return sorted(f"{parent}>{child}" for parent, child in wf.to_networkx().edges)


def test_edges_come_from_after_from_files_and_from_arguments(wf, tmp_path):
    wf.shell("cat", name="early_reader", inputs=tmp_path / "x")
    maker = wf.shell("make", name="maker", outputs=["./x", "tree/"])
    wf.shell("cat", name="inside", inputs="tree/deep/file", outputs="parts/1")
    wf.shell("ls", name="around", inputs="parts")
    late = wf.shell("true", name="late", after=[[maker], maker])
    wf.python(print, {"a": [late]}, kwargs={"end": (maker,)}, name="call")
    wf.remove("x", name="tidy")
    assert edges(wf) == [
        *("early_reader>tidy", "inside>around", "late>call", "maker>call"),
        *("maker>early_reader", "maker>inside", "maker>late", "maker>tidy"),
    ]


def test_edges_follow_patterns_and_links(wf):
    os.mkdir("real"), os.symlink("real", "link")
    for name, path in {"top": "a.txt", "text": "real/b.txt", "run": "runs/1", "home": "~/c"}.items():
        wf.shell("make", name=name, outputs=path)
    wf.shell("cat", name="join", inputs="real/*.txt", outputs="real/all.csv")
    reads = {"stars": "*.txt", "linked": "link/b.txt", "deep": "runs/*/result", "tilde": Path.home() / "c"}
    for name, path in reads.items():
        wf.shell("cat", name=name, inputs=path)
    assert edges(wf) == ["home>tilde", "run>deep", "text>join", "text>linked", "top>stars"]


@pytest.mark.parametrize(
    "add",
    [
        lambda wf, n: wf.python(len, {"n": n}),
        lambda wf, n: wf.python(lambda: n),
        lambda wf, n: wf.shell("simulate", env={"SEED": n}),
        lambda wf, n: wf.transfer(f"{n}/data", f"copy/{n}/data"),
    ],
)
def test_a_new_point_in_a_sweep_does_not_rename_the_others(add):
    def names(points):
        wf = Workflow("w")
        return {n: add(wf, n).name for n in points}

    assert names([1, 3, 4]).items() < names([1, 2, 3, 4]).items()


def test_a_node_shows_only_its_public_names(wf):
    assert dir(wf.shell("true")) == ["inputs", "name", "outputs"]


def test_default_names_leave_out_the_values_of_secret_variables(wf, monkeypatch):
    long = "ey" * 900
    for name, value in ("GITHUB_TOKEN", "ghp_hunter2"), ("API_KEY", long), ("TOKENIZER", "bert-base"):
        monkeypatch.setenv(name, value)
    wf.shell("fetch -H ghp_hunter2 a.txt")
    wf.python(max, long, "bert-base")
    assert [node.name for node in wf] == ["fetch_-H_a.txt", "max_bert-base"]


def test_default_names_follow_the_work_and_not_the_order(wf):
    first = wf.python(pow, 2, 0.5)
    wf.python(round, first)
    wf.shell(["gzip", "-9", Path("data/a b.txt")])
    wf.shell("true"), wf.shell("true"), wf.shell("parent")
    wf.transfer("https://ana:secret@example.org/a.gz?token=secret", "in/")
    wf.python(len, "https://ana:secret@example.org/?token=secret")
    assert [node.name for node in wf] == [
        *("pow_2_0.5", "round_pow_2_0.5", "gzip_-9_data_a_b.txt", "true", "true_2", "parent_2"),
        *("transfer_a.gz", "len_https_example.org"),
    ]
    assert len(wf.shell("echo " + "é" * 999).name) == 48


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda wf: (wf.shell("a", outputs="x"), wf.shell("b", outputs="./x")), '"b" makes x, and so does "a"'),
        (lambda wf: (wf.shell("a", inputs="x", outputs="y"), wf.shell("b", inputs="y", outputs="x")),
         "cycle: a .* -> b .* -> a"),
        (lambda wf: wf.shell("a", inputs="x", outputs="x"), "waits for itself"),
        (lambda wf: wf.edge(wf.shell("b", after=wf.shell("a")), wf["a"]), "cycle"),
        (lambda wf: wf.shell("a", inputs="nowhere"), "nowhere .* is not there, and no node makes it"),
        (lambda wf: wf.transfer("nowhere", "x"), "is not there"),
        (lambda wf: wf.submit("nowhere.sub"), "nowhere.sub .* is not there"),
        (lambda wf: (wf.shell("a", name="n"), wf.shell("b", name="n")), 'a node "n" already'),
        (lambda wf: wf.shell("a", retries=2), "Did you mean retry"),
        (lambda wf: wf.shell("a", retry="2"), "whole number"),
        (lambda wf: wf.shell("a", env=["A=1"]), "must be a dict"),
        (lambda wf: wf.transfer("a", "b", cpus=2), 'no option "cpus"'),
        (lambda wf: wf.shell("a", after=Workflow("other").shell("b")), "another workflow"),
        (lambda wf: wf.shell("a", after=3), "expected a node"),
        (lambda wf: wf.shell("a", after=wf.shell("b"), role="final"), "can have no parents"),
        (lambda wf: wf.shell(f"echo {wf.python(int)}"), "cannot be part of a text"),
        (lambda wf: wf.shell(["echo", wf.python(int)]), "Only Python functions"),
        (lambda wf: wf.shell([]), "no program"),
        (lambda wf: wf.shell("a", inputs="."), "own folder"),
        (lambda wf: wf.shell("a", inputs=3), "the input 3"),
        (lambda wf: wf.python(sorted, [], reverse=True), 'write kwargs={"reverse"'),
        (lambda wf: wf.python(sorted, kwargs=[1]), "must be a dict"),
        (lambda wf: wf.python(3), "not a function"),
        (lambda wf: wf.python(id, threading.Lock()), "an argument cannot be sent to a job"),
        (lambda wf: wf.python(lambda: len(wf)), "uses the workflow w"),
        (lambda wf: wf.release(wf.shell("a")), "reserves no space"),
        (lambda wf: wf.run(maxjobs=2), "Did you mean max_jobs"),
        (lambda wf: wf.run(order="sideways"), "breadth-first"),
    ],
)  # fmt: skip
def test_errors_point_at_the_users_line_and_leave_nothing_behind(wf, build, message):
    with pytest.raises(InvalidInput, match=message) as caught:
        build(wf)
        wf.run()
    place = caught.value.problems[0].place
    assert (place.file, place.line) == (__file__, build.__code__.co_firstlineno)
    assert "lambda wf" in place.text and os.listdir() == []


def test_a_dag_file_of_the_users_is_never_overwritten(wf):
    Path("w.dag").write_text("JOB mine mine.sub\n")
    for act in (wf.run, lambda: wf.write(".")):
        with pytest.raises(InvalidInput, match="was not written by a Python workflow") as caught:
            act()
        assert caught.value.problems[0].place.file == __file__
    assert os.listdir() == ["w.dag"] and Path("w.dag").read_text() == "JOB mine mine.sub\n"


def test_options_become_the_commands_of_the_dag(wf, tmp_path):
    post = Script("my check", ("$RETURN",), defer_status=4, defer_seconds=9, debug_file="check.log")
    numbers = {"priority": -3, "unless_exit": 7, "abort_on": 9, "abort_return": 2, "pre_skip": 5}
    wf.shell("true", category="big", retry=2, pre="a b", post=post, hold=["c", 1], noop=True, **numbers)
    wf.shell("false", cpus=2, memory="3GB", disk=10, gpus=1, backend="slurm", commands={"+Project": '"x"'})
    wf.limit("big", 4)
    dag = read_dag([str(wf.write("."))], str(tmp_path))
    scripts = {"pre": Script("a", ("b",)), "post": post, "hold": Script("c", ("1",))}
    assert dag.graph.specs[0] == NodeSpec(category="big", retries=2, noop=True, **scripts, **numbers)
    assert dag.category_limits == {"big": 4}
    assert {
        name: value for name, value, append in dag.graph.variables(1) if append and name != "dag_parameters"
    } == {
        "request_cpus": "2",
        "request_memory": "3GB",
        "request_disk": "10",
        "request_gpus": "1",
        "dag_backend": "slurm",
        "My.Project": '"x"',
    }


def test_the_files_do_not_grow_in_number_and_shared_things_are_stored_once():
    def written(size):
        wf, table = Workflow("w"), list(range(20_000))
        first = [wf.shell(f"echo {i}", outputs=f"out/{i}/x", memory=i + 1) for i in range(size)]
        for i in range(size):
            wf.python(max, table, kwargs={"default": i}, after=first)
        for i in range(size):
            wf.transfer(f"out/{i}/x", f"s3://bucket/{i}")
        return list(wf.write(str(size)).parent.rglob("*"))

    few, many = written(2), written(200)
    assert len(few) == len(many) < 12
    assert sum(path.stat().st_size for path in many) < 400_000


def test_a_written_folder_holds_all_that_it_needs(tmp_path, script, dag):
    Path("source").mkdir()
    os.chdir("source")
    Path("helpers.py").write_text("def triple(x):\n    import deeper\n    return deeper.THREE * x\n")
    Path("deeper.py").write_text("THREE = 3\n")
    Path("tool.sh").write_text("#!/bin/sh\ncat seed.txt > copy.txt\n")
    Path("tool.sh").chmod(0o755)
    Path("tool.sub").write_text("executable = tool.sh\nqueue\n")
    Path("seed.txt").write_text("7")
    os.chdir(tmp_path)
    script("""
        import pathlib, sys
        sys.path.append("source")
        import dagman, helpers
        wf = dagman.Workflow("w", "source")
        wf.submit("tool.sub", inputs="seed.txt", outputs="copy.txt")
        number = wf.python(lambda: int(open("copy.txt").read()), inputs="copy.txt")
        wf.python(lambda x: pathlib.Path("answer").write_text(str(x)), wf.python(helpers.triple, number))
        print(wf.write("written"))
    """)
    Path("source").rename("gone")
    dag("submit", "--transfer", "if-needed", "w.dag", cwd=Path("written").rename("moved"))
    assert Path("moved/answer").read_text() == "21"


def test_jobs_run_in_a_sandbox_and_with_a_python_that_has_no_packages(tmp_path):
    bare = tmp_path / "bare-python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    wf = Workflow("w", python=bare)
    said = wf.shell("echo 4 > in/n; echo 3", outputs="in/n")
    node = wf.python(
        lambda text: (int(text) * int(Path("in/n").read_text()), os.getcwd()), said, inputs="in/n"
    )
    product, folder = wf.run(quiet=True, transfer="always")[node]
    assert product == 12 and folder != str(tmp_path)


DIAMOND = """\
SUBMIT-DESCRIPTION note {
    shell = echo $(JOB) $(word) >> ran
}
JOB A note
SPLICE S part.dag
JOB D note
JOB E note
FINAL Z note
VARS A word="first"
PARENT A CHILD S
PARENT S CHILD D E
WEAK PARENT D CHILD E
RETRY D 2 UNLESS-EXIT 3
ENV SET |A=1;2
"""


@pytest.fixture
def diamond():
    Path("d").mkdir()
    Path("d/diamond.dag").write_text(DIAMOND)
    Path("d/part.dag").write_text("JOB B part.sub\nJOB C part.sub\nCATEGORY ALL_NODES few\nMAXJOBS few 1\n")
    Path("d/part.sub").write_text("shell = echo $(JOB) >> ran\nqueue\n")
    return Workflow.load("d/diamond.dag")


def test_a_loaded_dag_can_be_looked_at_and_runs_as_it_is(diamond):
    assert edges(diamond) == ["A>S.B", "A>S.C", "D>E", "S.B>D", "S.B>E", "S.C>D", "S.C>E"]
    run = diamond.run(quiet=True)
    assert run.ok and run.file.endswith("d/diamond.dag")
    assert (run.state("S+B"), run.attempts(diamond["S.B"]), run["A"]) == ("done", 1, None)


def test_a_loaded_dag_can_be_extended_and_written(diamond, tmp_path):
    lines = diamond.python(lambda: sorted(Path("ran").read_text().splitlines()), after=diamond["E"])
    assert diamond.run(quiet=True)[lines] == ["A first", "D", "E", "S+B", "S+C"]
    assert list(diamond.run(quiet=True).reasons) == ["Z"]
    copy = read_dag([str(diamond.write("copy"))], str(tmp_path / "copy"))
    original = read_dag(["diamond.dag"], str(tmp_path / "d"))
    assert copy.graph.specs[:4] == original.graph.specs[:4] and copy.env_set == {"A": "1;2"}
    assert len(copy.graph.weak_edges) == 1 and copy.category_limits == {"S.few": 1}
    assert Path("copy/part.sub").exists()


def test_a_loaded_dag_can_be_spliced_from_another_folder():
    Path("d").mkdir()
    Path("d/one.dag").write_text("JOB A a.sub\n")
    Path("d/a.sub").write_text("shell = touch here\nqueue\n")
    wf = Workflow("w")
    wf.shell("test -e d/here", after=wf.splice(Workflow.load("d/one.dag")))
    assert wf.run(quiet=True).ok


def test_from_networkx_and_back():
    graph = networkx.DiGraph([((0, 1), "join"), ("say", "join"), ("join", "add")])
    graph.nodes["say"].update(shell="echo hello", retry=1, colour="red")
    graph.nodes["add"].update(python=pow, args=[2, 5])
    wf = Workflow.from_networkx(graph, "g")
    wf.python(str, wf["add"], name="text")
    again = Workflow.from_networkx(wf.to_networkx())
    assert edges(again) == edges(wf) == ["0_1>join", "add>text", "join>add", "say>join"]
    run = again.run(quiet=True)
    assert (run["say"], run["text"], run["join"]) == ("hello\n", "32", None)
    assert again.run(quiet=True).reasons == {}
    with pytest.raises(InvalidInput, match="cycle: 1 -> 2 -> 1"):
        Workflow.from_networkx(networkx.DiGraph([(1, 2), (2, 1)]))
