"""Whose turn it is, from made-up entries."""

import random

import pytest

from dagman._backends.worker.account.entry import HALF_LIFE_SECONDS, PastUse, Portion
from dagman._backends.worker.account.fair_share import FairShare
from tests.backends.account.entries import NOW, job, member, want


def starts(*members):
    """How many jobs of its first want each would start."""
    fair = FairShare(members, NOW)
    waiting = [each for each in members if each.entry.wants]
    return {each.name: fair.turn_of(each).room.jobs_that_fit(each.entry.wants[0]) for each in waiting}


def test_a_run_alone_gets_all_and_no_more():
    assert starts(member("a", wants=[want(jobs=9)])) == {"a": 4}


def test_whoever_has_used_least_comes_first_and_the_next_gets_the_rest():
    large, small = (
        member("large", wants=[want(jobs=9)], used=50),
        member("small", wants=[want(jobs=3)], used=1),
    )
    assert starts(large, small) == {"small": 3, "large": 1}


def test_users_come_before_their_runs():
    busy = [member(f"busy{n}", uid=1, wants=[want(jobs=9)], used=n) for n in (5, 6, 7)]
    other = member("other", uid=2, wants=[want(jobs=3)], used=10)
    assert starts(*busy, other) == {"other": 3, "busy5": 1, "busy6": 0, "busy7": 0}


def test_a_users_earlier_runs_count_until_they_have_faded():
    def winner(ago):
        past = PastUse(NOW - ago, earlier_seconds=100)
        again, other = (
            member("again", wants=[want(4)], past=past),
            member("other", uid=2, wants=[want(4)], used=20),
        )
        return max((found := starts(again, other)), key=found.get)

    assert [winner(0), winner(3 * HALF_LIFE_SECONDS)] == ["other", "again"]


def test_a_long_wait_beats_a_stream_of_new_runs():
    heaviest = PastUse(0, rate=1).at(1e9).seconds
    old = member("old", wants=[want(4, waited=heaviest + 2)], used=heaviest)
    assert starts(old, member("new", wants=[want(4)])) == {"old": 1, "new": 0}


@pytest.mark.parametrize(
    ("started", "narrow_starts"), [(NOW - 60, 3), (NOW - 1, 0)], ids=["older", "passed it"]
)
def test_room_is_kept_for_a_wide_job_unless_older_jobs_keep_it_out_anyway(started, narrow_starts):
    narrow = member("narrow", jobs=[job(started=started)], wants=[want(jobs=9)], used=50)
    assert starts(narrow, member("wide", wants=[want(4, waited=5)])) == {"wide": 0, "narrow": narrow_starts}


def test_memory_and_cards_count_like_cpus():
    holder = member("holder", jobs=[job(memory_mib=600, cards=("GPU-a",))])
    assert starts(holder, member("b", wants=[want(jobs=3, memory_mib=200)])) == {"b": 2}
    assert starts(holder, member("b", wants=[want(jobs=3, gpus=1, cards=("GPU-a", "GPU-b"))])) == {"b": 1}
    assert starts(holder, member("b", wants=[want(gpus=1, cards=("GPU-a",))])) == {"b": 0}


@pytest.mark.parametrize(
    ("theirs", "held", "ours", "expected"),
    [
        ({"mask": 0b0011}, 2, {"mask": 0b1100}, 2),
        ({"mask": 0b0011}, 2, {"mask": 0b1111}, 2),
        ({"mask": 0b1111}, 2, {"mask": 0b0011}, 2),
        ({"mask": 0b1111}, 3, {"mask": 0b0011}, 1),
        ({"mask": 0b0011}, 2, {"mask": 0b0110}, 1),
        ({"limits": {"7": 2}}, 2, {"limits": {"7": 2}}, 0),
        ({"limits": {"7": 2}}, 2, {"limits": {"8": 2}}, 2),
    ],
)
def test_runs_wait_only_for_cpus_that_they_have_in_common(theirs, held, ours, expected):
    holder = member("holder", jobs=[job(held)], **theirs)
    assert starts(holder, member("a", wants=[want(jobs=9)], **ours)) == {"a": expected}


def test_a_run_that_names_the_machine_as_two_hosts_has_both_but_starves_no_other():
    size = {"size": Portion(4, 1000), "stated": Portion(4), "run_id": "run"}
    first, second = (
        member("first", jobs=[job(4)], **size),
        member("second", wants=[want(jobs=9)], used=9, **size),
    )
    assert starts(first, second) == {"second": 4}
    assert starts(first, second, member("plain", wants=[want()])) == {"second": 0, "plain": 0}


def test_a_lent_pool_holds_no_cpus_against_the_owner_but_does_against_another_guest():
    guest = member("guest", jobs=[job(4, memory_mib=600)], is_lent=True)
    assert starts(guest, member("owner", wants=[want(jobs=9, memory_mib=150)])) == {"owner": 2}
    assert starts(guest, member("second", wants=[want()], is_lent=True)) == {"second": 0}


def test_nested_runs_get_their_parents_slots_one_after_the_other():
    outer = member("outer", jobs=[job(2, tag="1.0.1"), job(2, tag="2.0.1")])
    inner = [member(f"in{n}", wants=[want(4)], used=n, parent=f"outer-{n}.0.1") for n in (1, 2)]
    wide = member("wide", wants=[want(4, waited=900)])
    assert starts(outer, *inner, wide) == {"in1": 1, "in2": 0, "wide": 0}


def test_a_parents_slot_is_lent_through_a_script_and_to_no_other_run_or_user():
    outer = member("outer", jobs=[job(4, tag="1.0.1", cards=("GPU-a",))])
    middle, asking = member("middle", parent="outer-1.0.1"), [want(gpus=1, cards=("GPU-a",))]
    assert starts(outer, middle, member("inner", wants=asking, parent="middle-pre")) == {"inner": 1}
    assert starts(outer, middle, member("other", wants=[want()])) == {"other": 0}
    assert starts(outer, member("liar", uid=2, wants=[want()], parent="outer-1.0.1")) == {"liar": 0}


def test_all_pools_agree_so_that_room_is_neither_given_twice_nor_left_idle():
    chance = random.Random(1)
    for _ in range(300):
        held = chance.randrange(5)
        members = [
            member(
                f"run{n}",
                uid=chance.randrange(2),
                wants=[want(jobs=chance.randint(1, 3), waited=chance.uniform(1, 9))],
                used=chance.uniform(0, 9),
            )
            for n in range(chance.randint(1, 5))
        ]
        asked = sum(each.entry.wants[0].jobs for each in members)
        assert sum(starts(member("holder", jobs=[job()] * held), *members).values()) == min(4 - held, asked)
