"""Whether an error of Slurm's commands will pass, and what to do about one that will not.

Slurm's own texts are those of src/common/slurm_errno.c, from release 22.05 to 26.05. A site's filter has its
own words, on either stream.
"""

import re

from dagman._backends.base.commands import Answer
from dagman._backends.batch.dialect import CommandFailure

# The second form is that of --test-only.
_VERDICT = re.compile(r"(?:Batch job submission failed|allocation failure): (.*)")
# With these, the cause is in the lines before: those of a site's plugin, or the name of a limit.
_VAGUE = re.compile(r"Unspecified error|Access/permission denied|violates accounting/QOS policy")
_OUTAGE = re.compile(
    r"(?i)timed out|unable to contact|communication \w+ failure|missing socket|socket error|standby mode"
    r"|connection (refused|reset|rejected|forced closed)|message (send|receive|length)|zero bytes"
    r"|(entire|unexpected|zero length) message|header lengths|rate limit exceeded|is shutting down"
    r"|unable to process .* file descriptor|would block|no route to host|network is unreachable|broken pipe"
)
_FULL = re.compile(
    r"MaxJobCount|Resource temporarily unavailable|Grp\w*SubmitJob|SubmitJobsPerAccount|nodes are busy"
    r"|ports are in use|submissions disabled|I/O error writing|Required (partition|node) not available"
    r"|configuration not available now|maintenance reservation|reservation not usable now|Partition in DOWN"
    r"|Licenses currently unavailable|Max powered up nodes|operation is presently disabled"
)
# Of the other limits, Slurm names one at submission only if the job breaks it alone.
_OVERSIZED = re.compile(r"\b(?!\w*Submit)(QOS|Assoc|Max)[A-Z]\w+")
_QUEUE_LIMIT = re.compile(
    r"(?i)SubmitJob|violates accounting/QOS policy|too many .*\b(jobs|tasks)|queue is full"
    r"|\b(job|queue|submit|submission)s? (count )?limit"
    r"|\b(limit|max|maximum|at most|more than|exceed\w*)\b[^.;\n]*\b(\d+|of) ([a-z]+ )?(jobs|tasks|submissions)\b"
)
_TROUBLE = re.compile(
    r"(?i)authenticat|credential|munge|configuration (source|file)|SlurmUser|internal error|database"
    r"|Invalid (user|group) id|Unable to resolve|Incompatible (versions|plugin)|plugin .*(fail|load|found)"
    r"|can't be reached now|No clusters can be reached|Can't run on any|Lua (function|script|state)"
    r"|cannot run s\w+:|allocate memory|Too many open files|No space left|Stale file|Input/output error"
    r"|temporar(y|ily) (fail|unav|unable|dis|down|out)|(try again|retry) (later|in |shortly|soon)"
)
ARRAYS = re.compile(r"(?i)\barrays?\b")
_FORBIDDEN = re.compile(
    r"(?i)not (be )?(allow|permit|support|accept|use)|forbid|disabled|prohibit|unsupported"
)


def failure_of(answer: Answer, array_size: int = 1, has_like_jobs: bool = False) -> CommandFailure:
    verdicts = _VERDICT.findall(f"{answer.output}\n{answer.errors}")
    is_slurms = bool(verdicts) and not _VAGUE.search(verdicts[-1])
    words = verdicts[-1] if is_slurms else "\n".join(answer.telling_lines)
    if answer.code < 0 or _OUTAGE.search(words):
        return CommandFailure.OUTAGE
    if not words or (answer.code == 0 and not verdicts):
        return CommandFailure.UNSURE
    if _FULL.search(words) or (array_size > 1 and "Invalid job array" in words):
        return CommandFailure.FULL
    if _OVERSIZED.search(words):
        return CommandFailure.FINAL
    if _QUEUE_LIMIT.search(words):
        return CommandFailure.QUEUE_LIMIT
    if _TROUBLE.search(words):
        return CommandFailure.TROUBLE
    if is_slurms or (ARRAYS.search(words) and _FORBIDDEN.search(words)):
        return CommandFailure.FINAL
    # A filter's words for a limit can be any, so a smaller array or a shorter queue has to show.
    return CommandFailure.QUEUE_LIMIT if array_size > 1 or has_like_jobs else CommandFailure.FINAL
