"""Where a bucket is and who we are there. botocore reads AWS's settings, finds the endpoint and the keys, and
signs. The requests go through libcurl, since botocore's client costs several times what a small file does."""

import base64
import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

from dagman.common.site import Site
from dagman.common.transfer_errors import PermanentError, TransientError, reason_of
from stork.protocols.settings import s3_settings
from stork.protocols.web.http_client import Headers
from stork.urls import TENANT_MARK, Url

_CREATION_HEADERS = {
    "acl": "x-amz-acl",
    "storage_class": "x-amz-storage-class",
    "server_side_encryption": "x-amz-server-side-encryption",
    "sse_kms_key_id": "x-amz-server-side-encryption-aws-kms-key-id",
}
_PATH_ONLY_BUCKET = "_"  # a name that no host can have, so that botocore puts it in the path
_UNSIGNED_CONTENT = Config(s3={"payload_signing_enabled": False})

_lock = threading.Lock()  # so that a program that hands out keys is run once
_regions: dict[tuple[str | None, str], str] = {}  # by endpoint and bucket, as servers have told them


class _Profile(NamedTuple):
    session: botocore.session.Session
    credentials: Any  # botocore's, which renew themselves; None for a public bucket


class _Addressed(Exception):
    """Stops a request of botocore's once its URL is known."""


class S3Account:
    def __init__(self, url: Url, site: Site) -> None:
        self.settings = settings = s3_settings(site, url.host)
        self._bucket = url.host
        self._place = settings.get("endpoint_url"), url.host
        self._own_keys = Credentials(url.user, url.password) if url.password else None
        self._last_keys: object = None  # that signed a request
        self._profile = self._read_profile()
        with _aws_errors():
            session = self._profile.session
            usual_region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
            self.ca_file: str | None = session.get_config_variable("ca_bundle")
        self.region: str = _regions.get(self._place) or settings.get("region") or usual_region or "us-east-1"
        self.customer_key_headers = _customer_key_headers(settings.get("sse_customer_key_file"))

    @property
    def is_anonymous(self) -> bool:
        return not (self._own_keys or self._profile.credentials)

    @property
    def creation_headers(self) -> Headers:
        """What the settings say of a new object."""
        settings = self.settings
        if "sse_kms_key_id" in settings:
            settings = {"server_side_encryption": "aws:kms", **settings}
        return {header: settings[name] for name, header in _CREATION_HEADERS.items() if name in settings}

    def move_to(self, region: str) -> None:
        self.region = _regions[self._place] = region

    def bucket_url(self) -> Url:
        """With no slash at its end."""
        endpoint = self.settings.get("endpoint_url")
        if endpoint and not endpoint.lower().startswith(("http://", "https://")):
            raise PermanentError("the S3 endpoint URL must begin with http:// or https://")
        has_tenant = TENANT_MARK in self._bucket  # which botocore refuses
        bucket = _PATH_ONLY_BUCKET if has_tenant else self._bucket
        with _lock, _aws_errors():
            url = Url.parse(_address(self._profile.session, endpoint, self.region, bucket))
        if has_tenant:
            url = url.with_path(url.parent.written_path + self._bucket)
        return url.with_path(url.written_path.removesuffix("/"))

    def signed(self, method: str, url: str, headers: Headers, content: bytes) -> Headers:
        """The headers, with a signature that covers them all."""
        if self.settings.get("requester_pays"):
            headers = {**headers, "x-amz-request-payer": "requester"}
        if self.is_anonymous:
            return headers
        self._last_keys = keys = self._keys()
        request = AWSRequest(method, url, headers, content)
        if "Content-MD5" in headers:  # which is signed, and stands for the content
            request.context["client_config"] = _UNSIGNED_CONTENT
        S3SigV4Auth(keys, "s3", self.region).add_auth(request)
        return dict(request.headers.items())

    def finds_new_keys(self) -> bool:
        """After a refusal: read the settings again, since a login tool may have rewritten them."""
        if self._own_keys or self.settings.get("anonymous"):
            return False
        _profile.cache_clear()
        self._profile = self._read_profile()
        return not self.is_anonymous and self._keys() != self._last_keys

    def _keys(self) -> Any:
        try:
            return (self._own_keys or self._profile.credentials).get_frozen_credentials()
        except Exception as error:
            # Keys that were there before may be there again: a renewal can fail for a moment.
            raise _no_keys(error, may_pass=self._last_keys is not None) from None

    def _read_profile(self) -> _Profile:
        needs_keys = not (self._own_keys or self.settings.get("anonymous"))
        environment = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "HOME")))
        with _lock, _aws_errors():
            return _profile(self.settings.get("profile"), needs_keys, environment)


@lru_cache(maxsize=16)
def _profile(name: str | None, needs_keys: bool, _environment: object) -> _Profile:
    session = botocore.session.Session(profile=name)
    session.register_component("data_loader", _loader())
    return _Profile(session, session.get_credentials() if needs_keys else None)


@lru_cache(maxsize=1)
def _loader() -> Any:
    """Shared, so that the description of S3 is parsed and held once."""
    return botocore.session.Session().get_component("data_loader")


@lru_cache(maxsize=16)
def _address(session: botocore.session.Session, endpoint: str | None, region: str, bucket: str) -> str:
    """Where `aws` would send a request for the bucket, given its partition, addressing style and so on."""

    def stop(request: AWSRequest, **_: object) -> None:
        raise _Addressed(request.url)

    client: Any = session.create_client(
        "s3", region, endpoint_url=endpoint, config=Config(signature_version=UNSIGNED)
    )
    client.meta.events.register_first("request-created.s3", stop)
    try:
        client.head_bucket(Bucket=bucket)
    except _Addressed as found:
        return str(found.args[0])
    raise AssertionError("botocore announces every request")


@contextmanager
def _aws_errors() -> Iterator[None]:
    try:
        yield
    except (PermanentError, TransientError):
        raise
    except Exception as error:
        raise _no_keys(error) from None


def _no_keys(error: Exception, may_pass: bool = False) -> PermanentError | TransientError:
    _profile.cache_clear()  # so that settings which the user then mends are read again
    may_pass |= isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    said = str(error) if isinstance(error, exceptions.BotoCoreError | exceptions.ClientError) else ""
    return (TransientError if may_pass else PermanentError)(
        f"cannot use the AWS settings or get the keys: {' '.join(said.split())[:300] or type(error).__name__}"
    )


def _customer_key_headers(path: str | None) -> Headers:
    if path is None:
        return {}
    try:
        with open(os.path.expanduser(path), "rb") as file:
            key = file.read(33)
    except OSError as error:
        raise PermanentError(f"cannot read the key file {path}: {reason_of(error)}") from None
    if len(key) != 32:
        raise PermanentError(f"the key file {path} must hold exactly 32 bytes")
    name = "x-amz-server-side-encryption-customer"
    return {
        f"{name}-algorithm": "AES256",
        f"{name}-key": base64.b64encode(key).decode(),
        f"{name}-key-md5": base64.b64encode(hashlib.md5(key, usedforsecurity=False).digest()).decode(),
    }
