"""From the workers' records and Slurm's queue to events."""

import os
import time
from contextlib import suppress
from functools import partial

from dagman._backends.base.tasks import event_of
from dagman._backends.batch.launches import BatchLaunch, BatchLaunches, Last, Stage
from dagman._backends.batch.outcomes import Outcomes, is_success
from dagman._backends.batch.settings import SlurmSettings
from dagman._backends.batch.slurm import refusals, verdicts
from dagman._backends.batch.slurm.replies import (
    CONFIG_QUERY,
    ENDS,
    QUEUE_QUERY,
    QUEUED,
    Answer,
    CommandThread,
    QueueRow,
    RateLimit,
    cluster_in,
    rows_in,
)
from dagman._backends.worker.reports import WaitingReport
from dagman.backend import Ended, Refused, Started
from dagman.common.problems import InvalidInput, Problem, printable

_FIRST_GAP_SECONDS = 2  # between queries; it doubles up to poll_interval
_HURRY = 6  # how many times as often to ask while a launch waits for the answer
_QUERY_BURST = 12
_LEAST_GAP_SECONDS = 0.2
_SUCCESS_GAP_SECONDS = 1  # the least between two queries that only successes wait for
_STUCK_POLLS = 2  # for so many intervals a job stays queued for a reason that waiting does not remove
# scontrol has the same words for a cluster that does not exist and for a database that is down.
_UNKNOWN_CLUSTER, _UNKNOWN_CLUSTER_SECONDS = "is an invalid entry for", 10


class QueueWatcher:
    def __init__(self, tickets: BatchLaunches, lane: CommandThread) -> None:
        self._tickets = tickets
        self._spool = tickets.spool
        self._lane = lane
        self._answered_at = float("-inf")
        self._silence = ""  # why the last query failed
        self._outcomes = Outcomes(tickets)
        self._breaks_limit_alone = False
        self.start_afresh()

    @property
    def _settings(self) -> SlurmSettings:
        return self._tickets.settings

    def start_afresh(self) -> None:
        """With the settings as they are now."""
        self._pace = RateLimit(self._settings.poll_interval / _HURRY, _QUERY_BURST)
        self._gap = min(_FIRST_GAP_SECONDS, self._settings.poll_interval)
        self._unreachable_since: float | None = None

    def step(self, now: float) -> None:
        self._read_records(now)
        if self._tickets.live and not self._lane.busy and self._pace.allows(now) and self._is_due(now):
            self._pace.spend(now)
            if self._tickets.cluster:
                self._lane.run(QUEUE_QUERY, partial(self._queue_told, now))
            else:
                self._lane.run(CONFIG_QUERY, self._config_told)

    # Records

    def _read_records(self, now: float) -> None:
        live = list(self._tickets.live.values())
        try:
            names = self._spool.record_names(afresh=any(each.over_at and not each.result for each in live))
        except OSError as error:
            self._tickets.notice(_cannot_read(error))
            return
        folders: set[str] = set()
        settled: list[BatchLaunch] = []
        for ticket in live:
            tag = ticket.tag
            awaited = f"{tag}.{'result' if ticket.started else 'start'}"
            if not (ticket.result or ticket.last) and awaited in names:
                try:
                    self._read(ticket, now)
                except OSError as error:  # its result may be there, so it must not be given up
                    self._tickets.notice(_cannot_read(error))
                    continue
                if ticket.result:
                    job = ticket.launch.job
                    folders.update((job.folder, *map(os.path.dirname, filter(None, (job.output, job.error)))))
            if ticket.started and not ticket.last:
                self._read_news(ticket, names)
            if ticket.cancelled_at is None and f"{tag}.cancel" in names:
                ticket.cancelled_at = now
            if ticket.result or ticket.last or ticket.over_at is not None:
                settled.append(ticket)
        for folder in folders:
            with suppress(OSError):
                os.scandir(folder).close()  # an NFS client then sees the job's new files, for POST scripts
        for ticket in settled:
            self._outcomes.settle(ticket, now, is_slurm_silent=bool(self._silence))

    def _read(self, ticket: BatchLaunch, now: float) -> None:
        for event in map(event_of, self._spool.reports(ticket.tag)):
            if isinstance(event, Last) and not ticket.started:  # an earlier manager has ruled it out
                ticket.last = event
            elif isinstance(event, Last):
                ticket.evidence = self._spool.evidence(ticket.tag)
                ticket.result, ticket.result_at = event, now
            elif isinstance(event, Started) and not ticket.started:
                ticket.started = event
                ticket.note_begun(now)
                self._tickets.false_starts.pop(ticket.job_key, None)
                self._tickets.good_nodes.add(event.host.partition(".")[0])
            else:
                continue
            self._tickets.touch()

    def _read_news(self, ticket: BatchLaunch, names: set[str]) -> None:
        tickets, tag, claim = self._tickets, ticket.tag, ticket.started
        assert claim
        if not ticket.is_announced and (ticket.result or f"{tag}.started" in names):
            report = self._spool.latest(tag, "started")
            if report or isinstance(ticket.result, Ended):
                ticket.is_announced, ticket.waiting = True, ""
                began = report.time if report else claim.time
                tickets.emit(Started(began, tag, claim.host, ticket.job_id or claim.backend_id))
                tickets.tell_waiting(ticket, "")  # of a cancel that is under way
        if ticket.result:
            return
        if (
            f"{tag}.waiting" in names
            and isinstance(report := self._spool.latest(tag, "waiting"), WaitingReport)
            and report.reason != ticket.shortage
        ):
            ticket.shortage = report.reason
            tickets.tell_waiting(ticket, ticket.shortage)
        if (
            f"{tag}.progress" in names
            and (report := self._spool.latest(tag, "progress"))
            and report != ticket.progress
        ):
            ticket.progress = report
            tickets.emit(event_of(report))

    # Slurm

    def _is_due(self, now: float) -> bool:
        idle = now - self._answered_at
        if not self._tickets.cluster or self._silence:
            return idle >= (self._gap if self._silence else 0)
        is_any_sent = False
        for ticket in self._tickets.live.values():
            if ticket.is_gone or ticket.stage is Stage.SENDING:
                continue
            if ticket.stage is Stage.UNSENT:
                is_any_sent = is_any_sent or bool(
                    ticket.batch
                )  # refused: the user's queue tells whether for good
                continue
            is_any_sent = is_any_sent or now - ticket.since >= _LEAST_GAP_SECONDS
            if ticket.seen_at is None or ticket.stage is Stage.UNSURE:
                return True
            if ticket.result and is_success(ticket.result) and idle < _SUCCESS_GAP_SECONDS:
                continue
            asked_for = ticket.scancelled_at or (ticket.result_at if ticket.result else None)
            # The longer an answer fails to come, the less often it is asked for.
            if asked_for is not None and (age := now - asked_for) > _LEAST_GAP_SECONDS and idle > age / 2:
                return True
        return is_any_sent and idle >= self._gap

    def _config_told(self, answer: Answer) -> None:
        cluster = cluster_in(answer.output)
        if not self._is_sound(answer, cluster is not None) or not cluster:
            self._refuse_if_hopeless(answer)
            return
        for ticket in self._tickets.live.values():
            if ticket.batch and ticket.batch.owner != cluster.owner:
                message = f"this run has Slurm jobs of {ticket.batch.owner}, and you are {cluster.owner}"
                raise InvalidInput(Problem(message, hint="Go on with it there, so that no job runs twice."))
        self._tickets.cluster = cluster

    def _refuse_if_hopeless(self, answer: Answer) -> None:
        """Slurm has never answered this manager. Launches that it may have already must wait all the same."""
        tickets, now = self._tickets, time.monotonic()
        if refusals.failure_of(answer) is refusals.CommandFailure.OUTAGE:
            self._unreachable_since = None
            return
        self._unreachable_since = self._unreachable_since or now
        has_worked = any(ticket.batch for ticket in tickets.live.values())
        patience = refusals.patience(self._settings.poll_interval, has_worked)
        advice = 'Run dag where "scontrol show config" works.'
        if _UNKNOWN_CLUSTER in answer.errors and not has_worked:
            patience = _UNKNOWN_CLUSTER_SECONDS
            advice = f"Check cluster in [{self._settings.table}] of dagman.toml, and $SLURM_CLUSTERS."
        if now - self._unreachable_since >= patience:
            for ticket in [each for each in tickets.live.values() if not each.batch]:
                reason = f"Slurm cannot be reached: {answer.complaint}. {advice}"
                tickets.conclude(ticket, Refused(time.time(), ticket.tag, reason))

    def _queue_told(self, asked_at: float, answer: Answer) -> None:
        # A site's script around squeue can lose its exit code, and an empty queue would mean that all is lost.
        listed = rows_in(answer.output)
        is_down = not listed and refusals.failure_of(answer) is refusals.CommandFailure.OUTAGE
        has_failed = answer.code or is_down or "slurm_load_jobs error" in answer.errors + answer.output
        if not self._is_sound(answer, not has_failed):
            return
        # An sbatch whose outcome was unsure can leave two jobs for one launch, of which only one runs it.
        rows: dict[tuple[str, int], list[QueueRow]] = {}
        # Some sites wrap sbatch so that Slurm never sees our script's path. A job is then known by the id that
        # sbatch has just given, or by id and node together.
        others: dict[str | tuple[str, str], list[QueueRow]] = {}
        self._tickets.is_queue_empty = all(row.state in ENDS for row in listed)
        self._breaks_limit_alone = verdicts.breaks_limit_alone(listed)
        for row in listed:
            if row.batch.startswith(self._spool.mark):
                rows.setdefault((row.batch, row.position), []).append(row)
            else:
                others[row.id] = others[row.number, row.nodes] = [row]
        for ticket in list(self._tickets.live.values()):
            if ticket.batch:
                own = rows.pop((ticket.batch.name, ticket.position), []) or others.get(ticket.job_id, [])
                if not own and (started := ticket.started):
                    own = others.get((started.backend_id, started.host.partition(".")[0]), [])
                if ticket.stage in (Stage.SENT, Stage.UNSURE) and ticket.since <= asked_at:
                    self._update(ticket, min(own, key=partial(_doubt, ticket), default=None), asked_at)
        self._tickets.strays.update(row.id for own in rows.values() for row in own if row.state in QUEUED)

    def _is_sound(self, answer: Answer, is_sound: bool) -> bool:
        """A failed query says nothing of any job."""
        tickets, before = self._tickets, self._silence
        self._answered_at = time.monotonic()
        self._gap = min(
            _FIRST_GAP_SECONDS / 2 if is_sound == bool(before) else 2 * self._gap,
            self._settings.poll_interval,
        )
        self._silence = "" if is_sound else f"Slurm does not answer: {answer.complaint}"
        if self._silence:
            tickets.notice(f"{self._silence}. Jobs keep their state until it does.")
        if self._silence or before:
            for ticket in tickets.live.values():
                tickets.tell_waiting(ticket, self._silence)
        return is_sound

    def _update(self, ticket: BatchLaunch, row: QueueRow | None, asked_at: float) -> None:
        tickets, now = self._tickets, time.monotonic()
        if not row and ticket.stage is Stage.UNSURE and ticket.begun_at is None:
            ticket.stage = Stage.UNSENT
            return
        ticket.stage = Stage.SENT
        if row:
            ticket.job_id, ticket.seen_at = row.id, now
        ticket.state = row.state if row else ""
        if ticket.fate:
            return
        if not row or self._is_over(ticket, row, asked_at):
            if ticket.over_at is None:
                ticket.over_at = now
                tickets.touch()
            ticket.fate = row
            return
        ticket.over_at = None
        if not (ticket.started and row.state == "PENDING"):  # it started after the question was put
            tickets.tell_waiting(ticket, verdicts.why_waiting(row) or ticket.shortage)
        self._give_up_if_stuck(ticket, row, now)

    def _give_up_if_stuck(self, ticket: BatchLaunch, row: QueueRow, now: float) -> None:
        advice, patience = verdicts.lasting_trouble(row), _STUCK_POLLS * self._settings.poll_interval
        if self._breaks_limit_alone:  # the reason can lag behind the end of the user's last job
            advice = "It asks for more than you may use at once in its QOS."
            patience = refusals.patience(self._settings.poll_interval, has_worked=False)
        if not advice:
            ticket.stuck_since = None
        elif ticket.stuck_since is None:
            ticket.stuck_since = now
        elif now - ticket.stuck_since >= patience:
            reason = f"Slurm would never start job {row.id} ({printable(row.reason)}). {advice}"
            self._tickets.rule_out(ticket, Refused(time.time(), ticket.tag, reason))

    def _is_over(self, ticket: BatchLaunch, row: QueueRow, asked_at: float) -> bool:
        if row.state in QUEUED:  # requeued in spite of --no-requeue, if it had begun before we asked
            return ticket.is_run_by(row) and ticket.begun_at is not None and ticket.begun_at <= asked_at
        # A sick node can keep a job COMPLETING for hours after its worker is done.
        is_stuck = ticket.result is not None and asked_at - ticket.result_at > self._settings.file_wait
        is_ruled_out = ticket.last is not None and row.state == "COMPLETING"
        return row.state in ENDS or is_stuck or is_ruled_out


def _doubt(ticket: BatchLaunch, row: QueueRow) -> tuple[bool, bool]:
    """Least for the job that runs the launch, or else for one that yet may."""
    return not ticket.is_run_by(row), row.state in ENDS


def _cannot_read(error: OSError) -> str:
    return f"Cannot read the results of Slurm jobs: {error.strerror}. Trying again."
