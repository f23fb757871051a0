"""S3: settings, and answers that SeaweedFS never gives."""

import os

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from stork.errors import NotFound, PermanentError, TransientError
from stork.protocols import s3_upload
from stork.protocols.s3_account import Account
from stork.transfer import Pool, expand
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree
from tests.stork.transfer.scripted import WebServer, reply


@pytest.fixture(autouse=True)
def own_keys_only(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def scripted(serve, monkeypatch):
    def started(answer):
        server = serve(WebServer(answer))
        for name, value in {
            "ENDPOINT_URL": server.url,
            "ACCESS_KEY_ID": "a",
            "SECRET_ACCESS_KEY": "b",
        }.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        return server

    return started


def error(status, code):
    return reply(status, f"<Error><Code>{code}</Code><Message>Why</Message></Error>".encode())


def test_a_profile_gives_the_keys_and_the_endpoint_and_is_read_again_once_mended(
    storage, here, isolated_home, monkeypatch
):
    store, bed = storage.store("s3"), storage.bed
    store.put("a", b"x")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (isolated_home / ".aws").mkdir()
    profile = f"[profile lab]\naws_access_key_id = {bed['AWS_ACCESS_KEY_ID']}\naws_secret_access_key = "
    with Pool({"s3": {store.bucket: {"profile": "lab"}}}) as pool:
        with pytest.raises(PermanentError, match=r"profile \(lab\) could not be found"):
            copy(pool, store.url("a"), here.url("a"))
        (isolated_home / ".aws/config").write_text(profile + "wrong")
        with pytest.raises(PermanentError, match="SignatureDoesNotMatch"):
            copy(pool, store.url("a"), here.url("a"))
        (isolated_home / ".aws/config").write_text(profile + bed["AWS_SECRET_ACCESS_KEY"])
        assert copy(pool, store.url("a"), here.url("a")).size == 1


@pytest.mark.parametrize(
    ("bucket", "expected"),
    [("sky", "https://sky.s3.eu-west-1.amazonaws.com"), ("a.b", "https://s3.eu-west-1.amazonaws.com/a.b")],
)
def test_the_address_of_a_bucket_at_aws(bucket, expected):
    account = Account(Url.parse(f"s3://key:secret@{bucket}/a"), {"s3": {"region": "eu-west-1"}})
    assert account.bucket_url().text == expected


def test_the_signature_is_botocores_with_a_session_token_too(bare_pool, scripted, tmp_path, monkeypatch):
    server = scripted(lambda _: reply(200, b"x"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "t")
    copy(bare_pool, "s3://b/größe +%~/a", tmp_path / "a")
    sent = server.requests[0]
    headers = {name: value for name, value in sent.headers.items() if name.startswith("x-amz-")}
    request = AWSRequest("GET", server.url + sent.target, headers)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials("a", "b", "t"), "s3", "us-east-1")
    expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert headers["x-amz-security-token"] == "t"
    assert sent.headers["authorization"].endswith(f"Signature={expected}")


def test_a_bucket_in_another_region_is_followed(bare_pool, scripted, tmp_path):
    def answer(request):
        is_right = "/eu-west-1/s3/" in request.headers["authorization"]
        return reply(200, b"x") if is_right else reply(301, x_amz_bucket_region="eu-west-1")

    scripted(answer)
    assert copy(bare_pool, "s3://b/a", tmp_path / "a").size == 1


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (503, "SlowDown", TransientError),
        (400, "RequestTimeout", TransientError),
        (400, "EntityTooSmall", PermanentError),
        (404, "NoSuchBucket", NotFound),
    ],
)
def test_errors_are_classed_by_their_code_and_not_retried_here(
    bare_pool, scripted, tmp_path, status, code, kind
):
    server = scripted(lambda _: error(status, code))
    (tmp_path / "a").write_text("x")
    with pytest.raises(kind) as caught:
        copy(bare_pool, tmp_path / "a", "s3://b/a")
    assert (type(caught.value), len(server.requests)) == (kind, 1)


def test_a_failure_behind_the_status_200_is_a_failure(bare_pool, scripted, tmp_path):
    def answer(request):
        if request.target.endswith("uploads="):
            return reply(200, b"<Result><UploadId>7</UploadId></Result>")
        return error(200, "InternalError") if request.method == "POST" else reply(200, etag="x")

    scripted(answer)
    (tmp_path / "a").write_bytes(content(3 * MIB))
    with pytest.raises(TransientError, match="InternalError"):
        copy(bare_pool, tmp_path / "a", "s3://b/a")


def test_a_listing_is_followed_over_its_pages_and_cannot_lead_outside(bare_pool, scripted, tmp_path):
    def answer(request):
        is_first = "continuation-token=n%2B" not in request.target
        more = "<NextContinuationToken>n+</NextContinuationToken>" * is_first
        keys = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in (first if is_first else ["d/b"]))
        return reply(200, f"<Result><EncodingType>url</EncodingType>{keys}{more}</Result>".encode())

    scripted(answer)
    first = ["d/", "d/a+%2B"]
    pairs = expand(bare_pool, Url.parse("s3://b/d/"), Url.parse(str(tmp_path)))
    assert [pair.source.name for pair in pairs] == ["a +", "b"]
    first = ["d/../../up"]
    with pytest.raises(PermanentError, match="would lead out of the folder"):
        copy_tree(bare_pool, "s3://b/d/", tmp_path)


def test_parts_grow_so_that_their_number_stays_within_the_limit(pool, here, storage, monkeypatch):
    monkeypatch.setattr(s3_upload, "_MAX_PARTS", 2)
    monkeypatch.setattr(s3_upload, "_PART", 5 * MIB)
    store = storage.store("s3")
    here.put("a", content(12 * MIB))
    copy(pool, here.url("a"), store.url("a"))
    assert store.client.head_object(Bucket=store.bucket, Key=store.prefix + "a")["ETag"].endswith('-2"')
    assert store.get("a") == content(12 * MIB)


def test_discarding_spares_the_uploads_of_others(pool, here, storage):
    store = storage.store("s3")
    store.client.create_multipart_upload(Bucket=store.bucket, Key=store.prefix + "a")
    here.put("a", content(3 * MIB))
    transfer = Transfer(pool, here.url("a"), store.url("a"))
    transfer.stop_at(MIB)
    assert store.names() == ["a.upload", "a.upload"]
    transfer.discard()
    assert store.names() == ["a.upload"]
