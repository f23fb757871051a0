"""Draw how sure the calls are: plot_quals.py CALLS.vcf PLOT.svg"""

import sys
from pathlib import Path

from histogram import histogram

BINS = 10

calls, plot = map(Path, sys.argv[1:])
qualities = [float(line.split("\t")[5]) for line in calls.read_text().splitlines() if line[0] != "#"]
plot.write_text(histogram(qualities, BINS))
