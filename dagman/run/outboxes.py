"""What the backends are to be told, once the journal has it."""

import os
from collections import deque
from collections.abc import Callable

from dagman.backend import Backend, Launch
from dagman.common.stand_in_mark import FOLDER_VARIABLE
from dagman.common.system_errors import installation_has_changed
from dagman.loading.backends import Backends


class Outbox:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.launches: list[Launch] = []
        # Launches that must wait for files to reach the disk, each with the round of `FileSyncer` that sees to it.
        self.after_sync: deque[tuple[int, Launch]] = deque()
        self.withdrawals: list[str] = []
        self.cancels: list[str] = []
        self.holds: dict[str, bool] = {}  # by tag; False for a release
        self._has_launched = False
        self._stand_ins = None
        if FOLDER_VARIABLE in os.environ and not backend.applies_policy:  # which a real HTCondor does
            from dagman.condor.job_environment import StandInEnvironment

            self._stand_ins = StandInEnvironment()

    def admit(self, rounds_done: int) -> None:
        while self.after_sync and self.after_sync[0][0] <= rounds_done:
            self.launches.append(self.after_sync.popleft()[1])

    def send(self) -> None:
        """A hold, withdrawal or cancel stays here while its launch has not been sent."""
        if self.launches:
            # A backend starts or ships its worker from our files when it gets its first job.
            if not self._has_launched and installation_has_changed():
                raise ImportError("the worker's files are gone, or of another version")
            self._has_launched = True
            launches, self.launches = self.launches, []
            if self._stand_ins:
                for launch in launches:
                    launch.job = self._stand_ins.added_to(launch.job)
            self.backend.submit(launches)
        if not (self.holds or self.withdrawals or self.cancels):
            return
        unsent = {launch.tag for _, launch in self.after_sync}
        if holds := {tag: held for tag, held in self.holds.items() if tag not in unsent}:
            self.holds = {tag: held for tag, held in self.holds.items() if tag in unsent}
            self.backend.hold([tag for tag, held in holds.items() if held])
            self.backend.release([tag for tag, held in holds.items() if not held])
        if withdrawals := [tag for tag in self.withdrawals if tag not in unsent]:
            self.withdrawals = [tag for tag in self.withdrawals if tag in unsent]
            self.backend.withdraw(withdrawals)
        if cancels := [tag for tag in self.cancels if tag not in unsent]:
            self.cancels = [tag for tag in self.cancels if tag in unsent]
            self.backend.cancel(cancels)


class Outboxes(dict[str, Outbox]):
    """By name, for the backends in use. Looking one up makes it."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self.on_first_use: Callable[[Backend], None] = lambda _: None

    def __missing__(self, name: str) -> Outbox:
        outbox = self[name] = Outbox(self._backends.get(name))
        self.on_first_use(outbox.backend)
        return outbox

    def close(self) -> None:
        while self:
            self.popitem()[1].backend.close()
