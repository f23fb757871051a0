"""The few sessions that carry a host's files, so that a large file never holds up news from its pool."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dagman._backends.pools.connection import pause_after
from dagman._backends.pools.link import Session, out_of_resources
from dagman._backends.worker.files.file_stream import StreamEnded, Wire
from dagman.common.transfer_errors import PermanentError, TransferError

MOST_SESSIONS = 3
_QUIET_TRIES = 4


@dataclass(slots=True, eq=False)
class StagingStep:
    """`work` is done again from its start after a lost connection. The others are called in its thread."""

    work: Callable[[Wire], Any]
    done: Callable[[Any], None]  # with what `work` returned or raised
    delayed: Callable[[Exception], None] = lambda fault: None
    abandoned: bool = False
    session: Session | None = None  # while it is at work


class FileSessions:
    def __init__(self, new_session: Callable[[], Session]) -> None:
        self._new_session = new_session
        self._steps: deque[StagingStep] = deque()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._sessions: set[Session] = set()
        self._idle = 0
        self._refusal: PermanentError | None = None  # of the latest try, while there is no other
        self._closed = threading.Event()
        self._end_of_pause = threading.Event()

    def add(self, step: StagingStep) -> None:
        with self._changed:
            self._steps.append(step)
            self._changed.notify()
            if self._refusal and not self._idle and len(self._threads) == MOST_SESSIONS:
                step.delayed(self._refusal)  # the next try is minutes away
        self.keep_up()

    def keep_up(self) -> None:
        """Start a thread if steps wait. To be called now and then, since there may be none to be had."""
        with self._changed:
            if len(self._steps) > self._idle and len(self._threads) < MOST_SESSIONS:
                thread = threading.Thread(target=self._serve, daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    for step in () if self._threads else self._steps:
                        step.delayed(out_of_resources(error))
                else:
                    self._threads.append(thread)

    def retry_now(self) -> None:
        """End the pauses that follow failed tries."""
        with self._changed:
            self._refusal = None
            if not self._closed.is_set():
                ended, self._end_of_pause = self._end_of_pause, threading.Event()
                ended.set()

    def abandon(self, step: StagingStep) -> None:
        with self._changed:
            step.abandoned = True
            if step.session:
                step.session.close()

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
        while step := self._next():
            try:
                session = session or self._open_session()
                self._do(step, session)
                tries = 0
            except (TransferError, StreamEnded) as fault:
                self._discard(session)
                was_open, session = session is not None, None
                if step.abandoned:
                    continue
                with self._changed:  # another session may fare better meanwhile
                    self._steps.appendleft(step)
                    self._changed.notify()
                    # A host may allow few sessions at once. If it has let one in, that gets to every step in time.
                    delayed = [step] if was_open else [] if self._sessions else list(self._steps)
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
            self._changed.wait_for(lambda: self._steps or self._closed.is_set())
            self._idle -= 1
            return None if self._closed.is_set() else self._steps.popleft()

    def _open_session(self) -> Session:
        session = self._new_session()
        with self._changed:
            if self._closed.is_set():
                raise StreamEnded
            self._sessions.add(session)
            self._refusal = None
        try:
            session.open_for_files()
        except TransferError:
            self._discard(session)
            raise
        return session

    def _discard(self, session: Session | None) -> None:
        if session:
            session.close()
            with self._changed:
                self._sessions.discard(session)

    def _do(self, step: StagingStep, session: Session) -> None:
        with self._changed:
            if step.abandoned:
                return
            step.session = session
        try:
            outcome = step.work(session.wire)
        except StreamEnded:
            raise
        except Exception as error:  # it is for the backend's thread to judge
            outcome = error
        finally:
            with self._changed:
                step.session = None
        step.done(outcome)
