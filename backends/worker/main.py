"""The worker's command line."""

from __future__ import annotations

import os
import sys


def main() -> None:
    mode, *arguments = sys.argv[1:] or [""]
    if mode == "pool":
        from .pool import server

        server.main(*arguments)
        os._exit(0)  # the manager is waiting, and there is nothing left to flush
    elif mode == "single":
        from .batch import single

        single.main(*arguments)
    elif mode == "relay":
        from .client import relay

        relay.main(*arguments)
    else:
        sys.exit("usage: worker single TASK_FILE RECORDS_FOLDER | relay FOLDER RUN_ID")
