"""What the manager asks of Stork itself, as opposed to what it launches as DATA nodes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from dagman.job import Job

TRANSFERS_ENTRY_POINTS = "dagman.transfers"

CheckpointPlace = tuple[str, str]  # a `checkpoint_destination`, and the name of a job's folder there
LinksRead = Mapping[str, Sequence[Any]]  # as in the event `Ended`


class RemoteFile(NamedTuple):
    """It has a time or a version, or both. A folder or a pattern stands for all its files."""

    size: int | None
    modified: float | None
    version: str | None  # differs once the content does
    settled_at: float  # by the monotonic clock. Until then it could be written again and keep these facts.


class DataWork(NamedTuple):
    """What a DATA node does. Files are absolute paths, or URLs with their secrets."""

    settings: list[object]  # all that decides what it does, apart from its files
    sources: list[str]
    destinations: list[str]
    removed: list[str]
    lots_reserved: list[str]
    lots_used: list[str]
    lots_released: list[str]


class TransferInspector(Protocol):
    def work_of(self, job: Job) -> DataWork:
        """Raises `InvalidInput` if its file is missing or wrong."""

    def ask(
        self, urls: Collection[str], seconds: float, *, may_list: bool
    ) -> Mapping[str, RemoteFile | str | None]:
        """For each: the file, None if the server says that there is none, or else why that is not known.
        With `may_list`, one listing of a folder, however large, may answer for many of its files."""

    def files_read(self, job: Job, links_read: LinksRead) -> Mapping[str, RemoteFile | None]:
        """For each URL that the job reads: the file that it fetched, if `links_read` tells.
        Raises as `work_of` does."""

    def remove_checkpoints(
        self, places: Collection[CheckpointPlace], seconds: float
    ) -> Mapping[CheckpointPlace, str]:
        """For each that may still be there: why."""
