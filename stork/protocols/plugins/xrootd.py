"""`root://`, through fsspec-xrootd, which reports every failure as a bare OSError with XRootD's own text."""

import os
import re
from contextlib import suppress
from functools import cached_property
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
_IS_DATA_SERVER = 0x1  # kXR_isServer
_FOR_A_LISTING = 0x1 | 0x100 | 0x400  # kXR_compress, kXR_prefname and kXR_4dirlist: each host once, by name
_PARTIAL = 3  # the client's code for a success that lacks some answers
_UNREACHABLE = re.compile("Connection error|Invalid address|Socket (?:error|timeout)|Hand shake failed")


class XrootdDriver(FsspecDriver):
    can_resume = True

    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._stores: dict[str, Any] = {}  # of a redirector's data servers, by address
        client = import_module("XRootD.client")
        for name, value in _CLIENT_SETTINGS.items():
            if f"XRD_{name.upper()}" not in os.environ:
                client.EnvPutInt(name, value)

    def _path(self, url: Url) -> str:
        if "%3F" in url.path:
            raise PermanentError("XRootD cannot carry a ? in a name")
        return "/" + url.path.strip("/") + url.query

    def _list(self, folder: Url) -> list[dict[str, Any]]:
        path = self._path(folder)
        listings = []
        for store in self._data_servers(path) if self._is_redirector else [self._store]:
            with suppress(NotFound):  # in a cluster, a server has only the folders of its own files
                listings.append(self._call(store.ls, path, detail=True))
        if not listings:
            raise NotFound
        found = {facts["name"]: facts for listing in listings for facts in listing}
        if path in found and found[path]["type"] == "directory":
            raise PermanentError("the server cannot open this folder")  # and the plug-in lists it in itself
        top = path.partition("?")[0].rstrip("/")
        return [{**facts, "name": top + name.removeprefix(path)} for name, facts in found.items()]

    @cached_property
    def _is_redirector(self) -> bool:
        """Asked for a listing, one tells what its own disk holds, or sends us to just one of its servers."""
        return not self._ask_client("protocol").hostinfo & _IS_DATA_SERVER

    def _data_servers(self, path: str) -> list[Any]:
        """All that may hold files of this folder, as `xrdfs ls` finds them."""
        addresses = [place.address for place in self._ask_client("deeplocate", f"*{path}", _FOR_A_LISTING)]
        self._stores |= {one: self._new_store(hostid=one) for one in addresses if one not in self._stores}
        return [self._stores[one] for one in addresses]

    def _ask_client(self, method: str, *arguments: object) -> Any:
        """For what the plug-in does not offer."""
        file_system = import_module("XRootD.client").FileSystem(f"root://{self._store.hostid}")

        def ask() -> Any:
            status, answer = getattr(file_system, method)(*arguments)
            if not status.ok:
                raise OSError(status.message)
            if status.code == _PARTIAL:
                raise OSError("a part of the cluster does not answer")
            return answer

        return self._call(ask)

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
