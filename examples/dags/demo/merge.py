#!/usr/bin/env python3
"""Make one table of the searches, with two cycles of each light curve."""

import json
import sys
from pathlib import Path

BARS = "▁▂▃▄▅▆▇█"

sys.stdout.reconfigure(encoding="utf-8")
print("star  period     light curve")
for path in sorted(Path(sys.argv[1]).glob("*.json")):
    found = json.loads(path.read_text())
    low, high = min(found["curve"]), max(found["curve"])
    cycle = "".join(BARS[round((flux - low) / (high - low) * (len(BARS) - 1))] for flux in found["curve"])
    print(f"{path.stem:<5} {found['period']:.1f} days   {cycle * 2}")
