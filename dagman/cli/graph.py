"""`dag graph`."""

import os
import sys
from typing import Annotated, Literal

import typer

from dagman.cli.common import write_result
from dagman.common.command_line import AsJson
from dagman.common.problems import DagmanError

_BY_SUFFIX = {
    ".dot": "dot",
    ".gv": "dot",
    ".mmd": "mermaid",
    ".graphml": "graphml",
    ".svg": "svg",
    ".json": "json",
}
_MOST_IN_A_PICTURE = 5000


def graph(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="DAG files.", show_default=False)],
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help=f"Write here. Its ending tells the format: {', '.join(_BY_SUFFIX)}.",
        ),
    ] = None,
    form: Annotated[
        Literal["dot", "mermaid", "graphml", "svg"] | None, typer.Option("--format", help="Default: dot.")
    ] = None,
    folding: Annotated[
        bool | None,
        typer.Option(
            "--fold/--no-fold", help="Past 40 nodes, like ones share a box. Default: all but GraphML."
        ),
    ] = None,
    use_dag_dir: Annotated[
        bool, typer.Option("-usedagdir", help="Read each DAG from its own folder.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Draw a DAG, with its nodes' states if it has run. The SVG picture needs no Graphviz.

    Nodes are alike if their names differ only in numbers. A dashed edge is WEAK, a loop means that the nodes of
    a box wait for each other, and a dot joins the ends of a wide PARENT line.

    \b
      dag graph survey.dag -o survey.svg
      dag graph survey.dag | dot -Tpdf -o survey.pdf
    """
    from dagman.graph.folding import MOST_BOXES, fold
    from dagman.graph.formats import WRITERS
    from dagman.loading.root_files import read_root
    from dagman.views.states import node_states

    by_name = _BY_SUFFIX.get(os.path.splitext(output)[1].lower()) if output else "dot"
    chosen = "json" if as_json else form or by_name
    if chosen is None:
        raise typer.BadParameter(f"end the name with one of {', '.join(_BY_SUFFIX)}, or give --format.")
    dag = read_root(files, os.getcwd(), use_dag_dir=use_dag_dir, run_programs=False)
    folding = chosen != "graphml" if folding is None else folding
    if chosen == "svg" and not folding and len(dag.graph.names) > _MOST_IN_A_PICTURE:
        raise DagmanError(
            f"error: a picture holds at most {_MOST_IN_A_PICTURE:,} boxes. Leave out --no-fold."
        )
    text = WRITERS[chosen](fold(dag.graph, node_states(dag), MOST_BOXES if folding else None))
    if output:
        write_result(output, text, dag.files)
    else:
        sys.stdout.write(text)
