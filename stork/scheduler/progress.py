"""Live figures for running requests. They change too often for the database, and a crash may lose them."""

import json
from collections import defaultdict
from contextlib import suppress

from dagman.common.whole_files import replace_file
from stork.scheduler.tasks import QueueTask
from stork.scheduler.transaction import Transaction
from stork.state.files import discard
from stork.state.folder import FORMAT

INTERVAL = 0.2
_SMOOTHING_SECONDS = 3.0


class LiveProgress:
    def __init__(self, path: str, transaction: Transaction) -> None:
        self._path, self._transaction = path, transaction
        self._written = 0.0
        self._samples: dict[int, tuple[int, float, float]] = {}  # bytes moved, their rate, seconds of it
        discard(path)

    def publish(self, running: list[QueueTask], now: float) -> None:
        passed = now - self._written
        if not running and self._samples:
            self.clear()
        if not running or 0 <= passed < INTERVAL:
            return
        by_request = defaultdict(list)
        for task in running:
            by_request[task.work.id].append(task)
        figures, samples = {}, {}
        for number, tasks in by_request.items():
            row = self._transaction.request(number)
            moved = row["bytes_moved"] + sum(task.moved for task in tasks)
            samples[number] = self._sample(number, moved, abs(passed))
            done = row["bytes_done"] + sum(task.position for task in tasks)
            total = row["bytes_total"] + sum(task.size - task.listed_size for task in tasks if task.size)
            figures[number] = [done, total, round(samples[number][1])]
        self._written, self._samples = now, samples
        with suppress(OSError):  # a full disk
            text = json.dumps({"format": FORMAT, "running": figures})
            replace_file(self._path, [text], mode=0o600, many_writers=True)

    def clear(self) -> None:
        self._samples = {}
        discard(self._path)

    def _sample(self, number: int, moved: int, passed: float) -> tuple[int, float, float]:
        """The mean rate so far, and after a few seconds a moving one."""
        if number not in self._samples:
            return moved, 0, 0
        before, rate, span = self._samples[number]
        moved, span = max(moved, before), min(span + passed, _SMOOTHING_SECONDS)
        return moved, rate + ((moved - before) / passed - rate) * min(passed / span, 1), span
