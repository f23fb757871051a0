"""A workflow as files: NAME.dag, and a handful in NAME.files/ however many nodes it has."""

import filecmp
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from dagman.api import quoting
from dagman.api.building.names import NAMES_FILE
from dagman.api.building.options import DEFAULT_SETTINGS
from dagman.api.building.wiring import Wiring, matches
from dagman.api.errors import explaining_folder_errors, refusal
from dagman.api.functions.calls import Call
from dagman.api.nodes import Expansion, Node, NodeSettings, Pairs, StorkWork, WorkFromFile, refusal_at
from dagman.api.quoting import Unwritable, is_listable, is_plain_line, plain_words, start_words, vars_value
from dagman.api.writing.expansion import writer_as_job
from dagman.api.writing.foreign_outputs import keep_foreign_outputs
from dagman.api.writing.generator_users import GeneratorUsers
from dagman.api.writing.inner_files import LIST_NAME, file_list, holds_expansion, known_clashes
from dagman.api.writing.pack import PackWriter
from dagman.api.writing.paths import WorkflowPaths, log_suffix
from dagman.api.writing.statements import assignments, node_template, variable_lines
from dagman.api.writing.tracking import PLAIN_COMMANDS, TrackingLines
from dagman.common.paths import is_url
from dagman.common.whole_files import replace_file, replacing
from dagman.folder.layout import RunFolder, shown
from dagman.folder.lock import refuse_if_held
from dagman.folder.permissions import PRIVATE, close_to_outsiders, mode_like
from dagman.graph.spec import Inline, Kind
from dagman.loading.python_sources import source_lines

FIRST_LINE = b"# Written by dagman from a Python workflow. Edits will be overwritten.\n"
_MOST_LISTED = 1000  # values that a job is sent one by one; for more, it gets their whole folder
_JOB = Path(__file__).parents[1] / "job"
_NAMED_BY_CONTENT = re.compile(r"[a-z]+-[0-9a-f]{12}\.(sub|stork|pack|py)")
_FINDS_PYTHON_IN_IMAGE = 'python=$(command -v "$1") || python=python3; shift; exec "$python" "$@"'
_THIS_VERSION = "python{}.{}".format(*sys.version_info)
_STRICT_BASH = "/bin/bash --norc -euo pipefail -c"  # by its path, since env= may set any PATH
_CONDA_VARIABLES = (
    "CONDA_EXE CONDA_ENVS_PATH CONDA_PKGS_DIRS CONDARC MAMBA_EXE MAMBA_ROOT_PREFIX MAMBARC DAGMAN_CONDA_DIR"
    " SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE"
)
_SUBMIT_FILE = """\
executable = {files}/start.sh
arguments = "$(outputs) $(escaped_outputs) -- $(assignments) -- {program}"
getenv = true
output = {logs}/$(JOB)$(twin:).out
error = {logs}/$(JOB)$(twin:).err
dag_expected_outputs = "$(outputs)"
dag_fork_server = {is_call}
dag_command = {command}

# For hosts that do not share this folder.
should_transfer_files = $(sandbox:IF_NEEDED)
dag_mirror_folder = true
preserve_relative_paths = true
transfer_input_files = {needs}$(needs)
transfer_output_files = $(makes)
when_to_transfer_output = $(when:ON_EXIT)
queue
"""
_NO_TRANSFER = (("transfer_input_files", ""), ("transfer_output_files", ""), ("when_to_transfer_output", ""))


class WorkflowFiles:
    """The text of every file is made at once, so that nothing is written for a workflow with a fault in it."""

    def __init__(
        self,
        wiring: Wiring,
        paths: WorkflowPaths,
        python: str | None,
        *,
        adopting: bool = False,
        outer: "WorkflowFiles | None" = None,
        destination: str | None = None,
    ) -> None:
        """`destination` is the folder that it will be saved and run in, if not the workflow's own."""
        self._destination: str = outer._destination if outer else destination or wiring.folder
        self._generator_users: GeneratorUsers = (
            outer._generator_users if outer else GeneratorUsers(wiring, paths)
        )
        self._wiring, self._paths, self._python, self._adopting = wiring, paths, python, adopting
        self._files: dict[str, Sequence[bytes]] = {}
        self._folders = {paths.logs}
        self._inners: list[WorkflowFiles] = []
        self._sources: dict[object, str] = {}
        self._descriptions: dict[Inline, str] = {}
        self._templates: dict[tuple[int, int, str], list[str]] = {}
        self._copies: dict[str, str] = {}
        self._pack: PackWriter | None = None
        self._dag = [FIRST_LINE, "".join(self._lines()).encode(errors="surrogateescape")]

    def save(self, folder: str) -> None:
        """The DAG file comes last, and no file that an earlier one names is changed."""
        for each in self._folders:
            os.makedirs(os.path.join(folder, each), exist_ok=True)
        # Logs and values show what jobs were given.
        close_to_outsiders(os.path.join(folder, self._paths.files))
        for inner in self._inners:
            inner.save(folder)
        for name, parts in (*self._files.items(), (self._paths.dag, self._dag)):
            _put(os.path.join(folder, name), parts)

    def save_texts(self, folder: str) -> None:
        """Only the DAG and submit files, and with no care for a power cut."""
        os.makedirs(os.path.join(folder, self._paths.files), exist_ok=True)
        for inner in self._inners:
            inner.save_texts(folder)
        for name, parts in (*self._files.items(), (self._paths.dag, self._dag)):
            if name.endswith((".dag", ".sub", ".stork")):
                Path(folder, name).write_bytes(b"".join(parts))

    def name_sources(self) -> None:
        """Have the DAG name the files of its functions. Only one that stays beside them is to follow their edits."""
        self._dag.insert(1, source_lines(dict(self._source_texts()), self._wiring.folder).encode())

    def _source_texts(self) -> Iterator[tuple[str, bytes]]:
        for inner in self._inners:
            yield from inner._source_texts()
        if self._pack:
            yield from self._pack.source_texts.items()

    def remove_leftovers(self, folder: str) -> None:
        """Delete the submit files and packs of earlier versions of the workflow, once no job needs them."""
        for inner in self._inners:
            inner.remove_leftovers(folder)
        for name in os.listdir(files := os.path.join(folder, self._paths.files)):
            if _NAMED_BY_CONTENT.fullmatch(name) and f"{self._paths.files}/{name}" not in self._files:
                os.unlink(os.path.join(files, name))

    def _lines(self) -> list[str]:
        contents = self._wiring.contents
        lines = [f"MAXJOBS {category} {limit}\n" for category, limit in contents.limits.items()]
        add = lines.append
        if contents.names:
            self._files[f"{self._paths.files}/{NAMES_FILE}"] = [contents.names]
        writers: dict[type, Callable[[Node, Any], str]] = {
            str: self._shell,
            list: self._program,
            Call: self._call,
            WorkFromFile: self._described,
            StorkWork: self._request,
            Wiring: self._subdag,
            Expansion: self._expansion,
        }
        shell = program = ""
        tracking, read = TrackingLines(self._wiring, self._paths, self._adopting), self._wiring.read_nodes
        lists_files = self._paths.is_expansion or holds_expansion(self._wiring)
        clash_edges = self._list_files(tracking) if lists_files else []
        for node in contents.nodes:
            work = node.work
            # The commonest nodes, as `_shell` and `_program` would write them, in a quarter of the time.
            if node.settings is DEFAULT_SETTINGS and not (node.inputs or node.outputs or node in read):
                if type(work) is str and is_plain_line(work):
                    shell = shell or self._shell_file(DEFAULT_SETTINGS)
                    add(f'JOB {node.name} {shell}\nVARS {node.name} line="{work}"\n')
                    continue
                if type(work) is list and "/" not in work[0] and (words := plain_words(work)):
                    program = program or self._program_file(DEFAULT_SETTINGS)
                    add(f'JOB {node.name} {program}\nVARS {node.name} words="{words}"\n')
                    continue
            try:
                if type(work) is Call and _is_plain_call(node, work):
                    add(self._plain_call(node, work, tracking))
                else:
                    add(writers[type(work)](node, work) + tracking.of(node))
            except Unwritable as error:
                raise refusal_at(node, f'"{node.name}" cannot be written: {error}') from None
        lines += [f'VARS {node.name} twin="{log_suffix(node)}"\n' for node in self._wiring.case_twins]
        for parents, children, weak in self._wiring.edges():
            above = parents[0].name if len(parents) == 1 else " ".join([each.name for each in parents])
            below = children[0].name if len(children) == 1 else " ".join([each.name for each in children])
            add(f"WEAK PARENT {above} CHILD {below}\n" if weak else f"PARENT {above} CHILD {below}\n")
        lines += clash_edges
        described = [
            f"SUBMIT-DESCRIPTION {name} @={name}\n{inline.text}\n@{name}\n"
            for inline, name in self._descriptions.items()
        ]
        lines[:0] = [*contents.preamble, *described]
        if "conda.bash" in self._copies:
            lines.append(f"ENV GET {_CONDA_VARIABLES}\n")
        return lines

    def _list_files(self, tracking: TrackingLines) -> list[str]:
        """For the jobs that write expansions. Returns the edges that the files of earlier expansions call for."""
        listed = file_list(self._wiring, self._paths)
        clashes = known_clashes(listed, self._destination)
        tracking.repeat_expansions(clashes.nodes)
        listed = listed._replace(edges=[*listed.edges, *clashes.accepted_edges])
        self._files[f"{self._paths.files}/{LIST_NAME}"] = [listed.encoded()]
        return [f"PARENT {' '.join(above)} CHILD {' '.join(below)}\n" for above, below in clashes.edges]

    # Each kind of work

    def _shell(self, node: Node, line: str) -> str:
        text = (
            f'"{line}"'
            if is_plain_line(line)
            else vars_value(quoting.in_single_quotes(quoting.escaped(line)))
        )
        return self._job(node, self._shell_file(node.settings), f"line={text}", node.inputs, node.outputs)

    def _shell_file(self, settings: NodeSettings) -> str:
        if not settings.strict:
            return self._submit_file("shell", "/bin/sh -c '$(line)'", settings)
        strict = self._copy("strict.bash")
        return self._submit_file("shell", f"{_STRICT_BASH} '. {strict}; $(line)'", settings, f"{strict}, ")

    def _program_file(self, settings: NodeSettings) -> str:
        return self._submit_file("program", "$(words)", settings)

    def _program(self, node: Node, words: list[str]) -> str:
        needs = (*node.inputs, os.path.normpath(words[0])) if "/" in words[0] else node.inputs
        text = plain_words(words) or start_words(words)
        return self._job(
            node, self._program_file(node.settings), f"words={vars_value(text)}", needs, node.outputs
        )

    def _call(self, node: Node, call: Call) -> str:
        source, value = self._python_file(node.settings), self._paths.value
        packed = self._packed().calls[node]
        if node.settings.expands:
            shared = (
                []
                if node.settings.spec.noop
                else self._generator_users.shared_by(self._paths.value_file(node.name), call)
            )
            node = writer_as_job(node, self._paths, self._python, self._wiring.contents.limits, shared)
        values = [what for how, what in map(value, call.nodes) if how != "constant"]
        needs = [
            *node.inputs,
            *(f"{self._paths.files}/{name}" for name in packed.files),
            *(values if len(values) < _MOST_LISTED else sorted(set(map(os.path.dirname, values)))),
        ]
        makes = (*node.outputs, *filter(None, value(node)[1:]))
        return self._job(node, source, f'call="{packed.words}"', needs, makes)

    def _plain_call(self, node: Node, call: Call, tracking: TrackingLines) -> str:
        """What `_call` and `tracking.of` would write, in half the time."""
        source, packed = self._python_file(node.settings), self._packed().calls[node]
        value_file = self._paths.value_file(node.name)
        needs = [f"{self._paths.files}/{name}" for name in packed.files]
        lines = self._job(node, source, f'call="{packed.words}"', needs, (value_file,))
        return lines + tracking.of_plain_call(node, call, value_file)

    def _packed(self) -> PackWriter:
        if not self._pack:
            calls = ((node, node.work) for node in self._wiring.nodes if type(node.work) is Call)
            self._pack = PackWriter(self._paths, self._wiring.folder, calls, self._generator_users)
            self._files |= {f"{self._paths.files}/{name}": parts for name, parts in self._pack.files.items()}
        return self._pack

    def _python_file(self, settings: NodeSettings) -> str:
        if (key := ("python", settings)) not in self._sources:
            # Named by content, as queued jobs of an earlier version need the call.py that reads their pack.
            caller = self._named_by_content("call", "py", [(_JOB / "call.py").read_bytes()])
            pack = f"{self._paths.files}/{self._packed().name}"
            words = start_words([*_interpreter(settings, self._python), caller, pack])
            needs = f"{caller}, {pack}, "
            self._sources[key] = self._submit_file("python", f"{words} $(call)", settings, needs)
        return self._sources[key]

    def _described(self, node: Node, work: WorkFromFile) -> str:
        source = work.source
        if isinstance(source, Inline):
            source = self._descriptions.setdefault(source, f"description_{len(self._descriptions) + 1}")
        lines = self._declaration(node, source) + variable_lines(node.name, work.variables)
        commands = []
        if node.settings.environment:
            commands.append(("environment", quoting.submit_words(map("=".join, node.settings.environment))))
        if node.outputs and node.settings.spec.kind is Kind.JOB:
            # Its job has no start.sh to make the folders of its outputs.
            self._folders.update(map(os.path.dirname, _local(node.outputs)))
            start = node.settings.spec.folder or "."
            job = self._wiring.sample_job(node)
            if not job or job.folder == os.path.normpath(os.path.join(self._wiring.folder, start)):
                expected = (
                    path if os.path.isabs(path) else os.path.relpath(path, start)
                    for path in _local(node.outputs)
                )
                commands.append(("dag_expected_outputs", quoting.submit_words(expected)))
        return f"{lines}VARS {node.name} APPEND {assignments(tuple(commands))}\n" if commands else lines

    def _request(self, node: Node, request: StorkWork) -> str:
        pairs = request.attributes
        if lot := node if request.kind == "reserve" else request.lot:
            pairs += (("reserve_id", lot.name),)
        pairs = tuple([(name, text.replace("$(", "$(DOLLAR)(")) for name, text in pairs])
        key = request.kind, *(name for name, _ in pairs)
        if key not in self._sources:
            fields = "".join(f'  {name} = "$({name})";\n' for name, _ in pairs)
            text = f'[\n  dap_type = "{request.kind}";\n{fields}]\n'
            self._sources[key] = self._named_by_content(request.kind, "stork", [text.encode()])
        return f"{self._declaration(node, self._sources[key])}VARS {node.name} {assignments(pairs)}\n"

    def _subdag(self, node: Node, inner: Wiring) -> str:
        paths = self._paths.inner(node)
        self._inners.append(WorkflowFiles(inner, paths, self._python, adopting=self._adopting, outer=self))
        return self._declaration(node, paths.dag)

    def _expansion(self, node: Node, expansion: Expansion) -> str:
        return self._declaration(node, self._paths.inner(expansion.writer).dag)

    # What they share

    def _declaration(self, node: Node, source: str) -> str:
        key = id(node.settings.spec), id(node.settings.commands), source
        if key not in self._templates:
            commands = (
                node.settings.commands
                if isinstance(node.work, WorkFromFile)
                else _own_commands(node.settings)
            )
            self._templates[key] = node_template(node.settings.spec, source, commands)
        return node.name.join(self._templates[key])

    def _job(
        self, node: Node, source: str, variables: str, needs: Sequence[str], makes: Sequence[str]
    ) -> str:
        if environment := node.settings.environment:
            variables += f" assignments={vars_value(start_words(map('='.join, environment)))}"
        if conda := node.settings.conda:
            variables += f" conda={vars_value(start_words([conda]))}"
        appended = ""
        if node.outputs:
            words = start_words(local := _local(node.outputs))
            name = "escaped_outputs" if "\\" in words else "outputs"
            variables += f' {name}={vars_value(words)} when="ON_SUCCESS"'
            if name == "escaped_outputs" and (named := [*filter(quoting.fits_submit_file, local)]):
                pairs = (("dag_expected_outputs", quoting.submit_words(named)),)
                appended = f"VARS {node.name} APPEND {assignments(pairs)}\n"
        # It runs in a sandbox of its own, where no other node's download has its name.
        if any(map(is_url, node.inputs)):
            variables += ' sandbox="YES"'
        if needs and (listed := ", ".join(filter(is_listable, needs))):
            variables += f' needs="{listed}"'
        if makes and (listed := ", ".join(filter(is_listable, makes))):
            variables += f' makes="{listed}"'
        return f"{self._declaration(node, source)}VARS {node.name} {variables}\n{appended}"

    def _submit_file(self, kind: str, program: str, settings: NodeSettings, needs: str = "") -> str:
        if settings.conda:
            wrapper = self._copy("conda.bash")
            program, needs = f"/bin/bash --norc {wrapper} $(conda) {program}", f"{wrapper}, {needs}"
        if program not in self._sources:
            self._copy("start.sh")
            is_call = "true" if kind == "python" else "false"
            text = _SUBMIT_FILE.format(
                files=self._paths.files,
                logs=self._paths.logs,
                program=program,
                needs=needs,
                is_call=is_call,
                command=PLAIN_COMMANDS[kind],
            )
            self._sources[program] = self._named_by_content(kind, "sub", [text.encode()])
        return self._sources[program]

    def _copy(self, name: str) -> str:
        if name not in self._copies:
            self._copies[name] = path = f"{self._paths.files}/{name}"
            self._files[path] = [(_JOB / name).read_bytes()]
        return self._copies[name]

    def _named_by_content(self, kind: str, suffix: str, parts: Sequence[bytes]) -> str:
        digest = sha256()
        for part in parts:
            digest.update(part)
        self._files[path := f"{self._paths.files}/{kind}-{digest.hexdigest()[:12]}.{suffix}"] = parts
        return path


def write_folder(
    wiring: Wiring, paths: WorkflowPaths, python: str | None, folder: str, *, tidy: bool
) -> None:
    """With `tidy`, what earlier versions of the workflow have left there goes."""
    run_folder = RunFolder(os.path.join(folder, paths.dag))
    wiring.refuse_missing_inputs(wiring.folder, folder)
    writing = WorkflowFiles(wiring, paths, python, destination=folder)
    with explaining_folder_errors(folder):
        refuse_to_overwrite(run_folder.dag_file)
        if has_run := run_folder.has_run():
            refuse_if_held(run_folder)
        is_first = not os.path.exists(run_folder.dag_file)
        if is_first:
            keep_foreign_outputs(wiring, folder, paths)
        if not all(map(os.path.exists, (folder, wiring.folder))) or not os.path.samefile(
            folder, wiring.folder
        ):
            _copy_own_files(wiring, folder, _copy_if_absent if is_first else _copy)
        else:
            writing.name_sources()
        writing.save(folder)
        if tidy and not has_run:
            writing.remove_leftovers(folder)


def refuse_to_overwrite(dag_file: str) -> None:
    # Only its author can read a written DAG file, so a colleague's is known by the folder beside it.
    is_a_colleagues = not os.access(dag_file, os.R_OK) and os.path.isdir(
        f"{dag_file.removesuffix('.dag')}.files/logs"
    )
    if os.path.exists(dag_file) and not is_a_colleagues:
        with open(dag_file, "rb") as file:
            if file.readline(len(FIRST_LINE) + 1).rstrip() != FIRST_LINE.rstrip():
                message = f"{shown(dag_file)} exists, and was not written by a Python workflow"
                raise refusal(message, "Move it away, or give the workflow another name.")


def _copy_own_files(wiring: Wiring, folder: str, copy: Callable[[str, str], object]) -> None:
    """What the workflow reads by relative paths goes along, so that the written folder is complete."""
    for pattern in dict.fromkeys(wiring.own_files()):
        for path in () if pattern.startswith(("/", "..")) else matches(wiring.folder, pattern):
            source, target = os.path.normpath(os.path.join(wiring.folder, path)), os.path.join(folder, path)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if not os.path.isdir(source):
                copy(source, target)
            elif not folder.startswith(os.path.join(source, "")):
                shutil.copytree(source, target, copy_function=copy, dirs_exist_ok=True)


def _copy(source: str, target: str) -> None:
    """The copy of a file from a private folder is private."""
    if os.path.exists(target) and os.path.samefile(source, target):  # through a linked folder
        return
    status = os.stat(source)
    mode = status.st_mode & (mode_like([source], target) | 0o111)
    with open(source, "rb") as file, replacing(target, mode=mode, many_writers=True) as copy:
        shutil.copyfileobj(file, copy)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_if_absent(source: str, target: str) -> None:
    """Copy without replacing: on the first write, what the folder holds is not the workflow's."""
    if not os.path.exists(target):
        _copy(source, target)
    elif not filecmp.cmp(source, target):
        message = f"{shown(target)} exists, and is not the same as the input {shown(source)}"
        raise refusal(message, "Move it away, or write the workflow to another folder.")


def _is_plain_call(node: Node, call: Call) -> bool:
    has_files = node.inputs or node.outputs or call.function.nodes
    return not (has_files or call.pieces or node.settings.expands or node.settings.spec.noop)


def _interpreter(settings: NodeSettings, chosen: str | None) -> list[str]:
    if settings.conda:
        return ["python"]
    if chosen and not settings.expands:  # which needs dagman, and so the script's own
        return [chosen]
    if "container_image" in dict(settings.commands):
        return ["/bin/sh", "-c", _FINDS_PYTHON_IN_IMAGE, "sh", _THIS_VERSION]
    return ["--either", sys.executable, _THIS_VERSION]


def _own_commands(settings: NodeSettings) -> Pairs:
    off = any(
        name.lower() == "should_transfer_files" and value.upper() == "NO" for name, value in settings.commands
    )
    return (*_NO_TRANSFER, *settings.commands) if off else settings.commands


def _local(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not is_url(path)]


def _put(path: str, parts: Sequence[bytes]) -> None:
    """Whole or not at all, after a power cut too. A file that is right already keeps its time."""
    if os.access(path, os.R_OK) and os.path.getsize(path) == sum(map(len, parts)):
        with open(path, "rb") as old:
            if all(old.read(len(part)) == part for part in parts):
                return
    # Commands, variables and arguments come from the script's memory, which may have them from anywhere.
    is_private = path.endswith((".dag", ".pack", LIST_NAME))
    mode = PRIVATE if is_private else 0o777 if path.endswith("/start.sh") else 0o666
    replace_file(path, parts, durable=True, mode=mode)
