"""The commands that steer a run."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from dagman.cli.common import RunFile, print_json, print_lines
from dagman.common.command_line import AsJson
from dagman.common.problems import DagmanError, InvalidInput, printable
from dagman.folder.layout import RunFolder, typed
from dagman.journal.finding import find_run

if TYPE_CHECKING:
    from dagman.journal.summary import RunSummary, Unconfirmed
    from dagman.run.steering.inbox import Command, Reply

_NAMES_SHOWN = 20
_BUSY_SECONDS = 120
_HOLD_SECONDS = 10
_LOOK_SECONDS = 1.0

FileAndNodes = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE] [NODES]...",
        help="The DAG file, then names or patterns such as 'align_*'. A node of a sub-DAG is OUTER/INNER.",
        show_default=False,
    ),
]
InCategory = Annotated[
    str | None, typer.Option("--category", metavar="NAME", help="Only nodes of this category.")
]
InState = Annotated[
    str | None,
    typer.Option("--state", metavar="STATE", help='Only nodes in this state, as "dag status" names it.'),
]
HeldFor = Annotated[
    str | None,
    typer.Option("--reason", metavar="TEXT", help="Only nodes held with this code, or for these words."),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", "-n", help="Show which nodes it would touch, and change nothing.")
]


def stop(
    file: RunFile = None,
    drain: Annotated[bool, typer.Option("--drain", help="Let the jobs that run finish first.")] = False,
    skip_final: Annotated[
        bool, typer.Option("--skip-final", help="Do not run the FINAL node, or end it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """End a run: remove its jobs and write a rescue file. Waits for the end, unless it drains.

    If jobs cannot be stopped for a minute, it names them and exits with 1. A live manager keeps trying.
    """
    from dagman.folder.lock import holder_of
    from dagman.run.steering.inbox import Command
    from dagman.views.status import next_step, read_status
    from dagman.views.unconfirmed import ConfirmationWatch, unconfirmed_lines

    folder, watch = find_run(file), ConfirmationWatch()

    def keeps_waiting(summary: "RunSummary") -> bool:
        for line in watch.news(summary["unconfirmed"]):
            print(line, file=sys.stderr)
        return not watch.is_stuck

    holder = holder_of(folder)
    reply = _send(folder, Command("kill" if skip_final else "drain" if drain else "stop"), keeps_waiting)
    if not as_json:
        _tell(reply, as_json)
        sys.stdout.flush()
    waits = skip_final or not drain
    look_at = time.monotonic() + _LOOK_SECONDS
    while waits and holder and holder_of(folder) == holder:
        time.sleep(0.05)
        if time.monotonic() >= look_at:
            if not keeps_waiting(read_status(folder)):
                break
            look_at = time.monotonic() + _LOOK_SECONDS
    summary = _unless_ended(folder) if waits else None
    unconfirmed = summary["unconfirmed"] if summary else []
    if as_json:
        _tell(reply, as_json, unconfirmed=unconfirmed)
    if summary and (unconfirmed or holder):
        step = (
            next_step(summary)
            or f'Its manager keeps trying: "dag wait {typed(folder.dag_file)}" waits for the end.'
        )
        raise DagmanError("\n".join(["error: the run has not ended.", *unconfirmed_lines(unconfirmed), step]))


def pause(file: RunFile = None, as_json: AsJson = False) -> None:
    """Start nothing new. Jobs that run are left alone."""
    from dagman.run.steering.inbox import Command

    _tell(_send(find_run(file), Command("pause")), as_json)


def resume(file: RunFile = None, as_json: AsJson = False) -> None:
    """Go on after a pause. To go on with a run that has ended, use "dag submit"."""
    from dagman.run.steering.inbox import Command

    _tell(_send(find_run(file), Command("resume")), as_json)


def throttle(
    file: RunFile = None,
    maxjobs: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Nodes with jobs at one time; 0 for no limit.")
    ] = None,
    category: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=N", help="A category's limit; 0 starts none. That of a sub-DAG is OUTER/NAME."
        ),
    ] = None,
    subdag: Annotated[
        str | None, typer.Option(metavar="NODE", help="Set the --maxjobs of this running sub-DAG instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change the limits of a live run. Lowering one removes no job."""
    from dagman.run.steering.inbox import Command, Selection

    if subdag and (maxjobs is None or category):
        raise typer.BadParameter("--subdag goes with --maxjobs alone. A sub-DAG's category is NODE/NAME.")
    if any("=" not in each for each in category or ()):
        raise typer.BadParameter("--category takes NAME=N.")
    limits = {name: limit for name, _, limit in (each.rpartition("=") for each in category or ())}
    command = Command("throttle", Selection([subdag] if subdag else []), limits, maxjobs)
    _tell(_send(find_run(file), command), as_json)


def hold(
    words: FileAndNodes = None,
    category: InCategory = None,
    state: InState = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Keep nodes from starting. A job of theirs that runs is stopped, and starts again when released.

    Waits up to ten seconds for those jobs to stop, and names any that may still run.
    """
    folder, command = _about_nodes("hold", words, category, state, None, dry_run)
    reply = _send(folder, command)
    unconfirmed = [] if dry_run else _await_holds(folder, set(reply.nodes))
    if unconfirmed:
        reply = reply._replace(
            message=reply.message.replace(" held.", " to be held." if reply.nodes else " added.", 1)
        )
    _tell(reply, as_json, dry_run, unconfirmed)


def release(
    words: FileAndNodes = None,
    category: InCategory = None,
    state: InState = None,
    reason: HeldFor = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Let held nodes go on.

    It first reloads their DAG, so you can mend a file and release them. With no nodes, it only reads dagman.toml.
    """
    _tell(_send(*_about_nodes("release", words, category, state, reason, dry_run)), as_json, dry_run)


def edit(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[FILE] [NODES]... NAME=VALUE...",
            help="As for hold, then the changes.",
            show_default=False,
        ),
    ],
    category: InCategory = None,
    state: InState = None,
    reason: HeldFor = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Change the submit commands, priority or retries of nodes.

    The change lasts for the rest of this run.

    \b
    Examples:
      dag edit survey.dag --reason memory request_memory=8G
      dag edit survey.dag 'align_*' priority=10 retry=3
    """
    changes = {
        name.strip(): value for name, _, value in (word.partition("=") for word in words if "=" in word)
    }
    folder, command = _about_nodes(
        "edit", [word for word in words if "=" not in word], category, state, reason, dry_run
    )
    _tell(_send(folder, command._replace(settings=changes)), as_json, dry_run)


def rerun(
    words: FileAndNodes = None,
    category: InCategory = None,
    state: InState = None,
    dry_run: DryRun = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask before results are discarded.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run nodes again, with all their descendants. With no nodes named, those that failed."""
    folder, command = _about_nodes("rerun", words, category, state, None, dry_run)
    if not any(command.selection):
        command = command._replace(selection=command.selection._replace(state="failed"))
    if not (yes or dry_run) and (preview := _send(folder, command._replace(dry_run=True))).discards:
        _tell(preview, as_json, dry_run=True)
        question = f"This discards the results or running jobs of {preview.discards} of them."
        if not sys.stdin.isatty():
            raise DagmanError(f"error: nothing was changed. {question} Add --yes to go ahead.")
        typer.confirm(f"{question} Go ahead?", abort=True, err=True)
    _tell(_send(folder, command), as_json, dry_run)


def reload(file: RunFile = None, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Make a live run take up its edited files.

    New nodes, edges, VARS and limits count at once. No running job is disturbed, and nodes that are done stay done.
    "dag rerun" runs those again.
    """
    from dagman.run.steering.inbox import Command

    _tell(_send(find_run(file), Command("reload", dry_run=dry_run)), as_json, dry_run)


def _about_nodes(
    verb: Literal["hold", "release", "edit", "rerun"],
    words: list[str] | None,
    category: str | None,
    state: str | None,
    reason: str | None,
    dry_run: bool,
) -> "tuple[RunFolder, Command]":
    from dagman.run.steering.inbox import Command, Selection

    first, *rest = words or [""]
    names_file = os.path.isdir(f"{first}.run") or first.endswith(".dag")
    folder, patterns = (find_run(first), rest) if names_file else (find_run(None), words or [])
    return folder, Command(verb, Selection(patterns, category, state, reason), dry_run=dry_run)


def _unless_ended(folder: RunFolder) -> "RunSummary | None":
    """The status of a run that was told to stop, or None if it has ended."""
    from dagman.journal.file import survey
    from dagman.views.status import read_status

    run = survey(folder.journal).last_run
    with suppress(InvalidInput):  # a damaged journal, which the reply has told of
        if run and not run.ended and (summary := read_status(folder))["state"] in ("stopping", "dead"):
            return summary
    return None


def _await_holds(folder: RunFolder, nodes: set[str]) -> "list[Unconfirmed]":
    """The jobs whose hold is not confirmed, after a short wait for those of these nodes."""
    from dagman.views.status import read_fresh_status, read_status

    deadline = time.monotonic() + _HOLD_SECONDS
    summary = read_fresh_status(folder)
    while (
        summary["state"] != "dead"
        and any(job["node"] in nodes for job in summary["unconfirmed"])
        and time.monotonic() < deadline
    ):
        time.sleep(0.1)
        summary = read_status(folder)
    return [job for job in summary["unconfirmed"] if job["order"] == "hold" or job["node"] in nodes]


def _send(
    folder: RunFolder, command: "Command", keeps_waiting: "Callable[[RunSummary], bool]" = lambda _: True
) -> "Reply":
    from dagman.folder.lock import Busy, holder_of
    from dagman.run.steering.inbox import ask

    deadline = time.monotonic() + _BUSY_SECONDS
    while (reply := ask(folder, command) if holder_of(folder) else None) is None:
        from dagman.run.unattended import steer_unattended

        try:
            reply = steer_unattended(folder, command, keeps_waiting)
            break
        except Busy:  # another command, or a new manager, was quicker
            if time.monotonic() > deadline:
                raise
    reply = reply._replace(message=reply.message.replace("{file}", typed(folder.dag_file)))
    if reply.error:
        raise DagmanError(f"error: {printable(reply.message)}")
    return reply


def _tell(
    reply: "Reply", as_json: bool, dry_run: bool = False, unconfirmed: "Sequence[Unconfirmed]" = ()
) -> None:
    if as_json:
        print_json(
            {"message": reply.message, "nodes": reply.nodes, "dry_run": dry_run, "unconfirmed": unconfirmed}
        )
        return
    names = reply.nodes if dry_run else reply.nodes[:_NAMES_SHOWN]
    more = [f"  and {len(reply.nodes) - len(names)} more"] if len(names) < len(reply.nodes) else []
    message = f"Nothing is changed yet. It would say: {reply.message}" if dry_run else reply.message
    print_lines([printable(message), *(f"  {printable(name)}" for name in names), *more])
    if unconfirmed:
        from dagman.views.unconfirmed import unconfirmed_lines

        print_lines(unconfirmed_lines(unconfirmed))
