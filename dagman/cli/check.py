"""`dag check`."""

import sys
from typing import TYPE_CHECKING

import typer

from dagman.cli.common import print_json
from dagman.cli.options import (
    BackendName,
    Cpus,
    IgnoreRequirements,
    Memory,
    TransferMode,
    Words,
    request_from,
)
from dagman.common.command_line import AsJson
from dagman.common.problems import printable

if TYPE_CHECKING:
    from dagman.settings import Options


def check(
    words: Words,
    backend: BackendName = None,
    cpus: Cpus = None,
    memory: Memory = None,
    transfer: TransferMode = None,
    ignore_requirements: IgnoreRequirements = False,
    as_json: AsJson = False,
) -> None:
    """List every error in a DAG and its submit files. Runs nothing.

    It also tells the DAG's size and shape, and takes condor_submit_dag's flags.
    Exits with 1 if there is an error; warnings alone give 0.
    """
    fields = {"backend": backend, "transfer": transfer, "ignore_requirements": ignore_requirements}
    raise typer.Exit(report_on(request_from(words, cpus, memory, {}, **fields).options, as_json))


def report_on(options: "Options", as_json: bool) -> int:
    import os

    from dagman.loading.check import check_dag
    from dagman.views.check import check_report, check_verdict, rule_lines

    checked = check_dag(options, os.getcwd())
    report = check_report(checked)
    if as_json:
        print_json(report)
    else:
        for problem in checked.problems:
            print(problem, file=sys.stderr)
        for line in rule_lines(report):
            print(printable(line))
        print(printable(f"{' '.join(options.files)}: {check_verdict(report)}"))
    return int(not report["ok"])
