"""The process that moves URLs for a job: one request on standard input, and its answer in JSON."""

import json
import sys
from typing import Any

from dagman._backends.stork.cached_urls import CachedUrls
from dagman._backends.worker.files.cache import HostCache
from dagman.common.transfer_errors import NoSpace, PermanentError, TransferError, TransientError
from stork.fetch import Fetcher, run_with_fetcher
from stork.urls import Url


def _answer(fetcher: Fetcher, kind: str, *arguments: Any) -> Any:
    inputs = CachedUrls(fetcher)
    if kind == "download":
        pairs, cache, will_be_sent = arguments
        return inputs.download(pairs, HostCache(*cache), will_be_sent), inputs.link_facts
    if kind == "sources":
        return inputs.sources(*arguments), inputs.link_facts
    if kind in ("keep", "note"):
        from dagman._backends.stork import foreign_files

        return getattr(foreign_files, kind)(fetcher, *arguments)
    from dagman._backends.stork.checkpoints import CheckpointStore

    (destination, folder, job), *details = arguments
    try:
        store = CheckpointStore(fetcher, Url.parse(destination, folder).child(job))
        return getattr(store, kind)(*details)  # save, restore or remove
    except TransferError as error:
        if kind == "save" and isinstance(error, TransientError | NoSpace):
            return f"cannot save its checkpoint: {error}"
        cause = str(error)
    except OSError as error:
        cause = ": ".join(filter(None, (error.filename, error.strerror or str(error))))
    raise PermanentError(f"cannot {kind} its checkpoint: {cause}")


def _serve(fetcher: Fetcher) -> None:
    print("\n" + json.dumps(_answer(fetcher, *json.load(sys.stdin))))


if __name__ == "__main__":
    sys.exit(run_with_fetcher(_serve))
