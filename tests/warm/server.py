"""`server.py LISTENER MODULE...` loads the modules, and then forks for each client until its input is closed.
`PACKAGE.*` stands for all the modules of a package."""

import atexit
import gc
import io
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
from importlib import import_module

READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ")


def load(name):
    package = import_module(name.removesuffix(".*"))
    if name.endswith(".*"):
        for module in pkgutil.walk_packages(package.__path__, name.removesuffix("*")):
            import_module(module.name)


def next_client(listener):
    """Returns in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def start_up_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


def reopened(stream):
    """A file object remembers what kind of file it was opened on."""
    kept = {name: getattr(stream, name) for name in ("encoding", "errors", "line_buffering", "write_through")}
    buffering = 0 if stream.write_through and stream.writable() else -1
    return io.TextIOWrapper(open(stream.fileno(), f"{stream.mode}b", buffering, closefd=False), **kept)


def become_program(connection):
    """Returns the program's arguments in a further fork, whose id and exit code the client is told."""
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile("rb") as request:
        arguments, folder, environment, umask = marshal.loads(request.read())
    if start_up_variables(environment) != start_up_variables(os.environ):
        connection.sendall(b"0\n")
        os._exit(0)
    if program := os.fork():
        try:
            connection.sendall(b"%d\n" % program)
            connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
        finally:
            os._exit(0)
    connection.close()
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin, sys.stdout, sys.stderr = map(reopened, (sys.stdin, sys.stdout, sys.stderr))
    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    return arguments


def run(arguments):
    sys.argv = arguments[arguments[0] == "-P" :]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif sys.argv[0] == "-c":
        exec(sys.argv.pop(1), {"__name__": "__main__"})
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def exit_at_once(codes):
    """Python has waited for the threads by now. Taking its modules apart would cost more than most commands do."""
    if codes and isinstance(codes[0], int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(codes[0])


if __name__ == "__main__":
    atexit.register(exit_at_once, codes := [])  # before any other, so that it runs after them
    for name in sys.argv[2:]:
        load(name)
    gc.freeze()  # or each fork would copy the pages that a collection touches
    try:
        run(become_program(next_client(socket.socket(fileno=int(sys.argv[1])))))
    except SystemExit as ending:
        codes.append(ending.code)
        raise
