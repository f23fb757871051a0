"""Journals of runs that would take too long to make: the real engine, with made-up jobs on a made-up clock."""

import os
import random
from heapq import heappop, heappush
from typing import NamedTuple

from dagman.backend import Ended, Interrupted, Started
from dagman.engine import facts
from dagman.folder.layout import RunFolder
from dagman.journal.records import VERSION, encode
from dagman.recovery.dag_copy import copy_dag
from dagman.settings import Settings
from tests.engine.simulation import Simulation

BEGUN = 1_790_000_000.0


class Fate(NamedTuple):
    seconds: float = 60
    code: int = 0
    stderr: str = ""
    evicted: bool = False
    asked_mib: int = 0
    used_mib: float = 100
    cpu_share: float = 0.95
    moved: int = 0  # it is a transfer, if any


def record_run(folder, text, fate_of=lambda name, start: Fate(), cpus=4, max_jobs=0):
    """Write `d.dag` and its journal. `fate_of` is given a node's name, and how often it has started before."""
    (folder / "j.sub").write_text("executable = /bin/true\nqueue\n")
    run = Simulation(folder, text, Settings(max_jobs=max_jobs), queue_length=cpus)
    shift, starts, fates, endings = BEGUN - run.now, {}, {}, []
    while True:
        run.settle()
        if run.queued and len(run.running) < cpus:
            tag = run.queued[0]
            name = run.engine.jobs.live[tag].cluster.submitted.node
            starts[name] = starts.get(name, -1) + 1
            fate = fates[tag] = fates[name] = fate_of(name, starts[name])
            run.start(tag)
            heappush(endings, (run.now + fate.seconds, tag))
        elif endings:
            run.now, tag = heappop(endings)
            run.end(tag, _ending(run.now, tag, fates[tag]))
        else:
            break
    options = {
        "files": ["d.dag"],
        "overrides": {"max_jobs": max_jobs},
        "backend_settings": {"local": {"cpus": cpus}},
    }
    run_folder = RunFolder(str(folder / "d.dag"))
    os.makedirs(run_folder.path, exist_ok=True)
    copy_dag(run_folder, (run_folder.dag_file,))
    with open(run_folder.journal, "ab") as journal:
        journal.write(encode(facts.RunStarted(BEGUN, VERSION, os.urandom(6).hex(), str(folder), options)))
        journal.write(encode(facts.ManagerStarted(BEGUN, os.uname().nodename, 1)))
        for fact in run.journal:
            journal.write(encode(_in_full(run, fact, fates)._replace(time=fact.time + shift)))
    return run_folder


def _ending(now, tag, fate):
    if fate.evicted:
        return Interrupted(now, tag, "evicted", "preempted")
    used = (0, 0) if fate.moved else (round(fate.seconds * fate.cpu_share, 3), int(fate.used_mib * 1024))
    return Ended(now, tag, fate.code, *used, fate.moved, stderr=fate.stderr)


def _in_full(run, fact, fates):
    match fact:
        case facts.Submitted():
            category = run.root.specs[run.root.graph.index[fact.node]].category
            return fact._replace(requests=(1, fates[fact.node].asked_mib), category=category or "")
        case facts.Launched():
            return fact._replace(backend="stork" if fates[fact.tag].moved else "local")
        case Started():
            return fact._replace(
                host="" if fates[fact.tag].moved else "node07", backend_id=fact.tag.split(".")[0]
            )
        case facts.DagClosed(rescue_file="rescue"):
            return fact._replace(rescue_file=f"{run.dag.files[0]}.rescue001")
    return fact


def chain(length):
    nodes = (f"JOB step_{number} j.sub\n" for number in range(length))
    return "".join(
        [*nodes, *(f"PARENT step_{number - 1} CHILD step_{number}\n" for number in range(1, length))]
    )


def survey(folder, samples, *, troubles=True):
    """A sequencing pipeline of three nodes for each sample, and four more."""
    lines = [f"JOB {name} j.sub" for name in ("index", "merge", "qc_report", "publish")]
    for n in range(samples):
        lines += [
            f"DATA fetch_{n} f.stork",
            f"JOB align_{n} j.sub",
            f"JOB call_{n} j.sub",
            f"RETRY align_{n} 1",
        ]
        lines += [f"CATEGORY fetch_{n} network", f"CATEGORY align_{n} heavy"]
        lines += [f"PARENT fetch_{n} index CHILD align_{n}", f"PARENT align_{n} CHILD call_{n}"]
        lines += [f"PARENT call_{n} CHILD merge", f"WEAK PARENT align_{n} CHILD qc_report"]
    cpus = max(4, min(samples // 7, 2000))
    lines += ["PARENT merge qc_report CHILD publish", f"MAXJOBS heavy {cpus * 2 // 3}"]
    lines += [f"MAXJOBS network {max(cpus // 6, 2)}"]
    chance = random.Random(7)

    def fate_of(name, start):
        stage, _, number = name.partition("_")
        spread = chance.lognormvariate(0, 0.3)
        if stage == "fetch":
            return Fate(90 * spread, moved=int(2.4e9 * spread * chance.uniform(0.6, 1.2)))
        if stage == "align":
            usual = Fate(840 * spread, asked_mib=16384, used_mib=chance.uniform(3800, 5900))
            if troubles and int(number) % 29 == 17:
                said = f"reading reads/{number}.fq.gz\nerror: unexpected end of file in reads/{number}.fq.gz"
                return usual._replace(seconds=500 * spread, code=1, stderr=said)
            if not start and int(number) % 40 == 1:
                return usual._replace(seconds=300, code=int(not troubles), evicted=troubles)
            return usual
        if stage == "call":
            usual = Fate(260 * spread, asked_mib=2048, used_mib=chance.uniform(1200, 1700))
            return usual._replace(code=-11) if troubles and int(number) % 113 == 50 else usual
        return Fate({"index": 600, "merge": 420}.get(name, 150), asked_mib=4096, used_mib=2900, cpu_share=0.8)

    return record_run(folder, "\n".join(lines) + "\n", fate_of, cpus)
