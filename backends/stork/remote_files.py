"""Stork's answers to the manager itself: a DATA node's files, what servers have now, and removing checkpoints."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256

from dagman._backends.stork.backend import parsed
from dagman._backends.worker.files.urls import is_url, last_name
from dagman.common.site import Site
from dagman.common.transfer_errors import HostDown, NotFound, TransferError, TransientError
from dagman.job import Job
from dagman.transfers import CheckpointPlace, DataWork, LinksRead, RemoteFile
from stork.protocols.driver import Info
from stork.requests import WITH_SOURCE
from stork.transfer.driver_cache import DriverCache
from stork.transfer.folders import source_of, stat
from stork.transfer.walk import Walk, entries_of
from stork.transfer.whole_seconds import LONG_AGO, SeenTimes
from stork.urls import Url

Answer = RemoteFile | str | None

_AT_ONCE = 4  # connections; some servers turn more away
_MOST_FAILURES = 2 * _AT_ONCE
_LEAST_TO_LIST = 20  # files in one folder, for which one listing is cheaper than a question for each
_EXACT_LISTINGS = ("s3", "sftp")  # these list a file with the same facts as they tell of it alone
_NO_FACTS = "its server tells neither a time nor an ETag"


class StorkTransfers:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._seen_times = SeenTimes()

    def work_of(self, job: Job) -> DataWork:
        assert job.data
        work = DataWork([], [], [], [], [], [], [])
        for request in parsed(job.data.path).requests(job.folder, job.data.variables)[0]:
            kind, lot = request.dap_type, filter(None, [request.reserve_id])
            chosen = request.checksum, request.recursive_copy, request.include, request.exclude
            work.settings.append((kind, request.if_exists, request.update, *chosen))
            if kind in WITH_SOURCE:
                source, destination = Url.parse(request.src_url), Url.parse(request.dest_url)
                if destination.is_folder and not (
                    source.is_folder or source.has_wildcard or request.recursive_copy
                ):
                    destination = destination.child(source.name)
                (work.removed if kind == "move" else work.sources).append(_text(source))
                (work.sources if kind == "check" else work.destinations).append(_text(destination))
                work.lots_used.extend(lot)
            elif kind == "remove":
                work.removed.append(_text(Url.parse(request.dest_url)))
            else:
                (work.lots_reserved if kind == "reserve" else work.lots_released).extend(lot)
        return work

    def ask(self, urls: Collection[str], seconds: float, *, may_list: bool) -> dict[str, Answer]:
        with DriverCache(self._site, self._seen_times) as drivers, ThreadPoolExecutor(_AT_ONCE) as threads:
            drivers.stall_seconds = seconds
            return _Questions(drivers).answers(urls, threads, may_list)

    def files_read(self, job: Job, links_read: LinksRead) -> dict[str, RemoteFile | None]:
        files: dict[str, RemoteFile | None] = {}
        for name, url in _named_sources(job):
            facts = links_read.get(name)
            file = RemoteFile._make((*facts, LONG_AGO)) if facts else None
            files[url] = file if files.get(url, file) == file else None
        return dict.fromkeys(job.tracking.inputs) | files

    def remove_checkpoints(
        self, places: Collection[CheckpointPlace], seconds: float
    ) -> dict[CheckpointPlace, str]:
        from dagman._backends.stork.checkpoints import remove_all

        with DriverCache(self._site) as drivers:
            return remove_all(drivers, places, seconds)


class _Questions:
    def __init__(self, drivers: DriverCache) -> None:
        self._drivers = drivers
        # By host: its passing failures in a row. One that is down is not waited for once for each of its files.
        self._failures: defaultdict[str, list[str]] = defaultdict(list)
        self._worth_repeating: set[Url] = set()

    def answers(
        self, texts: Collection[str], threads: ThreadPoolExecutor, may_list: bool
    ) -> dict[str, Answer]:
        answers: dict[str, Answer] = {}
        by_folder: defaultdict[Url, dict[str, Url]] = defaultdict(dict)
        for text in texts:
            try:
                url = Url.parse(text)
                by_folder[url.parent][text] = url
            except TransferError as error:
                answers[text] = error.reason
        for listed in threads.map(self._by_listing, by_folder, by_folder.values()) if may_list else ():
            answers |= listed
        left = {text: url for urls in by_folder.values() for text, url in urls.items() if text not in answers}
        answers |= zip(left, threads.map(self._alone, left.values()), strict=True)
        # One at a time, since a server may have refused only a further connection.
        return answers | {
            text: self._alone(url) for text, url in left.items() if url in self._worth_repeating
        }

    def _by_listing(self, folder: Url, urls: dict[str, Url]) -> dict[str, Answer]:
        if len(urls) < _LEAST_TO_LIST or folder.scheme not in _EXACT_LISTINGS or folder.has_wildcard:
            return {}
        with suppress(TransferError):  # its files may be open to us though the folder is not
            files = {name: info for name, info in entries_of(self._drivers, folder) if _is_told(info)}
            return {text: self._file(url, files[url.name]) for text, url in urls.items() if url.name in files}
        return {}

    def _alone(self, url: Url) -> Answer:
        failures = self._failures[url.host_key]
        if too_many := failures[_MOST_FAILURES - 1 :]:
            return too_many[0]
        try:
            answer = self._ask(url.archive or url)
        except TransientError as error:
            failures += [error.reason] * (_MOST_FAILURES if isinstance(error, HostDown) else 1)
            self._worth_repeating.add(url)
            return error.reason
        except TransferError as error:
            answer = None if isinstance(error, NotFound) else error.reason
        failures.clear()
        return answer

    def _ask(self, url: Url) -> Answer:
        if url.has_wildcard or url.is_folder or (info := stat(self._drivers, url)).is_folder:
            return self._tree(url)
        return self._file(url, info) if _is_told(info) else _NO_FACTS

    def _tree(self, top: Url) -> Answer:
        files = list(self._files_below(top))
        if not all(_is_told(info) for _, info in files):
            return _NO_FACTS
        listing = sorted((path, info.size, info.version or info.modified) for path, info in files)
        return RemoteFile(
            sum(info.size or 0 for _, info in files),
            max((info.modified or 0 for _, info in files), default=0),
            sha256(ascii(listing).encode()).hexdigest(),
            max((self._drivers.seen_times.settled_at(top, info) for _, info in files), default=LONG_AGO),
        )

    def _file(self, url: Url, info: Info) -> RemoteFile:
        settled_at = self._drivers.seen_times.settled_at(url, info)
        return RemoteFile(info.size, info.modified, info.version, settled_at)

    def _files_below(self, top: Url) -> Iterator[tuple[str, Info]]:
        for entry in Walk(self._drivers, top, recursive=True):
            if entry.kind == "file":
                info = entry.info
                yield entry.path, info if _is_told(info) else stat(self._drivers, source_of(top, entry.path))


def _named_sources(job: Job) -> list[tuple[str, str]]:
    """What it fetches, each after its name in `Ended.links_read`."""
    if not job.data:
        declared = job.tracking.inputs if job.transfer.mirrors_folder else ()  # which its sandbox gets too
        listed = (job.input, *job.transfer.inputs, *declared)
        return [(last_name(url), url) for url in listed if url and is_url(url)]
    requests = enumerate(parsed(job.data.path).requests(job.folder, job.data.variables)[0])
    return [
        (str(place), _text(Url.parse(one.src_url))) for place, one in requests if one.dap_type in WITH_SOURCE
    ]


def _is_told(info: Info) -> bool:
    return not info.is_folder and bool(info.modified or info.version)


def _text(url: Url) -> str:
    return url.path if url.is_local else url.text
