"""Cases mostly wait, so a test module plays several at a time and reports each as a test of its own.

@pytest.fixture(scope="module")
def batch(request, tmp_path_factory):
    with Batch(request, Player(flags="--backend slurm", scratch=tmp_path_factory.mktemp("cases"))) as batch:
        yield batch

@each_case(find_cases(), group="slurm")
def test_case(case, batch):
    batch.check(case)
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.runner import CASES, expected_of, play


def each_case(cases, group):
    """Make one test of each case. They share an xdist group, as one process must hold their batch."""
    names = [case.relative_to(CASES).with_suffix("").as_posix() for case in cases]
    parametrize = pytest.mark.parametrize("case", cases, ids=names)
    return lambda test: pytest.mark.xdist_group(group)(parametrize(test))


def selected_cases(request):
    """The cases of the asking module that this pytest run has selected, in order."""
    tests = [test for test in request.session.items if test.path == request.path]
    parameters = [test.callspec.params for test in tests if hasattr(test, "callspec")]
    return [given["case"] for given in parameters if "case" in given]


class Batch:
    def __init__(self, request, player, at_a_time=12):
        # A copy, as the tests that run meanwhile change os.environ.
        player = player._replace(environment=dict(player.environment or os.environ))
        self.threads = ThreadPoolExecutor(at_a_time)
        self.plays = {case: self.threads.submit(play, case, player) for case in selected_cases(request)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.threads.shutdown(cancel_futures=True)

    def check(self, case):
        outcome, expected = self.plays[case].result(), expected_of(case)
        if outcome.printed != expected:
            pytest.fail(
                f"{outcome.report(expected)}\n\nsubmit said:\n{outcome.said()[-3000:]}", pytrace=False
            )
        outcome.discard()
