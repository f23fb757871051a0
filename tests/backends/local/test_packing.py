"""Which waiting task starts next."""

import random

import pytest

from dagman._backends.worker.pool.packing import MAX_LOCAL_JOBS, Packer
from dagman._backends.worker.pool.task_pool import need_of_task
from dagman._backends.worker.protocol import Shape, Task


def packer_of(cpus, memory_mib=0, gpus=0):
    packer = Packer(need_of_task)
    packer.resize(cpus, memory_mib, gpus)
    return packer


def add(packer, tag, place, **needs):
    packer.add(Task(Shape("", "", {}, **needs), tag, order=(place, 0)))


def started(packer):
    return [task.tag for task in iter(packer.take, None)]


def test_a_wide_job_is_not_starved_by_a_stream_of_narrow_ones():
    packer = packer_of(4)
    for number in range(100):
        add(packer, f"narrow{number}", number + 1)
    running = started(packer)
    add(packer, "wide", 0, cpus=4)
    passed = 0
    while "wide" not in running:
        packer.release(running.pop(0))
        newcomers = started(packer)
        passed += sum(tag != "wide" for tag in newcomers)
        running += newcomers
    assert passed <= 4


def test_room_that_the_first_job_cannot_use_is_not_left_idle():
    packer = packer_of(4, gpus=1)
    add(packer, "training", 0, gpus=1)
    add(packer, "next training", 1, gpus=1)
    add(packer, "plain", 2)
    assert started(packer) == ["training", "plain"]


def test_local_jobs_have_a_bound_of_their_own_and_scripts_none():
    packer = packer_of(1)
    for number in range(MAX_LOCAL_JOBS + 1):
        add(packer, f"local{number}", number, universe="local")
        add(packer, f"script{number}", number, universe="script")
    started(packer)
    assert list(packer.waiting) == [f"local{MAX_LOCAL_JOBS}"]


def test_a_pool_that_shrinks_starts_nothing_until_there_is_room():
    packer = packer_of(2)
    for place, tag in enumerate("abc"):
        add(packer, tag, place)
    assert started(packer) == ["a", "b"]
    packer.resize(1, 0, 0)
    packer.release("a")
    assert started(packer) == []
    packer.release("b")
    assert started(packer) == ["c"]


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_stays_within_the_pool_and_runs_to_the_end(seed):
    chance, size = random.Random(seed), (8, 1000, 2)
    packer = packer_of(*size)
    needs = {
        str(n): (chance.randint(1, 8), chance.choice((0, 300, 900)), chance.randint(0, 2)) for n in range(80)
    }
    unsent, running, over = list(needs), [], []
    while unsent or running or packer.waiting:
        if unsent and chance.random() < 0.6:
            cpus, memory, gpus = needs[unsent[-1]]
            add(packer, unsent.pop(), chance.randrange(5), cpus=cpus, memory_mib=memory, gpus=gpus)
        elif chance.random() < 0.1:
            over += packer.withdraw([chance.choice(list(needs))])
        elif running:
            over.append(running.pop(chance.randrange(len(running))))
            packer.release(over[-1])
        running += started(packer)
        assert running or not packer.waiting
        assert all(sum(needs[tag][kind] for tag in running) <= size[kind] for kind in range(3))
    assert sorted(over) == sorted(needs)
