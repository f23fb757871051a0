"""What a node's lines and files say that it does: its parameters, and the files that it names."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from dagman.engine.state.dag import DagState
from dagman.graph.spec import Inline, Kind, NodeSpec
from dagman.job import Job
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.clashes import declared_results
from dagman.language.submit.parts.draft import SubmitCommands
from dagman.language.submit.parts.tracking import file_names
from dagman.loading.dags import node_folder
from dagman.results.files.remote import RemoteFiles, key_for_plug_in
from dagman.results.files.stamps import Stamper
from dagman.results.programs.command_words import CommandWords
from dagman.results.programs.search_path import SearchPaths
from dagman.results.records.record import LOT, Stamp, digest_of
from dagman.results.records.salts import NO_SALT, Salt, Salts, includes_program

# What a description can read beyond its own text and the node's lines. The output of a program that it includes
# is not among it: that may be the date, or there for what it does.
_READS_MORE = re.compile(
    r"\$ENV|dag_parent_names|\$read_from_file|^[ \t]*(?:include\b|queue\b.*\b(?:matching|from)\b(?![ \t]*\())",
    re.I | re.M,
)
_QUEUES_FROM_PROGRAM = re.compile(r"^[ \t]*queue\b.*\|[ \t\r]*$", re.I | re.M)
_PROGRAM_LINE = re.compile(
    r"^[ \t]*(?:queue\b.*?\bfrom\b(.*)\||include[ \t]*:(.*)\||include\b[^:\n]*\bcommand[ \t]*:(.*?))[ \t\r]*$",
    re.I | re.M,
)
_ASSIGNMENT = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", re.M)
_MACRO = re.compile(r"\$\((\w+)\)")
_MOST_NESTED_MACROS = 3
_MATCHES_FILES = re.compile(r"^[ \t]*queue\b.*\bmatching\b", re.I | re.M)
_LOCAL_URL = re.compile(r"file://(?:localhost)?(?=/)", re.I)
_PLAIN_VARIABLES = re.compile(r'"([^\'"$]*)"')
_ENVIRONMENT_COMMANDS = ("environment", "env", "getenv", "get_env")


@dataclass(slots=True)
class NodeWork:
    """Files go by their keys."""

    parameters: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, bool] = field(default_factory=dict)
    updated: list[str] = field(default_factory=list)  # declared as input and as output
    possible_inputs: list[str] = field(default_factory=list)
    outputs: dict[str, bool] = field(default_factory=dict)  # with whether each has to be there
    programs: list[str] = field(default_factory=list)  # the files that are known to be such
    commands: list[CommandWords] = field(default_factory=list)  # any word of these may name another
    written: list[str] = field(default_factory=list)  # its streams, and what it removes
    # The inputs that a sandbox may bring back, with their inodes.
    returning: dict[str, int] = field(default_factory=dict)
    stdout: list[str] = field(default_factory=list)
    is_in_container: bool = False
    salt: Salt = NO_SALT

    @property
    def runs_python_code(self) -> bool:
        """Other than a script."""
        for words in self.commands:  # noqa: SIM110 - any() takes four times as long, for each job
            if words.modules or words.python_code:
                return True
        return False

    @property
    def spelled_parameters(self) -> str:
        return " ".join([f"{name}={digest}" for name, digest in self.parameters.items()])


class WorkReader:
    def __init__(
        self, stamper: Stamper, remote: RemoteFiles, salts: Salts, job_commands: Mapping[str, str]
    ) -> None:
        self._stamper, self._remote, self._salts = stamper, remote, salts
        self.search_paths = SearchPaths()
        self._job_commands = sorted(job_commands.items())
        self._shared_lines: dict[tuple[int, int], tuple[NodeSpec, str]] = {}  # by the ids of DAG and spec

    def lines(self, dag: DagState, node: int) -> tuple[str, bool]:
        """A digest of all that the DAG says of the node's work, and whether that reads more than its text."""
        spec, source = dag.specs[node], dag.graph.sources[node]
        if (shared := self._shared_lines.get((dag.id, id(spec)))) is None:
            settings = dag.settings.append_vars, sorted(dag.settings.inherited.items()), self._job_commands
            own = spec.kind.value, spec.noop, self._stamper.key(node_folder(dag, node)), _scripts(spec)
            digest = digest_of((own, settings, sorted(dag.dag.env_set.items())))
            shared = spec, digest + self._salts.of_dag(dag).secret.hex()
            self._shared_lines[dag.id, id(spec)] = shared
        text = f"{shared[1]} {source if type(source) is str else source[0]} {dag.graph.variable_lines(node)}"
        is_inline = type(source) is not str
        return digest_of(text), ("$" in text or is_inline) and reads_more(text)

    def description(self, dag: DagState, node: int) -> str | None:
        """The key of its submit, Stork or DAG file."""
        source = dag.graph.sources[node]
        if isinstance(source, Inline) or dag.specs[node].noop:
            return None
        return self._stamper.key(source, node_folder(dag, node))

    def named_by_programs(self, dag: DagState, node: int, text: str) -> list[str]:
        """The words of the commands in its description, as in `queue x from cat list |`. The files among them
        are inputs. Only plain macros are filled in."""
        if not (lines := _program_lines(text)):
            return []
        variables = ((name, value) for name, value, _ in dag.graph.variables(node))
        assigned = (("job", dag.graph.names[node]), *_ASSIGNMENT.findall(text), *variables)
        macros, folder = {name.lower(): value for name, value in assigned}, node_folder(dag, node)
        line = "\n".join(lines)
        for _ in range(_MOST_NESTED_MACROS):
            line = _MACRO.sub(lambda found: macros.get(found[1].lower(), found[0]), line)
        return [self._stamper.key(word, folder) for word in CommandWords((line,), folder, {}).named]

    def text_of(self, key: str, stamp: Stamp) -> str:
        return _text_of(self._stamper.path(key), stamp)

    def work(self, dag: DagState, node: int, jobs: Sequence[Job], salt: Salt | None = None) -> NodeWork:
        """With no `jobs`, only its scripts are known. Raises `InvalidInput` for a fault in a DATA node's file.
        `salt` is that of a record to compare with."""
        work, spec = NodeWork(salt=salt or self._salt_for(dag, node, jobs)), dag.specs[node]
        if spec.noop:
            work.parameters["noop"] = "1"
        elif spec.kind is Kind.SUBDAG:
            work.parameters["sub-DAG"] = "1"
            self._add_declared_by_variables(work, dag, node)
        elif jobs and jobs[0].data:
            self._add_transfers(work, jobs[0])
        elif jobs:
            self._add_jobs(work, jobs, dag.dag.env_set)
        if spec.pre or spec.post:
            work.parameters["scripts"] = digest_of((_scripts(spec), sorted(dag.dag.env_set.items())))
            folder = node_folder(dag, node)
            for script in filter(None, (spec.pre, spec.post)):
                work.programs.append(self._stamper.key(script.program, folder))
                work.commands.append(
                    CommandWords((script.program, *script.arguments), folder, dag.dag.env_set)
                )
        if work.outputs:
            for key in work.inputs.keys() & work.outputs:
                del work.inputs[key]
                work.updated.append(key)
                work.returning.pop(key, None)
        if work.inputs:
            work.parameters["inputs"] = digest_of(sorted(work.inputs))
        if secret := work.salt.secret:
            for name in work.parameters.keys() - {"noop", "sub-DAG"}:
                work.parameters[name] = digest_of((secret, work.parameters[name]))
        return work

    def _salt_for(self, dag: DagState, node: int, jobs: Sequence[Job]) -> Salt:
        files: Iterable[str] = ()
        if jobs and jobs[0].data:
            files = [jobs[0].data.path]
        elif jobs and isinstance(jobs[0].commands, SubmitCommands):
            files = jobs[0].commands.files
        return self._salts.of_node(dag, node, files)

    def _key(self, work: NodeWork, name: str, folder: str) -> str:
        if "://" in name:
            if not (local := _LOCAL_URL.match(name)):
                return self._remote.key(name, work.salt.secret)
            name = name[local.end() :]
        return self._stamper.key(name, folder)

    def _keys(self, work: NodeWork, names: Iterable[str], folder: str) -> dict[str, bool]:
        """A name with $$() is not known before its job has a machine."""
        return {self._key(work, name, folder): True for name in names if name and "$$(" not in name}

    def _add_declared_by_variables(self, work: NodeWork, dag: DagState, node: int) -> None:
        """A sub-DAG has no submit file, so it declares its files in VARS."""
        for name, value, _ in dag.graph.variables(node):
            if name.lower() in ("dag_inputs", "dag_outputs"):
                with suppress(BadValue):
                    keys = self._keys(work, file_names(value), node_folder(dag, node))
                    (work.inputs if name.lower() == "dag_inputs" else work.outputs).update(keys)

    def _add_transfers(self, work: NodeWork, job: Job) -> None:
        data = self._remote.transfers.work_of(job)
        work.inputs = self._keys(work, data.sources, job.folder) | {LOT + lot: True for lot in data.lots_used}
        work.outputs = self._keys(work, data.destinations, job.folder) | {
            LOT + lot: True for lot in data.lots_reserved
        }
        work.written = [
            *self._keys(work, data.removed, job.folder),
            *(LOT + lot for lot in data.lots_released),
        ]
        ends = [
            [self._key(work, name, job.folder) for name in names]
            for names in (data.sources, data.destinations)
        ]
        work.parameters["request"] = digest_of((data.settings, ends, work.written))

    def _add_jobs(self, work: NodeWork, jobs: Sequence[Job], env_set: Mapping[str, str]) -> None:
        key = self._stamper.key
        commands: list[object] = []
        stated: dict[str, str] = {}
        environments, variables = [], []
        for job in jobs:
            folder, tracking = job.folder, job.tracking
            if tracking.inputs:
                work.inputs |= self._keys(work, tracking.inputs, folder)
            if tracking.possible_inputs:
                work.possible_inputs += self._keys(work, tracking.possible_inputs, folder)
            if tracking.outputs:
                work.outputs |= dict.fromkeys(self._keys(work, tracking.outputs, folder), False)
            if job.supervision.expected_outputs:
                work.outputs |= self._keys(work, job.supervision.expected_outputs, folder)
            if tracking.programs:
                work.programs += self._keys(work, tracking.programs, folder)
            stdout = job.output and self._key(work, job.output, folder)
            if stdout or job.error or job.log:
                work.written += [
                    self._key(work, path, folder) for path in (job.output, job.error, job.log) if path
                ]
                work.stdout += [stdout] if stdout else ()
            image = job.container and job.container.image
            if image and image[0] == "/":
                work.programs.append(image := key(image))
            if job.transfer.plugins:
                self._add_fetched_by_plug_ins(work, job)
            if tracking.parameters or tracking.command:
                stated |= tracking.parameters
                commands += [tracking.command] if tracking.command else []
                self._add_command(work, (tracking.command,), job)
                continue
            if job.input or job.transfer.inputs:
                work.inputs |= self._keys(
                    work, _checkable((job.input or "", *job.transfer.inputs), job), folder
                )
            if job.transfer.sandbox and job.transfer.outputs is None:
                beside = self._keys(work, (name for name in job.transfer.inputs if "/" not in name), folder)
                work.returning |= {each: self._stamper.inode(each) for each in beside}
            if job.transfer.outputs:
                work.outputs |= self._keys(work, _checkable(declared_results(job), job), folder)
            executable = job.executable
            if executable[:1] == "/":
                work.programs.append(executable := key(executable))
            self._add_command(work, (job.executable, *job.arguments), job)
            stdin = job.input and self._key(work, job.input, folder)
            commands.append(
                (executable, job.arguments, key(folder), stdin, stdout, image, job.transfer.remaps)
            )
            if job.transfer.plugins:
                commands.append((job.transfer.plugins, job.transfer.destination))
            if job.environment:
                lines = [_in_order(job.commands.get(name)) for name in _ENVIRONMENT_COMMANDS]
                lines += filter(None, map(job.commands.get, ("environment2", "my.environment")))
                environments.append((lines, [pair for pair in env_set.items() if pair[0] in job.environment]))
            if job.attributes and isinstance(job.commands, SubmitCommands):
                variables += job.commands.attributes_from_variables()
        for name, values in (("command", commands), ("environment", environments), ("variables", variables)):
            if values:
                work.parameters[name] = digest_of(values)
        work.parameters |= stated

    def _add_fetched_by_plug_ins(self, work: NodeWork, job: Job) -> None:
        """Some plug-ins unpack or convert a local file, as in `tar://data.tar`. A change of that one is sure."""
        names = (job.input or "", *job.transfer.inputs)
        for url in sorted({*names}.difference(_checkable(names, job))):
            work.inputs[key_for_plug_in(url, work.salt.secret)] = True
            if os.path.isfile(path := os.path.join(job.folder, url.partition("://")[2])):
                work.possible_inputs.append(self._stamper.key(path))

    def _add_command(self, work: NodeWork, line: Sequence[str], job: Job) -> None:
        """A container has programs of its own."""
        work.commands.append(words := CommandWords(line, job.folder, job.environment))
        if job.container:
            work.is_in_container = True
        elif search_path := words.search_path():
            work.programs += map(self._stamper.key, self.search_paths.programs(words, search_path))


def _checkable(names: Sequence[str], job: Job) -> Sequence[str]:
    """All but the URLs of the job's own transfer plug-ins."""
    if not job.transfer.plugins:
        return names
    schemes = tuple(f"{scheme}://" for scheme, _ in job.transfer.plugins)
    return [name for name in names if not name.lower().startswith(schemes)]


@lru_cache(maxsize=256)
def _in_order(line: str | None) -> str | None:
    """The order of plain variables does not count, unless one is set twice."""
    if not (line and (found := _PLAIN_VARIABLES.fullmatch(line))):
        return line
    return '"{}"'.format(" ".join(sorted(found[1].split(), key=lambda pair: pair.partition("=")[0])))


def _scripts(spec: NodeSpec) -> list[object]:
    return [script and script[:2] for script in (spec.pre, spec.post)]


@lru_cache(maxsize=256)
def reads_more(text: str) -> bool:
    return bool(_READS_MORE.search(text)) and not includes_program(text)


@lru_cache(maxsize=256)
def _program_lines(text: str) -> tuple[str, ...]:
    return tuple("".join(groups).strip() for groups in _PROGRAM_LINE.findall(text))


def matches_files(text: str) -> bool:
    """Whether its `queue` line lists a folder, or runs a program that may."""
    return bool(_MATCHES_FILES.search(text)) or is_listed_by_program(text)


@lru_cache(maxsize=256)
def is_listed_by_program(text: str) -> bool:
    """Whether only a program can tell its jobs, and no other would run with that one."""
    return bool(_QUEUES_FROM_PROGRAM.search(text)) and not includes_program(text)


@lru_cache(maxsize=256)
def _text_of(path: str, _stamp: Stamp) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
