"""Passwords and tokens, from where users keep them."""

import netrc
import os

from stork.errors import PermanentError
from stork.protocols.driver import reason_of
from stork.urls import Url


def login_for(url: Url, any_host: bool = True) -> tuple[str, str] | None:
    """The user and password in the URL, or else in `.netrc`, whose `default` counts only if `any_host`."""
    if url.password is not None:
        return url.user, url.password
    path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
    try:
        hosts = {host.lower(): entry for host, entry in netrc.netrc(path).hosts.items()}
    except FileNotFoundError:
        hosts = {}
    except netrc.NetrcParseError as error:
        # Its own message quotes the word at fault, which may be a password.
        raise PermanentError(f"cannot understand {path}, near line {error.lineno}") from None
    except UnicodeError:
        raise PermanentError(f"cannot read {path}. Save it as UTF-8.") from None
    except OSError as error:
        raise PermanentError(f"cannot read {path}: {reason_of(error)}") from None
    entry = hosts.get(url.host.lower()) or (hosts.get("default") if any_host else None)
    if entry and url.user in ("", entry[0]):
        return entry[0], entry[2] or ""
    return (url.user, "") if url.user else None


def read_token(path: str) -> str:
    """Read for each request, since an agent may renew it every few minutes."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            token = file.read(1 << 16).strip()
    except OSError as error:
        raise PermanentError(f"cannot read the token file {path}: {reason_of(error)}") from None
    if not (token and token.isascii() and token.isprintable()):
        raise PermanentError(f"the token file {path} must hold one line: the token")
    return token
