"""Moving one file, once. Queueing, retries and limits are the caller's.

    with DriverCache(read_site(folder)) as drivers:
        for source, destination, *_ in expand(drivers, Url.parse(here), Url.parse(there), recursive=True):
            result = FileCopy(drivers, source, destination, CopyOptions(), tag="request 7").run()
            failures = make_durable([result])

Every call blocks, may come from any thread, ends by itself if a server goes silent, and fails with a
class from `dagman.common.transfer_errors`.
"""

from stork.protocols.driver import Info, Token
from stork.transfer.compare import check, would_copy
from stork.transfer.deleting import delete_source, extras, prune, remove
from stork.transfer.driver_cache import DriverCache, cancelling_when
from stork.transfer.durable import make_durable
from stork.transfer.file_copy import FileCopy, discard
from stork.transfer.folders import (
    ListedFile,
    Listing,
    Pair,
    expand,
    free_space,
    is_tree,
    pair_of,
    source_of,
    stat,
)
from stork.transfer.options import CopyOptions, IfExists, Result, parse_checksum
from stork.transfer.patterns import Filters

__all__ = [
    "CopyOptions",
    "DriverCache",
    "FileCopy",
    "Filters",
    "IfExists",
    "Info",
    "ListedFile",
    "Listing",
    "Pair",
    "Result",
    "Token",
    "cancelling_when",
    "check",
    "delete_source",
    "discard",
    "expand",
    "extras",
    "free_space",
    "is_tree",
    "make_durable",
    "pair_of",
    "parse_checksum",
    "prune",
    "remove",
    "source_of",
    "stat",
    "would_copy",
]
