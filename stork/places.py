"""Where space is reserved, whatever the protocol that reaches it.

A place is `/a/folder/` on this machine or `host/a/folder/` on another, so that one lies within another
exactly when it starts with it.
"""

import hashlib
import os
import posixpath
import re

from dagman.common.problems import printable
from stork.urls import Url

_HOST_NAME = re.compile(r"[\w-]+(\.[\w-]+)+", re.ASCII)


def place_of(url: Url) -> str:
    remote = url.host.lower() + posixpath.normpath(url.path or "/")
    path = os.path.realpath(url.path) if url.is_local else remote
    return printable(path.rstrip("/") + "/")


def key_of(url: Url) -> bytes:
    """Stands for a file in the database, with no secret and in few bytes."""
    place = (
        url.host_key,
        url.user if "/~/" in url.path else "",
        url.path,
        url.query,
        url.archive and key_of(url.archive),
    )
    return hashlib.blake2s(ascii(place).encode(), digest_size=16).digest()


def read_place(text: str, folder: str) -> tuple[str, Url | None]:
    """The place that a URL, a path or a bare host name stands for, and where to ask for its free space."""
    if not os.path.exists(os.path.join(folder, text.partition("\0")[0])):
        if text.lower() in ("localhost", os.uname().nodename.lower()):
            return "/", Url.parse(folder)
        if _HOST_NAME.fullmatch(text):
            return f"{text.lower()}/", None
    url = Url.parse(text, folder)
    return place_of(url), url
