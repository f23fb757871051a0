"""Starting Python calls cheaply, by having them forked from a process that has already imported their libraries.

A job with `dag_fork_server` has the arguments `OUTPUT... -- COMMAND... CALL`. Jobs with the same COMMAND, variables
and GPUs share a server, which is their own program with the arguments `-- COMMAND... serve` and a socket for its
input. `dagman/api/job/fork_server.py` is that end, and says when a fork is safe. A job that has no server, for
whatever reason, is started in the usual way.

    pool to server   b"COUNT"                   fork this many spare processes
    server to pool   b"spare PID", a socket     it waits on that socket, and leads a process group
                     b"code PID CODE"           it has exited, and is not reaped yet
                     b"usage PID SECONDS KIB"   it is reaped
    pool to spare    its job, and the streams   see `ForkServer.start_call`

The pool is the subreaper of all these. So a server can die at any moment: its calls run on as the pool's children.
"""

from __future__ import annotations

import array
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress
from itertools import islice
from resource import struct_rusage
from typing import Callable, Hashable, Mapping, Sequence

from ..files.scratch import Scratch
from ..protocol import Hold, Task
from ..system import processes
from . import program
from .runner import Runner

IDLE_SECONDS = 60.0  # after which a server gives its memory back
_MOST_SERVERS = 16
_MOST_KINDS = 4096
_CROWD = 8  # so many waiting jobs of a kind make a server worth starting for the first
_MOST_ORDERED = 12
_CALLS_PER_SPARE = 8
_LONGEST_ARGUMENTS = 20_000  # a job must fit one message
_MARK_LENGTH = 128  # a call writes its own mark over the server's


class ForkServers:
    def __init__(self, runner: Runner, queued: Mapping[str, Task]) -> None:
        self._runner, self._queued = runner, queued
        self._servers: dict[Hashable, ForkServer] = {}
        self._met: set[Hashable] = set()
        self._lost: set[Hashable] = set()  # the kinds that have had a server
        self._unsafe: set[Hashable] = set()

    def server_for(self, task: Task, folder: str, share: program.HostShare) -> ForkServer | None:
        """The first job of a kind gets none, since it may be the only one, unless a crowd of them is queued."""
        if "--" not in task.arguments or sum(map(len, task.arguments)) > _LONGEST_ARGUMENTS:
            return None
        kind = _kind_of(task, share)
        if kind in self._servers or kind in self._unsafe:
            return self._servers.get(kind)
        if kind not in self._met:
            if len(self._met) > _MOST_KINDS:
                self._met.clear()
                self._lost.clear()
            self._met.add(kind)
            alike = sum(_kind_of(each, share) == kind for each in islice(self._queued.values(), _CROWD))
            if alike < _CROWD or kind in self._lost:
                return None
        if len(self._servers) >= _MOST_SERVERS:
            idle = [server for server in self._servers.values() if not server.waiting]
            if idle:
                min(idle, key=lambda server: server.used_at).end()
            return None
        return self._start(kind, task, folder, share)

    def end_all(self) -> None:
        for server in self._servers.values():
            server.end()

    def _start(self, kind: Hashable, task: Task, folder: str, share: program.HostShare) -> ForkServer | None:
        def ended(is_unsafe: bool) -> None:
            del self._servers[kind]
            self._met.discard(kind)  # so at least one job runs before the next server is tried
            self._lost.add(kind)
            if is_unsafe:
                self._unsafe.add(kind)

        shape = task.shape
        name = os.path.join(folder, os.path.basename(shape.executable)) if shape.sandbox else shape.executable
        words = [name, *_command_of(task), "serve"]
        with suppress(OSError, Hold):  # the job meets the same fault, and reports it
            self._servers[kind] = ForkServer(self._runner, task, words, share, ended)
        return self._servers.get(kind)


def _command_of(task: Task) -> tuple[str, ...]:
    arguments = task.arguments
    return tuple(arguments[arguments.index("--") : -1]) if "--" in arguments else ()


def _kind_of(task: Task, share: program.HostShare) -> Hashable:
    """What the jobs that share a server have in common."""
    shape = task.shape
    place = None if shape.sandbox else shape.folder
    return _command_of(task), place, shape.universe, shape.cpus, tuple(share.gpus), *shape.environment.items()


class ForkServer:
    def __init__(
        self,
        runner: Runner,
        task: Task,
        words: Sequence[str],
        share: program.HostShare,
        ended: Callable[[bool], None],
    ) -> None:
        """Start it in the current folder. `ended` is told whether its kind of job cannot be forked."""
        self._runner, self._loop, self._ended = runner, runner.loop, ended
        self._mark = f"{runner.name}-fork-server-{os.urandom(4).hex()}".ljust(_MARK_LENGTH, "-")
        self._spares: dict[int, socket.socket] = {}
        self._codes: dict[int, int | None] = {}  # of the processes that it has not reaped
        self._ordered = self._calls = 0
        self._has_forked = self._is_unusable = False
        self.waiting: list[Callable[[], None]] = []  # for a spare process, or else for the server's end
        self.used_at = time.monotonic()
        with ExitStack() as undo:
            self._scratch: Scratch = runner.lend_scratch()
            undo.callback(runner.take_back, self._scratch, None)
            self._scratch.write_ads("", task.shape.machine_ad)
            variables = program.environment_of(task.shape._replace(sandbox=False), self._scratch.path, share)
            self._environment = program.encoded({**variables, processes.MARK: self._mark})
            self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            undo.callback(self._socket.close)
            with theirs:
                self._pid = program.spawn(words, self._environment, {0: theirs.fileno(), 2: 1})
            undo.pop_all()
        self._socket.setblocking(False)
        self._loop.children[self._pid] = self._exited
        self._loop.watch(self._socket.fileno(), self._read)
        self._idle_check = self._loop.after(IDLE_SECONDS, self._end_if_idle)

    @property
    def has_spare(self) -> bool:
        return bool(self._spares)

    def wait_for_spare(self, then: Callable[[], None]) -> None:
        self.waiting.append(then)
        self._order()

    def start_call(
        self,
        words: Sequence[str],
        environment: Mapping[bytes, bytes],
        folder: str,
        streams: Mapping[int, int],
    ) -> int | None:
        """Hand a job to a spare process, and return its id. None if that process has died meanwhile.

        The message has these fields, with NUL between them: the folder, the numbers of the streams, the number of
        words, the words, and the variables that differ from the server's."""
        pid, connection = self._spares.popitem()
        self.used_at = time.monotonic()
        self._calls += 1
        head = folder, "".join(map(str, streams)), str(len(words)), *words
        changes = [b"=".join(pair) for pair in environment.items() - self._environment.items()]
        descriptors = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", streams.values())
        with connection, suppress(OSError):
            connection.sendmsg([b"\0".join([os.fsencode("\0".join(head)), *changes])], [descriptors])
            self._order()
            return pid
        return None

    def end(self) -> None:
        """Its calls run on. Its spare processes end as their sockets are closed."""
        processes.send(-self._pid, signal.SIGKILL)

    def _end_if_idle(self) -> None:
        if not self.waiting and time.monotonic() - self.used_at > IDLE_SECONDS:
            self.end()
        else:
            self._idle_check = self._loop.after(IDLE_SECONDS / 4, self._end_if_idle)

    def _order(self) -> None:
        """More than are waited for, so that the next job finds one ready; and the busier the server has been, the
        more at once, which is cheaper."""
        lacking = len(self.waiting) + 1 - len(self._spares)
        if lacking > 0 and not self._ordered:
            self._ordered = min(lacking + self._calls // _CALLS_PER_SPARE, _MOST_ORDERED)
            with suppress(OSError):  # it has died, which `_exited` is about to hear
                self._socket.send(b"%d" % self._ordered)

    def _read(self) -> None:
        while self._take_message():
            pass
        while self._spares and self.waiting:
            self.waiting.pop(0)()
        self._order()

    def _take_message(self) -> bool:
        try:
            message, attached, _, _ = self._socket.recvmsg(256, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
        except ConnectionResetError:  # it died with orders unread; what it had sent comes next
            return True
        except OSError:
            return False
        if not message:
            return False
        kind, number, *details = message.split()
        pid = int(number)
        if kind == b"code" and pid in self._codes:
            self._codes[pid] = int(details[0])
        elif kind == b"usage":
            self._conclude(pid, float(details[0]), int(details[1]))
        elif kind == b"spare" and attached and attached[0][2]:
            self._add_spare(pid, socket.socket(fileno=array.array("i", attached[0][2])[0]))
        else:  # the pool is out of descriptors
            self.end()
        return True

    def _add_spare(self, pid: int, connection: socket.socket) -> None:
        # Behind a wrapper, such as a container's runtime, its process ids may mean other processes here.
        if self._has_forked or pid in processes.children_of(self._pid):
            self._has_forked, self._codes[pid], self._spares[pid] = True, None, connection
            self._ordered -= 1
            self._loop.grandchildren[pid] = lambda *_: self._drop_spare(pid)
        else:
            connection.close()
            self._is_unusable = True
            self.end()

    def _conclude(self, pid: int, cpu_seconds: float, peak_kib: int) -> None:
        code = self._codes.pop(pid, None)
        if code is not None and (on_exit := self._loop.grandchildren.pop(pid, None)):
            on_exit(code, struct_rusage((cpu_seconds, 0.0, peak_kib, *[0] * 13)))

    def _drop_spare(self, pid: int) -> None:
        if pid in self._spares:
            self._spares.pop(pid).close()

    def _exited(self, code: int, _: struct_rusage) -> None:
        """The pool has by now inherited its processes, and reaped those that had exited."""
        while self._take_message():
            pass
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self._idle_check.cancel()
        has_declined = not self._has_forked and code not in (-signal.SIGKILL, -signal.SIGTERM)
        self._ended(has_declined or self._is_unusable)
        for pid in list(self._spares):
            self._drop_spare(pid)
            self._loop.grandchildren.pop(pid, None)
        for pid, call_code in list(self._codes.items()):
            if call_code is not None:
                self._conclude(pid, 0.0, 0)
            elif pid in self._loop.grandchildren:
                self._loop.children[pid] = self._loop.grandchildren.pop(pid)
        self.end()  # whatever an import has started
        self._runner.take_back(self._scratch, None)
        for then in self.waiting:
            then()
