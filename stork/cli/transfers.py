"""The commands that work on files: copy, move, sync, check and ls."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal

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

_NOT_ATTRIBUTES = {"source", "destination", "from_list", "wait", "yes", "dry_run", "queue", "as_json"}
_ATTRIBUTE_NAMES = {"recursive": "recursive_copy", "mirror": "mirrors"}
_NAMED_REMOTE = re.compile(
    r"(?!file:)([a-z][\w.-]*:[a-z_.][^/]*)", re.IGNORECASE
)  # remote:bucket, host:folder
_SUMS = {
    "copy": "to copy",
    "move": "to move",
    "skip": "to leave alone",
    "delete": "to delete",
    "fail": "would fail",
}


def copy(
    context: typer.Context,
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
    multi_thread_streams: flags.MultiThreadStreams = None,
    mirror: flags.Mirror = None,
    alt_protocols: flags.AltProtocols = None,
    max_retry: flags.MaxRetry = None,
    restart_in: flags.RestartIn = None,
    priority: flags.Priority = 0,
    reserve_id: flags.ReserveId = None,
    log: flags.Log = None,
    queue: flags.Folder = None,
    as_json: AsJson = False,
) -> None:
    """Queue the transfer of files, folders, or what * matches.

    It goes on in the background, through outages and after you log out. A remote folder ends in /.

    \b
      stork copy https://example.org/a.dat data/ --wait
      stork copy results/ sftp://archive/run7/ --verify-checksum
      stork copy 's3://bucket/raw/**/*.fq' raw/ --sync-only
      stork copy --from-list md5sums.txt https://example.org/pub/ data/
    """
    _carry_out("copy", **context.params)


def move(
    context: typer.Context,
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
    multi_thread_streams: flags.MultiThreadStreams = None,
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
    _carry_out("move", **context.params)


def sync(
    context: typer.Context,
    source: Annotated[str, Argument(metavar="SRC")],
    destination: Annotated[str, Argument(metavar="DEST")],
    wait: flags.Wait = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking.")] = False,
    dry_run: flags.DryRun = False,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    update: flags.Update = False,
    replace_newer: flags.ReplaceNewer = False,
    verify_checksum: flags.VerifyChecksum = False,
    inplace: flags.Inplace = False,
    bwlimit: flags.Bwlimit = None,
    multi_thread_streams: flags.MultiThreadStreams = None,
    max_retry: flags.MaxRetry = None,
    priority: flags.Priority = 0,
    log: flags.Log = None,
    queue: flags.Folder = None,
    as_json: AsJson = False,
) -> None:
    """Make the folder DEST the same as SRC, deleting what SRC lacks.

    It shows what it would delete, and asks. Nothing is deleted unless every file has arrived.
    To delete nothing, use "stork copy --sync-only".

    \b
      stork sync results/ s3://bucket/results/ --exclude '*.tmp'
    """
    _refuse_named_remotes([source, destination])
    attributes = _attributes(context.params)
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
    context: typer.Context,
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
    """Compare the contents of SRC and DEST.

    It names each file that differs or is missing, changes nothing, and exits 1 if they differ.

    \b
      stork check results/ sftp://archive/run7/
      stork check --from-list md5sums.txt data/
    """
    _carry_out("check", **context.params)


def ls(
    url: Annotated[str, Argument(metavar="URL")],
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    as_json: AsJson = False,
) -> None:
    """List the files in a folder and below it, or what * matches.

    \b
      stork ls s3://bucket/raw/ --include '*.fq'
    """
    _refuse_named_remotes([url])
    problems = 0
    with Queue() as opened, _failing_with_the_cause():
        files = opened.ls(url, include or (), exclude or ())
        if as_json:
            listed = list(files)
            print(json.dumps({"files": [file._asdict() for file in listed]}))
            files = iter([file for file in listed if file.error])
        for file in files:
            if file.error:
                problems += 1
                print(f"error: {file.error}", file=sys.stderr)
            else:
                print(f"{-1 if file.size is None else file.size:9} {printable(file.path)}")
    raise typer.Exit(FAILED if problems else 0)


def _refuse_named_remotes(ends: Iterable[str]) -> None:
    """As rclone and scp write them. Taken for a path, an upload would stay on this machine, and pass."""
    for end in ends:
        if (found := _NAMED_REMOTE.match(end)) and not os.path.lexists(found[1]):
            name = end.partition(":")[0]  # a password may follow
            hint = (
                "Write a URL, as in s3://bucket/path or sftp://host/~/path. For a local file, begin with ./"
            )
            raise InvalidInput(
                Problem(f'"{name}:" looks like a remote of rclone or scp, and is no URL', hint=hint)
            )


def _attributes(given: Mapping[str, Any]) -> dict[str, object]:
    """The attributes of a request, from a command's parameters, most of which bear their names."""
    return {
        _ATTRIBUTE_NAMES.get(name, name): list(value) if isinstance(value, tuple) else value
        for name, value in given.items()
        if name not in _NOT_ATTRIBUTES and value is not False and value != ()
    }


def _carry_out(action: Literal["copy", "move", "check"], ends: Sequence[str], **given: Any) -> None:
    _refuse_named_remotes(ends)
    attributes, from_list, as_json = _attributes(given), given["from_list"], given["as_json"]
    with Queue(given["queue"]) as opened:
        if action != "check" and given["dry_run"]:
            _preview(opened, action, list(ends), from_list, attributes, as_json)
        else:
            ids = opened.add(action, list(ends[:-1]), ends[-1], from_list, **attributes)
            has_secrets = _has_secrets([*ends, *(given.get("mirror") or ())])
            after_adding(opened, ids, given["wait"], as_json, has_secrets)


def _preview(
    queue: Queue,
    action: Literal["copy", "move", "sync"],
    ends: list[str],
    from_list: str | None,
    attributes: Mapping[str, object],
    as_json: bool,
) -> None:
    with _failing_with_the_cause():
        changes = list(queue.plan(action, ends[:-1], ends[-1], from_list, **attributes))
    counts = Counter(change.action for change in changes)
    if as_json:
        print(json.dumps({"changes": [change._asdict() for change in changes]}))
    else:
        for change in changes:
            subject = change.error or " -> ".join(filter(None, (change.source, change.destination)))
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
