"""A parameter sweep: the launch angle and spin that throw a ball farthest.

Run it, add a value to ANGLES, and run it again: only the new throws and the choice of the best are computed.
"""

import math

from dagman import Workflow

ANGLES = [20, 35, 50]
SPINS = [0.0, 0.004]
DRAG = 0.01


def throw(angle, spin, step=0.001):
    x = y = 0.0
    vx, vy = 30 * math.cos(math.radians(angle)), 30 * math.sin(math.radians(angle))
    while y >= 0:
        speed = math.hypot(vx, vy)
        ax, ay = -speed * (DRAG * vx + spin * vy), speed * (spin * vx - DRAG * vy) - 9.81
        vx, vy = vx + ax * step, vy + ay * step
        x, y = x + vx * step, y + vy * step
    return x


def farthest(distances):
    return max(distances.items(), key=lambda item: item[1])


wf = Workflow("sweep")
throws = {(angle, spin): wf.python(throw, angle, spin) for angle in ANGLES for spin in SPINS}
best = wf.python(farthest, throws)

run = wf.run()
(angle, spin), metres = run[best]
print(f"Best: {metres:.1f} m, at {angle} degrees with spin {spin}")
