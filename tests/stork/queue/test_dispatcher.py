"""Which task starts next. The tasks are real, and performing one is waiting for the test's word."""

import threading
from collections import defaultdict

import pytest

from stork.requests import Request
from stork.scheduler import retries
from stork.scheduler.dispatcher import TransferDispatcher
from stork.scheduler.tasks import Finished, QueueTask, Work, hosts_key_of
from stork.settings import StorkSettings
from tests.stork.queue.support import until


class Bench:
    def __init__(self, **limits):
        self.gates = defaultdict(threading.Event)
        self.dispatcher = TransferDispatcher(self._perform, wake=lambda: None)
        self.dispatcher.settings = StorkSettings(**limits)

    def add(self, source, destination, priority=0):
        number = len(self.gates) + 1
        self.gates[number].clear()
        work = Work(number, Request("transfer", source, destination), submitted=0)
        hosts_key = hosts_key_of(work.routes)
        row = (number, number, "copy", "", None, "tag", hosts_key, priority, None, False, None, None, None)
        self.dispatcher.add(hosts_key, [QueueTask(row, work)], has_backlog=False)

    def running(self):
        self.dispatcher.start()
        return sorted(task.id for task in self.dispatcher.running())

    def finish(self, number):
        self.gates[number].set()
        until(lambda: number not in self.running())

    def _perform(self, task):
        self.gates[task.id].wait()
        return Finished(task)


@pytest.fixture
def bench():
    made = []
    yield lambda **limits: made.append(Bench(**limits)) or made[-1]
    for gate in made[0].gates.values():
        gate.set()


def test_the_limit_on_all_transfers(bench):
    bench = bench(max_transfers=2)
    for host, priority in zip("abcd", (0, 0, 0, 1), strict=True):
        bench.add(f"http://{host}/f", "/f", priority)
    assert bench.running() == [1, 4]
    bench.finish(4)
    assert bench.running() == [1, 2]


def test_a_host_counts_at_either_end_and_holds_up_no_other(bench):
    bench = bench(max_per_host=2)
    bench.add("sftp://a/f", "/f")
    bench.add("/f", "sftp://a/f")
    bench.add("ftp://b/f", "sftp://A:22/f")
    bench.add("ftp://b/f", "/f")
    assert bench.running() == [1, 2, 4]
    bench.finish(2)
    assert bench.running() == [1, 3, 4]


def test_uploads_and_downloads_are_limited_apart(bench):
    bench = bench(max_uploads=1, max_downloads=2)
    for host in "ab":
        bench.add("/f", f"sftp://{host}/f")
    for host in "cde":
        bench.add(f"sftp://{host}/f", "/f")
    bench.add("/f", "/g")
    assert bench.running() == [1, 3, 4, 6]
    bench.finish(1)
    assert bench.running() == [2, 3, 4, 6]


def test_waits_grow_to_a_ceiling_and_are_spread():
    for count, longest in ((0, 1), (1, 3), (4, 81), (10**6, 600)):
        waits = {retries.retry_wait(1, 3, count, 600) for _ in range(50)}
        assert len(waits) == 50
        assert longest / 2 <= min(waits) <= max(waits) <= longest


def test_a_task_that_waits_is_told_each_upcoming_source_of_its_hosts_once(bench):
    bench = bench(max_transfers=1)
    for source in ("ftp://a/1", "ftp://a/2", "ftp://b/3", "ftp://a/4"):
        bench.add(source, "/out/")
    assert bench.running() == [1]
    (task,) = bench.dispatcher.running()
    told = [[url.name for url in bench.dispatcher.upcoming_sources(task)] for _ in range(2)]
    assert told == [["2", "4"], []]
