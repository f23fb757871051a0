"""How facts move a job between idle, running, held, removed and completed. A function for each fact."""

from dagman.backend import (
    JOB_REMOVED,
    Checkpointed,
    Chirped,
    Ended,
    HeldThere,
    HoldCode,
    Interrupted,
    Progress,
    Refused,
    ReleasedThere,
    RequeuedThere,
    Started,
    Stopped,
    Suspended,
    Waiting,
)
from dagman.engine.facts import (
    CheckpointChosen,
    JobCompleted,
    JobHeld,
    JobReleased,
    JobRemoved,
    JobRequeued,
    Launched,
)
from dagman.engine.state import moves
from dagman.engine.state.dag import (
    COMPLETED,
    HELD,
    IDLE,
    REMOVED,
    RUNNING,
    JobState,
    JobTable,
)


def launched(table: JobTable, job: JobState, fact: Launched) -> None:
    job.tag, job.backend = fact.tag, fact.backend
    if job.launches:
        job.backend_id = ""  # that of its last launch
        job.chirp_updates, job.starts_afresh = 0, False
    job.launches = int(fact.tag.rpartition(".")[2])
    table.live[fact.tag] = job
    if queue := job.cluster.queue:
        queue.waiting += 1
        job.counted_in = queue
    if limit := job.cluster.limit:
        limit.launched(job)
        limit.offer_next()


def started(table: JobTable, job: JobState, fact: Started) -> None:
    job.starts += 1
    job.started, job.host, job.backend_id = fact.time, fact.host, fact.backend_id
    job.first_started = job.first_started or fact.time
    job.cluster.begun = True
    job.waiting_reason, job.is_unknown = "", False
    if table.awaiting_room:
        _stop_awaiting_room(table, job)
    _leave_queue(job)
    if limit := job.cluster.limit:
        limit.started(job)
    if job.status == IDLE:
        if not job.removal:
            job.cancel_owed = False  # it stood for a release, which the backend has carried out
        _move(table, job, RUNNING, fact.time)


def ended(table: JobTable, job: JobState, fact: Ended) -> None:
    _end_launch(table, job)
    job.ended = fact
    job.completions += 1
    job.peak_memory_kib = fact.peak_memory_kib
    if job.cluster.submitted.policy:
        job.outcome = fact
    else:
        # This holds even if its removal was under way: work that finished is not thrown away.
        _finish(table, job, REMOVED if fact.code == JOB_REMOVED else COMPLETED, fact.code, fact.time)


def stopped(table: JobTable, job: JobState, fact: Stopped) -> None:
    job.outcome = fact if job.status != HELD else None
    job.hold_stderr = fact.stderr
    job.peak_memory_kib = fact.peak_memory_kib
    _end_launch_without_exit(table, job, fact.time)


def interrupted(table: JobTable, job: JobState, fact: Interrupted) -> None:
    job.losses += fact.how == "lost"
    _end_launch_without_exit(table, job, fact.time)


def refused(table: JobTable, job: JobState, fact: Refused) -> None:
    job.refusal, job.is_submit_failure = fact.reason, fact.is_submit_failure
    table.stuck[job] = None
    _end_launch_without_exit(table, job, fact.time)


def waiting(table: JobTable, job: JobState, fact: Waiting) -> None:
    job.waiting_reason = fact.reason
    if job.is_unknown != fact.is_unknown:
        job.is_unknown = fact.is_unknown
        table.agenda.jobs[job] = None
    job.backend_id = fact.backend_id or job.backend_id
    if fact.for_room:
        table.awaiting_room[job] = None
        if not fact.takes_slot:
            job.cluster.dag.set_counted(job.cluster.node, False)
    else:
        _stop_awaiting_room(table, job)


def suspended(table: JobTable, job: JobState, fact: Suspended) -> None:
    """Its start moves on by the time that it stood still, so that no expression or forecast counts that."""
    seconds = fact.seconds - (job.suspension.seconds if job.suspension else 0)
    job.suspension = fact
    job.started, job.first_started = job.started + seconds, job.first_started + seconds
    if job.status == RUNNING:
        job.entered += seconds
    table.agenda.jobs[job] = None


def progressed(table: JobTable, job: JobState, fact: Progress) -> None:
    job.progress = fact
    job.peak_memory_kib = max(job.peak_memory_kib, fact.memory_kib)


def checkpoint_chosen(table: JobTable, job: JobState, fact: CheckpointChosen) -> None:
    if fact.number != job.checkpoint_number:
        job.checkpoint_number, job.has_checkpoint, job.starts_afresh = fact.number, False, True
    job.inherited_checkpoint = fact.inherited
    job.has_checkpoint |= bool(fact.inherited)


def checkpointed(table: JobTable, job: JobState, fact: Checkpointed) -> None:
    job.has_checkpoint = True


def chirped(table: JobTable, job: JobState, fact: Chirped) -> None:
    job.chirped, job.chirp_updates = fact.laid_over(job.chirped), fact.updates
    for name, text in fact.attributes.items():
        if name.lower() == "requestmemory" and text.isdecimal():
            job.memory_mib, job.static_ad = int(text), None
    table.agenda.jobs[job] = table.agenda.dags[job.cluster.dag] = None


def held(table: JobTable, job: JobState, fact: JobHeld | HeldThere) -> None:
    if isinstance(fact, HeldThere) and job.status == HELD:
        if not job.removal:
            table.unconfirmed.pop(job, None)  # the backend has carried out our hold
            job.waiting_reason = ""
        return
    if isinstance(fact, JobHeld) and job.tag is not None:
        table.unconfirmed.setdefault(job, fact.time)
    job.hold, job.outcome = fact, None
    job.holds += 1
    job.hold_codes = {**job.hold_codes, fact.code: job.hold_codes.get(fact.code, 0) + 1}
    job.cluster.holds += fact.code != HoldCode.USER_REQUEST
    job.cancel_owed = job.tag is not None and (isinstance(fact, JobHeld) or job.removal is not None)
    if job.ended and not job.hold_stderr:
        job.hold_stderr = job.ended.stderr
    _leave_queue(job)
    _move(table, job, HELD, fact.time)
    table.stuck[job] = None
    cluster, dag = job.cluster, job.cluster.dag
    if (
        fact.code != HoldCode.SUBMITTED_ON_HOLD
        and dag.specs[cluster.node].hold
        and not dag.stops(cluster.node)
    ):
        dag.hold_scripts_owed.append(cluster.node)
        dag.agenda.dags[dag] = None
    if 0 < cluster.dag.settings.max_job_holds <= cluster.holds:
        table.remove_all(
            cluster, f"held {cluster.holds} times (DAGMAN_MAX_JOB_HOLDS), the last because: {fact.reason}"
        )


def released(table: JobTable, job: JobState, fact: JobReleased | ReleasedThere) -> None:
    job.cancel_owed = job.tag is not None and (isinstance(fact, JobReleased) or job.removal is not None)
    job.release_owed = False
    if not job.removal:
        table.unconfirmed.pop(job, None)
    job.losses = 0
    job.refusal = job.hold_stderr = job.cluster.unreadable = ""
    table.stuck.pop(job, None)
    _move(table, job, IDLE, fact.time)


def requeued(table: JobTable, job: JobState, fact: JobRequeued) -> None:
    job.outcome = None
    if fact.memory_mib:
        job.memory_mib, job.static_ad = fact.memory_mib, None
    if fact.disk_kib:
        job.disk_kib, job.static_ad = fact.disk_kib, None
    if job.removal:
        _finish(table, job, REMOVED, JOB_REMOVED, fact.time)
    else:
        table.stuck.pop(job, None)
        _move(table, job, IDLE, fact.time)


def requeued_there(table: JobTable, job: JobState, fact: RequeuedThere) -> None:
    job.waiting_reason = fact.reason
    _move(table, job, IDLE, fact.time)


def completed(table: JobTable, job: JobState, fact: JobCompleted) -> None:
    _finish(table, job, COMPLETED, fact.code, fact.time)


def removed(table: JobTable, job: JobState, fact: JobRemoved) -> None:
    job.removal = fact
    if job.tag is None:
        _finish(table, job, REMOVED, JOB_REMOVED, fact.time)
    else:
        job.cancel_owed = True
        table.unconfirmed.setdefault(job, fact.time)
        table.agenda.jobs[job] = None


def _end_launch(table: JobTable, job: JobState) -> None:
    assert job.tag is not None
    del table.live[job.tag]
    job.tag = job.progress = job.suspension = job.start_at = None
    job.cancel_owed = job.withdraw_owed = job.outdated = job.is_unknown = False
    job.waiting_reason = ""
    if table.unconfirmed or table.awaiting_room:
        table.unconfirmed.pop(job, None)
        _stop_awaiting_room(table, job)
    _leave_queue(job)
    if limit := job.cluster.limit:
        limit.ended(job)
    table.agenda.jobs[job] = None


def _stop_awaiting_room(table: JobTable, job: JobState) -> None:
    if job in table.awaiting_room:
        del table.awaiting_room[job]
        for dag, node in job.cluster.dag.with_outer_nodes(job.cluster.node):
            dag.set_counted(node, True)


def _end_launch_without_exit(table: JobTable, job: JobState, time: float) -> None:
    _end_launch(table, job)
    if job.removal:
        _finish(table, job, REMOVED, JOB_REMOVED, time)
    elif job.status == RUNNING:
        _move(table, job, IDLE, time)


def _move(table: JobTable, job: JobState, status: int, time: float) -> None:
    # As under DAGMan a held job counts as idle, so a fault that holds every job stops the submits.
    if change := (status in (IDLE, HELD)) - (job.status in (IDLE, HELD)):
        job.cluster.dag.count_idle(job.cluster, change)
    job.status, job.entered = status, time
    if status != RUNNING or job.cluster.submitted.policy:
        table.agenda.jobs[job] = None


def _finish(table: JobTable, job: JobState, status: int, code: int, time: float) -> None:
    _move(table, job, status, time)
    del table.agenda.jobs[job]
    table.stuck.pop(job, None)
    job.code, job.outcome = code, None
    cluster = job.cluster
    cluster.unfinished -= 1
    if code:
        cluster.failures += 1
        cluster.first_failure = cluster.first_failure or job
    if not cluster.unfinished:
        del table.clusters[cluster.submitted.cluster]
        moves.jobs_ended(cluster.dag, cluster)
    elif code and cluster.failed and cluster.dag.fails_fast(cluster.node):
        table.remove_all(cluster, "another job of its node failed")


def _leave_queue(job: JobState) -> None:
    if queue := job.counted_in:
        queue.waiting -= 1
        job.counted_in = None
