"""Nothing waits for what cannot come, orders count only once confirmed, and a clock may be set."""

import pytest

from dagman.backend import Ended, HeldThere, HoldCode, Refused, Waiting
from dagman.engine import facts
from dagman.engine.stall import left_waiting_for_room
from dagman.engine.status import status_of
from dagman.engine.time_left import is_predictable
from dagman.journal.attempts import attempts_in
from dagman.journal.summary import summarize
from dagman.settings import Settings
from tests.engine.simulation import Simulation, state_of
from tests.engine.test_rules import give_up, stop, with_policy


def summary_of(simulation):
    return summarize(simulation.engine, facts.RunStarted(1000, 2, "id", "/", {}), "fake", simulation.now)


def running(simulation, name):
    simulation.settle()
    simulation.start(tag := simulation.tag_of(name))
    simulation.settle()
    return tag


def set_clock(simulation, seconds):
    simulation.now += seconds
    simulation.record(facts.ClockStepped(simulation.now, seconds))


def test_a_service_that_cannot_start_does_not_count_as_idle(tmp_path):
    simulation = Simulation(tmp_path, "SERVICE s j\nJOB a j\n", Settings(max_idle=1))
    stop(simulation, "s")
    assert simulation.words() == {"s": "held", "a": "queued"}


def test_a_node_that_waited_for_room_counts_again_once_it_has_it(tmp_path):
    text = "DATA a j\nDATA b j\nJOB c j\nCATEGORY ALL_NODES wan\nMAXJOBS wan 1\n"
    simulation = Simulation(tmp_path, text)
    simulation.settle()
    tag = simulation.tag_of("a")
    simulation.record(Waiting(simulation.now, tag, "no room", for_room=True))
    assert simulation.words()["b"] == "ready"
    assert give_up(simulation)
    assert simulation.words() == {"a": "queued", "b": "queued", "c": "ready"}
    assert left_waiting_for_room(simulation.engine, simulation.now) == []
    assert state_of(simulation.replayed()) == state_of(simulation.engine)
    simulation.record(Waiting(simulation.now, tag, ""))
    simulation.finish("b")
    assert simulation.words()["c"] == "ready"


@pytest.mark.parametrize("applies_policy", [False, True])
def test_a_job_is_held_only_once_its_backend_says_so(tmp_path, applies_policy):
    simulation = Simulation(tmp_path, "JOB a j\n")
    simulation.queue.applies_policy = applies_policy
    tag = running(simulation, "a")
    simulation.record(facts.NodesHeld(simulation.now, 1, ["a"]))
    assert status_of(simulation.root, 0).state == "stopping"
    while simulation.root.jobs.live[tag].hold is None:
        simulation.step()
    simulation.record(Waiting(simulation.now, tag, "no answer", "77"))
    simulation.crash()
    [job] = summary_of(simulation)["unconfirmed"]
    assert (job["node"], job["order"], job["backend_id"], job["reason"]) == ("a", "hold", "77", "no answer")
    assert summary_of(simulation)["counts"] == {"stopping": 1}
    if applies_policy:
        confirmation = HeldThere(simulation.now, tag, HoldCode.USER_REQUEST, "via condor_hold")
        assert simulation.engine.is_news(confirmation)
        assert simulation.record(confirmation).holds == 1
        assert not simulation.engine.is_news(confirmation)
    else:
        simulation.confirm_cancels()
    assert (summary_of(simulation)["counts"], summary_of(simulation)["unconfirmed"]) == ({"held": 1}, [])


def test_a_stop_names_jobs_and_scripts_until_they_have_ended(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nJOB b j\nSCRIPT PRE b s\n")
    running(simulation, "a")
    simulation.record(facts.DagStopping(simulation.now, 1, "removed", "test"))
    assert [job["node"] for job in summary_of(simulation)["unconfirmed"]] == ["a", "b"]
    simulation.confirm_cancels()
    assert (summary_of(simulation)["state"], summary_of(simulation)["unconfirmed"]) == ("stopped", [])


@pytest.mark.parametrize(
    "trouble, predictable",
    [
        (lambda tag: Waiting(0, tag, "pending in Slurm (Priority)"), True),
        (lambda tag: Waiting(0, tag, "pending in Slurm (PartitionDown)"), False),
        (lambda tag: Refused(0, tag, "it fits nowhere"), False),
        (lambda tag: facts.NodesHeld(0, 1, ["later"]), False),
        (lambda tag: facts.Paused(0, True), False),
        (lambda tag: facts.DagHalted(0, 1, True), False),
    ],
)
def test_there_is_no_forecast_during_a_wait_of_unknown_length(tmp_path, trouble, predictable):
    simulation = Simulation(tmp_path, "JOB a j\nJOB b j\nJOB later j\nPARENT a CHILD later\n")
    simulation.settle()
    assert not is_predictable(simulation.engine)  # this backend has started none of them
    running(simulation, "a")
    assert is_predictable(simulation.engine)
    simulation.record(trouble(simulation.tag_of("b")))
    assert is_predictable(simulation.engine) == predictable


@pytest.mark.parametrize("step", [-3600, 3600])
@pytest.mark.parametrize("crash", [False, True])
def test_delays_and_ages_keep_their_length_when_the_clock_is_set(tmp_path, step, crash):
    limited = with_policy(PeriodicRemove="time() - QDate > 100 || time() - JobStartDate > 100")
    settings = Settings(retry_delay=60)
    simulation = Simulation(tmp_path, "JOB a j\nRETRY a 1\nJOB b j\n", settings, jobs={"b": limited})
    simulation.wait(10_000)
    running(simulation, "b")
    simulation.finish("a", 1)
    simulation.wait(30)
    set_clock(simulation, step)
    if crash:
        simulation.crash()
    simulation.wait(29)
    assert simulation.words() == {"a": "retrying", "b": "running"}
    simulation.wait(2)
    assert simulation.words() == {"a": "queued", "b": "running"}
    simulation.wait(50)
    assert simulation.words()["b"] == "stopping"
    assert simulation.now - summary_of(simulation)["started"] == 10_111


def test_a_duration_spans_a_step_of_the_clock(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\n")
    tag = running(simulation, "a")
    simulation.wait(5)
    set_clock(simulation, -600)
    simulation.wait(7)
    simulation.end(tag, Ended(simulation.now, tag, 0))
    [attempt] = attempts_in(simulation.journal)
    assert attempt.steps[0].seconds(0) == 12


@pytest.mark.parametrize(("ran", "word"), [(50, "done"), (150, "failed")])
def test_a_job_that_ended_while_no_manager_ran_is_judged_as_of_its_exit(tmp_path, ran, word):
    limited = with_policy(PeriodicRemove="JobStatus == 2 && time() - JobCurrentStartDate > 100")
    simulation = Simulation(tmp_path, "JOB a j\n", jobs={"a": limited})
    simulation.settle()
    simulation.start(tag := simulation.tag_of("a"))
    ended = Ended(simulation.now + ran, tag, 0)
    simulation.now += 10_000
    simulation.end(tag, ended)
    simulation.crash()
    simulation.settle()
    assert simulation.words() == {"a": word}
