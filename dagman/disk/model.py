"""A run as the disk sees it: steps that make temporary files, and groups of steps that read them."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from dagman.engine.state.dag import DagState


class NodeFiles(NamedTuple):
    """What a node's description says of its files on this machine. They go by the keys of `results.files.stamps`."""

    temporary: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()  # those that stay
    inputs: tuple[str, ...] = ()  # files, folders and patterns that it declares, and its programs
    named: tuple[str, ...] = ()  # the words of its command, of which any may be a file that it reads
    size: int | None = None  # by request_disk, or a transfer's source
    description: str = ""  # its submit or DAG file, until it has begun
    is_open: bool = False  # an earlier node may yet write what it is, so it may read any file before it
    is_unreadable: bool = False
    uncleared: tuple[str, ...] = ()  # the temporary files whose names are not cleared before it starts
    passes_values_on: bool = False  # so its children may get the names of its parents' files
    is_target: bool = False  # of --only, so that its files stay
    in_scripts: tuple[tuple[str, ...], ...] = ()  # the words of each shell script that it runs
    # Its keys and folders that are or pass links, with the real keys.
    behind_links: tuple[tuple[str, str], ...] = ()
    value: str = ""  # the output in which its Python function stores its value, and which does not count
    read_value: Callable[[], bytes] | None = None  # what its Python function last returned, pickled


class Sizes(NamedTuple):
    """What a node writes, in bytes."""

    temporary: tuple[int, ...] = ()  # file by file
    undivided: int = 0  # of its temporary files together, where it is not known which gets how much
    lasting: int = 0  # which counts only while it runs

    @property
    def total(self) -> int:
        return sum(self.temporary) + self.undivided + self.lasting


class StepProgress(Enum):
    TO_RUN = "to run"
    ADMITTED = "admitted"  # it has its room
    DONE = "done"
    LEFT_OUT = "left out"  # by --only, or it has a time of its own, as a FINAL node has


class PlanStep:
    """A node of the run or of a sub-DAG at any depth, or a nameless point where edges meet."""

    __slots__ = (
        "children",
        "files",
        "groups",
        "is_doomed",
        "is_size_unknown",
        "is_subdag",
        "is_switched_off",
        "kind",
        "lasting",
        "name",
        "parents",
        "place",
        "progress",
        "says",
        "subdag",
        "undivided",
    )  # fmt: skip

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.says = NodeFiles()
        self.parents: list[PlanStep] = []
        self.children: list[PlanStep] = []
        self.progress = StepProgress.TO_RUN
        self.is_doomed = False  # it, or a step that it needs, has failed
        self.is_subdag = False
        self.is_switched_off = False  # by DONE or NOOP, also on a sub-DAG around it
        self.subdag: PlanStep | None = None  # if it is the point before the first nodes of that
        self.kind: object = None  # which like nodes share
        self.files: list[TemporaryFile] = []
        self.undivided: TemporaryFile | None = None  # stands for `Sizes.undivided` until it is done
        self.lasting = 0
        self.is_size_unknown = False
        self.groups: list[Readers] = []  # that it belongs to
        self.place = -1  # in the order

    @property
    def claims(self) -> Sequence["TemporaryFile"]:
        return [*self.files, self.undivided] if self.undivided else self.files

    @property
    def new_bytes(self) -> int:
        """What starting it adds to the temporary files."""
        return sum(file.size for file in self.claims if not file.takes_room)

    @property
    def claimed_bytes(self) -> int:
        """Until it is done: all that it is expected to write."""
        return self.lasting + sum(file.size for file in self.claims)

    def files_read(self) -> Iterator["TemporaryFile"]:
        return (file for group in self.groups for file in group.files)


class Reading(Enum):
    """How it is known that steps read some files."""

    NAMED = "they name them"
    LIKELY = "they are children of their maker"
    POSSIBLE = "what they read is not known yet"


class Readers:
    """Steps that all read the same files. So m files and n readers cost m + n."""

    __slots__ = ("__weakref__", "files", "how", "last_place", "steps", "unfinished")

    def __init__(self, how: Reading, steps: Sequence[PlanStep]) -> None:
        self.how = how
        self.steps = steps
        self.files: list[TemporaryFile] = []
        self.unfinished = sum(step.progress is not StepProgress.DONE for step in steps)
        self.last_place = -1  # of those that are unfinished


class TemporaryFile:
    """Or folder."""

    __slots__ = ("groups", "key", "last_place", "maker", "size", "takes_room")

    def __init__(self, key: str, maker: PlanStep) -> None:
        self.key = key
        self.maker = maker
        self.groups: list[Readers] = []
        self.size = 0
        self.takes_room = False  # it is there, or its maker has been admitted
        self.last_place = -1  # until which it has to stay

    @property
    def is_spent(self) -> bool:
        return self.maker.progress is StepProgress.DONE and not any(group.unfinished for group in self.groups)

    @property
    def has_named_reader(self) -> bool:
        return any(group.how is Reading.NAMED for group in self.groups)

    def readers(self) -> Iterator[PlanStep]:
        return (step for group in self.groups for step in group.steps)


class Workspace(Protocol):
    """All that planning asks of files and records. Nodes go by their full names."""

    unusual_order: Sequence[str]  # the last that a plan chose, and that does not follow from the graph

    def files_of(self, dag: DagState, node: int) -> NodeFiles: ...

    def inner(self, dag: DagState, node: int) -> DagState | None:
        """A sub-DAG that is not open, if its file can be read."""

    def stays_done(self, name: str, after: Sequence[str]) -> bool:
        """Of a node in such a sub-DAG: whether it has a result that is newer than those of the nodes `after`."""

    def size_now(self, key: str) -> int | None:
        """None if it is not there."""

    def size_of_sources(self, name: str) -> int | None:
        """Of a transfer whose turn has come."""

    def earlier_sizes(self, step: PlanStep) -> Sizes | None:
        """What it wrote when it last succeeded, unless it has changed since."""

    def sizes_made(self, step: PlanStep) -> Sizes | None:
        """What it wrote when it last succeeded."""
