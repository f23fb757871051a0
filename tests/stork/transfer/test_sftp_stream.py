"""What the copy loop learns from a connection's count of traffic."""

from types import SimpleNamespace

import pytest

from stork.protocols.sftp.stream import Stream


def test_a_send_that_breaks_off_counts_as_having_reached_the_server():
    def send(_):
        raise BrokenPipeError

    meter = SimpleNamespace(traffic=0)
    with pytest.raises(BrokenPipeError):
        Stream(None, send, meter).send(b"PUT /a")
    assert meter.traffic > 0
