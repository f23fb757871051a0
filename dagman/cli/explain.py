"""`dag why` and `dag logs`."""

import os
import sys
from typing import Annotated

import typer

from dagman.cli.common import print_json, print_lines
from dagman.common.command_line import AsJson
from dagman.common.problems import printable, without_passwords
from dagman.folder.layout import SUFFIX, RunFolder, shown
from dagman.journal.finding import find_run

FileAndNode = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE] [NODE]",
        help="The DAG file may be left out where only one has run. A node of a sub-DAG is OUTER/INNER.",
        show_default=False,
    ),
]


def why(words: FileAndNode = None, as_json: AsJson = False) -> None:
    """Tell why a node waits or failed, and what to do next.

    It also lists the node's attempts, in earlier runs too, and a shell line that repeats its job from today's
    submit file. With no node, it tells why the run ended or stands still.
    """
    from dagman.views.status import read_status
    from dagman.views.why.answer import why_lines, why_node, why_run

    file, node = _file_and_node(words or [])
    if file and os.path.isfile(file) and not RunFolder(os.path.abspath(file)).has_run():
        from dagman.loading.dags import Loader
        from dagman.settings import Options

        Loader(Options((file,)), os.getcwd()).root()  # a fault in it is why it has not run
    folder = find_run(file)
    summary = None if node else read_status(folder)
    answer = why_run(summary) if summary else why_node(folder, node)
    if as_json:
        print_json(answer)
    else:
        print_lines(map(printable, why_lines(answer, folder, summary)))


def logs(
    words: FileAndNode = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing, through its retries, until the node ends.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each line.")] = False,
) -> None:
    """Print what a node's jobs and scripts wrote in its latest attempt.

    A script's output shows once it has ended, and so does that of a job whose files come back only at its end.
    """
    import json

    from dagman.views.logs import Logs

    file, node = _file_and_node(words or [])
    if not node:
        raise typer.BadParameter("name a node.")
    log, heading = Logs(find_run(file), node), None
    for line in log.follow() if follow else log.lines():
        text = without_passwords(line.text)
        if as_json:
            print(json.dumps(line._replace(text=text)._asdict()), flush=follow)
        else:
            if heading != line[:2]:
                print(printable(f"==> {line.source}{f': {shown(line.file)}' if line.file else ''} <=="))
            print(printable(text), flush=follow)
        heading = line[:2]
    if heading is None:
        print(printable(log.why_empty()), file=sys.stderr)


def _file_and_node(words: list[str]) -> tuple[str | None, str]:
    if len(words) > 2:
        raise typer.BadParameter("name one DAG file and one node.")
    if len(words) == 2:
        return words[0], words[1]
    if words and (words[0].rstrip("/").endswith((".dag", SUFFIX)) or os.path.isdir(words[0] + SUFFIX)):
        return words[0], ""
    return None, "".join(words)
