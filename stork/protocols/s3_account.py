"""Where a bucket is and who we are there. botocore reads AWS's settings and finds the keys; we sign, since
a request through its client costs several times what the rest of a small file does."""

import hashlib
import hmac
import os
import threading
import time
from functools import lru_cache
from typing import Any, NamedTuple

from dagman.language.site import Site
from stork.errors import PermanentError, TransientError
from stork.protocols.http_wire import Headers
from stork.protocols.settings import s3_settings
from stork.urls import Url

_UNSIGNED = "UNSIGNED-PAYLOAD"  # the content is checked by its MD5

_lock = threading.Lock()  # so that a program that hands out keys is run once


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None = None


class _Profile(NamedTuple):
    credentials: Any  # botocore's, which renew themselves; None for a public bucket
    endpoint_url: str | None
    region: str | None
    ca_file: str | None


class Account:
    def __init__(self, url: Url, site: Site) -> None:
        settings = s3_settings(site, url.host)
        self._bucket = url.host
        self._own_keys = Keys(url.user, url.password) if url.password else None
        environment = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "HOME")))
        with _lock:
            self._profile = _profile(settings.get("profile"), not self._own_keys, environment)
        self._endpoint_url = settings.get("endpoint_url") or self._profile.endpoint_url
        self.region = settings.get("region") or self._profile.region or "us-east-1"
        self.ca_file = self._profile.ca_file

    @property
    def is_anonymous(self) -> bool:
        return not (self._own_keys or self._profile.credentials)

    def bucket_url(self) -> Url:
        if self._endpoint_url:
            if not self._endpoint_url.lower().startswith(("http://", "https://")):
                raise PermanentError("the S3 endpoint URL must begin with http:// or https://")
            return Url.parse(self._endpoint_url).child(self._bucket)
        host = f"s3.{self.region}.amazonaws.com{'.cn' if self.region.startswith('cn-') else ''}"
        # The certificate covers no name with a dot in it.
        if "." in self._bucket or "_" in self._bucket or not self._bucket.islower():
            return Url("https", f"/{self._bucket}", host)
        return Url("https", "", f"{self._bucket}.{host}")

    def signature(self, method: str, authority: str, path: str, query: str) -> Headers:
        """Signature version 4. `path` and `query` are escaped, and the query is sorted."""
        if self.is_anonymous:
            return {}
        keys = self._own_keys or self._current_keys()
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = {"x-amz-content-sha256": _UNSIGNED, "x-amz-date": now}
        if keys.token:
            headers["x-amz-security-token"] = keys.token
        names = ";".join(["host", *headers])
        lines = "".join([f"{name}:{value}\n" for name, value in headers.items()])
        request = f"{method}\n{path}\n{query}\nhost:{authority}\n{lines}\n{names}\n{_UNSIGNED}"
        scope = f"{now[:8]}/{self.region}/s3/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signed = hmac.new(_signing_key(keys.secret_key, scope), text.encode(), "sha256").hexdigest()
        headers["Authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, SignedHeaders={names}, Signature={signed}"
        )
        return headers

    def _current_keys(self) -> Keys:
        try:
            return Keys(*self._profile.credentials.get_frozen_credentials()[:3])
        except Exception as error:
            raise _no_keys(error) from None


def forget_profiles() -> None:
    """After a refusal, so that settings which the user then mends are read again."""
    _profile.cache_clear()


@lru_cache(maxsize=16)
def _profile(name: str | None, needs_keys: bool, _environment: object) -> _Profile:
    import botocore.session
    from botocore.configprovider import ConfiguredEndpointProvider

    try:
        session = botocore.session.Session(profile=name)
        endpoint = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
        return _Profile(
            session.get_credentials() if needs_keys else None,
            endpoint.provide(),
            os.environ.get("AWS_REGION") or session.get_config_variable("region"),
            session.get_config_variable("ca_bundle"),
        )
    except Exception as error:
        raise _no_keys(error) from None


def _no_keys(error: Exception) -> PermanentError | TransientError:
    from botocore import exceptions

    forget_profiles()
    is_outage = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    said = str(error) if isinstance(error, exceptions.BotoCoreError | exceptions.ClientError) else ""
    return (TransientError if is_outage else PermanentError)(
        f"cannot get the AWS keys: {said[:300] or type(error).__name__}"
    )


@lru_cache(maxsize=16)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
