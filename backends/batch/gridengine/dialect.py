"""Grid Engine's settings and commands, and what they print.

It forgets a job as the job ends, and writes nothing to its log. What tells why it ended one is the warning signal
that `-notify` asks for. Without that it would kill the worker, and leave the program's process group running."""

import math
import os
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from dagman._backends.base.commands import Answer
from dagman._backends.batch.backend import BatchBackend
from dagman._backends.batch.dialect import (
    BatchRequest,
    BatchSubmission,
    ClusterFacts,
    CommandFailure,
    Dialect,
    Inquiry,
    QueueRow,
    QueueState,
)
from dagman._backends.batch.gridengine.suitable_queues import why_no_queue_suits
from dagman._backends.batch.settings import options_reader, read_name
from dagman._backends.worker.batch.node import EndCause, NodeConventions
from dagman.common.problems import printable
from dagman.common.tables import Reader, Readers, required
from dagman.job import Job

_LEAST_MEMORY_MIB = 128  # the worker lives in the job's memory too
# dagman cannot follow a job if these are changed. h_rt is set by `time`.
_RESERVED = (
    *("-@", "-b", "-C", "-clear", "-cwd", "-e", "-help", "-i", "-j", "-N", "-o", "-r", "-S", "-sync", "-t"),
    *("-verify", "-wd"),
)
_TIME_LIMIT = re.compile(r"\b[hs]_rt=")
_FAILURES = {
    CommandFailure.OUTAGE: r"commlib error|unable to (send message to|contact) qmaster"
    r"|failed (sending|receiving) gdi request",
    CommandFailure.QUEUE_LIMIT: r"jobs are allowed per user|with more than \d+ tasks",
    CommandFailure.FULL: r"jobs are allowed per cluster",
    # A site's script for checking jobs (JSV), the master's disk, MUNGE, and a limit on requests for each second.
    CommandFailure.TROUBLE: r"no response from JSV|send data to JSV|JSV (is not ready|temporarily rejected)"
    r"|rejected cause it (can't|couldn't) be written|failed to munge|request limit .* exceeded",
    CommandFailure.FINAL: r"Unable to run job|^qsub: |^ERROR!|invalid option",
}

_RESOURCE: Reader = (
    lambda value: required(value, isinstance(value, str) and bool(re.fullmatch(r"[\w.-]+", value))),
    'the name of a resource, as "qconf -sc" lists them',
)
_REQUESTS: Readers = {
    "queue": (read_name, 'the name of a queue, as "qconf -sql" lists them'),
    "project": (read_name, "the name of a project"),
    "parallel_environment": (read_name, 'the name of a parallel environment, as "qconf -spl" lists them'),
    "options": (
        options_reader(lambda word: word in _RESERVED or bool(_TIME_LIMIT.search(word))),
        f'options of qsub, such as "-l arch=lx-amd64", other than {", ".join(_RESERVED)}, and h_rt or s_rt (set time)',
    ),
}
_OWN: Readers = {
    "memory_resource": _RESOURCE,
    "gpu_resource": _RESOURCE,
    "wait_for_queue": (lambda value: required(value, isinstance(value, bool)), "true or false"),
}
_STANDARD = {"batch_queue": "queue", "batch_project": "project", "batch_extra_submit_args": "options"}


class GridEngine(Dialect):
    node = NodeConventions(
        system="Grid Engine",
        id_variable="JOB_ID",
        index_variable="SGE_TASK_ID",
        passed_on=r"(JOB_ID|NSLOTS|NHOSTS|PE_HOSTFILE|QUEUE)$|SGE_(ROOT|CELL|QMASTER_PORT|EXECD_PORT|HGR_)",
        node_count_variables=("NHOSTS",),
        cpu_count_variables=("NSLOTS",),
        warning_signals=("SIGUSR1", "SIGUSR2", "SIGXCPU"),
        logged_causes={
            EndCause.OUT_OF_MEMORY: "dagman: got SIGXCPU",  # s_vmem
            EndCause.TIMEOUT: "exceeded hard wallclock time",  # h_rt, be it the job's or its queue's
            EndCause.CANCELLED: "dagman: got SIGUSR2",  # qdel, or h_rt where the node's log is out of reach
            EndCause.WARNED: "dagman: got SIGUSR1",  # a suspension, or a queue's s_rt
        },
        arrays_share_id=True,
        client_variables=("PE_HOSTFILE",),  # which would show a packed job all the slots of its allocation
        node_log="$SGE_JOB_SPOOL_DIR/../../messages",
        node_log_line=r"\|job {id}\.{index} exceeded hard wallclock time",
    )
    programs = ("qsub", "qstat", "qdel", "qconf")
    prefix, requests, standard_commands, own_settings = "gridengine_", _REQUESTS, _STANDARD, _OWN
    dropped_variables = (
        r"(JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES)|PE_HOSTFILE)$|SGE_(O_|TASK_|STD|JOB_|CWD_|HGR_)"
    )
    unshared_options = r"-(pe|a|dl|h|hold_jid\w*|m|binding|now|tc)$|.*(mem|rss|data|gpu|excl)\w*="
    hides_time_limits = True

    def cluster_command(self) -> list[str]:
        return ["qconf", "-sconf"]

    def cluster_in(self, answer: Answer) -> ClusterFacts | None:
        """A cell has no name that qconf tells, but it has a spool folder of its own."""
        values = dict(re.findall(r"(?m)^(\w+) +(\S+)", answer.output))
        if answer.code or not (values.get("max_aj_tasks", "").isdecimal() and "execd_spool_dir" in values):
            return None
        # A max_aj_tasks of 0 sets no limit.
        return ClusterFacts(values["execd_spool_dir"], int(values["max_aj_tasks"]) or 2**31)

    def request(self, job: Job, category: str | None) -> BatchRequest:
        asked, own = self.settings.asked(job, category), self.settings.own
        cpus, memory_mib, _, gpus = job.resources
        words = []
        if cpus > 1 and "-pe" not in asked["options"]:
            words += ["-pe", asked.get("parallel_environment", "smp"), str(cpus)]
        if memory_mib and self.settings.send_memory:  # which is counted for each slot
            share = math.ceil(max(memory_mib, _LEAST_MEMORY_MIB) / max(cpus, 1))
            words += ["-l", f"{own.get('memory_resource', 'mem_free')}={share}M"]
        if gpus:
            words += ["-l", f"{own.get('gpu_resource', 'gpu')}={gpus}"]
        if "time" in asked:
            words += ["-l", f"h_rt={max(1, math.ceil(asked['time']))}"]
        flags = {"queue": "-q", "project": "-P"}
        queue = tuple(word for key, flag in flags.items() if key in asked for word in (flag, asked[key]))
        # Which cards a job has is each site's own business, so the worker cannot count them.
        return BatchRequest(queue, (*words, *asked["options"]), gpus=0)

    def submit_command(self, submission: BatchSubmission) -> list[str]:
        request, script, stem, indexes, is_array, label, avoided = submission
        folder, batch = os.path.split(stem)
        # qstat does not show the script, so the name says it. It may not begin with a digit.
        name = re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_.+-]", "_", f"{label[:60]}.{batch}")
        return [
            *("qsub", *(["-l", f"hostname=!({'|'.join(avoided)})"] if avoided else [])),
            *(*request.queue, *request.rest),
            *(
                "-terse",
                "-notify",
                "-r",
                "n",
                "-b",
                "n",
                "-sync",
                "n",
                "-S",
                "/bin/bash",
                "-C",
                "",
                "-N",
                name,
            ),
            # In the path of a log, a comma or colon would be taken apart.
            *("-wd", folder, "-j", "y", "-o", f"{batch}.{'$TASK_ID' if is_array else 1}.log"),
            *(["-t", f"{indexes[0]}-{indexes[-1]}"] if is_array else []),
            script,
        ]

    def job_id_in(self, output: str) -> str | None:
        found = re.findall(r"(?m)^(\d+)(?:\.\d+-\d+:\d+)?\s*$", output)
        return found[-1] if found else None

    def failure_of(self, answer: Answer, array_size: int, has_like_jobs: bool) -> CommandFailure:
        said = f"{answer.output}\n{answer.errors}"
        known = (failure for failure, pattern in _FAILURES.items() if re.search(pattern, said, re.MULTILINE))
        return CommandFailure.OUTAGE if answer.code < 0 else next(known, CommandFailure.UNSURE)

    def advice_on_refusal(self, complaint: str, words: Sequence[str]) -> str:
        where = f"in [{self.settings.table}] of dagman.toml"
        if "parallel environment" in complaint:
            return (
                f'For request_cpus above 1, set parallel_environment {where} to one that "qconf -spl" lists.'
            )
        if "unknown resource" in complaint:
            return f'"qconf -sc" lists them. Check options, memory_resource and gpu_resource {where}.'
        return super().advice_on_refusal(complaint, words)

    def queue_command(self, user_id: int, user_name: str) -> list[str]:
        """With `-s`, a default in the user's .sge_qstat hides no job."""
        return ["qstat", "-xml", "-u", user_name, "-s", "prs", "-g", "d", "-r"]

    def rows_in(self, answer: Answer) -> list[QueueRow] | None:
        # Names of other jobs may hold characters that XML forbids.
        text = re.sub(r"[\0-\x08\x0b-\x1f]", "", answer.output[max(0, answer.output.find("<job_info")) :])
        try:
            listing = ElementTree.fromstring(text)
        except ElementTree.ParseError:
            return None
        return (
            None if answer.code or listing.tag != "job_info" else list(map(_row_of, listing.iter("job_list")))
        )

    def state_of(self, row: QueueRow) -> QueueState:
        if set(row.state) & set("qwE"):
            return QueueState.QUEUED
        return QueueState.SUSPENDED if set(row.state) & set("sST") else QueueState.RUNNING

    def why_waiting(self, row: QueueRow) -> str:
        state = self.state_of(row)
        if advice := self.lasting_trouble(row):
            return f"in Grid Engine's error state. {advice}"
        if state is QueueState.QUEUED and "h" in row.state:
            return f'on hold in Grid Engine, until its dependencies end or somebody runs "qrls {row.id}"'
        if state is QueueState.QUEUED:
            return f'queued in Grid Engine ("qalter -w p {row.number}" says why)'
        return "suspended in Grid Engine" if state is QueueState.SUSPENDED else ""

    def lasting_trouble(self, row: QueueRow) -> str | None:
        return (
            "The compute nodes must see the DAG's folder, and may write there." if "E" in row.state else None
        )

    def inquiry(self, row: QueueRow) -> Inquiry | None:
        if row.state != "qw" or self.settings.own.get("wait_for_queue"):
            return None
        return why_no_queue_suits(row.number, self.settings.table)

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["qdel", *ids]

    signal_command = cancel_command  # which begins with the warning

    def has_cancel_failed(self, answer: Answer) -> bool:
        lines = f"{answer.output}\n{answer.errors}".split("\n")
        is_harmless = re.compile(r"has deleted|for deletion|in deletion|does not exist|^$").search
        return answer.code != 0 and not (any(lines) and all(map(is_harmless, lines)))


class GridEngineBackend(BatchBackend):
    dialect = GridEngine


def _row_of(job: ElementTree.Element) -> QueueRow:
    number, task, state = (job.findtext(name, "") for name in ("JB_job_number", "tasks", "state"))
    return QueueRow(
        number=number,
        id=f"{number}.{task}" if task else number,
        position=int(task) if task.isdecimal() else 1,
        state=printable(state),
        time_limit=job.findtext("hard_request[@name='h_rt']", ""),
        nodes=job.findtext("queue_name", "").partition("@")[2].partition(".")[0],
        reason=f"state {state}",
        batch=job.findtext("JB_name", "").rpartition(".")[2],
    )
