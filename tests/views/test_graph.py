"""`dag graph`, and the folding and drawing behind it."""

import random
import shutil
import subprocess
from itertools import combinations
from xml.etree import ElementTree

import networkx
import pytest

from dagman.graph.folding import MOST_BOXES, fold
from dagman.graph.networkx import to_networkx
from dagman.graph.svg import draw_svg
from dagman.language.dag import read_dag
from tests.views.recorded import survey

ODD = '<b>&amp;"`é`\\N'
SMALL = f"JOB A j.sub\nJOB B j.sub\nJOB C j.sub\nJOB {ODD} j.sub\nPARENT A B CHILD C {ODD}\nWEAK PARENT A CHILD B C\n"
EDGES = {("A", "B"): True, ("A", "C"): False, ("B", "C"): False, ("A", ODD): False, ("B", ODD): False}


def graph_of(folder, text):
    (folder / "d.dag").write_text(text)
    return read_dag(["d.dag"], str(folder)).graph


def texts_in(svg):
    return [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]


def edges_of(graph):
    return {(tail, head): weak for tail, head, weak in graph.edges(data="weak")}


def test_networkx_and_graphml_have_every_edge(project):
    assert edges_of(to_networkx(graph_of(project.folder, SMALL))) == EDGES
    project.view("graph", "d.dag", "-o", "d.graphml")
    assert edges_of(networkx.read_graphml("d.graphml")) == EDGES


def test_names_stay_text(project):
    project.write("d.dag", SMALL)
    assert ODD in texts_in(project.view("graph", "d.dag", "--format", "svg"))
    assert '  n3("#60;b#62;#38;amp#59;#34;#96;é#96;#92;N")' in project.view(
        "graph", "d.dag", "--format", "mermaid"
    )


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_reads_the_dot(project):
    project.write("d.dag", SMALL)
    drawn = subprocess.check_output(["dot", "-Tsvg"], input=project.view("graph", "d.dag"), text=True)
    assert sorted(texts_in(drawn)) == sorted(["A", "B", "C", ODD])


def test_like_nodes_fold_and_show_their_states(project):
    survey(project.folder, 30)
    drawn = project.data("graph", "d.dag")
    boxes = {box["label"]: box["states"] for box in drawn["boxes"]}
    assert list(boxes) == ["index", "merge", "qc_report", "publish", "fetch_*", "align_*", "call_*"]
    assert (boxes["align_*"], boxes["merge"]) == ({"done": 29, "failed": 1}, {"blocked": 1})
    assert [(edge["parent"], edge["child"]) for edge in drawn["edges"] if edge["weak"]] == [(5, 2)]
    assert len(project.data("graph", "d.dag", "--no-fold")["boxes"]) == 94


def test_a_wide_parent_line_costs_its_ends_not_their_product(tmp_path):
    parents, children = ([f"{letter}{number}" for number in range(100)] for letter in "pc")
    text = "".join(f"JOB {name} j.sub\n" for name in parents + children)
    graph = graph_of(tmp_path, f"{text}PARENT {' '.join(parents)} CHILD {' '.join(children)}\n")
    assert len(fold(graph, most_boxes=None).edges) == 200
    assert fold(graph).edges == {(0, 1): False}


@pytest.mark.parametrize("seed", range(30))
def test_any_graph_folds_to_few_boxes_that_do_not_overlap(tmp_path, seed):
    chance = random.Random(seed)
    stems = ["".join(chance.choices("abcdefgh", k=6)) for _ in range(chance.choice([2, 9, 300]))]
    names = [f"{chance.choice(stems)}_{number}" for number in range(chance.choice([1, 12, 35, 300]))]
    lines = [f"JOB {name} {name if seed % 2 else 'j'}.sub" for name in chance.sample(names, len(names))]
    for cut in (chance.randrange(1, len(names)) for _ in names[1:]):
        sides = [
            " ".join(set(chance.choices(side, k=chance.randint(1, 5)))) for side in (names[:cut], names[cut:])
        ]
        lines.append("PARENT {} CHILD {}".format(*sides))
    graph = graph_of(tmp_path, "\n".join(lines))
    boxes = [box.nodes for box in fold(graph).boxes if box.nodes]
    assert len(boxes) <= MOST_BOXES
    assert sorted(node for nodes in boxes for node in nodes) == list(range(len(names)))
    cards = [group.find("{*}rect") for group in ElementTree.fromstring(draw_svg(graph)).findall("{*}g")]
    rectangles = [[float(card.get(key)) for key in ("x", "y", "width", "height")] for card in cards]
    for a, b in combinations(rectangles, 2):
        assert any(a[axis] + a[axis + 2] <= b[axis] or b[axis] + b[axis + 2] <= a[axis] for axis in (0, 1))


def test_it_writes_neither_an_unknown_format_nor_over_the_dag(project):
    project.write("d.dag", SMALL)
    assert ".svg" in project.view("graph", "d.dag", "-o", "d.png", exits=2)
    assert "the DAG file itself" in project.view("graph", "d.dag", "--format", "dot", "-o", "d.dag", exits=2)
    assert (project.folder / "d.dag").read_text() == SMALL
