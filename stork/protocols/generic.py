"""Any other scheme that fsspec or one of its plug-ins knows, by its single-file calls only."""

import datetime
import errno
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import fsspec
from fsspec.registry import known_implementations

from dagman.language.site import Site
from dagman.problems import nearest
from stork.errors import NotFound, PermanentError, TransferError, TransientError
from stork.protocols import SCHEMES
from stork.protocols.driver import (
    CHUNK,
    FOLDER,
    Chunks,
    Download,
    Info,
    RenamingDriver,
    already_there,
    explain_os_error,
    not_a_file,
    source_changed,
    start_of,
)
from stork.protocols.settings import fsspec_options
from stork.urls import Url

_Value = TypeVar("_Value")

_LISTING_SECONDS = 120  # of silence allowed on top: one call fetches all pages, and tells of none
_VERSIONS = ("ETag", "etag", "generation", "sha", "blob_id", "md5Hash", "content_hash")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modified", "modification_time")


class FsspecDriver(RenamingDriver):
    """fsspec's calls cannot be interrupted, so they run on a thread that can be left behind."""

    can_resume = False  # appending replaces the file in some stores

    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._class = _class_of(url.scheme)
        self._url = url
        self._options = fsspec_options(site, url.scheme)
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._changed = threading.Event()
        self._interrupted = False
        threading.Thread(target=self._serve, name="stork fsspec", daemon=True).start()

    @cached_property
    def _store(self) -> Any:
        options = {**self._class._get_kwargs_from_urls(self._url.text), **self._options}
        # A cached instance may hold a dead connection, and a cached listing an old size.
        return self._call(self._class, skip_instance_cache=True, use_listings_cache=False, **options)

    def stat(self, url: Url) -> Info:
        self._store.invalidate_cache()
        return _info(self._call(self._store.info, self._path(url)))

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        self._store.invalidate_cache()
        path = self._path(folder)
        self.silent_until = time.monotonic() + _LISTING_SECONDS
        listing = self._call(self._store.ls, path, detail=True)
        self.expect_silence(0)
        for facts in listing:
            name, info = facts["name"].rstrip("/"), _info(facts)
            if name.strip("/") != path.strip("/") and not (info.is_folder and facts.get("islink")):
                yield name.rpartition("/")[2], info

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        if (info := self.stat(url)).is_folder:
            raise not_a_file()
        offset = start_of(info, offset, version)
        return Download(info._replace(open_ended=info.size is None), offset, self._chunks(url, offset, info))

    def _chunks(self, url: Url, offset: int, info: Info) -> Chunks:
        file = self._call(self._store.open, self._path(url), "rb")
        if offset:
            self._call(file.seek, offset)
        while chunk := self._call(file.read, CHUNK):
            self.traffic += len(chunk)
            yield chunk
        self._call(file.close)
        if self.stat(url).version != info.version:  # each block may have been a request of its own
            raise source_changed()

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        self.make_folders(url.parent)
        # If this fails half way, fsspec may still store what it has, but only under the partial name.
        file = self._call(self._store.open, self._path(url), "wb")
        for chunk in chunks:
            self._call(file.write, chunk)
            self.traffic += len(chunk)
            offset += len(chunk)
        self.expect_silence(offset)
        self._call(file.close)
        self.expect_silence(0)
        if (stored := self.stat(url).size) not in (None, offset):
            raise TransientError(f"the store holds {stored} of {offset} bytes")

    def make_folders(self, folder: Url) -> None:
        with suppress(FileExistsError, NotImplementedError):
            self._call(self._store.makedirs, self._path(folder), exist_ok=True)

    make_folder = make_folders  # type: ignore[assignment]

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        if (there := self.find(new)) and (there.is_folder or not replace):
            raise not_a_file() if there.is_folder else already_there()
        self.expect_silence(self.stat(old).size or 0)
        if self._class.mv is fsspec.AbstractFileSystem.mv:  # which would expand [ and ? in the names
            self._call(self._store.cp_file, self._path(old), self._path(new))
            self.remove(old)
        else:
            self._call(self._store.mv, self._path(old), self._path(new))
        self.expect_silence(0)

    def remove(self, url: Url) -> None:
        self._call(self._store.rm_file, self._path(url))

    def remove_folder(self, url: Url) -> None:
        self._call(self._store.rmdir, self._path(url))

    def explain(self, error: Exception) -> TransferError:
        if isinstance(error, NotImplementedError):
            return PermanentError(f"fsspec cannot do this with {self._url.scheme}://")
        if isinstance(error, OSError) and (error.strerror or type(error) is not OSError):
            return explain_os_error(error if error.strerror else type(error)())
        # A stranger's message may quote the URL, with its secrets.
        said = f"{type(error).__name__}: {error}".replace(self._url.text, str(self._url))
        for secret in filter(None, (self._url.login, self._url.password, *self._options.values())):
            said = said.replace(secret, "...") if isinstance(secret, str) else said
        is_misuse = isinstance(error, ImportError | TypeError | ValueError)
        return (PermanentError if is_misuse else TransientError)(said.partition("?")[0][:300])

    def interrupt(self) -> None:
        self._interrupted = True
        self._changed.set()

    def close(self) -> None:
        self._calls.put(None)

    def _path(self, url: Url) -> str:
        return str(self._class._strip_protocol(url.text))

    def _call(self, function: Callable[..., _Value], *arguments: object, **options: object) -> _Value:
        answer: Future[_Value] = Future()
        self._changed.clear()
        if not self._interrupted:
            self._calls.put((partial(function, *arguments, **options), answer))
        while not (answer.done() or self._interrupted):
            self._changed.wait()
            self._changed.clear()
        if not answer.done():
            raise TransientError("interrupted")
        self.traffic += 1
        try:
            return answer.result()
        except FileNotFoundError as error:
            # Some stores report any failure as a missing file, and keep the truth as its cause.
            cause = error.__cause__
            status = getattr(cause, "status", None)
            if status in (401, 403):
                raise PermanentError("access denied") from None
            is_outage = isinstance(cause, OSError) and cause.errno not in (None, errno.ENOENT, errno.ENOTDIR)
            is_busy = isinstance(status, int) and (status == 429 or status >= 500)
            if isinstance(cause, Exception) and (is_outage or is_busy or isinstance(cause, TimeoutError)):
                raise cause from None
            raise NotFound from None

    def _serve(self) -> None:
        for function, answer in iter(self._calls.get, None):
            try:
                answer.set_result(function())
            except Exception as error:
                answer.set_exception(error)
            self._changed.set()


def _class_of(scheme: str) -> Any:
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        package = known_implementations.get(scheme, {}).get("class", "fsspec").partition(".")[0]
        if package == "fsspec":  # its own driver, which lacks a library
            package = (getattr(error.__cause__, "name", None) or package).partition(".")[0]
        raise PermanentError(
            f"{scheme}:// needs the Python package {package}. fsspec says: {error}"
        ) from None
    except ValueError:
        guess = nearest(scheme, [*SCHEMES, *fsspec.available_protocols()])
        hint = f"Did you mean {guess}://?" if guess else "Install the fsspec plug-in that provides it."
        raise PermanentError(f"no protocol is named {scheme}. {hint}") from None


def _info(facts: dict[str, Any]) -> Info:
    if facts.get("type") == "directory":
        return FOLDER
    size = facts.get("size")
    changed = next((facts[key] for key in _TIMES if facts.get(key)), None)
    mark = next((facts[key] for key in _VERSIONS if facts.get(key)), changed)
    modified = changed.timestamp() if isinstance(changed, datetime.datetime) else changed
    modified = modified if isinstance(modified, int | float) else None
    return Info(size, modified, f"{size} {mark}" if mark else None)
