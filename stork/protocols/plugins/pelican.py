"""`osdf://` and `pelican://`, through pelicanfs. It reads from caches, and can only put whole local files."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from typing import IO, Any

from fsspec.callbacks import Callback

from dagman.common.site import Site
from dagman.common.transfer_errors import HostDown, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.chunks import CHUNK, Chunks, digest_of
from stork.protocols.driver import FOLDER, Info, Token, Upload
from stork.protocols.errors import already_there, folder_in_the_way
from stork.protocols.plugins.generic import FsspecDriver, info_from
from stork.urls import Url


class PelicanDriver(FsspecDriver):
    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self.asks_origin = False  # a cache may not know yet what was just written

    @property
    def _store(self) -> Any:
        return self._origin if self.asks_origin else self._caches

    @cached_property
    def _caches(self) -> Any:
        return self._new_store()

    @cached_property
    def _origin(self) -> Any:
        store = self._new_store()
        store.direct_reads = True
        return store

    def _new_store(self, **more: object) -> Any:
        aiohttp = import_module("aiohttp")
        if self._url.scheme == "pelican":
            more["federation_discovery_url"] = f"pelican://{self._url.host}"
        # aiohttp ends any request after five minutes, however well it goes.
        return super()._new_store(client_kwargs={"timeout": aiohttp.ClientTimeout(total=None)}, **more)

    def _path(self, url: Url) -> str:
        """`osdf://a/b` means the same as `osdf:///a/b`."""
        path = f"/{url.host}{url.path}" if url.scheme == "osdf" else url.path
        if "?" in path or "#" in path or "%" in path:
            raise PermanentError("pelicanfs cannot carry a ?, # or % in a name")
        return "/" + path.strip("/")

    def stat(self, url: Url) -> Info:
        """The `info` of pelicanfs calls everything a file."""
        path = self._path(url)
        try:
            if url.is_folder:
                raise NotFound
            facts = self._call(self._store.info, path)
        except (NotFound, ValueError, TypeError):  # a folder may have no size
            if not self._call(self._store.isdir, path):
                raise
            return FOLDER
        # This asks the origin, which a cached file does not need. A folder's page would not have its size.
        with suppress(Exception):
            if self._call(self._store.isdir, path):
                return FOLDER
        return info_from(facts)

    def is_link(self, url: Url) -> bool:
        return False

    def _list(self, folder: Url) -> list[dict[str, Any]]:
        listing = self._call(self._store.ls, self._path(folder), detail=True)
        if isinstance(listing, set):  # how pelicanfs passes on an error of the server's, or a file
            if self.stat(folder.with_path(folder.written_path.rstrip("/"))).is_folder:
                raise TransientError("the server could not list the folder")
            raise NotFound
        return list(listing)

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return _SpooledUpload(self, url)

    def upload_in_place(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return _SpooledUpload(self, url)

    def put(self, local_path: str, url: Url, size: int) -> None:
        def count(*_: object, **__: object) -> None:
            self.traffic += CHUNK
            if progress.value >= size:
                self.expect_silence(size)

        progress = Callback(hooks={"traffic": count})
        self._call(self._store.put_file, local_path, self._path(url), callback=progress)
        self.expect_silence(0)

    def make_folders(self, folder: Url) -> None:
        pass

    def remove(self, url: Url) -> None:
        raise PermanentError("pelicanfs cannot delete. Use the pelican program: pelican object delete")

    remove_folder = remove

    def explain(self, error: Exception) -> TransferError:
        name = type(error).__name__
        if name in ("NoAvailableSource", "BadDirectorResponse"):
            return TransientError(
                "the federation names no server for this path that answers. Is the path right?"
            )
        if name == "NoCollectionsUrl":
            return PermanentError("this namespace does not allow listings. Name its files one by one.")
        if name == "InvalidMetadata":
            return HostDown("the host does not answer as a Pelican federation")
        if name in ("UnauthorizedError", "AccessDeniedError"):
            return PermanentError("access denied. Put a token in the file that $BEARER_TOKEN_FILE names.")
        return super().explain(error)


class _SpooledUpload(Upload):
    """The content waits in a temporary file, and goes to its final name in one request."""

    def __init__(self, driver: PelicanDriver, url: Url) -> None:
        self._driver = driver
        self._url = url
        self._spool: IO[bytes] | None = None
        self._digests: dict[str, str] = {}

    def held(self) -> int:
        return 0

    def write(self, chunks: Chunks, offset: int, source: Info) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - without a name, so that a kill leaves nothing
        self._spool.writelines(chunks)
        self._spool.flush()

    def digest(self, algorithm: str) -> str:
        assert self._spool
        self._driver.expect_silence(self._spool.seek(0, 2))
        self._spool.seek(0)
        self._digests[algorithm] = digest_of(iter(partial(self._spool.read, CHUNK), b""), algorithm)
        return self._digests[algorithm]

    def publish(self, replace: bool) -> None:
        assert self._spool
        driver, url, size = self._driver, self._url, self._spool.seek(0, 2)
        self._spool.seek(0)
        driver.asks_origin = True
        try:
            if (there := driver.find(url)) and (there.is_folder or not replace):
                raise folder_in_the_way() if there.is_folder else already_there()
            driver.put(f"/dev/fd/{self._spool.fileno()}", url, size)
            if not (there := driver.find(url)) or there.size != size:
                raise TransientError(f"the origin reported success, but holds no file of {size} bytes")
            if any(driver.digest(url, algorithm) != digest for algorithm, digest in self._digests.items()):
                raise TransientError("the copy's checksum differs from the source's")
        finally:
            driver.asks_origin = False
            self.discard()

    def discard(self) -> None:
        if self._spool:
            self._spool.close()
