"""A parameter sweep: the launch angle and spin that throw a ball farthest.

Run it, add a value to ANGLES, and run it again: only the new throws and the choice of the best are computed.
The lines `# %%` divide it into the cells of a notebook.
"""

import math
from itertools import product

from dagman import Workflow

DRAG = 0.01


def throw(launch, step=0.001):
    angle, spin = launch
    x = y = 0.0
    vx, vy = 30 * math.cos(math.radians(angle)), 30 * math.sin(math.radians(angle))
    while y >= 0:
        speed = math.hypot(vx, vy)
        ax, ay = -speed * (DRAG * vx + spin * vy), speed * (spin * vx - DRAG * vy) - 9.81
        vx, vy = vx + ax * step, vy + ay * step
        x, y = x + vx * step, y + vy * step
    return x


def farthest(distances, launches):
    return max(zip(distances, launches, strict=True))


wf = Workflow("sweep")

# %% The sweep
ANGLES = [20, 35, 50]
SPINS = [0.0, 0.004]
launches = list(product(ANGLES, SPINS))
distances = wf.map(throw, launches)
best = wf.python(farthest, distances, launches, name="best")

# %% Run it
metres, (angle, spin) = wf.run()[best]
print(f"Best: {metres:.1f} m, at {angle} degrees with spin {spin}")
