"""What sabre/dav, and so Nextcloud and ownCloud, say beyond a status: why they refuse, and what is shared."""

import re
from html import unescape

from dagman.common.transfer_errors import PermanentError, TransferError, TransientError
from stork.protocols.web.http_client import Response

SHARING_QUESTION = (
    b'<?xml version="1.0"?><propfind xmlns="DAV:"><prop><share-types xmlns="http://owncloud.org/ns"/>'
    b'<is-mount-root xmlns="http://nextcloud.org/ns"/></prop></propfind>'
)
_LONGEST_MESSAGE = 300


class NameRefused(PermanentError):
    """The server has no file or folder by such a name, however it is written."""


def explained_refusal(response: Response) -> TransferError:
    """The error that an answer stands for, with the server's reason if it gives one."""
    message = _field(response, "s:message")[:_LONGEST_MESSAGE].rstrip(".")
    if _field(response, "o:retry") == "true":
        return TransientError(f"the server answered {response.status} {message}")
    if _field(response, "s:exception").endswith("\\InvalidPath"):
        return NameRefused(f"the server refuses the name: {message}. Choose another, or exclude the file.")
    return response.refusal(message)


def got_short_upload(response: Response) -> bool:
    """Of the answer to a PUT: fewer bytes were stored than announced, as after a cut or a limit on the way."""
    return _field(response, "s:exception") == "Sabre\\DAV\\Exception\\BadRequest"


def is_sabre_refusal(response: Response) -> bool:
    return bool(_field(response, "s:exception"))


def tells_of_share(response: Response) -> bool:
    """Of the answer to SHARING_QUESTION: the file itself is shared, by its owner or with us."""
    facts = response.document()
    return facts.find(".//{*}share-type") is not None or facts.findtext(".//{*}is-mount-root") == "true"


def _field(response: Response, name: str) -> str:
    if response.status < 400 or response.open_ended or "xml" not in response.headers.get("content-type", ""):
        return ""
    found = re.search(rf"<{name}\b[^<>]{{0,200}}>([^<]*)", response.excerpt())
    return " ".join(unescape(found[1]).split()) if found else ""
