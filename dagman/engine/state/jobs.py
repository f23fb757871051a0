"""How facts move a job between idle, running, held, removed and completed."""

from dagman.backend import (
    JOB_REMOVED,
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
    Waiting,
)
from dagman.engine.facts import JobCompleted, JobHeld, JobReleased, JobRemoved, JobRequeued, Launched
from dagman.engine.state.agenda import Agenda
from dagman.engine.state.cluster import COMPLETED, HELD, IDLE, REMOVED, RUNNING, Cluster, JobState


class JobTable:
    """Every unfinished job of a run. Each method named for a fact applies it."""

    def __init__(self, agenda: Agenda) -> None:
        self._agenda = agenda
        self.clusters: dict[int, Cluster] = {}
        self.live: dict[str, JobState] = {}  # by tag
        self.stuck: dict[JobState, None] = {}  # held or refused
        self.awaiting_room: dict[JobState, None] = {}
        # Told to stop, and not yet known to have: by job, when it was told.
        self.unconfirmed: dict[JobState, float] = {}

    def add(self, cluster: Cluster) -> None:
        self.clusters[cluster.submitted.cluster] = cluster
        cluster.dag.count_idle(cluster, len(cluster.jobs))
        self.review(cluster)

    def find(self, cluster: int, process: int) -> JobState | None:
        found = self.clusters.get(cluster)
        return found.jobs[process] if found and not found.jobs[process].finished else None

    def review(self, cluster: Cluster) -> None:
        for job in cluster.jobs:
            if not job.finished:
                self._agenda.jobs[job] = None

    def doom(self, cluster: Cluster, reason: str) -> None:
        if not cluster.doom:
            cluster.doom = reason
            self.review(cluster)

    def recall(self, job: JobState) -> None:
        """Get it back from its backend, unless it has begun."""
        job.withdraw_owed = job.tag is not None and job.status == IDLE
        self._agenda.jobs[job] = None

    def launched(self, job: JobState, fact: Launched) -> None:
        job.tag, job.backend = fact.tag, fact.backend
        if job.launches:
            job.backend_id = ""  # that of its last launch
        job.launches = int(fact.tag.rpartition(".")[2])
        self.live[fact.tag] = job
        if venue := job.cluster.venue:
            venue.waiting += 1
            job.counted_in = venue

    def started(self, job: JobState, fact: Started) -> None:
        job.starts += 1
        job.started, job.host, job.backend_id = fact.time, fact.host, fact.backend_id
        job.first_started = job.first_started or fact.time
        job.cluster.begun = True
        job.waiting_reason = ""
        if self.awaiting_room:
            self._stop_awaiting_room(job)
        _leave_queue(job)
        if job.status == IDLE:
            job.cancel_owed &= job.removal is not None  # a release has been carried out
            self._move(job, RUNNING, fact.time)

    def ended(self, job: JobState, fact: Ended) -> None:
        self._land(job)
        job.ended = fact
        job.completions += 1
        job.peak_memory_kib = fact.peak_memory_kib
        if job.cluster.submitted.policy:
            job.outcome = fact
        else:
            # This holds even if its removal was under way: work that finished is not thrown away.
            self._finish(job, REMOVED if fact.code == JOB_REMOVED else COMPLETED, fact.code, fact.time)

    def stopped(self, job: JobState, fact: Stopped) -> None:
        job.outcome = fact if job.status != HELD else None
        job.hold_stderr = fact.stderr
        job.peak_memory_kib = fact.peak_memory_kib
        self._land_without_exit(job, fact.time)

    def interrupted(self, job: JobState, fact: Interrupted) -> None:
        job.losses += fact.how == "lost"
        self._land_without_exit(job, fact.time)

    def refused(self, job: JobState, fact: Refused) -> None:
        job.refusal = fact.reason
        self.stuck[job] = None
        self._land_without_exit(job, fact.time)

    def waiting(self, job: JobState, fact: Waiting) -> None:
        job.waiting_reason = fact.reason
        job.backend_id = fact.backend_id or job.backend_id
        if fact.for_room:
            self.awaiting_room[job] = None
            if not fact.takes_slot:
                job.cluster.dag.set_counted(job.cluster.node, False)
        else:
            self._stop_awaiting_room(job)

    def progressed(self, job: JobState, fact: Progress) -> None:
        job.progress = fact
        job.peak_memory_kib = max(job.peak_memory_kib, fact.memory_kib)

    def held(self, job: JobState, fact: JobHeld | HeldThere) -> None:
        if isinstance(fact, HeldThere) and job.status == HELD:
            if not job.removal:
                self.unconfirmed.pop(job, None)  # the backend has carried out our hold
                job.waiting_reason = ""
            return
        if isinstance(fact, JobHeld) and job.tag is not None:
            self.unconfirmed.setdefault(job, fact.time)
        job.hold, job.outcome = fact, None
        job.holds += 1
        job.hold_codes = {**job.hold_codes, fact.code: job.hold_codes.get(fact.code, 0) + 1}
        job.cluster.holds += fact.code != HoldCode.USER_REQUEST
        job.cancel_owed = job.tag is not None and (isinstance(fact, JobHeld) or job.removal is not None)
        if job.ended and not job.hold_stderr:
            job.hold_stderr = job.ended.stderr
        _leave_queue(job)
        self._move(job, HELD, fact.time)
        self.stuck[job] = None
        cluster = job.cluster
        if fact.code != HoldCode.SUBMITTED_ON_HOLD:
            cluster.dag.job_held(cluster.node)
        if 0 < cluster.dag.settings.max_job_holds <= cluster.holds:
            self.doom(
                cluster, f"held {cluster.holds} times (DAGMAN_MAX_JOB_HOLDS), the last because: {fact.reason}"
            )

    def released(self, job: JobState, fact: JobReleased | ReleasedThere) -> None:
        job.cancel_owed = job.tag is not None and (isinstance(fact, JobReleased) or job.removal is not None)
        job.release_owed = False
        if not job.removal:
            self.unconfirmed.pop(job, None)
        job.losses = 0
        job.refusal = job.hold_stderr = job.cluster.unreadable = ""
        self.stuck.pop(job, None)
        self._move(job, IDLE, fact.time)

    def requeued(self, job: JobState, fact: JobRequeued) -> None:
        job.outcome = None
        if fact.memory_mib:
            job.memory_mib, job.static_ad = fact.memory_mib, None
        if job.removal:
            self._finish(job, REMOVED, JOB_REMOVED, fact.time)
        else:
            self.stuck.pop(job, None)
            self._move(job, IDLE, fact.time)

    def requeued_there(self, job: JobState, fact: RequeuedThere) -> None:
        job.waiting_reason = fact.reason
        self._move(job, IDLE, fact.time)

    def completed(self, job: JobState, fact: JobCompleted) -> None:
        self._finish(job, COMPLETED, fact.code, fact.time)

    def removed(self, job: JobState, fact: JobRemoved) -> None:
        job.removal = fact
        if job.tag is None:
            self._finish(job, REMOVED, JOB_REMOVED, fact.time)
        else:
            job.cancel_owed = True
            self.unconfirmed.setdefault(job, fact.time)
            self._agenda.jobs[job] = None

    def _land(self, job: JobState) -> None:
        """Its launch is over."""
        assert job.tag is not None
        del self.live[job.tag]
        job.tag = job.progress = job.start_at = None
        job.cancel_owed = job.withdraw_owed = job.outdated = False
        job.waiting_reason = ""
        if self.unconfirmed or self.awaiting_room:
            self.unconfirmed.pop(job, None)
            self._stop_awaiting_room(job)
        _leave_queue(job)
        self._agenda.jobs[job] = None

    def _stop_awaiting_room(self, job: JobState) -> None:
        if job in self.awaiting_room:
            del self.awaiting_room[job]
            for dag, node in job.cluster.dag.with_outer_nodes(job.cluster.node):
                dag.set_counted(node, True)

    def _land_without_exit(self, job: JobState, time: float) -> None:
        self._land(job)
        if job.removal:
            self._finish(job, REMOVED, JOB_REMOVED, time)
        elif job.status == RUNNING:
            self._move(job, IDLE, time)

    def _move(self, job: JobState, status: int, time: float) -> None:
        # As under DAGMan a held job counts as idle, so a fault that holds every job stops the submits.
        if change := (status in (IDLE, HELD)) - (job.status in (IDLE, HELD)):
            job.cluster.dag.count_idle(job.cluster, change)
        job.status, job.entered = status, time
        if status != RUNNING or job.cluster.submitted.policy:
            self._agenda.jobs[job] = None

    def _finish(self, job: JobState, status: int, code: int, time: float) -> None:
        self._move(job, status, time)
        del self._agenda.jobs[job]
        self.stuck.pop(job, None)
        job.code, job.outcome = code, None
        cluster = job.cluster
        cluster.unfinished -= 1
        if code:
            cluster.failures += 1
            cluster.first_failure = cluster.first_failure or job
        if not cluster.unfinished:
            del self.clusters[cluster.submitted.cluster]
            cluster.dag.jobs_ended(cluster)
        elif code and cluster.failed and cluster.dag.fails_fast(cluster.node):
            self.doom(cluster, "another job of its node failed")


def _leave_queue(job: JobState) -> None:
    if venue := job.counted_in:
        venue.waiting -= 1
        job.counted_in = None
