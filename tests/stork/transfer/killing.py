"""Kill a scheduler 80% of the way through a file. The tests use a small one, and the benchmark 1 GiB."""

import json
import os
import subprocess
import sys

from stork.client.connection import QueueClient
from stork.state import lease
from stork.state.folder import QueueFolder
from tests.stork.servers import Fault
from tests.stork.transfer.copying import MIB
from tests.waiting import until
from tests.warm import python as warm

STORK = [sys.executable, "-m", "stork"]
RESUMABLE = [(protocol, "down") for protocol in ("http", "webdav", "ftp", "sftp", "s3")]
RESUMABLE += [(protocol, "up") for protocol in ("ftp", "sftp", "s3")]


def lacks_only_one_part(queue, size):
    """By what the scheduler has committed of the queue's one transfer."""
    client = QueueClient(str(queue), {}, {}, "/")
    (token,) = client.read(lambda database: database.execute("SELECT token FROM tasks").fetchone())
    part_size, first_gap, *beyond = json.loads(token)["parts"]
    return first_gap + (len(beyond) + 1) * part_size >= size


def share_moved_after_a_kill(storage, queue, protocol, direction, data, streams=1):
    """What the next run puts through the network, as a share of the file, which must arrive whole."""
    store, here = storage.store(protocol, proxied=True), storage.store("file")
    source, destination = (store, here) if direction == "down" else (here, store)
    source.put("a", data)
    proxy, mark = store.proxy, int(0.8 * len(data))
    proxy.inject(Fault("stall", mark, direction))
    where, environment = ["--queue", str(queue)], os.environ | storage.environment

    def stork(*arguments):
        subprocess.run(
            [warm.warm_python(warm.STORK), "-m", "stork", *arguments, *where],
            env=environment,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def has_arrived():
        if streams > 1:  # the other streams go on until only the stalled part is left
            return lacks_only_one_part(queue, len(data))
        if destination.protocol == "s3":
            return True  # each part was confirmed before the next one left
        return any(path.stat().st_size > mark - 2 * MIB for path in destination.folder.iterdir())

    serve = [*STORK, "serve", *where]
    with subprocess.Popen(serve, env=environment, stderr=subprocess.DEVNULL) as scheduler:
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
