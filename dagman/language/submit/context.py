"""What a node brings to its submit description."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class NodeContext(NamedTuple):
    """Names are in lower case, except that an attribute comes as `my.Name`."""

    folder: str  # absolute: where the node is submitted from
    cluster: int
    before: Mapping[str, str]  # set before the description is read
    after: Mapping[str, str]  # set after it, so these win
    # For names that nothing else defines. Its answers must never change, and None must hold for every node.
    builtin: Callable[[str], str | None]
    environment: Mapping[str, str]  # the manager's; one object for a whole DAG
    seed: str  # the same seed and cluster give the same $RANDOM_* values
    submitted_at: float = 0.0  # $(SUBMIT_TIME); 0 means now
    dag_files: frozenset[str] = frozenset()  # the normal paths of the DAG's own files, which no job may write
