"""What a login adds to a `BatchDispatcher`: launches wait for the first connection, and hear of each outage."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from dagman._backends.base.commands import RunningCommand
from dagman._backends.base.launches import LastEvent
from dagman._backends.batch.dialect import Dialect
from dagman._backends.batch.dispatcher import BackendParts, BatchDispatcher
from dagman._backends.batch.login.host import LoginHost
from dagman._backends.batch.login.record import IF_NONE_IS_LEFT, record_path
from dagman._backends.batch.login.staging import StagingDispatcher
from dagman.backend import Context, Event, Interrupted, Launch, Notice, Refused, Started, Waiting
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.transfer_errors import PermanentError, TransferError

_QUIET_TRIES = 3  # sshd turns logins away whenever it is busy


class LoginDispatcher:
    def __init__(self, parts: BackendParts) -> None:
        self._to_manager = parts.emit
        self._parts = parts._replace(emit=self._emit)
        self._host = LoginHost(
            parts.context, parts.dialect, self._tell_fault, partial(parts.call_soon, lambda: None)
        )
        self._inner: BatchDispatcher | StagingDispatcher | None = None  # from the first connection on
        self._early: dict[str, Launch] = {}  # the launches that came before it
        # Of each launch that is not over: why it waits on the cluster.
        self._reasons: dict[str, Waiting | None] = {}
        self._fault: TransferError | None = None
        self._outage = ""  # as the launches have been told
        self._failed_tries, self._failing_since = 0, 0.0

    # In the manager's thread, since the backend's may be waiting for the host

    def expect(self, launches: Sequence[Launch]) -> None:
        self._reasons.update(dict.fromkeys(launch.tag for launch in launches))
        for launch in launches if (outage := self._outage) else ():
            self._to_manager(Waiting(time.time(), launch.tag, outage))

    def change_target(self, context: Context, dialect: Dialect) -> None:
        before, after = self._parts.dialect.settings, dialect.settings
        if self._inner and (before.login, before.folder) != (after.login, after.folder):
            message = f"login and folder in [{after.table}] cannot change once this manager has logged in"
            raise InvalidInput(Problem(message, hint='Change them back, or use "dag stop" and "dag submit".'))
        self._host.change_target(context, dialect)
        self._parts = self._parts._replace(context=context, dialect=dialect)

    def start_for_check(self, words: Sequence[str]) -> RunningCommand:
        return self._host.start_for_check(words)

    def has_sent_jobs(self) -> bool:
        return bool(self._inner and self._inner.has_sent_jobs())

    def stop_waiting(self) -> None:
        self._host.stop_waiting()

    # In the backend's thread

    def reconfigure(self, context: Context, dialect: Dialect) -> None:
        if self._inner:
            self._inner.reconfigure(context, dialect)

    def submit(self, launches: Sequence[Launch]) -> None:
        if self._inner:
            self._inner.submit(launches)
        else:
            self._early.update((launch.tag, launch) for launch in launches)

    def cancel(self, tags: Sequence[str]) -> None:
        if self._inner:
            self._inner.cancel(tags)
        for tag in [tag for tag in tags if self._early.pop(tag, None)]:
            self._emit(Interrupted(time.time(), tag, "cancelled"))

    def withdraw(self, tags: Sequence[str]) -> None:
        if self._inner:
            self._inner.withdraw(tags)
        for tag in [tag for tag in tags if self._early.pop(tag, None)]:
            self._emit(Interrupted(time.time(), tag, "unsent"))

    def adopt(self, launches: Sequence[Launch]) -> None:
        if not launches:
            return
        self.expect(launches)
        host, path = self._host, record_path(self._parts.context)
        host.wait_until_up()
        if not host.is_shared and os.path.exists(path) and not host.had_folder:
            message = f"the jobs of this run keep their records in {host.facts.folder}, which {host.name} does not have"
            raise InvalidInput(Problem(message, Place(path), IF_NONE_IS_LEFT))
        self._begin().adopt(launches)

    def journalled(self, events: Sequence[Event]) -> None:
        if self._inner:
            self._inner.journalled(events)

    def step(self) -> float | None:
        host = self._host
        if self._early and time.monotonic() >= host.next_try_at and not host.connect():
            early, self._early = self._early, {}
            self._begin().submit(list(early.values()))
        if self._early:
            self._refuse_if_hopeless()
            return host.next_try_at - time.monotonic()
        if self._inner and self._reasons:
            host.wait_until_up()
        return self._inner.step() if self._inner else None

    def close(self) -> None:
        try:
            if self._inner:
                self._inner.close()
        finally:
            self._host.close()
            with suppress(OSError):
                os.rmdir(self._parts.context.folder)

    def _begin(self) -> BatchDispatcher | StagingDispatcher:
        self._inner = (BatchDispatcher if self._host.is_shared else StagingDispatcher)(
            self._parts, self._host
        )
        return self._inner

    def _refuse_if_hopeless(self) -> None:
        """The host has never let this manager in, and has none of these launches."""
        settings = self._parts.dialect.settings
        is_overdue = time.monotonic() - self._failing_since >= settings.retry_seconds(has_worked=False)
        if self._fault and (isinstance(self._fault, PermanentError) or is_overdue):
            cause = str(self._fault).removesuffix(".")
            advice = (
                ""
                if isinstance(self._fault, PermanentError)
                else f" Check login in [{settings.table}] of dagman.toml."
            )
            early, self._early = self._early, {}
            for tag in early:
                self._emit(Refused(time.time(), tag, f"cannot use {self._host.name}: {cause}.{advice}"))

    def _emit(self, event: Event) -> None:
        if isinstance(event, LastEvent):
            self._reasons.pop(event.tag, None)
        elif isinstance(event, Waiting | Started):
            self._reasons[event.tag] = event if isinstance(event, Waiting) else None
        self._to_manager(event)

    def _tell_fault(self, fault: TransferError | None) -> None:
        """After each try to connect."""
        now, name, before = time.time(), self._host.name, self._outage
        self._failing_since = self._failing_since if self._fault else time.monotonic()
        self._fault, self._failed_tries = fault, self._failed_tries + 1 if fault else 0
        if fault and (isinstance(fault, PermanentError) or self._failed_tries >= _QUIET_TRIES):
            cause = str(fault).removesuffix(".")
            self._outage = f"unknown until {name} answers: {cause}"
            if not before and self._inner:
                self._to_manager(
                    Notice(now, f"Cannot reach {name}: {cause}. Its jobs go on, and are collected later.")
                )
        elif not fault:
            self._outage = ""
            if before and self._inner:
                self._to_manager(Notice(now, f"{name} answers again"))
            if isinstance(self._inner, StagingDispatcher):
                self._inner.retry_now()
        for tag, own in list(self._reasons.items()) if self._outage != before else ():
            self._to_manager(own._replace(time=now) if own and not fault else Waiting(now, tag, self._outage))
