"""A job with `cron_` commands starts at its times."""

from dagman.job import Job, Policy
from tests.engine.simulation import Simulation


def test_each_start_waits_for_the_next_such_minute_also_after_a_crash(tmp_path):
    attributes = {"CronMinute": '"*/5"', "OnExitRemove": "NumJobCompletions >= 2"}
    job = Job("/bin/true", (), "/", policy=Policy(), attributes=attributes)
    simulation = Simulation(tmp_path, "JOB a j", jobs={"a": [job]})
    for _ in range(2):
        simulation.settle()
        simulation.crash()
        simulation.settle()
        simulation.wait(299 - simulation.now % 300)
        assert not simulation.engine.jobs.live
        simulation.wait(1)
        assert simulation.engine.jobs.live
        simulation.finish("a")
    assert simulation.words() == {"a": "done"}
