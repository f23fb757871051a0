"""A workflow as it stands at one moment, with the edges that its files imply."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from dagman.api.building.options import DEFAULT_SETTINGS, image_file
from dagman.api.building.output_index import OutputIndex
from dagman.api.building.transfers import base_name
from dagman.api.functions.calls import Call
from dagman.api.nodes import Edges, Expansion, Node, StorkWork, WorkFromFile, place_of, refusal_at
from dagman.common.paths import folders_above, is_url
from dagman.common.problems import InvalidInput, Problem
from dagman.graph.analysis import find_cycle
from dagman.graph.model import Graph
from dagman.graph.spec import Kind, Role
from dagman.job import Job

_MOST_PROBLEMS = 20
_SCRIPT = re.compile(
    r"\s*(?:(?:\S*/)?(?:python[\d.]*|Rscript|julia|perl|ruby|node|bash|sh)"
    r"(?: +-[\w-]+)* +(?P<given>[\w./][\w./-]*\.\w+)"
    r"|(?P<run>[\w.-]+/[\w./-]+))(?![^\s;&|<>])"
)


class WorkflowContents(NamedTuple):
    folder: str
    nodes: Sequence[Node]
    edges: Sequence[Edges]  # besides those of each node's `after`
    limits: Mapping[str, int]
    preamble: Sequence[str]  # lines about the whole DAG, from a file that was loaded
    names: bytes  # for NAME.files/names.json, or nothing
    copies: Mapping[Node, Node | None]  # by a spliced workflow's node, its copy; None if it has several


class Wiring:
    """Raises `InvalidInput` for a cycle, or a file that two nodes make."""

    def __init__(self, contents: WorkflowContents) -> None:
        self.contents = contents
        self.folder, self.nodes = contents.folder, contents.nodes
        self._inside = os.path.join(self.folder, "")
        self.parents = [node.after for node in self.nodes]
        self.outside: dict[str, Node] = {}  # the inputs that no node makes, each with its first reader
        self.removers: dict[str, Node] = {}
        self._makers = OutputIndex[Node]()
        self._samples: dict[object, Job | None] = {}
        self._may_have_cycle = bool(contents.edges)
        self._not_bare = [  # a bare command has no files, scripts or role, so the passes below skip it
            node
            for node in self.nodes
            if node.inputs
            or node.outputs
            or node.settings is not DEFAULT_SETTINGS
            or not (type(node.work) is str or (type(node.work) is list and "/" not in node.work[0]))
        ]
        self.case_twins = _case_twins(self.nodes)
        self._find_makers()
        self._refuse_outputs_that_share_a_file()
        self._follow_files()
        self._refuse_impossible_edges()

    @cached_property
    def subdags(self) -> list[tuple[Node, "Wiring"]]:
        return [(node, node.work) for node in self._not_bare if isinstance(node.work, Wiring)]

    @cached_property
    def expansions(self) -> list[Node]:
        return [node for node in self._not_bare if isinstance(node.work, Expansion)]

    @cached_property
    def read_nodes(self) -> set[Node]:
        """Those whose values are passed to a function."""
        return {each for node in self._not_bare if type(node.work) is Call for each in node.work.nodes}

    # Edges

    def edges(self) -> Iterator[tuple[Sequence[Node], Sequence[Node], bool]]:
        """Neighbours with the same parents share an entry, so that m parents of n children cost m + n."""
        shared: tuple[Node, ...] = ()
        children: list[Node] = []
        for node, parents in zip(self.nodes, self.parents, strict=True):
            if parents is shared:
                children.append(node)
                continue
            if shared:
                yield shared, children, False
            shared, children = parents, [node]
        if shared:
            yield shared, children, False
        yield from self.contents.edges

    @cached_property
    def graph(self) -> Graph:
        graph = Graph(lambda _: [])
        graph.names = [node.name for node in self.nodes]
        graph.index = {node.name: node.index for node in self.nodes}
        graph.specs = [node.settings.spec for node in self.nodes]
        graph.sources = [
            node.work.source if isinstance(node.work, WorkFromFile) else "" for node in self.nodes
        ]
        graph.special = [node.index for node in self._not_bare if node.settings.spec.role is not Role.NORMAL]
        for parents, children, weak in self.edges():
            graph.connect([each.index for each in parents], [each.index for each in children], weak=weak)
        graph.seal()
        return graph

    # Files

    def key(self, path: str) -> str:
        """One spelling for each path: relative if it lies in the workflow's folder, with no slash at its end."""
        if path[0] not in "./" and path[-1] != "/":
            return path
        if path.startswith(".."):
            path = os.path.normpath(os.path.join(self.folder, path))
        return path.removeprefix(self._inside).rstrip("/")

    def makers_of(self, path: str) -> Sequence[Node]:
        """The nodes that make a path. If none does by that name, symbolic links are resolved and it is tried again."""
        if not self._makers.by_path:
            return ()
        if (found := self._makers.of(self.key(path))) or is_url(path):
            return found
        return self._real_makers.of(os.path.realpath(os.path.join(self.folder, path)))

    @cached_property
    def _real_makers(self) -> OutputIndex[Node]:
        return self._makers.through_links(self.folder)

    def remover_of(self, path: str) -> Node | None:
        key = self.key(path)
        return next(filter(None, map(self.removers.get, (key, *folders_above(key)))), None)

    def tools_of(self, node: Node) -> list[str]:
        """The files that a node runs, and that the user has no need to list as inputs."""
        spec, work = node.settings.spec, node.work
        if type(work) is str and node.settings is DEFAULT_SETTINGS:
            return []
        paths = [script.program for script in (spec.pre, spec.post, spec.hold) if script]
        if image := node.settings.commands and image_file(node.settings):
            paths.append(image)
        if isinstance(work, Wiring):
            return paths + list(
                dict.fromkeys(tool for inner in work._not_bare for tool in work.tools_of(inner))
            )
        if isinstance(work, list) and "/" in work[0]:
            paths.append(work[0])
        elif isinstance(work, WorkFromFile):
            paths += [work.source] if isinstance(work.source, str) else []
            if (job := self.sample_job(node)) and job.executable.startswith(self._inside):
                paths.append(os.path.relpath(job.executable, os.path.join(self.folder, spec.folder)))
        return [os.path.normpath(os.path.join(spec.folder, path)) for path in paths]

    def sample_job(self, node: Node) -> Job | None:
        """What the node's submit file gives, if it can be read yet."""
        work, spec = node.work, node.settings.spec
        assert isinstance(work, WorkFromFile)
        named = tuple(each for each in work.variables if each.name.lower() == "executable")
        if (key := (work.source, spec.folder, named)) not in self._samples:
            from dagman.language.submit import NodeContext, SubmitFiles
            from dagman.loading.jobs import macro_key

            self._samples[key] = None
            variables = {macro_key(name): value for name, value, _ in work.variables}
            folder = os.path.normpath(os.path.join(self.folder, spec.folder))
            context = NodeContext(folder, 1, variables, {}, lambda _: None, {}, "")
            with suppress(InvalidInput):
                files = SubmitFiles(warn=lambda _: None, run_programs=False)
                jobs = files.describe(work.source, context) if spec.kind is Kind.JOB else []
                self._samples[key] = jobs[0] if jobs else None
        return self._samples[key]

    def own_files(self) -> Iterator[str]:
        """All that the workflow is known to need from its folder, and does not make."""
        yield from self.outside
        yield from (path for path in scripts_of(self.nodes) if not self.makers_of(path))
        for node in self._not_bare:
            if isinstance(node.work, Wiring):
                yield from (path for path in node.work.own_files() if not self.makers_of(path))
            paths = self.tools_of(node)
            if isinstance(node.work, WorkFromFile) and (job := self.sample_job(node)):
                named = (job.input, *job.transfer.inputs)
                paths += [self.key(os.path.join(job.folder, path)) for path in named if path]
            if paths:
                yield from (path for path in paths if not self.makers_of(path))

    def refuse_missing_inputs(self, *folders: str, of: Iterable[Node] | None = None) -> None:
        """An input is there if one of the folders has it. `of` are the nodes to look at, if not all."""
        problems, outside = [], self.outside
        if of is not None:
            outside = {path: node for node in of for path in node.inputs if path in outside}
        for path, node in outside.items():
            if not (self.remover_of(path) or any(matches(folder, path) for folder in folders)):
                message = f'the input {path} of "{node.name}" is not there, and no node makes it'
                hint = f"Check the name, or list it in the outputs of a node. Paths start from {folders[0]}."
                problems.append(Problem(message, place_of(node), hint))
                if len(problems) == _MOST_PROBLEMS:
                    break
        if problems:
            raise InvalidInput(*problems)

    def _find_makers(self) -> None:
        for node in self._not_bare:
            if ("." in node.inputs or "." in node.outputs) and not isinstance(node.work, StorkWork | Wiring):
                message = f'the workflow\'s own folder cannot be an input or output of "{node.name}"'
                raise refusal_at(node, message, "Every run changes it. Name files or folders inside it.")
            for path in node.outputs:
                makers = self._makers.by_path.setdefault(self.key(path), [])
                first = makers[0] if makers else node
                if first is not node and not (fills_folder(node) and fills_folder(first)):
                    message = (
                        f'"{node.name}" makes {_shown(path)}, and so does "{first.name}" ({place_of(first)})'
                    )
                    raise refusal_at(node, message, "Give each its own file.")
                makers.append(node)
            if isinstance(node.work, StorkWork) and node.work.removes:
                self.removers[self.key(node.work.removes)] = node

    def _refuse_outputs_that_share_a_file(self) -> None:
        """Names that differ only in case are one file on macOS, and on Windows drives."""
        paths = self._makers.by_path
        if len({path.casefold() for path in paths}) == len(paths) or not _ignores_case(self.folder):
            return
        first: dict[str, str] = {}
        for path, (node, *_) in paths.items():
            if (twin := first.setdefault(path.casefold(), path)) != path and not is_url(path):
                message = f'"{node.name}" makes {path}, and "{paths[twin][0].name}" makes {twin}'
                raise refusal_at(node, message, "They are one file here, where case is ignored. Rename one.")

    def _follow_files(self) -> None:
        implied: dict[Node, list[Node]] = {}
        users: dict[Node, list[Node]] = {}  # by reserve node, the transfers into its lot
        releases = []
        for node in self._not_bare:
            parents: list[Node] = []
            for path in node.inputs:
                parents += (makers := self.makers_of(path))
                if not (makers or is_url(path)):
                    self.outside.setdefault(path, node)
            conda_folder = [node.settings.conda] if "/" in node.settings.conda else []
            for tool in self.tools_of(node) + conda_folder if self._makers.by_path else ():
                parents += (each for each in self.makers_of(tool) if each is not node)
            if type(node.work) is Call and self._makers.by_path:
                parents += self._makers_of_arguments(node, node.work)
            if isinstance(node.work, WorkFromFile) and not (parents or node.after or self.contents.edges):
                self._require_source(node, node.work)
            if parents:
                implied.setdefault(node, []).extend(parents)
            for path in (*node.inputs, *node.outputs) if self.removers else ():
                if (remover := self.remover_of(path)) and remover is not node:
                    implied.setdefault(remover, []).append(node)
            if isinstance(node.work, StorkWork) and (lot := node.work.lot):
                if node.work.kind == "release":
                    releases.append((node, lot))
                else:
                    users.setdefault(lot, []).append(node)
        for node, lot in releases:
            implied.setdefault(node, []).extend(users.get(lot, ()))
        for node, parents in implied.items():
            if node.settings.spec.role is Role.NORMAL:  # a final or service node can have no parents
                self.parents[node.index] = tuple(dict.fromkeys([*node.after, *parents]))
                self._may_have_cycle = self._may_have_cycle or any(
                    each.index >= node.index for each in parents
                )

    def _makers_of_arguments(self, node: Node, call: Call) -> Iterator[Node]:
        """The earlier nodes whose output is, or holds, a `Path` that it is given. A direct call would follow them."""
        for piece in (call.function, *(piece for _, piece in call.pieces)):
            for key in map(self.key, piece.paths):
                for path in (key, *folders_above(key)):
                    yield from (
                        each for each in self._makers.by_path.get(path, ()) if each.index < node.index
                    )

    def _require_source(self, node: Node, work: WorkFromFile) -> None:
        """Count the submit or DAG file of a node without parents as an input, since no node can write it first."""
        spec = node.settings.spec
        if (
            isinstance(work.source, str)
            and spec.role is Role.NORMAL
            and not (spec.pre or spec.noop or spec.done)
        ):
            self.outside.setdefault(os.path.normpath(os.path.join(spec.folder, work.source)), node)

    def _refuse_impossible_edges(self) -> None:
        if apart := {node for node in self._not_bare if node.settings.spec.role is not Role.NORMAL}:
            for parents, children, _ in self.edges():
                for node in apart.intersection([*parents, *children]):
                    message = f'the {node.settings.spec.role.value} node "{node.name}" can have no parents or children'
                    raise refusal_at(children[0], message, "It has its own time to run. Remove this edge.")
        if self._may_have_cycle and (cycle := [self.nodes[index] for index in find_cycle(self.graph)]):
            if len(cycle) == 1:
                raise refusal_at(
                    cycle[0],
                    f'"{cycle[0].name}" waits for itself',
                    "No output can be one of its inputs, or lie inside one. Write to another place.",
                )
            steps = [f"{node.name} ({place_of(node)})" for node in cycle[:_MOST_PROBLEMS]]
            way = " -> ".join([*steps, *["..."] * (len(cycle) > len(steps)), cycle[0].name])
            message = f"these nodes wait for each other in a cycle: {way}"
            raise refusal_at(cycle[-1], message, "Look at their inputs, outputs and after.")


def scripts_of(nodes: Iterable[Node]) -> set[str]:
    """The scripts that the nodes' commands begin with. Users forget to list them as inputs, and edit them often."""
    paths = set()
    for node in nodes:
        work = node.work
        if type(work) is str or type(work) is list:
            if found := _SCRIPT.match(work if type(work) is str else " ".join(work)):
                paths.add(found["given"] or found["run"])
        elif isinstance(work, Wiring):
            paths.update(path for path in scripts_of(work.nodes) if not work.makers_of(path))
    return set(map(os.path.normpath, paths))


def matches(folder: str, path: str) -> Iterable[str]:
    """The file itself, or those that its `*` stands for. Empty if there are none."""
    if os.path.exists(os.path.join(folder, path)):
        return [path]
    import glob

    return (
        sorted(glob.glob("*".join(map(glob.escape, path.split("*"))), root_dir=folder)) if "*" in path else []
    )


def _case_twins(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that run a command or function, and whose names differ from another's only in case."""
    if all(node.name.islower() for node in nodes):
        return []
    counts = Counter(node.name.lower() for node in nodes)
    twins = [
        node for node in nodes if counts[node.name.lower()] > 1 and isinstance(node.work, str | list | Call)
    ]
    for node in twins:
        node.has_case_twin = True
    return twins


def _ignores_case(folder: str) -> bool:
    with suppress(OSError):
        name = next((name for name in os.listdir(folder) if name != name.swapcase()), None)
        path = os.path.join(folder, name) if name else folder
        other = os.path.join(os.path.dirname(path), os.path.basename(path).swapcase())
        return other != path and os.path.samestat(os.lstat(path), os.lstat(other))
    return False


def fills_folder(node: Node) -> bool:
    """Whether it copies many files into a folder, which other transfers may do too."""
    return isinstance(node.work, StorkWork) and (node.work.value or "").endswith("/")


def _shown(path: str) -> str:
    return f"the remote file {base_name(path)}" if is_url(path) else path
