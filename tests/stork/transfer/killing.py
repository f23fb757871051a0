"""Kill a scheduler 80% of the way through a file. The tests use a small one, and the benchmark 1 GiB."""

import os
import subprocess
import sys
import time

from stork.state import lease
from stork.state.folder import QueueFolder
from tests.stork.servers import Fault
from tests.stork.transfer.copying import MIB
from tests.waiting import until

STORK = [sys.executable, "-m", "stork"]
RESUMABLE = [(protocol, "down") for protocol in ("http", "webdav", "ftp", "sftp", "s3")]
RESUMABLE += [(protocol, "up") for protocol in ("ftp", "sftp", "s3")]


def share_moved_after_a_kill(storage, queue, protocol, direction, data, streams=1):
    """What the next run puts through the network, as a share of the file, which must arrive whole."""
    store, here = storage.store(protocol, proxied=True), storage.store("file")
    source, destination = (store, here) if direction == "down" else (here, store)
    source.put("a", data)
    proxy, mark = store.proxy, int(0.8 * len(data))
    proxy.inject(Fault("stall", mark, direction))
    where, environment = ["--queue", str(queue)], os.environ | storage.environment

    def stork(*arguments):
        subprocess.run([*STORK, *arguments, *where], env=environment, check=True, stdout=subprocess.DEVNULL)

    def has_arrived():
        if streams > 1:  # the other streams go on until only the stalled part is left
            before = proxy.bytes[direction]
            time.sleep(1)
            return proxy.bytes[direction] == before
        if destination.protocol == "s3":
            return True  # each part was confirmed before the next one left
        return any(path.stat().st_size > mark - 2 * MIB for path in destination.folder.iterdir())

    with subprocess.Popen([*STORK, "serve", *where], env=environment, stderr=subprocess.DEVNULL) as scheduler:
        try:
            until(
                lambda: (
                    os.path.isdir(QueueFolder(str(queue)).leases)
                    and lease.holder(QueueFolder(str(queue)).leases)
                )
            )
            stork("copy", source.url("a"), destination.url("b"), f"--multi-thread-streams={streams}")
            until(lambda: proxy.faults and has_arrived(), seconds=300)
        finally:
            scheduler.kill()
    proxy.cut_all()
    assert destination.get("b") is None
    before = proxy.bytes[direction]
    stork("wait")
    assert destination.names() == ["b"]
    assert destination.get("b") == data
    return (proxy.bytes[direction] - before) / len(data)
