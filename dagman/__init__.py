"""Run DAGMan workflows on a laptop, Slurm, SSH hosts or HTCondor. From Python, start with `Workflow`."""

TYPE_CHECKING = False  # every `dag` command comes through here, so not even `typing` is imported
if TYPE_CHECKING:
    from dagman.api.nodes import Node, Part
    from dagman.api.run import NodeError, Run
    from dagman.api.workflow import Workflow
    from dagman.common.problems import DagmanError, InvalidInput
    from dagman.graph.spec import Script

__all__ = ["DagmanError", "InvalidInput", "Node", "NodeError", "Part", "Run", "Script", "Workflow"]

_HOMES = {
    "DagmanError": "common.problems",
    "InvalidInput": "common.problems",
    "Node": "api.nodes",
    "NodeError": "api.run",
    "Part": "api.nodes",
    "Run": "api.run",
    "Script": "graph.spec",
    "Workflow": "api.workflow",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'dagman' has no attribute {name!r}")
    return getattr(import_module(f"dagman.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
