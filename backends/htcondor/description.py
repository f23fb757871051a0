"""From launches to the text that condor_submit reads.

Every command is passed on, with its macros expanded as on any other backend. Like launches share a cluster, which
costs the schedd one transaction: what differs between them stands in the rows of one `queue ... from`.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from dagman._backends.htcondor import mirror
from dagman.backend import Launch
from dagman.job import Job
from dagman.language.classad.spelling import string_in_ad_file
from dagman.language.classad.words import join_words
from dagman.language.submit.catalogue import ALIASES, treatment

RUN_ATTRIBUTE = "DagRunId"
TAG_ATTRIBUTE = "DagLaunch"
TAG_IN_NOTES = re.compile(r"^\s*dag launch ([\w.]+)", re.M)

_MOST_JOBS = 5000  # in one cluster: the schedd serves nobody else while it takes them
_COLUMN_BREAK = "\x1f"  # in a row that holds this, commas and blanks separate nothing
_BREAKS = re.compile(r"[\n\r\x1f]")
_MACRO_START = re.compile(r"(\$\$\()|\$(?=\w*\()")
# The jobs of a cluster inherit from its first what they do not set, and one command can set several attributes. So
# of HTCondor's own commands only these may differ, which set the same ones whatever their value.
_MAY_DIFFER = frozenset(
    (
        *("arguments", "environment", "input", "output", "error", "log", "initialdir", "priority"),
        *("transfer_input_files", "transfer_output_files", "transfer_output_remaps"),
        *("submit_event_notes", "submit_event_user_notes"),
    )
)
# condor_submit trims a path, and folds its line breaks and any slashes and backslashes that stand together.
_CHANGED_IN_A_PATH = re.compile(r"[\n\r]|[ \t]\Z|\\[\\/]|/\\")
_READS_JOB_ID = re.compile(r"\b(?:(?:Dag)?ProcId|ClusterId)\b", re.I)
_STRING_OR_PROC_ID = re.compile(r'("(?:\\.|[^"\\])*")|(?:(?<=\bMY\.)|(?<![\w.]))ProcId\b', re.I)
_MATCH_TIME_MACRO = re.compile(r"\$\$\((?:\[.*?\]|[^)]*)\)")
_EXPRESSION_PREFIXES = (
    *("my.", "require", "rank", "preferences", "request_", "retry_until", "on_exit_", "periodic_"),
    *("noop_job", "deferral_", "leave_in_queue"),
)
_LIMITS_OF_A_CLUSTER = frozenset(("max_materialize", "max_idle", "materialize_max_idle", "machine_count"))


class Submission(NamedTuple):
    launch: Launch
    commands: dict[str, str]


def commands_of(launch: Launch, defaults: Mapping[str, str]) -> dict[str, str]:
    """Its description, made independent of the folder and environment that condor_submit has."""
    job = launch.job
    written = {_canonical(name): job.commands[name] for name in job.commands} or _of_bare_job(job)
    commands = {
        "submit_event_notes": f"DAG Node: {launch.node}",
        "my.DAGNodeName": string_in_ad_file(launch.node),
        "my.DAGParentNodeNames": launch.history.get("DAGParentNodeNames", ""),
        # The pool would need a round of negotiation to give a child the slot that its parent has just left.
        "keep_claim_idle": "20" if launch.has_children else "",
        **{_canonical(name): text for name, text in defaults.items()},
        **written,
        "executable": job.executable,
        "initialdir": job.folder,
        # As with HTCondor's own getenv, a value with a line break is left out: it cannot be written.
        "environment": _words(f"{name}={text}" for name, text in job.environment.items() if "\n" not in text),
        "getenv": "",
        "submit_event_user_notes": f"dag launch {launch.tag} {written.get('submit_event_user_notes', '')}".rstrip(),
        f"my.{TAG_ATTRIBUTE}": f'"{launch.tag}"',
    }
    commands.pop("environment2", "")  # it is in `environment` now
    commands.pop("skip_if_dataflow", "")  # the manager has decided that this job runs
    if commands.pop("transfer_common_input_files", "") or job.transfer.common_inputs:
        # A pool before 25.14 would run the job without them.
        commands = {name: text for name, text in commands.items() if name.lower() != "my.commoninputfiles"}
        commands["transfer_input_files"] = ",".join(job.transfer.inputs)
    if job.transfer.mirrors_folder and written.get("should_transfer_files", "").upper() != "NO":
        listable = (name for name in job.transfer.inputs if "," not in name and not _BREAKS.search(name))
        commands |= {"transfer_input_files": ",".join(listable), "preserve_relative_paths": "true"}
    if commands.pop("shell", ""):  # older versions of condor_submit do not know it
        commands |= {"arguments": _words(job.arguments), "transfer_executable": "false"}
    if mirror.is_gathered(job):
        sent = job.executable if job.transfer.executable else ""
        commands |= {
            "executable": "/bin/sh",
            "transfer_executable": "false",
            "arguments": _words(mirror.shell_arguments(job, launch.tag)),
            "transfer_input_files": ",".join(filter(None, (sent, commands["transfer_input_files"]))),
            "transfer_output_files": ",".join((mirror.folder_for(launch.tag), *(job.transfer.outputs or ()))),
        }
    if "NumHolds" in launch.history:  # it has been released once already
        commands.pop("hold", "")
    return _with_own_process({name: text for name, text in commands.items() if text}, launch)


def _with_own_process(commands: dict[str, str], launch: Launch) -> dict[str, str]:
    """Has expressions read $(Process) for ProcId. HTCondor numbers the jobs anew when only some of a node's run
    again, and each job of a lone submit file is a node."""

    def renamed(expression: str) -> str:
        return _STRING_OR_PROC_ID.sub(lambda found: found[1] or "DagProcId", expression)

    changed: dict[str, str] = {}
    for name, text in commands.items():
        if "procid" in text.lower():
            is_expression = name.startswith(_EXPRESSION_PREFIXES)
            new = (
                renamed(text)
                if is_expression
                else _MATCH_TIME_MACRO.sub(lambda found: renamed(found[0]), text)
            )
            if new != text:
                changed |= {name: new, "my.DagProcId": launch.history.get("ProcId", str(launch.process))}
    return commands | changed


def why_unwritable(job: Job, own_folder: str) -> str | None:
    """A path that HTCondor would change names another folder, where the job would run or its events go unheard.
    `$$(` in a job's own folder may be meant."""
    for path in (own_folder, job.folder):
        if found := _CHANGED_IN_A_PATH.search(path) or re.search(r"\$\$\(", own_folder):
            return f"HTCondor cannot name the folder {path!r}, because of its {found[0]!r}. Rename it."
    return None


def clusters_of(submissions: Sequence[Submission]) -> list[list[Submission]]:
    """The groups that can be submitted together, the most urgent first."""
    sizes = Counter(submission.launch.cluster for submission in submissions)
    groups: dict[Hashable, list[Submission]] = {}
    for submission in sorted(submissions, key=lambda each: (each.launch.order, each.launch.process)):
        launch, commands = submission
        # A node that could tell the difference gets a cluster of its own, in which ProcId is $(Process).
        is_alone = (
            sizes[launch.cluster] > 1
            or not _LIMITS_OF_A_CLUSTER.isdisjoint(commands)
            or any(map(_READS_JOB_ID.search, commands.values()))
        )
        shape = frozenset((name, _must_agree(name, text)) for name, text in commands.items())
        variables = frozenset(launch.job.environment)  # a job would get those of its cluster's first, too
        groups.setdefault((launch.cluster if is_alone else None, shape, variables), []).append(submission)
    return [
        group[start : start + _MOST_JOBS]
        for group in groups.values()
        for start in range(0, len(group), _MOST_JOBS)
    ]


def text_of(cluster: Sequence[Submission], shared: Mapping[str, str]) -> str:
    first = cluster[0].commands
    differing = [name for name in first if any(each.commands[name] != first[name] for each in cluster)]
    differing.sort(key=lambda name: name != f"my.{TAG_ATTRIBUTE}")  # so that no row starts with "#" or ")"
    # condor_submit takes digits after an underscore for a count.
    columns = {name: f"dag{number}_column" for number, name in enumerate(differing)}
    lines = [
        f"{name} = $({columns[name]})" if name in columns else _assignment(name, text)
        for name, text in {**first, **shared}.items()
    ]
    if not columns:
        return "\n".join([*lines, "queue", ""])
    rows = [_COLUMN_BREAK.join(_literal(each.commands[name]) for name in columns) for each in cluster]
    return "\n".join([*lines, f"queue {','.join(columns.values())} from (", *rows, ")", ""])


def _canonical(name: str) -> str:
    if name.startswith("+") or name[:3].lower() == "my.":
        return f"my.{name[1:] if name[0] == '+' else name[3:]}"
    return ALIASES.get(name.lower(), (name.lower(),))[0]


def _of_bare_job(job: Job) -> dict[str, str]:
    """A job that was made in code has fields, and no lines."""
    resources, transfer = job.resources, job.transfer
    commands = {
        "universe": job.universe,
        "arguments": _words(job.arguments),
        "input": job.input,
        "output": job.output,
        "error": job.error,
        "log": job.log,
        "priority": job.priority,
        "request_cpus": resources.cpus,
        "request_memory": resources.memory_mib,
        "request_disk": resources.disk_kib,
        "request_gpus": resources.gpus,
        "container_image": job.container and job.container.image,
        "should_transfer_files": transfer.sandbox and "YES",
        "transfer_input_files": ",".join(transfer.inputs),
        "transfer_output_files": transfer.outputs is not None and (",".join(transfer.outputs) or '""'),
        **{f"my.{name}": text for name, text in job.attributes.items()},
    }
    return {name: str(value) for name, value in commands.items() if value}


def _words(words: Iterable[str]) -> str:
    text = join_words(list(words)).replace('"', '""')
    return text and f'"{text}"'


def _must_agree(name: str, text: str) -> Hashable:
    if _BREAKS.search(text) or (treatment(name.lower()) and name not in _MAY_DIFFER):
        return text
    # Each syntax of arguments has its own attribute, /dev/null turns a transfer off, and URLs add requirements.
    return text[0] == '"', text == "/dev/null", frozenset(re.findall(r"([\w+.-]+)://", text))


def _literal(text: str) -> str:
    """Keep condor_submit from expanding it again, and from joining the next line to it."""
    text = _MACRO_START.sub(lambda found: found[1] or "$(DOLLAR)", text)
    return f"{text}$(dag_nothing)" if text.endswith("\\") else text


def _assignment(name: str, text: str) -> str:
    if "\n" not in text:
        return f"{name} = {_literal(text)}"
    end = "end"
    while f"@{end}" in text:
        end += "x"
    return f"{name} @={end}\n{_literal(text)}\n@{end}"
