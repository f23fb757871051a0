"""Hosts that are down, or have asked to be left alone. One task at a time finds out whether that is over."""

from collections.abc import Iterable

from dagman.problems import printable
from stork.errors import HostDown, TransferError
from stork.scheduler.retries import asked_wait, back_off
from stork.scheduler.tasks import Task

LONGEST_PAUSE = 60.0
_FORGOTTEN_AFTER = 600.0  # seconds without a probe: nothing has wanted the host


class Outage:
    def __init__(self, since: float) -> None:
        self.since = since
        self.reason = ""
        self.is_down = True
        self.failed_probes = 0
        self.next_probe = 0.0
        self.prober: Task | None = None


class Outages(dict[str, Outage]):
    """By host. The dispatcher's lock guards it."""

    def barring(self, hosts: Iterable[str], now: float) -> Outage | None:
        for host in hosts:
            if (outage := self.get(host)) and (outage.prober or now < outage.next_probe):
                return outage
        return None

    def send_probe(self, task: Task, hosts: Iterable[str]) -> None:
        task.probes = tuple(host for host in hosts if host in self)
        for host in task.probes:
            self[host].prober = task

    def answered(self, task: Task) -> None:
        """The hosts that the task probes are back."""
        for host in task.probes:
            self.pop(host, None)
        task.probes = ()

    def failed(self, task: Task, error: TransferError, first_pause: float, now: float) -> None:
        is_down = isinstance(error, HostDown)
        host = error.url.host_key if error.url else ""
        for probed in task.probes:
            self[probed].prober = None
        if not host or not (is_down or asked_wait(error)):
            if not task.is_unwanted:
                self.answered(task)
            return
        if host in self and host not in task.probes:
            return  # it set out before the news came
        outage = self.setdefault(host, Outage(now))
        outage.is_down = is_down
        outage.reason = printable(f"{host} {'is down' if is_down else 'asks for a pause'}: {error.reason}")
        pause = asked_wait(error) or back_off(first_pause, 2, outage.failed_probes, LONGEST_PAUSE)
        outage.next_probe = now + min(pause, LONGEST_PAUSE)
        outage.failed_probes += 1

    def probe_now(self, now: float) -> None:
        for outage in self.values():
            if outage.is_down:
                outage.next_probe = min(outage.next_probe, now)

    def forget_old(self, now: float) -> None:
        for host, outage in list(self.items()):
            if not outage.prober and now - outage.next_probe > _FORGOTTEN_AFTER:
                del self[host]
