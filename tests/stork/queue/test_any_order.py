"""Requests of every kind, orders and kills in a random mix, after which the totals must still add up."""

import os
import random

import pytest

from stork.state import database
from stork.state.folder import QueueFolder
from tests.stork.queue.support import MIB, PATIENCE, Cut, kill_scheduler, noise, put, tree

QUOTA = 5 * MIB
LOTS = "abc"
SEEDS = range(int(os.environ.get("STORK_TEST_SEEDS", 2)))


def any_request(chance, web):
    lot = chance.choice(LOTS)
    cues = chance.choices([500, 403, Cut(MIB + 5), None], k=3)
    source = chance.choice(
        ["big", "in/", "in/*", "missing", web.offer(str(chance.random()), noise(2 * MIB), *cues)]
    )
    # Only one lot changes its size: two that wait to grow can wait for each other.
    size = {"a": 2, "b": 3, "c": chance.randint(0, 6)}[lot]
    place = f"scratch/{lot}/"
    transfer = {"dap_type": "transfer", "src_url": source, "dest_url": place, "max_retry": 2}
    reserve = {"dap_type": "reserve", "dest_host": place, "reserve_id": lot, "reserve_size": size}
    choices = [
        transfer,
        transfer | {"reserve_id": lot},
        transfer | {"reserve_id": lot, "mirrors": [source.replace("missing", "big")]},
        reserve,
        reserve | {"duration": "0.05 s"},
        {"dap_type": "release", "reserve_id": lot},
        {"dap_type": "remove", "dest_url": f"{place}big"},
    ]
    return chance.choice(choices) | {"priority": chance.randint(0, 1)}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_books_add_up(open_queue, web, seed):
    queue, chance, ids = open_queue(quotas={"scratch": "5 MB"}, max_transfers=2), random.Random(seed), []
    put("big", noise(2 * MIB))
    for name in "xyz":
        put(f"in/{name}", noise(MIB // 2))
    for _ in range(40):
        ids += queue.submit(any_request(chance, web) for _ in range(chance.randint(1, 3)))
        if (luck := chance.random()) < 0.2:
            queue.remove(chance.choice(ids[-8:]))
        elif luck < 0.4:
            queue.retry(chance.choice(ids))
        elif luck < 0.44:
            kill_scheduler(queue.folder)
        lots = queue.summary().lots
        assert sum(lot.size for lot in lots) <= QUOTA

    # Twice, since a release that is removed leaves its lot beside the one that was to follow it.
    queue.wait([queue.release(lot) for lot in LOTS * 2], timeout=PATIENCE)
    statuses = queue.wait(ids, timeout=PATIENCE)
    assert all(one.files == one.files_done + one.files_failed for one in statuses if one.state != "removed")
    queue.remove([one.id for one in queue.status() if one.state == "failed"])
    assert queue.summary().lots == []
    assert set(tree("scratch").values()) <= {noise(2 * MIB), noise(MIB // 2)}
    assert not [name for name in tree("scratch") if name.endswith(".partial")]
    left = "SELECT (SELECT count(*) FROM tasks) + (SELECT count(*) FROM claims)"
    kill_scheduler(queue.folder)
    assert database.read(QueueFolder(queue.folder), lambda reader: reader.execute(left).fetchone()[0]) == 0
