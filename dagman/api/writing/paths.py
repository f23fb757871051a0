"""The paths of a written workflow's files, relative to its folder."""

from typing import Any, NamedTuple
from zlib import crc32

from dagman.api.functions.calls import Call
from dagman.api.nodes import Expansion, Node, StorkWork

VALUE_NODE = "_value"  # in the sub-DAG of an `Expansion`, the call that returns its value


class WorkflowPaths(NamedTuple):
    stem: str  # the workflow's name, after the folder of the outer one if it is a sub-DAG
    is_expansion: bool = False

    @property
    def dag(self) -> str:
        """An expansion's lies among its other files, so that it is written again if their folder is deleted."""
        return f"{self.files}/_nodes.dag" if self.is_expansion else f"{self.stem}.dag"

    @property
    def files(self) -> str:
        return f"{self.stem}.files"

    @property
    def logs(self) -> str:
        return f"{self.stem}.files/logs"

    def inner(self, node: Node) -> "WorkflowPaths":
        return WorkflowPaths(f"{self.files}/{_file_name(node.name)}", node.settings.expands)

    def log(self, node: Node, ending: str) -> str:
        return f"{self.logs}/{node.name}{log_suffix(node)}.{ending}"

    def value_file(self, name: str) -> str:
        return f"{self.files}/values/{_file_name(name)}"

    def value(self, node: Node) -> tuple[str, Any]:
        """How to get the node's value, for `job.call.read_value`."""
        work = node.work
        if node.settings.spec.noop:
            return "constant", None
        if isinstance(work, Call):
            return "pickle", self.value_file(node.name)
        if isinstance(work, Expansion):
            return "pickle", self.inner(work.writer).value_file(VALUE_NODE)
        if isinstance(work, str | list):
            return "text", self.log(node, "out")
        return "constant", work.value if isinstance(work, StorkWork) else None


def log_suffix(node: Node) -> str:
    """What keeps its logs apart from those of a node whose name differs only in case."""
    return _file_name(node.name).removeprefix(node.name) if hasattr(node, "has_case_twin") else ""


def _file_name(name: str) -> str:
    """Distinct names get distinct files, also where the file system ignores case."""
    return name if name == name.lower() else f"{name}.{crc32(name.encode()):08x}"
