"""A job deletes its output files before it starts. This saves those that the workflow did not make itself."""

import errno
import os
import time
import warnings
from collections.abc import Container
from functools import cache

from dagman.api.building.wiring import Wiring
from dagman.api.functions.calls import Call
from dagman.api.nodes import Node, place_of, refusal_at
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.whole_files import replace_file, sync_folder
from dagman.folder.layout import shown
from dagman.folder.permissions import PRIVATE

_DELETE_THEIR_OUTPUTS = (str, list, Call, Wiring)


def keep_foreign_outputs(wiring: Wiring, own: Container[str], folder: str, paths: WorkflowPaths) -> None:
    """Hard-link or else copy into NAME.files/kept/ each output that exists and is not among `own`."""
    kept_folder = os.path.join(folder, paths.files, "kept", time.strftime("%Y-%m-%d_%H%M%S"))
    while os.path.exists(kept_folder):  # an earlier run had the same time on its clock
        kept_folder += "+"
    kept = []
    is_folder = cache(lambda path: os.path.isdir(os.path.join(folder, path)))  # spares a look at each file
    for node in wiring.nodes:
        if not (node.outputs and isinstance(node.work, _DELETE_THEIR_OUTPUTS)) or node.settings.spec.noop:
            continue
        for key in dict.fromkeys(map(wiring.key, node.outputs)):
            if key in own or not is_folder(key.rpartition("/")[0]):
                continue
            if os.path.isfile(path := os.path.join(folder, key)):
                _link(node, path, kept_folder, os.path.join(kept_folder, key.lstrip("/")))
                kept.append((node, key))
    if kept:
        (node, key), others = kept[0], f" So are {len(kept) - 1} more." * (len(kept) > 1)
        message = (
            f'"{node.name}" will replace {key!r}, which this workflow did not make. '
            f"It is kept in {shown(kept_folder)}.{others}"
        )
        warnings.warn_explicit(message, UserWarning, node.code.co_filename, place_of(node).line)


def _link(node: Node, path: str, kept_folder: str, second_name: str) -> None:
    try:
        os.makedirs(kept_folder, mode=0o700, exist_ok=True)  # the file may come from a private folder
        os.makedirs(os.path.dirname(second_name), exist_ok=True)
        if not os.path.exists(second_name):
            _link_or_copy(path, second_name)
        sync_folder(os.path.dirname(second_name))
    except OSError as error:
        message = f'"{node.name}" would delete {shown(path)}, which this workflow did not make'
        hint = f"It cannot be kept with the workflow's files ({error.strerror}). Move it away, or delete it."
        raise refusal_at(node, message, hint) from None


def _link_or_copy(path: str, second_name: str) -> None:
    try:
        os.link(path, second_name)
    except OSError as error:
        if error.errno == errno.EXDEV:  # what is kept on another disk may be too large for this one
            raise
        with open(path, "rb") as file:
            replace_file(second_name, iter(lambda: file.read(1 << 20), b""), durable=True, mode=PRIVATE)
