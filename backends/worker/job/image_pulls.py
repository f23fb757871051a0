"""Having one job fetch a container image from its registry or URL, while the host's other jobs wait for it.

The image then lies in the runtime's own store, which knows how to keep it current. The host's cache gets only an
empty entry, which says that this has been done today.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from ..files import urls
from ..files.cache import HostCache, source_of
from ..protocol import Config
from ..system.machine import APPTAINERS
from .containers import full_name

_DAY_SECONDS = 86400


def pull_once(config: Config, runtime: str, image: str, free_name: str) -> None:
    """Any fault shows again when the job starts. `free_name` is a path to use meanwhile."""
    cache = HostCache(config.cache, config.cache_bytes)
    shown = f"{urls.shown(image)} (kept by {os.path.basename(runtime)})"
    mark = source_of(image, f"{os.uname().nodename} {runtime}", str(time.time() // _DAY_SECONDS), 0, shown)
    try:
        # Under the mark's claim alone, all who wait would try in turn if the pull failed.
        with cache.first_fetch(image, shown) as is_first:
            if is_first and (draft := cache.look_up(mark, free_name).draft):
                with draft.filling():
                    if _pull(runtime, image):
                        draft.keep(os.devnull)
    finally:
        with suppress(OSError):
            os.unlink(free_name)


def _pull(runtime: str, image: str) -> bool:
    import subprocess

    def succeeds(*words: str) -> bool:
        nothing = subprocess.DEVNULL
        return not subprocess.call([runtime, *words], stdin=nothing, stdout=nothing, stderr=nothing, cwd="/")

    if os.path.basename(runtime) in APPTAINERS:  # its `pull` would also write a copy
        unprivileged = ["--no-privs"] if os.getuid() == 0 else []
        return succeeds("--silent", "exec", "--cleanenv", "--no-home", *unprivileged, image, "true")
    name = full_name(image[len("docker://") :])
    return succeeds("image", "exists", name) or succeeds("pull", "--quiet", name)
