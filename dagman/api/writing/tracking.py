"""What each node's result depends on, as the submit commands that `dagman.results` reads."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from hashlib import blake2b
from itertools import filterfalse

from dagman.api import quoting
from dagman.api.building.wiring import Wiring
from dagman.api.functions.calls import Call
from dagman.api.functions.fingerprint import digest_of_plain
from dagman.api.functions.top_level import digest_of_top_level
from dagman.api.nodes import Expansion, Node, NodeSettings, StorkWork, WorkFromFile
from dagman.api.writing.paths import WorkflowPaths
from dagman.api.writing.statements import assignments
from dagman.common.paths import is_url
from dagman.graph.spec import Kind
from dagman.language.submit.catalogue import treatment
from dagman.language.submit.parts.tracking import PASSES_VALUES_ON

# What the submit files state for the commonest nodes, which so need no line of their own.
PLAIN_COMMANDS = {"shell": "$(line)", "program": "exec $(words)", "python": ""}
# Submit commands that begin so say where and how patiently work is done, and not what comes of it.
_PLACING = (
    *("request", "retry_request_", "batch_", "periodic_", "accounting_", "allowed_", "requirements", "rank"),
    *("dag_backend", "max_retr", "priority", "concurrency_", "gpus_", "require_gpus", "nice_user", "notif"),
    *("max_materialize", "max_idle"),
)
# Stored results that name no version are of 3.11.
_THIS_PYTHON = "{}_{}".format(*sys.version_info) if sys.version_info >= (3, 12) else ""
_UNWRITABLE = re.compile(r"[\0\n\r]|\$(?=\$\()")
_is_plain_name = re.compile(r"[\w./+=@%-]+", re.ASCII).fullmatch


class TrackingLines:
    def __init__(self, wiring: Wiring, paths: WorkflowPaths, adopting: bool) -> None:
        """When `adopting`, a call can count as done without its value, unless another node needs that."""
        self._wiring, self._paths, self._adopting = wiring, paths, adopting
        self._settings: dict[int, str] = {}  # digests, by id
        self._clashing: set[str] = set()
        self._around_arguments: dict[object, list[str]] = {}  # by what calls have in common

    def repeat_expansions(self, names: Iterable[str]) -> None:
        """Their files have come to clash with another node's. Their jobs run again, and refuse if that is still so."""
        self._clashing = {f"{name}.expand" for name in names}

    def of(self, node: Node) -> str:
        """A VARS line, or nothing. A transfer's request tells all that it reads and makes."""
        work = node.work
        if isinstance(work, StorkWork):
            stated = {}
        elif isinstance(work, Call | str | list):
            stated = self._of_wrapped(node, work)
        elif isinstance(work, WorkFromFile) and node.settings.spec.kind is not Kind.SUBDAG:
            stated = self._of_submit_file(node)
        else:
            stated = self._of_subdag(node)
        if node.settings.expands or getattr(node, "passes_values_on", False):
            stated[PASSES_VALUES_ON] = "1"
        if node.temporary:
            stated["dag_temporary_files"] = self._temporary_files(node)
        pairs = tuple([pair for pair in stated.items() if pair[1]])
        return f"VARS {node.name} APPEND {assignments(pairs)}\n" if pairs else ""

    def of_plain_call(self, node: Node, call: Call, value_file: str) -> str:
        """As `of`, but quicker, for a call that is given only numbers and short texts, and declares no files."""
        if self._adopting or call.function.paths or not _is_plain_name(value_file):
            return self.of(node)
        arguments = f" arguments={_digest_of_arguments(call)}"
        if (key := (id(call.function), id(node.settings), call.arithmetic)) not in self._around_arguments:
            self._around_arguments[key] = self._of_wrapped(node, call)["dag_parameters"].split(arguments)
        parameters = arguments.join(self._around_arguments[key])
        return f'VARS {node.name} APPEND dag_parameters="{parameters}" dag_value_file="{value_file}"\n'

    def _of_wrapped(self, node: Node, work: Call | str | list[str]) -> dict[str, str]:
        """For work that runs behind start.sh, whose words and files must not count."""
        stated, inputs = {}, [*node.inputs]
        parameters = {"settings": self._digest_of_settings(node.settings)}
        how, value_file = self._paths.value(node)
        # The others are among dag_expected_outputs.
        needs_escapes = "\\" in quoting.start_words(node.outputs)
        outputs = [path for path in node.outputs if needs_escapes or is_url(path)]
        # The writer of an expansion declares only its DAG file, so that the nodes in that may stay done.
        has_own_value = how == "pickle" and not (self._adopting or node.settings.expands)
        if has_own_value or (how != "constant" and node in self._wiring.read_nodes):
            if how == "pickle":
                stated["dag_value_file"] = _names([value_file])
            else:
                outputs.append(value_file)
        if isinstance(work, Call):
            parameters |= _parameters_of(work, node.settings)
            if node.name in self._clashing:
                parameters["neighbours"] = "1"
            # A transfer's value is the file that it made.
            inputs += filter(None, (self._paths.value(each)[1] for each in dict.fromkeys(work.nodes)))
            given = filter(self._may_be_input, (path for _, piece in work.pieces for path in piece.paths))
            # A folder among a function's globals is mostly a root of paths, and not something that it reads.
            stated["dag_possible_inputs"] = _patterns(
                [*given, *filterfalse(self._is_folder, work.function.paths)]
            )
        elif (setting := _variables_read(work, node.settings)) or not (
            quoting.is_plain_line(work) if isinstance(work, str) else quoting.plain_words(work)
        ):
            line = setting + (work if isinstance(work, str) else f"exec {shlex.join(work)}")
            stated["dag_command"] = quoting.literal(_UNWRITABLE.sub(" ", line).strip())
            parameters["command"] = _short(digest_of_plain(work))
        spelled = " ".join([f"{name}={digest}" for name, digest in parameters.items() if digest])
        return {
            "dag_parameters": spelled,
            "dag_inputs": _patterns(inputs),
            "dag_outputs": _names(outputs),
            **stated,
        }

    def _of_submit_file(self, node: Node) -> dict[str, str]:
        if not (node.inputs or node.outputs):
            return {}
        start = os.path.normpath(os.path.join(self._wiring.folder, node.settings.spec.folder))
        job = self._wiring.sample_job(node)
        runs_in_node_folder = job is not None and job.folder == start
        inputs, outputs = (
            self._from(start if runs_in_node_folder else None, each) for each in (node.inputs, node.outputs)
        )
        # The file's own lists go on counting.
        return {
            "dag_inputs": (inputs and f"$(dag_inputs) {_patterns(inputs)}") or "",
            "dag_outputs": (outputs and f"$(dag_outputs) {_names(outputs)}") or "",
        }

    def _temporary_files(self, node: Node) -> str:
        if not isinstance(node.work, WorkFromFile):
            return _names(node.temporary)
        return f"$(dag_temporary_files) {_names(self._from(None, node.temporary))}"

    def _of_subdag(self, node: Node) -> dict[str, str]:
        """Only what was declared for it as a whole. The nodes inside answer for their own files."""
        inner = node.work.nodes if isinstance(node.work, Wiring) else ()
        of_inner = {path for each in inner for path in (*each.inputs, *each.outputs)}
        start = os.path.normpath(os.path.join(self._wiring.folder, node.settings.spec.folder))
        inputs, outputs = (
            self._from(start, [path for path in each if path not in of_inner])
            for each in (node.inputs, node.outputs)
        )
        if isinstance(node.work, Expansion):
            outputs.append(self._paths.value(node)[1])
        return {"dag_inputs": _patterns(inputs), "dag_outputs": _names(outputs)}

    def _from(self, start: str | None, paths: Iterable[str]) -> list[str]:
        """As seen from the folder `start`, or from anywhere."""
        folder = self._wiring.folder
        if start == folder:
            return list(paths)
        return [path if is_url(path) else os.path.normpath(os.path.join(folder, path)) for path in paths]

    def _may_be_input(self, path: str) -> bool:
        """The workflow's folder, and each above it, changes with every run."""
        whole = os.path.normpath(os.path.join(self._wiring.folder, path))
        return not os.path.join(self._wiring.folder, "").startswith(os.path.join(whole, ""))

    def _is_folder(self, path: str) -> bool:
        return os.path.isdir(os.path.join(self._wiring.folder, path))

    def _digest_of_settings(self, settings: NodeSettings) -> str:
        if id(settings) not in self._settings:
            commands = sorted(pair for pair in settings.commands if not _only_places(pair[0].lower()))
            counted = tuple(sorted(settings.environment)), commands, settings.conda
            self._settings[id(settings)] = _short(digest_of_plain(counted)) if any(counted) else ""
        return self._settings[id(settings)]


def _only_places(name: str) -> bool:
    """A name that is no submit command is a variable, which counts whatever it is called."""
    return name.startswith(_PLACING) and treatment(name) is not None


def _parameters_of(call: Call, settings: NodeSettings) -> dict[str, str]:
    pieces = [call.function, *(piece for _, piece in call.pieces)]
    modules = {name: source for piece in pieces for name, source in piece.modules.items()}
    effects = sorted(filter(None, (digest_of_top_level(source.text) for source in modules.values())))
    given = dict(settings.environment)
    variables = [
        pair for pair in sorted(call.variables.items()) if pair[1] is not None and pair[0] not in given
    ]
    return {
        "function": _short(call.function.digest),
        "arguments": _digest_of_arguments(call),
        # A stored value may hold byte code, which no other version can run.
        "Python": _THIS_PYTHON if any(piece.texts for piece in pieces) else "",
        "modules": _short(b"".join(effects)) if effects else "",
        "variables": _short(digest_of_plain(variables)) if variables else "",
        "arithmetic": _short(digest_of_plain(call.arithmetic)) if call.arithmetic else "",
    }


def _digest_of_arguments(call: Call) -> str:
    return _short(digest_of_plain((call.digest, [(slot, piece.digest) for slot, piece in call.pieces])))


def _short(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()


def _patterns(paths: Iterable[str]) -> str:
    """A character that a submit file cannot hold becomes a `*`, which still finds the file."""
    return _list([_UNWRITABLE.sub("*", path) for path in paths])


def _names(paths: Iterable[str]) -> str:
    return _list([path for path in paths if not _UNWRITABLE.search(path)])


def _list(paths: list[str]) -> str:
    return " ".join(paths) if all(map(_is_plain_name, paths)) else quoting.submit_words(paths)


def _variables_read(work: str | list[str], settings: NodeSettings) -> str:
    """Those of `env=` through which a command finds files, as a shell would set them."""
    conda = [("PATH", f"{settings.conda}/bin")] if settings.conda else []
    return "".join(
        f"{name}={shlex.quote(value)} "
        for name, value in (*settings.environment, *conda)
        if name in ("PATH", "PYTHONPATH")
        or (isinstance(work, str) and (f"${name}" in work or f"${{{name}" in work))
    )
