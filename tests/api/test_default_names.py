"""A node's default name does not change when other nodes come, go or move."""

import shutil
from ast import literal_eval
from functools import partial
from pathlib import Path

import pytest

from dagman import InvalidInput, Workflow

FORMATS = Path(__file__).parents[1] / "formats"
BY_DATA = [
    lambda wf, n: wf.python(len, {"n": n}),
    lambda wf, n: wf.python(lambda: n),
    lambda wf, n: wf.python(partial(pow, n), 2),
    lambda wf, n: wf.shell("simulate", env={"SEED": n}),
]
BY_MEMORY = [
    lambda wf, n: wf.transfer(f"http://localhost/{n}/data", f"copy/{n}/data"),
    lambda wf, n: wf.python(sum, [wf.python(abs, n)]),
    lambda wf, n: wf.map(abs, [n]),
    lambda wf, n: wf.expand(Workflow, f"part{n}"),
    lambda wf, n: wf.shell("sort a " + ["|", ">", ">>", "<", ";"][n] + " b"),
    lambda wf, n: wf.shell("test", conda=f"python{n}"),
]


def names(add, points):
    wf = Workflow("w")
    return {n: add(wf, n).name for n in points}, wf


@pytest.mark.parametrize("add", BY_DATA)
def test_data_tells_nodes_apart_from_the_start(add):
    assert names(add, [2])[0].items() < names(add, [1, 2])[0].items() < names(add, [3, 2, 1])[0].items()


@pytest.mark.parametrize("add", BY_MEMORY)
def test_other_nodes_of_one_text_keep_the_names_that_they_were_written_with(add):
    first, wf = names(add, [1, 2, 3])
    wf.write(".")
    for points in ([3, 2, 1], [0, 1, 2, 3], [2], [4, 3, 1]):
        later, wf = names(add, points)
        wf.write(".")
        assert {n: name for n, name in later.items() if n in first}.items() <= first.items()


def test_an_edited_function_renames_none_of_its_calls():
    def named(function):
        return names(lambda wf, n: wf.python(function, [wf.python(abs, n)]), [1, 2])

    first, wf = named(lambda values: 1)
    wf.write(".")
    assert named(lambda values: 2)[0] == first


def test_a_folder_of_the_first_release_keeps_its_names_in_splices_too():
    Path("w.dag.run").mkdir()
    shutil.copy(FORMATS / "python-run-1" / "run" / "python", "w.dag.run")
    assert names(BY_DATA[3], [1, 2])[0] == {1: "simulate", 2: "simulate_39aaea80"}
    assert Workflow("part").python(len, {}).name == "len"


def test_stored_names_are_read_and_newer_ones_are_refused():
    Path("w.files").mkdir()
    stored = Path(shutil.copy(FORMATS / "python-names-1" / "names.json", "w.files"))
    assert names(BY_MEMORY[0], [2, 1])[0][1] == "transfer_data"
    stored.write_text(stored.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InvalidInput, match="has format 2"):
        names(BY_MEMORY[0], [1])


def test_a_call_that_was_alone_keeps_its_name_when_another_line_adds_a_twin_before_it(script):
    def names(*terms):
        lines = [f"names[{n}] = wf.python(sum, [wf.python(abs, {n})]).name" for n in terms]
        start = "from dagman import Workflow\nwf, names = Workflow('w'), {}"
        return literal_eval(script("\n".join([start, *lines, "wf.write('.')\nprint(names)"])))

    assert names(1) == {1: "sum"}
    assert names(2) == {2: "sum"}  # an edit, and no twin
    assert (both := names(3, 2))[2] == "sum"
    assert names(2, 3) == both
