"""Passwords and tokens, from where users keep them."""

import os
import re
import tempfile
from codecs import BOM_UTF8
from functools import cache
from typing import IO, Any

import pycurl

from dagman.common.transfer_errors import PermanentError, reason_of
from stork.protocols.web.curlrc import read_curlrc


def netrc_options(host: str, any_host: bool = True) -> dict[int, Any]:
    """Options that have libcurl log in by `.netrc`. Its `default` counts only if `any_host`.

    They beat a password in the URL. A user name picks an entry only from the URL, not as an option."""
    path = os.path.expanduser(os.environ.get("NETRC") or read_curlrc().get("netrc-file") or "~/.netrc")
    try:
        with open(path, "rb") as file:
            text = file.read()
    except FileNotFoundError:
        text = b""
    except OSError as error:
        raise PermanentError(f"cannot read {path}: {reason_of(error)}") from None
    entry = rb'machine\s+"?%b(?![^\s"])' % re.escape(host.encode()) + b"|default" * any_host
    is_known = re.search(entry, re.sub(rb"(?m)^\s*#.*", b"", text), re.IGNORECASE)
    if is_known and text.startswith(BOM_UTF8):  # libcurl would pass over the first entry
        path = f"/dev/fd/{_nameless_file(text.removeprefix(BOM_UTF8)).fileno()}"
    return {
        pycurl.NETRC: pycurl.NETRC_REQUIRED if is_known else pycurl.NETRC_IGNORED,
        pycurl.NETRC_FILE: os.fsencode(path),
    }


@cache
def _nameless_file(content: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lasts as long as the process
    file.write(content)
    file.seek(0)
    return file


def environment_token() -> str | None:
    """The token that the WLCG's rules of discovery find."""
    if token := os.environ.get("BEARER_TOKEN", "").strip():
        return _checked(token, "$BEARER_TOKEN")
    if path := os.environ.get("BEARER_TOKEN_FILE"):
        return read_token(path)
    path = f"{os.environ.get('XDG_RUNTIME_DIR') or '/tmp'}/bt_u{os.geteuid()}"
    return read_token(path) if os.path.isfile(path) and os.stat(path).st_uid == os.geteuid() else None


def read_token(path: str) -> str:
    """Read for each request, since an agent may renew it every few minutes."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            token = file.read(1 << 16).strip()
    except OSError as error:
        raise PermanentError(f"cannot read the token file {path}: {reason_of(error)}") from None
    return _checked(token, f"the token file {path}")


def _checked(token: str, place: str) -> str:
    if not (token and token.isascii() and token.isprintable()):
        raise PermanentError(f"{place} must hold one line: the token")
    return token
