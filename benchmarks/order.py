#!/usr/bin/env python3
"""Compare critical-path order with DAGMan's on simulated graphs.

    order.py [SEEDS]    5 unless given

The real engine runs on a simulated clock, so the figures do not depend on the machine. Each is the mean over
several seeds of the run's length divided by the lower bound: the critical path, or all the work shared evenly
among the CPUs, whichever is longer. The earlier run that gives the durations is off by up to 20% for each job.
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import print_row

from dagman.journal.durations import Durations, Timing
from dagman.loading.dags import Loader
from dagman.settings import Options
from dagman.views.forecasting.simulation import Simulation

CPUS = (16, 64, 256)


class Workflow:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.seconds, self.lines = {}, []

    def job(self, stage, usual, parents=(), spread=0.3):
        name = f"{stage}_{len(self.seconds)}"
        self.seconds[name] = usual * self.chance.lognormvariate(0, spread)
        self.lines.append(f"JOB {name} j.sub")
        if parents:
            self.lines.append(f"PARENT {' '.join(parents)} CHILD {name}")
        return name


def montage(flow):
    """Three bands of a mosaic: wide stages of short jobs, between serial steps."""
    bands = []
    for images in (60, 100, 140):
        projections = [flow.job("project", 60) for _ in range(images)]
        pairs = [(a, b) for step in (1, 10) for a, b in zip(projections, projections[step:], strict=False)]
        fits = [flow.job("diff", 8, pair) for pair in pairs]
        model = flow.job("model", images, [flow.job("concat", images / 3, fits)])
        corrected = [flow.job("background", 10, [model, each]) for each in projections]
        bands.append(flow.job("add", images, corrected))
    flow.job("view", 30, bands)


def ligo(flow):
    """An inspiral search: blocks of data of unequal size, each filtered twice, with a coincidence test between."""
    for _ in range(20):
        size, segments = flow.chance.uniform(0.3, 2), flow.chance.randint(5, 25)
        first = [flow.job("inspiral", 460 * size, [flow.job("bank", 18)], 0.5) for _ in range(segments)]
        coincidence = flow.job("thinca", 5, first)
        second = [
            flow.job("inspiral", 460 * size, [flow.job("trigbank", 5, [coincidence])], 0.5) for _ in first
        ]
        flow.job("thinca", 5, second)


def long_tailed(flow):
    """Independent samples of one to four steps. Most are quick, and a few take a hundred times as long."""
    ends = []
    for _ in range(500):
        size, before = flow.chance.lognormvariate(0, 1.3), []
        for _ in range(flow.chance.randint(1, 4)):
            before = [flow.job("step", 60 * size, before)]
        ends += before
    flow.job("merge", 60, ends)


def durations_of(seconds):
    durations = Durations()
    durations.seen = {name: Timing(0, (each,), 0) for name, each in seconds.items()}
    return durations


def ratios(flow, cpus, folder):
    (folder / "j.sub").write_text("executable = /bin/true\nqueue\n")
    (folder / "w.dag").write_text("\n".join(flow.lines))
    earlier = {name: each * flow.chance.uniform(0.8, 1.2) for name, each in flow.seconds.items()}
    for order, known in (("breadth-first", {}), ("critical-path", {}), ("critical-path", earlier)):
        options = Options(("w.dag",), {"order": order}, backend_settings={"local": {"cpus": cpus}})
        loader = Loader(options, str(folder))
        loader.durations = durations_of(known)
        simulation = Simulation(loader, durations_of(flow.seconds))
        simulation.run(loader.root())
        assert len(simulation.started) == len(flow.seconds)
        path = sum(seconds for _, seconds in simulation.critical_path)
        yield simulation.now / max(path, sum(flow.seconds.values()) / cpus)


def main(seeds=5):
    for title, build in {"Montage-like": montage, "LIGO-like": ligo, "Long-tailed": long_tailed}.items():
        flows = list(map(Workflow, range(seeds)))
        for flow in flows:
            build(flow)
        nodes = statistics.mean(len(flow.seconds) for flow in flows)
        for cpus in CPUS:
            with tempfile.TemporaryDirectory() as folder:
                rows = [list(ratios(flow, cpus, Path(folder))) for flow in flows]
            means = (f"{statistics.mean(column):.2f}" for column in zip(*rows, strict=True))
            print_row(title, f"{nodes:,.0f}", str(cpus), *means)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
