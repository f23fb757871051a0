"""The manager's work on a run's spool, done on the host that submits. See `batch/spool.py` for the layout.

Arguments and results are fit for JSON, and each function may be called twice for one purpose, since a call over a
login can lose its answer. `top` is the spool's folder.
"""

from __future__ import annotations

import base64
import io
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..files.scratch import end_of_file, last_lines, remove_tree
from ..protocol import NewerRecords
from ..reports import from_message, to_message
from ..system import disks
from . import single

_RECORD_KINDS = ("start", "result", "started", "waiting", "progress", "checkpointed", "chirped", "cancel")


def install_worker(folder: str, packed: str) -> None:
    """A copy, so that an upgrade does not reach queued jobs; unpacked, so that Python compiles it once."""
    if not os.path.exists(folder):
        zipfile.ZipFile(io.BytesIO(base64.b64decode(packed))).extractall(f"{folder}.part")
        disks.sync([os.path.dirname(folder)], local_disks=False)
        os.rename(f"{folder}.part", folder)


def write_batch(top: str, name: str, texts: Mapping[str, str], listing: str) -> None:
    """`texts` has the files by their endings. The listing comes last, once they are on the disk."""
    stem = f"{top}/batches/{name}"
    if os.path.exists(f"{stem}.json"):
        return
    try:
        for folder in ("records", "batches"):
            os.makedirs(f"{top}/{folder}", exist_ok=True)
        for ending, text in {**texts, "part": listing}.items():
            _write(f"{stem}.{ending}", text)
        disks.sync([f"{top}/batches"], local_disks=False)
        os.rename(f"{stem}.part", f"{stem}.json")
        disks.sync_name(f"{stem}.json")
    except OSError:
        for ending in ("json", "part", *texts):
            _remove(f"{stem}.{ending}")
        raise


def read_listings(top: str) -> list[tuple[str, int, str | None]]:
    """Each batch's path, its user, and its listing, unless that user keeps it from us."""
    listings: list[tuple[str, int, str | None]] = []
    with suppress(FileNotFoundError):
        for path in [each for each in Path(top, "batches").iterdir() if each.suffix == ".json"]:
            text = None
            with suppress(PermissionError):
                text = os.fsdecode(path.read_bytes())
            listings.append((str(path), path.stat().st_uid, text))
    return listings


def record_names(top: str, afresh: bool) -> list[str]:
    """Listing a folder makes most NFS clients look at it afresh, and changing it makes all of them."""
    if afresh:
        with suppress(OSError):
            Path(top, "records", "nudge").touch()
            Path(top, "records", "nudge").unlink()
    try:
        return os.listdir(f"{top}/records")
    except FileNotFoundError:
        return []


def read_records(top: str, wanted: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    """The records of these kinds for each tag, where `result` stands for the start too. Or else why not."""
    folder = f"{top}/records"
    found: dict[str, dict[str, Any]] = {}
    for tag, kinds in wanted.items():
        try:
            reports = single.read_reports(folder, tag) if "result" in kinds else []
            latest = [single.read_latest(folder, tag, kind) for kind in kinds if kind != "result"]
            found[tag] = {
                "reports": [to_message(report) for report in reports],
                "latest": [to_message(report) for report in latest if report],
                "evidence": single.read_evidence(folder, tag) if len(reports) > 1 else (),
            }
        except OSError as error:
            found[tag] = {"error": error.strerror}
        except NewerRecords as error:
            found[tag] = {"newer": error.args}
    return found


def rule_out(top: str, messages: Sequence[Sequence[Any]]) -> list[bool]:
    """Leave each of these last reports as the start record of its launch. False where it has another."""
    folder = f"{top}/records"
    os.makedirs(folder, exist_ok=True)
    reports = map(from_message, messages)
    return [
        single.claim(folder, each.tag, each) or single.read_reports(folder, each.tag) == [each]
        for each in reports
    ]


def note_cancels(top: str, tags: Sequence[str]) -> None:
    """Without its note, a job that we have cancelled would pass for one that the user has."""
    with suppress(OSError):
        for tag in tags:
            Path(top, "records", f"{tag}.cancel").touch()
        disks.sync([f"{top}/records"], local_disks=False)


def read_log(path: str) -> str:
    return last_lines(end_of_file(path))


def forget(top: str, launches: Sequence[Sequence[str]], batches: Sequence[str]) -> None:
    """Each launch is given by its tag, and the name of its files without their ending."""
    for tag, stem in launches:
        # The task goes first: a job that starts late looks for it again once it has made its start record.
        if _remove(f"{top}/batches/{stem}.task"):
            for kind in _RECORD_KINDS:
                _remove(f"{top}/records/{tag}.{kind}")
        _remove(f"{top}/batches/{stem}.log")
    for name in batches:
        _remove(f"{top}/batches/{name}.sh")
        _remove(f"{top}/batches/{name}.json")


def remove(top: str) -> None:
    remove_tree(f"{top}/batches")
    remove_tree(top)
    for folder in (Path(top).with_name("checkpoints"), Path(top).parent):
        with suppress(OSError):
            folder.rmdir()


def _write(path: str, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(os.fsencode(text))


def _remove(path: str) -> bool:
    try:
        Path(path).unlink(missing_ok=True)
    except OSError:
        return False
    return True
