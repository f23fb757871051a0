"""What a host's cache holds, as far as the manager knows. It only steers the choice of a host, so it may be wrong."""

import os
from collections.abc import Mapping
from functools import lru_cache

from dagman._backends.worker.files.cache import LEAST_BYTES, origin_of
from dagman._backends.worker.files.urls import is_url, local
from dagman.job import Job

_MOST_ORIGINS = 4000


class Holdings:
    def __init__(self, bytes_by_origin: Mapping[str, int]) -> None:
        self._bytes = dict(bytes_by_origin)

    def __contains__(self, listed: str) -> bool:
        return _origin(listed) in self._bytes

    def bytes_for(self, job: Job) -> int:
        if not self._bytes:
            return 0
        names = [*job.transfer.inputs, job.executable, job.input, job.container and job.container.image]
        return sum(self._bytes.get(_origin(_in_full(name, job.folder)), 0) for name in names if name)

    def add(self, bytes_by_origin: Mapping[str, int]) -> None:
        for origin, size in bytes_by_origin.items():
            self._bytes.pop(origin, None)
            self._bytes[origin] = size
        while len(self._bytes) > _MOST_ORIGINS:
            del self._bytes[next(iter(self._bytes))]

    def add_downloads(self, job: Job, bytes_moved: int) -> None:
        """Of a host that fetches URLs itself, and tells only how much a job has moved in all."""
        urls = [name for name in job.transfer.inputs if is_url(local(name))]
        if urls and (share := bytes_moved // len(urls)) >= LEAST_BYTES:
            self.add({_origin(url): self._bytes.get(_origin(url), share) for url in urls})


_origin = lru_cache(maxsize=1024)(origin_of)


def _in_full(name: str, folder: str) -> str:
    return local(name) if is_url(name) else os.path.join(folder, name)
