"""Queues with real schedulers, and a web server that misbehaves on cue."""

import hashlib
import os
import random
import signal
import socket
import subprocess
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

from stork.state import lease
from tests.waiting import until
from tests.warm.python import STORK, warm_python

MIB = 2**20
PATIENCE = 120
QUICK = {"retry_delay": 0.02}


@lru_cache(4)
def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def put(path, content="content"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def tree(folder):
    folder = Path(folder)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def partial_files(folder):
    return list(Path(folder).rglob("stork-*.partial"))


def end_of(queue, number):
    return queue.wait(number, timeout=PATIENCE)[0]


def when(queue, number, condition):
    """The request's status, once the condition holds of it."""
    return until(lambda: next(filter(condition, queue.status(number)), None))


def when_waiting(queue, number):
    return when(queue, number, lambda status: status.state == "waiting")


def scheduler_of(folder):
    """The id of the process that serves a test's own queue, if one does."""
    holder = lease.holder(os.path.join(folder, "scheduler"))
    return holder and holder.pid


def kill_scheduler(folder):
    if pid := scheduler_of(folder):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        until(lambda: scheduler_of(folder) != pid)


def start_schedulers_warm(monkeypatch):
    """Those that this process starts. The ones that the `stork` command starts are as users get them."""
    monkeypatch.setattr("stork.client.connection.sys", SimpleNamespace(executable=warm_python(STORK)))


def stork(*arguments, **options):
    command = [warm_python(STORK), "-m", "stork", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


class Gate(threading.Event):
    """A cue: send this many bytes of the body, and the rest only once the gate is set."""

    def __init__(self, after=0):
        super().__init__()
        self.after = after
        self.reached = threading.Event()


class Cut(int):
    """A cue: close the connection after this many bytes of the body."""


class Web:
    """Serves `files` on loopback. A GET takes the next of the path's `cues`: a Gate, a Cut, a status, or a
    status with its headers."""

    def __init__(self):
        self.files = {}
        self.cues = defaultdict(deque)
        self.gets = []  # path, first byte, time
        self.headers = defaultdict(list)  # by path
        self.connections = 0
        self.sent = Counter()
        self._gates = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.web = self
        self._server.handle_error = lambda *_: None  # clients are killed on purpose
        self._server.server_bind()
        self.host = f"127.0.0.1:{self._server.server_port}"
        self._is_up = False

    def start(self):
        """Until then the port is ours, and refuses connections."""
        self._server.socket.listen(64)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        self._is_up = True
        return self

    def close(self):
        for gate in self._gates:
            gate.set()
        if self._is_up:
            self._server.shutdown()
        self._server.server_close()

    def url(self, name):
        return f"http://{self.host}/{name}"

    def offer(self, name, content=b"content", *cues):
        self.files[name] = content
        self.cues[name].extend(cues)
        self._gates += [cue for cue in cues if isinstance(cue, Gate)]
        return self.url(name)

    def asked_for(self):
        return [name for name, _, _ in self.gets]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.web.connections += 1

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        web, name = self.server.web, self.path[1:].partition("?")[0]
        content, is_get = web.files.get(name), self.command == "GET"
        version = f'"{hashlib.md5(content or b"").hexdigest()[:12]}"'
        first = 0
        if "Range" in self.headers and self.headers.get("If-Range", version) == version:
            first = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0])
        cue = web.cues[name].popleft() if is_get and web.cues[name] else None
        if is_get:
            web.gets.append((name, first, time.time()))
            web.headers[name].append(self.headers)
        if content is None or type(cue) in (int, tuple):
            status, headers = cue if isinstance(cue, tuple) else (cue or 404, {})
            self._head(status, {"Content-Length": 0, **headers})
            return
        headers = {"Content-Length": len(content) - first, "ETag": version, "Accept-Ranges": "bytes"}
        headers["Content-Type"] = "application/octet-stream"
        if first:
            headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        self._head(206 if first else 200, headers)
        if is_get:
            self._body(name, content[first:], cue)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _body(self, name, body, cue):
        pause = cue.after if isinstance(cue, Gate) else len(body) if cue is None else cue
        self._send(name, body[:pause])
        if isinstance(cue, Gate):
            cue.reached.set()
            cue.wait()
            self._send(name, body[pause:])
        self.close_connection = isinstance(cue, Cut)

    def _send(self, name, data):
        self.wfile.write(data)
        self.server.web.sent[name] += len(data)
