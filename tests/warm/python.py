"""A `python` that has the product's modules loaded already, since importing is half of what a short run costs.

    subprocess.run([warm_python(STORK), "-m", "stork", "status"])

It takes a script or `-m MODULE`, and runs it in a fork of one server, with the caller's folder, environment, umask
and standard streams. The process that the caller sees only waits: it passes on INT, TERM and HUP, and ends as the
program did. So a test that kills a command by its id, gives it a terminal or is about its start uses the real one.
"""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

DAG = (
    *("dagman.cli.main", "dagman.cli.submit", "dagman.cli.condor_flags", "dagman.cli.running"),
    *("dagman.cli.progress", "dagman.run.manager", "dagman.run.submit", "dagman.journal.accounts"),
    *("dagman._backends.local", "ctypes"),
    *(f"dagman.stand_ins.{name}" for name in ("submit", "submit_dag", "q", "steer")),
)
STORK = (
    *("stork.cli.main", "stork.queue", "stork.scheduler.loop", "stork.protocols.local"),
    *(f"stork.protocols.{name}.driver" for name in ("web", "ftp", "sftp", "s3")),
)

_HERE = Path(__file__).parent
_ENVIRONMENT = dict(os.environ)  # before any test changes it


@cache
def warm_python(modules, **variables):
    """The path of the program. `variables` are those that Python reads as it starts, such as LC_ALL: a caller
    with other values than the server's gets the real Python. The server ends with this process."""
    folder = Path(tempfile.mkdtemp(prefix="warm-", dir="/tmp"))  # the path of a socket must be short
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen(128)
        server = subprocess.Popen(
            [sys.executable, "-P", _HERE / "server.py", str(listener.fileno()), *modules],
            cwd="/",
            env=_ENVIRONMENT | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(_end, server, folder, os.getpid())
    source = (_HERE / "client.py").read_text()
    (folder / "python").write_text(f"#!{sys.executable} -IS\n{source}\nrun({str(folder / 'socket')!r})\n")
    (folder / "python").chmod(0o755)
    return str(folder / "python")


def _end(server, folder, owner):
    if os.getpid() == owner:  # and not a fork of it
        with server:
            server.kill()
        shutil.rmtree(folder)
