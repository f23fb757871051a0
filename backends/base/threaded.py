"""The base of a backend whose work can block: it is done in a thread, and the manager never waits for it."""

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, Queue

from dagman.backend import Backend, Context, Event, Launch


class ThreadedBackend(Backend):
    """A subclass writes the `on_...` methods and `step`, and answers with `emit`.

    They all run in one thread, in the order of the manager's calls, so their state needs no lock. `check`
    runs in the manager's thread. The thread starts with the first call that has work for it, and an
    exception that ends it is raised by `events`, or else by `close`.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Not a SimpleQueue: before Python 3.13 its `get` waits for ever if the timeout ends at the wrong moment.
        self.__calls: Queue[Callable[[], object] | None] = Queue()
        self.__thread: threading.Thread | None = None
        self.__lock = threading.Lock()
        self.__pipe: tuple[int, int] | None = None
        self.__is_readable = False
        self.__emitted: list[Event] = []
        self.__delivered: list[Event] = []
        self.__failure: BaseException | None = None

    # For the subclass

    @abstractmethod
    def on_submit(self, launches: list[Launch]) -> None: ...

    @abstractmethod
    def on_cancel(self, tags: list[str]) -> None: ...

    @abstractmethod
    def on_withdraw(self, tags: list[str]) -> None: ...

    @abstractmethod
    def on_adopt(self, launches: list[Launch]) -> None: ...

    def on_journalled(self, events: list[Event]) -> None:
        """The manager has these events safely: no later manager will `adopt` a launch that they ended."""

    def step(self) -> float | None:
        """Called whenever the calls that were waiting have been made, so it is the place for work in
        batches and for polling. Returns the seconds after which to call it again at the latest."""
        return None

    def on_close(self) -> None:
        """The thread's last act, after an exception too. No `step` comes between it and the last calls."""

    def emit(self, *events: Event) -> None:
        """Hand events to the manager. From any thread."""
        if events:
            with self.__lock:
                self.__emitted += events
                self.__wake_manager()

    def ask_for_journalled(self) -> None:
        """Have `on_journalled` called soon. Otherwise that waits for the next event."""
        with self.__lock:
            self.__wake_manager()

    def call_soon(self, call: Callable[[], object]) -> None:
        """Have the backend's thread make a call. From any thread. After `close` it is never made."""
        self.__calls.put(call)

    # For the manager

    def submit(self, launches: Sequence[Launch]) -> None:
        self.__ask(partial(self.on_submit, list(launches)))

    def cancel(self, tags: Sequence[str]) -> None:
        self.__ask(partial(self.on_cancel, list(tags)))

    def withdraw(self, tags: Sequence[str]) -> None:
        self.__ask(partial(self.on_withdraw, list(tags)))

    def adopt(self, launches: Sequence[Launch]) -> None:
        self.__ask(partial(self.on_adopt, list(launches)))

    def fileno(self) -> int:
        self.__pipe = self.__pipe or os.pipe()
        return self.__pipe[0]

    def events(self) -> list[Event]:
        self.__confirm_delivered()
        with self.__lock:
            self.__delivered, self.__emitted = self.__emitted, []
            if self.__failure and self.__delivered:
                return list(self.__delivered)  # the pipe stays readable, for the failure
            if self.__is_readable:
                os.read(self.fileno(), 1)
                self.__is_readable = False
            self.__raise_failure()
        return list(self.__delivered)

    def close(self) -> None:
        if self.__thread:
            self.__confirm_delivered()
            self.__calls.put(None)
            self.__thread.join()
            self.__thread = None
        with self.__lock:
            for descriptor in self.__pipe or ():
                os.close(descriptor)
            self.__pipe = None
        self.__raise_failure()

    def __ask(self, call: Callable[[], object]) -> None:
        self.call_soon(call)
        if not self.__thread:
            self.fileno()
            self.__thread = threading.Thread(target=self.__work, name=type(self).__name__, daemon=True)
            self.__thread.start()

    def __confirm_delivered(self) -> None:
        if self.__delivered:
            self.call_soon(partial(self.on_journalled, self.__delivered))
            self.__delivered = []

    def __raise_failure(self) -> None:
        failure, self.__failure = self.__failure, None
        if failure:
            raise failure

    def __wake_manager(self) -> None:
        if self.__pipe and not self.__is_readable:
            os.write(self.__pipe[1], b".")
            self.__is_readable = True

    def __work(self) -> None:
        try:
            try:
                timeout = None
                while self.__make_calls(timeout):
                    timeout = self.step()
            finally:
                self.on_close()
        except BaseException as error:
            with self.__lock:
                self.__failure = error
                self.__wake_manager()

    def __make_calls(self, timeout: float | None) -> bool:
        """Wait for a call, and make it with those that are behind it. False once the backend is closed."""
        try:
            calls = [self.__calls.get(timeout=None if timeout is None else max(timeout, 0))]
        except Empty:
            return True
        calls += [self.__calls.get() for _ in range(self.__calls.qsize())]
        for call in calls:
            if call is None:
                return False
            call()
        return True
