"""What the executions on one host share, whether a pool or a batch script starts them."""

from __future__ import annotations

import errno
import os
import signal
import time
from typing import Any, Mapping, Sequence, Tuple, Union

from ..files.scratch import Scratch, Tail, remove_tree
from ..protocol import CANNOT_START, SHORTAGES, Config, Hold, Shape, Task
from ..reports import LastReport, Report
from ..system import processes
from ..system.loop import Loop
from ..system.machine import scratch_base
from .memory_kills import MemoryKills
from .shortages import Shortages, has_descriptors
from .usage import UsageMeter

#: Why a task is stopped: a hold, or the `how` and `reason` of an interruption.
Verdict = Union[Hold, Tuple[str, str]]


class Runner:
    #: What a batch system has set of `gpus.VARIABLES`, for the job to see as it is. None: we share out the cards.
    gpu_variables: Mapping[str, str] | None = None
    #: The job's TMPDIR, where that cannot be its scratch folder.
    temporary_folder: str | None = None
    #: Where several jobs share a control group.
    memory_kills: MemoryKills | None = None

    def __init__(self, name: str, config: Config) -> None:
        self.name = name  # unique to this process, on any host
        self.config = config
        self.host = os.uname().nodename
        self.loop = Loop(self.terminate)
        self.meter = UsageMeter(self.loop, self.report)
        self.shortages = Shortages()
        self.orphans = processes.Orphans()
        self._scratch_root: str | None = None
        self._next_root: str | None = None  # on record, but not yet made
        self._scratches_made = 0
        self._clean: list[Scratch] = []
        self._returned: list[Scratch] = []
        self._tails: list[Tail] = []

    # A batch system cleans up after its jobs, so only a pool needs `begin` and `note`.

    def begin(self, tag: str, container_runtime: str | None) -> None:
        """Put on record that this task is about to start a process, or raise OSError."""

    def report(self, report: Report) -> None:
        """Pass on a report that is not the task's last."""

    def note(self, record: Sequence[object], tag: str = "") -> None:
        """Put on record what would have to be cleaned up if this process were killed."""

    def own_variables(self, task: Task) -> Mapping[str, str]:
        """What this task's program gets besides the variables of its shape. May raise OSError."""
        return {}

    def verdict_at_exit(self, execution: Any, code: int) -> Verdict | None:
        """The program has just ended by itself. Why that end does not count, if it does not."""
        return None

    def machine_ad_of(self, shape: Shape) -> str:
        return shape.machine_ad

    def stopping(self, execution: Any) -> None:
        """It is about to get its kill signal."""

    def grace_allowed(self, seconds: float) -> float:
        """How long a grace period is here, of a job that asks for this."""
        return seconds

    def more_grace(self, execution: Any) -> float:
        """Its grace period is over. The seconds that it gets besides, after which this is asked again."""
        return 0

    def concluded(self, execution: Any, report: LastReport) -> None:
        """Take the last report of one of its executions."""
        raise NotImplementedError

    def terminate(self) -> None:
        """This process was told to end."""
        raise NotImplementedError

    def record_helper(self, tag: str, pid: int) -> None:
        self.note(["helper", time.time(), tag, pid], tag)

    def take_back(self, scratch: Scratch | None, tail: Tail | None) -> None:
        if scratch:
            self._returned.append(scratch)
        if tail and scratch:
            self._tails.append(tail)
            tail.clear()
        elif tail:  # a script's children may write on
            tail.close()

    def lend_scratch(self) -> Scratch:
        if self._returned:
            self.check_scratches()
        while self._clean:
            scratch = self._clean.pop()
            if scratch.is_fresh:
                return scratch
            scratch.close()
            remove_tree(scratch.path)
        self._need_descriptors(3)  # its own, and those of the tail that the job may need next
        try:
            self._scratches_made += 1
            return Scratch(f"{self._make_scratch_root()}/slot{self._scratches_made}")
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
            advice = "Set `scratch` in dagman.toml to a folder that you can write."
            reason = f"cannot make the scratch folder {error.filename}: {error.strerror}. {advice}"
            raise Hold(CANNOT_START, reason, error.errno) from None

    def _make_scratch_root(self) -> str:
        if not (self._scratch_root and os.path.isdir(self._scratch_root)):
            base = os.path.realpath(scratch_base(self.config.scratch))
            os.makedirs(base, exist_ok=True)
            if not self._next_root or os.path.dirname(self._next_root) != base:
                self._next_root = os.path.join(base, f"{self.name}-{os.urandom(3).hex()}")
                self.note(["folder", time.time(), self._next_root])
            os.mkdir(self._next_root, 0o700)
            self._scratch_root, self._next_root = self._next_root, None
        return self._scratch_root

    def check_scratches(self) -> None:
        """Keep the returned scratch folders that can be swept, and remove the others."""
        while self._returned:
            scratch = self._returned.pop()
            if scratch.sweep():
                self._clean.append(scratch)
            else:
                scratch.close()
                self.discard(scratch.path)

    def lend_tail(self) -> Tail:
        if self._tails:
            return self._tails.pop()
        self._need_descriptors(2)
        return Tail(self.loop)

    def _need_descriptors(self, count: int) -> None:
        """Give up idle tails and scratch folders until this many are free, or raise OSError."""
        while not has_descriptors(count):
            if self._tails:
                self._tails.pop().close()
            elif self._clean:
                scratch = self._clean.pop()
                scratch.close()
                remove_tree(scratch.path)
            else:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    def warn_strays(self, group: int, mark: str, number: int) -> list[int]:
        """Signal the orphans of a job that have left its process group, and so missed its signal."""
        orphans = self.orphans.of(group, mark, self.loop.children) or []
        strays = [pid for pid in orphans if processes.group_of(pid) != group]
        for pid in strays:
            processes.send(-pid if processes.group_of(pid) == pid else pid, number)
        return strays

    def kill_leftovers(self, group: int, mark: str) -> None:
        orphans = self.orphans.of(group, mark, self.loop.children)
        if orphans is not None:
            processes.kill_trees(orphans)
            processes.send(-group, signal.SIGKILL)

    def kill_orphans(self, group: int, mark: str) -> None:
        """For a process group that may be long gone, so that its id may be another job's by now.
        A process shows no mark while it is changing to another program."""
        orphans = self.orphans.of(group, mark, self.loop.children) or ()
        processes.kill_trees(pid for pid in orphans if processes.mark_of(pid) in (mark, None))

    def discard(self, folder: str) -> None:
        try:
            self.loop.in_helper(lambda: remove_tree(folder))
        except OSError:
            remove_tree(folder)

    def clean_up(self) -> None:
        while self.loop.children:
            self.loop.turn()
        for scratch in (*self._clean, *self._returned):
            scratch.close()
        if self._scratch_root:
            remove_tree(self._scratch_root)
