"""What the transfer tests share."""

import hashlib
import random
from functools import cache

from stork.transfer.file_copy import FileCopy, discard
from stork.transfer.folders import expand
from stork.transfer.options import CopyOptions
from stork.urls import Url
from tests.waiting import until

MIB = 1 << 20
REMOTE = ("http", "webdav", "ftp", "sftp", "s3")


@cache
def content(size, seed=0):
    return random.Random(seed).randbytes(size)


def holds_a_mib(folder):
    return lambda: any(path.stat().st_size >= MIB for path in folder.iterdir())


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Transfer:
    """Attempts at one copy, each of which is given the token of the last, as by the queue."""

    def __init__(self, pool, source, destination, **options):
        self.pool, self.options = pool, CopyOptions(**options)
        self.source, self.destination = Url.parse(str(source)), Url.parse(str(destination))
        self.token = None

    def attempt(self, progress=None):
        def save(token):
            self.token = token

        ends = (self.pool, self.source, self.destination, self.options)
        return FileCopy(*ends, tag="test", token=self.token, save=save, progress=progress)

    def run(self, progress=None):
        return self.attempt(progress).run()

    def stop_at(self, limit, once=lambda: True):
        """`once` holds when a server has stored enough, as it may lag behind what was sent."""

        def progress(position, size, moved):
            if position > limit:
                until(once)
                raise InterruptedError

        try:
            self.run(progress)
        except InterruptedError:
            return
        raise AssertionError("the transfer ended before it could be stopped")

    def discard(self):
        discard(self.pool, self.destination, "test", self.token)


def copy(pool, source, destination, **options):
    return Transfer(pool, source, destination, **options).run()


def copy_tree(pool, source, destination, recursive=True):
    for pair in expand(pool, Url.parse(str(source)), Url.parse(str(destination)), recursive):
        FileCopy(pool, pair.source, pair.destination, CopyOptions(), tag="test").run()
