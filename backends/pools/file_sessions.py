"""The few logins that carry a host's files, so that a large file never holds up news from its pool."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dagman._backends.pools.connection import pause_after
from dagman._backends.ssh.session import SshSession, out_of_resources
from dagman._backends.worker.files.staging import Broken, Wire
from dagman.common.transfer_errors import PermanentError, TransferError

MOST_LOGINS = 3
_QUIET_TRIES = 4


@dataclass(slots=True, eq=False)
class StagingStep:
    """`work` is done again from its start after a lost connection. The others are called in its thread."""

    work: Callable[[Wire], Any]
    done: Callable[[Any], None]  # with what `work` returned or raised
    delayed: Callable[[Exception], None] = lambda fault: None
    abandoned: bool = False
    session: SshSession | None = None  # while it is at work


class FileSessions:
    def __init__(self, new_session: Callable[[], SshSession]) -> None:
        self._new_session = new_session
        self._errands: deque[StagingStep] = deque()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._sessions: set[SshSession] = set()
        self._idle = 0
        self._refusal: PermanentError | None = None  # of the latest login, while there is no other
        self._closed = threading.Event()
        self._end_of_pause = threading.Event()

    def add(self, errand: StagingStep) -> None:
        with self._changed:
            self._errands.append(errand)
            self._changed.notify()
            if self._refusal and not self._idle and len(self._threads) == MOST_LOGINS:
                errand.delayed(self._refusal)  # the next try is minutes away
        self.keep_up()

    def keep_up(self) -> None:
        """Start a thread if errands wait. To be called now and then, since there may be none to be had."""
        with self._changed:
            if len(self._errands) > self._idle and len(self._threads) < MOST_LOGINS:
                thread = threading.Thread(target=self._serve, daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    for errand in () if self._threads else self._errands:
                        errand.delayed(out_of_resources(error))
                else:
                    self._threads.append(thread)

    def hurry(self) -> None:
        """End the pauses that follow failed logins."""
        with self._changed:
            self._refusal = None
            if not self._closed.is_set():
                ended, self._end_of_pause = self._end_of_pause, threading.Event()
                ended.set()

    def abandon(self, errand: StagingStep) -> None:
        with self._changed:
            errand.abandoned = True
            if errand.session:
                errand.session.close()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._end_of_pause.set()
            self._changed.notify_all()
            for session in self._sessions:
                session.close()

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        session, tries = None, 0
        while errand := self._next():
            try:
                session = session or self._log_in()
                self._do(errand, session)
                tries = 0
            except (TransferError, Broken) as fault:
                self._discard(session)
                was_let_in, session = session is not None, None
                if errand.abandoned:
                    continue
                with self._changed:  # another login may fare better meanwhile
                    self._errands.appendleft(errand)
                    self._changed.notify()
                    # A host may allow few logins at once. If it has let one in, that gets to every errand in time.
                    delayed = [errand] if was_let_in else [] if self._sessions else list(self._errands)
                    if isinstance(fault, PermanentError) and not self._sessions:
                        self._refusal = fault
                    end_of_pause = self._end_of_pause
                tries += 1
                for each in delayed if tries >= _QUIET_TRIES or isinstance(fault, PermanentError) else ():
                    each.delayed(fault)
                end_of_pause.wait(pause_after(tries, fault))

    def _next(self) -> StagingStep | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._errands or self._closed.is_set())
            self._idle -= 1
            return None if self._closed.is_set() else self._errands.popleft()

    def _log_in(self) -> SshSession:
        session = self._new_session()
        with self._changed:
            if self._closed.is_set():
                raise Broken
            self._sessions.add(session)
            self._refusal = None
        try:
            session.open("files")
        except TransferError:
            self._discard(session)
            raise
        return session

    def _discard(self, session: SshSession | None) -> None:
        if session:
            session.close()
            with self._changed:
                self._sessions.discard(session)

    def _do(self, errand: StagingStep, session: SshSession) -> None:
        with self._changed:
            if errand.abandoned:
                return
            errand.session = session
        try:
            outcome = errand.work(session.wire)
        except Broken:
            raise
        except Exception as error:  # it is for the backend's thread to judge
            outcome = error
        finally:
            with self._changed:
                errand.session = None
        errand.done(outcome)
