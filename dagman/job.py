"""A job as a submit file describes it, with every macro expanded and every path absolute.

The parts are immutable, so that all the jobs of a submit file share the ones that do not vary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

NOTHING: Mapping[str, str] = MappingProxyType({})


class Resources(NamedTuple):
    """What a job asks for. Zero memory or disk means that it did not say."""

    cpus: int = 1
    memory_mib: int = 0
    disk_kib: int = 0
    gpus: int = 0


class Transfer(NamedTuple):
    """What travels in and out of a sandbox. Paths are as written, relative to the job's folder, or URLs."""

    sandbox: bool = False  # whether the job gets one even where it could run in place
    executable: bool = True
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] | None = None  # None: whatever is new or changed at the top of the sandbox
    remaps: tuple[tuple[str, str], ...] = ()
    destination: str | None = None
    preserve_paths: bool = False
    only_on_exit_code: int | None = None  # ON_SUCCESS: files come back only after this code
    checkpoint_files: tuple[str, ...] | None = None
    stream_output: bool = False
    stream_error: bool = False
    streams_stay: bool = False  # output and error keep their own paths, whatever the destination
    # dag_mirror_folder: the sandbox stands for the job's folder. All that the job makes or changes comes back,
    # however it ends.
    mirrors_folder: bool = False
    checkpoint_destination: str | None = None  # a folder, in which each job gets one for its checkpoints
    saves_on_eviction: bool = False  # ON_EXIT_OR_EVICT: the sandbox of an evicted job becomes its checkpoint
    common_inputs: tuple[str, ...] = ()  # those of `inputs` that a host should keep for other jobs
    plugins: tuple[tuple[str, str], ...] = ()  # each scheme with the one of `inputs` that moves its URLs


class Supervision(NamedTuple):
    """What the worker watches for while the program runs."""

    kill_signal: int = 15
    kill_grace_seconds: float | None = None  # None: the backend's own
    execute_seconds: float | None = None  # allowed_execute_duration
    job_seconds: float | None = None  # allowed_job_duration, which counts file transfer too
    checkpoint_exit_code: int | None = None
    enforce_memory: bool = False
    report_usage: bool = False  # its policy reads MemoryUsage or the like
    expected_outputs: tuple[str, ...] = ()  # exit 0 without these files is a failure
    fork_server: bool = False  # it is a Python call, which a pool may fork from a warm interpreter
    chirp: tuple[str, ...] = ()  # what it may use Chirp for: files, updates, delayed
    chirp_folders: tuple[str, ...] = ()  # those that Chirp reaches, if not the job's and the DAG's
    enforce_disk: bool = False


class Policy(NamedTuple):
    """The engine's part in a job's life. Expressions stand in `Job.attributes` under HTCondor's names
    (OnExitRemove, OnExitHold, PeriodicHold, PeriodicRelease, PeriodicRemove, their reasons and subcodes,
    DeferralTime, DeferralWindow, CronMinute and its kin, IsNoopJob, NoopJobExitCode); `max_retries` and its kin
    are folded into OnExitRemove, as condor_submit does."""

    starts_held: bool = False
    retry_memory_mib: tuple[int, ...] = ()  # the rising sizes to try after each memory kill
    retry_disk_kib: tuple[int, ...] = ()  # likewise, after its scratch folder has outgrown its request


class ClusterLimits(NamedTuple):
    """The most jobs of its cluster that a backend may have at a time. 0 means no limit."""

    jobs: int = 0  # max_materialize
    idle: int = 0  # max_idle


class Container(NamedTuple):
    image: str  # a URL such as docker://debian, or an absolute path
    target_folder: str | None = None


class DataFile(NamedTuple):
    """The work of a DATA node: a Stork submit file, and the node's VARS."""

    path: str
    variables: Mapping[str, str]
    backup_folder: str = ""  # gets the local files that its transfers replace or delete


class Tracking(NamedTuple):
    """What its result depends on, beyond its command and transfers. Paths are as in `Transfer`. Only the manager
    reads this."""

    inputs: tuple[str, ...] = ()
    possible_inputs: tuple[str, ...] = ()  # they count if they are there, and the job does not change them
    outputs: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    # A program that writes DAGs can state the work behind its wrapper, as a shell line or as named digests. Then
    # the executable, the arguments, the environment and the transfers do not count.
    command: str = ""
    parameters: tuple[tuple[str, str], ...] = ()
    skip_if_dataflow: bool = False
    temporary: tuple[str, ...] = ()  # the outputs that are deleted once all their readers have succeeded
    # The output in which a Python call stores its value, and which is no file of the user's.
    value_file: str = ""


@dataclass(slots=True)
class Job:
    executable: str
    arguments: Sequence[str]
    folder: str  # initialdir
    environment: Mapping[str, str] = field(default_factory=lambda: NOTHING)
    input: str | None = None
    output: str | None = None
    error: str | None = None
    log: str | None = None
    # vanilla (containers too), local or scheduler; script for PRE, POST and HOLD; data for a DATA node; or
    # one that only HTCondor runs. Local, scheduler and script jobs take no CPU slot.
    universe: str = "vanilla"
    priority: int = 0
    resources: Resources = Resources()  # noqa: RUF009 - these three are tuples, and safe to share
    transfer: Transfer = Transfer()  # noqa: RUF009
    supervision: Supervision = Supervision()  # noqa: RUF009
    policy: Policy | None = None  # None: the first exit is final, and nothing is checked periodically
    container: Container | None = None
    data: DataFile | None = None
    backend: str | None = None  # the submit command dag_backend
    # What the description adds to the job ad, as ClassAd text: +Attr lines, Requirements, Rank, policy
    # expressions, and requests that are expressions. The rest of the ad follows from the fields above.
    attributes: Mapping[str, str] = field(default_factory=lambda: NOTHING)
    # Whether it holds $$() or a request that is an expression, which `dagman.matching` settles per launch.
    needs_match: bool = False
    # Every line of the description by lower-case name, expanded when asked for.
    commands: Mapping[str, str] = field(default_factory=lambda: NOTHING)
    tracking: Tracking = Tracking()  # noqa: RUF009
    stated_seconds: int | None = None  # its run time by +MaxRuntime, +RequestRuntime or +JobFlavour
    needs_htcondor: tuple[str, ...] = ()  # the commands that change its result, and that only HTCondor runs
    cluster_limits: ClusterLimits | None = None

    @property
    def keeps_checkpoints(self) -> bool:
        return self.supervision.checkpoint_exit_code is not None or self.transfer.saves_on_eviction

    @property
    def value_file(self) -> str:
        """Where a Python call must store its value, or nothing. Unlike an expected output, it may hold an exception."""
        return self.tracking.value_file if self.transfer.mirrors_folder else ""
