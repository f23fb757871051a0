"""The `[stork]` table of `dagman.toml`."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.site import FILE_NAME, state_folder
from dagman.common.tables import Readers, read_table
from dagman.common.transfer_errors import PermanentError
from dagman.common.units import MIB
from stork import values
from stork.places import read_place
from stork.state.files import own_temporary_folder

if TYPE_CHECKING:
    from stork.transfer.options import CopyOptions


class StorkSettings(NamedTuple):
    """A limit of 0 means none. Sizes are bytes, and times are seconds."""

    max_transfers: int = 10
    max_per_host: int = 4
    multi_thread_streams: int = 4  # for one large file
    max_uploads: int = 0
    max_downloads: int = 0
    bandwidth: int = 0  # a second, over all transfers
    max_retry: int = 10
    retry_delay: float = 1
    host_patience: float = 86400
    stall_timeout: float = 120
    trickle_timeout: float = 600
    trickle_size: int = 64 * 2**10
    quotas: Mapping[str, int] = MappingProxyType({})  # by place

    def options(self, bandwidth: int) -> "CopyOptions":
        """For a transfer that shares this bandwidth with the others."""
        from stork.transfer.options import CopyOptions

        return CopyOptions(
            streams=self.multi_thread_streams,
            stall_seconds=self.stall_timeout,
            trickle_seconds=self.trickle_timeout,
            trickle_bytes=self.trickle_size,
            step=max(1, bandwidth // self.max_transfers) if bandwidth else None,
            sync_in_groups=True,
        )


def read_settings(table: object, folder: str) -> tuple[str | None, dict[str, Any]]:
    """The queue that the table names, if any, and the fields of `StorkSettings` that it states."""
    where = Place(os.environ.get("DAGMAN_SETTINGS") or FILE_NAME)
    if not isinstance(table, Mapping):
        raise InvalidInput(Problem("stork must be a table", where, "Write [stork] on a line of its own."))
    readers: Readers = {
        "queue": (lambda value: os.path.join(folder, os.path.expanduser(values.text(value))), ""),
        **{name: (read, "") for name, read in _READERS.items()},
        "quotas": (lambda value: _quotas(value, folder), ""),
    }
    stated = read_table(table, "[stork]", readers, where)
    return stated.pop("queue", None), stated


def default_queue() -> str:
    """In the user's home or, where that cannot be written, on this machine's own disk."""
    usual = os.path.join(state_folder(), "stork")
    # One that exists is never passed over, or its unfinished requests would seem to be gone.
    if os.path.isdir(usual):
        return usual
    with suppress(OSError):
        if os.path.isabs(usual):
            os.makedirs(usual, 0o700, exist_ok=True)
            return usual
    return os.path.join(own_temporary_folder("/var/tmp"), "queue")


def _quotas(table: object, folder: str) -> dict[str, int]:
    if not isinstance(table, Mapping):
        raise ValueError('must be a table such as { "/scratch/me" = "500 GB" }')
    try:
        return {read_place(place, folder)[0]: values.size(size, bare=MIB) for place, size in table.items()}
    except PermanentError as error:
        raise ValueError(str(error)) from None


def _positive(read: Callable[[object], float]) -> Callable[[object], float]:
    def checked(value: object) -> float:
        if not (amount := read(value)):
            raise ValueError("must be more than zero")
        return amount

    return checked


_READERS: dict[str, Callable[[object], object]] = {
    "max_transfers": _positive(values.count),
    "max_per_host": values.count,
    "multi_thread_streams": _positive(values.count),
    "max_uploads": values.count,
    "max_downloads": values.count,
    "bandwidth": lambda value: values.size(str(value).removesuffix("/s")),
    "max_retry": _positive(values.count),
    "retry_delay": _positive(values.duration),
    "host_patience": _positive(values.duration),
    "stall_timeout": _positive(values.duration),
    "trickle_timeout": _positive(values.duration),
    "trickle_size": values.size,
}
