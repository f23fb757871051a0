"""The choice of how many threads move small files, on a clock of the test's own."""

from collections import Counter

import pytest

from stork.scheduler.pace import SPELL_SECONDS, Pace

THREADS = range(4)


def widths_over(seconds, rate_at, pace=None, now=0.0):
    """The seconds spent with each number of threads at work. `rate_at` gives files a second for that number."""
    pace = pace or Pace()
    resting_until = dict.fromkeys(THREADS, 0.0)
    spent, end, turn = Counter(), now + seconds, 0
    while now < end:
        awake = [thread for thread in THREADS if resting_until[thread] <= now]
        step = 1 / rate_at(len(awake))
        spent[len(awake)] += step
        now, turn = now + step, turn + 1
        thread = awake[turn % len(awake)]
        rest = pace.rest_after_file(thread, now)
        assert 0 <= rest <= SPELL_SECONDS
        resting_until[thread] = now + rest
    return spent


@pytest.mark.parametrize(
    ("rates", "best"),
    [
        ({1: 9000, 2: 7000, 3: 6000, 4: 5000}, 1),
        ({1: 1700, 2: 2400, 3: 2100, 4: 2000}, 2),
        ({1: 500, 2: 1000, 3: 1500, 4: 2000}, 4),
    ],
)
def test_most_of_the_time_goes_to_the_fastest_width(rates, best):
    assert widths_over(5, rates.get)[best] > 4.2


def test_files_that_wait_for_a_server_are_never_held_back():
    assert set(widths_over(5, lambda threads: 200 * threads)) == {4}


def test_all_threads_return_soon_after_the_server_slows_down():
    pace = Pace()
    widths_over(2, lambda threads: 9000 / threads**0.5, pace)
    assert widths_over(2, lambda threads: 100 * threads, pace, now=2.0)[4] > 1.8


def test_another_thread_takes_the_place_of_one_that_ends():
    pace = Pace()
    widths_over(0.52, lambda threads: 9000 / threads**0.5, pace)
    [runner] = [thread for thread in THREADS if not pace.rest_after_file(thread, 0.5201)]
    pace.thread_ends(runner)
    assert pace.rest_after_file((runner + 1) % 4, 0.5202) == 0
