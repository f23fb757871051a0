import random

import pytest

from dagman.common.problems import InvalidInput
from dagman.graph.analysis import shape_of
from dagman.graph.spec import Inline, Kind, Script, Tolerance, Variable
from dagman.language.dag import lines, read_marks

EVERYTHING = """\
# all kinds of line
JOB A "my job.sub" DIR "où ça"
NODE B b.sub NOOP
DATA C c.stork DONE
SUBDAG EXTERNAL D inner.dag
JOB E {
  executable = x
} DIR e
FINAL F f.sub
PARENT A B \\
  CHILD C D
WEAK PARENT D CHILD E
VARS A APPEND x="1 \\"2\\"" +Y = 'é'
SCRIPT DEFER 3 10 DEBUG log ALL PRE A pre.sh $NODE word
RETRY B 2 UNLESS-EXIT 7
ABORT-DAG-ON B 3 RETURN 0
TOLERANCE A 10% WAIT
CATEGORY ALL_NODES big
MAXJOBS big 4
PRIORITY E -5
"""


def edges(graph):
    return {
        (graph.names[parent], name) for node, name in enumerate(graph.names) for parent in graph.parents(node)
    }


def meaning(dag):
    graph = dag.graph
    sources = [each.text.split() if isinstance(each, Inline) else each for each in graph.sources]
    variables = [graph.variables(node) for node in range(len(graph.names))]
    return (
        graph.names,
        graph.specs,
        sources,
        variables,
        edges(graph),
        graph.weak_children,
        dag.category_limits,
    )


def test_every_kind_of_line(read):
    dag = read(EVERYTHING)
    graph = dag.graph
    a, b, c, d, e, f = graph.specs
    assert (graph.sources[0], a.folder) == ("my job.sub", "où ça")
    assert a.pre == Script("pre.sh", ("$NODE", "word"), 3, 10, "log", "ALL")
    assert a.tolerance == Tolerance(10, percent=True, fail_fast=False)
    assert (b.noop, b.retries, b.unless_exit, b.abort_on, b.abort_return) == (True, 2, 7, 3, 0)
    assert (c.kind, c.done, d.kind) == (Kind.DATA, True, Kind.SUBDAG)
    assert (graph.sources[4], e.folder, e.priority) == (Inline("  executable = x", "d.dag", 7), "e", -5)
    assert (e.category, f.category, dag.category_limits) == ("big", None, {"big": 4})
    assert graph.variables(0) == [Variable("x", '1 "2"', True), Variable("My.Y", "é", True)]
    assert edges(graph) == {("A", "C"), ("A", "D"), ("B", "C"), ("B", "D"), ("D", "E")}
    assert (graph.weak_children, graph.children(3)) == ({3: [4]}, [])
    assert graph.place(5).line == 9


@pytest.mark.parametrize(
    "saved",
    [
        EVERYTHING.replace("\n", "\r\n"),
        EVERYTHING.replace("\n", "\r"),
        "\ufeff" + EVERYTHING,
        EVERYTHING.replace("\n", " \t\n"),
        EVERYTHING.replace("\n", "\n\n").replace("\\\n\n", "\\\n"),
        EVERYTHING.rstrip(),
        EVERYTHING.replace("JOB ", "job\t").replace("CHILD ", "Child\t").replace("RETRY", "  retry"),
    ],
    ids=["crlf", "cr", "bom", "trailing blanks", "blank lines", "no last newline", "case and tabs"],
)
def test_a_file_as_people_save_it_means_the_same(read, saved):
    assert meaning(read(saved)) == meaning(read(EVERYTHING))


def test_blocks_may_end_anywhere(read, monkeypatch):
    whole = meaning(read(EVERYTHING))
    for size in range(1, 40):
        monkeypatch.setattr(lines, "_BLOCK", size)
        dag = read(EVERYTHING)
        assert (meaning(dag), dag.graph.place(5).line) == (whole, 9)


def test_like_nodes_share_their_settings_and_a_wide_join_is_cheap(read):
    layers = [[f"{layer}{number}" for number in range(300)] for layer in "ab"]
    text = "".join(f"JOB {name} j\nRETRY {name} 2\n" for layer in layers for name in layer)
    graph = read(f"{text}PARENT {' '.join(layers[0])} CHILD {' '.join(layers[1])}").graph
    assert (len(graph.samples), len(graph.tails)) == (1, 600)
    assert shape_of(graph) == (600, 90_000, 2, 300)


def test_a_chain_declared_backwards_needs_no_recursion(read):
    text = "".join(f"JOB n{number} j\nPARENT n{number + 1} CHILD n{number}\n" for number in range(5000))
    assert shape_of(read(text + "JOB n5000 j").graph) == (5001, 5000, 5001, 1)


def test_deep_splices_need_no_recursion(read):
    files = {f"s{level}": f"JOB n j\nSPLICE S s{level + 1}.dag\nPARENT n CHILD S" for level in range(1500)}
    assert shape_of(read("SPLICE S s0.dag", s1500="JOB n j", **files).graph).depth == 1501


@pytest.mark.parametrize("seed", range(30))
def test_the_last_line_wins_wherever_the_nodes_are_declared(read, seed):
    chance, names = random.Random(seed), list("abcde")
    commands = [(chance.choice([*names, "ALL_NODES"]), chance.randint(1, 3)) for _ in range(12)]
    text = [line for name, n in commands for line in (f"RETRY {name} {n}", f'VARS {name} v="{n}"')]
    for name in names:
        text.insert(chance.randint(0, len(text)), f"JOB {name} j")
    graph = read("\n".join(text)).graph
    for name in names:
        last = [0, *(n for target, n in commands if target in (name, "ALL_NODES"))][-1]
        assert graph.specs[graph.index[name]].retries == last
        assert ["0", *(each.value for each in graph.variables(graph.index[name]))][-1] == str(last)


@pytest.mark.parametrize("seed", range(10))
def test_mangled_files_are_read_or_refused_with_a_place(read, seed):
    chance = random.Random(seed)
    pieces = [
        *EVERYTHING.split(" "),
        "\n",
        '"',
        "\\\n",
        "{",
        "@=",
        "SPLICE",
        "INCLUDE",
        "d.dag",
        "-1",
        "\x1b",
        "+",
        "9" * 30,
    ]
    for _ in range(100):
        words = EVERYTHING.split(" ")
        for _ in range(chance.randint(1, 6)):
            at = chance.randrange(len(words))
            words[at : at + chance.randint(0, 2)] = chance.sample(pieces, chance.randint(0, 2))
        try:
            meaning(read(" ".join(words)))
        except InvalidInput as error:
            assert all(problem.place.line and problem.hint for problem in error.problems)
            assert "\x1b" not in str(error)


def test_rescue_files_hold_marks_and_nothing_else(tmp_path):
    path = tmp_path / "rescue"
    path.write_text("# comment\r\nDONE A\r\ndone\tB\r\nRETRY C 2 UNLESS-EXIT 3\r\n")
    assert read_marks(str(path)) == ({"A": 2, "B": 3}, {"C": 2})
    path.write_text("DONE A\nJOB B b.sub\n")
    with pytest.raises(InvalidInput, match=r"rescue:2:1: error: a rescue file holds only"):
        read_marks(str(path))
