"""What can be asked of one transfer, and what comes of it."""

import re
from typing import Literal, NamedTuple

from dagman.common.transfer_errors import PermanentError
from stork.protocols.driver import Info, Unsynced
from stork.transfer.links import LinkFacts

IfExists = Literal["replace", "skip", "fail"]

_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # by the number of digits


class CopyOptions(NamedTuple):
    """All fields are JSON values. Times are seconds."""

    # Bytes moved are always compared with the source's size. This also refuses a source that gives no
    # way to tell its end from a cut connection.
    verify_size: bool = False
    # Compare checksums of both ends before publishing. An end that cannot compute one is read again.
    verify_checksum: bool = False
    checksum: str | None = None  # what the content must be; see `parse_checksum`
    sync_only: bool = False  # leave alone a destination that is the same; see `Comparison`
    if_newer: Literal["fail", "keep", "replace"] = "fail"  # with `sync_only`, of one that differs
    is_move: bool = False  # the source is to be deleted, so it must not be the destination by another name
    in_place: bool = False  # write under the final name
    streams: int = 1  # the most connections for one large file
    if_exists: IfExists = "replace"  # "fail" spares a destination whose content is the source's
    stall_seconds: float = 120  # the longest silence
    trickle_seconds: float = 600  # the longest time in which to move `trickle_bytes`
    trickle_bytes: int = 64 << 10
    restart_in: float | None = None  # the longest attempt; the next one resumes
    # The most bytes between two calls of `progress`. One that sleeps must do so little and often, or a
    # server takes the pause for a dead client.
    step: int | None = None
    # Leave the sync and the rename of a small local file to `make_durable`, which does many at once.
    sync_in_groups: bool = False
    # The folder that keeps a local file which is replaced, and one for a file on another file system. See `back_up`.
    backups: tuple[str, ...] = ()
    # That of a workflow, which keeps the remote files that it did not make. See `Uploads`.
    uploads_folder: str = ""


class CopyResult(NamedTuple):
    size: int  # of the file now at the destination
    moved: int  # by this attempt
    skipped: bool = False  # the destination was there already, and was left alone
    unsynced: Unsynced | None = None  # see `make_durable`
    stamp: bytes | None = None  # with `sync_only`; see `Comparison`
    source_state: str | None = None  # with `is_move`, if the destination is now a copy; see `delete_source`
    source: Info | None = None  # as the server described the file that it sent
    link_facts: LinkFacts | None = (
        None  # if the source is a link, and any later change of it would show in them
    )


def parse_checksum(text: str) -> tuple[str, str]:
    """The algorithm and lower-case digits of `sha256:HEX`, or of bare digits; else PermanentError."""
    found = re.fullmatch(r"(?:([a-z0-9-]+)\s*[:=]\s*)?([0-9a-f]+)", text.strip().lower())
    algorithm = _ALGORITHMS.get(len(found[2])) if found else None
    if not found or not algorithm or (found[1] or algorithm).replace("-", "") != algorithm:
        raise PermanentError(
            f"{text[:140]!r} is not a checksum. Write md5:, sha1:, sha256: or sha512: and all of its digits."
        )
    return algorithm, found[2]
