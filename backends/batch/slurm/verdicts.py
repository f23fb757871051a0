"""What Slurm's reasons and states mean for a launch."""

import re
import time

from dagman._backends.batch.launches import BatchLaunch, Last
from dagman._backends.batch.settings import SlurmSettings
from dagman._backends.batch.slurm.options import how_to_raise_time, why_not_request_memory
from dagman._backends.batch.slurm.replies import ENDS, QUEUED, QueueRow, SlurmCommands
from dagman._backends.worker.batch.node import Evidence, logged_cause
from dagman.backend import MEMORY_SUBCODE, Ended, HoldCode, Interrupted, Refused, Stopped
from dagman.common.problems import printable

# Of src/common/job_state_reason.c, those that no amount of waiting removes.
_LASTING_REASONS = {
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|MaxMemPerLimit|QOSMin\w+"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?": "It asks for more, or other, than is allowed there",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed|.*not permitted to use.*": "Check its account and QOS",
    r"Reservation(Deleted|Invalid)": "Check its --reservation",
    r"DependencyNeverSatisfied": "Check its --dependency",
    r"JobHoldMaxRequeue|.*\brequeued held\b.*": "Slurm could not launch it: ask the cluster's administrators",
}
_PER_USER_LIMIT = re.compile(r"QOSMax(?!Jobs|Submit)\w+PerUser(Limit)?")
_EVICTIONS = {
    "PREEMPTED": "Slurm preempted {job}",
    "NODE_FAIL": "the node of Slurm's {job} failed",
    "BOOT_FAIL": "the node for Slurm's {job} did not boot",
    "REQUEUED": "Slurm requeued {job}",
}


def lasting_trouble(row: QueueRow) -> str | None:
    """What to do about a job that is queued for a reason which waiting does not remove."""
    for pattern, advice in _LASTING_REASONS.items():
        if row.state in QUEUED and re.fullmatch(pattern, row.reason):
            return f"{advice}."
    return None


def breaks_limit_alone(rows: list[QueueRow]) -> bool:
    """Whether all of a user's jobs wait for a limit on what that user may use at once, so none can make room."""
    live = [row for row in rows if row.state not in ENDS]
    return bool(live) and all(row.state in QUEUED and _PER_USER_LIMIT.fullmatch(row.reason) for row in live)


def why_waiting(row: QueueRow) -> str:
    if row.state in ("RUNNING", "COMPLETING"):
        return ""
    reason = "" if row.reason == "None" else f" ({printable(row.reason)})"
    said = f"{printable(row.state.lower())} in Slurm{reason}"
    if row.reason.startswith("JobHeld"):
        who = "an administrator runs" if row.reason == "JobHeldAdmin" else "you run"
        return f'{said}, until {who} "scontrol release {row.id}"'
    advice = lasting_trouble(row)
    return f"{said}, and will not start as it is. {advice}" if advice else said


def needs_slurms_word(evidence: Evidence, cluster: SlurmCommands | None) -> bool:
    """Whether Slurm may know of a kill that the node did not see. In the grace time of a preemption it signals
    only the steps that srun has started, and logs nothing."""
    if not cluster or not evidence.log_was_clean or evidence.needs_slurms_word:
        return True
    return cluster.preempts or (cluster.has_control_groups and not evidence.counts_memory_kills)


def is_unharmed(ticket: BatchLaunch, log: str) -> bool:
    """Whether the program ended by itself, whatever the log says of a cancel: that came later, or was another
    job's. Slurm logs a cancel before it sends a signal, but a kill for memory only at the job's end."""
    evidence, logged = ticket.evidence, logged_cause(log)
    if not (isinstance(ticket.result, Ended) and evidence.log_was_clean) or logged in ("", "OUT_OF_MEMORY"):
        return False
    return not evidence.needs_slurms_word or (ticket.fate is not None and ticket.fate.state == "COMPLETED")


def cause_of(fate: QueueRow | None, log: str) -> str:
    """The state that tells best why a job is over, or nothing. The log outlasts Slurm's memory of the job."""
    state = "" if not fate else "REQUEUED" if fate.state in QUEUED else fate.state
    logged = logged_cause(log)
    if "OUT_OF_MEMORY" in (state, logged):
        return "OUT_OF_MEMORY"
    return state if state in ("TIMEOUT", "DEADLINE", *_EVICTIONS) else logged or state


def by_cause(ticket: BatchLaunch, cause: str, settings: SlurmSettings) -> Last | None:
    """The last event of a launch that Slurm brought to its end. None if it did not."""
    now, tag, result, job = time.time(), ticket.tag, ticket.result, job_name(ticket)
    peak, stderr = (result.peak_memory_kib, result.stderr) if isinstance(result, Ended | Stopped) else (0, "")
    launch = ticket.launch
    if cause == "OUT_OF_MEMORY":
        instead = why_not_request_memory(launch.job, launch.category, settings)
        asked = launch.job.resources.memory_mib
        amount = f"the {asked:,} MiB that it asked for" if asked and not instead else "it was given"
        killed = f"Slurm killed a process of {job} for using more memory than {amount}"
        reason = f"{killed}. {instead or 'Raise request_memory.'}"
        return Stopped(now, tag, HoldCode.OUT_OF_RESOURCES, reason, MEMORY_SUBCODE, peak, stderr)
    if cause == "TIMEOUT":
        limit = f" of {ticket.fate.time_limit}" if ticket.fate else ""
        advice = how_to_raise_time(launch.job, launch.category, settings)
        reason = f"Slurm ended {job} at its time limit{limit}. {advice}"
        return Stopped(now, tag, HoldCode.JOB_DURATION, reason, 0, peak, stderr)
    if cause == "DEADLINE":
        return Stopped(
            now, tag, HoldCode.JOB_DURATION, f"Slurm's {job} missed its --deadline. Give a later one."
        )
    if cause in _EVICTIONS:
        return Interrupted(now, tag, "evicted", _EVICTIONS[cause].format(job=job))
    if cause == "CANCELLED":  # which removes it, as condor_rm does under DAGMan
        return Refused(now, tag, f"Slurm's {job} was cancelled with scancel, by you or an administrator")
    return None


def job_name(ticket: BatchLaunch) -> str:
    number = ticket.job_id or (ticket.started.backend_id if ticket.started else "")
    node = (ticket.fate and ticket.fate.nodes) or (ticket.started and ticket.started.host)
    return printable(f"job {number}".strip() + (f" on {node}" if node else ""))
