"""No two calls draw the same numbers from copies of one generator."""

from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from dagman import Workflow

REPEATED = "drew the same random numbers as another"


def is_caught(run, nodes):
    """Either may fail, or both if they end at once."""
    return any(REPEATED in run.stderr(node) for node in nodes if run.state(node) == "failed")


def test_two_calls_cannot_draw_from_one_generator_however_they_get_it(wf):
    closed, given, inside, parted = Random(1), Random(2), SimpleNamespace(rng=Random(3)), Random(4)
    returned = wf.python(Random, 5)
    pairs = [
        [wf.python(lambda: closed.random(), name=f"closure{n}") for n in range(2)],
        [wf.python(Random.getrandbits, given, 8 + n) for n in range(2)],
        [wf.python(lambda model: model.rng.random(), inside, name=f"inside{n}") for n in range(2)],
        [wf.python(Random.getrandbits, returned, 8 + n) for n in range(2)],
    ]
    inner = Workflow("inner")
    inner.python(parted.uniform, 0, 1)
    late = wf.python(parted.uniform, 0, 1, after=wf.subdag(inner))
    run = wf.run(quiet=True)
    assert [is_caught(run, nodes) for nodes in (*pairs, [late])] == [True] * 5
    assert "a seed of its own" in run.stderr(late)


def test_generators_made_apart_or_seeded_anew_or_drawn_from_once_are_fine(wf):
    def seeded(number):
        reused.seed(number)
        return reused.random()

    def draw(own, unused):
        return own.random()

    shared, reused = Random(1), Random(1)
    apart = [wf.python(draw, Random(1), shared, name=f"apart{n}") for n in range(2)]
    only = wf.python(shared.uniform, 0, 1)
    returned = wf.python(lambda: [Random(1), Random(1)])
    items = [wf.python(draw, returned[n], None) for n in range(2)]
    anew = wf.map(seeded, [1, 2])
    run = wf.run(quiet=True)
    assert {run[node] for node in (*apart, only, *items)} == {Random(1).random()}
    assert run[anew] == [Random(1).random(), Random(2).random()]


def test_a_draw_by_the_script_does_not_set_two_calls_apart_and_a_new_seed_does(wf):
    drawn, reseeded, shifted, apart = Random(1), Random(1), [], []
    for number in range(2):
        shifted.append(wf.python(Random.sample, drawn, range(1000), 9, name=f"shifted{number}"))
        drawn.random()
        reseeded.seed(number)
        apart.append(wf.python(Random.getrandbits, reseeded, 32, name=f"apart{number}"))
    run = wf.run(quiet=True)
    assert is_caught(run, shifted)
    assert [run[node] for node in apart] == [Random(number).getrandbits(32) for number in range(2)]


def test_a_call_of_an_earlier_run_counts_while_it_is_in_the_workflow():
    def run(*sizes):
        wf, rng = Workflow("w"), Random(1)
        returned = wf.python(Random, 2)
        nodes = [[wf.python(Random.getrandbits, each, size) for size in sizes] for each in (rng, returned)]
        ended = wf.run(quiet=True)
        return [is_caught(ended, each) for each in nodes]

    assert run(8) == [False, False]
    assert run(8, 9) == [True, True]
    assert run(9) == [False, False]


def test_a_call_in_a_sandbox_may_draw_only_from_a_generator_of_its_own(wf):
    shared, commands = Random(1), {"should_transfer_files": "YES"}
    own = wf.python(Random(1).uniform, 0, 1, name="own", commands=commands)
    unsure = wf.python(shared.uniform, 0, 1, name="unsure", commands=commands)
    wf.python(bool, shared)
    run = wf.run(quiet=True)
    assert run[own] == Random(1).random()
    assert "that other calls get a copy of" in run.stderr(unsure)


def test_nor_may_calls_in_two_expansions_draw_from_one(wf):
    shared, own, items = Random(1), Random(2), wf.python(list, [8])
    nodes = [
        wf.map(each.getrandbits, items, name=name)
        for name, each in zip("abc", (shared, shared, own), strict=True)
    ]
    run = wf.run(quiet=True)
    assert [run.state(node) for node in nodes] == ["failed", "failed", "done"]


def test_so_it_is_with_what_a_module_of_the_users_seeds_as_it_is_imported(script):
    Path("steps.py").write_text(
        "import random\nrandom.seed(1)\nRNG, FREE = random.Random(2), random.Random()\n"
        "def default(_): return random.random()\ndef named(_): return RNG.random()\n"
        "def free(_): return FREE.random()\ndef anew(n): random.seed(n); return random.random()\n"
    )
    flow = """
        import dagman, steps
        wf = dagman.Workflow("w")
        nodes = [wf.map(each, [1, 2]) for each in (steps.default, steps.named, steps.free, steps.anew)]
        run = wf.run(quiet=True)
        print([run.state(node) == "done" for node in nodes])
    """
    assert script(flow) == "[False, False, True, True]"


def test_numpys_generators(wf):
    random = pytest.importorskip("numpy.random")

    def seeded(number):
        reused.seed(number)
        return reused.rand()

    new, old, reused = random.default_rng(1), random.RandomState(2), random.RandomState(3)
    nodes = [
        wf.map(lambda _: new.random(), range(2), name="new"),
        wf.map(lambda _: old.rand(), range(2), name="old"),
        wf.map(lambda own: own.random(), random.default_rng(4).spawn(2), name="spawned"),
        wf.map(seeded, range(2)),
    ]
    run = wf.run(quiet=True)
    assert [run.state(node) == "done" for node in nodes] == [False, False, True, True]
