"""The copy loop: resume or start, stream, verify, publish."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from stork.errors import Cancelled, PermanentError, TransientError
from stork.protocols.driver import (
    CHUNK,
    Chunks,
    Cutter,
    Download,
    Hash,
    Info,
    Token,
    Unsynced,
    Upload,
    already_there,
    folder_in_the_way,
    hashed,
)
from stork.transfer.options import Options, parse_checksum
from stork.transfer.pool import Lease, Pool
from stork.urls import Url

_WORTH_RESUMING = CHUNK
_OVERLAP = 64 << 10  # how much of a partial file's end is compared with the source before building on it
_CLOCK_STEP = 1  # seconds: most servers drop the fraction


class Result(NamedTuple):
    size: int  # of the file now at the destination
    moved: int  # by this attempt
    skipped: bool = False  # the destination was there already, and was left alone
    unsynced: Unsynced | None = None  # see `make_durable`


class _CallerFailed(BaseException):
    """Carries a callback's exception past the drivers, which would take it for their own."""


class Attempt:
    """One try at copying the file `source` to the file name `destination`, making missing folders.

    `tag` is any text that is the same for every attempt at this transfer, across restarts, and for no other
    transfer to that destination: it names the partial file.

    `save(token)` hands over a small JSON object without secrets, to give to the next attempt as `token` and
    to `discard`. It is called up to four times for a file of 1 MiB or more, and not for a smaller one.
    It should return only once the token is stored, or a kill can orphan an S3 multipart upload. The next
    attempt may use another source, such as a mirror; it then starts over.

    `progress(position, size, moved)` is called before the first byte, with `moved` 0, and then before each
    chunk of at most 1 MiB is written. `position` counts resumed bytes and this chunk; `size` is None when
    unknown. It may sleep, which the watchdog does not count. What it or `save` raises comes out of `run`.
    """

    def __init__(
        self,
        pool: Pool,
        source: Url,
        destination: Url,
        options: Options,
        *,
        tag: str,
        token: Token | None = None,
        save: Callable[[Token], object] | None = None,
        progress: Callable[[int, int | None, int], object] | None = None,
    ) -> None:
        self._lease = Lease(pool, options)
        self._urls = source, destination
        self._options = options
        self._tag = tag
        self._token = dict(token or {})
        self._save = save
        self._progress = progress
        self._hash: Hash | None = None  # of the stream, when it is the whole file
        self._source_digests: dict[str, str] = {}  # by algorithm
        self._position = 0

    def run(self) -> Result:
        """Call once. After a failure the partial file stays, for the next attempt or for `discard`."""
        try:
            with self._lease:
                return self._run()
        except _CallerFailed as failure:
            raise failure.args[0] from None

    def cancel(self) -> None:
        """From any thread, even before `run`, which then soon raises Cancelled unless it has published."""
        self._lease.end(Cancelled("the transfer was cancelled"))

    @property
    def has_reached_destination(self) -> bool:
        """After a failure: whether it got far enough that a partial file may exist."""
        if not hasattr(self, "_destination"):
            return False
        return self._destination.url.is_local or self._destination.driver.traffic > 0

    def _run(self) -> Result:
        source, destination = self._urls
        if destination.is_folder:
            raise not_a_file_at(destination)
        self._wanted = parse_checksum(self._options.checksum) if self._options.checksum else None
        self._source = self._lease.borrow(source)
        self._destination = self._lease.borrow(destination)
        if finished := self._already_done():
            return finished
        with self._destination as driver:
            upload = driver.upload(destination, self._tag, self._token, self._save_token)
        upload.may_defer = self._options.sync_in_groups
        info, offset, chunks = self._resume(upload) or self._start(upload)
        with self._destination:
            upload.write(self._stream(info, offset, chunks), offset, info)
        self._verify(upload, info)
        if self._token:
            self._token["verified"] = self._position
            self._save_token()
        if self._lease.verdict:
            raise self._lease.verdict
        with self._destination:
            upload.publish(self._options.if_exists == "replace")
        return Result(self._position, self._position - offset, False, upload.unsynced)

    def _already_done(self) -> Result | None:
        options, url = self._options, self._destination.url
        if options.if_exists == "replace" and not options.sync_only and "verified" not in self._token:
            return None
        with self._destination as driver:
            there = driver.find(url)
        if there is None:
            return None
        if there.is_folder:
            raise not_a_file_at(url)
        if options.if_exists != "skip" and not self._is_copy(there):
            if options.if_exists == "replace":
                return None
            with self._destination:
                raise already_there()
        with self._destination as driver:
            driver.upload(url, self._tag, self._token, self._save_token).discard()
        return Result(there.size or 0, 0, True, Unsynced(url.path) if url.is_local else None)

    def _is_copy(self, there: Info) -> bool:
        """Whether the file at the destination can stand for the source."""
        options = self._options
        if self._wanted:
            with self._destination as driver:
                return driver.digest(self._destination.url, self._wanted[0]) == self._wanted[1]
        with self._source as driver:
            info = driver.stat(self._source.url)
        if info.size is not None and info.size != there.size:
            return False
        if options.sync_only and not options.verify_checksum:
            times = there.modified is not None and info.modified is not None
            return times and (there.modified or 0) + _CLOCK_STEP > (info.modified or 0)
        algorithm = "md5" if info.md5 or there.md5 else "sha256"
        with self._destination as driver:
            digest = there.md5 or driver.digest(self._destination.url, algorithm)
        return digest == self._source_digest(info, algorithm)

    def _resume(self, upload: Upload) -> Download | None:
        version = self._token.get("version")
        if not version or self._token.get("source") != str(self._source.url):
            return None
        with self._destination:
            held = upload.held()
            tail = upload.read_back(max(0, held - _OVERLAP)) if held else None
            overlap = b"".join(tail) if tail else b""
        with self._source as driver:
            download = driver.read(self._source.url, held - len(overlap), version)
            if download.offset == 0:
                return self._start(upload, download)
            # Sizes and times can miss a change, and a power cut can leave a file longer than its content.
            cutter = Cutter(download.chunks)
            if b"".join(cutter.take(len(overlap))) == overlap:
                return Download(download.info, held, cutter.rest())
        self._source = self._lease.renew(self._source)
        return None

    def _start(self, upload: Upload, download: Download | None = None) -> Download:
        with self._source as driver:
            download = download or driver.read(self._source.url)
        info = download.info
        if info.open_ended and self._options.verify_size and not self._wanted:
            raise PermanentError(
                "the server tells no size to verify. Give a checksum, or do without verify_filesize.",
                self._source.url,
            )
        if self._token:
            # Before the token names the new version, or a kill would leave it beside the old bytes.
            self._throw_away(upload)
        if info.version and (info.size or 0) >= _WORTH_RESUMING:
            self._token.update(source=str(self._source.url), version=info.version)
            self._save_token()
        if self._wanted or (self._options.verify_checksum and self._source.url.is_local):
            self._hash = hashlib.new(self._algorithm(info), usedforsecurity=False)
        return download

    def _stream(self, info: Info, offset: int, chunks: Chunks) -> Chunks:
        self._position = offset
        self._tell(self._progress, offset, info.size, 0)
        if step := self._options.step:
            chunks = (whole[at : at + step] for whole in chunks for at in range(0, len(whole), step))
        while True:
            with self._source:
                if (chunk := next(chunks, None)) is None:
                    if info.size not in (None, self._position):
                        raise TransientError(f"the data ended after {self._position} of {info.size} bytes")
                    return
            self._position += len(chunk)
            self._tell(self._progress, self._position, info.size, len(chunk))
            if self._lease.verdict:
                raise self._lease.verdict
            if self._hash:
                self._hash.update(chunk)
            yield chunk

    def _verify(self, upload: Upload, info: Info) -> None:
        if not (self._options.verify_checksum or self._wanted):
            return
        algorithm = self._algorithm(info)
        is_resumed = self._hash is None
        found = self._hash.hexdigest() if self._hash else None
        if found and self._source.url.is_local:
            self._source_digests[algorithm] = found
        if self._options.verify_checksum or not found:
            found = self._stored_digest(upload, algorithm)
        # A copy that has the user's checksum needs no other witness.
        is_right = found == (self._wanted[1] if self._wanted else self._source_digest(info, algorithm))
        if is_right:
            return
        self._throw_away(upload)
        if not self._wanted or not found:
            raise TransientError("the copy's checksum differs from the source's", self._destination.url)
        # Only a source that is wrong itself is hopeless: damage on the way deserves another attempt.
        if is_resumed or (found := self._source_digest(info, algorithm)) == self._wanted[1]:
            raise TransientError(f"the copy's {algorithm} is not {self._wanted[1]}", self._destination.url)
        raise PermanentError(f"its {algorithm} is {found}, not {self._wanted[1]}", self._source.url)

    def _stored_digest(self, upload: Upload, algorithm: str) -> str | None:
        """None if the upload cannot be read, and its parts disagree with the source."""
        with self._destination:
            if stored := upload.digest(algorithm):
                return stored
        digest = hashlib.new(algorithm, usedforsecurity=False)
        with self._source as driver:
            is_copy = upload.is_copy_of(hashed(driver.read(self._source.url).chunks, digest))
        self._source_digests[algorithm] = digest.hexdigest()
        return digest.hexdigest() if is_copy else None

    def _algorithm(self, info: Info) -> str:
        return self._wanted[0] if self._wanted else "md5" if info.md5 else "sha256"

    def _source_digest(self, info: Info, algorithm: str) -> str:
        if algorithm == "md5" and info.md5:
            return info.md5
        with self._source as driver:
            return self._source_digests.get(algorithm) or driver.digest(self._source.url, algorithm)

    def _throw_away(self, upload: Upload) -> None:
        with self._destination:
            upload.discard()
        self._token.clear()

    def _save_token(self) -> None:
        self._tell(self._save, dict(self._token))

    def _tell(self, callback: Callable[..., object] | None, *arguments: object) -> None:
        if callback:
            self._lease.paused = True
            try:
                callback(*arguments)
            except Exception as error:
                raise _CallerFailed(error) from None
            finally:
                self._lease.paused = False


def discard(pool: Pool, destination: Url, tag: str, token: Token | None = None) -> None:
    """Delete the partial file or multipart upload of a transfer that is given up, if there is one.
    No attempt at it may be running. A file under the final name is left alone."""
    with Lease(pool) as lease, lease.borrow(destination) as driver:
        driver.upload(destination, tag, dict(token or {}), lambda: None).discard()


def not_a_file_at(url: Url) -> PermanentError:
    return PermanentError(folder_in_the_way().reason, url)
