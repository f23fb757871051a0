"""The worker's command line."""

from __future__ import annotations

import gc
import os
import sys


def main() -> None:
    mode, *arguments = sys.argv[1:] or [""]
    if mode == "pool":
        gc.disable()  # the first job waits for these imports, and what they make stays for good
        from .pool import server

        gc.freeze()
        gc.enable()
        server.main(*arguments)
        os._exit(0)  # the manager is waiting, and there is nothing left to flush
    elif mode == "single":
        from .batch import single

        single.main(*arguments)
    elif mode == "relay":
        from .client import relay

        relay.main(*arguments)
    elif mode == "sleep":
        from .lending import sleeper

        sleeper.main()
    else:
        sys.exit("usage: worker single TASK_FILE RECORDS_FOLDER | relay FOLDER RUN_ID")
