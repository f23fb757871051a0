"""Asking the server for a fork, and the text of the program that `warm_python` gives. It imports little, since
every start pays for that."""

import marshal
import os
import signal
import socket
import sys


def ask(address, streams, arguments, folder, environment, umask=None):
    """The program's id, or 0 if only the real Python can run it, and the file in which its exit code will come."""
    if umask is None:
        os.umask(umask := os.umask(0o022))
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], streams)
        connection.sendall(marshal.dumps((arguments, folder, dict(environment), umask)))
        connection.shutdown(socket.SHUT_WR)
        answers = connection.makefile("rb")
    return int(answers.readline()), answers


def run(address):
    program, answers = ask(address, [0, 1, 2], sys.argv[1:], os.getcwd(), os.environ)
    if not program:
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.kill(program, number))
    if (code := int(answers.readline())) < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
