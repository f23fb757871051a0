"""The socket under paramiko keeps every byte, in order."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stork.protocols.net import is_readable
from stork.protocols.ssh_line import Line


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield Line(near), far


def test_gathered_packets_wait_for_the_end_of_the_block(ends):
    line, far = ends
    with line.gathering():
        assert (line.send(b"one"), line.send(b"two")) == (3, 3)
        assert not is_readable(far)
    assert far.recv(100) == b"onetwo"


def test_a_packet_of_another_thread_goes_at_once_and_behind_those_that_wait(ends):
    line, far = ends
    with line.gathering():
        line.send(b"data")
        other = threading.Thread(target=line.send, args=[b"rekey"])
        other.start()
        other.join()
        assert far.recv(100) == b"datarekey"


def test_a_send_outlasts_the_timeout_that_paramiko_sets(ends):
    line, far = ends
    line.settimeout(0.001)
    content = bytes(range(256)) * 20_000
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(line.send, content)
        with pytest.raises(TimeoutError):
            sending.result(timeout=0.05)
        assert far.makefile("rb").read(len(content)) == content
        assert sending.result() == len(content)


def test_what_was_read_ahead_comes_before_the_end(ends):
    line, far = ends
    far.sendall(b"headbody")
    far.close()
    assert [line.recv(4), line.recv(100), line.recv(100)] == [b"head", b"body", b""]
