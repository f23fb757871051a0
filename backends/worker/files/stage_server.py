"""The host's end of staging. Each launch has a stage here, a folder named by its tag.

The manager asks in lines of JSON, and each answer is a file set of `file_stream`:

    ["put", TAG, CACHE, CACHE_BYTES]             and sends a file set; the answer is empty. The last two are
                                                 those of `Config`, and may be left out
    ["get", TAG, {NAME: OFFSET}, GENERATION]     the answer is what is there of these names, and a checkpoint
                                                 that is newer than GENERATION, unless that is null
    ["drop", [TAG, ...]]                         the answer is empty
"""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from typing import Iterable

from ..system.disks import write_all
from .cache import HostCache
from .file_stream import CHECKPOINTS, StreamEnded, Wire, newest_generation, receive, send
from .scratch import remove_tree

_LINKS = "cache"  # no tag is spelled like this
_LINKED_SECONDS = 30  # after the last job that used it


def keep_only(root: str, tags: Iterable[str]) -> None:
    if os.path.isdir(root):
        _drop(root, set(os.listdir(root)) - {*tags, _LINKS})


def serve(root: str) -> None:
    """Answer the manager on stdin and stdout, until it lets go."""
    os.umask(0o077)  # for folders; each file gets the mode of its source
    wire = Wire(lambda size: os.read(0, size), lambda data: write_all(1, data))
    with suppress(StreamEnded):
        while True:
            kind, subject, *details = wire.hear()
            try:
                if kind == "put":
                    remove_tree(os.path.join(root, subject))
                    receive(
                        wire, os.path.join(root, subject), os.path.join(root, _LINKS), HostCache(*details)
                    )
                elif kind == "get":
                    _give(wire, os.path.join(root, subject), *details)
                else:
                    _drop(root, subject)
                wire.say("end")
            except OSError as error:
                wire.say("end", error.errno, error.strerror, error.filename)


def _give(wire: Wire, stage: str, offsets: dict[str, int], generation: int | None) -> None:
    os.stat(stage)
    newest = newest_generation(f"{stage}/{CHECKPOINTS}")
    if generation is not None and newest > generation:
        # The job goes on, and removes this checkpoint once it has the next.
        name, frozen = f"{CHECKPOINTS}/{newest}", f"{stage}/frozen-{os.getpid()}"
        try:
            shutil.copytree(f"{stage}/{name}", frozen, copy_function=_link_or_copy)
            is_whole = newest_generation(f"{stage}/{CHECKPOINTS}") == newest
        except OSError:
            is_whole = False
        try:
            if is_whole:
                send(wire, frozen, name)
        finally:
            remove_tree(frozen)
    for name, offset in offsets.items():
        if os.path.exists(f"{stage}/{name}"):
            send(wire, f"{stage}/{name}", name, offset)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def _drop(root: str, tags: Iterable[str]) -> None:
    for tag in tags:
        remove_tree(os.path.join(root, tag))
    with suppress(FileNotFoundError):
        for entry in list(os.scandir(os.path.join(root, _LINKS))):
            status = entry.stat()  # removing a link to it sets its ctime
            if status.st_nlink == 1 and time.time() - status.st_ctime > _LINKED_SECONDS:
                os.unlink(entry.path)
