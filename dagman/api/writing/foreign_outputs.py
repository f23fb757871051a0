"""Keeping the files that stand where a written workflow's jobs will put their outputs.

HTCondor's own DAGMan may run it, and then nothing looks whose file a job deletes as it starts.
"""

import os
import warnings
from functools import cache

from dagman.api.building.wiring import Wiring
from dagman.api.functions.calls import Call
from dagman.api.nodes import place_of, refusal_at
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.kept_files import second_name
from dagman.folder.layout import RunFolder, shown
from dagman.run.outputs.places import Places

_DELETE_THEIR_OUTPUTS = (str, list, Call, Wiring)


def keep_foreign_outputs(wiring: Wiring, folder: str, paths: WorkflowPaths) -> None:
    places, kept = Places(RunFolder(os.path.join(folder, paths.dag))), []
    is_folder = cache(lambda path: os.path.isdir(os.path.join(folder, path)))  # spares a look at each file
    for node in wiring.nodes:
        if not (node.outputs and isinstance(node.work, _DELETE_THEIR_OUTPUTS)) or node.settings.spec.noop:
            continue
        for key in dict.fromkeys(map(wiring.key, node.outputs)):
            if is_folder(key.rpartition("/")[0]) and os.path.isfile(path := os.path.join(folder, key)):
                try:
                    kept.append((node, key, places.keep(path, second_name, os.path.dirname(path))))
                except OSError as error:
                    message = f'"{node.name}" would delete {shown(path)}, which this workflow did not make'
                    hint = f"It cannot be kept ({error.strerror}). Move it away, or delete it."
                    raise refusal_at(node, message, hint) from None
    if kept:
        (node, key, where), others = kept[0], f" So are {len(kept) - 1} more." * (len(kept) > 1)
        message = f'"{node.name}" will replace {key!r}, which this workflow did not make. It is kept in {shown(where)}.'
        warnings.warn_explicit(message + others, UserWarning, node.code.co_filename, place_of(node).line)
