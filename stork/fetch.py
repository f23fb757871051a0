"""`python -m stork.fetch`: move a job's URL inputs and outputs, without a queue.

Standard input is JSON, `[[source, destination], ...]`, so that no password shows in a process list.
The exit code is 0, or 1 with the cause as one line on standard error.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import tenacity

from dagman.language.site import read_site
from dagman.problems import DagmanError
from stork.errors import PermanentError, TransferError, TransientError
from stork.transfer import Attempt, Options, Pool, Result, Token, discard, expand, make_durable
from stork.urls import Url

_ATTEMPTS = 5
_LONGEST_WAIT = 60  # seconds; a job holds its slot meanwhile

_Value = TypeVar("_Value")


def fetch(pool: Pool, source: Url, destination: Url) -> list[Result]:
    """Copy a file, a local folder, a folder written with its `/`, or what `*` matches."""
    is_tree = source.is_folder or source.has_wildcard or source.is_local
    pairs = _briefly(lambda: list(expand(pool, source, destination, recursive=is_tree)))
    return [_copy(pool, pair.source, pair.destination) for pair in pairs]


def _copy(pool: Pool, source: Url, destination: Url) -> Result:
    tag = os.urandom(8).hex()
    token: Token = {}

    def save(newer: Token) -> None:
        nonlocal token
        token = newer

    try:
        return _briefly(
            lambda: Attempt(pool, source, destination, Options(), tag=tag, token=token, save=save).run()
        )
    except BaseException:
        with suppress(TransferError):
            discard(pool, destination, tag, token)
        raise


def _briefly(action: Callable[[], _Value]) -> _Value:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, TransientError) and (error.retry_after or 0) <= _LONGEST_WAIT
        ),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        wait=_pause,
        reraise=True,
    )
    return retrying(action)


def _pause(state: tenacity.RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
    return max(asked or 0, tenacity.wait_random_exponential(multiplier=0.5, min=0.25)(state))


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
        with Pool(read_site(os.getcwd())) as pool:
            for error in make_durable([result for pair in pairs for result in fetch(pool, *pair)]).values():
                raise error
    except DagmanError as error:
        print(" ".join(str(error).splitlines()), file=sys.stderr)
    except KeyboardInterrupt:
        print("the transfer was interrupted", file=sys.stderr)
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
