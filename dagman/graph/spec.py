"""What a DAG file says about a node, apart from its name, edges and VARS."""

from enum import Enum
from typing import Literal, NamedTuple


class Kind(Enum):
    JOB = "job"
    DATA = "data"
    SUBDAG = "subdag"


class Role(Enum):
    NORMAL = "normal"
    FINAL = "final"
    SERVICE = "service"
    PROVISIONER = "provisioner"


class Script(NamedTuple):
    program: str  # as written, relative to the node's folder
    arguments: tuple[str, ...] = ()  # with macros such as $RETURN still in them
    defer_status: int | None = None
    defer_seconds: int = 0
    debug_file: str | None = None
    debug_streams: Literal["STDOUT", "STDERR", "ALL"] = "ALL"


class Tolerance(NamedTuple):
    """How many of a node's jobs may fail."""

    amount: int
    percent: bool = False
    fail_fast: bool | None = None  # None: as DAGMAN_REMOVE_JOB_LIST_ON_FAILURE says


class Inline(NamedTuple):
    """A submit description that stands inside a DAG file."""

    text: str
    file: str
    first_line: int


class Variable(NamedTuple):
    """One assignment of a VARS line. `+Name` is given as `My.Name`."""

    name: str
    value: str  # with its escapes undone
    append: bool | None = None  # None: as DAGMAN_DEFAULT_APPEND_VARS says


class NodeSpec(NamedTuple):
    """Nodes with equal settings share one of these."""

    kind: Kind = Kind.JOB
    role: Role = Role.NORMAL
    folder: str = ""  # DIR, with those of its splices; absolute, or relative to the DAG's working folder
    noop: bool = False
    done: bool = False
    pre: Script | None = None
    post: Script | None = None
    hold: Script | None = None
    pre_skip: int | None = None
    retries: int = 0
    unless_exit: int | None = None
    abort_on: int | None = None
    abort_return: int | None = None
    category: str | None = None  # in full: "L+slow" inside the splice L, "+slow" for a global one
    priority: int = 0
    tolerance: Tolerance | None = None
    save_point: str | None = None  # the file, as written or by DAGMan's default name

    def script(self, kind: str) -> Script | None:
        return self.pre if kind == "pre" else self.post if kind == "post" else self.hold


def category_named(name: str, prefix: str) -> str:
    """In full, inside the splice whose nodes have that prefix."""
    return name if name.startswith("+") else prefix + name
