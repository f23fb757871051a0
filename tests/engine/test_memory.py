"""A job that states no memory and is killed for it runs again with more."""

import pytest

from dagman.backend import MEMORY_SUBCODE, HoldCode, Stopped
from dagman.engine.dispatch import launch_of
from dagman.job import Job, Resources
from tests.engine.simulation import Simulation

KILLED = "it was killed. Raise request_memory."


def requests_until_held(simulation, reason=KILLED, peak_mib=0):
    asked = []
    while simulation.settle() or simulation.words() == {"a": "queued"}:
        tag = simulation.tag_of("a")
        asked.append(launch_of(simulation.engine.jobs.live[tag]).job.resources.memory_mib)
        code = HoldCode.OUT_OF_RESOURCES
        simulation.end(tag, Stopped(simulation.now, tag, code, reason, MEMORY_SUBCODE, peak_mib * 1024))
    assert simulation.words() == {"a": "held"}
    return asked


@pytest.mark.parametrize(("peak_mib", "first"), [(0, 1024), (3900, 8192)])
def test_its_request_doubles_from_twice_its_peak_up_to_a_tebibyte(tmp_path, peak_mib, first):
    asked = requests_until_held(Simulation(tmp_path, "JOB a j"), peak_mib=peak_mib)
    assert asked == [0, *(size for power in range(21) if (size := 2**power) >= first)]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"resources": Resources(memory_mib=100)}, KILLED),
        ({"attributes": {"RequestMemory": "2 * 50"}}, KILLED),
        ({}, "it was killed. As send_memory is false, raise request_cpus."),
    ],
)
def test_it_is_held_at_once_if_it_states_a_request_or_none_would_help(tmp_path, fields, reason):
    simulation = Simulation(tmp_path, "JOB a j", jobs={"a": [Job("/bin/true", (), "/", **fields)]})
    assert len(requests_until_held(simulation, reason)) == 1
