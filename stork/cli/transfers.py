"""The commands that work on files: copy, move, sync, check and ls."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from dagman.common.command_line import AsJson
from dagman.common.problems import InvalidInput, Problem, printable
from dagman.common.transfer_errors import PermanentError, TransferError
from dagman.common.units import spell_size
from stork.cli import flags
from stork.cli.outcomes import FAILED, after_adding
from stork.queue import Queue
from stork.urls import Url

_SUMS = {
    "copy": "to copy",
    "move": "to move",
    "skip": "to leave alone",
    "delete": "to delete",
    "fail": "would fail",
}


def copy(
    ends: flags.Ends,
    wait: flags.Wait = False,
    dry_run: flags.DryRun = False,
    from_list: flags.FromList = None,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    recursive: flags.Recursive = False,
    sync_only: flags.SyncOnly = False,
    update: flags.Update = False,
    replace_newer: flags.ReplaceNewer = False,
    if_exists: flags.IfExists = "replace",
    verify_filesize: flags.VerifyFilesize = False,
    verify_checksum: flags.VerifyChecksum = False,
    checksum: flags.Checksum = None,
    inplace: flags.Inplace = False,
    bwlimit: flags.Bwlimit = None,
    streams: flags.Streams = None,
    mirror: Annotated[list[str] | None, Option(metavar="URL", help="Another source; repeatable.")] = None,
    alt_protocols: Annotated[str | None, Option(metavar="PAIRS", help='As "ftp-file, http-file".')] = None,
    max_retry: flags.MaxRetry = None,
    restart_in: Annotated[str | None, Option(metavar="TIME", help="The longest attempt.")] = None,
    priority: flags.Priority = 0,
    reserve_id: flags.ReserveId = None,
    log: flags.Log = None,
    queue: flags.Folder = None,
    as_json: AsJson = False,
) -> None:
    """Queue the transfer of files, folders, or what * matches.

    It goes on in the background, through outages and after you log out.

    \b
      stork copy https://example.org/a.dat data/ --wait
      stork copy results/ sftp://archive/run7/ --verify-checksum
      stork copy 's3://bucket/raw/**/*.fq' raw/ --sync-only
      stork copy --from-list md5sums.txt https://example.org/pub/ data/
    """
    attributes = {
        "include": include,
        "exclude": exclude,
        "recursive_copy": recursive or None,
        "sync_only": sync_only,
        "update": update,
        "replace_newer": replace_newer,
        "if_exists": if_exists,
        "verify_filesize": verify_filesize,
        "verify_checksum": verify_checksum,
        "checksum": checksum,
        "inplace": inplace,
        "bwlimit": bwlimit,
        "streams": streams,
        "mirrors": mirror,
        "alt_protocols": alt_protocols,
        "max_retry": max_retry,
        "restart_in": restart_in,
        "priority": priority,
        "reserve_id": reserve_id,
        "log": log,
    }
    with Queue(queue) as opened:
        if dry_run:
            _preview(opened, "copy", ends, from_list, attributes, as_json)
        else:
            ids = opened.add("copy", ends[:-1], ends[-1], from_list, **attributes)
            after_adding(opened, ids, wait, as_json, _has_secrets([*ends, *(mirror or [])]))


def move(
    ends: flags.Ends,
    wait: flags.Wait = False,
    dry_run: flags.DryRun = False,
    from_list: flags.FromList = None,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    recursive: flags.Recursive = False,
    sync_only: flags.SyncOnly = False,
    update: flags.Update = False,
    replace_newer: flags.ReplaceNewer = False,
    if_exists: flags.IfExists = "replace",
    verify_checksum: flags.VerifyChecksum = False,
    checksum: flags.Checksum = None,
    inplace: flags.Inplace = False,
    bwlimit: flags.Bwlimit = None,
    streams: flags.Streams = None,
    max_retry: flags.MaxRetry = None,
    priority: flags.Priority = 0,
    reserve_id: flags.ReserveId = None,
    log: flags.Log = None,
    queue: flags.Folder = None,
    as_json: AsJson = False,
) -> None:
    """As copy, and delete each source once its copy is verified.

    A source that changes meanwhile is kept. Folders stay, empty.

    \b
      stork move scratch/run7/ sftp://archive/run7/ --verify-checksum
    """
    attributes = {
        "include": include,
        "exclude": exclude,
        "recursive_copy": recursive or None,
        "sync_only": sync_only,
        "update": update,
        "replace_newer": replace_newer,
        "if_exists": if_exists,
        "verify_checksum": verify_checksum,
        "checksum": checksum,
        "inplace": inplace,
        "bwlimit": bwlimit,
        "streams": streams,
        "max_retry": max_retry,
        "priority": priority,
        "reserve_id": reserve_id,
        "log": log,
    }
    with Queue(queue) as opened:
        if dry_run:
            _preview(opened, "move", ends, from_list, attributes, as_json)
        else:
            ids = opened.add("move", ends[:-1], ends[-1], from_list, **attributes)
            after_adding(opened, ids, wait, as_json, _has_secrets(ends))


def sync(
    source: Annotated[str, Argument(metavar="SRC")],
    destination: Annotated[str, Argument(metavar="DEST")],
    wait: flags.Wait = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking.")] = False,
    dry_run: flags.DryRun = False,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    update: Annotated[bool, Option("--update", "-u", help="Keep the files that are newer at DEST.")] = False,
    replace_newer: Annotated[bool, Option("--replace-newer", help="Replace them if they differ.")] = False,
    verify_checksum: flags.VerifyChecksum = False,
    inplace: flags.Inplace = False,
    bwlimit: flags.Bwlimit = None,
    streams: flags.Streams = None,
    max_retry: flags.MaxRetry = None,
    priority: flags.Priority = 0,
    log: flags.Log = None,
    queue: flags.Folder = None,
    as_json: AsJson = False,
) -> None:
    """Make the folder DEST the same as SRC: copy what differs, and delete what SRC lacks.

    It shows what it would delete, and asks. Nothing is deleted unless every file has arrived.
    To delete nothing, use "stork copy --sync-only".

    \b
      stork sync results/ s3://bucket/results/ --exclude '*.tmp'
    """
    attributes = {
        "include": include,
        "exclude": exclude,
        "update": update,
        "replace_newer": replace_newer,
        "verify_checksum": verify_checksum,
        "inplace": inplace,
        "bwlimit": bwlimit,
        "streams": streams,
        "max_retry": max_retry,
        "priority": priority,
        "log": log,
    }
    with Queue(queue) as opened:
        if dry_run:
            _preview(opened, "sync", [source, destination], None, attributes, as_json)
            return
        approved = None
        if not yes:
            with _failing_with_the_cause():
                approved = opened.deletions(source, destination, **attributes)
            _ask_about(approved, destination)
        number = opened.sync(source, destination, approved, **attributes)
        after_adding(opened, [number], wait, as_json, _has_secrets([source, destination]))


def check(
    ends: flags.Ends,
    from_list: flags.FromList = None,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    one_way: Annotated[bool, Option("--one-way", help="DEST may have files that SRC lacks.")] = False,
    size_only: Annotated[bool, Option("--size-only", help="Compare sizes, and read no content.")] = False,
    wait: Annotated[bool, Option(help="Wait for the answer.")] = True,
    max_retry: flags.MaxRetry = None,
    priority: flags.Priority = 0,
    queue: flags.Folder = None,
    as_json: AsJson = False,
) -> None:
    """Compare the contents of SRC and DEST, and name each file that differs or is missing.

    It changes nothing, and exits 1 if they differ.

    \b
      stork check results/ sftp://archive/run7/
      stork check --from-list md5sums.txt data/
    """
    attributes = {
        "include": include,
        "exclude": exclude,
        "one_way": one_way,
        "size_only": size_only,
        "max_retry": max_retry,
        "priority": priority,
    }
    with Queue(queue) as opened:
        ids = opened.add("check", ends[:-1], ends[-1], from_list, **attributes)
        after_adding(opened, ids, wait, as_json, _has_secrets(ends))


def ls(
    url: Annotated[str, Argument(metavar="URL")],
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    as_json: AsJson = False,
) -> None:
    """List the size and path of each file in a folder and below it, or of what * matches.

    \b
      stork ls s3://bucket/raw/ --include '*.fq'
    """
    problems = 0
    with Queue() as opened, _failing_with_the_cause():
        files = opened.ls(url, include or (), exclude or ())
        if as_json:
            listed = list(files)
            print(json.dumps({"files": [file._asdict() for file in listed]}))
            files = iter([file for file in listed if file.problem])
        for file in files:
            if file.problem:
                problems += 1
                print(f"error: {file.problem}", file=sys.stderr)
            else:
                print(f"{-1 if file.size is None else file.size:9} {printable(file.path)}")
    raise typer.Exit(FAILED if problems else 0)


def _preview(
    queue: Queue,
    action: Literal["copy", "move", "sync"],
    ends: list[str],
    from_list: str | None,
    attributes: Mapping[str, object],
    as_json: bool,
) -> None:
    with _failing_with_the_cause():
        changes = list(queue.preview(action, ends[:-1], ends[-1], from_list, **attributes))
    counts = Counter(change.action for change in changes)
    if as_json:
        print(json.dumps({"changes": [change._asdict() for change in changes]}))
    else:
        for change in changes:
            subject = change.problem or " -> ".join(filter(None, (change.source, change.destination)))
            if change.action != "skip":
                print(printable(f"{change.action:<6} {subject}"))
        size = sum(change.size or 0 for change in changes if change.action in ("copy", "move"))
        sums = ", ".join(f"{counts[name]} {words}" for name, words in _SUMS.items() if counts[name])
        print(f"Dry run: {sums or 'no files'}" + (f" ({spell_size(size)} to send)" if size else ""))
    raise typer.Exit(FAILED if counts["fail"] else 0)


def _ask_about(deletions: list[str], destination: str) -> None:
    if not deletions:
        return
    print(*(printable(f"delete {path}") for path in deletions), sep="\n", file=sys.stderr)
    question = f"Delete these {len(deletions)} from {Url.parse(destination)}? [y/N] "
    print(printable(question), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer.endswith("\n") and sys.stdin.isatty()):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        hint = 'Add --yes to delete them without a question, or use "stork copy --sync-only" to keep them.'
        raise InvalidInput(Problem("nothing was copied or deleted", hint=hint))


@contextmanager
def _failing_with_the_cause() -> Iterator[None]:
    try:
        yield
    except TransferError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(FAILED) from None


def _has_secrets(texts: Iterable[str]) -> bool:
    with suppress(PermanentError):
        return any(not url.is_local and url.text != str(url) for url in map(Url.parse, texts))
    return True
