"""What runs again, and that no stale value is ever given out."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dagman import NodeError, Workflow
from tests.waiting import until


def chain(first="cat in", **options):
    """in -> a -> mid -> b -> out, and c beside them."""
    wf = Workflow("w")
    wf.shell(f"{first} > mid; echo a >> ran", name="a", inputs="in", outputs="mid", **options)
    wf.shell("test ! -e broken && echo b >> ran && tee out < mid", name="b", inputs="mid", outputs="out")
    wf.shell("echo c >> ran", name="c")
    return wf


def ran():
    """The nodes that have run since this was last asked."""
    names = sorted(Path("ran").read_text().split())
    Path("ran").write_text("")
    return "".join(names)


def everything():
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*")
    }


@pytest.fixture
def done():
    Path("in").write_text("1")
    assert chain().run(quiet=True).ok and ran() == "abc"


@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        (lambda: Path("in").write_text("2"), {"a": "its input in changed", "b": "a runs again"}),
        (lambda: Path("in").write_text("1"), {}),
        (lambda: Path("mid").write_text("2"), {"b": "its input mid changed"}),
        (lambda: os.unlink("mid"), {"a": "its output mid is gone"}),
        (lambda: os.unlink("out"), {"b": "its output out is gone"}),
        (lambda: chain("head in"), {"a": "its command changed"}),
        (lambda: chain("echo other"), {"a": "its command changed", "b": "a runs again"}),
        (lambda: chain(env={"A": 1}), {"a": "its settings changed"}),
        (lambda: chain(retry=3, memory=10, priority=1, category="x"), {}),
    ],
)
def test_what_a_change_repeats(done, change, reasons, capsys):
    wf = changed if isinstance(changed := change(), Workflow) else chain()
    before = everything()
    planned = wf.plan()
    assert everything() == before and reasons.items() <= planned.items()
    run = wf.run()
    assert (run.reasons, ran(), run["b"]) == (reasons, "".join(reasons), Path("mid").read_text())
    said = capsys.readouterr().out
    assert all(f"{name}: {reason}" in said for name, reason in reasons.items())


def test_an_edit_that_keeps_size_and_time_is_seen(done):
    before = os.stat("in")
    Path("in").write_text("2")
    os.utime("in", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert chain().run(quiet=True)["b"] == "2"


def test_a_copied_folder_is_up_to_date(done, tmp_path_factory):
    os.chdir(shutil.copytree(".", tmp_path_factory.mktemp("new") / "copy", copy_function=shutil.copy))
    assert chain().run(quiet=True).reasons == {}


def test_an_input_that_changes_while_its_node_runs(wf):
    Path("in").write_text("1")
    node = wf.shell("cat in; [ -e once ] || echo 2 | tee i? > /dev/null; touch once", inputs="in")
    assert [wf.run(quiet=True)[node] for _ in range(2)] == ["1", "2\n"]


def test_folders_programs_and_submit_files_are_inputs(wf):
    Path("tree/deep").mkdir(parents=True)
    Path("tool").write_text("#!/bin/sh\n"), Path("tool").chmod(0o755)
    Path("job.sub").write_text("executable = tool\nqueue\n")
    (
        wf.shell("true", name="tree", inputs="tree"),
        wf.shell(["./tool"], name="tool"),
        wf.submit("job.sub", name="job"),
    )
    wf.run(quiet=True)
    for path, names in {"tree/deep/new": ["tree"], "tool": ["tool", "job"], "job.sub": []}.items():
        with open(path, "a") as file:
            file.write("# more\n")
        assert list(wf.run(quiet=True).reasons) == names


def test_a_failure_leaves_its_descendants_out_of_date(done):
    Path("in").write_text("2"), Path("broken").touch()
    with pytest.raises(NodeError):
        chain().run(quiet=True)["b"]
    os.unlink("broken")
    run = chain().run(quiet=True)
    assert (run.reasons, run["b"]) == ({"b": "it failed last time"}, "2")


def test_work_that_dag_submit_does_counts_unless_its_input_has_changed_since(done, dag):
    for edit_after, reasons in ((False, []), (True, ["a", "b"])):
        Path("in").write_text(f"{edit_after}"), Path("broken").touch()
        chain().run(quiet=True), ran()
        os.unlink("broken")
        dag("submit", "w.dag")
        assert ran() == "b"
        if edit_after:
            dag("submit", "-force", "w.dag")
            Path("in").write_text("3")
        run = chain().run(quiet=True)
        assert (list(run.reasons), run["b"]) == (reasons, Path("in").read_text())


def test_a_run_does_not_give_out_the_value_of_a_later_one(done, dag):
    run = chain().run(quiet=True)
    Path("in").write_text("2")
    dag("submit", "w.dag")
    with pytest.raises(NodeError, match="replaced"):
        run["b"]


def test_dag_rerun_is_obeyed(done, dag):
    dag("rerun", "--yes", "w.dag", "a")
    assert chain().run(quiet=True).reasons == dict.fromkeys("ab", '"dag rerun" asked for it')


def test_what_another_version_of_the_dag_made_does_not_count(done, dag):
    chain("echo other").write(".")
    dag("submit", "w.dag")
    chain().write(".")
    assert chain().run(quiet=True)["b"] == "1"


def test_a_node_that_comes_back_after_its_parent_ran_or_its_file_was_taken(done):
    wf = Workflow("w")
    wf.shell("echo other > mid", outputs="mid")
    wf.run(quiet=True)
    assert chain().run(quiet=True)["b"] == "1"

    def pair(number, with_child):
        wf = Workflow("pair")
        parent = wf.python(int, number, name="upper")
        if with_child:
            wf.python(str, parent, name="lower")
        return wf.run(quiet=True)

    first = pair(1, with_child=True)
    pair(2, with_child=False)
    run = pair(2, with_child=True)
    assert (run["lower"], list(run.reasons)) == ("2", ["lower"])
    assert first["lower"] == "1"


def test_going_back_to_an_earlier_command_runs_it_again():
    for word in ("one", "two", "one"):
        wf = Workflow("w")
        wf.shell(f"echo {word} > unlisted")
        wf.run(quiet=True)
        assert Path("unlisted").read_text() == f"{word}\n"


def test_a_subdag_repeats_only_what_failed_or_changed():
    def outer(first):
        wf = Workflow("outer")
        wf.subdag(chain(first))
        return wf.run(quiet=True)

    Path("in").write_text("1"), Path("broken").touch()
    with pytest.raises(NodeError, match='"w/b" failed'):
        outer("cat in")["w"]
    assert not outer("cat in").ok and ran() == "ac"
    os.unlink("broken")
    assert outer("echo 2").ok and ran() == "ab"
    assert outer("echo 2").reasons == {}


CRASHING = """
import sys, dagman
wf = dagman.Workflow("w")
def waiting(name, word):
    line = f"echo {name} >> ran; touch {name}.began; while [ ! -e go ]; do sleep 0.02; done; echo {word}"
    return wf.shell(line, name=name, after=first)
first = wf.shell("echo f >> ran")
same, edited = waiting("s", "same"), waiting("e", sys.argv[1])
last = wf.python(lambda *words: "".join(words).split(), same, edited)
print(*wf.run(cpus=4)[last])
"""


@pytest.mark.parametrize(
    ("between", "word", "again"),
    [("", "old", ""), ("", "new", "e"), ("submit", "old", ""), ("submit", "new", "e")],
)
def test_a_script_that_was_killed_takes_up_its_jobs(dag, between, word, again):
    Path("script.py").write_text(CRASHING)
    killed = subprocess.Popen([sys.executable, "script.py", "old"], stdout=subprocess.DEVNULL)
    until(lambda: os.path.exists("s.began") and os.path.exists("e.began"))
    killed.kill(), killed.wait()
    assert ran() == "efs"
    os.unlink("e.began")
    if between or not again:
        Path("go").touch()
    if between:
        dag("submit", "w.dag")
    second = subprocess.Popen([sys.executable, "script.py", word], stdout=subprocess.PIPE, text=True)
    until(lambda: not again or os.path.exists("e.began") or second.poll() is not None)
    Path("go").touch()
    assert (second.communicate()[0].splitlines()[-1], ran()) == (f"same {word}", again)
    assert "4 of 4 nodes are up to date" in subprocess.check_output(second.args, text=True)


def test_functions_of_a_module_beside_the_script_are_told_apart(script):
    text = """
        import dagman, steps
        wf = dagman.Workflow("w")
        nodes = [wf.python(steps.box, 2), wf.python(lambda: steps.other())]
        run = wf.run()
        print(run[nodes[0]] == steps.box(2), run[nodes[1]], *run.reasons)
    """
    steps = "from typing import NamedTuple\nclass Box(NamedTuple):\n    n: int\nSIZE = 1\n"
    steps += "def box(n):\n    return Box(n * SIZE)\ndef other():\n    return 'other'\n"
    seen = []
    for version in (steps, "# moved\n" + steps.replace("SIZE = 1", "SIZE = 10")):
        Path("steps.py").write_text(version)
        seen.append(script(text))
    assert seen == ["True other box_2 lambda", "True other box_2"]


def test_the_script_that_a_command_begins_with_is_an_input(wf):
    Path("fit.sh").touch(0o755)
    nodes = [wf.shell("sh -e fit.sh | cat"), wf.shell(["sh", "fit.sh"]), wf.shell("./fit.sh;")]
    for word in ("one", "two"):
        Path("fit.sh").write_text(f"printf {word}")
        run = wf.run(quiet=True)
        assert [run[node] for node in nodes] == [word] * 3
    assert wf.run(quiet=True).reasons == {}


def test_the_way_through_networkx_repeats_nothing(wf):
    wf.python(len, [wf.shell("true")])
    wf.run(quiet=True)
    assert Workflow.from_networkx(wf.to_networkx()).run(quiet=True).reasons == {}


def test_nodes_of_one_name_in_two_splices_are_told_apart():
    def joined(order):
        wf, words = Workflow("w"), {}
        for word in "ab":
            part = Workflow(word)
            words[word] = part.shell(f"printf {word}", name="word")
            wf.splice(part)
        node = wf.python("".join, [words[word] for word in order], name="join")
        return wf.run(quiet=True)[node]

    assert [joined("ab"), joined("ba")] == ["ab", "ba"]


def test_a_class_with_a_cached_property_travels_and_counts():
    def area(side):
        class Square:
            @functools.cached_property
            def area(self):
                return side**2

        wf = Workflow("w")
        node = wf.python(lambda: Square().area)
        return wf.run(quiet=True)[node]

    assert [area(2), area(3)] == [4, 9]
