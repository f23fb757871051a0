"""What to do next: follow the log, pass on orders, submit, and check the log against the queue."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from dagman._backends.base.synced_ends import SyncedEnds
from dagman._backends.base.threaded import ThreadedBackend
from dagman._backends.htcondor import holds
from dagman._backends.htcondor.description import (
    RUN_ATTRIBUTE,
    TAG_ATTRIBUTE,
    Submission,
    clusters_of,
    commands_of,
    text_of,
    why_unwritable,
)
from dagman._backends.htcondor.folder import CondorFolder
from dagman._backends.htcondor.giving_up import LOCKED_OUT_SECONDS, RENEW, SubmitFailures
from dagman._backends.htcondor.launches import HELD, CondorLaunch, CondorLaunches
from dagman._backends.htcondor.log import Code, Record
from dagman._backends.htcondor.schedd import (
    ORDERS,
    TOOLS,
    FailedFileCheck,
    LoginRefused,
    MaybeSubmitted,
    NoAnswer,
    NoCredential,
    Order,
    OverLimit,
    Rejected,
    Schedd,
)
from dagman._backends.htcondor.server_files import ServerFiles
from dagman._backends.htcondor.settings import HTCondorSettings, read_settings
from dagman.backend import JOB_REMOVED, Context, Ended, Event, HoldCode, Interrupted, Launch, Notice, Refused
from dagman.common.back_off import back_off
from dagman.common.problems import InvalidInput, Problem
from dagman.common.stand_in_mark import real_command
from dagman.job import Job
from dagman.language.classad import literal
from dagman.language.submit.clashes import sandbox_clashes

_LOG_SECONDS = (0.02, 1.0)  # the least and most between two looks at the log
_FIRST_RETRY_SECONDS = 0.5
_LAG_SECONDS = 10  # by which log, queue and history may lag behind each other
_CONFIRM_SECONDS = 3.0  # after which an order that has shown no effect is given again


class _Closing(Exception):
    """The manager is leaving, and waits for no tool."""


@dataclass
class _Routine:
    """Work that needs the schedd, and is done whenever it is needed."""

    work: Callable[[], None]
    is_needed: Callable[[], object]
    not_before: float = 0.0
    failures: int = 0  # in a row
    refused_since: float | None = None  # since when each try has had its login refused

    def is_due(self) -> bool:
        return bool(self.is_needed()) and time.monotonic() >= self.not_before

    def is_failing(self) -> bool:
        return bool(self.failures and self.is_needed())

    def postpone(self, seconds: float) -> None:
        self.not_before = time.monotonic() + seconds


class HTCondorBackend(ThreadedBackend):
    applies_policy = True
    queue_length = 1_000_000  # the schedd is a queue itself, and -maxidle keeps it short

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._use(read_settings(context.settings))
        if missing := next((tool for tool in TOOLS if not real_command(tool)), None):
            hint = "Run this on a pool's access point, with HTCondor's tools on PATH."
            raise InvalidInput(Problem(f"the htcondor backend needs {missing}, and finds none", hint=hint))
        self._folder = CondorFolder(context.folder, context.run_id)
        self._ends = SyncedEnds(anywhere=True)
        self._table = CondorLaunches(self.emit, self._has_exited)
        self._server_files = ServerFiles(context)
        self._has_submitted = False  # the schedd has taken jobs of this run, so its silence is an outage
        self._unsent: dict[str, Submission] = {}
        self._fresh: list[Submission] = []  # those of the unsent that are in no cluster yet
        self._clusters: deque[list[Submission]] = deque()
        self._doubtful: dict[str, Submission] = {}  # condor_submit failed, and may have submitted them
        self._ordering, self._judging, self._checking, self._submitting = self._routines = (
            _Routine(self._pass_on_orders, lambda: self._table.orders),
            _Routine(self._judge_holds, lambda: self._table.untold_holds),
            _Routine(self._check, lambda: self._table.live),
            _Routine(self._submit_next, lambda: self._unsent),
        )
        self._news_at = self._repeat_at = 0.0
        self._is_origin_in_doubt = False
        self._closing = False

    def _use(self, settings: HTCondorSettings) -> None:
        batch_name = self.context.folder.rpartition("/")[0].rpartition("/")[2].removesuffix(".run")
        self._settings = settings
        self._defaults = {"batch_name": batch_name, **settings.commands}
        self._lag = min(_LAG_SECONDS, settings.check_interval)
        self._schedd = Schedd(settings, self.context.run_id, self._while_a_tool_runs)
        self._failures = SubmitFailures()

    def _why_refused(self, job: Job) -> str | None:
        # The pool decides on sandboxes, so any job may get one unless it says otherwise.
        if job.commands.get("should_transfer_files", "").strip('"').upper() not in ("NO", "FALSE"):
            for clash in sandbox_clashes(job, list_folders=True):
                return f"{clash.message}. {clash.hint}"
        stated = job.commands.get("environment") or job.commands.get("env", "")
        for name, text in job.environment.items() if "\n" in stated else ():
            if "\n" in text and f"{name}=" in stated:
                return f"HTCondor cannot pass on the line break in the variable {name}. Send the value in a file."
        return why_unwritable(job, self.context.folder)

    # In the manager's thread

    @classmethod
    def check_settings(cls, context: Context) -> None:
        read_settings(context.settings)

    def check(self, job: Job) -> list[Problem]:
        reason = self._why_refused(job)
        return [Problem(reason)] if reason else []

    def reconfigure(self, context: Context) -> None:
        settings, before = read_settings(context.settings), self._settings
        is_another = (settings.schedd, settings.pool) != (before.schedd, before.pool)
        if is_another and self._has_submitted and self._table.live:
            hint = "Set schedd and pool under [htcondor] as they were, until those jobs are over."
            raise InvalidInput(Problem("this run has jobs with another schedd", hint=hint))
        self.context = context
        self.call_soon(partial(self._take_up, settings, is_another))

    def hold(self, tags: Sequence[str]) -> None:
        self.call_soon(partial(self._give, "hold", list(tags)))

    def release(self, tags: Sequence[str]) -> None:
        self.call_soon(partial(self._give, "release", list(tags)))

    def close(self) -> None:
        self._closing = True
        super().close()

    # In the backend's thread

    def on_submit(self, launches: list[Launch]) -> None:
        if not self._table.live:
            self._checking.postpone(self._settings.check_interval)
        for launch in launches:
            try:
                submission = Submission(launch, commands_of(launch, self._defaults))
                reason = self._why_refused(launch.job)
            except InvalidInput as error:  # in a command that only HTCondor reads
                reason = error.problems[0].message
            if reason:
                self.emit(Refused(time.time(), launch.tag, reason))
                continue
            if self.context.ignore_requirements:
                submission.commands.pop("requirements", "")
            self._table.live[launch.tag] = CondorLaunch(launch)
            self._line_up(submission)

    def on_cancel(self, tags: list[str]) -> None:
        self._give("cancel", tags)

    def on_withdraw(self, tags: list[str]) -> None:
        self._give("withdraw", tags)

    def on_adopt(self, launches: list[Launch]) -> None:
        self._table.live |= {launch.tag: CondorLaunch(launch, adopted=True) for launch in launches}
        self._is_origin_in_doubt = True
        self._has_submitted = bool(launches)
        self._folder.adopt({launch.tag for launch in launches})
        with self._table.catching_up():
            self._follow_log()

    def on_journalled(self, events: list[Event]) -> None:
        if over := self._table.journalled(events):
            self._folder.forget({entry.tag for entry in over})

    def on_close(self) -> None:
        if not self._table.live and not any(self._folder.logs.values()):
            self._folder.clear()

    def step(self) -> float | None:
        self._follow_log()
        self._repeat_unconfirmed_orders()
        try:
            self._tell_ends()
            if self._is_origin_in_doubt:
                self._folder.check_origin(self._schedd_name)
                self._is_origin_in_doubt = False
            for routine in self._routines:
                if routine.is_due():
                    self._do(routine)
            self._tell_ends()
        except _Closing:
            return None
        except NoAnswer as error:  # from asking which schedd we have, without which nothing may be done
            for entry in self._table.live.values():
                self._table.wait(entry, f"waiting for HTCondor: {error}")
            return _LOG_SECONDS[1]
        if not self._table.live:
            return None
        least, most = _LOG_SECONDS
        pause = min(max(least, (time.monotonic() - self._news_at) / 50), most)
        return 0 if self._submitting.is_due() else pause

    def _has_exited(self, ended: Ended, job: Job) -> None:
        self._ends.add(ended, job)
        self._server_files.has_ended(job)

    def _tell_ends(self) -> None:
        """After their uploads are noted, since the last end lets the manager leave."""
        self._server_files.note(self._leave_if_closing)
        self.emit(*self._ends.take())

    def _leave_if_closing(self) -> None:
        if self._closing:
            raise _Closing

    def _take_up(self, settings: HTCondorSettings, is_another_schedd: bool) -> None:
        self._use(settings)
        self._has_submitted &= not is_another_schedd
        self._submitting.postpone(0)

    def _do(self, routine: _Routine) -> None:
        """Each routine backs off by itself, so that one tool that fails does not stop the others."""
        was_well = not any(each.is_failing() for each in self._routines)
        try:
            routine.work()
        except NoAnswer as error:
            is_refused = isinstance(error, LoginRefused) and routine is not self._submitting
            routine.refused_since = (routine.refused_since or time.monotonic()) if is_refused else None
            if routine.refused_since and time.monotonic() - routine.refused_since >= LOCKED_OUT_SECONDS:
                self._leave_if_stuck(error)
            routine.postpone(back_off(_FIRST_RETRY_SECONDS, routine.failures, self._settings.check_interval))
            routine.failures += 1
            if was_well:
                self.emit(Notice(time.time(), f"Waiting for HTCondor; jobs keep their state. {error}"))
            for tag in (*self._unsent, *self._doubtful) if routine is self._submitting else ():
                if entry := self._table.live.get(tag):
                    self._table.wait(entry, f"waiting for HTCondor: {error}")
        else:
            had_failed, routine.failures, routine.refused_since = routine.failures, 0, None
            if had_failed and not any(each.is_failing() for each in self._routines):
                self.emit(Notice(time.time(), "HTCondor serves us again."))

    def _leave_if_stuck(self, error: NoAnswer) -> None:
        """The log alone tells how queued and running jobs end. Any other needs the schedd, and to give it up could
        run it twice. So the manager leaves, and the next one takes all jobs up."""
        entries = [entry for tag, entry in self._table.live.items() if tag not in self._unsent]
        if self._table.orders or any(entry.cluster is None or entry.status == HELD for entry in entries):
            message = f"HTCondor keeps refusing your login, and this run's jobs stay with it: {error}"
            raise InvalidInput(Problem(message, hint=f'{RENEW}, then go on with "dag submit".'))

    def _while_a_tool_runs(self) -> None:
        self._leave_if_closing()
        self._follow_log()
        self.emit(*self._ends.take())

    def _follow_log(self) -> None:
        table = self._table
        for log in self._folder.logs:
            for event in log.read():
                self._news_at = time.monotonic()
                table.note_event(event)
        # The user should not have to wait for a silent condor_q to hear of a hold.
        for entry in list(table.untold_holds.values()):
            if time.monotonic() - entry.held_at > _LAG_SECONDS:
                table.tell_hold(entry, may_clear=True)

    # Orders

    def _give(self, order: Order, tags: list[str]) -> None:
        table = self._table
        for tag in tags:
            entry = table.live.get(tag)
            is_busy = tag in table.orders or tag in table.unconfirmed
            if entry is None or entry.order == "cancel" or (order == "withdraw" and is_busy):
                continue
            if tag not in self._unsent:
                table.owe(entry, order)
                self._ordering.postpone(0)  # whatever has become of earlier ones
            elif order != "release":
                del self._unsent[tag]
                table.end(Interrupted(time.time(), tag, "cancelled" if order == "cancel" else "unsent"))

    def _repeat_unconfirmed_orders(self) -> None:
        table, now = self._table, time.monotonic()
        if now < self._repeat_at:
            return
        self._repeat_at = now + _FIRST_RETRY_SECONDS
        for tag in [tag for tag, due in table.unconfirmed.items() if due <= now]:
            entry = table.live[tag]
            assert entry.order
            del table.unconfirmed[tag]
            table.orders[tag] = entry.order
            table.complain(entry, f"{ORDERS[entry.order][0]} has shown no effect yet")

    def _pass_on_orders(self) -> None:
        """Each kind of order is tried, whatever becomes of the others."""
        orders = self._table.orders
        calls: list[Callable[[], None]] = [self._remove_factories]
        calls += [partial(self._pass_on, order) for order in ORDERS if order in orders.values()]
        failure = None
        for call in calls:
            try:
                call()
            except NoAnswer as error:
                failure = error
        self._news_at = time.monotonic()
        if failure:
            raise failure

    def _pass_on(self, order: Order) -> None:
        table = self._table
        tags = [tag for tag, owed in table.orders.items() if owed == order]
        for tag in tags:
            del table.orders[tag]  # first, as a job that appears meanwhile is owed it again
        try:
            self._schedd.order(order, tags)
        except NoAnswer as error:
            for entry in filter(None, map(table.live.get, tags)):
                table.orders[entry.tag] = order
                table.complain(entry, str(error))
            raise
        self._follow_log()
        for entry in filter(None, map(table.live.get, tags)):
            pause = back_off(_CONFIRM_SECONDS, entry.order_tries, self._settings.check_interval)
            table.heard(entry, again_at=time.monotonic() + pause)

    def _remove_factories(self) -> None:
        table = self._table
        for cluster in list(table.factories):
            # After a restart we do not know which factory is to make a job.
            its_jobs = [
                entry
                for entry in table.live.values()
                if entry.cluster == cluster or (entry.adopted and entry.cluster is None)
            ]
            if {entry.order for entry in its_jobs} == {"cancel"}:
                self._schedd.remove_factory(cluster)
                self._checking.postpone(0)  # the jobs that it never made get no event

    # Submitting

    def _line_up(self, submission: Submission) -> None:
        self._unsent[submission.launch.tag] = submission
        self._fresh.append(submission)

    def _submit_next(self) -> None:
        """One cluster at a time, so that orders do not wait for a long line of them."""
        self._clusters += clusters_of(self._fresh)
        self._fresh = []
        while not (cluster := [each for each in self._clusters.popleft() if each.launch.tag in self._unsent]):
            pass
        faults = self._server_files.keep([each.launch for each in cluster], self._while_a_tool_runs)
        for tag, reason in faults.items():
            del self._unsent[tag]
            self._table.end(Refused(time.time(), tag, reason))
        cluster = [each for each in cluster if each.launch.tag not in faults]
        while cluster:
            try:
                self._submit(cluster)
                return
            except Rejected as error:
                if half := len(cluster) // 2:  # to find the one that is wrong, or how many there is room for
                    self._clusters.appendleft(cluster[half:])
                    cluster = cluster[:half]
                elif isinstance(error, OverLimit):
                    self._clusters.appendleft(cluster)
                    raise NoAnswer(str(error)) from None
                else:
                    del self._unsent[tag := cluster[0].launch.tag]
                    is_submit_failure = not isinstance(error, FailedFileCheck)
                    self._table.end(Refused(time.time(), tag, str(error), is_submit_failure))
                    return

    def _submit(self, cluster: list[Submission]) -> None:
        try:
            number = self._run_condor_submit(cluster)
        except MaybeSubmitted as error:
            self._failures.note_unclear(error)
            self._doubtful |= {each.launch.tag: self._unsent.pop(each.launch.tag) for each in cluster}
            self._checking.postpone(0)
            raise
        except NoCredential as error:
            if reason := self._failures.why_no_credential(error, self._has_submitted):
                self._refuse(cluster, reason)
                return
            self._clusters.append(cluster)  # the others may not need it
            raise
        except NoAnswer as error:
            if reason := self._failures.why_no_access(error, self._has_submitted, lambda: self._schedd_name):
                self._refuse(list(self._unsent.values()), reason)
                return
            self._clusters.appendleft(cluster)
            raise
        self._has_submitted, self._failures = True, SubmitFailures()
        self._news_at = time.monotonic()
        self._follow_log()  # which tells whether the cluster is a factory
        for process, (launch, _) in enumerate(cluster):
            del self._unsent[launch.tag]
            if entry := self._table.live.get(launch.tag):
                self._table.accepted(entry, number, process)

    def _refuse(self, unsent: list[Submission], reason: str) -> None:
        for launch, _ in unsent:
            del self._unsent[launch.tag]
            self._table.end(Refused(time.time(), launch.tag, reason))
        if not self._unsent:
            self._clusters.clear()
        self._submitting.failures = 0  # the outage has not ended, so its end is not to be told

    def _run_condor_submit(self, cluster: list[Submission]) -> int:
        shared = {
            f"my.{RUN_ATTRIBUTE}": literal(self.context.run_id),
            "my.DAGManNodesMask": literal(",".join(str(code.value) for code in Code)),
        }
        # The environment is spelled out, so condor_submit would not see that it goes against the pool's rule.
        if self._configuration.get("SUBMIT_ALLOW_GETENV", "").lower() == "false" and any(
            each.launch.job.commands.get("getenv", "").lower() == "true" for each in cluster
        ):
            shared["getenv"] = "true"
        try:
            shared["dagman_log"] = self._folder.log_for(
                [each.launch.tag for each in cluster], self._schedd_name
            )
            with self._folder.submit_lock() as lock:
                return self._schedd.submit(text_of(cluster, shared), lock)
        except OSError as error:
            raise NoAnswer(f"cannot write in {self.context.folder}: {error.strerror}") from None

    # Asking

    @cached_property
    def _configuration(self) -> dict[str, str]:
        return self._schedd.configuration("SCHEDD_HOST", "SUBMIT_ALLOW_GETENV", *holds.POOL_POLICY.values())

    @property
    def _schedd_name(self) -> str | None:
        """None for the schedd of this machine."""
        return self._settings.schedd or self._configuration.get("SCHEDD_HOST")

    def _judge_holds(self) -> None:
        table = self._table
        for entry in list(table.untold_holds.values()):
            if entry.hold and entry.hold.code == HoldCode.USER_REQUEST:
                table.tell_hold(entry, may_clear=True)
        configuration = self._configuration
        for ad in self._schedd.whole_ads(list(table.untold_holds)):
            if ad.get("JobStatus") == HELD and (held := table.untold_holds.get(ad[TAG_ATTRIBUTE])):
                table.tell_hold(held, holds.may_clear(ad, configuration), holds.own_failure(ad))
        if table.untold_holds:  # the log has it before the queue does
            self._judging.postpone(_FIRST_RETRY_SECONDS)

    def _check(self) -> None:
        """Compare what we believe with the queue, and look in the history for what is not there.

        A job moves from a factory to the queue to the history, so by asking in that order we cannot miss it.
        """
        table, began = self._table, time.monotonic()
        unknown = [entry for entry in table.live.values() if entry.adopted and entry.cluster is None]
        if unknown and self._folder.is_submitting():
            self._checking.postpone(_FIRST_RETRY_SECONDS)
            for entry in unknown:
                table.wait(entry, "the last manager's condor_submit is still running")
            return
        sent = [entry for tag, entry in table.live.items() if tag not in self._unsent]
        factories = self._schedd.factories() if any(entry.process is None for entry in sent) else set()
        missing = self._not_among(self._schedd.queue(), [entry.tag for entry in sent], began) if sent else []
        missing = self._not_among(self._schedd.history(missing), missing, began)
        if missing and (fault := next((log.fault for log in self._folder.logs if log.fault), "")):
            raise NoAnswer(fault)  # their ends may stand there
        self._checking.postpone(self._settings.check_interval)
        for tag in missing:
            entry = table.live[tag]
            may_be_to_come = factories and entry.process is None and entry.cluster in (None, *factories)
            if not may_be_to_come:
                self._not_found(entry)
        self._doubtful = {
            tag: submission
            for tag, submission in self._doubtful.items()
            if tag in table.live and table.live[tag].cluster is None and tag not in self._unsent
        }

    def _not_among(self, ads: list[Record], tags: list[str], asked_at: float) -> list[str]:
        """Take in the ads, after what the log has by now. Returns the launches that are still unaccounted for."""
        self._follow_log()
        for ad in ads:
            self._table.note_ad(ad, settled_before=asked_at - self._lag)
        found = {ad.get(TAG_ATTRIBUTE) for ad in ads}
        return [tag for tag in tags if tag in self._table.live and tag not in found]

    def _not_found(self, entry: CondorLaunch) -> None:
        tag, table = entry.tag, self._table
        if entry.order == "cancel":
            table.end(Interrupted(time.time(), tag, "cancelled"))
        elif entry.cluster is None and tag in self._doubtful and entry.order in (None, "release"):
            if reason := self._failures.why_hopeless(self._has_submitted):
                table.end(Refused(time.time(), tag, reason))
            else:
                self._line_up(self._doubtful[tag])
        elif entry.cluster is None:
            table.end(Interrupted(time.time(), tag, "unsent"))
        elif not entry.missed:
            entry.missed = True
            self._checking.postpone(self._lag)
        elif entry.process is None:
            reason = "removed: its cluster left the queue before HTCondor had made this job"
            table.end(Ended(time.time(), tag, JOB_REMOVED, reason=reason))
        else:
            reason = f"HTCondor job {entry.id} is in neither queue nor history, and its log tells of no end"
            self.emit(Notice(time.time(), f"{entry.launch.node}: {reason}. It runs again."))
            table.end(Interrupted(time.time(), tag, "lost", reason))
