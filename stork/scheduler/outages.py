"""Hosts that are down, or have asked to be left alone. One task at a time finds out whether that is over."""

import time
from collections import defaultdict
from collections.abc import Iterable

from dagman.common.problems import printable
from dagman.common.transfer_errors import HostDown, TransferError, TransientError
from stork.scheduler.retries import asked_wait, retry_wait
from stork.scheduler.tasks import QueueTask

LONGEST_PAUSE = 60.0
# A host that takes connections, and then fails this many different files in a row, is as good as down.
_FAILURES_IN_A_ROW = 5
_FORGOTTEN_AFTER = 600.0  # seconds without a probe: nothing has wanted the host


class Outage:
    def __init__(self, since: float) -> None:
        self.since = since
        self.reason = ""
        self.is_down = True
        self.failed_probes = 0
        self.next_probe = 0.0  # like `since`, on the monotonic clock
        self.shown_probe = 0.0  # the same on the wall clock
        self.prober: QueueTask | None = None

    def probe_in(self, seconds: float, now: float) -> None:
        self.next_probe, self.shown_probe = now + seconds, time.time() + seconds


class Outages(dict[str, Outage]):
    """By host. The dispatcher's lock guards it."""

    def __init__(self) -> None:
        self._failing: defaultdict[str, set[int]] = defaultdict(set)  # by host: tasks, since its last success

    def barring(self, hosts: Iterable[str], now: float) -> Outage | None:
        for host in hosts:
            if (outage := self.get(host)) and (outage.prober or now < outage.next_probe):
                return outage
        return None

    def send_probe(self, task: QueueTask, hosts: Iterable[str]) -> None:
        task.probes = tuple(host for host in hosts if host in self)
        for host in task.probes:
            self[host].prober = task

    def call_off_probe(self, task: QueueTask) -> None:
        for host in task.probes:
            self[host].prober = None
        task.probes = ()

    def answered(self, task: QueueTask) -> None:
        """The task's hosts work, and those that it probes are back."""
        for host in task.routes[task.route].hosts:
            self._failing.pop(host, None)
        self._end_probes(task)

    def failed(self, task: QueueTask, error: TransferError, first_pause: float, now: float) -> None:
        host = error.url.host_key if error.url else ""
        is_transient = host and isinstance(error, TransientError)
        if is_transient and len(self._failing[host]) < _FAILURES_IN_A_ROW:
            self._failing[host].add(task.id)
        is_down = isinstance(error, HostDown) or (
            len(self._failing.get(host, ())) >= _FAILURES_IN_A_ROW and not asked_wait(error)
        )
        for probed in task.probes:
            self[probed].prober = None
        if not is_transient:
            if not task.is_unwanted:
                self.answered(task)
            return
        if not (is_down or asked_wait(error)):
            self._end_probes(task)
            return
        if host in self and host not in task.probes:
            return  # the task began before the outage was known
        outage = self.setdefault(host, Outage(now))
        outage.is_down = is_down
        outage.reason = printable(f"{host} {'is down' if is_down else 'asks for a pause'}: {error.reason}")
        pause = asked_wait(error) or retry_wait(first_pause, 2, outage.failed_probes, LONGEST_PAUSE)
        outage.probe_in(min(pause, LONGEST_PAUSE), now)
        outage.failed_probes += 1

    def _end_probes(self, task: QueueTask) -> None:
        for host in task.probes:
            self.pop(host, None)
        task.probes = ()

    def probe_now(self, now: float) -> None:
        for outage in self.values():
            if outage.is_down and outage.next_probe > now:
                outage.probe_in(0, now)

    def forget_old(self, now: float) -> None:
        for host, outage in list(self.items()):
            if not outage.prober and now - outage.next_probe > _FORGOTTEN_AFTER:
                del self[host]
