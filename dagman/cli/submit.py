"""`dag submit`."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from dagman.cli.options import (
    BackendName,
    Cpus,
    IgnoreRequirements,
    Memory,
    TransferMode,
    Words,
    request_from,
)
from dagman.common.units import MIB, parse_size
from dagman.folder.layout import RunFolder

if TYPE_CHECKING:
    from dagman.settings import Options

_WHAT, _WHEN = "What runs", "When nodes start"  # headings in the help
EPILOG = """\b
condor_submit_dag's flags work in its own spelling. The common ones:
  -maxjobs N, -maxidle N, -maxpre N, -maxpost N    limits
  -force                  start over, and set rescue files aside
  -DoRescueFrom N, -AutoRescue 0, -load_save FILE  where to start from
  -priority N, -config FILE, -import_env, -usedagdir
"""


def submit(
    words: Words,
    backend: BackendName = None,
    detach: Annotated[
        bool, Option("--detach", help='Run in the background; "dag wait" comes back to it.')
    ] = False,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run",
            help="Or -n. Start nothing: show what would run, why, and how long it would take. "
            "With -force, for the whole DAG.",
        ),
    ] = False,
    as_json: Annotated[bool, Option("--json", help="With --dry-run: print JSON.")] = False,
    notify: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="A shell line to call when the run ends or needs attention. It gets $DAG_FILE, $DAG_EVENT and "
            "$DAG_MESSAGE.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="NODES",
            help="Run only these, and what they need: names, patterns or output files, with commas. Repeatable.",
            rich_help_panel=_WHAT,
        ),
    ] = None,
    redo_changed: Annotated[
        bool,
        Option(
            "--redo-changed",
            help="Run finished nodes that have changed again, without asking.",
            rich_help_panel=_WHAT,
        ),
    ] = False,
    keep_finished: Annotated[
        bool,
        Option(
            "--keep-finished",
            help="Take finished nodes as they are, changed or not. They count as current from then on.",
            rich_help_panel=_WHAT,
        ),
    ] = False,
    forget_flags: Annotated[
        bool,
        Option(
            "--forget-flags",
            help="Go on without the backend and flags of the last run.",
            rich_help_panel=_WHAT,
        ),
    ] = False,
    cpus: Cpus = None,
    memory: Memory = None,
    transfer: TransferMode = None,
    ignore_requirements: IgnoreRequirements = False,
    max_disk: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Keep temporary files and the outputs of running nodes within this, such as 500G.",
            rich_help_panel=_WHEN,
        ),
    ] = None,
    order: Annotated[
        Literal["breadth-first", "depth-first", "critical-path"] | None,
        Option(
            metavar="ORDER",
            help="Which of the ready nodes of equal priority start first: breadth-first (the default), depth-first, "
            "or critical-path for those with the longest work behind them.",
            rich_help_panel=_WHEN,
        ),
    ] = None,
    starts_per_second: Annotated[
        float | None,
        Option(min=0, metavar="N", help="Start at most N nodes a second.", rich_help_panel=_WHEN),
    ] = None,
    retry_delay: Annotated[
        float | None,
        Option(
            min=0,
            metavar="SECONDS",
            help="Wait this long before a node's first retry, and twice as long each time, up to an hour.",
            rich_help_panel=_WHEN,
        ),
    ] = None,
) -> None:
    """Run a DAG, go on after a failure, or bring it up to date.

    Going on, after a crash too, keeps the backend and flags of the run before, unless others are given.
    Exits with 0 if the DAG succeeds, with the code of an ABORT-DAG-ON, or else with 1, also if nothing is left to run.
    Ctrl-C removes the jobs and writes a rescue file.

    \b
      dag submit survey.dag     # run it here, or go on with it
      dag submit job.sub n=5    # the jobs of one submit file
      dag submit -maxjobs 50 --backend slurm --detach survey.dag
    """
    overrides = {"order": order, "starts_per_second": starts_per_second, "retry_delay": retry_delay}
    try:
        overrides["max_disk"] = None if max_disk is None else parse_size(max_disk, MIB)
    except ValueError as wanted:
        raise typer.BadParameter(f"--max-disk {wanted}.") from None
    if redo_changed and keep_finished:
        raise typer.BadParameter("give --redo-changed or --keep-finished, not both.")
    fields = {
        "changed": "redo" if redo_changed else "keep" if keep_finished else None,
        "backend": backend,
        "transfer": transfer,
        "ignore_requirements": ignore_requirements,
        "notify": notify,
        "forget_flags": forget_flags,
        "only": tuple(only or ()),
    }
    request = request_from(words, cpus, memory, overrides, **fields)
    if dry_run:
        from dagman.cli.forecast import show_forecast

        raise typer.Exit(show_forecast(_as_it_would_run(request.options), as_json))
    if as_json:
        raise typer.BadParameter('--json goes with --dry-run. For a run, use "dag status --json".')
    if request.no_submit:
        from dagman.cli.check import report_on

        raise typer.Exit(report_on(_as_it_would_run(request.options), as_json=False))
    from dagman.cli.running import run_from_terminal, say_where_to_look

    raise typer.Exit(run_from_terminal(request.options, say_where_to_look if detach else None))


def _as_it_would_run(options: "Options") -> "Options":
    from dagman.journal.file import survey
    from dagman.recovery.kept_flags import with_kept_flags

    last = survey(RunFolder(os.path.abspath(options.files[0])).journal).last_run
    return with_kept_flags(options, os.getcwd(), last, lambda message: print(message, file=sys.stderr))
