"""`python -m stork.fetch`: move a job's URL inputs and outputs, with no scheduler but under its limits.

Standard input is JSON, `[[source, destination], ...]`, so that no password shows in a process list.
An argument names the folder of the workflow's `Uploads`.
The exit code is 0, or 1 with the cause as one line on standard error.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import tenacity

from dagman.common.problems import DagmanError
from dagman.common.site import read_site
from dagman.common.transfer_errors import PermanentError, TransferError, TransientError
from stork.machine_limits import MachineLimits
from stork.protocols.driver import Token
from stork.settings import StorkSettings, read_settings
from stork.transfer.driver_cache import DriverCache
from stork.transfer.durable import make_durable
from stork.transfer.file_copy import FileCopy, discard
from stork.transfer.folders import ListedFile, Pair, expand, pair_of
from stork.transfer.options import CopyResult
from stork.urls import Url

_ATTEMPTS = 5
_LONGEST_WAIT = 60  # seconds; a job holds its slot meanwhile

_Value = TypeVar("_Value")


class Fetcher:
    """Moves one file after another as the scheduler would, under the `[stork]` settings."""

    def __init__(self, drivers: DriverCache, stated: dict[str, Any], uploads_folder: str = "") -> None:
        settings = StorkSettings(**stated)
        self._drivers, self._limits = drivers, MachineLimits(settings)
        self._options = settings.options(settings.bandwidth)._replace(uploads_folder=uploads_folder)
        self._attempts = stated.get("max_retry", _ATTEMPTS)
        self._sources: dict[Url, Url] = {}  # by destination
        drivers.stall_seconds = settings.stall_timeout

    def fetch(self, source: Url, destination: Url) -> None:
        """Copy a file, a local folder, a folder written with its `/`, or what `*` matches."""
        results: list[CopyResult] = []
        with self._limits.turn(source, destination):
            try:
                for pair in self._briefly(lambda: self._pairs(source, destination)):
                    results.append(self._copy(pair))
            finally:
                failures = make_durable(results)
        for error in failures.values():
            raise error

    def _pairs(self, source: Url, destination: Url) -> list[Pair]:
        if source.is_local and os.path.isfile(source.path):  # a `*` is then a part of its name
            return [pair_of(source, destination, ListedFile(""))]
        is_tree = source.is_folder or source.has_wildcard or source.is_local
        return list(expand(self._drivers, source, destination, recursive=is_tree))

    def _copy(self, pair: Pair) -> CopyResult:
        tag = os.urandom(8).hex()
        token: Token = {}

        def save(newer: Token) -> None:
            nonlocal token
            token = newer

        def attempt() -> CopyResult:
            return FileCopy(
                self._drivers,
                pair.source,
                pair.destination,
                self._options,
                tag=tag,
                token=token,
                save=save,
                progress=lambda position, size, moved: self._limits.spend(moved),
                widest_mode=pair.widest_mode,
                slots=self._limits,
            ).run()

        if self._sources.setdefault(pair.destination, pair.source) != pair.source:
            other = self._sources[pair.destination]
            raise PermanentError(f"{other} and {pair.source} both go here. Rename one.", pair.destination)
        try:
            return self._briefly(attempt)
        except BaseException:
            with suppress(TransferError):
                discard(self._drivers, pair.destination, tag, token)
            raise

    def _briefly(self, action: Callable[[], _Value]) -> _Value:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, TransientError) and (error.retry_after or 0) <= _LONGEST_WAIT
            ),
            stop=tenacity.stop_after_attempt(self._attempts),
            wait=_pause,
            reraise=True,
        )
        return retrying(action)


def _pause(state: tenacity.RetryCallState) -> float:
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


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a removed job leaves no partial file
    try:
        pairs = _read_pairs(sys.stdin.buffer.read())
        site = read_site(os.getcwd())
        with DriverCache(site) as drivers:
            fetcher = Fetcher(drivers, read_settings(site.get("stork", {}), os.getcwd())[1], *sys.argv[1:2])
            for pair in pairs:
                fetcher.fetch(*pair)
    except DagmanError as error:
        print(" ".join(str(error).splitlines()), file=sys.stderr)
    except KeyboardInterrupt:
        print("the transfer was interrupted", file=sys.stderr)
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
