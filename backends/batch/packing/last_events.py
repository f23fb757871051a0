"""The last event of a packed launch, as the manager should hear it."""

from dagman._backends.base.launches import LastEvent
from dagman._backends.batch.dialect import Dialect
from dagman._backends.batch.packing.allocation import Allocation
from dagman._backends.pools.placed import Placed
from dagman._backends.worker.batch.allocation_files import CALLED_SYSTEM, EXPIRED, MISSED_ITS_ID, TOO_LARGE
from dagman._backends.worker.job.endings import MEMORY_KILL
from dagman.backend import Ended, HoldCode, Interrupted, Refused, Stopped
from dagman.common.problems import printable
from dagman.common.units import spell_duration


def for_manager(
    last: LastEvent, placed: Placed, allocation: Allocation, dialect: Dialect
) -> tuple[LastEvent, int]:
    """Sharing must cost a job nothing, so what may be the allocation's fault is an eviction. The number is how much
    the end speaks against packing the job again: 2 rules that out."""
    launch, system = placed.launch, dialect.node.system
    where = printable(f"its allocation, {system}'s job {allocation.job_id} on {allocation.host}")
    alone = f"It now gets a {system} job of its own"
    if isinstance(last, Interrupted):
        if placed.recall == "cancel":
            return last._replace(how="cancelled", reason=""), 0
        if last.how != "evicted":
            return last, 0
        if last.reason == EXPIRED:
            return last._replace(reason=f"it outlasted {where}. {alone}"), 2
        if last.reason == TOO_LARGE:
            return last._replace(reason=f"it took more than its share of the memory of {where}. {alone}"), 2
        if last.reason in (CALLED_SYSTEM, MISSED_ITS_ID):
            deed = last.reason.replace("the batch system", system)
            return last._replace(reason=f"{deed} while it shared {where}. {alone}, and so do like jobs"), 2
        batch_end = allocation.batch_end
        cause = batch_end.reason.removesuffix(".") if batch_end and batch_end.reason else last.reason
        was_killed = bool(placed.started_at) and not allocation.why_closed and batch_end is not None
        return last._replace(reason=f"{where}, is gone: {cause}"), int(was_killed)
    if isinstance(last, Refused):  # the pool's word that it is too small
        return Interrupted(last.time, last.tag, "unsent", last.reason), 2
    if MEMORY_KILL in last.reason and not (isinstance(last, Ended) and not last.code):
        return Interrupted(last.time, last.tag, "evicted", f"memory ran out in {where}. {alone}"), 2
    if isinstance(last, Stopped) and last.code == HoldCode.JOB_DURATION:
        seconds = dialect.time_limit(launch.job, launch.category)
        if seconds and seconds < (launch.job.supervision.job_seconds or seconds + 1):
            advice = dialect.advice_on_time(launch.job, launch.category)
            return last._replace(
                reason=f"it was ended at its time limit of {spell_duration(seconds)}. {advice}"
            ), 0
    return last, 0
