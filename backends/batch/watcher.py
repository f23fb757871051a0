"""From the workers' records and the batch system's queue to events."""

import math
import os
import shlex
import time
from functools import partial

from dagman._backends.base.commands import Answer, CommandThread, RateLimit
from dagman._backends.base.launches import LastEvent
from dagman._backends.batch.dialect import CommandFailure, QueueRow, QueueState
from dagman._backends.batch.inquiries import Inquiries
from dagman._backends.batch.launches import COMMAND_SECONDS, BatchLaunch, BatchLaunches, News, State
from dagman._backends.batch.outcomes import Outcomes, is_success
from dagman._backends.batch.spool import LaunchRecords
from dagman._backends.worker.system.disks import refresh_folders
from dagman.backend import Checkpointed, Chirped, Ended, Progress, Refused, Started, Waiting
from dagman.common.problems import InvalidInput, Problem, printable

_FIRST_GAP_SECONDS = 2  # between queries; it doubles up to poll_interval
_HURRY = 6  # how many times as often to ask while a launch waits for the answer
_QUERY_BURST = 12
_LEAST_GAP_SECONDS = 0.2
_SUCCESS_GAP_SECONDS = 1  # the least between two queries that only successes wait for
_STUCK_POLLS = 2  # for so many intervals a job stays queued for a reason that waiting does not remove
_UNKNOWN_CLUSTER_SECONDS = 10  # a database that is down can pass for a cluster that does not exist


class QueueWatcher:
    def __init__(self, table: BatchLaunches, commands: CommandThread) -> None:
        self._table = table
        self._spool = table.spool
        self._commands = commands
        self._answered_at = -math.inf
        self._silence = ""  # why the last query failed
        self._outcomes = Outcomes(table)
        self._stuck_since: dict[str, float] = {}  # by tag: queued for a reason that waiting does not remove
        self.start_afresh()

    def start_afresh(self) -> None:
        """With the settings as they are now."""
        self._pace = RateLimit(self._table.settings.poll_interval / _HURRY, _QUERY_BURST)
        self._gap = min(_FIRST_GAP_SECONDS, self._table.settings.poll_interval)
        self._unreachable_since: float | None = None
        self._inquiries = Inquiries(self._table, self._commands)

    def step(self, now: float) -> None:
        self._read_records(now)
        table = self._table
        if table.live and not self._commands.busy and self._pace.allows(now) and self._is_due(now):
            self._pace.spend(now)
            if table.cluster:
                words = table.dialect.queue_command(
                    self._spool.host.facts.user_id, self._spool.host.facts.user_name
                )
                self._commands.run(words, partial(self._queue_told, now), COMMAND_SECONDS)
            else:
                self._commands.run(table.dialect.cluster_command(), self._cluster_told, COMMAND_SECONDS)

    # Records

    def _read_records(self, now: float) -> None:
        live = list(self._table.live.values())
        if not any(each.batch for each in live):
            return
        try:
            names = self._spool.record_names(afresh=any(each.is_over and not each.result for each in live))
        except OSError as error:
            self._cannot_read(error.strerror)
            return
        found = self._spool.read({each.tag: kinds for each in live if (kinds := _kinds_to_read(each, names))})
        folders: set[str] = set()
        to_settle: list[BatchLaunch] = []
        for entry in live:
            if records := found.get(entry.tag):
                if records.error:  # its result may be there, so it must not be given up
                    self._cannot_read(records.error)
                    continue
                self._take_start_and_result(entry, records)
                if entry.started and not entry.last:
                    self._tell_latest(entry, entry.started, records)
                if entry.result:
                    job = entry.launch.job
                    folders.update((job.folder, *map(os.path.dirname, filter(None, (job.output, job.error)))))
            entry.is_cancelled |= f"{entry.tag}.cancel" in names
            if entry.result or entry.is_over:
                to_settle.append(entry)
        refresh_folders(folders)  # for POST scripts
        for entry in to_settle:
            self._outcomes.settle(entry, now, is_system_silent=bool(self._silence))

    def _cannot_read(self, cause: str | None) -> None:
        self._table.notice(f"Cannot read the results of {self._table.system} jobs: {cause}. Trying again.")

    def _take_start_and_result(self, entry: BatchLaunch, records: LaunchRecords) -> None:
        for event in records.start_and_result:
            if isinstance(event, LastEvent) and not entry.started:  # an earlier manager has ruled it out
                entry.last = event
                entry.note(News.DECIDED)
            elif isinstance(event, LastEvent):
                entry.evidence, entry.result = records.evidence, event
                entry.note(News.RESULT)
            elif isinstance(event, Started) and not entry.started:
                entry.started = event
                entry.note(News.BEGAN)
                self._table.false_starts.pop(entry.job_key, None)
                self._table.good_nodes.add(event.host.partition(".")[0])
            else:
                continue
            self._table.touch()

    def _tell_latest(self, entry: BatchLaunch, claim: Started, records: LaunchRecords) -> None:
        table = self._table
        began = next((event for event in records.latest if isinstance(event, Started)), None)
        if not entry.is_announced and (began or isinstance(entry.result, Ended)):
            entry.is_announced, entry.waiting = True, None
            table.emit(
                Started((began or claim).time, entry.tag, claim.host, entry.job_id or claim.backend_id)
            )
            table.explain(entry, "")  # of a cancel that is under way
        for event in records.latest:
            if isinstance(event, Checkpointed) and event != entry.checkpointed:
                entry.checkpointed = event
                table.emit(event)
        for event in records.latest:
            if isinstance(event, Chirped) and entry.is_announced and event.updates > entry.chirp_updates:
                entry.chirp_updates = event.updates
                table.emit(event)
        for event in () if entry.result else records.latest:
            if isinstance(event, Waiting) and event.reason != entry.shortage:
                entry.shortage = event.reason
                table.explain(entry, entry.shortage)
            elif isinstance(event, Progress) and event != entry.progress:
                entry.progress = event
                table.emit(event)

    # The queue

    def _is_due(self, now: float) -> bool:
        idle = now - self._answered_at
        if not self._table.cluster or self._silence:
            return idle >= (self._gap if self._silence else 0)
        is_any_sent = False
        for entry in self._table.live.values():
            if entry.is_over or entry.sent_at == math.inf:
                continue
            if entry.state is State.UNSENT:  # if it was refused, the user's queue tells whether for good
                is_any_sent |= bool(entry.batch)
                continue
            is_any_sent |= now - entry.sent_at >= _LEAST_GAP_SECONDS
            if entry.seen_at == -math.inf:
                return True
            if is_success(entry.result) and idle < _SUCCESS_GAP_SECONDS:
                continue
            end_expected_at = entry.cancel_taken_at or (entry.since if entry.state is State.REPORTED else now)
            # The longer an end fails to show, the less often it is asked for.
            if _LEAST_GAP_SECONDS < now - end_expected_at < 2 * idle:
                return True
        return is_any_sent and idle >= self._gap

    def _cluster_told(self, answer: Answer) -> None:
        cluster = self._table.dialect.cluster_in(answer)
        self._note_answer(answer, has_worked=cluster is not None)
        if not cluster:
            self._refuse_if_hopeless(answer)
            return
        owner = self._spool.owner_on(cluster)
        for entry in self._table.live.values():
            if entry.batch and entry.batch.owner != owner:
                message = (
                    f"this run has {self._table.system} jobs of {entry.batch.owner}, and you are {owner}"
                )
                raise InvalidInput(Problem(message, hint="Go on with it there, so that no job runs twice."))
        self._table.cluster = cluster

    def _refuse_if_hopeless(self, answer: Answer) -> None:
        """The system has never answered this manager. Launches that it may have already must wait all the same."""
        table, dialect, now = self._table, self._table.dialect, time.monotonic()
        if dialect.failure_of(answer, 1, False) is CommandFailure.OUTAGE:
            self._unreachable_since = None
            return
        self._unreachable_since = self._unreachable_since or now
        has_worked = any(entry.batch for entry in table.live.values())
        advice = None if has_worked else dialect.advice_on_unknown_cluster(answer)
        retry_seconds = _UNKNOWN_CLUSTER_SECONDS if advice else table.settings.retry_seconds(has_worked)
        if now - self._unreachable_since >= retry_seconds:
            advice = advice or f'Run dag where "{shlex.join(dialect.cluster_command())}" works.'
            for entry in [each for each in table.live.values() if not each.batch]:
                reason = f"{table.system} cannot be reached: {answer.complaint}. {advice}"
                table.conclude(Refused(time.time(), entry.tag, reason))

    def _queue_told(self, asked_at: float, answer: Answer) -> None:
        table, state_of = self._table, self._table.dialect.state_of
        listed = table.dialect.rows_in(answer)
        self._note_answer(answer, has_worked=listed is not None)
        if listed is None:
            return
        # A submit command whose outcome was unsure can leave two jobs for one launch, of which only one runs it.
        rows: dict[tuple[str, int], list[QueueRow]] = {}
        # Some sites wrap that command so that the system never sees our script's path. A job is then known by the
        # id that the command has just given, or by id and node together.
        others: dict[str | tuple[str, str], list[QueueRow]] = {}
        table.is_queue_empty = all(state_of(row).is_over for row in listed)
        for row in listed:
            if row.batch.startswith(self._spool.mark):
                rows.setdefault((row.batch, row.position), []).append(row)
            else:
                others[row.id] = others[row.number, row.nodes] = [row]
        trouble_of_all = table.dialect.trouble_of_all(listed)
        stuck_before, self._stuck_since = self._stuck_since, {}
        for entry in [each for each in table.live.values() if each.batch]:
            assert entry.batch
            own = rows.pop((entry.batch.name, entry.position), []) or others.get(entry.job_id, [])
            if not own and (started := entry.started):
                own = others.get((started.backend_id, started.host.partition(".")[0]), [])
            if entry.state is not State.UNSENT and entry.sent_at <= asked_at:
                # The job that runs the launch counts, or else one that yet may.
                best = min(
                    own, key=lambda row: (not entry.is_run_by(row), state_of(row).is_over), default=None
                )
                if self._update(entry, best, asked_at) is News.ALIVE and best:
                    self._give_up_if_stuck(entry, best, stuck_before.get(entry.tag), trouble_of_all)
        table.strays.update(
            row.id for own in rows.values() for row in own if state_of(row) is QueueState.QUEUED
        )

    def _note_answer(self, answer: Answer, has_worked: bool) -> None:
        """A failed query says nothing of any job."""
        table, was_silent = self._table, bool(self._silence)
        self._answered_at = time.monotonic()
        self._silence = "" if has_worked else f"{table.system} does not answer: {answer.complaint}"
        has_changed = was_silent != bool(self._silence)
        self._gap = min(
            _FIRST_GAP_SECONDS / 2 if has_changed else 2 * self._gap, table.settings.poll_interval
        )
        if self._silence:
            table.notice(f"{self._silence}. Jobs keep their state until it does.")
        if self._silence or was_silent:
            for entry in table.live.values():
                table.explain(entry, self._silence)

    def _update(self, entry: BatchLaunch, row: QueueRow | None, asked_at: float) -> News:
        table = self._table
        entry.queue_state = table.dialect.state_of(row) if row else None
        if row:
            entry.job_id, entry.time_limit, entry.seen_at = row.id, row.time_limit, time.monotonic()
        news = (
            News.MISSING if not row else News.ENDED if self._has_ended(entry, row, asked_at) else News.ALIVE
        )
        was_over = entry.is_over
        entry.note(news)
        if entry.is_over and not was_over:
            table.touch()
        if news is News.ENDED:
            entry.fate = entry.fate or row
        elif row and not (entry.started and entry.queue_state is QueueState.QUEUED):
            # Not for one that has started since we asked.
            table.explain(entry, table.dialect.why_waiting(row) or entry.shortage)
        return news

    def _has_ended(self, entry: BatchLaunch, row: QueueRow, asked_at: float) -> bool:
        state = self._table.dialect.state_of(row)
        if entry.state is State.LEAVING:
            return state.is_over or state is QueueState.ENDING
        if entry.fate:
            return True
        if state is QueueState.QUEUED:  # requeued against our wish, if it had begun before we asked
            return entry.is_run_by(row) and entry.since <= asked_at
        # A sick node can keep a job ENDING for hours after its worker is done.
        is_overdue = entry.state is State.REPORTED and asked_at - entry.since > self._table.settings.file_wait
        return state.is_over or is_overdue

    def _give_up_if_stuck(
        self, entry: BatchLaunch, row: QueueRow, since: float | None, of_all: str | None
    ) -> None:
        table, now = self._table, time.monotonic()
        advice = of_all or table.dialect.lasting_trouble(row)
        if not advice and entry.queue_state is QueueState.QUEUED:
            advice = self._inquiries.trouble_of(entry, row)
        if advice:
            since = self._stuck_since[entry.tag] = since or now
            # A reason that all jobs share can lag behind the end of the user's last job.
            seconds = (
                table.settings.retry_seconds(False) if of_all else _STUCK_POLLS * table.settings.poll_interval
            )
            # An allocation's jobs wait for it, and a smaller one may start at once.
            is_allocation = entry.launch.cluster < 0
            if now - since >= seconds or (is_allocation and not of_all):
                reason = f"{table.system} would never start job {row.id} ({printable(row.reason)}). {advice}"
                table.rule_out(Refused(time.time(), entry.tag, reason))
                if is_allocation:  # so that the fate of the next is soon known
                    self._gap = min(self._gap, _FIRST_GAP_SECONDS / 2)


def _kinds_to_read(entry: BatchLaunch, names: set[str]) -> list[str]:
    if entry.result or entry.last:
        return []
    has_news = f"{entry.tag}.{'result' if entry.started else 'start'}" in names
    if not (has_news or entry.started):
        return []
    kinds = [kind for kind in ("waiting", "progress", "checkpointed") if f"{entry.tag}.{kind}" in names]
    if not entry.is_announced and (has_news or f"{entry.tag}.started" in names):
        kinds.append("started")
    if entry.launch.job.supervision.chirp:  # whatever the listing says, which may be older than the result
        kinds.append("chirped")
    return [*kinds, "result"] if has_news else kinds
