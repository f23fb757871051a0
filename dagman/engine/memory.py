"""How much memory or disk a job asks for after it was killed for using too much."""

from dagman.backend import DISK_SUBCODE, MEMORY_SUBCODE, HoldCode, Stopped
from dagman.engine.state.dag import JobState

_STEP_MIB = 512  # requests are multiples of this, so that like jobs can still share an array
_LEAST_MIB, _MOST_MIB = 1024, 1024 * 1024
# A backend gives this advice only where the request decides how much a job gets.
_ADVICE = "Raise request_memory"


def larger_request(job: JobState, stopped: Stopped) -> tuple[str, int, int] | None:
    """Why it runs again, and with how many MiB of memory or KiB of disk. None if it is to be held."""
    if (stopped.code, stopped.subcode) == (HoldCode.OUT_OF_RESOURCES, DISK_SUBCODE):
        policy, had = job.description.policy, job.description.resources.disk_kib
        sizes = policy.retry_disk_kib if policy else ()
        return next(((stopped.reason, 0, size) for size in sizes if size > had), None)
    if (stopped.code, stopped.subcode) != (HoldCode.OUT_OF_RESOURCES, MEMORY_SUBCODE):
        return None
    description = job.description
    had = description.resources.memory_mib
    if description.policy and (sizes := description.policy.retry_memory_mib):
        return next(((stopped.reason, size, 0) for size in sizes if size > had), None)
    cause, advice, _ = stopped.reason.partition(_ADVICE)
    if not advice or _states_a_request(job):
        return None
    steps = -(-2 * max(had, stopped.peak_memory_kib // 1024) // _STEP_MIB)
    size = max(steps * _STEP_MIB, _LEAST_MIB)
    reason = f"{cause}It states no request_memory, so it runs again with {size:,} MiB"
    return (reason, size, 0) if size <= _MOST_MIB else None


def _states_a_request(job: JobState) -> bool:
    assert job.cluster.descriptions is not None
    written = job.cluster.descriptions[job.process]
    return bool(written.resources.memory_mib) or "requestmemory" in map(str.lower, written.attributes)
