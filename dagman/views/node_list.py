"""`dag status --state`: every node in one state, with its variables."""

import re
import shlex
from collections.abc import Iterator
from typing import TypedDict

from dagman.common.problems import printable, without_passwords
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder
from dagman.journal.redaction import is_name_of_a_secret
from dagman.views.node_statuses import NodeStatuses
from dagman.views.replayed import replay_for_view

# VARS are shown only to those who can read the DAG file. Still, a list like this gets pasted into mails.
_SECRET_OPTION = re.compile(
    r"""((?:passw\w*|secret\w*|token|(?:api|access)[-_]?key|bearer)["']?[=:\s]\s*["']?)[^\s"']+""",
    re.IGNORECASE,
)


class ListedNode(TypedDict):
    node: str
    state: str
    reason: str
    variables: dict[str, str]


def nodes_in_state(folder: RunFolder, state: str) -> list[ListedNode]:
    """In the order of the DAG file. The nodes of a sub-DAG that runs or has failed follow that of the DAG."""
    replayed = replay_for_view(folder)
    statuses = NodeStatuses(replayed)
    return [
        ListedNode(
            node=dag.path + name,
            state=state,
            reason=without_passwords(status.reason),
            variables=_variables(dag, node),
        )
        for dag in replayed.dags.values()
        for node, name in enumerate(dag.graph.names)
        if (status := statuses.of(dag, node)).state == state
    ]


def node_lines(nodes: list[ListedNode]) -> Iterator[str]:
    """A line for each, with tabs between its name, its reason and its variables."""
    for each in nodes:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in each["variables"].items())
        yield "\t".join(map(printable, (each["node"], each["reason"], variables))).rstrip("\t")


def _variables(dag: DagState, node: int) -> dict[str, str]:
    return {
        name: "..." if is_name_of_a_secret(name) else _SECRET_OPTION.sub(r"\1...", without_passwords(value))
        for name, value, _ in dag.graph.variables(node)
    }
