"""What every pool does with its tasks, whichever way its messages come and its reports go."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from ..job.execution import Execution
from ..job.fork_servers import ForkServers
from ..job.memory_kills import MemoryKills
from ..job.runner import Runner
from ..protocol import Config, Decoder, Task
from ..reports import InterruptedReport, LastReport, RefusedReport, Report
from ..system.gpus import find_gpus
from .packing import Amount, Packer, need_of
from .waiting_reasons import WaitingReasons

if TYPE_CHECKING:
    from .share import PoolShare

_STARTING_SECONDS = 0.1  # the longest that it starts tasks without looking for signals and messages


def need_of_task(task: Task) -> Amount:
    shape = task.shape
    return need_of(shape.universe, shape.cpus, shape.memory_mib, shape.gpus, shape.is_service)


class TaskPool(Runner):
    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self.memory_kills = MemoryKills(self.loop)
        self._decoder = Decoder()
        self._packer = Packer(need_of_task)
        self._fork_servers = ForkServers(self, self._packer.waiting) if self.orphans.is_subreaper else None
        self._gpus: list[str] | None = None
        self._gpus_lent: dict[Execution, list[str]] = {}
        self._running: dict[str, Execution] = {}
        self._disowned: dict[Execution, str] = {}  # still dying, under another name in the packer
        self._ending = False
        self._reasons = WaitingReasons(self._packer.waiting, self.report)
        self._why_barred = ""
        self._share: PoolShare | None = None  # an allocation's pool has its own budget, and none

    @property
    def has_tasks(self) -> bool:
        return bool(self._running or self._disowned or self._packer.waiting)

    def bar_jobs(self, reason: str, are_suspended: bool = False) -> None:
        """While there is a reason, no job of the vanilla universe starts, and those that wait are told it.
        `are_suspended` says that the running ones stand still, so that other runs may have their CPUs."""
        self._why_barred = reason
        self._reasons.tell(reason)
        if self._share:
            self._share.demand.are_suspended = are_suspended
            self._share.look_again()
        if not reason:
            self._packer.reconsider()

    def _tell(self, report: Report) -> None:
        """Pass on a task's last report."""
        raise NotImplementedError

    def _queue(self, task: Task) -> None:
        if task.shape.gpus and self._gpus is None:
            self._resize(find_gpus())
        if task.shape.gpus and self._share:
            self._share.look_again()  # even a pool that is alone has claimed no card
        if self._can_ever_run(task):
            self._packer.add(task)
        else:
            self._refuse(task.tag)

    def _can_ever_run(self, task: Task) -> bool:
        shape = task.shape
        has_cards = shape.usable_gpus is None or len(self._cards_for(task)) >= need_of_task(task)[2]
        return has_cards and self._packer.can_ever_fit(task)

    def _cards_for(self, task: Task) -> list[str]:
        usable = task.shape.usable_gpus
        return [gpu for gpu in self._gpus or () if usable is None or gpu in usable]

    def _refuse(self, tag: str) -> None:
        size = f"{self.config.cpus} CPUs, {self.config.memory_mib} MiB and {len(self._gpus or ())} GPUs"
        self._tell(RefusedReport(time.time(), tag, f"it asks for more than the pool's {size}"))

    def _start_tasks(self) -> None:
        self.shortages.retry_if_eased()
        share = self._share
        if not share:
            self._start_fitting()
            return
        is_open = not (self._ending or self._why_barred) and self.shortages.admits_more
        if share.start_within(self._start_fitting, is_open) and not self._why_barred:
            self._reasons.tell(share.reason.text)

    def _start_fitting(self) -> None:
        until = time.monotonic() + _STARTING_SECONDS
        while not self._ending and self.shortages.admits_more and (task := self._packer.take()):
            self._start(task)
            if time.monotonic() > until:
                self.loop.after(0, lambda: None)  # so that the next turn does not sleep
                return

    def _start(self, task: Task) -> None:
        if self._why_barred and task.shape.universe == "vanilla":
            self._packer.put_off(task)
            return
        gpus: list[str] = []
        if task.shape.gpus and task.shape.universe == "vanilla":
            lent = {gpu for held in self._gpus_lent.values() for gpu in held}
            free = [gpu for gpu in self._cards_for(task) if gpu not in lent]
            gpus = [gpu for gpu in free if not self._share or self._share.may_use(gpu)][: task.shape.gpus]
            if len(gpus) < task.shape.gpus:  # the free ones do not suit it
                self._packer.put_off(task)
                return
        execution = self._running[task.tag] = Execution(self, task, gpus, self._fork_servers)
        if gpus:
            self._gpus_lent[execution] = gpus
        if task.shape.sandbox or task.shape.image:  # its start, which ends any wait, may be long in coming
            self._reasons.take_back(task.tag)
        execution.start()

    def concluded(self, execution: Execution, report: LastReport) -> None:
        if self._gpus_lent.pop(execution, None):
            self._packer.reconsider()
        if execution in self._disowned:
            self._packer.release(self._disowned.pop(execution))
        else:
            del self._running[report.tag]
            self._packer.release(report.tag)
            self._tell(report)

    def clean_up(self) -> None:
        if self._share:
            self._share.leave()
        self._end_fork_servers()
        super().clean_up()

    def _end_fork_servers(self) -> None:
        if self._fork_servers:
            self._fork_servers.end_all()

    def terminate(self) -> None:
        self._ending = True
        self._interrupt(list(self._packer.waiting), "unsent", "")
        self._interrupt(list(self._running), "evicted", "the pool was told to end")

    def _interrupt(self, tags: list[str], how: str, reason: str) -> None:
        for tag in self._packer.withdraw(tags):
            self._tell(InterruptedReport(time.time(), tag, how, reason))
        for tag in tags:
            if tag in self._running:
                self._running[tag].stop((how, reason))

    def _keep_only(self, wanted: set[str]) -> None:
        """Drop every other task, since nobody would hear how it ends."""
        self._end_fork_servers()  # a new manager may have brought other environments under the old names
        self._packer.withdraw([tag for tag in self._packer.waiting if tag not in wanted])
        self._reasons.tell_afresh()
        for tag in [tag for tag in self._running if tag not in wanted]:
            execution = self._running.pop(tag)
            self._disowned[execution] = f"disowned {id(execution)}"
            self._packer.rename(tag, self._disowned[execution])
            execution.stop(("cancelled", ""))

    def _obey(self, kind: str, body: Any) -> None:
        if kind == "run":
            for task in self._decoder.decode(body):
                if not self._ending:
                    self._queue(task)
        elif kind == "cancel":
            self.loop.reap()  # a job that is already over keeps its result
            self._interrupt(body, "cancelled", "")
        elif kind == "withdraw":
            self._interrupt([tag for tag in body if tag in self._packer.waiting], "unsent", "")
        elif kind == "configure":
            self.config = Config(*body)
            if self.config.sharing and not self._share:
                self._share = self._new_share()
            self._resize(self._gpus if self.config.gpus is None else list(self.config.gpus))
        if self._why_barred:
            self._reasons.tell(self._why_barred)

    def _new_share(self) -> PoolShare:
        from .demand import PoolDemand
        from .share import PoolShare

        demand = PoolDemand(self._packer, lambda: (*self._running.values(), *self._disowned), self._gpus_lent)
        return PoolShare(self.name, self.loop, self._packer, demand)

    def _resize(self, gpus: list[str] | None) -> None:
        self._gpus = gpus
        self._packer.resize(self.config.cpus, self.config.memory_mib, len(gpus or ()))
        self._packer.reconsider()
        if self._share:
            self._share.configure(self.config, gpus or ())
        too_large = [tag for tag, task in self._packer.waiting.items() if not self._can_ever_run(task)]
        for tag in self._packer.withdraw(too_large):
            self._refuse(tag)
