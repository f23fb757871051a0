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
        if records_path := _wait_as_spare() if arguments[0] == "--for" else arguments[0]:
            server.main(records_path)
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


def _wait_as_spare() -> str:
    """Take the streams that a pool is started with, and return the path of its records. That is empty if the
    client has gone. See `client.spare`."""
    import socket

    from .pool import share  # noqa: F401 - which a local pool needs for its first job
    from .pool.records import log_of
    from .system.processes import libc

    libc()
    with socket.socket(fileno=os.dup(0)) as client:
        path, descriptors, _, _ = client.recvmsg(1 << 16, socket.CMSG_SPACE(4))
    if path:
        os.dup2(int.from_bytes(descriptors[0][2], sys.byteorder), 0)
        os.dup2(os.open(log_of(os.fsdecode(path)), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
    return os.fsdecode(path)
