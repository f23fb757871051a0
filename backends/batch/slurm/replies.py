"""Reading what Slurm's commands print, and what it tells a job on its node."""

import re
from collections.abc import Sequence

from dagman._backends.batch.dialect import ClusterFacts, QueueRow, QueueState
from dagman._backends.worker.batch.node import EndCause, NodeConventions, logged_cause
from dagman.common.problems import printable

NODE = NodeConventions(
    system="Slurm",
    id_variable="SLURM_JOB_ID",
    array_id_variable="SLURM_ARRAY_JOB_ID",
    index_variable="SLURM_ARRAY_TASK_ID",
    array_task_id="{array}_{index}",
    passed_on="SLURM_(?!ARRAY_)",  # with these a job can call srun; its array is none of its business
    node_count_variables=("SLURM_JOB_NUM_NODES", "SLURM_NNODES"),
    gpu_list_variable="SLURM_JOB_GPUS",
    gpu_count_variable="SLURM_GPUS_ON_NODE",
    logged_causes={
        EndCause.OUT_OF_MEMORY: r"oom[-_]kill event|[Ee]xceeded (virtual |job |step )?memory limit",
        EndCause.TIMEOUT: r"DUE TO TIME LIMIT",
        EndCause.PREEMPTED: r"DUE TO PREEMPTION",
        EndCause.NODE_FAIL: r"DUE TO NODE FAILURE",
        EndCause.REQUEUED: r"DUE TO JOB REQUEUE",
        EndCause.CANCELLED: r"\*\*\* JOB .* CANCELLED AT",
    },
    logged_job=r"\*\*\* JOB (\d\S*)",
    control_group=r"(.*)/step_batch(?:/|$)|(.*/job_{id})(?:/|$)",  # named job_ID, or by the job's SLUID
    step_kill=r"oom[-_]kill event\S* in (StepId=|[Ss]tep ){id}\.\d+\b"
    r"|(StepId=|[Ss]tep ){id}\.\d+ exceeded (virtual )?memory limit",
    step_kill_words=("kill event", "memory limit"),
    cpu_count_variables=("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"),
    memory_variable="SLURM_MEM_PER_NODE",
    memory_per_cpu_variable="SLURM_MEM_PER_CPU",
    id_aliases=("SLURM_JOBID", "SLURM_JOB_SLUID", "SLURM_TASK_PID"),
    # Every command opens the first. A module may set that anew, and srun then still opens the second.
    client_variables=("SLURM_CONF", "SLURM_HOSTFILE"),
)

# The script's path identifies a job: unlike its id it is never reused, and unlike its name never changed.
ROW_FORMAT = "%A|%i|%T|%l|%N|%r|%o"
_ROW = re.compile(
    r"(\d+)\|(\d+(?:_(\d+))?)\|([^|]*)\|([^|]*)\|([^|]*)\|([^|]*)\|(?:.*/([\w-]+)\.sh|.*)", re.DOTALL
)
_STATE_NAMES = {
    QueueState.QUEUED: "PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SPECIAL_EXIT EXPEDITING",
    QueueState.SUSPENDED: "SUSPENDED STOPPED",
    QueueState.ENDING: "COMPLETING",
    QueueState.SUCCEEDED: "COMPLETED",
    QueueState.FAILED: "FAILED CANCELLED TIMEOUT OUT_OF_MEMORY DEADLINE BOOT_FAIL NODE_FAIL PREEMPTED",
}
_STATES = {name: state for state, names in _STATE_NAMES.items() for name in names.split()}
# Of src/common/job_state_reason.c, those that no amount of waiting removes.
_LASTING_REASONS = {
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|MaxMemPerLimit|QOSMin\w+"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?": "It asks for more, or other, than is allowed there.",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed|.*not permitted to use.*": "Check its account and QOS.",
    r"Reservation(Deleted|Invalid)": "Check its --reservation.",
    r"DependencyNeverSatisfied": "Check its --dependency.",
    r"JobHoldMaxRequeue|.*\brequeued held\b.*": "Slurm could not launch it: ask the cluster's administrators.",
}
_PER_USER_LIMIT = re.compile(r"QOSMax(?!Jobs|Submit)\w+PerUser(Limit)?")


def rows_in(output: str) -> list[QueueRow]:
    """The path of a script may hold line breaks."""
    found = (_ROW.fullmatch(text) for text in re.split(r"\n(?=\d+\|)", output.rstrip("\n")))
    return [QueueRow(row[1], row[2], int(row[3] or 0), *row.groups("")[3:]) for row in found if row]


def cluster_in(output: str) -> ClusterFacts | None:
    name = re.search(r"^ClusterName *= (\S+)", output, re.MULTILINE)
    limits = re.findall(r"(?:^MaxArraySize *= |max_array_tasks=)(\d+)", output, re.MULTILINE)
    if not (name and limits):
        return None
    # What the cluster does not tell, it may do. In the grace time of a preemption it signals only the steps of srun.
    lacks_control_groups = re.search(r"^TaskPlugin *=(?!.*cgroup)", output, re.MULTILINE)
    never_preempts = re.search(r"^PreemptType *= (preempt/none|\(null\))", output, re.MULTILINE)
    return ClusterFacts(name[1], max(1, min(map(int, limits))), not lacks_control_groups, not never_preempts)


def job_id_in(output: str) -> str | None:
    """From `sbatch --parsable`, which prints `id` or `id;cluster`, at some sites among other lines."""
    found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S*| on cluster \S+)?\s*$", output, re.MULTILINE)
    return found[-1] if found else None


def state_of(row: QueueRow) -> QueueState:
    return _STATES.get(row.state, QueueState.RUNNING)


def lasting_trouble(row: QueueRow) -> str | None:
    reasons = _LASTING_REASONS.items() if state_of(row) is QueueState.QUEUED else ()
    return next((advice for pattern, advice in reasons if re.fullmatch(pattern, row.reason)), None)


def breaks_limit_alone(rows: Sequence[QueueRow]) -> bool:
    """Whether all of a user's jobs wait for a limit on what that user may use at once, so none can make room."""
    live = [row for row in rows if not state_of(row).is_over]
    return bool(live) and all(
        state_of(row) is QueueState.QUEUED and _PER_USER_LIMIT.fullmatch(row.reason) for row in live
    )


def why_waiting(row: QueueRow) -> str:
    if row.state in ("RUNNING", "COMPLETING", "REVOKED"):  # the last runs on another cluster of a federation
        return ""
    reason = "" if row.reason == "None" else f" ({printable(row.reason)})"
    said = f"{printable(row.state.lower())} in Slurm{reason}"
    if row.reason.startswith("JobHeld"):
        who = "an administrator runs" if row.reason == "JobHeldAdmin" else "you run"
        return f'{said}, until {who} "scontrol release {row.id}"'
    advice = lasting_trouble(row)
    return f"{said}, and will not start as it is. {advice}" if advice else said


def cause_of(row: QueueRow | None, log: str) -> EndCause:
    """The log outlasts Slurm's memory of the job, and tells what lies behind a state of CANCELLED."""
    state = "" if not row else "REQUEUED" if state_of(row) is QueueState.QUEUED else row.state
    by_state, logged = EndCause.__members__.get(state, EndCause.NONE), logged_cause(NODE, log)
    is_state_vague = by_state in (EndCause.NONE, EndCause.CANCELLED) and logged is not EndCause.NONE
    return logged if is_state_vague or logged is EndCause.OUT_OF_MEMORY else by_state
