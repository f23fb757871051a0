"""Facts: the only things that change the engine's state, and the records of the journal.

A fact is something observed (a backend's event, a user's command) or something decided (start this, that
node is done). Decisions are facts too, so a replay repeats them even if the settings or the DAG have changed.

The names of these classes and fields are the journal's format. Nodes go by name, and DAGs by their id.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from dagman.backend import Event
from dagman.job import NOTHING

ScriptKind = Literal["pre", "post", "hold"]

# drained, halted: what has begun may finish. aborted, removed: all but the FINAL node is ended. killed: that too.
StopKind = Literal["drained", "halted", "aborted", "removed", "killed"]


class RunStarted(NamedTuple):
    time: float
    version: int  # of the journal's format
    run_id: str
    folder: str
    options: Mapping[str, Any]


class ManagerStarted(NamedTuple):
    """Once at the start of a run, and again after each crash."""

    time: float
    host: str
    pid: int
    options: Mapping[str, Any] | None = None  # the run's from now on, if a restart changed them


class RunReported(NamedTuple):
    """The user has been told how the run ended. Until then, a new submit tells it instead of starting over."""

    time: float


class FilesSynced(NamedTuple):
    """The files of every job that ended within the first `length` bytes of the journal are on the disk."""

    time: float
    length: int
    power_cut: str = ""  # what to tell the user, if the journal was cut back to here after one


class DiskUsed(NamedTuple):
    """For the views, at most once a second. Sizes are in bytes, and count what running nodes are yet to write."""

    time: float
    used: int
    peak: int  # since the last such fact
    deleted: int  # likewise
    limit: int = 0  # with none, the free space is the limit
    has_temporary_files: bool = False
    waiting: str = ""  # why nodes wait for room, if any do


class ClockStepped(NamedTuple):
    """The manager's clock was set forward by this much, or back. `time` is by the new clock."""

    time: float
    seconds: float


class DagOpened(NamedTuple):
    time: float
    dag: int  # its DAGManJobId
    files: Sequence[str]
    folder: str
    nodes: int
    parent: int = 0  # the DAG and node that it runs for, if it is a sub-DAG
    node: str = ""
    rescue_read: int = 0
    rescue_next: int = 0  # the number of the rescue file to write, if it comes to that
    done: Sequence[str] = ()  # before this run
    retries: Mapping[str, int] | None = None  # left from an earlier run
    forced: bool = False  # it started over, and so do its sub-DAGs
    # What it does about finished nodes that have changed, if not to go on: a `results.planning.plan.Mode`.
    changed: str = ""


class DagStopping(NamedTuple):
    time: float
    dag: int
    how: StopKind
    reason: str
    code: int = 1


class DagHalted(NamedTuple):
    """Its halt file has appeared, or gone."""

    time: float
    dag: int
    halted: bool


class DagProvisioned(NamedTuple):
    """Its PROVISIONER node has said that the others may start."""

    time: float
    dag: int


class DagWindingUp(NamedTuple):
    """No ordinary node can do more: the FINAL node runs, and services are removed."""

    time: float
    dag: int


class NodesUncounted(NamedTuple):
    """These nodes only wait, and fill a limit that the rest of the run is stuck behind. It counts them no more."""

    time: float
    dag: int
    nodes: Sequence[str]


class DagClosed(NamedTuple):
    time: float
    dag: int
    code: int
    reason: str = ""
    rescue_file: str = ""


class ScriptLaunched(NamedTuple):
    time: float
    dag: int
    node: str
    kind: ScriptKind
    tag: str


class Submitted(NamedTuple):
    time: float
    dag: int
    node: str
    cluster: int
    jobs: int = 1
    policy: bool = False  # whether an exit awaits a decision; if not, it is final
    output: str = ""  # of its first job, for those who look for its logs
    error: str = ""
    requests: Sequence[int] = ()  # its Resources, if they are not the default
    category: str = ""  # for the accounts, which must not need the DAG file
    kept: Sequence[int] = ()  # the processes that succeeded in an earlier attempt, and do not run
    rules: Sequence[str] = ()  # what the rules of dagman.toml did to its jobs
    lone_id: str = ""  # $(Cluster).$(Process), for the job of a lone submit file


class SubmitFailed(NamedTuple):
    time: float
    dag: int
    node: str
    reason: str
    bad_dag: bool = False  # DAGMan counts a sub-DAG with a fault in it as one that ran and failed


class NodeBegan(NamedTuple):
    """Its earlier result is void from here on."""

    time: float
    dag: int
    node: str
    result: Mapping[str, Any]  # what is known so far of a `results.records.record.Result`


class NodeDone(NamedTuple):
    time: float
    dag: int
    node: str
    kept: bool = False  # it did not run, since its earlier result turned out to be current
    same: bool = False  # its declared outputs came out as they were before
    noop: bool = False  # it has neither a job nor a script, and needs no record
    as_begun: bool = False  # its record is that of its `NodeBegan`
    result: Mapping[str, Any] | None = None  # the first release had none


class ResultTaken(NamedTuple):
    """The node's result counts as current with this record, though it has not run again."""

    time: float
    dag: int  # 0, since `node` is its full name
    node: str
    result: Mapping[str, Any]


class ResultsDropped(NamedTuple):
    time: float
    nodes: Mapping[str, str]  # by full name: why each has to run again


class NodesAbsent(NamedTuple):
    """These nodes have results, but are no longer in their DAG."""

    time: float
    nodes: Sequence[str]  # by full name


class FilesChanged(NamedTuple):
    """These files look otherwise than in their nodes' records, by the run's own doing."""

    time: float
    # The key, its size and time before, and its stamp now.
    files: Sequence[tuple[str, int, int, Sequence[Any]]]
    same_content: bool = False
    temporary: bool = False  # they are temporary files, which are about to be deleted


class DigestsTaken(NamedTuple):
    """Of large temporary files, whose nodes' records have none."""

    time: float
    files: Mapping[str, Sequence[Any]]  # stamps by key


class DiskOrderChosen(NamedTuple):
    """The nodes that are left, by full name, in an order that meets the disk limit where the usual ones may not."""

    time: float
    nodes: Sequence[str]


class FoldersMade(NamedTuple):
    """These declared outputs were made by their jobs, and not by the user: they go whole before a job runs again."""

    time: float
    folders: Sequence[str]  # from the DAG file's folder, or absolute


class NodeRetried(NamedTuple):
    time: float
    dag: int
    node: str
    code: int
    reason: str
    delay: float = 0


class NodeFailed(NamedTuple):
    time: float
    dag: int
    node: str
    code: int
    reason: str
    attempts: int = 1
    stderr: str = ""
    error_file: str = ""
    held: bool = False  # given up on, because nothing could release it


class JobsSucceeded(NamedTuple):
    """Before a DAG closes: by full name, the nodes that are not done although these processes of theirs are."""

    time: float
    nodes: Mapping[str, Sequence[int]]


class Launched(NamedTuple):
    time: float
    tag: str  # CLUSTER.PROCESS.N, for that job's Nth launch
    backend: str = "local"


class CheckpointChosen(NamedTuple):
    """The job's launches from here on share a checkpoint with those that had the same parameters, and no others."""

    time: float
    run: str
    cluster: int
    process: int
    parameters: str  # a digest
    number: int = 0  # of those parameters, among the job's
    destination: str = ""
    node: str = ""  # its full name
    inherited: str = ""  # the name of the checkpoint, if a job of an earlier run began it


class CheckpointsKept(NamedTuple):
    """As a run ends: a later one may go on from these checkpoints of the node's interrupted jobs."""

    time: float
    node: str  # its full name
    names: Sequence[str]
    attempt: Mapping[str, Any]  # what they were made from, as in `NodeBegan`


class CheckpointsRemoved(NamedTuple):
    """All that were chosen so far are gone, but for these names."""

    time: float
    left: Sequence[str] = ()


class JobHeld(NamedTuple):
    time: float
    cluster: int
    process: int
    code: int
    reason: str
    subcode: int = 0


class JobReleased(NamedTuple):
    time: float
    cluster: int
    process: int
    reason: str


class JobRequeued(NamedTuple):
    time: float
    cluster: int
    process: int
    reason: str
    memory_mib: int = 0  # a larger request for the next launch
    disk_kib: int = 0  # likewise


class JobCompleted(NamedTuple):
    time: float
    cluster: int
    process: int
    code: int


class JobRemoved(NamedTuple):
    """If a launch is live, the job is gone only when that has ended."""

    time: float
    cluster: int
    process: int
    reason: str
    give_up: bool = False  # its node fails too, with no POST script and no retry


class Paused(NamedTuple):
    time: float
    paused: bool


class Throttled(NamedTuple):
    time: float
    dag: int
    max_jobs: int | None = None
    categories: Mapping[str, int] | None = None


class NodesHeld(NamedTuple):
    time: float
    dag: int
    nodes: Sequence[str]


class NodesReleased(NamedTuple):
    time: float
    dag: int
    nodes: Sequence[str]


class NodesEdited(NamedTuple):
    time: float
    dag: int
    nodes: Sequence[str]
    commands: Mapping[str, str] = NOTHING
    priority: int | None = None
    retries: int | None = None
    inside: str = ""  # the path from this DAG to the sub-DAG that has the nodes, if that is closed now


class NodesReset(NamedTuple):
    """These nodes are to run again, whatever they have done."""

    time: float
    dag: int
    nodes: Sequence[str]
    if_changed: bool = False  # one whose result stands, and is current at its turn, stays done


class DagReloaded(NamedTuple):
    """From here on the run goes by the DAG's edited files, in which it has `size` nodes."""

    time: float
    dag: int
    nodes: Sequence[str]  # those whose jobs were submitted already, and are described again
    size: int


class TargetsChosen(NamedTuple):
    """From here on only these nodes start, and those that they wait for. With none, all do."""

    time: float
    dag: int
    nodes: Sequence[str]


NodeFact = ScriptLaunched | Submitted | SubmitFailed | NodeDone | NodeRetried | NodeFailed
JobFact = JobHeld | JobReleased | JobRequeued | JobCompleted | JobRemoved
DagFact = DagStopping | DagHalted | DagProvisioned | DagWindingUp | NodesUncounted
SteeringFact = Throttled | NodesHeld | NodesReleased | NodesEdited | NodesReset | DagReloaded | TargetsChosen
RunFact = (
    RunStarted | ManagerStarted | RunReported | FilesSynced | DiskUsed | ClockStepped | Paused | JobsSucceeded
)
ResultFact = (
    NodeBegan
    | ResultTaken
    | ResultsDropped
    | NodesAbsent
    | FilesChanged
    | DigestsTaken
    | FoldersMade
    | DiskOrderChosen
)
Fact = (
    RunFact
    | ResultFact
    | DagOpened
    | DagClosed
    | DagFact
    | NodeFact
    | Launched
    | CheckpointChosen
    | CheckpointsKept
    | CheckpointsRemoved
    | JobFact
    | SteeringFact
    | Event
)
