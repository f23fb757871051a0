"""`map`, `expand` and `node[key]`."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from dagman import InvalidInput, NodeError, Workflow


def calls():
    """What `square` was called with since the last look."""
    found = sorted(int(path.name.partition("-")[0]) for path in Path().glob("*-*.call"))
    for path in Path().glob("*.call"):
        path.unlink()
    return found


def make_square():
    def square(number, plus=0):
        Path(f"{number}-{os.urandom(4).hex()}.call").touch()
        if Path(f"{number}.bad").exists():
            raise ValueError(f"{number} is bad")
        return number * number + plus

    return square


square = make_square()  # a closure travels whole, so that jobs need not import this file


def squares(numbers, late):
    wf = Workflow("w")
    mapped = wf.map(square, wf.python(list, numbers) if late else numbers)
    total = wf.python(sum, mapped)
    run = wf.run(quiet=True)
    return (run[mapped], run[total]) if run.ok else (run, mapped)


@pytest.mark.parametrize("late", [False, True])
def test_map_gives_a_list_and_calls_only_for_new_items(late):
    assert (squares([3, 2], late), calls()) == (([9, 4], 13), [2, 3])
    assert (squares([3, 2], late), calls()) == (([9, 4], 13), [])
    assert (squares([1, 2, 3], late), calls()) == (([1, 4, 9], 14), [1])
    assert (squares([], late), calls()) == (([], 0), [])


@pytest.mark.parametrize("late", [False, True])
def test_after_a_failure_only_that_item_is_called_again(late):
    Path("2.bad").touch()
    run, mapped = squares([1, 2], late)
    with pytest.raises(NodeError, match=r'(?s)square_2" failed.*ValueError: 2 is bad'):
        run[mapped]
    Path("2.bad").unlink()
    assert (squares([1, 2], late), calls()) == (([1, 4], 5), [1, 2, 2])


def test_other_resources_repeat_no_call_of_a_late_map():
    for memory in (50, 60):
        wf = Workflow("w")
        mapped = wf.map(square, wf.python(range, 2), memory=memory)
        assert wf.run(quiet=True)[mapped] == [0, 1]
    assert calls() == [0, 1]


@pytest.mark.parametrize("late", [False, True])
def test_the_calls_of_a_map_run_again_after_the_nodes_that_it_waits_for(late):
    for line in ("true", "true again"):
        wf = Workflow("w")
        wf.map(square, wf.python(list, [2]) if late else [2], after=wf.shell(line, name="prepare"))
        assert (wf.run(quiet=True).ok, calls()) == (True, [2])


def test_deleted_files_of_an_expansion_are_written_again():
    squares([2], late=True)
    shutil.rmtree("w.files/map_square.expand.files")
    assert squares([2], late=True) == ([4], 4)


def test_map_takes_nodes_keywords_and_files_by_item(wf):
    def shout(name, end):
        Path(f"loud/{name}").write_text(Path(name).read_text().upper() + end)

    Path("a").write_text("x")
    wf.shell("printf y > b", outputs="b")
    files = {"inputs": lambda name: name, "outputs": lambda name: f"loud/{name}"}
    wf.map(shout, iter("ab"), kwargs={"end": wf.python(str, "!")}, name="shout", **files)
    joined = wf.shell("cat loud/*", inputs="loud/*")
    assert {"shout", "shout_a_str", "shout_b_str"} < {node.name for node in wf}
    assert wf.run(quiet=True)[joined] == "X!Y!"


def test_a_late_map_keeps_to_the_limit_of_its_category_and_to_the_scripts_classes(wf):
    @dataclass
    class Point:
        x: int

    def alone(point):
        os.mkdir("busy")
        subprocess.run(["sleep", "0.1"])
        os.rmdir("busy")
        return Point(point.x + 1)

    mapped = wf.map(alone, wf.python(lambda: {"all": [Point(1), Point(1)]})["all"], category="one")
    wf.limit("one", 1)
    assert wf.run(quiet=True, cpus=2)[mapped] == [Point(2), Point(2)]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda wf: wf.map(len, "abc"), "cannot be a text"),
        (lambda wf: wf.map(len, 3), "must be a list"),
        (lambda wf: wf.map([1], len), "not a function"),
        (lambda wf: wf.map(len, [[]], outputs="x"), "cannot all make the same"),
        (lambda wf: wf.map(len, wf.shell("true"), retyr=1), "Did you mean retry"),
        (lambda wf: wf.map(len, [[]], name="a b"), "name of a node"),
        (lambda wf: wf.expand(Workflow("inner")), "not a function"),
        (lambda wf: wf.shell(f"cat {wf.python(list)[0]}"), "cannot be part of a text"),
        (lambda wf: wf.shell(["cat", wf.python(list)[0]]), "Only Python functions"),
    ],
)
def test_mistakes_are_refused_with_the_users_line(wf, add, message):
    with pytest.raises(InvalidInput, match=f"(?s)test_map_and_expand.py:.*{message}"):
        add(wf)


def count_by_pieces(text):
    def count_each(folder):
        inner = Workflow("count")
        pieces = sorted(Path(folder).iterdir())
        lines = [f"echo {piece.name} >> ran; wc -w < {piece}" for piece in pieces]
        counts = [inner.shell(line, inputs=piece) for line, piece in zip(lines, pieces, strict=True)]
        inner.python(lambda texts: sum(map(int, texts)), counts, name="total")
        return inner

    Path("text").write_text(text)
    Path("ran").write_text("")
    wf = Workflow("w")
    wf.shell("rm -rf pieces; mkdir pieces; split -l 1 text pieces/", inputs="text", outputs="pieces")
    double = wf.python(lambda total: 2 * total, wf.expand(count_each, "pieces", inputs="pieces"))
    return wf.run(quiet=True)[double], sorted(Path("ran").read_text().split())


def test_expand_runs_only_the_inner_nodes_that_changed():
    assert count_by_pieces("a b\nc\n") == (6, ["aa", "ab"])
    assert count_by_pieces("a b\nc\n") == (6, [])
    assert count_by_pieces("a b\nc d\ne\n") == (10, ["ab", "ac"])


def test_other_branches_go_on_and_expansions_nest_in_splices_and_sub_dags(wf):
    def meet():
        inner = Workflow("inner")
        inner.shell("touch inside; until [ -e outside ]; do sleep 0.02; done")
        inner.map(abs, inner.python(range, -1, 1))
        return inner

    part, deep = Workflow("part"), Workflow("deep")
    met, empty = part.expand(meet), deep.expand(Workflow, "empty")
    wf.splice(part), wf.subdag(deep)
    wf.shell("until [ -e inside ]; do sleep 0.02; done; touch outside")
    run = wf.run(quiet=True, cpus=2)
    assert (run[met], run[empty]) == ([1, 0], None)


def test_a_function_that_returns_no_workflow_fails_with_the_reason(wf):
    node = wf.expand(list)
    run = wf.run(quiet=True)
    assert run.state(node) == "blocked"
    with pytest.raises(NodeError, match=r"must return a Workflow, and returned \[\]"):
        run[node]


def test_a_written_folder_expands_where_it_was_moved_to(wf, dag):
    mapped = wf.map(abs, wf.python(range, -2, 0))
    wf.python(lambda values: Path("got").write_text(str(values)), mapped, outputs="got")
    wf.write("here").parent.rename("there")
    dag("submit", "w.dag", "--transfer", "always", cwd="there")
    assert Path("there/got").read_text() == "[2, 1]"


def test_an_item_of_a_node_arrives_as_that_item(wf):
    table = wf.python(lambda: {"a": [1, 2, 3], "key": "a"}, name="table")
    picked = wf.python(lambda *got: got, table["a"][-1], [table["a"][:2]], table[table["key"]])
    assert wf.python(abs, table["a"][0], after=table["a"]).name == "abs_table_a_0"
    missing = wf.python(str, table["b"])
    run = wf.run(quiet=True)
    assert run[picked] == (3, [[1, 2]], [1, 2, 3])
    with pytest.raises(KeyError, match="b"):
        run[missing]
    with pytest.raises(TypeError, match="not iterable"):
        _first, _second = table


def test_another_key_is_another_argument():
    def pick(key):
        wf = Workflow("w")
        node = wf.python(str, wf.python(divmod, 7, 2)[key], name="pick")
        return wf.run(quiet=True)[node]

    assert [pick(0), pick(1)] == ["3", "1"]


def test_an_item_that_no_name_can_show_leaves_the_name_of_the_map_free(wf):
    items = [None, "", "/", (), [1]]
    node = wf.map(repr, items, name="shown")
    assert (node.name, wf.run(quiet=True)[node]) == ("shown", list(map(repr, items)))


def test_an_item_of_a_node_is_no_condition(wf):
    item = wf.python(dict)["converged"]
    with pytest.raises(InvalidInput, match="neither true nor false yet"):
        bool(item)
    wf.shell("true", after=item)
    wf.python(str, wf.python(list), after=item)
    assert len(wf.to_networkx().edges) == 3


def test_an_inner_file_is_not_read_by_a_node_that_does_not_wait():
    def inner(text):
        wf = Workflow("inner")
        wf.shell(f"echo {text} > x", outputs="x", name="make")
        return wf

    def run(text, reader=None):
        wf = Workflow("w")
        made = wf.expand(inner, text, name="e")
        if reader:
            wf.shell(
                "cat x > y", inputs="x", outputs="y", name="read", after=made if reader == "waits" else ()
            )
        return wf.run(quiet=True)

    assert run("old").ok
    for text in ("old", "new"):  # an expansion that is otherwise current, and one that is not
        refused = run(text, "at once")
        assert not refused.ok and '"read" reads x, which a node in here makes' in refused.stderr("e.expand")
    assert run("new", "waits").ok and Path("y").read_text() == "new\n"


def test_a_path_argument_waits_for_the_earlier_node_that_makes_it():
    wf = Workflow("w")
    wf.python(str, Path("out/x"), name="before")
    wf.shell("mkdir out; echo new > out/x", outputs="out", name="make")
    wf.python(Path.read_text, Path("out/x"), name="read")
    assert list(wf.to_networkx().edges) == [("make", "read")]
