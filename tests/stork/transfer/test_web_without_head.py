"""Web servers that serve files, and give no answer to HEAD."""

import threading

import pytest

from stork.protocols.web import session
from tests.stork.transfer.copying import copy
from tests.stork.transfer.scripted import WebServer, reply


@pytest.mark.parametrize("sync_only", [False, True])
@pytest.mark.parametrize("is_silent", [False, True], ids=["hangs up", "is silent"])
def test_the_file_is_delivered(bare_pool, serve, target, monkeypatch, is_silent, sync_only):
    def answer(request):
        if request.method == "GET":
            return reply(200, b"data", last_modified="Sun, 09 Sep 2001 01:46:40 GMT")
        if is_silent:
            is_over.wait()
        return b""

    is_over, server = threading.Event(), serve(WebServer(answer))
    monkeypatch.setattr(session, "_HEAD_MS", 50)
    try:
        copy(bare_pool, f"{server.url}/a", target, sync_only=sync_only)
    finally:
        is_over.set()
    assert target.read_bytes() == b"data"
