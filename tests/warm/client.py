"""The text of the program that `warm_python` gives. It imports little, since every start pays for that."""

import marshal
import os
import signal
import socket
import sys


def run(address):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(marshal.dumps((sys.argv[1:], os.getcwd(), dict(os.environ), umask := os.umask(0))))
    connection.shutdown(socket.SHUT_WR)
    os.umask(umask)
    answers = connection.makefile("rb")
    if not (program := int(answers.readline())):
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.kill(program, number))
    if (code := int(answers.readline())) < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
