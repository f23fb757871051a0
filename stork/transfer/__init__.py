"""Moving one file, once. Queueing, retries and limits are the caller's.

    with Pool(read_site(folder)) as pool:
        for source, destination, size in expand(pool, Url.parse(here), Url.parse(there), recursive=True):
            result = Attempt(pool, source, destination, Options(), tag="request 7").run()
            failures = make_durable([result])

Every call blocks, may come from any thread, ends by itself if a server goes silent, and fails with a
class from `stork.errors`.
"""

from stork.protocols.driver import Info, Token
from stork.transfer.attempt import Attempt, Result, discard
from stork.transfer.durable import make_durable, sync_folder
from stork.transfer.folders import Pair, expand, free_space, list_files, remove, source_of, stat
from stork.transfer.options import IfExists, Options, parse_checksum
from stork.transfer.pool import Pool, cancelling_when

__all__ = [
    "Attempt",
    "IfExists",
    "Info",
    "Options",
    "Pair",
    "Pool",
    "Result",
    "Token",
    "cancelling_when",
    "discard",
    "expand",
    "free_space",
    "list_files",
    "make_durable",
    "parse_checksum",
    "remove",
    "source_of",
    "stat",
    "sync_folder",
]
