"""Whether the file at a destination is a copy of its source, and which of the two is to stay."""

import hashlib
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from dagman.common.transfer_errors import PermanentError
from stork.protocols.driver import Info
from stork.protocols.errors import already_there, folder_in_the_way, not_a_file
from stork.transfer.driver_cache import BorrowedDrivers, DriverCache, End
from stork.transfer.options import CopyOptions, parse_checksum
from stork.urls import Url

_SAME_TIME = 2e-6  # seconds: what a float loses of a time
_JUST_NOW = 10.0  # seconds
_STAMP = struct.Struct("<12s12sd")  # the source's mark, the destination's, and the source's time
_NO_MARK = bytes(12)  # for a file that could change without a sign


class Decision(NamedTuple):
    copy: bool
    is_same: bool = False
    stamp: bytes | None = None


class Comparison:
    """A stamp sums up the sizes and times of two files that were found to have the same content. Whoever
    keeps it, and gives it to the next Comparison as `known`, spares that one the reading of both.

    `has_settled` is asked before the source is read for a stamp, and may wait. See `whole_seconds`."""

    def __init__(
        self,
        source: End,
        destination: End,
        options: CopyOptions,
        known: bytes | None = None,
        has_settled: Callable[[Info], bool] = lambda _: True,
    ) -> None:
        self._source, self._destination, self._options, self._known = source, destination, options, known
        self._info: Info | None = None
        self._has_settled = has_settled
        self._is_too_fresh = False

    def source_info(self) -> Info:
        """As it was when first asked for."""
        if self._info is None:
            with self._source as driver:
                info = driver.stat(self._source.url)
                if info.is_folder:
                    raise not_a_file()
            self._info = info
        return self._info

    def decide(self, there: Info) -> Decision:
        """Raises PermanentError where the user has yet to say which file wins."""
        options, url = self._options, self._destination.url
        if there.is_folder:
            raise PermanentError(folder_in_the_way().reason, url)
        if options.if_exists == "skip":
            return Decision(copy=False)
        is_newer = options.sync_only and self._is_newer(there)
        if is_newer and options.if_newer == "keep":
            return Decision(copy=False)
        if self.is_same(there):
            return Decision(False, True, self.stamp(there) if options.sync_only else None)
        if options.if_exists == "fail":
            raise PermanentError(already_there().reason, url)
        if is_newer and options.if_newer == "fail":
            raise PermanentError(
                "differs from its source, and is newer. Run the command again with --update to keep it, or "
                "with --replace-newer (in a submit file: update = true, or replace_newer = true).",
                url,
            )
        return Decision(copy=True)

    def is_same(self, there: Info) -> bool:
        options = self._options
        if options.checksum:
            algorithm, digits = parse_checksum(options.checksum)
            is_right = (algorithm, digits) == ("md5", there.md5) or _digest(
                self._destination, algorithm
            ) == digits
            return is_right and (not options.is_move or _digest(self._source, algorithm) == digits)
        info = self.source_info()
        if None not in (info.size, there.size) and info.size != there.size:
            return False
        must_read = options.verify_checksum or options.is_move or not options.sync_only
        if not must_read and not (info.md5 and there.md5) and self._times_agree(there):
            return True
        self._is_too_fresh = options.sync_only and not self._has_settled(info)
        algorithm = "md5" if info.md5 or there.md5 else "sha256"
        # A store's MD5 that agrees is proof. One that differs is not: it may be an ETag that only looks like an MD5.
        if there.md5 and there.md5 == info.md5:
            return True
        ends = [(self._destination, info.md5), (self._source, there.md5)]
        (first, told), (second, _) = ends[::-1] if there.md5 else ends
        digest = _digest(first, algorithm)
        return digest == told or digest == _digest(second, algorithm)

    def _times_agree(self, there: Info) -> bool:
        """With each other, or with what they were when the files were last found to be the same."""
        info = self.source_info()
        if self._known:
            return self._known == self.stamp(there) and _NO_MARK not in self._marks(there)
        if info.size is None or not info.modified or not there.modified:
            return False
        if self._source.driver.time_step >= 1 and abs(time.time() - info.modified) < _JUST_NOW:
            return False  # two files that were just written may share their second by chance
        return abs(info.modified - there.modified) < _SAME_TIME

    def stamp(self, there: Info, was_read_too_fresh: bool = False) -> bytes:
        source, copy = self._marks(there)
        return _STAMP.pack(_NO_MARK if was_read_too_fresh else source, copy, self.source_info().modified or 0)

    def _marks(self, there: Info) -> tuple[bytes, bytes]:
        info = self.source_info()
        source = (
            _NO_MARK
            if self._is_too_fresh
            else _mark(info, str(self._source.url), state_of(info), info.changed)
        )
        # A local copy is stamped before it has its name, and so its version.
        version = None if self._destination.url.is_local else there.version
        return source, _mark(there, there.size, f"{there.modified or 0:.4f}", version)

    def _is_newer(self, there: Info) -> bool:
        """A store that cannot hold times tells that of the upload. A copy that nobody has touched since it
        was stamped is as old as its source was."""
        theirs, ours = there.modified, self.source_info().modified
        if self._known and len(self._known) == _STAMP.size:
            _, mark, source_time = _STAMP.unpack(self._known)
            if source_time and mark == self._marks(there)[1] != _NO_MARK:
                theirs = source_time
        step = max(self._source.driver.time_step, _SAME_TIME)
        return ours is not None and theirs is not None and theirs >= ours + step


def _mark(info: Info, *facts: object) -> bytes:
    if not (info.modified or info.version):
        return _NO_MARK
    return hashlib.blake2s(ascii(facts).encode(), digest_size=len(_NO_MARK)).digest()


def state_of(info: Info) -> str:
    """Differs once the file has changed, as far as its store can tell."""
    return f"{info.size} {info.modified} {info.version} {info.md5}"


def would_copy(
    drivers: DriverCache, source: Url, destination: Url, options: CopyOptions, known: bytes | None
) -> bool:
    """What an Attempt would decide. Nothing is written."""
    if options.if_exists == "replace" and not options.sync_only:
        return True
    with BorrowedDrivers(drivers, options) as loan:
        ends = loan.borrow(source), loan.borrow(destination)
        with ends[1] as driver:
            there = driver.find(destination)
        return not there or Comparison(*ends, options, known).decide(there).copy


def check(drivers: DriverCache, source: Url, destination: Url, options: CopyOptions, size_only: bool) -> int:
    """The size of a file that is the same at both ends, or has `options.checksum`. Else PermanentError."""
    with BorrowedDrivers(drivers, options) as loan:
        ends = loan.borrow(source), loan.borrow(destination)
        with ends[1] as driver:
            there = driver.find(destination)
        comparison = Comparison(*ends, options)
        size = None if options.checksum else comparison.source_info().size
        if not there or there.is_folder:
            difference = "is a folder, not a file" if there else "is missing"
        elif None not in (size, there.size) and size != there.size:
            difference = f"has {there.size} bytes, and its source {size}"
        elif (size_only and None not in (size, there.size)) or comparison.is_same(there):
            return there.size or 0
        else:
            difference = (
                f"does not have {options.checksum}" if options.checksum else "differs from its source"
            )
    raise PermanentError(difference, destination)


def _digest(end: End, algorithm: str) -> str:
    with end as driver:
        return driver.digest(end.url, algorithm)
