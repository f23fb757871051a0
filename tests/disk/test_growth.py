"""Nodes that write more than like nodes did, under a disk limit."""

import json

from dagman.settings import Options
from tests.disk.test_temporary_files import left, temporary
from tests.results.lab import job

# The second writes much, and ends once the manager has taken a node back. Each notes what was there before it.
MAKE = """#!/bin/sh
echo $1 $(cat *.tmp 2>/dev/null | wc -c) >>ledger
head -c $2 /dev/zero >$1.tmp
[ $1 != 1 ] || until grep -q NodesReset d.dag.run/journal; do [ -e ledger ] || exit 9; sleep 0.05; done
"""


def chains(lab, sizes):
    lab.write("make.sh", MAKE)
    lines = (
        job(f"make_{n}", f"./make.sh {n} {size}", temporary(f"{n}.tmp"))
        + job(f"use_{n}", f"test -s {n}.tmp")
        + f"PARENT make_{n} CHILD use_{n}\n"
        for n, size in enumerate(sizes)
    )
    lab.write("d.dag", "".join(lines))


def test_jobs_that_have_not_started_give_way_to_one_that_outgrows_its_kind(lab):
    lab.options = lambda **fields: Options(("d.dag",), backend_settings={"local": {"cpus": 1}}, **fields)
    chains(lab, [100, 600, 600, 600, 600])
    lab.submit(overrides={"max_disk": 1000})
    assert lab.code == 0 and not left(lab)
    starts = [[*map(int, line.split())] for line in lab.read("ledger").splitlines()]
    assert sorted(number for number, _ in starts) == [0, 1, 2, 3, 4]
    assert max(there for _, there in starts) + 600 <= 1000
    assert '"make_1" has written 600 B where 100 B was expected, so the disk limit' in lab.said
    metrics = json.loads(lab.read("d.dag.metrics"))
    assert [metrics[f"jobs_{which}"] for which in ("submitted", "succeeded", "failed")] == [10, 10, 0]
    assert lab.submit() == ""


def test_a_larger_node_is_no_matter_under_a_wide_limit(lab):
    chains(lab, [100, 100, 600, 100])
    lab.edit("make.sh", "$1 != 1", "1")
    assert lab.submit(overrides={"max_disk": 100_000}).count("make") == 4
    assert lab.code == 0 and "disk limit" not in lab.said
