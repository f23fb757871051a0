"""S3: settings, and answers that SeaweedFS never gives."""

import os
from contextlib import closing

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.protocols import new_driver
from stork.protocols.s3.account import S3Account
from stork.transfer.driver_cache import DriverCache
from stork.transfer.folders import Listing, expand, stat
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
    with DriverCache({"s3": {store.bucket: {"profile": "lab"}}}) as pool:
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
    account = S3Account(Url.parse(f"s3://key:secret@{bucket}/a"), {"s3": {"region": "eu-west-1"}})
    assert account.bucket_url().text == expected


def test_the_signature_is_botocores_with_a_session_token_too(bare_pool, scripted, tmp_path, monkeypatch):
    server = scripted(lambda _: reply(200, b"x"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "t")
    copy(bare_pool, "s3://b/größe +%~/a", tmp_path / "a")
    sent = server.requests[0]
    headers = {name: value for name, value in sent.headers.items() if name.lower().startswith("x-amz-")}
    headers = {name.lower(): value for name, value in headers.items()}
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
        (400, "ThrottlingException", TransientError),
        (499, "ClientDisconnected", TransientError),
        (400, "EntityTooSmall", PermanentError),
        (404, "NoSuchBucket", NotFound),
    ],
)
def test_errors_are_classed_by_their_code_and_not_retried_here(
    bare_pool, scripted, tmp_path, status, code, kind
):
    server = scripted(lambda _: error(status, code))
    (tmp_path / "a").write_text("x")
    with pytest.raises(kind):
        copy(bare_pool, tmp_path / "a", "s3://b/a")
    assert len(server.requests) == 1


def test_a_failure_behind_the_status_200_is_a_failure(bare_pool, scripted, tmp_path):
    def answer(request):
        if request.target.endswith("uploads="):
            return reply(200, b"<Result><UploadId>7</UploadId></Result>")
        return error(200, "InternalError") if request.method == "POST" else reply(200, etag="x")

    scripted(answer)
    (tmp_path / "a").write_bytes(content(9 * MIB))
    with pytest.raises(TransientError, match="InternalError"):
        copy(bare_pool, tmp_path / "a", "s3://b/a")


def test_a_listing_is_followed_over_its_pages_and_cannot_lead_outside(bare_pool, scripted, tmp_path):
    def answer(request):
        is_first = "continuation-token=n%2B" not in request.target
        more = "<NextContinuationToken>n+</NextContinuationToken>" * is_first
        keys = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in (first if is_first else ["d/b"]))
        return reply(
            200, f"<ListBucketResult><EncodingType>url</EncodingType>{keys}{more}</ListBucketResult>".encode()
        )

    scripted(answer)
    first = ["d/", "d/a+%2B"]
    pairs = expand(bare_pool, Url.parse("s3://b/d/"), Url.parse(str(tmp_path)))
    assert [pair.source.name for pair in pairs] == ["a +", "b"]
    first = ["d/../../up"]
    with pytest.raises(PermanentError, match="would lead out of the folder"):
        copy_tree(bare_pool, "s3://b/d/", tmp_path)


def test_parts_grow_so_that_their_number_stays_within_the_limit(pool, here, storage):
    storage.configure(s3={"max_upload_parts": 2})
    store = storage.store("s3")
    here.put("a", content(17 * MIB))
    copy(pool, here.url("a"), store.url("a"))
    assert store.client.head_object(Bucket=store.bucket, Key=store.prefix + "a")["ETag"].endswith('-2"')
    assert store.get("a") == content(17 * MIB)


def test_discarding_spares_the_uploads_of_others(pool, here, storage):
    store = storage.store("s3")
    store.client.create_multipart_upload(Bucket=store.bucket, Key=store.prefix + "a")
    here.put("a", content(9 * MIB))
    transfer = Transfer(pool, here.url("a"), store.url("a"))
    transfer.stop_at(8 * MIB)
    assert store.names() == ["a.upload", "a.upload"]
    transfer.discard()
    assert store.names() == ["a.upload"]


def listing(*keys, **fields):
    inside = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    inside += "".join(f"<Contents><Key>{key}</Key><Size>1</Size></Contents>" for key in keys)
    return reply(200, f"<ListBucketResult>{inside}</ListBucketResult>".encode())


def names_in(text):
    with closing(new_driver(Url.parse(text), {})) as driver:
        return [name + "/" * info.is_folder for name, info in driver.entries(Url.parse(text))]


def test_an_object_under_the_key_of_its_folder_fails_alone(scripted, bare_pool):
    scripted(lambda _: listing("d/", "d/a"))
    odd, plain = Listing(bare_pool, Url.parse("s3://b/d/"), Url.parse("s3://b/e/"), True)
    assert ("key ends in /" in odd.problem.reason, plain.name, plain.problem) == (True, "a", None)


def test_a_store_that_refuses_the_second_kind_of_listing(scripted):
    def answer(request):
        if "list-type" in request.target:
            return error(501, "NotImplemented")
        is_first = "marker=d%2Fm" not in request.target
        return listing("d/a", IsTruncated="true", NextMarker="d/m") if is_first else listing("d/z")

    scripted(answer)
    assert names_in("s3://b/d/") == ["a", "z"]


def test_an_empty_page_is_not_the_end(bare_pool, scripted):
    scripted(
        lambda request: (
            listing("d/a")
            if "token" in request.target
            else listing(IsTruncated="true", NextContinuationToken="t")
        )
    )
    assert names_in("s3://b/d/") == ["a"]
    assert stat(bare_pool, Url.parse("s3://b/d/")).is_folder


@pytest.mark.parametrize(
    "answer",
    [
        listing("d/a", IsTruncated="true"),
        listing(IsTruncated="true"),
        listing("d/a", IsTruncated="true", NextContinuationToken="always"),
        listing("elsewhere/a"),
        reply(200, b"<ListAllMyBucketsResult/>"),
        reply(200, b"<ListBucketResult><Contents><Key>d/a</Key></Contents>"),
    ],
)
def test_a_listing_that_cannot_be_finished_is_an_error(scripted, answer):
    scripted(lambda _: answer)
    with pytest.raises((PermanentError, TransientError)) as caught:
        names_in("s3://b/d/")
    assert not isinstance(caught.value, NotFound)


def test_a_store_that_passes_over_the_delimiter_and_odd_keys(scripted):
    scripted(lambda _: listing("d/..", "d//x", "d/a", "d/a/b", "d/a/c/d"))
    assert names_in("s3://b/d/") == ["..", "/", "a", "a/"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("region = cn-north-1", "https://sky.s3.cn-north-1.amazonaws.com.cn"),
        (
            "region = us-gov-west-1\nuse_fips_endpoint = true",
            "https://sky.s3-fips.us-gov-west-1.amazonaws.com",
        ),
        ("endpoint_url = https://s3.invalid/under", "https://s3.invalid/under/sky"),
        ("endpoint_url = https://s3.invalid\ns3 =\n  addressing_style = virtual", "https://sky.s3.invalid"),
        (
            "services = own\n[services own]\ns3 =\n  endpoint_url = http://s3.invalid:9000",
            "http://s3.invalid:9000/sky",
        ),
    ],
)
def test_the_address_follows_the_aws_settings(isolated_home, config, expected):
    (isolated_home / ".aws").mkdir()
    (isolated_home / ".aws/config").write_text(f"[default]\n{config}\n")
    assert S3Account(Url.parse("s3://key:secret@sky/a"), {}).bucket_url().text == expected


def test_a_public_bucket_can_be_read_without_the_keys_and_a_customer_key_is_sent(scripted, tmp_path):
    server = scripted(lambda _: reply(200, b"x"))
    (tmp_path / "key").write_bytes(bytes(32))
    with DriverCache({"s3": {"anonymous": True, "sse_customer_key_file": str(tmp_path / "key")}}) as pool:
        copy(pool, "s3://b/a", tmp_path / "a")
    sent = server.requests[0].headers
    assert (sent["authorization"], sent["x-amz-server-side-encryption-customer-key"]) == (
        None,
        "A" * 43 + "=",
    )


def test_the_authority_that_aws_is_told_to_trust(bare_pool, serve, certificate, target, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", serve(WebServer(lambda _: reply(200, b"x"), certificate[1])).url)
    with pytest.raises(PermanentError, match="bad certificate"):
        copy(bare_pool, "s3://b/a", target)
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate[0])
    assert copy(bare_pool, "s3://b/a", target).size == 1
