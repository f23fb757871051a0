"""Rules that the recorded cases cannot show: newer commands, faults of the system, and steering."""

import pytest

from dagman.backend import MEMORY_SUBCODE, Ended, HeldThere, HoldCode, Interrupted, Refused, Stopped
from dagman.engine import facts
from dagman.engine.dispatch import launch_of
from dagman.engine.stall import facts_to_end_stall
from dagman.engine.state.dag import MAX_LOSSES
from dagman.job import Job, Policy, Resources
from dagman.settings import Settings
from tests.engine.simulation import Simulation

PLAIN = Job("/bin/true", (), "/")


def with_policy(policy=None, **attributes):
    return [Job("/bin/true", (), "/", policy=policy or Policy(), attributes=attributes)]


def stop(simulation, name, code=HoldCode.CANNOT_START, subcode=0):
    simulation.settle()
    tag = simulation.tag_of(name)
    simulation.end(tag, Stopped(simulation.now, tag, code, "it cannot", subcode))
    simulation.settle()


def give_up(simulation):
    decided = facts_to_end_stall(simulation.engine, simulation.now)
    for fact in decided:
        simulation.record(fact)
    simulation.settle()
    return bool(decided)


def test_weak_child_runs_after_a_failure_but_not_after_a_futile_parent(tmp_path):
    nodes = "".join(f"JOB {name} j\n" for name in ("a", "weak", "strong", "both", "below"))
    edges = "WEAK PARENT a CHILD weak both\nPARENT a CHILD strong both\nWEAK PARENT strong CHILD below\n"
    simulation = Simulation(tmp_path, nodes + edges)
    assert simulation.words()["weak"] == "waiting"
    simulation.finish("a", 1)
    assert simulation.words() == {
        "a": "failed",
        "weak": "queued",
        "strong": "blocked",
        "both": "blocked",
        "below": "blocked",
    }
    simulation.finish("weak")
    assert simulation.engine.closed.code == 1


@pytest.mark.parametrize(
    ("tolerance", "failures", "word"),
    [
        ("1", 1, "done"),
        ("1 WAIT", 2, "failed"),
        ("50%", 2, "done"),
        ("49% WAIT", 2, "failed"),
        ("4", 4, "done"),
    ],
)
def test_tolerance_counts_failed_jobs(tmp_path, tolerance, failures, word):
    simulation = Simulation(tmp_path, f"JOB a j\nTOLERANCE a {tolerance}", jobs={"a": [PLAIN] * 4})
    for process in range(4):
        assert not simulation.cancelled
        simulation.finish("a", 3 if process < failures else 0)
    assert simulation.words() == {"a": word}


def test_fail_fast_removes_the_rest_only_past_the_tolerance(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nTOLERANCE a 1 FAIL-FAST", jobs={"a": [PLAIN] * 4})
    simulation.finish("a", 3)
    assert not simulation.cancelled
    simulation.finish("a", 4)
    assert len(simulation.cancelled) == 2
    simulation.confirm_cancels()
    assert simulation.root.failures[0].code == 3


def test_lost_job_runs_again_without_a_retry_until_the_bound(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nRETRY a 2")
    for _ in range(MAX_LOSSES):
        assert simulation.words() == {"a": "queued"}
        tag = simulation.tag_of("a")
        simulation.end(tag, Interrupted(simulation.now, tag, "lost"))
    assert simulation.words() == {"a": "held"}
    assert simulation.root.retries_used == {}


def test_retries_are_spaced_ever_wider(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nRETRY a 2", Settings(retry_delay=10))
    for delay in (10, 20):
        simulation.finish("a", 1)
        simulation.wait(delay - 1)
        assert simulation.words() == {"a": "retrying"}
        simulation.crash()
        simulation.wait(1)
        assert simulation.words() == {"a": "queued"}


def test_memory_kill_climbs_the_sizes_then_holds(tmp_path):
    job = Job(
        "/bin/true", (), "/", resources=Resources(memory_mib=100), policy=Policy(retry_memory_mib=(200, 400))
    )
    simulation = Simulation(tmp_path, "JOB a j", jobs={"a": [job]})
    asked = []
    while simulation.words() == {"a": "queued"}:
        asked.append(launch_of(simulation.engine.jobs.live[simulation.tag_of("a")]).job.resources.memory_mib)
        stop(simulation, "a", HoldCode.OUT_OF_RESOURCES, MEMORY_SUBCODE)
    assert asked == [100, 200, 400]
    assert simulation.words() == {"a": "held"}


def test_job_that_finishes_as_the_run_is_stopped_counts_as_done(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nJOB b j")
    simulation.settle()
    simulation.record(facts.DagStopping(simulation.now, simulation.root.id, "removed", "test"))
    simulation.finish("a")
    simulation.confirm_cancels()
    assert simulation.words() == {"a": "done", "b": "waiting"}
    assert simulation.engine.closed.code == 1


def test_final_node_cannot_turn_an_interrupted_run_into_a_success(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nFINAL f j")
    simulation.settle()
    simulation.record(facts.DagStopping(simulation.now, simulation.root.id, "removed", "test"))
    simulation.confirm_cancels()
    simulation.finish("f")
    assert (simulation.engine.closed.code, simulation.engine.closed.rescue_file) == (1, "rescue")


def test_drain_lets_what_has_begun_finish_with_its_post_script(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nSCRIPT POST a s\nJOB b j\nJOB c j\nPARENT a CHILD c")
    simulation.settle()
    simulation.start(simulation.tag_of("a"))
    simulation.record(facts.DagStopping(simulation.now, simulation.root.id, "drained", "test"))
    simulation.confirm_cancels()
    simulation.finish("a")
    simulation.finish("a")
    assert simulation.words() == {"a": "done", "b": "waiting", "c": "waiting"}


def test_giving_up_a_held_job_frees_its_slot_and_spends_no_retry(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nRETRY a 3\nJOB b j", Settings(max_jobs=1))
    stop(simulation, "a")
    assert give_up(simulation)
    assert simulation.words() == {"a": "failed", "b": "queued"}
    assert not give_up(simulation)


@pytest.mark.parametrize(
    ("attributes", "waits"),
    [
        ({"PeriodicRelease": "time() - EnteredCurrentStatus > 86400"}, True),
        ({"PeriodicRelease": "HoldReasonCode == 34"}, False),
        ({"PeriodicRemove": "time() - EnteredCurrentStatus > 60"}, True),
        ({"PeriodicRemove": "time() - EnteredCurrentStatus > 86400"}, False),
    ],
)
def test_held_job_is_awaited_only_if_time_will_move_it(tmp_path, attributes, waits):
    simulation = Simulation(tmp_path, "JOB a j", jobs={"a": with_policy(**attributes)})
    stop(simulation, "a")
    assert give_up(simulation) is not waits


def test_category_that_allows_nothing_ends_the_run(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nCATEGORY a c\nMAXJOBS c 0")
    simulation.settle()
    assert give_up(simulation)
    assert "MAXJOBS is 0" in simulation.engine.closed.reason


def test_refused_job_fails_at_once_with_the_reason(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j")
    simulation.settle()
    tag = simulation.tag_of("a")
    simulation.end(tag, Refused(simulation.now, tag, "it asks for 900 CPUs"))
    assert simulation.words() == {"a": "failed"}
    assert simulation.root.failures[0].reason == "it asks for 900 CPUs"


def test_releasing_a_job_that_its_backend_holds_launches_it_afresh(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j")
    simulation.settle()
    first = simulation.tag_of("a")
    simulation.record(HeldThere(simulation.now, first, 13, "no input"))
    assert (simulation.words(), simulation.cancelled) == ({"a": "held"}, set())
    simulation.record(facts.NodesReleased(simulation.now, simulation.root.id, ["a"]))
    simulation.confirm_cancels()
    assert simulation.tag_of("a") != first


def test_a_held_job_whose_removal_is_under_way_is_not_given_up(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j", settings=Settings(max_job_holds=1))
    simulation.settle()
    tag = simulation.tag_of("a")
    simulation.record(HeldThere(simulation.now, tag, 13, "no input"))
    simulation.settle()
    assert simulation.cancelled == {tag}
    assert facts_to_end_stall(simulation.engine, simulation.now) == []


def test_rerun_discards_a_descendant_that_finishes_on_old_input(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nJOB b j\nPARENT a CHILD b")
    simulation.finish("a")
    tag = simulation.tag_of("b")
    simulation.start(tag)
    simulation.record(facts.NodesReset(simulation.now, simulation.root.id, ["a", "b"]))
    simulation.end(tag, Ended(simulation.now, tag, 0))
    assert simulation.words() == {"a": "queued", "b": "waiting"}


def test_transfers_start_while_idle_jobs_hold_back_other_jobs(tmp_path):
    simulation = Simulation(tmp_path, "JOB a j\nJOB b j\nDATA c j\nDATA d j", Settings(max_idle=1))
    assert simulation.words() == {"a": "queued", "b": "ready", "c": "queued", "d": "queued"}
