#!/usr/bin/env python3
"""Find a star's period: the one at which its folded light curve scatters least."""

import csv
import json
import sys

BINS = 16


def fold(points, period):
    """The mean flux in each part of the cycle, and the scatter that is left around those means."""
    bins = [[] for _ in range(BINS)]
    for day, flux in points:
        bins[int(day / period % 1 * BINS)].append(flux)
    means = [sum(fluxes) / len(fluxes) if fluxes else 1.0 for fluxes in bins]
    return means, sum((flux - means[at]) ** 2 for at, fluxes in enumerate(bins) for flux in fluxes)


with open(sys.argv[1]) as file:
    points = [(float(row["day"]), float(row["flux"])) for row in csv.DictReader(file)]
periods = (1 / (0.1 + step * 0.0004) for step in range(4750))  # from 10 days down to half a day
best = min(periods, key=lambda period: fold(points, period)[1])
json.dump({"period": best, "curve": fold(points, best)[0]}, sys.stdout)
