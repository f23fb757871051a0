"""File names in URLs. It agrees with `stork.urls`, which a host may not have."""

from __future__ import annotations

import os
import re

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://")
_MEMBER = re.compile(r"(?:zip|tar)://(.*?)::", re.IGNORECASE | re.DOTALL)  # of an archive
_WEB = ("http", "https", "webdav", "webdavs", "dav", "davs")  # here ? begins a query and # a fragment
_ESCAPING = (*_WEB, "ftp", "ftps", "ftpes", "sftp", "ssh")  # here %XX stands for a byte
_WITHOUT_QUERY = ("", "file", "ftp", "ftps", "ftpes", "sftp", "ssh", "s3", "s3a")


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def local(name: str) -> str:
    """The path behind a file:// URL. Any other name stays as it is."""
    found = re.match(r"file://(localhost)?(?=/)", name, re.IGNORECASE)
    return name[found.end() :] if found else name


def last_name(name: str) -> str:
    """The name under which a path or URL arrives; as under HTCondor, with its %XX. Empty for a folder's contents."""
    last = os.path.basename(_own_path(name))
    return "" if last in (".", "..") else last


def ends_in_slash(name: str) -> bool:
    return _own_path(name).endswith("/")


def below(folder: str, path: str) -> str:
    """The path or URL of what lies in `folder`. Every character of `path` is part of a name."""
    if _scheme(folder) in _ESCAPING:
        escaped = re.sub(rb"[^A-Za-z0-9_.~/-]", lambda byte: b"%%%02X" % byte[0][0], os.fsencode(path))
        path = escaped.decode()
    base, query = _split_query(folder)
    return f"{base.rstrip('/')}/{path}{query}"


def beside(url: str, folder: str, ending: str) -> str:
    """The URL of a file of this name and ending, in a folder beside it."""
    base, query = _split_query(url)
    head, _, name = base.rpartition("/")
    return f"{head}/{folder}/{name}{ending}{query}"


def would_cut_name(url: str) -> bool:
    """XRootD has a query, and no way to escape a ? in a name."""
    return _scheme(url) in ("root", "xroot") and "?" in url


def for_upload(name: str) -> str:
    """A # in a destination is part of a name. As a fragment it would send run#1 and run#2 to one file."""
    return name.replace("#", "%23") if _scheme(name) in _WEB else name


def without_fragment(name: str) -> str:
    """What the server is asked for."""
    return name.partition("#")[0] if _scheme(name) in _WEB else name


def shown(name: str) -> str:
    """Without a URL's login and query, which may be secret."""
    return re.sub(r"(?<=://)[^/]*@", "", _split_query(name)[0]) if is_url(name) else name


def _scheme(name: str) -> str:
    found = _URL.match(name)
    return found[1].lower() if found else ""


def _own_path(name: str) -> str:
    """Without a query. For a member of an archive, its path in the archive."""
    member = _MEMBER.match(name)
    return f"/{member[1]}" if member else _split_query(name)[0]


def _split_query(name: str) -> tuple[str, str]:
    if _scheme(name) in _WITHOUT_QUERY:
        return name, ""
    base, mark, query = name.partition("?")
    return base, mark + query
