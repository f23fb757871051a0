"""A loop until convergence: k-means, with the points of each round assigned by several jobs.

Each round adds nodes to the workflow and runs it, which starts only the new ones. Stop the script at any time,
and it goes on from the round that it had reached.
"""

import random

from dagman import Workflow

SHARDS = 2
TOLERANCE = 0.05
MOST_ROUNDS = 20


def assign(shard, centres):
    """The sum and number of this shard's points that lie nearest to each centre."""
    draw = random.Random(shard)
    sums = [[0.0, 0] for _ in centres]
    for _ in range(2000):
        point = draw.gauss(draw.choice([-3, 4]), 1)
        distances = [abs(point - centre) for centre in centres]
        nearest = sums[distances.index(min(distances))]
        nearest[0] += point
        nearest[1] += 1
    return sums


def recentre(shards):
    by_centre = zip(*shards, strict=True)
    return [sum(total for total, _ in sums) / sum(count for _, count in sums) for sums in by_centre]


wf = Workflow("converge")
centres = before = [0.0, 5.0]
for number in range(1, MOST_ROUNDS + 1):
    shards = [wf.python(assign, shard, centres, name=f"assign_{number}_{shard}") for shard in range(SHARDS)]
    centres = wf.python(recentre, shards, name=f"centres_{number}")
    now = wf.run(quiet=True)[centres]
    print(f"Round {number}: {now[0]:.3f} and {now[1]:.3f}")
    if max(abs(new - old) for new, old in zip(now, before, strict=True)) < TOLERANCE:
        print(f"Converged after {number} rounds")
        break
    before = now
