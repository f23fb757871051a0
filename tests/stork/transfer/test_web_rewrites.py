"""A file that is rewritten in place while a web server sends it."""

from email.utils import formatdate

import pytest

from dagman.common.transfer_errors import TransientError
from tests.stork.transfer.copying import MIB, Transfer, copy
from tests.stork.transfer.scripted import WebServer, reply

NOW, EARLIER = formatdate(1e9, usegmt=True), formatdate(1e9 - 1000, usegmt=True)
STORED = {"accept_ranges": "bytes"}
EXPORTED = {"etag": '"1"', "last_modified": NOW, "content_disposition": "inline; filename=a", **STORED}
BEFORE_AND_AFTER = {
    "both marks": ({"etag": '"1"', "last_modified": EARLIER}, {"etag": '"2"', "last_modified": NOW}),
    "only a time": ({"last_modified": EARLIER}, {"last_modified": NOW}),
    "only an ETag": ({"etag": '"1"', **STORED}, {"etag": '"2"', **STORED}),
    "within one second": ({"etag": '"1"', "last_modified": NOW, **STORED},) * 2,
}


def answer_with(request, body, headers):
    first = int((request.headers["range"] or "bytes=0-")[6:].partition("-")[0])
    return reply(
        206 if first else 200,
        body[first:] if request.method == "GET" else b"",
        content_length=len(body) - first,
        content_range=f"bytes {first}-{len(body) - 1}/{len(body)}" if first else None,
        date=NOW,
        **headers,
    )


@pytest.mark.parametrize("size", [10, 2 * MIB])
@pytest.mark.parametrize("marks", BEFORE_AND_AFTER)
def test_mixed_bytes_are_neither_delivered_nor_built_on(bare_pool, serve, target, marks, size):
    (before, after), new = BEFORE_AND_AFTER[marks], b"n" * size

    def answer(request):
        is_first = len(server.requests) == 1
        return answer_with(request, b"old" + new[3:] if is_first else new, before if is_first else after)

    server = serve(WebServer(answer))
    transfer = Transfer(bare_pool, f"{server.url}/a", target)
    with pytest.raises(TransientError, match="changed while"):
        transfer.run()
    assert not target.exists()
    transfer.run()
    assert target.read_bytes() == new


@pytest.mark.parametrize("marks", BEFORE_AND_AFTER)
@pytest.mark.parametrize(
    "refusal",
    [reply(403), reply(200, b"Expired", content_type="text/html"), b""],
    ids=["403", "a page", "hangs up"],
)
def test_a_link_for_one_request_is_delivered(bare_pool, serve, target, marks, refusal):
    def answer(request):
        return refusal if server.requests[1:] else answer_with(request, b"data", BEFORE_AND_AFTER[marks][0])

    server = serve(WebServer(answer))
    copy(bare_pool, f"{server.url}/a?ticket=1", target)
    assert target.read_bytes() == b"data"


def test_a_server_that_refuses_head_is_asked_again_by_get(bare_pool, serve, target):
    def answer(request):
        is_later = len(server.requests) > 1
        body, headers = b"new" if is_later else b"old", BEFORE_AND_AFTER["both marks"][is_later]
        return reply(405) if request.method == "HEAD" else answer_with(request, body, headers)

    server = serve(WebServer(answer))
    with pytest.raises(TransientError, match="changed while"):
        copy(bare_pool, f"{server.url}/a", target)


@pytest.mark.parametrize("headers", [{}, {"last_modified": NOW}, {"etag": 'W/"1"'}, EXPORTED], ids=str)
def test_a_scripts_output_is_asked_for_once(bare_pool, serve, target, headers):
    server = serve(WebServer(lambda request: answer_with(request, b"%d" % len(server.requests), headers)))
    copy(bare_pool, f"{server.url}/a", target)
    assert (target.read_bytes(), len(server.requests)) == (b"1", 1)
