"""The contract between the manager and a place where jobs run.

A backend is a subclass of `Backend`, named by an entry point in the group `dagman.backends`. It is handed
launches, and answers with events. Throttles, retries and job policy are not its business.

Every launch gets exactly one last event: `Ended`, `Stopped`, `Interrupted` or `Refused`. While a backend
cannot ask (a silent controller, an unreachable host, a submit limit) it sends `Waiting` and keeps trying.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from dagman.common.problems import Problem
from dagman.job import NOTHING, Job, Resources


class Context(NamedTuple):
    """What a backend knows of the run that it serves."""

    run_id: str  # unique across runs and machines, and unchanged by a restart of the manager
    folder: str  # absolute, for its own files; it outlives the manager and may not exist yet
    settings: Mapping[str, Any]  # its table of dagman.toml, with flags such as --cpus laid over it
    site: Mapping[str, Any]  # the whole of dagman.toml
    ignore_requirements: bool = False
    site_folder: str = "/"  # the DAG's folder, for a process that has to read dagman.toml itself


@dataclass(slots=True)
class Launch:
    """One attempt to run one job. The manager journals the tag before a backend sees it."""

    tag: str  # unique within the run; letters, digits and dots
    job: Job
    node: str
    category: str | None = None
    cluster: int = 0
    process: int = 0  # launches with the same cluster and process are the same job
    order: tuple[int, int] = (0, 0)  # of the launches that wait, the lowest should start first
    dag_id: int = 0  # DAGManJobId
    queued_at: float = 0.0  # QDate
    # Job ad attributes that change from launch to launch, as ClassAd text: NumJobStarts and its kin.
    history: Mapping[str, str] = field(default_factory=lambda: NOTHING)
    has_children: bool = False  # whether other nodes wait for it; told only to a backend that applies policy
    is_service: bool = False  # it runs until the other nodes have ended, so it must not keep a slot from them
    # Since when it could have run. A file that is newer came from no parent of its node, and from no earlier try.
    ready_at: float = 0.0
    # How long it, or else like nodes, ran in earlier runs. Told only to a backend that `uses_earlier_runs`.
    earlier_seconds: float | None = None
    earlier_memory_mib: int | None = None  # likewise, the most that it and like nodes used
    checkpoint_number: int = 0  # the launches of one job share a checkpoint if they have the same
    inherited_checkpoint: str = ""  # the name of that checkpoint, if a job of an earlier run began it


def checkpoint_name(run_id: str, cluster: int, process: int, number: int) -> str:
    return f"{run_id}-{cluster}.{process}" + (f"-{number}" if number else "")


class HoldCode(IntEnum):
    """HTCondor's values of HoldReasonCode."""

    USER_REQUEST = 1
    JOB_POLICY = 3
    CANNOT_START = 6
    CANNOT_OPEN_OUTPUT = 7
    CANNOT_OPEN_INPUT = 8
    OUTPUT_TRANSFER = 12
    INPUT_TRANSFER = 13
    BAD_FOLDER = 14
    SUBMITTED_ON_HOLD = 15
    MISSED_DEFERRAL = 20
    MATCH_MACRO = 0
    OUT_OF_RESOURCES = 34
    BAD_CONTAINER = 35
    PRE_CMD = 43
    POST_CMD = 44
    JOB_DURATION = 46
    EXECUTE_DURATION = 47


MEMORY_SUBCODE = 102  # HoldReasonSubCode of OUT_OF_RESOURCES
DISK_SUBCODE = 104
JOB_REMOVED = -1002  # the code of `Ended` when a backend that applies policy has removed the job


class Started(NamedTuple):
    """The program began. After `adopt` this may be told a second time."""

    time: float
    tag: str
    host: str = ""
    backend_id: str = ""  # what the backend's own tools call it: a process id, a Slurm job id


class Ended(NamedTuple):
    """The program ran to its own end, and its files are back: on the disk, if the backend outlives the host."""

    time: float
    tag: str
    code: int  # the exit code, or minus the signal
    cpu_seconds: float = 0.0
    peak_memory_kib: int = 0
    bytes_moved: int = 0
    reason: str = ""  # why it failed, where the code alone does not say; with code 0, a notice for the user
    stderr: str = ""  # the last lines, after a failure
    # The size, time and version of what Stork fetched from web URLs with a query. No URL is in it, as that may be a
    # secret: each is known by its file's name in the sandbox, or by its request's place in a DATA node's file.
    links_read: Mapping[str, Sequence[Any]] | None = None


class Stopped(NamedTuple):
    """The job could not start, or broke a limit, for a cause that HTCondor answers with a hold."""

    time: float
    tag: str
    code: int  # a HoldCode
    reason: str
    subcode: int = 0
    peak_memory_kib: int = 0
    stderr: str = ""


class Interrupted(NamedTuple):
    """The launch is over through no fault of the job, and nothing of it still runs.

    cancelled: `cancel` was called. evicted: the system took its place away. lost: it vanished, and its
    outcome cannot be known. unsent: it is certain never to have begun.
    """

    time: float
    tag: str
    how: Literal["cancelled", "evicted", "lost", "unsent"]
    reason: str = ""


class Refused(NamedTuple):
    """The backend will never run this job as it stands: it fits nowhere, or is invalid there."""

    time: float
    tag: str
    reason: str
    # DAGMan could not submit it either, so $RETURN is -1001 and there is no retry.
    is_submit_failure: bool = False


class Waiting(NamedTuple):
    """Why a launch does not get on, in words for `dag status`. An empty reason takes that back."""

    time: float
    tag: str
    reason: str
    backend_id: str = ""
    for_room: bool = False  # it waits for space that a later node of the run may have to free; see `unblock`
    takes_slot: bool = True  # False if it has no work to do after the wait: no limit of the DAG counts it
    is_unknown: bool = False  # it may have ended or been suspended, so its periodic expressions rest


class Progress(NamedTuple):
    """A sample from a running job or transfer."""

    time: float
    tag: str
    memory_kib: int = 0
    cpu_seconds: float = 0.0
    bytes_done: int = 0
    bytes_total: int = 0


class Checkpointed(NamedTuple):
    """The job's work up to this time is saved where a later launch will find it."""

    time: float
    tag: str


class Suspended(NamedTuple):
    """The running job stands still for this reason, or with an empty one goes on. That time counts against no limit."""

    time: float
    tag: str
    reason: str
    # The sum of this launch's suspensions that are over, so that a missed event does no harm.
    seconds: float = 0.0


class Chirped(NamedTuple):
    """What a running job has said through Chirp. It may repeat what an earlier one told."""

    time: float
    tag: str
    updates: int  # how many this launch has made so far
    attributes: Mapping[str, str] = NOTHING  # as ClassAd text
    messages: Sequence[tuple[int, str]] = ()  # for its event log, each with the number of its update

    def laid_over(self, earlier: Mapping[str, str]) -> dict[str, str]:
        """The attributes of both, the latest last. The case of a name does not count."""
        changed = {name.lower(): (name, text) for name, text in self.attributes.items()}
        kept = {name: text for name, text in earlier.items() if name.lower() not in changed}
        return kept | dict(changed.values())


class HeldThere(NamedTuple):
    """A backend that applies job policy itself has put the job on hold. The launch goes on."""

    time: float
    tag: str
    code: int
    reason: str
    subcode: int = 0
    may_clear: bool = False  # whether the job's own policy may yet release or remove it


class ReleasedThere(NamedTuple):
    """The job that was `HeldThere` waits to run again."""

    time: float
    tag: str


class RequeuedThere(NamedTuple):
    """A backend that applies job policy itself will start the job again. The launch goes on."""

    time: float
    tag: str
    reason: str


class Notice(NamedTuple):
    """Something that the user should hear, and that concerns no single job."""

    time: float
    text: str


class AllocationChanged(NamedTuple):
    """All that is known of an allocation: CPUs that the backend holds for many jobs, and pays for while they idle.
    The `Started` events of its jobs bear its `backend_id`."""

    time: float
    backend: str  # the name of its table in dagman.toml
    name: str
    state: Literal["queued", "running", "over"]
    cpus: int
    backend_id: str = ""
    host: str = ""
    reason: str = ""  # why it is queued, or over
    began: float = 0.0
    ended: float = 0.0


#: The events that concern no single launch, and have no tag.
RunEvent = Notice | AllocationChanged
PolicyEvent = HeldThere | ReleasedThere | RequeuedThere
Event = (
    Started
    | Ended
    | Stopped
    | Interrupted
    | Refused
    | Waiting
    | Progress
    | Checkpointed
    | Suspended
    | Chirped
    | PolicyEvent
    | RunEvent
)


class Backend(ABC):
    """Called from one thread. No method but `close` may block: slow work belongs in a thread or process."""

    #: How many launches it wants to have waiting. The engine keeps the rest, in order of priority.
    queue_length: int = 1000
    #: The key of its table in dagman.toml that sets that length, if one does. `dag status` then names it.
    queue_length_key: str = ""
    #: True if it takes the submit description whole: the engine then leaves policy and the `log` file to it.
    applies_policy: bool = False
    #: True if its jobs survive a power cut on this machine: the journal is then synced before `submit`.
    outlives_host: bool = True
    #: True if it wants the `earlier_` fields of `Launch`, for which the manager has to read the earlier runs.
    uses_earlier_runs: bool = False

    def __init__(self, context: Context) -> None:
        """Check the settings, raising `InvalidInput`. Start nothing yet: `dag check` makes backends too."""
        self.context = context

    @classmethod
    def check_settings(cls, context: Context) -> None:
        """Raise `InvalidInput` for an unknown key or a bad value in its table, even if this run does not use it.
        Override it if making the backend needs more than that, such as a cluster's commands."""
        cls(context)

    @abstractmethod
    def submit(self, launches: Sequence[Launch]) -> None:
        """Run each launch, once."""

    @abstractmethod
    def cancel(self, tags: Sequence[str]) -> None:
        """End these launches with all their processes. One that has already ended keeps its own last event."""

    @abstractmethod
    def withdraw(self, tags: Sequence[str]) -> None:
        """Take back, as `unsent`, those of these launches that have not begun. Leave the others alone."""

    @abstractmethod
    def adopt(self, launches: Sequence[Launch]) -> None:
        """Find by tag what an earlier manager submitted, or was about to, and report on it as usual, what
        happened meanwhile included. Called at most once, before any `submit`."""

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor that is readable when `events` has something to say. The same one until `close`."""

    @abstractmethod
    def events(self) -> list[Event]:
        """What has happened since the last call, in order."""

    @abstractmethod
    def close(self) -> None:
        """Let go. Launches that are not over run on, for a later `adopt`; with none, leave nothing behind."""

    def prepare(self) -> None:  # noqa: B027
        """Start what takes time to come up. It may be called once, before the first `submit`; none need follow."""

    def hold(self, tags: Sequence[str]) -> None:
        """Asked only of a backend that applies policy: stop these launches, and keep them until `release`.
        If it cancels them instead, they are launched afresh on release."""
        self.cancel(tags)

    def release(self, tags: Sequence[str]) -> None:
        """Asked only of a backend that applies policy: let these held launches go on."""
        self.cancel(tags)

    def reconfigure(self, context: Context) -> None:
        """dagman.toml was read again, before `dag release` or `dag rerun` takes effect. Use these settings for
        the launches that follow, or raise `InvalidInput` and keep the old ones."""
        self.context = context

    def sync_files(self) -> None:
        """Asked, from another thread, of a backend that does not outlive the host: wait until the files of all
        the launches that it has reported as `Ended` are on the disk."""
        os.sync()

    def kept_through_power_cut(self) -> set[str] | None:
        """Asked, before `adopt`, of a backend that does not outlive the host. None if the machine has not lost
        power since the last manager. Else the tags whose files are known to be whole, apart from `sync_files`."""
        return None

    def unblock(  # noqa: B027
        self, tags: Sequence[str], *, run_has_failed: bool, is_abandoned: Callable[[str], bool]
    ) -> None:
        """These launches wait `for_room`, and nothing else in the run can move. Let one go on if it can, or fail
        those whose room only the run could have freed. It is called again while they all still wait.
        `is_abandoned` takes another run's `Context.folder`, and tells whether to give up on the room that it has."""

    def capacity(self) -> Resources | None:
        """The CPUs and memory that the run's jobs share, for forecasts. None where that cannot be known."""
        return None

    def packed_capacity(self, launch: Launch) -> Resources | None:
        """For forecasts: the most CPUs and memory of all its allocations together, if it would pack this launch."""
        return None

    def check(self, job: Job) -> list[Problem]:
        """All that can be known beforehand to keep this job from working here."""
        return []

    def check_launch(self, launch: Launch) -> list[Problem]:
        """What `dag check` calls, and no run does. So it may block, as to ask a cluster whether it would take it."""
        return self.check(launch.job)
