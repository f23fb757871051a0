"""A `python` that has the product's modules loaded already, since importing is half of what a short run costs.

    subprocess.run([warm_python(STORK), "-m", "stork", "status"])

It takes a script, `-c` or `-m`, and runs it in a fork of one server, with the caller's folder, environment, umask
and standard streams. The process that the caller sees only waits: it passes on INT, TERM and HUP, and ends as the
program did. So a test that kills a command by its id uses `warm.dag`, and one about a terminal or a start the real one.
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
    with other values than the server's gets the real Python."""
    address = start_server(modules, sys.executable, env=_ENVIRONMENT | variables)
    program, source = address.with_name("python"), (_HERE / "client.py").read_text()
    program.write_text(f"#!{sys.executable} -IS\n{source}\nrun({str(address)!r})\n")
    program.chmod(0o755)
    return str(program)


def start_server(modules, python, env=_ENVIRONMENT, **options):
    """The path of its socket. It ends with this process. `options` are those of `Popen`."""
    folder = Path(tempfile.mkdtemp(prefix="warm-", dir="/tmp"))  # the path of a socket must be short
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen(128)
        server = subprocess.Popen(
            [python, "-P", _HERE / "server.py", str(listener.fileno()), *modules],
            cwd="/",
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            **options,
        )
    atexit.register(_end, server, folder, os.getpid())
    return folder / "socket"


def _end(server, folder, owner):
    if os.getpid() == owner:  # and not a fork of it
        with server:
            server.kill()
        shutil.rmtree(folder)
