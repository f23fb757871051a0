"""Signed requests to one bucket, and what its refusals mean."""

import re
from html import unescape
from urllib.parse import quote
from xml.etree.ElementTree import Element

from dagman.common.site import Site
from dagman.common.transfer_errors import NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.driver import ProtocolDriver
from stork.protocols.errors import already_there
from stork.protocols.s3.account import S3Account
from stork.protocols.s3.listing import UnknownRequest
from stork.protocols.web.http_client import Body, Headers, HttpClient, HttpOrigin, Response
from stork.urls import Url

_PASSING = {"BadDigest", "ExpiredToken", "IncompleteBody", "InternalError", "RequestTimeout", "SlowDown"}
_PASSING |= {"ConditionalRequestConflict", "InvalidPart", "NoSuchUpload", "OperationAborted", "InvalidDigest"}
_PASSING |= {"KMS.ThrottlingException", "TokenRefreshRequired", "XAmzContentSHA256Mismatch"}
_PASSING |= {"BandwidthLimitExceeded", "RequestLimitExceeded", "RequestThrottled", "ThrottlingException"}
_PASSING |= {"ClientDisconnected", "ConcurrentModification", "PriorRequestNotComplete", "Throttling"}
_ABOUT_KEYS = {"", "AccessDenied", "ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "InvalidTokenId"}
_ABOUT_KEYS |= {"SignatureDoesNotMatch", "TokenRefreshRequired"}
_ADVICE = {
    "AccessDenied": "If its readers pay for this bucket, set requester_pays = true under [s3] in dagman.toml.",
    "ExpiredToken": "Renew your AWS keys.",
    "InvalidObjectState": "Bring it back from the archive first, with aws s3api restore-object.",
    "RequestTimeTooSkewed": "This machine's clock is wrong.",
}


class BucketClient(ProtocolDriver):
    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self.account = S3Account(url, site)
        self.checks_md5 = False  # True once the store has been seen to refuse a wrong Content-MD5
        self._aim()
        self._client = HttpClient(self, site, self.account.ca_file)

    def explain(self, error: Exception) -> TransferError | None:
        return self._client.explain(error) or super().explain(error)

    def interrupt(self) -> None:
        self._client.interrupt()

    def close(self) -> None:
        self._client.close()

    def request(
        self,
        method: str,
        url: Url,
        query: dict[str, str] | None = None,
        headers: Headers | None = None,
        body: bytes | Body | None = None,
    ) -> Response:
        """A Body is a file, with its Content-MD5 among the headers."""
        fields = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted((query or {}).items()))
        path = quote(url.path) + (f"?{fields}" if fields else "")
        response = self._send(method, path, headers or {}, body)
        for remedy in (self._finds_region, self._finds_keys):
            if response.status >= 300 and remedy(response):
                response = self._send(method, path, headers or {}, body)
        return response

    def document(
        self,
        method: str,
        url: Url,
        query: dict[str, str],
        headers: Headers | None = None,
        body: bytes | None = None,
    ) -> Element:
        """The XML that answers a request, in which a failure can hide behind the status 200."""
        response = self.check(self.request(method, url, query, headers, body))
        if (root := response.document()).tag.endswith("Error"):
            response.status = 500
            raise self._explained(response, root.findtext("{*}Code", ""), root.findtext("{*}Message", ""))
        return root

    def check(self, response: Response) -> Response:
        if response.status >= 300:
            raise self._refusal(response)
        return response

    def _finds_region(self, response: Response) -> bool:
        if response.status not in (301, 307, 400):
            return False
        region = response.headers.get("x-amz-bucket-region") or _said(response, "Region")
        if region == self.account.region or not re.fullmatch("[A-Za-z0-9-]+", region):
            return False
        self.account.move_to(region)
        self._aim()
        return True

    def _finds_keys(self, response: Response) -> bool:
        is_refused = response.status in (400, 401, 403) and _said(response, "Code") in _ABOUT_KEYS
        return is_refused and self.account.finds_new_keys()

    def _refusal(self, response: Response) -> TransferError:
        code, message = _said(response, "Code"), _said(response, "Message")
        response.drain()
        return self._explained(response, code, message)

    def _explained(self, response: Response, code: str, message: str) -> TransferError:
        said = f"{code}: {message[:200].rstrip('.')}" if code and message else code
        said += f". {_ADVICE[code]}" if code in _ADVICE else ""
        if code == "NoSuchBucket":
            return NotFound("no such bucket")
        if response.status == 412:
            return already_there()
        if re.search("Quota|StorageFull", code):
            return NoSpace(f"the server answered {said}")
        if (code in _PASSING and response.status < 500) or response.status == 307:
            return TransientError(f"the server answered {said or response.status}")
        if response.status == 400 and not code and "x-amz-request-id" not in response.headers:
            return TransientError("the server got a broken request")  # cut short on its way, before S3 saw it
        if response.status == 403 and self.account.is_anonymous:
            return PermanentError("access denied, and no AWS keys were sent. Set AWS_PROFILE or the keys.")
        error = response.refusal(said)
        return UnknownRequest(error.reason) if response.status in (400, 501) else error

    def _aim(self) -> None:
        bucket = self.account.bucket_url()
        self._origin, self._root = HttpOrigin.of(bucket), bucket.written_path

    def _send(self, method: str, path: str, headers: Headers, body: bytes | Body | None) -> Response:
        target = self._root + path
        content = body if isinstance(body, bytes) else b""
        headers = self.account.signed(method, self._origin.text + target, headers, content)
        return self._client.request(method, self._origin, target, headers, body)


def _said(response: Response, name: str) -> str:
    """One field of an error, which need not be whole or valid XML."""
    found = re.search(f"<{name}>([^<]*)", response.excerpt())
    return unescape(found[1]) if found else ""
