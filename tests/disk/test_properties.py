"""Random graphs, sizes, failures and kills. DAGMAN_DISK_SEEDS=20000 gives the long form."""

import os
from itertools import accumulate
from random import Random

import pytest

from dagman.disk.levels import Levels
from dagman.disk.plan import NO_LIMIT
from tests.disk.world import RandomWorkflow, World

SEEDS = int(os.environ.get("DAGMAN_DISK_SEEDS", "160"))
PARTS = 4


def unlimited(workflow):
    """The least limit that would do, and the results."""
    world = World(Random(0), workflow, NO_LIMIT)
    world.begin()
    least = world.gate.plan.peak.size
    assert not world.run().code
    return max(least, 1), world.results


def assert_whole(world, results):
    assert world.is_complete and world.results == results
    assert len(world.successes) == len(world.succeeded), "a node ran twice"
    assert not world.disk, "temporary files are left"


@pytest.mark.parametrize("part", range(PARTS))
def test_declared_sizes_stay_within_the_limit_through_failures_and_kills(tmp_path, part):
    for seed in range(part, SEEDS, PARTS):
        print("seed", seed)
        workflow = RandomWorkflow(random := Random(seed), tmp_path)
        least, results = unlimited(workflow)
        limit = least + random.choice([0, 0, 5, least // 2, 2 * least])
        world = World(random, workflow, limit)
        world.kill_rate = random.choice([0, 0.01, 0.05])
        for world.failure_rate in (random.choice([0, 0.1, 0.3]), random.choice([0, 0.1]), 0):
            world.begin()
            world.gate.plan.refuse_too_small_limit()
            if not world.run().code:
                break
        assert world.peak <= limit
        assert_whole(world, results)


@pytest.mark.parametrize("part", range(PARTS))
def test_unknown_sizes_end_in_success_or_in_a_limit_that_does(tmp_path, part):
    for seed in range(part, SEEDS // 2, PARTS):
        print("seed", seed)
        workflow = RandomWorkflow(random := Random(seed), tmp_path, declares=False)
        _, results = unlimited(workflow)
        world = World(random, workflow, random.choice([20, 60, 150]))
        world.kill_rate = random.choice([0, 0.02])
        world.begin()
        while (closed := world.run()).code:
            assert "the least that would do is" in closed.reason
            assert world.gate.plan.peak.size > world.settings.max_disk
            world.settings = world.settings._replace(max_disk=world.gate.plan.peak.size)
            world.begin()
        assert_whole(world, results)


def test_levels_agree_with_a_plain_list():
    random = Random(1)
    changes, extras = ([random.randint(0, 9) for _ in range(37)] for _ in range(2))
    levels, plain = Levels(changes, extras), [*map(sum, zip(accumulate(changes), extras, strict=True))]
    for _ in range(100):
        first, last, amount = *sorted(random.choices(range(38), k=2)), random.randint(-5, 5)
        levels.add(first, last, amount)
        plain[first : last + 1] = [
            None if each is None else each + amount for each in plain[first : last + 1]
        ]
        if random.random() < 0.3 and first < 37:
            levels.strike_out(first)
            plain[first] = None
        assert levels.highest_before(last) == max(
            (each for each in plain[:last] if each is not None), default=None
        )
