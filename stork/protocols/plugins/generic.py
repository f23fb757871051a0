"""Any other scheme that fsspec or one of its plug-ins knows, by its single-file calls only."""

import datetime
import errno
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import fsspec

from dagman.common.site import Site
from dagman.common.transfer_errors import HostDown, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.chunks import CHUNK, Chunks
from stork.protocols.driver import FOLDER, Download, Info, seconds_of, start_of
from stork.protocols.errors import (
    SourceChanged,
    already_there,
    cannot_rename,
    explain_os_error,
    folder_in_the_way,
    not_a_file,
)
from stork.protocols.plugins.packages import file_system_class
from stork.protocols.renaming import RenamingDriver
from stork.protocols.settings import fsspec_options
from stork.urls import Url

_Value = TypeVar("_Value")

_LISTING_SECONDS = 120  # of silence allowed on top: one call fetches all pages, and tells of none
_BLOCK = 8 << 20  # of one request. The plug-ins' own go up to 50 MiB, for each of several transfers.
_MOST_BLOCKS = 10_000  # in one object
_COPY_POLL_SECONDS = 0.2
_WITH_METADATA = ("az", "abfs", "abfss", "gs", "gcs")
_VERSIONS = ("ETag", "etag", "generation", "sha", "blob_id", "md5Hash", "content_hash")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modified", "modification_time")


class FsspecDriver(RenamingDriver):
    """fsspec's calls cannot be interrupted, so they run on a thread that can be left behind."""

    can_resume = False  # appending replaces the file in some stores

    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._class = file_system_class(url.scheme)
        self._url = url
        self._options = fsspec_options(site, url.scheme)
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._changed = threading.Event()
        self._interrupted = False
        self._open_file: Any = None
        threading.Thread(target=self._serve, name="stork fsspec", daemon=True).start()

    @cached_property
    def _store(self) -> Any:
        return self._new_store()

    def _new_store(self, **more: object) -> Any:
        options = {**self._class._get_kwargs_from_urls(self._url.text), **more, **self._options}
        # A cached instance may hold a dead connection, and a cached listing an old size.
        return self._call(
            self._class, **{**options, "skip_instance_cache": True, "use_listings_cache": False}
        )

    def stat(self, url: Url) -> Info:
        self.connecting = True  # plug-ins keep trying a dead server for minutes, and say nothing
        try:
            self._call(self._store.invalidate_cache)
            return info_from(self._call(self._store.info, self._path(url)))
        finally:
            self.connecting = False

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        path = self._path(folder).partition("?")[0].strip("/")
        self.silent_until = time.monotonic() + _LISTING_SECONDS
        listing = self._list(folder)
        self.expect_silence(0)
        found = [facts for facts in listing if facts["name"].strip("/") != path]
        # Plug-ins answer with nothing, or with the thing itself, for a file and for a folder that is missing.
        if not found and not self.stat(folder).is_folder:
            raise NotFound
        for facts in found:
            above, _, name = facts["name"].strip("/").rpartition("/")
            # Otherwise it merely starts as the folder's name does.
            if not (above.startswith(path) and above != path):
                yield name, self._entry(folder, name, facts)

    def _list(self, folder: Url) -> list[dict[str, Any]]:
        self._call(self._store.invalidate_cache)
        return list(self._call(self._store.ls, self._path(folder), detail=True))

    def _entry(self, folder: Url, name: str, facts: Mapping[str, Any]) -> Info:
        is_link = bool(facts.get("islink")) or facts.get("type") == "link"
        if facts.get("type") == "other":
            return Info(is_link=is_link, problem="is neither a file nor a folder")
        if facts.get("type") != "link":
            return info_from(facts)._replace(is_link=is_link)
        try:
            return self.stat(folder.child(name))._replace(is_link=True)
        except NotFound:
            return Info(is_link=True, problem="is a link to nothing")

    def is_link(self, url: Url) -> bool:
        return bool(self._call(self._store.info, self._path(url)).get("islink"))

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        if (info := self.stat(url)).is_folder:
            raise not_a_file()
        offset = start_of(info, offset, version)
        info = info._replace(open_ended=info.size is None)
        return Download(info, offset, self._chunks(url, offset, None, info.version))

    def read_range(self, url: Url, start: int, end: int, version: str) -> Chunks:
        return self._chunks(url, start, end, version)

    def _chunks(self, url: Url, offset: int, end: int | None, version: str | None) -> Chunks:
        file = self._open(url, "rb", _BLOCK if end is None else min(end - offset, _BLOCK))
        if offset:
            self._call(file.seek, offset)
        while offset != end and (chunk := self._call(file.read, min(CHUNK, end - offset) if end else CHUNK)):
            self.traffic += len(chunk)
            offset += len(chunk)
            yield chunk
        self._close_file()
        if self.stat(url).version != version:  # each block may have been a request of its own
            raise SourceChanged()

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        self.make_folders(url.parent)
        block = max(_BLOCK, (source.size or 0) // _MOST_BLOCKS + 1)
        file = self._open(url, "r+b" if offset else "wb", block, **self._time_options(source))
        if offset:
            self._call(file.seek, offset)
        for chunk in chunks:
            self._call(file.write, chunk)
            self.traffic += len(chunk)
            offset += len(chunk)
        self.expect_silence(offset)
        self._close_file()
        self.expect_silence(0)
        if (stored := self.find(url)) is None:
            raise TransientError("the store reported success, but has no file of this name")
        if stored.size not in (None, offset):
            raise TransientError(f"the store holds {stored.size} of {offset} bytes")

    def _time_options(self, source: Info) -> dict[str, Any]:
        """Where objects have metadata, the time is kept in it as rclone keeps it."""
        if source.modified is not None and self._url.scheme in _WITH_METADATA:
            with suppress(ValueError, OverflowError, OSError):
                stamp = datetime.datetime.fromtimestamp(source.modified, datetime.UTC)
                return {"metadata": {"mtime": stamp.isoformat()}}
        return {}

    def _open(self, url: Url, mode: str, block: int, **options: object) -> Any:
        self._open_file = self._call(self._store.open, self._path(url), mode, block_size=block, **options)
        return self._open_file

    def _close_file(self) -> None:
        self._call(self._open_file.close)
        self._open_file = None

    def _abandon(self, file: Any) -> None:
        """Closing a file, which collecting it does too, would store the half that it has."""
        if isinstance(file, fsspec.spec.AbstractBufferedFile):
            file.closed = True
            if file.mode != "rb":
                file.discard()

    def make_folders(self, folder: Url) -> None:
        with suppress(FileExistsError, NotImplementedError):
            self._call(self._store.makedirs, self._path(folder), exist_ok=True)

    def make_folder(self, url: Url) -> None:
        self.make_folders(url)

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        if (there := self.find(new)) and (there.is_folder or not replace):
            raise folder_in_the_way() if there.is_folder else already_there()
        try:
            self._move(old, new)
        except (NotImplementedError, PermissionError) as error:
            raise cannot_rename(self.explain(error).reason) from None
        self.expect_silence(0)

    def _move(self, old: Url, new: Url) -> None:
        self.expect_silence((size := self.stat(old).size) or 0)
        paths = self._path(old), self._path(new)
        has_own_move = self._class.mv is not fsspec.AbstractFileSystem.mv
        # fsspec's mv takes [ and ? for a pattern, and a plug-in's own may fall back on it.
        if has_own_move and not re.search(r"[*?[]", paths[0]):
            self._call(self._store.mv, *paths)
            return
        try:
            self._call(self._store.cp_file, *paths)
        except NotImplementedError:
            if not has_own_move:
                raise
            self._call(self._store.mv, *paths)
            return
        # Azure only begins the copy, and would give it up if its source went. The watchdog ends the wait.
        while True:
            traffic, copied = self.traffic, self.find(new)
            if copied and copied.size == size:
                self.remove(old)
                return
            self.traffic = traffic
            if self._changed.wait(_COPY_POLL_SECONDS) and self._interrupted:
                raise TransientError("interrupted")

    def remove(self, url: Url) -> None:
        self._call(self._store.rm_file, self._path(url))

    def remove_folder(self, url: Url) -> None:
        if any(self.entries(url)):  # some plug-ins would delete all that is in it
            raise PermanentError("the folder is not empty")
        if url.path.strip("/"):  # or it is a bucket, which takes more to make again than a copy does
            self._call(self._store.rmdir, self._path(url))

    def explain(self, error: Exception) -> TransferError:
        if isinstance(error, NotImplementedError):
            return PermanentError(f"fsspec cannot do this with {self._url.scheme}://")
        causes = list(_causes(error))
        for cause in causes:
            if (status := _status(cause)) in (401, 403):
                return PermanentError("access denied")
            if status == 404:
                return NotFound()
            if _is_unreachable(cause):
                return HostDown(f"cannot connect: {self._without_secrets(str(cause))}")
            if "Cert" in type(cause).__name__:
                return PermanentError(f"bad certificate: {self._without_secrets(str(cause))}")
        if isinstance(error, OSError) and (error.strerror or type(error) is not OSError):
            return explain_os_error(error if error.strerror else type(error)())
        is_misuse = isinstance(error, ImportError | TypeError | ValueError) and not any(
            isinstance(cause, OSError) for cause in causes
        )
        is_refused = _status(error) in (400, 405) or "Authentication" in type(error).__name__
        said = self._without_secrets(f"{type(error).__name__}: {error}")
        return (PermanentError if is_misuse or is_refused else TransientError)(said)

    def _without_secrets(self, said: str) -> str:
        """A stranger's message may quote the URL or a setting."""
        said = said.replace(self._url.text, str(self._url))
        for secret in filter(None, (self._url.login, self._url.password, *_texts_in(self._options))):
            said = said.replace(secret, "...")
        return said.partition("?")[0].strip()[:300]

    def interrupt(self) -> None:
        self._interrupted = True
        self._changed.set()

    def close(self) -> None:
        if self._open_file is not None:
            self._calls.put((partial(self._abandon, self._open_file), Future()))
        self._calls.put(None)

    def _path(self, url: Url) -> str:
        path = str(self._class._strip_protocol(url.text))
        # Many read the path as a URL's, and would take `a#b` or `a?b` for the file `a`.
        for mark in "#?":
            if url.path.count(mark) > path.count(mark) and not self._takes_options_after(mark, url):
                raise PermanentError(f"the plug-in for {url.scheme}:// cannot carry a {mark} in a name")
        return path

    def _takes_options_after(self, mark: str, url: Url) -> bool:
        options_of = self._class._get_kwargs_from_urls
        return bool(options_of(url.text) != options_of(url.text.partition(mark)[0]))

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
        if (error := answer.exception()) and isinstance(error, Exception):
            raise self._unmasked(error) from error.__cause__
        return answer.result()

    def _unmasked(self, error: Exception) -> Exception:
        """Some stores report any failure as a missing file, and keep the truth as its cause."""
        if not isinstance(error, FileNotFoundError):
            return error
        cause = error.__cause__
        status = _status(cause)
        is_outage = isinstance(cause, OSError) and cause.errno not in (None, errno.ENOENT, errno.ENOTDIR)
        is_refusal = status not in (None, 404, 410) or "Cert" in repr(type(cause))
        if isinstance(cause, Exception) and (is_outage or is_refusal or isinstance(cause, TimeoutError)):
            return self.explain(cause)
        return NotFound()

    def _serve(self) -> None:
        for function, answer in iter(self._calls.get, None):
            try:
                answer.set_result(function())
            except Exception as error:
                answer.set_exception(error)
            self._changed.set()


def info_from(facts: Mapping[str, Any]) -> Info:
    if facts.get("type") == "directory":
        return FOLDER
    size = facts.get("size")
    changed = next((facts[key] for key in _TIMES if facts.get(key)), None)
    mark = next((facts[key] for key in _VERSIONS if facts.get(key)), changed)
    kept = facts["metadata"].get("mtime") if isinstance(facts.get("metadata"), Mapping) else None
    return Info(size, _seconds(kept) or _seconds(changed), f"{size} {mark}" if mark else None)


def _seconds(changed: object) -> float | None:
    if isinstance(changed, str):
        try:
            changed = datetime.datetime.fromisoformat(changed)
        except ValueError:
            return seconds_of(changed)
    if isinstance(changed, datetime.datetime):
        return changed.replace(tzinfo=changed.tzinfo or datetime.UTC).timestamp()
    return changed if isinstance(changed, int | float) else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(5):
        if error:
            yield error
            error = error.__cause__


def _status(error: object) -> int | None:
    """HTTP's, by the names that aiohttp, Azure and Google give it."""
    values = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((value for value in values if isinstance(value, int) and 400 <= value < 600), None)


def _is_unreachable(error: BaseException) -> bool:
    unreachable = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
    return getattr(error, "errno", None) in unreachable or type(error).__name__ == "gaierror"


def _texts_in(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _texts_in(value)
        elif isinstance(value, str):
            yield value
