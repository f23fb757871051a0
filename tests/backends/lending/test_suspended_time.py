"""Time in which a job stands still counts against no limit, and in the history as the system's."""

from unittest.mock import MagicMock

import pytest

from dagman._backends.worker.job import limits
from dagman._backends.worker.lending import loan
from dagman._backends.worker.protocol import Config, Shape
from dagman._backends.worker.system.loop import Timer
from dagman.backend import Ended, Suspended, Waiting
from dagman.condor.joblog import events_of
from dagman.engine.time_left import is_predictable
from dagman.folder.layout import RunFolder
from dagman.folder.register import RegisteredRun
from dagman.job import Job, Policy
from dagman.journal.accounts import Tally
from dagman.journal.attempts import attempts_in
from dagman.journal.durations import Durations
from dagman.journal.records import encode
from dagman.stand_ins.jobs.records import RunRecord
from dagman.stand_ins.jobs.tables import totals
from tests.engine.simulation import Simulation


class Clock:
    """Stands for the loop, and for the module `time`."""

    def __init__(self):
        self.now, self.timers = 0.0, []

    def monotonic(self):
        return self.now

    def after(self, seconds, callback):
        self.timers.append(Timer(self.now + seconds, callback))
        return self.timers[-1]

    def pass_time(self, seconds):
        until = self.now + seconds
        while due := [timer for timer in self.timers if timer.callback and timer.due <= until]:
            self.timers.remove(timer := min(due))
            self.now = timer.due
            timer.callback()
        self.now = until


@pytest.mark.parametrize("limit", ["job_seconds", "execute_seconds"])
def test_the_limits_of_the_host_rest(monkeypatch, limit):
    clock, holds = Clock(), []
    monkeypatch.setattr(limits, "time", clock)
    monkeypatch.setattr(limits, "has_descriptors", lambda _: False)
    timed = limits.Limits(clock, Shape("", "", {}, **{limit: 100}), lambda: 0, holds.append)
    timed.program_started(1)
    clock.pass_time(65)
    timed.pause(since=60)  # the pool hears of it late
    clock.pass_time(1000)
    timed.resume()
    clock.pass_time(39)
    assert not holds
    clock.pass_time(2)
    assert len(holds) == 1


def suspended_job(tmp_path, attributes):
    job = Job("/bin/true", (), "/", policy=Policy(), attributes=attributes)
    simulation = Simulation(tmp_path, "JOB a a.sub\n", jobs={"a": [job]})
    simulation.settle()
    simulation.start(tag := simulation.tag_of("a"))
    simulation.wait(60)
    simulation.record(stopped := Suspended(simulation.now, tag, "the owner is there"))
    simulation.wait(1000)
    assert simulation.words() == {"a": "running"} and not is_predictable(simulation.engine)
    simulation.record(Suspended(simulation.now, tag, "", 1000))
    assert not simulation.engine.is_news(stopped)  # which a pool tells each new manager again
    return simulation, tag


@pytest.mark.parametrize("since", ["JobCurrentStartDate", "EnteredCurrentStatus"])
def test_periodic_expressions_do_not_see_it(tmp_path, since):
    simulation, _ = suspended_job(tmp_path, {"PeriodicHold": f"time() - {since} > 100"})
    simulation.wait(39)
    assert simulation.words() == {"a": "running"}
    simulation.wait(60)
    assert simulation.words() == {"a": "stopping"}


def test_nor_while_its_host_is_cut_off(tmp_path):
    job = Job(
        "/bin/true", (), "/", policy=Policy(), attributes={"PeriodicHold": "time() - JobStartDate > 100"}
    )
    simulation = Simulation(tmp_path, "JOB a a.sub\n", jobs={"a": [job]})
    simulation.settle()
    simulation.start(tag := simulation.tag_of("a"))
    simulation.record(Waiting(simulation.now, tag, "unknown until desk answers", is_unknown=True))
    simulation.wait(1000)
    simulation.record(Waiting(simulation.now, tag, ""))
    simulation.wait(0.5)
    simulation.record(Suspended(simulation.now, tag, "", 990))
    simulation.wait(80)
    assert simulation.words() == {"a": "running"}
    simulation.wait(80)
    assert simulation.words() == {"a": "stopping"}


def test_the_history_counts_it_as_lost_and_forecasts_leave_it_out(tmp_path):
    simulation, tag = suspended_job(tmp_path, {})
    simulation.wait(40)
    simulation.end(tag, Ended(simulation.now, tag, 0))
    simulation.settle()
    (attempt,), tally = attempts_in(simulation.journal), Tally()
    tally.add(attempt, simulation.now)
    (row,) = tally.rows()
    assert (row["useful_core_seconds"], row["lost_core_seconds"]) == (100, 1000)
    assert Durations([attempt]).of("a").jobs == (100,)


def test_the_log_and_condor_q_show_it(tmp_path):
    simulation, tag = suspended_job(tmp_path, {})
    journal, job = simulation.journal, simulation.engine.jobs.live[tag]
    ends = [end for end, fact in enumerate(journal, 1) if isinstance(fact, Suspended)]
    assert [event.code for end in ends for event in events_of(job, journal[end - 1], "log")] == [10, 11]
    (tmp_path / "d.dag.run").mkdir()
    for end, status, words in zip(
        ends, (7, 2), ("0 running, 0 held, 1 susp", "1 running, 0 held, 0 susp"), strict=True
    ):
        (tmp_path / "d.dag.run/journal").write_bytes(b"".join(map(encode, journal[:end])))
        (listed,) = RunRecord(RegisteredRun("", RunFolder(str(tmp_path / "d.dag")), 0)).jobs
        assert (listed.shown_status, listed.suspensions) == (status, 1) and words in totals("query", [listed])


def test_the_grace_period_is_made_up_for_the_time_without_a_cpu(monkeypatch):
    waits = iter([{1: 3.0}, {1: 12.0, 2: 4.0}, {1: 12.5}])
    monkeypatch.setattr(loan, "_seconds_without_cpu", lambda _: next(waits))
    monkeypatch.setattr(loan, "time", Clock())
    monkeypatch.setattr(loan.priority, "lower", lambda _: None)
    monkeypatch.setattr(loan.watcher, "start", lambda *_: (1, 0, 0))
    lent, job = loan.Loan(MagicMock(config=Config(lend={}))), object()
    lent.configure()
    lent.stopping(job)
    lent.end_turn()
    assert [lent.more_grace(job), lent.more_grace(job)] == [9, 0]
