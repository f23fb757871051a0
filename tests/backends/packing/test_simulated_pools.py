"""The short form of `benchmarks/many_allocations.py`, whose pools must follow changes of the real ones."""

import subprocess
import sys

from benchmarks import many_allocations


def test_simulated_pools_run_every_job_once():
    command = [sys.executable, many_allocations.__file__, "--allocations=2", "--jobs=6", "--seconds=0.1"]
    assert subprocess.check_output(command, text=True).startswith("| 6 jobs of ")
