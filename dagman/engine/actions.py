"""What the engine asks of the manager.

An action is a decision, which the manager journals and applies as a fact, or one of the requests below. Each
must be dealt with before the next action is asked for.
"""

from typing import NamedTuple

from dagman.engine.facts import Fact
from dagman.engine.state.dag import Cluster, DagState


class Submit(NamedTuple):
    """Read the node's file. Answer with `Submitted` and `describe`, with `DagOpened`, or with `SubmitFailed`."""

    dag: DagState
    node: int


class Describe(NamedTuple):
    """Read a submit file again, after a restart or an edit. Answer with `describe`, or set its `unreadable`."""

    cluster: Cluster


class Cancel(NamedTuple):
    backend: str
    tag: str


class Withdraw(NamedTuple):
    backend: str
    tag: str


class Steer(NamedTuple):
    """Hold or release a launch at a backend that applies policy."""

    backend: str
    tag: str
    hold: bool


class Close(NamedTuple):
    """Write the rescue file if `rescue` says so, then answer with `DagClosed`."""

    dag: DagState
    code: int
    reason: str
    rescue: bool


Action = Fact | Submit | Describe | Cancel | Withdraw | Steer | Close
