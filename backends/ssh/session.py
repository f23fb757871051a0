"""One login to a host, with a part of the worker running at its other end."""

import base64
import hashlib
import json
import re
import threading
import time
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from dagman._backends.base import bundle
from dagman._backends.base.commands import RateLimit
from dagman._backends.pools.link import out_of_resources
from dagman._backends.pools.machine import Machine
from dagman._backends.pools.placement_log import path_of
from dagman._backends.ssh.boot import GREETING
from dagman._backends.ssh.settings import DEFAULT_FOLDER, Target
from dagman._backends.worker.files.file_stream import StreamEnded, Wire
from dagman._backends.worker.protocol import line
from dagman.backend import Context
from dagman.common.transfer_errors import HostDown, PermanentError, TransferError
from dagman.ssh.connect import connection_to
from dagman.ssh.connection import SshChannel, SshConnection

# Short, and quoted in a way that sh, csh and fish all read alike.
_PYTHON_FLAGS = (
    """-I -S -X utf8 -c 'import json,sys;o=json.loads(sys.stdin.readline());exec(o["boot"]);main(o)'"""
)

_HOST_IS_SHORT = re.compile(r"Resource temporarily unavailable|Cannot allocate memory|[Cc]an(?:not|'t) fork")

_pace, _turn = RateLimit(0.06, burst=5), threading.Lock()

Mode = Literal["survey", "pool", "files", "login", "cache", "clear-cache"]


def _wait_for_turn() -> None:
    """Spreads logins out. Many hosts may lie behind one jump host, whose sshd drops some once ten are under way."""
    with _turn:
        while not _pace.allows(time.monotonic()):
            time.sleep(0.01)
        _pace.spend(time.monotonic())


class SshSession:
    channel: SshChannel
    wire: Wire

    def __init__(
        self,
        target: Target,
        context: Context,
        own_name: str | None = None,
        connection: SshConnection | None = None,
    ) -> None:
        """With `own_name`, that machine has jobs of this run: no other machine or folder will do."""
        self._own_name = own_name
        self._target = target
        self._context = context
        self._connection = connection or connection_to(target.name, target.site)

    def open(self, mode: Mode) -> dict[str, Any]:
        """Log in, and return what the host says of itself. Raises TransferError."""
        _wait_for_turn()
        try:
            self._connection.open()
            self.channel = self._connection.run(f"{self._target.python} {_PYTHON_FLAGS}")
        except (RuntimeError, OSError, MemoryError) as error:
            raise out_of_resources(error) from None
        self.wire = Wire(self.channel.recv, self.channel.sendall)
        try:
            self.channel.sendall(line(self._request(mode)))
            while not (text := self.wire.read_line()).startswith(GREETING.encode()):
                pass
        except (StreamEnded, OSError, EOFError):
            raise self._why_silent() from None
        facts: dict[str, Any] = json.loads(text[len(GREETING) :])
        if "stranger" in facts:
            raise HostDown(
                f"the name led to {facts['stranger']}, and its jobs are on {self._own_name}. "
                "Give the host the name of one machine in your ssh configuration"
            )
        if "fault" in facts:
            raise PermanentError(f"{facts['fault']} in dagman.toml.")
        return facts

    def open_for_files(self) -> None:
        self.open("files")

    def machine(self, facts: dict[str, Any]) -> Machine:
        target = self._target
        is_shared = facts["shared"] if target.shared_filesystem is None else target.shared_filesystem
        return Machine(target.name, target.worker, self._context, facts, is_shared)

    def last_words(self) -> str:
        return self.channel.error_text().strip().rpartition("\n")[2].strip()

    def close(self) -> None:
        """From any thread. It ends every call that waits."""
        self._connection.close()

    def _request(self, mode: Mode) -> Any:
        target, context = self._target, self._context
        # Hosts may share a home, and two backends of one run may share a host.
        owner = hashlib.sha256(f"{context.folder.rpartition('/')[2]} {target.name}".encode()).hexdigest()[:8]
        return {
            **_programs(),
            "mode": mode,
            "folder": target.folder,
            "has_spare_folder": target.folder == DEFAULT_FOLDER,
            "has_records": self._own_name is not None,
            "own_name": self._own_name or "",
            "run_folder": f"{context.run_id}-{re.sub(r'[^A-Za-z0-9.]', '-', target.name)[:60]}-{owner}",
            "run_id": context.run_id,
            "marker": path_of(context),
            "lend": target.worker.lend,
            "scratch": target.worker.scratch,
            "cache": (target.worker.cache, target.worker.cache_size),
            "find_gpus": target.worker.gpus != 0 and not isinstance(target.worker.gpus, list),
        }

    def _why_silent(self) -> TransferError:
        try:
            status = self.channel.exit_status()
        except (OSError, EOFError):
            return HostDown("the connection was lost")
        if status is None:
            return self.channel.failure()
        cause = self.last_words() or f"it ended with status {status}"
        if _HOST_IS_SHORT.search(cause):
            return HostDown(f"it is short of processes or memory: {cause}")
        return PermanentError(
            f"{self._target.python} does not start there: {cause}. Set `python` for this host in dagman.toml."
        )


@cache
def _programs() -> dict[str, str]:
    worker = bundle.zip_bytes()
    return {
        "boot": files("dagman._backends.ssh").joinpath("boot.py").read_text(encoding="utf-8"),
        "worker": base64.b64encode(worker).decode(),
        "digest": hashlib.sha256(worker).hexdigest()[:16],
    }
