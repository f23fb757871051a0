"""Slurm's settings and commands."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dagman._backends.base.commands import Answer
from dagman._backends.batch.backend import BatchBackend
from dagman._backends.batch.dialect import (
    BatchRequest,
    BatchSubmission,
    ClusterFacts,
    CommandFailure,
    Dialect,
    QueueRow,
)
from dagman._backends.batch.settings import options_reader, read_name
from dagman._backends.batch.slurm import gpus, partitions, refusals, replies
from dagman.common.problems import Problem
from dagman.common.setting_places import overlay
from dagman.common.tables import Readers, required
from dagman.job import Job

_LEAST_MEMORY_MIB = 128  # the worker lives in the job's memory too
_OTHER_MEMORY = re.compile(r"--mem-per-[cg]")  # Slurm refuses these beside --mem
# dagman cannot follow a job if these are changed.
_RESERVED = (
    *("--array", "--chdir", "--clusters", "--error", "--help", "--input", "--open-mode", "--output"),
    *("--quiet", "--requeue", "--test-only", "--usage", "--version", "--wait", "--wrap"),
)
_RESERVED_LETTERS = re.compile(r"-[HOsv]*[aDehiMoQVW]")  # alone, or behind those that take no value


def _is_reserved(word: str) -> bool:
    """sbatch takes the beginning of an option's name for the option."""
    name = word.partition("=")[0]
    is_long = name.startswith("--") and any(option.startswith(name) for option in _RESERVED)
    return is_long or bool(_RESERVED_LETTERS.match(word))


_REQUESTS: Readers = {
    "partition": (read_name, "the name of a partition, as sinfo lists them"),
    "account": (read_name, "the name of an account"),
    "qos": (read_name, "the name of a QOS"),
    "gpu_type": (read_name, 'a type of GPU, such as "a100"'),
    "options": (
        options_reader(_is_reserved),
        'options of sbatch, such as "--constraint=avx2 --nice=10", other than ' + ", ".join(_RESERVED),
    ),
}
_OWN: Readers = {
    "cluster": (lambda value: required(read_name(value), "," not in str(value)), "the name of one cluster")
}
_SETTING_IN_COMPLAINT = {
    "account": r"(?i)invalid account",
    "qos": r"(?i)invalid qos",
    "partition": r"(?i)invalid partition|no partition specified",
    "time": r"(?i)time limit is invalid|MaxWall",
}
_STANDARD = {"batch_queue": "partition", "batch_project": "account", "batch_extra_submit_args": "options"}


class Slurm(Dialect):
    node = replies.NODE
    programs = ("sbatch", "squeue", "scancel", "scontrol")
    prefix, requests, standard_commands, own_settings = "slurm_", _REQUESTS, _STANDARD, _OWN
    dropped_variables = (
        r"(?!(SLURM_(CONF|CONF_SERVER|JWT)|SBATCH_(ACCOUNT|PARTITION|QOS))$)"
        r"(SLURMD?|SBATCH|SINFO|SQUEUE|SCANCEL|SCONTROL|SRUN|SALLOC)_"
    )
    unshared_options = (
        r"-[NnctGdb]|--(nodes|ntasks|cpus-per|mem(=|$|-per)|time|gres|gpus|tres|exclusive|begin|deadline|dependency|hold"
        r"|signal|mail|licenses|tmp)|-[HL]"
    )
    time_step = 60
    first_index = 0

    job_id_in = staticmethod(replies.job_id_in)
    failure_of = staticmethod(refusals.failure_of)
    state_of = staticmethod(replies.state_of)
    why_waiting = staticmethod(replies.why_waiting)
    lasting_trouble = staticmethod(replies.lasting_trouble)
    cause_of = staticmethod(replies.cause_of)

    def __init__(self, table: Mapping[str, Any], name: str) -> None:
        # Slurm's commands obey this variable, so it is the default. Naming it keeps all of them to one cluster.
        inherited = {"cluster": os.environ["SLURM_CLUSTERS"]} if os.environ.get("SLURM_CLUSTERS") else {}
        super().__init__(table if "login" in table else overlay(inherited, table), name)

    @property
    def cluster(self) -> str | None:
        return self.settings.own.get("cluster")

    def _command(self, program: str, *words: str) -> list[str]:
        return [program, *([f"--clusters={self.cluster}"] if self.cluster else []), *words]

    def cluster_command(self) -> list[str]:
        return self._command("scontrol", "show", "config")

    def cluster_in(self, answer: Answer) -> ClusterFacts | None:
        return replies.cluster_in(answer.output)

    def advice_on_unknown_cluster(self, answer: Answer) -> str | None:
        advice = f"Check cluster in [{self.settings.table}] of dagman.toml, and $SLURM_CLUSTERS."
        return advice if "is an invalid entry for" in answer.errors else None

    def request(self, job: Job, category: str | None) -> BatchRequest:
        asked = self.settings.asked(job, category)
        cpus, memory_mib, _, count = job.resources
        words = ["--nodes=1", f"--cpus-per-task={max(cpus, 1)}"]
        if memory_mib and self.settings.send_memory and not any(map(_OTHER_MEMORY.match, asked["options"])):
            words.append(f"--mem={max(memory_mib, _LEAST_MEMORY_MIB)}M")
        if seconds := self.time_limit(job, category):
            words.append(f"--time={seconds / 60:.0f}")
        of_shell = [] if self.settings.login else gpus.options_of_shell()
        further, needed = gpus.with_gpus([*of_shell, *asked["options"]], count, asked.get("gpu_type"))
        queue = tuple(f"--{key}={asked[key]}" for key in ("partition", "account", "qos") if key in asked)
        return BatchRequest(queue, (*words, *further), needed)

    def allows_arrays(self, folder: str) -> bool:
        """A backslash anywhere in --output turns its patterns off."""
        return "\\" not in folder

    def submit_command(self, submission: BatchSubmission) -> list[str]:
        request, script, stem, indexes, is_array, label, avoided = submission
        special = "%" if self.allows_arrays(stem) else "\\"
        # Of two options the later wins: the user's follow our defaults, and precede what we rely on.
        return self._command(
            *("sbatch", f"--job-name={label}", *([f"--exclude={','.join(avoided)}"] if avoided else [])),
            *(*request.queue, *request.rest),
            *("--open-mode=append", "--parsable", "--no-requeue", f"--chdir={os.path.dirname(script)}"),
            f"--output={stem.replace(special, 2 * special)}.{'%a' if is_array else 0}.log",
            *([f"--array={indexes[0]}-{indexes[-1]}"] if is_array else []),
            script,
        )

    def advice_on_refusal(self, complaint: str, words: Sequence[str]) -> str:
        names, where = (
            {word.partition("=")[0] for word in words},
            f"in [{self.settings.table}] of dagman.toml",
        )
        if "--array" in names and refusals.ARRAYS.search(complaint):
            return f"If this site forbids job arrays, set arrays = false {where}."
        if "--mem" in names and re.search(r"(?i)\bmem|[a-z]Mem", complaint):
            return (
                f"Check request_memory. If this site forbids memory options, set send_memory = false {where}."
            )
        for key, sign in _SETTING_IN_COMPLAINT.items():
            if re.search(sign, complaint):
                return f"Check slurm_{key}, or {key} {where}."
        return super().advice_on_refusal(complaint, words)

    def trial_command(self, request: BatchRequest) -> list[str]:
        return self._command("sbatch", *request.queue, *request.rest, "--test-only", "--wrap=true")

    def limits_commands(self) -> list[list[str]]:
        return [
            self._command("sinfo", "--all", "--exact", "--noheader", "-o", partitions.ROW_FORMAT),
            self._command("scontrol", "--all", "--oneliner", "show", "partition"),
            self.cluster_command(),
        ]

    def problem_of_trial(
        self, request: BatchRequest, trial: Answer, limits: Sequence[Answer]
    ) -> Problem | None:
        nodes, settings, config = (answer.output for answer in limits)
        known = partitions.Partitions(nodes, partitions.memory_limits(settings, config), self.settings.table)
        if not (refusal := super().problem_of_trial(request, trial, limits)):
            return known.endless_wait(request, trial.errors + trial.output)
        return known.explained(refusal, request)

    def queue_command(self, user_id: int, user_name: str) -> list[str]:
        """A federation's joint list silently lacks the jobs of any cluster that does not answer, even this one.
        The local list has them all, and shows as REVOKED those that another cluster has taken."""
        everything = ("--states=all", "--all", "--local", "--array", "--noheader")
        return self._command("squeue", f"--user={user_id}", *everything, "-o", replies.ROW_FORMAT)

    def rows_in(self, answer: Answer) -> list[QueueRow] | None:
        # A site's script around squeue can lose its exit code, and an empty queue would mean that all is lost.
        rows = replies.rows_in(answer.output)
        is_down = not rows and refusals.failure_of(answer) is CommandFailure.OUTAGE
        has_failed = answer.code or is_down or "slurm_load_jobs error" in answer.errors + answer.output
        return None if has_failed else rows

    def trouble_of_all(self, rows: Sequence[QueueRow]) -> str | None:
        advice = "It asks for more than you may use at once in its QOS."
        return advice if replies.breaks_limit_alone(rows) else None

    def advice_on_time(self, job: Job, category: str | None) -> str:
        place = self.settings.place_of_option(r"--time(=|$)|-t", job, category)
        return f"Raise --time in {place}." if place else super().advice_on_time(job, category)

    def advice_on_memory(self, job: Job, category: str | None) -> str | None:
        if place := self.settings.place_of_option(r"--mem(=|$|-per-)", job, category):
            return f"Raise the memory option in {place}."
        if not self.settings.send_memory:
            return "As send_memory is false, raise request_cpus, or choose a partition with more memory."
        return None

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return self._command("scancel", "--quiet", *_folded(ids))

    def signal_command(self, ids: Sequence[str]) -> list[str]:
        return self._command("scancel", "--quiet", "--batch", "--signal=TERM", *_folded(ids))


class SlurmBackend(BatchBackend):
    dialect = Slurm


def _folded(ids: Sequence[str]) -> list[str]:
    """The tasks of an array as one word, which is one request to the controller."""
    tasks: dict[str, list[str]] = {}
    for job, _, task in (each.partition("_") for each in ids):
        tasks.setdefault(job, []).append(task)
    return [f"{job}_[{','.join(each)}]" if all(each) else job for job, each in tasks.items()]
