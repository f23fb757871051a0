"""The ledger's stamps of files, and whether a file still fits its stamp."""

import hashlib
import os
import stat
from typing import NamedTuple

from dagman.api.building.wiring import matches

_LARGEST_COMPARED = 4 * 2**20  # a larger file is known by its size and time alone


class LedgerStamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int  # unlike the other time, no program can set it back
    digest: str = ""


ABSENT = LedgerStamp(-1, 0, 0)
UNKNOWN = LedgerStamp(-2, 0, 0)  # it changed after the node began


def _glance(path: str) -> LedgerStamp | None:
    """The stamp of a plain file without its digest, or else None."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening makes NFS ask the server
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return (
        LedgerStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if stat.S_ISREG(status.st_mode)
        else None
    )


class LedgerStamper:
    """Looks at each file once, so it serves for one moment only."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._glances: dict[str, LedgerStamp] = {}
        self._digests: dict[str, str] = {}

    def quick(self, path: str) -> LedgerStamp:
        if path not in self._glances:
            self._glances[path] = _glance(os.path.join(self._folder, path)) or self._of_several(path)
        return self._glances[path]

    def full(self, path: str) -> LedgerStamp:
        stamp = self.quick(path)
        if stamp.digest or not 0 <= stamp.size <= _LARGEST_COMPARED:
            return stamp
        if path not in self._digests:
            with open(os.path.join(self._folder, path), "rb") as file:
                self._digests[path] = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        return stamp._replace(digest=self._digests[path])

    def is_as(self, path: str, then: LedgerStamp) -> bool:
        now = self.quick(path)
        if now.size != then.size:
            return False
        if now[:3] == then[:3] and now.digest in ("", then.digest):
            return True
        return self.full(path).digest == then.digest if then.digest else now.modified_ns == then.modified_ns

    def _of_several(self, pattern: str) -> LedgerStamp:
        """A folder, or the files that a `*` stands for, by all that is in it."""
        if not (unseen := list(matches(self._folder, pattern))):
            return ABSENT
        digest, size, changed, entered = hashlib.sha256(), 0, 0, set()
        while unseen:
            path = os.path.join(self._folder, name := unseen.pop())
            if _glance(path):
                stamp = self.full(name)
                size, changed = size + stamp.size, max(changed, stamp.changed_ns)
                digest.update(repr((name, stamp.digest or stamp[:2])).encode())
            elif (
                os.path.isdir(path)
                and os.access(path, os.R_OK)
                and (real := os.path.realpath(path)) not in entered
            ):
                entered.add(real)
                changed = max(changed, os.stat(path).st_ctime_ns)
                unseen += (
                    os.path.join(name, each) for each in sorted(os.listdir(path)) if each != "__pycache__"
                )
        return LedgerStamp(size, 0, changed, digest.hexdigest()[:32])
