"""`python -m stork.fetch`: move a job's URL inputs and outputs, with no scheduler but under its limits.

Standard input is JSON, `[[source, destination], ...]`, so that no password shows in a process list.
An argument names the folder of the workflow's `Uploads`.
The exit code is 0, or 1 with the cause as one line on standard error.
"""

import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from dagman.common.problems import DagmanError
from dagman.common.site import read_site
from dagman.common.transfer_errors import PermanentError, TransferError, TransientError
from stork.machine_limits import MachineLimits
from stork.protocols.driver import Info, Token
from stork.settings import StorkSettings, read_settings
from stork.transfer.driver_cache import DriverCache
from stork.transfer.durable import make_durable
from stork.transfer.file_copy import FileCopy, discard
from stork.transfer.folders import ListedFile, Pair, expand, pair_of, stat
from stork.transfer.options import CopyOptions, CopyResult
from stork.urls import Url

if TYPE_CHECKING:
    from tenacity import RetryCallState

_ATTEMPTS = 5
_LONGEST_WAIT = 60  # seconds; a job holds its slot meanwhile

_Value = TypeVar("_Value")


class Fetcher:
    """Moves one file after another as the scheduler would, under the `[stork]` settings."""

    def __init__(self, drivers: DriverCache, stated: dict[str, Any], uploads_folder: str = "") -> None:
        settings = StorkSettings(**stated)
        self.drivers, self._limits = drivers, MachineLimits(settings)
        self._options = settings.options(settings.bandwidth)._replace(uploads_folder=uploads_folder)
        self._attempts = stated.get("max_retry", _ATTEMPTS)
        self._sources: dict[Url, Url] = {}  # by destination
        drivers.stall_seconds = settings.stall_timeout

    def fetch(self, source: Url, destination: Url) -> None:
        """Copy a file, a local folder, a folder written with its `/`, or what `*` matches."""
        self.copy(self.files_of(source, destination))

    def files_of(self, source: Url, destination: Url) -> list[Pair]:
        with self._limits.turn(source, destination):
            return self.briefly(lambda: self._pairs(source, destination))

    def stat(self, pair: Pair) -> Info:
        """Of its source, in one try."""
        with self._limits.turn(pair.source, pair.destination):
            return stat(self.drivers, pair.source)

    def copy(self, pairs: Sequence[Pair], tag: str = "", verify: bool = False) -> list[CopyResult]:
        """Files that go from one server to one server. `tag` names their partial files, and `verify` has checksums
        compared."""
        if not pairs:
            return []
        options = self._options._replace(verify_checksum=True) if verify else self._options
        results: list[CopyResult] = []
        with self._limits.turn(pairs[0].source, pairs[0].destination):
            try:
                for pair in pairs:
                    results.append(self._copy(pair, tag or os.urandom(8).hex(), options))
            finally:
                failures = make_durable(results)
        for error in failures.values():
            raise error
        return results

    def _pairs(self, source: Url, destination: Url) -> list[Pair]:
        if source.is_local and os.path.isfile(source.path):  # a `*` is then a part of its name
            return [pair_of(source, destination, ListedFile(""))]
        is_tree = source.is_folder or source.has_wildcard or source.is_local
        return list(expand(self.drivers, source, destination, recursive=is_tree))

    def _copy(self, pair: Pair, tag: str, options: CopyOptions) -> CopyResult:
        token: Token = {}

        def save(newer: Token) -> None:
            nonlocal token
            token = newer

        def attempt() -> CopyResult:
            return FileCopy(
                self.drivers,
                pair.source,
                pair.destination,
                options,
                tag=tag,
                token=token,
                save=save,
                progress=lambda position, size, moved: self._limits.spend(moved),
                widest_mode=pair.widest_mode,
                slots=self._limits,
                is_scratch=True,  # the manager has let a job's inputs settle
            ).run()

        if self._sources.setdefault(pair.destination, pair.source) != pair.source:
            other = self._sources[pair.destination]
            raise PermanentError(f"{other} and {pair.source} both go here. Rename one.", pair.destination)
        try:
            return self.briefly(attempt)
        except BaseException:
            with suppress(TransferError):
                discard(self.drivers, pair.destination, tag, token)
            raise

    def briefly(self, action: Callable[[], _Value]) -> _Value:
        try:
            return action()
        except TransientError as error:
            unseen_faults = [error]
        import tenacity  # only now, since that is a quarter of all the work of a job that finds its URL cached

        def attempt() -> _Value:
            if unseen_faults:
                raise unseen_faults.pop()
            return action()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, TransientError) and (error.retry_after or 0) <= _LONGEST_WAIT
            ),
            stop=tenacity.stop_after_attempt(self._attempts),
            wait=_pause,
            reraise=True,
        )
        return retrying(attempt)


def _pause(state: "RetryCallState") -> float:
    import tenacity

    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
    return max(
        asked or 0, tenacity.wait_random_exponential(multiplier=0.5, min=0.25, max=_LONGEST_WAIT)(state)
    )


def _read_pairs(text: bytes) -> list[tuple[Url, Url]]:
    with suppress(ValueError, RecursionError):
        pairs = json.loads(text)
        if isinstance(pairs, list) and all(
            isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
        ):
            return [(Url.parse(source), Url.parse(destination)) for source, destination in pairs]
    raise PermanentError("standard input must be JSON of the form [[source, destination], ...]")


def _fetch_all(fetcher: Fetcher) -> None:
    for pair in _read_pairs(sys.stdin.buffer.read()):
        fetcher.fetch(*pair)


def run_with_fetcher(work: Callable[[Fetcher], None]) -> int:
    """As the whole of a process, under the settings of its folder. Returns the exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a removed job leaves no partial file
    try:
        site = read_site(os.getcwd())
        with DriverCache(site) as drivers:
            work(Fetcher(drivers, read_settings(site.get("stork", {}), os.getcwd())[1], *sys.argv[1:2]))
    except DagmanError as error:
        print(" ".join(str(error).splitlines()), file=sys.stderr)
    except KeyboardInterrupt:
        print("the transfer was interrupted", file=sys.stderr)
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(run_with_fetcher(_fetch_all))
