"""The copy loop: resume or start, stream, verify, publish."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count

from dagman.common.transfer_errors import Cancelled, PermanentError, TransientError
from stork.protocols.chunks import CHUNK, Chunks, Cutter, Hash, hashed
from stork.protocols.driver import Download, Info, Token, Unsynced, Upload
from stork.protocols.errors import RangesRefused, SourceChanged, folder_in_the_way
from stork.transfer.backups import back_up
from stork.transfer.compare import Comparison, state_of
from stork.transfer.driver_cache import BorrowedDrivers, DriverCache
from stork.transfer.folders import ANY_MODE, folded, probe_in
from stork.transfer.links import link_facts
from stork.transfer.options import CopyOptions, CopyResult, parse_checksum
from stork.transfer.settling import Settling
from stork.transfer.streams import Slots, Streams, in_steps
from stork.transfer.uploads import Uploads
from stork.transfer.whole_seconds import LONG_AGO, dated_earlier
from stork.urls import WEB_SCHEMES, Url

_WORTH_RESUMING = CHUNK
_OVERLAP = 64 << 10  # how much of a partial file's end is compared with the source before building on it
_WORTH_STREAMS = 32 << 20


class _CallerFailed(BaseException):
    """Carries a callback's exception past the drivers, which would take it for their own."""


class FileCopy:
    """One try at copying the file `source` to the file name `destination`, making missing folders.

    `tag` is any text that is the same for every attempt at this transfer, across restarts, and for no other
    transfer to that destination: it names the partial file.

    `save(token)` hands over a small JSON object without secrets, to give to the next attempt as `token` and
    to `discard`. It is called a few times for a file of 1 MiB or more, and twice a second for one in parts.
    It should return only once the token is stored, or a kill can orphan an S3 multipart upload. The next
    attempt may use another source, such as a mirror; it then starts over.

    `progress(position, size, moved)` is called before the first byte, with `moved` 0, and then before each
    chunk of at most 1 MiB is written. `position` counts resumed bytes and this chunk; `size` is None when
    unknown. It may sleep, which the watchdog does not count. What it or `save` raises comes out of `run`.
    With several streams, both are called from several threads.

    `widest_mode` holds the permission bits that the copy may have at most. `known` is the stamp of the last
    CopyResult for this destination. `slots` grant further streams. Without `may_have_begun`, no partial file
    is looked for beside a destination that is left alone.

    `upcoming` gives the sources of the next copies; see `Settling`. The copy for a job `is_scratch`: no sync will
    trust its time, and so it does not wait for its source to settle.
    """

    def __init__(
        self,
        drivers: DriverCache,
        source: Url,
        destination: Url,
        options: CopyOptions,
        *,
        tag: str,
        token: Token | None = None,
        save: Callable[[Token], object] | None = None,
        progress: Callable[[int, int | None, int], object] | None = None,
        widest_mode: int = ANY_MODE,
        known: bytes | None = None,
        slots: Slots | None = None,
        may_have_begun: bool = True,
        upcoming: Callable[[], Iterable[Url]] = tuple,
        is_scratch: bool = False,
    ) -> None:
        self._upcoming, self._is_scratch = upcoming, is_scratch
        self._drivers, self._slots, self._known = drivers, slots, known
        self._widest_mode, self._may_have_begun = widest_mode, may_have_begun
        self._is_resumed = False
        self._may_replace = options.if_exists == "replace"
        self._loan = BorrowedDrivers(drivers, options)
        self._urls = source, destination
        self._options = options
        self._tag = tag
        self._token = dict(token or {})
        self._save = save
        self._progress = progress
        self._hash: Hash | None = None  # of the stream, when it is the whole file
        self._source_digests: dict[str, str] = {}  # by algorithm
        self._position = 0
        self._was_read_too_fresh = "fresh" in self._token  # before it had settled

    def run(self) -> CopyResult:
        """Call once. After a failure the partial file stays, for the next attempt or for `discard`."""
        try:
            with self._loan:
                return self._run()
        except _CallerFailed as failure:
            raise failure.args[0] from None

    def cancel(self) -> None:
        """From any thread, even before `run`, which then soon raises Cancelled unless it has published."""
        self._loan.end(Cancelled("the transfer was cancelled"))

    @property
    def has_reached_destination(self) -> bool:
        """After a failure: whether it got far enough that a partial file may exist."""
        if not hasattr(self, "_destination"):
            return False
        return self._destination.url.is_local or self._destination.driver.traffic > 0

    def _run(self) -> CopyResult:
        source, destination = self._urls
        options = self._options
        if destination.is_folder:
            raise PermanentError(folder_in_the_way().reason, destination)
        self._wanted = parse_checksum(options.checksum) if options.checksum else None
        self._source = self._loan.borrow(source)
        self._destination = self._loan.borrow(destination)
        self._settling = Settling(self._drivers.seen_times, self._loan, self._source, self._upcoming)
        comparison = Comparison(
            self._source, self._destination, options, self._known, self._settling.wait_if_shared
        )
        if options.is_move or options.sync_only:
            comparison.source_info()  # before it is read, so that a change meanwhile shows later
        if options.is_move:
            self._settling.wait(comparison.source_info())
        self._there = self._look_at_destination()
        if self._there and (finished := self._already_done(comparison, self._there)):
            return finished
        if options.in_place and "in_place" not in self._token:
            back_up(destination, options.backups, in_place=True)
        uploads = None
        if options.uploads_folder and not destination.is_local:
            uploads = Uploads(options.uploads_folder, self._destination)
            self._keep_remote_file(uploads, comparison)
        try:
            upload, info, offset = self._write()
        except SourceChanged:
            # A write within one second keeps the version, so the next attempt would build on the mixed bytes.
            if self._token.pop("version", None):
                self._save_token()
            raise
        self._verify(upload, info)
        if self._token:
            self._token["verified"] = self._position
            self._save_token()
        if self._loan.interruption:
            raise self._loan.interruption
        if self._may_replace and not options.in_place:
            back_up(destination, options.backups)
        with self._destination:
            upload.publish(self._may_replace)
        if options.is_move and self._there and not destination.is_local:
            self._check_replaced(comparison, self._there)
        if uploads:
            with suppress(TransientError):  # the file has arrived
                uploads.note()
        result = CopyResult(self._position, self._position - offset, False, upload.unsynced, source=info)
        if source.query:
            result = result._replace(link_facts=link_facts(source, info, had_settled=self._had_settled(info)))
        if options.sync_only:
            with self._destination as driver:
                there = self._dated(info) if destination.is_local else driver.stat(destination)
            result = result._replace(stamp=comparison.stamp(there, self._was_read_too_fresh))
        return result._replace(source_state=state_of(comparison.source_info())) if options.is_move else result

    def _keep_remote_file(self, uploads: Uploads, comparison: Comparison) -> None:
        if self._may_replace and "in_place" not in self._token and (there := self._there or uploads.look()):
            # A link on the web may be good for one request, which a comparison would use up.
            can_compare = not (self._must_compare() or (self._source.url.query and not self._wanted))
            uploads.keep(there, lambda: can_compare and comparison.is_same(there))

    def _check_replaced(self, comparison: Comparison, older: Info) -> None:
        """The source is about to be deleted, and an older file of the same size passes for its copy."""
        with self._destination as driver:
            there = driver.stat(self._destination.url)
        if state_of(there) == state_of(older) and not comparison.is_same(there):
            raise TransientError(
                "the server reported success, but still has the older file", self._destination.url
            )

    def _must_compare(self) -> bool:
        options = self._options
        if "verified" in self._token:  # it may have been published, and never recorded
            return True
        return (options.if_exists != "replace" or options.sync_only) and "in_place" not in self._token

    def _look_at_destination(self) -> Info | None:
        options = self._options
        with self._destination as driver:
            if self._must_compare() or options.is_move:
                there = driver.find(self._destination.url)
            elif driver.has_modes or options.in_place:
                try:
                    there = driver.find(self._destination.url)
                except PermanentError:  # a folder that takes files, and shows none
                    return None
            else:
                return None
        if there and (options.is_move or options.in_place) and self._is_source_itself(there):
            raise PermanentError("is the source itself. Name another destination.", self._destination.url)
        return there

    def _is_source_itself(self, there: Info) -> bool:
        """Two URLs can lead to one file, as when one is a mount of the other's server."""
        source, destination = self._urls
        if source.is_local and destination.is_local:
            return os.path.exists(source.path) and os.path.samefile(source.path, destination.path)
        is_named_alike = folded(source.name) == folded(destination.name)
        if not (is_named_alike or self._options.in_place):
            return False
        with self._source as driver:
            if (info := driver.stat(source)).size != there.size:
                return False
        if self._options.in_place and "in_place" not in self._token and _have_one_time(info, there):
            self._refuse_link_to_source()
        if not is_named_alike:
            return False
        with self._destination as writer, probe_in(writer, destination.parent) as name:
            if name is None:
                is_itself = (source.host_key, source.path) == (destination.host_key, destination.path)
            else:
                spelled = name if source.name == destination.name else name.upper()
                with self._source as driver:
                    is_itself = driver.find(source.parent.child(spelled)) is not None
        return is_itself

    def _refuse_link_to_source(self) -> None:
        """Writing in place would go through the link, and empty the source before it is read."""
        source, destination = self._urls
        if self._options.sync_only and not self._options.is_move:
            return  # it is the same, and so is left alone
        with self._destination as driver:
            is_link = driver.may_be_link if source.host_key == destination.host_key else driver.is_link
            if is_link(destination):
                raise PermanentError(
                    "has the size and time of its source, and may be that file or a link to it. "
                    "If it is a copy or a link, delete it on the server first."
                )

    def _already_done(self, comparison: Comparison, there: Info) -> CopyResult | None:
        url = self._destination.url
        if not self._must_compare() or (decision := comparison.decide(there)).copy:
            return None
        if decision.is_same and self._may_lead_to_moved_source(comparison.source_info, there):
            self._may_replace = True
            return None
        if self._may_have_begun:
            with self._destination as driver:
                driver.upload(url, self._tag, self._token, self._save_token).discard()
        state = state_of(comparison.source_info()) if self._options.is_move and decision.is_same else None
        unsynced = Unsynced(url.path) if url.is_local else None
        return CopyResult(there.size or 0, 0, True, unsynced, decision.stamp, state)

    def _may_lead_to_moved_source(self, source_info: Callable[[], Info], there: Info) -> bool:
        """A link to the source looks like its copy, and would be left with nothing. A real copy replaces it."""
        if not self._options.is_move or self._options.in_place or not _have_one_time(source_info(), there):
            return False
        with self._destination as driver:
            return driver.may_be_link(self._destination.url)

    def _new_upload(self) -> Upload:
        with self._destination as driver:
            begin = driver.upload_in_place if self._options.in_place else driver.upload
            upload = begin(self._destination.url, self._tag, self._token, self._save_token)
        upload.may_defer = self._options.sync_in_groups
        return upload

    def _write(self) -> tuple[Upload, Info, int]:
        """Also returns the source's facts, and how many bytes were there already."""
        upload = self._new_upload()
        self._reading_since = time.monotonic()
        info, offset, chunks = self._resume(upload) or self._start(upload)
        if "parts" in self._token:
            try:
                return upload, info, self._write_parts(upload, info, chunks)
            except RangesRefused:
                self._options = self._options._replace(streams=1)
                self._loan.renew(self._source)
                self._loan.renew(self._destination)
                upload = self._new_upload()
                info, offset, chunks = self._start(upload)
        stream = self._stream(info, offset, chunks)
        with self._destination:
            upload.write(stream, offset, self._as_written(info))
        if next(stream, None):  # the source has checks of its own to make at its end
            raise TransientError("the file has grown while it was being read", self._source.url)
        self._is_resumed = offset > 0
        return upload, info, offset

    def _dated(self, info: Info) -> Info:
        return dated_earlier(info) if self._was_read_too_fresh else info

    def _as_written(self, info: Info) -> Info:
        """The source's facts, with a mode that shows nobody more than the source or the older file did."""
        info, widest, there = self._dated(info), self._widest_mode, self._there
        if there and there.mode is not None:
            widest &= there.mode | 0o700
            if there.group is not None and not there.mode & 0o004:
                is_other_group = info.group not in (None, there.group) and not (info.mode or 0) & 0o004
                widest &= 0o707 if is_other_group else ANY_MODE
                info = info._replace(group=there.group)
            if self._options.in_place and info.mode is not None and there.mode & ~info.mode & 0o044:
                self._destination.driver.set_mode(self._destination.url, there.mode & (info.mode | 0o700))
        if widest == ANY_MODE:
            return info
        return info._replace(mode=(0o666 if info.mode is None else info.mode) & widest)

    def _part_size(self, upload: Upload, info: Info) -> int | None:
        size = info.size or 0
        if size < _WORTH_STREAMS or not (info.has_ranges and info.version):
            return None
        return upload.part_size(size) if _gains_by_streams(*self._urls) else None

    def _write_parts(self, upload: Upload, info: Info, whole: Chunks) -> int:
        """The token's `parts` are their size, where the first gap starts, and the starts of those beyond."""
        part_size, first_gap, *beyond = self._token["parts"]
        noted = {*range(0, first_gap, part_size), *beyond}

        def save(loan: BorrowedDrivers, stored: set[int]) -> None:
            gap = next(start for start in count(0, part_size) if start not in stored)
            self._token["parts"] = [part_size, gap, *sorted(start for start in stored if start > gap)]
            self._tell(loan, self._save, dict(self._token))

        def progress(loan: BorrowedDrivers, position: int, moved: int) -> None:
            self._tell(loan, self._progress, position, info.size, moved)

        goes_on = self._source.url.scheme in WEB_SCHEMES and not noted
        if not goes_on:
            self._loan.renew(self._source)  # it has begun to read the whole file
        with self._destination:
            written = self._as_written(info)
            stored = upload.begin_parts(written, noted)
        if stored != noted:
            save(self._loan, stored)
        streams = Streams(
            self._drivers,
            self._options,
            upload,
            info,
            part_size,
            stored,
            opened=whole if goes_on else None,
            slots=self._slots,
            save=save,
            progress=progress,
        )
        progress(self._loan, offset := streams.position, 0)
        streams.run(self._loan, self._source, self._destination)
        with self._destination:
            upload.end_parts(written)
        self._position, self._is_resumed = streams.position, offset > 0
        return offset

    def _resume(self, upload: Upload) -> Download | None:
        version = self._token.get("version")
        if not version or self._token.get("source") != str(self._source.url):
            return None
        if "parts" in self._token:  # the file has holes, so its length tells nothing
            with self._source as driver:
                download = driver.read(self._source.url)
            is_same = download.info.version == version
            if is_same and self._part_size(upload, download.info) == self._token["parts"][0]:
                return download
            return self._start(upload, download)
        with self._destination:
            held = upload.held()
            tail = upload.read_back(max(0, held - _OVERLAP)) if held else None
            # It may have grown since: a server goes on writing what a cut upload had on its way.
            overlap = b"".join(tail)[: min(held, _OVERLAP)] if tail else b""
        with self._source as driver:
            download = driver.read(self._source.url, held - len(overlap), version)
            if download.offset == 0:
                return self._start(upload, download)
            # Sizes and times can miss a change, and a power cut can leave a file longer than its content.
            cutter = Cutter(download.chunks)
            if b"".join(cutter.take(len(overlap))) == overlap:
                return Download(download.info, held, cutter.rest())
        self._loan.renew(self._source)
        return None

    def _start(self, upload: Upload, download: Download | None = None) -> Download:
        download = download or self._read_settled()
        info = download.info
        self._was_read_too_fresh = self._is_too_fresh(info)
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
            if self._was_read_too_fresh:
                self._token["fresh"] = True
            if info.stated_md5:  # which the answer to a request for the rest does not repeat
                self._token["md5"] = info.stated_md5
            if self._options.streams > 1 and (part_size := self._part_size(upload, info)):
                self._token["parts"] = [part_size, 0]
            self._save_token()
        if info.stated_md5 and not self._options.checksum:
            self._wanted = "md5", info.stated_md5
        is_hashed = self._wanted or (self._options.verify_checksum and self._source.url.is_local)
        if is_hashed and "parts" not in self._token:
            self._hash = hashlib.new(self._algorithm(info), usedforsecurity=False)
        return download

    def _read_settled(self) -> Download:
        """From the start. It may be too fresh even so, if it was written again or is on the web."""
        with self._source as driver:
            found = driver.read_unless(self._source.url, self._is_too_fresh)
        if isinstance(found, Download):
            return found
        self._settling.wait(found)
        self._reading_since = time.monotonic()
        with self._source as driver:
            return driver.read(self._source.url)

    def _is_too_fresh(self, info: Info) -> bool:
        return self._settling.ends_at(info) > self._reading_since and not self._is_scratch

    def _had_settled(self, info: Info) -> bool:
        """Before its first byte was read, which an earlier attempt may have done."""
        first_read = LONG_AGO if self._is_resumed else self._reading_since
        return self._settling.ends_at(info) <= first_read and not self._was_read_too_fresh

    def _stream(self, info: Info, offset: int, chunks: Chunks) -> Chunks:
        self._position = offset
        self._tell(self._loan, self._progress, offset, info.size, 0)
        chunks = in_steps(chunks, self._options.step)
        while True:
            with self._source:
                if (chunk := next(chunks, None)) is None:
                    if info.size not in (None, self._position):
                        raise TransientError(f"the data ended after {self._position} of {info.size} bytes")
                    return
            self._position += len(chunk)
            self._tell(self._loan, self._progress, self._position, info.size, len(chunk))
            if self._loan.interruption:
                raise self._loan.interruption
            if self._hash:
                self._hash.update(chunk)
            yield chunk

    def _verify(self, upload: Upload, info: Info) -> None:
        if "md5" in self._token and not self._wanted:
            self._wanted = "md5", self._token["md5"]
        if not (self._options.verify_checksum or self._wanted):
            return
        algorithm = self._algorithm(info)
        found = self._hash.hexdigest() if self._hash else None
        if found and self._source.url.is_local:
            self._source_digests[algorithm] = found
        if self._options.verify_checksum or not found:
            found = self._stored_digest(upload, algorithm)
        # A copy that matches the user's checksum needs no other check.
        is_right = found == self._wanted[1] if self._wanted else self._source_has(found, info, algorithm)
        if is_right:
            return
        self._throw_away(upload)
        if not self._wanted or not found:
            raise TransientError("the copy's checksum differs from the source's", self._destination.url)
        # Only a source that is wrong itself is hopeless: damage on the way deserves another attempt.
        if self._is_resumed or (found := self._source_digest(algorithm)) == self._wanted[1]:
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

    def _source_has(self, digest: str | None, info: Info, algorithm: str) -> bool:
        """What a store tells as an MD5 may be an ETag that only looks like one, so it can only confirm."""
        return bool(digest) and (digest == info.md5 or digest == self._source_digest(algorithm))

    def _source_digest(self, algorithm: str) -> str:
        with self._source as driver:
            return self._source_digests.get(algorithm) or driver.digest(self._source.url, algorithm)

    def _throw_away(self, upload: Upload) -> None:
        with self._destination:
            upload.discard()
        self._token.clear()

    def _save_token(self) -> None:
        self._tell(self._loan, self._save, dict(self._token))

    def _tell(
        self, loan: BorrowedDrivers, callback: Callable[..., object] | None, *arguments: object
    ) -> None:
        if callback:
            loan.paused = True
            try:
                callback(*arguments)
            except Exception as error:
                raise _CallerFailed(error) from None
            finally:
                loan.paused = False


def _have_one_time(one: Info, other: Info) -> bool:
    """As far as can be told, by protocols that round to seconds or tell no time."""
    return one.modified is None or other.modified is None or abs(one.modified - other.modified) <= 1


def _gains_by_streams(source: Url, destination: Url) -> bool:
    return not (source.is_local and destination.is_local)


def discard(drivers: DriverCache, destination: Url, tag: str, token: Token | None = None) -> None:
    """Delete the partial file or multipart upload of a transfer that is given up, if there is one.
    No attempt at it may be running. A whole file under the final name is left alone."""
    with BorrowedDrivers(drivers) as loan, loan.borrow(destination) as driver:
        begin = driver.upload_in_place if "in_place" in (token or ()) else driver.upload
        begin(destination, tag, dict(token or {}), lambda: None).discard()
