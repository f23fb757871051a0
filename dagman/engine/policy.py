"""Job policy: what a job's own expressions say should become of it, by HTCondor's rules."""

from collections.abc import Iterator

from dagman.backend import Ended, HoldCode
from dagman.engine.facts import JobCompleted, JobFact, JobHeld, JobReleased, JobRemoved, JobRequeued
from dagman.engine.state.dag import HELD, RUNNING, JobState
from dagman.jobad import UNSTATED_DISK_KIB, UNSTATED_MEMORY_MIB, clears_in_time, job_ad
from dagman.language import cron
from dagman.language.classad import Ad, is_true, literal

_REASON_NAMES: dict[int, str] = {
    HoldCode.USER_REQUEST: "UserRequest",
    HoldCode.JOB_POLICY: "JobPolicy",
    HoldCode.CANNOT_START: "FailedToCreateProcess",
    HoldCode.CANNOT_OPEN_OUTPUT: "UnableToOpenOutput",
    HoldCode.CANNOT_OPEN_INPUT: "UnableToOpenInput",
    HoldCode.OUTPUT_TRANSFER: "TransferOutputError",
    HoldCode.INPUT_TRANSFER: "TransferInputError",
    HoldCode.BAD_FOLDER: "IwdError",
    HoldCode.SUBMITTED_ON_HOLD: "SubmittedOnHold",
    HoldCode.MISSED_DEFERRAL: "MissedDeferredExecutionTime",
    HoldCode.OUT_OF_RESOURCES: "JobOutOfResources",
    HoldCode.BAD_CONTAINER: "InvalidDockerImage",
    HoldCode.PRE_CMD: "PreScriptFailed",
    HoldCode.POST_CMD: "PostScriptFailed",
    HoldCode.JOB_DURATION: "JobDurationExceeded",
    HoldCode.EXECUTE_DURATION: "JobExecuteExceeded",
}


def history_text(job: JobState) -> dict[str, str]:
    """The attributes that its life so far adds to its ad, for the next launch."""
    return {**job.chirped, **{name: literal(value) for name, value in _history(job)}, **_holds_by_reason(job)}


def before_launch(job: JobState, now: float) -> JobFact | None:
    """Whether it is held or done with no launch at all. Sets `start_at` if it is deferred."""
    ad, where = _ad(job), job.stamp(now)
    policy = job.description.policy
    if policy and policy.starts_held and not job.holds:
        return JobHeld(*where, HoldCode.SUBMITTED_ON_HOLD, "submitted on hold at user's request")
    if is_true(ad.evaluate("IsNoopJob", now=now)):
        return JobCompleted(*where, int(_number(ad, "NoopJobExitCode", now) or 0))
    if job.start_at is None and (schedule := _schedule(ad)):
        # A start that fell while no manager ran is made up for only within the window.
        since = max(job.entered, now - (_number(ad, "DeferralWindow", now) or 0))
        try:
            job.start_at = cron.next_start(schedule, since)
        except ValueError:  # an attribute such as +CronHour, which was not checked as its command is
            job.start_at = None
        if job.start_at is None:
            return JobHeld(*where, HoldCode.MISSED_DEFERRAL, "its cron_ commands give no time")
    if job.start_at is None and "DeferralTime" in ad:
        start_at = _number(ad, "DeferralTime", now)
        if start_at is None:
            return JobHeld(*where, HoldCode.MISSED_DEFERRAL, "deferral_time does not give a time")
        if int(now) > start_at + (_number(ad, "DeferralWindow", now) or 0):
            reason = "the job missed its deferral_time; a wider deferral_window would let it start late"
            return JobHeld(*where, HoldCode.MISSED_DEFERRAL, reason)
        job.start_at = start_at
    return None


def _schedule(ad: Ad) -> dict[str, str]:
    return {command: str(ad.evaluate(name)) for command, (name, _, _) in cron.FIELDS.items() if name in ad}


def on_exit(job: JobState, ended: Ended, now: float) -> JobFact:
    """It is judged as of its exit, so that a limit on its time does not count how late the news of that came."""
    exited = (job.ended or ended).time  # which moves when the clock is set
    return _verdict_on_exit(job, ended, min(exited, now))._replace(time=now)


def _verdict_on_exit(job: JobState, ended: Ended, now: float) -> JobFact:
    if verdict := periodic(job, now):
        return verdict
    ad, where = _ad(job), job.stamp(now)
    if is_true(ad.evaluate("OnExitHold", now=now)):
        return _hold(job, ad, "OnExitHold", now)
    leaves = ad.evaluate("OnExitRemove", now=now)
    if isinstance(leaves, int | float) and not leaves:
        return JobRequeued(*where, _because(ad, "OnExitRemove", "FALSE"))
    return JobCompleted(*where, ended.code)


def periodic(job: JobState, now: float) -> JobFact | None:
    ad, where = _ad(job), job.stamp(now)
    if job.status != HELD and is_true(ad.evaluate("PeriodicHold", now=now)):
        return _hold(job, ad, "PeriodicHold", now)
    if _releasable(job) and is_true(ad.evaluate("PeriodicRelease", now=now)):
        return JobReleased(*where, _because(ad, "PeriodicRelease"))
    if is_true(ad.evaluate("PeriodicRemove", now=now)):
        return JobRemoved(*where, _because(ad, "PeriodicRemove"))
    return None


def is_periodic(job: JobState) -> bool:
    ad = _ad(job)
    return "PeriodicRemove" in ad or ("PeriodicRelease" if job.status == HELD else "PeriodicHold") in ad


def may_clear(job: JobState, now: float) -> bool:
    """Whether time alone will move a job that cannot run."""
    return clears_in_time(_ad(job), now, releasable=_releasable(job))


def _releasable(job: JobState) -> bool:
    """Only the user lifts the user's hold."""
    return job.status == HELD and job.hold is not None and job.hold.code != HoldCode.USER_REQUEST


def _hold(job: JobState, ad: Ad, name: str, now: float) -> JobHeld:
    reason = ad.evaluate(f"{name}Reason", now=now)
    reason = reason if isinstance(reason, str) and reason else _because(ad, name)
    return JobHeld(*job.stamp(now), HoldCode.JOB_POLICY, reason, int(_number(ad, f"{name}SubCode", now) or 0))


def _because(ad: Ad, name: str, value: str = "TRUE") -> str:
    text = next((text for key, text in ad.texts().items() if key.lower() == name.lower()), "")
    return f"The job attribute {name} expression '{text}' evaluated to {value}"


def _number(ad: Ad, name: str, now: float) -> float | None:
    value = ad.evaluate(name, now=now)
    return value if isinstance(value, int | float) and abs(value) < 2**63 else None


def _ad(job: JobState) -> Ad:
    if job.static_ad is None:
        job.static_ad = job_ad(job.as_launch("", job.description))
    ad = Ad({**job.chirped, **_holds_by_reason(job)}, parent=job.static_ad)
    for name, value in _history(job):
        ad.set(name, value)
    return ad


def _holds_by_reason(job: JobState) -> dict[str, str]:
    counts = [f"{_REASON_NAMES.get(code, 'Unspecified')} = {count}" for code, count in job.hold_codes.items()]
    return {"NumHoldsByReason": f"[{'; '.join(counts)}]"} if counts else {}


def _history(job: JobState) -> Iterator[tuple[str, bool | int | float | str]]:
    if (dag := job.cluster.dag).dag.job_ids:
        yield from zip(("ClusterId", "ProcId"), dag.dag.lone_job_id(dag.id, job.cluster.node), strict=True)
    yield "JobStatus", job.status
    yield "EnteredCurrentStatus", int(job.entered)
    yield "NumJobStarts", job.starts
    yield "NumJobCompletions", job.completions
    if job.launches:
        yield "NumShadowStarts", job.launches
        yield "NumJobMatches", job.launches
        yield "JobRunCount", job.launches
    if job.starts:
        yield "JobStartDate", int(job.first_started)
        yield "JobCurrentStartDate", int(job.started)
        yield "JobCurrentStartExecutingDate", int(job.started)
        yield "RemoteHost" if job.status == RUNNING else "LastRemoteHost", job.host
        yield "MachineAttrMachine0", job.host
        cpus, memory_mib, disk_kib, _ = job.description.resources
        yield "CpusProvisioned", cpus
        yield "MemoryProvisioned", memory_mib or UNSTATED_MEMORY_MIB
        yield "DiskProvisioned", disk_kib or UNSTATED_DISK_KIB
    if job.peak_memory_kib:
        yield "ResidentSetSize", job.peak_memory_kib
        yield "ImageSize", job.peak_memory_kib
        yield "MemoryUsage", -(-job.peak_memory_kib // 1024)
    if job.progress:
        yield "RemoteUserCpu", job.progress.cpu_seconds
    if ended := job.ended:
        yield "ExitBySignal", ended.code < 0
        yield ("ExitSignal", -ended.code) if ended.code < 0 else ("ExitCode", ended.code)
        yield "RemoteUserCpu", ended.cpu_seconds
        yield "RemoteWallClockTime", max(0.0, ended.time - job.started)
    if hold := job.hold:
        prefix = "" if job.status == HELD else "Last"
        yield "NumHolds", job.holds
        yield f"{prefix}HoldReason", hold.reason
        yield f"{prefix}HoldReasonCode", int(hold.code)
        yield f"{prefix}HoldReasonSubCode", hold.subcode
