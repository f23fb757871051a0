"""A persistent, retrying queue of data transfers. Start with `Queue`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dagman.common.problems import InvalidInput
    from dagman.common.transfer_errors import TransferError
    from stork.client.preview import Change, File
    from stork.queue import Queue
    from stork.state.folder import QueueError
    from stork.state.reports import Lot, Status, Summary

__all__ = [
    "Change",
    "File",
    "InvalidInput",
    "Lot",
    "Queue",
    "QueueError",
    "Status",
    "Summary",
    "TransferError",
]

_HOMES = {
    "Change": "stork.client.preview",
    "File": "stork.client.preview",
    "TransferError": "dagman.common.transfer_errors",
    "InvalidInput": "dagman.common.problems",
    "Queue": "stork.queue",
    "QueueError": "stork.state.folder",
}


def __getattr__(name: str) -> object:
    # On first use, so that a job that only fetches its input does not load the queue.
    if name not in __all__:
        raise AttributeError(f"module 'stork' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "stork.state.reports")), name)
