"""How a client starts a pool, and the two ways in which it reaches one: by socket, or through the folder."""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from typing import ContextManager

from ..files.scratch import remove_tree
from ..pool import records
from ..pool.channel import PoolChannel
from ..pool.records import Records
from ..protocol import VERSION, Encoder, line
from ..reports import Report, UnknownReport
from ..system import disks, processes
from ..system.machine import scratch_base
from . import spare

SILENCE_SECONDS = 300.0  # after which a pool on another host counts as dead
_SOCKET_PATH_BYTES = 100  # Linux allows 107, and macOS 103
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP)
_BOOT = "import sys; sys.path.append(sys.argv.pop(1)); from worker.main import main; main()"


class Attached:
    """A pool at the other end of a socket."""

    def __init__(self, path: str, connection: socket.socket, child: int = 0) -> None:
        self.path = path
        self.channel = PoolChannel(connection)
        self.encoder = Encoder()
        self.child = child  # its process id, if this process started it
        self.tags: set[str] = set()  # the tasks that it has, or may have
        self.adopting = False  # until it answers `adopt`, what it says may be about tasks that it will drop


class Followed:
    """A pool whose socket is out of reach, because it is on another host or was removed."""

    def __init__(self, found: Records) -> None:
        self.path = found.path
        self.host: str = found.header["host"]
        self.tags: set[str] = set()
        self.unsent = b""
        self._started: set[str] = set()
        self._changed: tuple[int, int] | None = None
        self._heard_at = time.monotonic()

    def look(self) -> Records:
        with suppress(OSError):  # on a full disk, the next look tries again
            if self.unsent:
                with open(records.inbox_of(self.path), "ab", buffering=0) as inbox:
                    self.unsent = self.unsent[inbox.write(self.unsent) :]
        with suppress(OSError), open(self.path, "rb") as file:  # opening makes NFS ask the server
            status = os.fstat(file.fileno())
            if self._changed != (status.st_mtime_ns, status.st_size):
                self._changed, self._heard_at = (status.st_mtime_ns, status.st_size), time.monotonic()
        return Records(self.path)

    def news(self, found: Records) -> list[Report]:
        reports: list[Report] = [
            found.started[tag] for tag in self.tags.intersection(found.started) - self._started
        ]
        self._started.update(report.tag for report in reports)
        reports += (found.suspended[tag] for tag in self.tags.intersection(found.suspended))
        for tag in self.tags & (found.last.keys() | found.unknown):
            if found.is_unsynced(tag):
                continue  # the pool syncs at its next heartbeat
            self.tags.remove(tag)
            if tag in found.chirped:
                reports.append(found.chirped[tag])
            reports.append(found.last.get(tag) or UnknownReport(time.time(), tag))
        return reports

    def is_over(self, found: Records) -> bool:
        if found.closed or not found.header:
            return True
        return not is_alive(found) if is_here(found) else time.monotonic() - self._heard_at > SILENCE_SECONDS


def is_here(found: Records) -> bool:
    """Whether the pool ran on this host. A laptop's name changes with its network, but not its boot."""
    if found.header["host"] == os.uname().nodename:
        return True
    # Containers on one host share its boot, so the pool's own folder must be in sight too.
    return found.header["boot"] == processes.boot_id() and os.path.isdir(
        os.path.dirname(found.header["socket"])
    )


def is_alive(found: Records) -> bool:
    return bool(found.pid and found.identity and processes.identity(found.pid) == found.identity)


def attach(found: Records) -> Attached | None:
    address = found.header["socket"]
    connection = socket.socket(socket.AF_UNIX)
    try:
        # Once a pool has removed its folder, another user could make one of that name.
        if os.lstat(os.path.dirname(address)).st_uid == os.getuid():
            connection.settimeout(5)
            connection.connect(address)
            return Attached(found.path, connection)
    except OSError:
        pass
    connection.close()
    return None


def start(folder: str, run_id: str) -> Attached:
    """Start a pool. Its socket listens before its records name it, and they name it before it exists, so at
    no moment is there a pool that a later client would miss. Tasks can be sent while it is still loading."""
    name = f"dagman-{os.urandom(6).hex()}"
    path = os.path.join(folder, name + records.SUFFIX)
    address = os.path.join(scratch_base(None), name, "socket")
    if os.access("/tmp", os.W_OK) or len(os.fsencode(address)) > _SOCKET_PATH_BYTES:
        address = f"/tmp/{name}/socket"
    header = {
        "name": name,
        "run": run_id,
        "host": os.uname().nodename,
        "boot": processes.boot_id(),
        "socket": address,
    }
    os.makedirs(folder, exist_ok=True)
    pools_end, connection = _connect(address)
    try:
        with pools_end:
            with disks.replacing(path) as file:
                file.write(line((records.FORMAT, VERSION, header)))
            child = spare.make_a_pool(pools_end, path) or _spawn(pools_end, records.log_of(path), path)
            return Attached(path, connection, child)
    except OSError:
        connection.close()
        records.remove(path)
        remove_tree(os.path.dirname(address))
        raise


def _connect(address: str) -> tuple[socket.socket, socket.socket]:
    """The pool's socket and its first client's. Where no socket can have a name, because the file system has
    none or is full, the two are a pair, and later clients follow the pool through its records."""
    with ExitStack() as undo, suppress(OSError):
        os.mkdir(os.path.dirname(address), 0o700)
        undo.callback(remove_tree, os.path.dirname(address))
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen(64)
        connection.connect(address)
        undo.pop_all()
        return listener, connection
    return socket.socketpair()


def reap(child: int, wait: bool) -> int:
    """The exit code of a pool that this process started, or 0 if a signal ended it or that is not known."""
    try:
        status = os.waitpid(child, 0 if wait else os.WNOHANG)[1]
    except ChildProcessError:
        return 0
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 0


def worker_command(*arguments: str) -> list[str]:
    package_parent = os.path.abspath(os.path.join(__file__, "../../.."))
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, package_parent, *arguments]


def spare_pool(title: str) -> ContextManager[None]:
    """Within it, `start` is quick. `title` tells in a list of processes what the pool is for."""
    return spare.keeping(lambda connection: _spawn(connection, os.devnull, "--for", title))


def _spawn(link: socket.socket, log: str, *arguments: str) -> int:
    words = worker_command("pool", *arguments)
    actions = [
        (os.POSIX_SPAWN_DUP2, link.fileno(), 0),
        (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_RDWR, 0),
        (os.POSIX_SPAWN_OPEN, 2, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
    ]
    return os.posix_spawn(words[0], words, os.environ, file_actions=actions, setsigmask=_TERMINAL_SIGNALS)
