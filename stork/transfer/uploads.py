"""Keeping the files on servers that a workflow's transfers would replace or delete, unless it put them there.

The folder has a line for each version of a file that may be replaced, in one of 256 files that are only ever
appended to. A line that is lost costs a needless copy. Lines hold no name, since a URL may be secret.
Copies wait in `replaced.UID/ANY/SCHEME/HOST/its/path` until the workflow's manager takes them.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress

from dagman.common.kept_files import replaced_on_servers
from dagman.common.transfer_errors import NotFound, PermanentError
from dagman.common.whole_files import sync_folder
from stork.protocols.driver import Info
from stork.transfer.driver_cache import End
from stork.urls import Url

_LONGEST_NAME = 255


class Uploads:
    """For the file at one remote `End`."""

    def __init__(self, folder: str, end: End) -> None:
        self._folder, self._end = folder, end

    def look(self) -> Info | None:
        """None also on a server that takes files and shows none."""
        with suppress(PermanentError), self._end as driver:
            there = driver.find(self._end.url)
            return None if there is None or there.is_folder else there
        return None

    def note(self) -> None:
        """The file that is there now is the workflow's own."""
        if there := self.look():
            # In a file's first second Apache gives a weak ETag, so that its date stands in for its version.
            self._add(there._replace(version=None) if (there.version or "").endswith(" GMT") else there)

    def keep(self, there: Info, is_copy_of_source: Callable[[], bool] = lambda: False) -> None:
        """Raises PermanentError if a file that would be lost cannot be kept."""
        if self.is_noted(there) or is_copy_of_source():
            return
        try:
            self._download(there)
        except NotFound:
            return
        except (OSError, PermanentError) as error:
            cause = error.reason if isinstance(error, PermanentError) else error.strerror
            raise PermanentError(
                f"was not made by this workflow or has been edited, and cannot be kept in {self._folder}: "
                f"{cause}. Move it away, or delete it.",
                self._end.url,
            ) from None
        self._add(there)

    def _download(self, there: Info) -> None:
        self._make_folder()
        top = replaced_on_servers(self._folder)
        os.makedirs(top, 0o700, exist_ok=True)  # the server may show the file to nobody else
        if (there.size or 0) > shutil.disk_usage(top).free // 2:
            raise PermanentError("it would take over half of the free space")
        draft = tempfile.mkdtemp(prefix=".", dir=top)
        try:
            path = os.path.join(draft, _as_path(self._end.url))
            os.makedirs(os.path.dirname(path))
            with open(path, "wb") as file:
                with self._end as driver:
                    download = driver.read(self._end.url)
                while True:
                    with self._end:  # only here is an OSError the server's
                        if (chunk := next(download.chunks, None)) is None:
                            break
                    file.write(chunk)
                if download.info.size not in (None, file.tell()):
                    raise PermanentError("the server did not send all of it")
                file.flush()
                os.fsync(file.fileno())
            os.rename(draft, os.path.join(top, os.path.basename(draft)[1:]))
            sync_folder(top)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _mark(self, info: Info) -> str:
        url = self._end.url
        facts = url.host_key, url.path, info.size, info.modified, info.version
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]

    def is_noted(self, there: Info) -> bool:
        for mark in map(self._mark, (there, there._replace(version=None))):
            with suppress(OSError), open(os.path.join(self._folder, mark[:2]), "rb") as file:
                if mark.encode() in file.read():
                    return True
        return False

    def _add(self, there: Info) -> None:
        if not (there.modified or there.version):  # an edit would not show
            return
        mark = self._mark(there)
        with suppress(OSError):
            self._make_folder()
            with open(path := os.path.join(self._folder, mark[:2]), "a", encoding="ascii") as file:
                file.write(f"{mark}\n")
            os.chmod(path, os.stat(self._folder).st_mode & 0o666)

    def _make_folder(self) -> None:
        """Open to whoever may run the DAG."""
        with suppress(OSError):
            os.mkdir(self._folder)
            os.chmod(self._folder, os.stat(os.path.dirname(self._folder)).st_mode & 0o7777)


def _as_path(url: Url) -> str:
    names = (name for name in (url.scheme, url.host, *url.path.split("/")) if name.strip("."))
    return os.path.join(*(os.fsdecode(os.fsencode(name)[:_LONGEST_NAME]) for name in names))
