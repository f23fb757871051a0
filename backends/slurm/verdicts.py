"""What Slurm's errors, reasons and states mean for a launch."""

import re
import time
from enum import Enum, auto

from backends.slurm.commands import Answer, Row
from backends.slurm.tickets import Last, Ticket
from dagman.backend import MEMORY_SUBCODE, Ended, HoldCode, Interrupted, Refused, Stopped
from dagman.problems import printable

# Any other state, known or not, is that of a job that lives.
ENDS = frozenset(
    (
        "COMPLETED",
        "FAILED",
        "CANCELLED",
        "TIMEOUT",
        "OUT_OF_MEMORY",
        "DEADLINE",
        "BOOT_FAIL",
        "NODE_FAIL",
        "PREEMPTED",
    )
)
QUEUED = frozenset(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"))

_UNSURE = re.compile(
    r"(?i)timed out|unable to (contact|connect)|communication \w+ failure|connection (refused|reset)|missing socket"
    r"|message (send|receive|length)|(entire|unexpected|zero length) message|zero bytes|header lengths"
    r"|authentication|standby|configuration source|internal error"
)
_LIMIT = re.compile(
    r"SubmitJob|temporarily|try again|nodes are busy|submissions disabled|I/O error writing"
    r"|Required (partition|node) not available|configuration not available now|maintenance reservation"
)
_POLICY = "violates accounting/QOS policy"  # said of submit limits and of oversized requests alike
_POLICY_REASON = re.compile(r"\b(QOS|Assoc|Max)[A-Z]\w+")

_LASTING_REASONS = {
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|MaxMemPerLimit|QOSMin\w+"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?": "It asks for more, or other, than is allowed there",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed|.*not permitted to use.*": "Check its account and QOS",
    r"JobHeld\w+|JobHoldMaxRequeue|.*\bheld\b.*|ReservationDeleted": "Slurm holds it, until scontrol release",
    r"DependencyNeverSatisfied": "Check its --dependency",
}
# What the node writes to a job's log. It is all that is left of the cause once Slurm has forgotten the job.
_LOGGED_CAUSES = {
    r"oom[-_]kill event|exceeded (virtual )?memory limit|Exceeded job memory limit": "OUT_OF_MEMORY",
    r"DUE TO TIME LIMIT": "TIMEOUT",
    r"DUE TO PREEMPTION": "PREEMPTED",
    r"DUE TO NODE FAILURE": "NODE_FAIL",
    r"DUE TO JOB REQUEUE": "REQUEUED",
    r"\*\*\* JOB .* CANCELLED AT": "CANCELLED",
}
_EVICTIONS = {
    "PREEMPTED": "Slurm preempted {job}",
    "NODE_FAIL": "the node of Slurm's {job} failed",
    "BOOT_FAIL": "the node for Slurm's {job} did not boot",
    "REQUEUED": "Slurm requeued {job}",
}


class Failure(Enum):
    UNSURE = auto()  # Slurm may have taken the job
    LIMIT = auto()  # it did not, but may take it later, or in a smaller array
    FINAL = auto()


def failure_of(answer: Answer, array_size: int) -> Failure:
    """Of an sbatch that gave no job id."""
    errors = answer.errors
    if answer.code <= 0 or not errors.strip() or _UNSURE.search(errors):
        return Failure.UNSURE
    if _LIMIT.search(errors) or (array_size > 1 and "Invalid job array" in errors):
        return Failure.LIMIT
    return Failure.LIMIT if _POLICY in errors and not _POLICY_REASON.search(errors) else Failure.FINAL


def lasting_trouble(row: Row) -> str | None:
    """What to do about a job that is queued for a reason which waiting does not remove."""
    for pattern, advice in _LASTING_REASONS.items():
        if row.state in QUEUED and re.fullmatch(pattern, row.reason):
            return f"{advice}. Mend the job with scontrol update, or with dag hold, dag edit and dag release."
    return None


def why_waiting(row: Row) -> str:
    if row.state in ("RUNNING", "COMPLETING"):
        return ""
    reason = "" if row.reason == "None" else f" ({printable(row.reason)})"
    said = f"{printable(row.state.lower())} in Slurm{reason}"
    advice = lasting_trouble(row)
    return f"{said}, and will not start as it is. {advice}" if advice else said


def cause_of(fate: Row | None, log: str) -> str:
    """The state that tells best why a job is over, or nothing."""
    state = "" if not fate else "REQUEUED" if fate.state in QUEUED else fate.state
    if state in ("OUT_OF_MEMORY", "TIMEOUT", "DEADLINE", *_EVICTIONS):
        return state
    return next((cause for pattern, cause in _LOGGED_CAUSES.items() if re.search(pattern, log)), state)


def by_cause(ticket: Ticket, cause: str) -> Last | None:
    """The last event of a launch that Slurm brought to its end. None if it did not."""
    now, tag, result, job = time.time(), ticket.tag, ticket.result, job_name(ticket)
    peak, stderr = (result.peak_memory_kib, result.stderr) if isinstance(result, Ended | Stopped) else (0, "")
    if cause == "OUT_OF_MEMORY":
        asked = ticket.launch.job.resources.memory_mib
        amount = f"the {asked:,} MiB that it asked for" if asked else "the cluster's default"
        reason = f"Slurm killed {job} for using more memory than {amount}. Raise request_memory."
        return Stopped(now, tag, HoldCode.OUT_OF_RESOURCES, reason, MEMORY_SUBCODE, peak, stderr)
    if cause == "TIMEOUT":
        limit = f" of {ticket.fate.time_limit}" if ticket.fate else ""
        reason = f"Slurm ended {job} at its time limit{limit}. Raise slurm_time, or time in dagman.toml."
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


def job_name(ticket: Ticket) -> str:
    number = ticket.job_id or (ticket.started.backend_id if ticket.started else "")
    node = (ticket.fate and ticket.fate.nodes) or (ticket.started and ticket.started.host)
    return printable(f"job {number}".strip() + (f" on {node}" if node else ""))
