"""`dag` commands that are forked from a process which has loaded dagman already, since loading is most of their cost.

Each is still a process of its own, which can be signalled and killed. What only a fresh interpreter shows, such as a
terminal, a locale or a late import, is tested with the real `dag`. Run as a program, this file is the server.
"""

import atexit
import gc
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module

LOADED_PACKAGES = ("cli", "condor", "engine", "journal", "loading", "recovery", "results", "run", "views")
READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ")  # how the names of such variables begin
FIRST_ENVIRONMENT = dict(os.environ)


class ForkedCommand:
    """As much of a `Popen` as the tests use."""

    def __init__(self, connection):
        self._connection, self.returncode = connection, None
        self.pid = self._next_number()

    def _next_number(self):
        return int(self._connection.recv(32))

    def poll(self):
        if self.returncode is None and select.select([self._connection], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            with self._connection:
                self.returncode = self._next_number()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class DagServer:
    """It ends when this process does. `options` are those of `Popen`."""

    def __init__(self, python, **options):
        self._orders, theirs = socket.socketpair()
        with theirs:
            server = subprocess.Popen(
                [python, "-P", __file__], cwd="/", stdin=theirs, stdout=subprocess.DEVNULL, **options
            )
        atexit.register(server.wait)
        atexit.register(self._orders.close)

    def start(self, words, *, cwd, env, stdout, stderr, umask=None, constants=None):
        """`constants` replace those of dagman, by full name. They are for waits that would only slow a test."""
        order = {"words": list(map(str, words)), "cwd": os.path.abspath(cwd), "env": dict(env)}
        order |= {"umask": current_umask() if umask is None else umask, "constants": constants or {}}
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, tempfile.TemporaryFile("w+") as file:
            json.dump(order, file)
            file.seek(0)
            socket.send_fds(self._orders, [b"."], [each.fileno() for each in (theirs, file, stdout, stderr)])
        return ForkedCommand(ours)

    def run(self, words, **options):
        """Like `subprocess.run`, it also waits for any process that has kept the command's output open."""
        reader, writer = os.pipe()
        with open(reader) as printed, tempfile.TemporaryFile("w+") as errors:
            with open(writer, "w") as stdout:
                command = self.start(words, stdout=stdout, stderr=errors, **options)
            try:
                text, code = printed.read(), command.wait()
            finally:
                command.kill()
            errors.seek(0)
            return subprocess.CompletedProcess(words, code, text, errors.read())


def current_umask():
    os.umask(umask := os.umask(0o022))
    return umask


@cache
def own_server():
    return DagServer(sys.executable, env=FIRST_ENVIRONMENT)


def needs_fresh_interpreter():
    return any(name.startswith(READ_AT_START) for name, _ in os.environ.items() ^ FIRST_ENVIRONMENT.items())


def start_dag(words, cwd, output, constants=None, **options):
    """With `options` of `Popen`, it is the real `dag`."""
    streams = {"stdout": output, "stderr": output}
    if options or needs_fresh_interpreter():
        return subprocess.Popen(["dag", *words], cwd=cwd, **{"stdin": subprocess.DEVNULL} | streams | options)
    return own_server().start(words, cwd=cwd, env=os.environ, constants=constants, **streams)


def run_dag_command(words, cwd=".", constants=None):
    if needs_fresh_interpreter():
        return subprocess.run(
            ["dag", *words], cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    return own_server().run(words, cwd=cwd, env=os.environ, constants=constants)


def load_dagman():
    import_module("dagman._backends.local")
    for package in (import_module(f"dagman.{name}") for name in LOADED_PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name != "dagman.cli.live":  # which is for terminals, and loads much
                import_module(module.name)
    gc.freeze()


def fork_for_each_order():
    """Returns only in a command's process, with the descriptors of its order and its two outputs."""
    orders = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(orders, 1, 4)[1]:
        if os.fork() == 0:  # this one stays the command's parent, to tell its id and then its exit code
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            orders.close()
            replies, *others = descriptors
            if (command := os.fork()) == 0:
                os.close(replies)
                return others
            for descriptor in others:
                os.close(descriptor)
            with suppress(BrokenPipeError):
                os.write(replies, b"%d" % command)
                os.write(replies, b"%d" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def become_command(order_file, stdout, stderr):
    with open(order_file) as file:
        order = json.load(file)
    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDWR), stdout, stderr)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(order["cwd"])
    os.umask(order["umask"])
    os.environ.clear()
    os.environ.update(order["env"])
    for full_name, value in order["constants"].items():
        module, _, name = full_name.rpartition(".")
        assert hasattr(import_module(module), name), full_name
        setattr(import_module(module), name, value)
    sys.argv = ["dag", *order["words"]]
    codes = []
    atexit.register(lambda: codes and exit_at_once(*codes))  # before the command's own, so it runs after them
    try:
        import_module("dagman.cli.main").main()
    except SystemExit as ending:
        if isinstance(ending.code, int):
            codes.append(ending.code)
        raise


def exit_at_once(code):
    """Python has waited for the threads by now. Taking its modules apart would cost more than most commands do."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    load_dagman()
    become_command(*fork_for_each_order())
