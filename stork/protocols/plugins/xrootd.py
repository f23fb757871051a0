"""`root://`, through fsspec-xrootd, which reports every failure as a bare OSError with XRootD's own text."""

import os
import re
from contextlib import suppress
from importlib import import_module
from typing import Any

from dagman.common.site import Site
from dagman.common.transfer_errors import HostDown, NoSpace, NotFound, PermanentError, TransientError
from stork.protocols.errors import cannot_rename
from stork.protocols.plugins.generic import FsspecDriver
from stork.urls import Url

# By itself the client tries a dead server for ten minutes, and then refuses to for thirty. The queue does
# the retrying. The user's own XRD_ variables come before these.
_CLIENT_SETTINGS = {"ConnectionRetry": 1, "ConnectionWindow": 30, "StreamErrorWindow": 0}
# The server's error numbers (XProtocol.hh).
_MISSING, _FULL, _DENIED = 3011, (3009, 3021), (3010, 3030)
_LASTING = (3000, 3001, 3002, 3013, 3015, 3016, 3018, 3025)
_UNREACHABLE = re.compile("Connection error|Invalid address|Socket (?:error|timeout)|Hand shake failed")


class XrootdDriver(FsspecDriver):
    can_resume = True

    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        client = import_module("XRootD.client")
        for name, value in _CLIENT_SETTINGS.items():
            if f"XRD_{name.upper()}" not in os.environ:
                client.EnvPutInt(name, value)

    def _path(self, url: Url) -> str:
        if "%3F" in url.path:
            raise PermanentError("XRootD cannot carry a ? in a name")
        return "/" + url.path.strip("/") + url.query

    def _list(self, folder: Url) -> list[dict[str, Any]]:
        listing, path = super()._list(folder), self._path(folder)
        if [facts["type"] for facts in listing if facts["name"] == path] == ["directory"]:
            raise PermanentError("the server cannot open this folder")  # and the plug-in lists it in itself
        top = path.partition("?")[0].rstrip("/")
        return [{**facts, "name": top + facts["name"].removeprefix(path)} for facts in listing]

    def hides_links(self) -> bool:
        return True

    def is_link(self, url: Url) -> bool:
        """XRootD shows a link as its target. Only its reason for not removing a full folder differs."""
        if not (url.name and self.stat(url).is_folder and self._list(url)):
            return False
        try:
            self._call(self._store.rmdir, self._path(url))
        except NotFound:  # "not a directory"
            return True
        except (PermanentError, TransientError) as refusal:
            if isinstance(refusal, TransientError) and "not empty" not in refusal.reason:
                raise
        return False

    def _open(self, url: Url, mode: str, block: int, **options: object) -> Any:
        self._open_file = self._call(self._store.open, self._path(url), mode, cache_type="none")
        return self._open_file

    def _abandon(self, file: Any) -> None:
        """Every write has gone through already, and the server keeps others out until the file is closed."""
        with suppress(OSError):
            file.close()

    def _move(self, old: Url, new: Url) -> None:
        try:
            super()._move(old, new)
        except NotFound:
            raise TransientError("the partial file has vanished") from None
        except PermanentError as refusal:
            if not self.find(new):
                raise cannot_rename(refusal.reason) from None
            try:
                self.replace_in_steps(old, new, super()._move)
            except PermanentError:
                raise cannot_rename(refusal.reason) from None

    def _unmasked(self, error: Exception) -> Exception:
        if type(error) is not OSError:
            return super()._unmasked(error)
        said = self._without_secrets(re.sub(r"(?s).*?\[(?:ERROR|FATAL)\] ", "", str(error), count=1))
        number = int(found[1]) if (found := re.search(r"\[(3[0-9]{3})\]", said)) else None
        if number == _MISSING or (number and said.lower().endswith("not a directory")):
            return NotFound()
        if number in _FULL:
            return NoSpace(said)
        if number in _DENIED or said.startswith("Auth failed"):
            return PermanentError(f"access denied: {said}")
        if number in _LASTING:
            return PermanentError(said)
        is_unreachable = not number and not self._open_file and _UNREACHABLE.search(said)
        return HostDown(f"cannot connect: {said}") if is_unreachable else TransientError(said)
