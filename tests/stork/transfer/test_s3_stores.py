"""Kinds of bucket on MinIO, which checks signatures, and the habits of other stores put in front of it."""

import hashlib
import json
import os
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from dagman.common.transfer_errors import PermanentError, TransientError
from stork.protocols import new_driver
from stork.protocols.driver import Info
from stork.transfer.folders import stat
from stork.urls import Url
from tests.stork.servers import BucketStore, Fault
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree
from tests.stork.transfer.scripted import Relay, edited, reply

SIZES = [10, 9 * MIB]  # in one piece, and in parts


def error(status, code):
    return reply(status, f"<Error><Code>{code}</Code></Error>".encode(), x_amz_request_id=1)


def settle(storage, **settings):
    storage.site["s3"]["other"].update(settings)


@pytest.fixture
def with_habit(storage, serve):
    def store_with(quirk):
        store = storage.store("minio")
        store.relay = serve(Relay(urlsplit(storage.other_bed["MINIO_ENDPOINT_URL"]).port, quirk))
        settle(storage, endpoint_url=store.relay.url)
        return store

    return store_with


@pytest.mark.parametrize("size", SIZES)
def test_every_header_that_aws_wants_signed_is_signed_and_all_content_has_a_checksum(
    pool, here, storage, with_habit, size
):
    store = with_habit(lambda request, forward: forward(request))
    settle(storage, requester_pays=True, storage_class="REDUCED_REDUNDANCY")
    here.put("a", content(size))
    copy(pool, here.url("a"), store.url("a"))
    copy_tree(pool, store.url(), here.url("back"))
    assert here.get("back/a") == content(size)
    assert (
        store.client.head_object(Bucket="other", Key=store.prefix + "a")["StorageClass"]
        == "REDUCED_REDUNDANCY"
    )
    for request in store.relay.requests:
        signed = re.search("SignedHeaders=([^,]*)", request.headers["authorization"])[1].split(";")
        assert {
            name for name in map(str.lower, request.headers) if name.startswith(("x-amz-", "content-md5"))
        } <= {*signed}
        assert request.headers["x-amz-request-payer"] == "requester"
        assert request.method != "PUT" or request.headers["content-md5"]


def test_nobody_pays_without_having_said_so(pool, here, with_habit):
    store = with_habit(lambda *_: error(403, "AccessDenied"))
    with pytest.raises(PermanentError, match="requester_pays = true"):
        stat(pool, Url.parse(store.url("a")))
    assert not any(request.headers["x-amz-request-payer"] for request in store.relay.requests)


@pytest.mark.parametrize("size", SIZES)
def test_a_locked_bucket(pool, here, storage, size):
    minio, name = storage.store("minio"), f"locked-{uuid.uuid4().hex[:12]}"
    client = minio.client
    client.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    rule = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    client.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=rule)
    storage.configure(s3={name: storage.site["s3"]["other"]})
    store = BucketStore(client, name, "d", f"{Url.parse(minio.base).login}@")
    here.put("a", content(size))
    copy(pool, here.url("a"), store.url("a"))
    stored = client.get_object(Bucket=name, Key="d/a")
    assert (stored["Body"].read(), stored["ObjectLockMode"]) == (content(size), "GOVERNANCE")
    client.delete_object(
        Bucket=name, Key="d/a", VersionId=stored["VersionId"], BypassGovernanceRetention=True
    )
    client.delete_bucket(Bucket=name)


@pytest.mark.parametrize("size", [50_000, 9 * MIB])
def test_under_kms_damage_is_refused_and_a_sound_copy_verified(pool, here, storage, size):
    store = storage.store("minio", proxied=True)
    settle(storage, sse_kms_key_id="test")
    here.put("a", content(size))
    store.proxy.inject(Fault("damage", 20_000, "up"))
    transfer = Transfer(pool, here.url("a"), store.url("a"), verify_checksum=True)
    with pytest.raises(TransientError, match="Digest"):
        transfer.run()
    assert store.get("a") is None
    transfer.run()
    assert (
        store.client.head_object(Bucket="other", Key=store.prefix + "a")["ServerSideEncryption"] == "aws:kms"
    )
    copy(pool, store.url("a"), here.url("b"), verify_checksum=True)
    assert (store.names(), here.get("b")) == (["a"], content(size))


@pytest.mark.parametrize("size", SIZES)
def test_a_store_whose_etags_only_look_like_md5(pool, here, with_habit, size):
    def quirk(request, forward):
        if request.method == "POST" and request.body:  # the list of parts, which cannot be signed again here
            assert request.body.count(b'ETag>"' + b"0" * 32) == 2
            store.put("a", content(size))
            return reply(200, b"<CompleteMultipartUploadResult/>")
        return re.sub(rb'etag: "\w{32}"', b'etag: "%b"' % (b"0" * 32), forward(request), count=1)

    store = with_habit(quirk)
    here.put("a", content(size))
    copy(pool, here.url("a"), store.url("a"))
    copy(pool, store.url("a"), here.url("b"), verify_checksum=True)
    assert store.get("a") == here.get("b") == content(size)


@pytest.mark.parametrize("size", SIZES)
def test_damage_is_found_in_a_store_that_passes_over_the_checksum(pool, here, with_habit, size):
    def quirk(request, forward):
        if request.method != "PUT":
            return forward(request)
        if "partNumber" not in request.target:
            store.put("a", b"!" + request.body[1:])
        return reply(200, etag=hashlib.md5(b"!" + request.body[1:]).hexdigest())

    store = with_habit(quirk)
    here.put("a", content(size))
    with pytest.raises(TransientError, match="damaged"):
        copy(pool, here.url("a"), store.url("a"))
    assert store.get("a") is None


@pytest.mark.parametrize("size", SIZES)
def test_a_store_that_refuses_conditions(pool, here, with_habit, size):
    store = with_habit(
        lambda request, forward: (
            error(501, "NotImplemented") if request.headers["if-none-match"] else forward(request)
        )
    )
    here.put("a", content(size))
    copy(pool, here.url("a"), store.url("a"), if_exists="fail")
    assert store.get("a") == content(size)


def test_an_upload_that_was_called_complete_is_looked_for(pool, here, with_habit):
    done = reply(200, b' \n <?xml version="1.0"?><CompleteMultipartUploadResult/>')
    store = with_habit(
        lambda request, forward: done if request.method == "POST" and request.body else forward(request)
    )
    here.put("a", content(9 * MIB))
    with pytest.raises(TransientError, match="has no object"):
        copy(pool, here.url("a"), store.url("a"))


def test_keys_without_the_right_to_list_parts_start_over(pool, here, with_habit):
    store = with_habit(
        lambda request, forward: (
            error(403, "AccessDenied") if "part-number-marker" in request.target else forward(request)
        )
    )
    here.put("a", content(10 * MIB))
    transfer = Transfer(pool, here.url("a"), store.url("a"))
    transfer.stop_at(9 * MIB)
    transfer.run()
    assert (store.names(), store.get("a")) == (["a"], content(10 * MIB))


def test_a_web_page_is_no_object_and_no_listing_and_confirms_nothing(pool, here, with_habit):
    store = with_habit(lambda *_: reply(200, b"<html><body>Sign in</body></html>", content_type="text/html"))
    here.put("a", b"good")
    for source, destination in (
        (store.url("a"), here.url("a")),
        (store.url(), here.url()),
        (here.url("a"), store.url("a")),
    ):
        with pytest.raises((PermanentError, TransientError), match="Is the S3 endpoint right"):
            copy_tree(pool, source, destination, recursive=False)
    assert here.get("a") == b"good"


def test_a_region_that_is_named_only_in_the_error_is_followed(pool, here, storage):
    store = storage.store("minio")
    store.put("a", b"x")
    settle(storage, region="eu-west-1", endpoint_url=storage.other_bed["MINIO_ENDPOINT_URL"] + "/")
    assert copy(pool, store.url("a"), here.url("a")).size == 1


@pytest.mark.parametrize("source", ["file", "process"])
def test_keys_that_are_renewed_between_two_parts_cost_no_attempt(
    pool, here, storage, with_habit, isolated_home, monkeypatch, source
):
    def hand_out(token):
        user, password = storage.other_bed["OTHER_USER"], storage.other_bed["OTHER_PASSWORD"]
        keys = {"Version": 1, "AccessKeyId": user, "SecretAccessKey": password + token}
        (isolated_home / "keys").write_text(json.dumps(keys))
        lines = {
            "file": f"aws_access_key_id = {user}\naws_secret_access_key = {password}{token}",
            "process": f"credential_process = cat {isolated_home}/keys",
        }
        (isolated_home / ".aws/credentials").write_text(f"[default]\n{lines[source]}\n")

    def quirk(request, forward):
        if "partNumber=2" in request.target:
            hand_out("")
            return forward(request)
        if len(store.relay.requests) > 2:
            return forward(request)
        # These came with the older keys, which MinIO does not know.
        if request.method == "POST":
            return reply(200, f"<Result><UploadId>{upload}</UploadId></Result>".encode(), connection="close")
        return reply(
            200,
            connection="close",
            etag=store.client.upload_part(**key, UploadId=upload, PartNumber=1, Body=request.body)["ETag"],
        )

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (isolated_home / ".aws").mkdir()
    store = with_habit(quirk)
    key = {"Bucket": "other", "Key": store.prefix + "a"}
    upload = store.client.create_multipart_upload(**key)["UploadId"]
    hand_out("older")
    here.put("a", content(9 * MIB))
    copy(pool, here.url("a"), f"s3://other/{store.prefix}a")
    assert store.get("a") == content(9 * MIB)
    assert sum("partNumber=2" in request.target for request in store.relay.requests) == 2


def test_keys_that_have_expired_are_waited_for(pool, with_habit):
    store = with_habit(
        lambda request, _: (
            reply(400, x_amz_request_id=1) if request.method == "HEAD" else error(400, "ExpiredToken")
        )
    )
    with pytest.raises(TransientError, match="Renew your AWS keys"):
        stat(pool, Url.parse(store.url("a")))


@pytest.mark.parametrize("kind", ["s3", "minio"])
@pytest.mark.parametrize("size", SIZES)
def test_the_time_is_kept_as_rclone_keeps_it(pool, here, storage, kind, size):
    store = storage.store(kind)
    here.put("a", content(size))
    os.utime(here.folder / "a", (1e9, 1e9 + 0.25))
    copy(pool, here.url("a"), store.url("a"))
    copy(pool, store.url("a"), here.url("b"))
    stored = store.client.head_object(Bucket=store.bucket, Key=store.prefix + "a")["Metadata"]
    assert ([*stored.values()], (here.folder / "b").stat().st_mtime) == (["1000000000.25"], 1e9 + 0.25)


@pytest.mark.parametrize("kind", ["s3", "minio"])
def test_parts_go_at_once_and_in_any_order_and_outlast_an_attempt(storage, kind):
    store, whole, token = storage.store(kind), content(25 * MIB), {}
    url, source = Url.parse(store.url("a")), Info(len(whole))

    def attempt(stored, starts):
        def send(start):
            with closing(new_driver(url, storage.site)) as stream:
                upload.write_part(
                    stream, iter([whole[start : start + step]]), start, len(whole[start : start + step])
                )

        upload = driver.upload(url, "test", token, lambda: None)
        step = upload.part_size(len(whole))
        standing = upload.begin_parts(source, stored)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(send, starts))
        return upload, standing

    with closing(new_driver(url, storage.site)) as driver:
        attempt(set(), [24 * MIB, 8 * MIB])
        upload, standing = attempt({0, 8 * MIB, 24 * MIB}, [16 * MIB, 0])
        assert standing == {8 * MIB, 24 * MIB}
        upload.end_parts(source)
        assert upload.is_copy_of(iter([whole]))
        upload.publish(replace=True)
    assert (store.names(), store.get("a")) == (["a"], whole)


@pytest.mark.parametrize("kind", ["s3", "minio"])
def test_keys_that_xml_cannot_hold(pool, here, storage, kind):
    store, names = storage.store(kind), ["a\x01b", "c\rd", "e+f g", "h%41 +/i"]
    for name in names:
        store.put(name, b"x")
        storage.callback(store.client.delete_object, Bucket=store.bucket, Key=store.prefix + name)
    copy_tree(pool, store.url(), here.url())
    assert here.names() == names


def test_a_listing_without_its_token_goes_on_by_markers(pool, here, with_habit):
    def quirk(request, forward):
        if "list-type" not in request.target:
            return forward(request)
        first = edited(forward(request), rb"(?s)</Contents>.*</Contents>", b"</Contents>")
        return edited(first, b"<IsTruncated>false", b"<IsTruncated>true")

    store = with_habit(quirk)
    for name in "abc":
        store.put(name, b"x")
    copy_tree(pool, store.url(), here.url())
    assert here.names() == ["a", "b", "c"]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_parts_from_an_earlier_attempt_are_verified_under_kms(pool, storage, is_damaged):
    source, store = storage.store("http", proxied=True), storage.store("minio")
    settle(storage, sse_kms_key_id="test")
    source.put("a", content(18 * MIB))
    source.proxy.inject(Fault("damage", MIB, "down") if is_damaged else None)
    transfer = Transfer(pool, source.url("a"), store.url("a"), verify_checksum=True)
    transfer.stop_at(17 * MIB)
    if is_damaged:
        with pytest.raises(TransientError, match="checksum differs"):
            transfer.run()
    assert transfer.run().moved == (18 if is_damaged else 10) * MIB
    assert store.get("a") == content(18 * MIB)


def test_a_store_that_takes_no_parts(pool, here, storage, with_habit):
    store = with_habit(
        lambda request, forward: (
            error(501, "NotImplemented") if request.method == "POST" else forward(request)
        )
    )
    here.put("a", content(9 * MIB))
    with pytest.raises(PermanentError, match="max_upload_parts = 1"):
        copy(pool, here.url("a"), store.url("a"))
    settle(storage, max_upload_parts=1)
    copy(pool, here.url("a"), store.url("a"), verify_checksum=True)
    assert store.get("a") == content(9 * MIB)
