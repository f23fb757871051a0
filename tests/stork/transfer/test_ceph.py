"""An imitation of Ceph's S3 gateway, which answers as its source says."""

import re

import pytest

from dagman.common.transfer_errors import NoSpace, PermanentError, TransientError
from stork.transfer import file_copy
from stork.transfer.driver_cache import DriverCache
from stork.transfer.walk import entries_of
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy
from tests.stork.transfer.scripted import WebServer, reply


@pytest.fixture
def ceph(serve, monkeypatch):
    """A pool for a gateway with these answers, and the requests that it gets."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def served(answer):
        server = serve(WebServer(answer))
        return serve(DriverCache({"s3": {"endpoint_url": server.url}})), server.requests

    return served


def swift_object(versions):
    """A large object that came by Swift, as the last of `versions`. If-Match is tested on its manifest."""

    def answer(request):
        data, headers = versions[-1], {"etag": f'"{len(versions):032}"', "connection": "close"}
        if request.headers["if-match"]:
            return reply(412, connection="close")
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["range"] or "")):
            return reply(200, data, **headers)
        first, last = int(asked[1]), int(asked[2] or len(data) - 1)
        return reply(
            206, data[first : last + 1], content_range=f"bytes {first}-{last}/{len(data)}", **headers
        )

    return answer


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_large_object_that_came_by_swift_resumes(ceph, target, monkeypatch, streams, is_replaced):
    monkeypatch.setattr(file_copy, "_WORTH_STREAMS", MIB)
    versions = [content(5 * MIB)]
    pool, requests = ceph(swift_object(versions))
    transfer = Transfer(pool, "s3://key:secret@sky/a", target, streams=streams)
    transfer.stop_at(3 * MIB)
    versions += [content(5 * MIB, seed=1)] * is_replaced
    moved = transfer.run().moved
    assert target.read_bytes() == versions[-1] and any(request.headers["range"] for request in requests)
    assert streams > 1 or (moved == 5 * MIB) == is_replaced


@pytest.mark.parametrize(
    ("written", "sent"), [("lab%3Asky", "lab%3Asky"), ("lab%3asky", "lab%3Asky"), ("%3Asky", "%3Asky")]
)
def test_the_bucket_of_a_tenant(ceph, target, written, sent):
    pool, requests = ceph(swift_object([b"data"]))
    url = Url.parse(f"s3://key:secret@{written}/d/a@b")
    copy(pool, url.text, target)
    assert (target.read_bytes(), [request.target for request in requests]) == (b"data", [f"/{sent}/d/a%40b"])


@pytest.mark.parametrize("text", ["s3://lab:sky/a", "s3://key:hidden/rest@sky/a"])
def test_a_plain_colon_may_stand_before_a_secret_and_is_refused(text):
    with pytest.raises(PermanentError, match="TENANT%3ABUCKET") as caught:
        Url.parse(text)
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize(
    ("status", "code", "failure"),
    [
        (403, "QuotaExceeded", NoSpace),
        (507, "InsufficientCapacity", NoSpace),
        (409, "ConcurrentModification", TransientError),
        (403, "UserSuspended", PermanentError),
    ],
)
def test_its_refusals_which_have_no_message(ceph, tmp_path, status, code, failure):
    pool, _ = ceph(lambda _: reply(status, f"<Error><Code>{code}</Code><Message></Message></Error>".encode()))
    (tmp_path / "a").write_bytes(b"x")
    with pytest.raises(failure, match=f"{code}$"):
        copy(pool, tmp_path / "a", "s3://key:secret@sky/a")


def test_a_listing_does_not_vouch_for_what_may_be_the_manifest_of_a_large_object(ceph):
    facts = "<LastModified>2020-01-01T00:00:00Z</LastModified><ETag>1</ETag><Type>Normal</Type>"
    listed = "".join(f"<Contents><Key>{size}</Key><Size>{size}</Size>{facts}</Contents>" for size in "07")
    pool, _ = ceph(lambda _: reply(200, f"<ListBucketResult>{listed}</ListBucketResult>".encode()))
    found = entries_of(pool, Url.parse("s3://key:secret@sky/"))
    assert [(info.version, info.modified) for _, info in found] == [(None, None), ("1", 1577836800)]
