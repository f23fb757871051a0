"""`Workflow`: the methods with which a script adds nodes, and writes or runs them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Unpack

from dagman.api.building import transfers
from dagman.api.building.builder import Builder
from dagman.api.building.calls import CallAdder, PathsByItem, call_settings, check_function, check_map
from dagman.api.building.conda import with_environment
from dagman.api.building.names import check_name, function_name
from dagman.api.building.networks import add_graph
from dagman.api.building.options import (
    DEFAULT_SETTINGS,
    JobOptions,
    NodeOptions,
    Paths,
    Text,
    Word,
    category_name,
    lenient,
    literal,
    macros_from,
    paths_from,
    settings_from,
    whole_number,
    word_of,
)
from dagman.api.building.temporary import with_temporary
from dagman.api.building.transfers import TransferOptions, base_name, location
from dagman.api.errors import refusal
from dagman.api.nodes import After, Edges, Node, NodeItem, Part, StorkWork, WorkFromFile
from dagman.api.settings import RunSettings, options_from, script_from
from dagman.api.targets import target_nodes
from dagman.api.writing.expansion import Surroundings
from dagman.api.writing.files import WorkflowFiles, write_folder
from dagman.api.writing.inner_files import first_shared_file
from dagman.api.writing.paths import VALUE_NODE, WorkflowPaths
from dagman.common.garbage_collection import without_collection
from dagman.graph.networkx import to_networkx
from dagman.graph.spec import Kind, Variable

if TYPE_CHECKING:
    import networkx

    from dagman.api.run import Run
    from dagman.api.running import PreparedRun


class Workflow:
    """A graph of jobs, built by calling methods, and then run or written to files.

    Every method that adds a node takes `name`, `after` (nodes to wait for), and the options of DAG commands, such
    as `retry`, `priority` and `category`. A node also waits for those that make its `inputs`, and fails if it does
    not make its `outputs`, whose folders are made for it. A `*` in an input stands for the files that fit, also
    those that nodes have yet to make. In an output it is a plain character. A name holds only letters, digits
    and `_ . -`.

    Shell, Python and submit nodes also take:

    - `cpus`, `gpus`, `memory`, `disk` and `backend`: `request_cpus` and its kin, and `dag_backend`.
    - `env`: environment variables. For a submit file they replace its `environment`. Of the script's own, a job
      gets only a few, such as PATH and HOME, unless `run` is given `include_env` or `import_env`.
    - `container`: "docker://NAME", or an image file or folder, which counts as an input.
    - `conda`, but not for a submit file: an environment's name, its folder (with a slash, as in "./env"), or a
      file to build it from, which counts as an input. With `container`, a name or folder inside the image.
    - `commands`: further submit commands, in which macros are expanded. All other text reaches the job unchanged.
    - `role`: "final", "service" or "provisioner".

    `pre`, `post` and `hold` take a text, a list of words or a `Script`. Words such as `$RETURN` are macros.

    A workflow has `name`, `folder`, `len`, `in`, iteration over its nodes, and `wf[name]`. At the end of a
    notebook's cell it draws itself, and so does a run.
    """

    def __init__(self, name: str, folder: Text = ".", *, python: Text | None = None) -> None:
        """Jobs run in `folder`, relative paths start there, and it gets the files NAME.dag, NAME.files/ and
        NAME.dag.run/. `python` is the interpreter for Python nodes. By default that is the one that runs this,
        or `python3.N` of the same version on a host that lacks its path."""
        check_name(name, "workflow")
        self.name = name
        self.folder = Path(os.path.abspath(folder))
        self._python = word_of(python) if python else None
        outer = Surroundings.of_this_job()
        self._builder = Builder(str(self.folder), outer.stem if outer else name)
        self._calls = CallAdder(self._builder)
        # A DAG file that was loaded, and `_extent()` just after that.
        self._origin: tuple[str, object] | None = None

    # Nodes

    def shell(
        self,
        command: str | Sequence[Word],
        *,
        name: str | None = None,
        after: After = (),
        inputs: Paths = (),
        outputs: Paths = (),
        temporary: Paths | bool = False,
        strict: bool = True,
        **options: Unpack[JobOptions],
    ) -> Node:
        """Add a line for bash, or a list of a program and its arguments, which no shell interprets. The node's
        value is what it prints.

        The line runs with `-euo pipefail`, so the first command that fails ends it, inside a pipe too. With
        `strict=False` it runs under /bin/sh, which suits an image without bash, and only its last command counts.
        Changing `strict` repeats no node.
        """
        work = command if type(command) is str else _command(command)
        settings = settings_from(options) if options else DEFAULT_SETTINGS
        if not strict:
            settings = lenient(settings)
        if name is None:
            text = work if isinstance(work, str) else " ".join(work)
            name = self._builder.default_name(text, work, settings)
        if settings.conda:
            after, inputs = with_environment(self._builder, settings.conda, after, inputs)
        node = self._builder.add(work, settings, name, after, inputs, outputs)
        return with_temporary(node, temporary) if temporary else node

    def python(
        self,
        function: Callable[..., object],
        /,
        *args: object,
        kwargs: Mapping[str, object] | None = None,
        name: str | None = None,
        after: After = (),
        inputs: Paths = (),
        outputs: Paths = (),
        temporary: Paths | bool = False,
        **options: Unpack[JobOptions],
    ) -> Node:
        """Add the call `function(*args, **kwargs)`, as a job. The function and its arguments are taken as they are
        now. A node among them, at any depth, is waited for and arrives as its value. An earlier node that makes
        a `Path` among them is waited for too.

        Data files in a package of yours travel and count as its code, if that code mentions their name, ending or
        folder. Past 64 MiB for a package they stay behind, as they do if the workflow runs inside its folder.
        """
        settings = call_settings(options) if options else DEFAULT_SETTINGS
        node = self._calls.add(function, args, kwargs or {}, settings, name, after, inputs, outputs)
        return with_temporary(node, temporary) if temporary else node

    def map(
        self,
        function: Callable[..., object],
        items: Iterable[object] | Node | NodeItem,
        /,
        *,
        kwargs: Mapping[str, object] | None = None,
        name: str | None = None,
        after: After = (),
        inputs: PathsByItem = (),
        outputs: PathsByItem = (),
        temporary: PathsByItem | bool = False,
        **options: Unpack[JobOptions],
    ) -> Node:
        """Add the call `function(item, **kwargs)` for each item, and return a node whose value is the list of
        their values. If `items` is a node, the calls are added when it has run.

        Each call is a node, named after its item. The options are for each call, and `kwargs` may hold nodes.
        `inputs`, `outputs` and `temporary` may be functions of the item.
        """
        settings = call_settings(options) if options else DEFAULT_SETTINGS
        check_map(function, items, outputs)
        check_map(function, items, () if isinstance(temporary, bool) else temporary)
        if not isinstance(items, Node | NodeItem):
            return self._calls.add_map(
                function, items, kwargs or {}, settings, name, after, inputs, outputs, None, temporary
            )
        inputs = inputs if callable(inputs) else paths_from(inputs)
        expander = partial(_expand, partial(_map_workflow, function, inputs, outputs, temporary, options))
        shared: Paths = () if callable(inputs) else inputs
        after = stated = self._builder.find_all(after)
        if settings.conda:
            after, shared = with_environment(self._builder, settings.conda, after, shared)
        whole, label = (
            settings_from({"noop": settings.spec.noop}, Kind.SUBDAG),
            f"map {function_name(function)}",
        )
        node = self._calls.add_expansion(
            expander, [items], kwargs or {}, whole, name, after, shared, (), label
        )
        node.after += stated  # so that the calls run again after these, as those of a list do
        return node

    def expand(
        self,
        function: Callable[..., "Workflow"],
        /,
        *args: object,
        kwargs: Mapping[str, object] | None = None,
        name: str | None = None,
        after: After = (),
        inputs: Paths = (),
        outputs: Paths = (),
        **options: Unpack[NodeOptions],
    ) -> Node:
        """Add a part of the graph that is known only at run time. When the nodes among the arguments have run,
        `function(*args, **kwargs)` is called with their values, on this machine, and the `Workflow` that it
        returns runs as a sub-DAG. The node's value is that of the last node that the function added.

        The function runs in the node NAME.expand, and again when it, its arguments or its `inputs` change. The
        logs of the inner nodes are in WORKFLOW.files/NAME.expand.files/logs/.
        """
        check_function(function)
        settings = settings_from(options, Kind.SUBDAG)
        expander, label = partial(_expand, function), function_name(function)
        return self._calls.add_expansion(
            expander, args, kwargs or {}, settings, name, after, inputs, outputs, label
        )

    def submit(
        self,
        file: Text,
        variables: Mapping[str, Word] | None = None,
        *,
        name: str | None = None,
        after: After = (),
        inputs: Paths = (),
        outputs: Paths = (),
        temporary: Paths | bool = False,
        **options: Unpack[JobOptions],
    ) -> Node:
        """Add the job of an HTCondor submit file, in which `$(x)` gives the text of `variables["x"]`."""
        path, pairs = word_of(file), macros_from(variables or {})
        work = WorkFromFile(path, tuple([Variable(key, literal(value)) for key, value in pairs]))
        settings = settings_from(options) if options else DEFAULT_SETTINGS
        if settings.conda:
            raise refusal("a submit node cannot take conda", "Activate the environment in its executable.")
        if name is None:
            text = " ".join([Path(path).stem, *(value for _, value in pairs)])
            name = self._builder.default_name(text, work, settings)
        node = self._builder.add(work, settings, name, after, inputs, outputs)
        return with_temporary(node, temporary) if temporary else node

    def transfer(
        self,
        source: Text,
        destination: Text,
        *,
        into: Node | None = None,
        temporary: bool = False,
        name: str | None = None,
        after: After = (),
        **options: Unpack[TransferOptions],
    ) -> Node:
        """Add a copy between two URLs or paths, which Stork makes and retries. They count as its input and its
        output. `into` is a `reserve` node whose space it fills. The node's value is the destination."""
        builder, start = self._builder, location(source)
        lot = into and transfers.checked_lot(builder.find(into))
        work = transfers.transfer(start, location(destination), lot, transfers.take_attributes(options))
        made, settings = work.value or "", settings_from(options, Kind.DATA)
        name = builder.default_name(f"transfer {base_name(made)}", work, settings) if name is None else name
        node = builder.add(work, settings, name, [after, lot or ()], start, made)
        return with_temporary(node, temporary) if temporary else node

    def reserve(
        self,
        place: Text,
        size: int | str,
        *,
        duration: str | None = None,
        name: str | None = None,
        after: After = (),
        **options: Unpack[NodeOptions],
    ) -> Node:
        """Add a node that waits until there is room in a folder or on a host, and holds it. `size` is a number of
        MiB, or a text such as "20 GB". Without a `duration`, such as "2 days", it is held until its release."""
        pairs = macros_from({"dest_host": location(place), "reserve_size": size})
        work = StorkWork("reserve", pairs + ((("duration", word_of(duration)),) if duration else ()))
        name = self._builder.default_name(f"reserve {base_name(pairs[0][1])}") if name is None else name
        return self._builder.add(work, settings_from(options, Kind.DATA), name, after, (), ())

    def release(
        self, reserve: Node, *, name: str | None = None, after: After = (), **options: Unpack[NodeOptions]
    ) -> Node:
        """Add a node that gives reserved space back, after the transfers into it."""
        builder = self._builder
        lot = transfers.checked_lot(builder.find(reserve))
        name = builder.default_name(f"release {lot.name.removeprefix('reserve_')}") if name is None else name
        return builder.add(
            StorkWork("release", (), lot=lot), settings_from(options, Kind.DATA), name, [after, lot], (), ()
        )

    def remove(
        self,
        target: Text,
        *,
        recursive: bool = False,
        name: str | None = None,
        after: After = (),
        **options: Unpack[NodeOptions],
    ) -> Node:
        """Add a node that deletes a path or URL, after the nodes that make or read it. That it is gone is then no
        reason to run them again."""
        place = location(target)
        work = StorkWork("remove", (("dest_url", place), ("recursive_copy", str(recursive))), removes=place)
        settings = settings_from(options, Kind.DATA)
        name = (
            self._builder.default_name(f"remove {base_name(place)}", work, settings) if name is None else name
        )
        return self._builder.add(work, settings, name, after, (), ())

    def splice(self, workflow: "Workflow", *, name: str | None = None, after: After = ()) -> Part:
        """Add a copy of each node of another workflow, named NAME.NODE. Its limits count for each splice alone."""
        name = workflow.name if name is None else name
        check_name(name, "splice")
        return Part(self._builder.take(workflow._builder, f"{name}.", self._builder.find_all(after)))

    def subdag(
        self,
        workflow: "Workflow | Text",
        *,
        name: str | None = None,
        after: After = (),
        inputs: Paths = (),
        outputs: Paths = (),
        **options: Unpack[NodeOptions],
    ) -> Node:
        """Add another workflow as one node. Its unchanged nodes stay done in later runs. It may also be a DAG
        file, which is read when its turn comes."""
        builder, settings = self._builder, settings_from(options, Kind.SUBDAG)
        if not isinstance(workflow, Workflow):
            name = builder.default_name(Path(workflow).stem) if name is None else name
            return builder.add(WorkFromFile(word_of(workflow)), settings, name, after, inputs, outputs)
        inner = Builder(builder.folder)
        inner.take(workflow._builder, "", ())
        inner.preamble = workflow._builder.preamble
        work = inner.wiring()
        name = builder.default_name(workflow.name) if name is None else name
        node = builder.add(work, settings, name, after, inputs, outputs)
        node.inputs += tuple(path for path in work.outside if not work.remover_of(path))
        node.outputs += tuple(
            path for each in work.nodes for path in each.outputs if not work.remover_of(path)
        )
        return node

    # Edges and limits

    def edge(self, parents: After, children: After, *, weak: bool = False) -> None:
        """Make nodes that exist already wait for others. Over a `weak` edge they run even if those fail."""
        above, below = self._builder.find_all(parents), self._builder.find_all(children)
        if above and below:
            self._builder.add_edges(Edges(above, below, weak))

    def limit(self, category: str, jobs: int) -> None:
        """Let at most this many nodes of a category run at a time."""
        self._builder.limits[category_name(category)] = whole_number("the limit", jobs, 1)

    # Looking at it

    def __len__(self) -> int:
        return len(self._nodes())

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self._nodes().values()))

    def __contains__(self, node: object) -> bool:
        nodes = self._nodes()
        return nodes.get(node.name) is node if isinstance(node, Node) else node in nodes

    def _nodes(self) -> Mapping[str, Node]:
        self._builder.settle()
        return self._builder.nodes

    def __getitem__(self, name: str) -> Node:
        return self._builder.find(name)

    def __repr__(self) -> str:
        return f"<Workflow {self.name} with {len(self)} node{'s' * (len(self) != 1)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"it uses the workflow {self.name}, which exists only in the script")

    def _repr_svg_(self) -> str:
        from dagman.graph.svg import draw_svg

        return draw_svg(self._builder.wiring().graph)

    def to_networkx(self) -> "networkx.DiGraph[str]":
        """Its nodes by name, each with the `Node` as its attribute `node`, and all edges, those of files too."""
        graph = to_networkx(self._builder.wiring().graph)
        graph.graph.update(name=self.name, limits=dict(self._builder.limits))
        for node in self:
            graph.nodes[node.name]["node"] = node
        return graph

    @classmethod
    def from_networkx(
        cls, graph: "networkx.DiGraph[Any]", name: str | None = None, folder: Text = "."
    ) -> "Workflow":
        """A node's attributes say what it does: `shell`, `python` with `args`, `submit` with `variables`, or
        `node`. With none of them it does nothing. Attributes such as `retry` and `outputs` are its options."""
        workflow = cls(name or graph.graph.get("name") or "graph", folder)
        add_graph(workflow._builder, graph, workflow._add_graph_node)
        for category, limit in graph.graph.get("limits", {}).items():
            workflow.limit(category, limit)
        return workflow

    def _add_graph_node(self, data: Mapping[str, Any], **options: Any) -> Node:
        if "shell" in data:
            return self.shell(data["shell"], **options)
        if "python" in data:
            return self.python(data["python"], *data.get("args", ()), kwargs=data.get("kwargs"), **options)
        if "submit" in data:
            return self.submit(data["submit"], data.get("variables"), **options)
        options["noop"] = True
        return self.shell("true", **options)

    # Files

    @classmethod
    def load(cls, file: Text, folder: Text | None = None) -> "Workflow":
        """Read a DAG file. Its relative paths start from `folder`, which by default is the file's own.

        A dot takes the place of `+` in the names of spliced nodes. Left as it is, it runs as under `dag submit
        --redo-changed`, and having nothing to do is a success. Once extended, it runs as NAME-extended.dag.
        """
        from dagman.api.building.loading import load_into

        path = os.path.abspath(file)
        start = os.path.dirname(path) if folder is None else folder
        workflow = cls(Builder("").default_name(Path(path).stem), start)
        path = os.path.relpath(path, workflow.folder)
        load_into(workflow._builder, path)
        workflow._origin = path, workflow._extent()
        return workflow

    def write(self, folder: Text) -> Path:
        """Write NAME.dag and NAME.files/ into a folder, with a copy of the inputs that have relative paths, and
        return the DAG file. It is to be submitted from that folder, which may be moved first.

        It keeps the code that it was written with. The first time, no file that differs is replaced.
        """
        paths, target = WorkflowPaths(self.name), os.path.abspath(folder)
        with without_collection():
            write_folder(self._builder.wiring(), paths, self._python, target, tidy=self._origin is None)
        return Path(target, paths.dag)

    # Running

    def run(self, *, quiet: bool = False, **settings: Unpack[RunSettings]) -> "Run":
        """Run the nodes that are not up to date, and wait for the end. The settings are the flags of `dag submit`.

        A node that fails raises nothing here: look at `ok`. Ctrl-C removes the jobs, and then raises
        `KeyboardInterrupt`.

        After a run that did not succeed, its backend and settings are kept, but for `insert_env` and `notify`. A
        keyword that you give replaces the kept one, even with False, and `forget_flags=True` drops them all.

        `targets` are nodes, names or output files, to run with what they need. With `adopt=True`, a node that has
        never run counts as done if all its outputs are there, unless a function needs its value.
        """
        from dagman.api.running import run_here

        return run_here(self._prepared(settings), quiet)

    def start(self, **settings: Unpack[RunSettings]) -> "Run":
        """As `run`, but return as soon as the run has begun. It goes on when this script or notebook has ended.

        As under `dag submit --detach`, a held job waits for `dag release`.
        """
        from dagman.api.running import run_detached

        return run_detached(self._prepared(settings))

    def plan(self, **settings: Unpack[RunSettings]) -> dict[str, str]:
        """By name, the nodes that `run` would run with these settings, and why. It runs and changes nothing.

        It lists descendants that may yet stay done, if their parents' results come out the same.
        """
        from dagman.api.running import reasons_to_run

        return reasons_to_run(self._prepared(settings))

    def _prepared(self, settings: Mapping[str, Any]) -> "PreparedRun":
        from dagman.api.running import PreparedRun

        file, extent = self._origin or (None, None)
        is_untouched = extent == self._extent()
        paths = WorkflowPaths(f"{self.name}-extended" if file and not is_untouched else self.name)
        wiring = self._builder.wiring()
        if (targets := settings.get("targets")) is not None and not is_untouched:
            names = [node.name for node in target_nodes(targets, wiring, self._builder.find)]
            settings = {**settings, "targets": names}
        if file and is_untouched:
            options = options_from(file, settings)._replace(changed="redo")
        else:
            options = options_from(paths.dag, settings)._replace(
                by_records=True, script=script_from(wiring.folder)
            )
        return PreparedRun(wiring, paths, self._python, options, self._builder.find)

    def _extent(self) -> object:
        """Changes whenever something is added."""
        builder = self._builder
        return len(builder.nodes), len(builder.edges), dict(builder.limits)


# These two run in the job of `expand`, which finds them by their names.


def _expand(function: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    made = function(*args, **kwargs)
    if not isinstance(made, Workflow):
        raise TypeError(f"the function of expand() must return a Workflow, and returned {made!r:.60}")
    outer = Surroundings.of_this_job()
    assert outer
    if not os.path.samefile(made.folder, "."):
        raise refusal(
            f"the workflow is to run in {made.folder}, and not in {os.getcwd()}", "Give it no folder."
        )
    made._calls.add_value_node(VALUE_NODE)
    made._builder.limits = {**outer.limits, **made._builder.limits}
    wiring = made._builder.wiring()
    wiring.refuse_missing_inputs(wiring.folder)
    paths = WorkflowPaths(outer.stem, is_expansion=True)
    files = WorkflowFiles(wiring, paths, made._python or outer.python)
    files.save(wiring.folder)
    files.remove_leftovers(wiring.folder)
    if shared := first_shared_file(paths.files):
        raise refusal(*shared.complaint)


def _map_workflow(
    function: Callable[..., object],
    inputs: PathsByItem,
    outputs: PathsByItem,
    temporary: PathsByItem | bool,
    options: JobOptions,
    items: Any,
    /,
    **kwargs: object,
) -> Workflow:
    check_map(function, items, outputs)
    workflow, settings = Workflow("map"), settings_from(options)
    workflow._calls.add_map(
        function, items, kwargs, settings, None, (), inputs, outputs, VALUE_NODE, temporary
    )
    return workflow


def _command(command: str | Sequence[Word]) -> str | list[str]:
    if isinstance(command, str):
        return str.__str__(command)
    listed = command if isinstance(command, (list, tuple)) else [command]
    words = [word if type(word) is str else word_of(word) for word in listed]
    if not (words and words[0]):
        raise refusal("the command names no program")
    return words
