#!/usr/bin/env python3
"""Measure the commands that look at a run.

    views.py chain 25000 100000   CPU time and peak memory of each, on a chain of that depth
    views.py page 100000          the size of the report, and how fast Chromium opens, searches and sorts it
    views.py runs 1 300           CPU time of each, after so many runs of 3,000 nodes: whole ones, then rescued ones
    views.py forecast             the forecast from one real run of sleeping jobs, beside the next real runs

The large runs are made up: their journals come from the real engine on a simulated clock.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import print_row

sys.path.insert(0, str(Path(__file__).parents[1]))

from dagman.engine.facts import RunReported
from dagman.journal.file import survey as survey_journal
from dagman.journal.past_runs import indexing
from dagman.journal.records import encode
from tests.views.browser import chromium
from tests.views.recorded import Fate, chain, record_run, survey


def dag(folder, *words):
    return subprocess.check_output(["dag", *words], cwd=folder, text=True)


def measure_chain(folder, depth):
    # In a process of its own, since a child's peak memory is never below its parent's.
    if not (maker := os.fork()):
        record_run(folder, chain(depth), lambda name, _: Fate(code=int(name == f"step_{depth - 2}")))
        os._exit(0)
    os.waitpid(maker, 0)
    commands = ["status", "why", f"why step_{depth - 1}", "logs step_5", "graph d.dag -o d.svg", "report"]
    commands += ["report --trace", "history --rebuild d.dag", "submit --dry-run --order critical-path d.dag"]
    for command in commands:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        _, status, usage = os.wait4(subprocess.Popen(["dag", *command.split()], cwd=folder, **quiet).pid, 0)
        assert status == 0, command
        seconds, mib = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        print(f"{depth:>9,} deep  {seconds:6.1f} s  {mib:5.0f} MiB  dag {command}", flush=True)


def measure_runs(folder, runs):
    """By command: its CPU time after whole runs or after rescued ones, whichever is more.
    `old` ran in the first run alone, and `never` in none."""
    nodes = "".join(f"JOB n{number} j.sub\n" for number in range(3000))
    rest = "JOB bad bad.sub\nJOB never j.sub\nPARENT bad CHILD never\n"
    commands = ["status", "why n5", "why old", "why never", "logs old", "logs never", "graph d.dag -o d.svg"]
    commands += ["submit --dry-run -force d.dag", "submit --dry-run -force --order critical-path d.dag"]
    slowest = {}
    for kind, done in (("whole", ""), ("rescued", " DONE")):
        (place := folder / kind).mkdir()
        (place / "bad.sub").write_text("executable = /bin/false\nqueue\n")
        text = f"{nodes}{rest}JOB old j.sub\n"
        for number in range(runs):
            if number < 2:
                made = record_run(place, text, lambda name, _: Fate(code=int(name == "bad")), cpus=100)
                run = survey_journal(made.journal).last_run
                records = Path(made.journal).read_bytes()[run.offset :].partition(b"\n")[2]
            with open(made.journal, "ab") as journal:
                if number >= 2:
                    journal.write(encode(run.started._replace(run_id=f"{number:012}")) + records)
                journal.write(encode(RunReported(time.time())))
            text = f"{nodes.replace('.sub', f'.sub{done}')}{rest}JOB old j.sub DONE\n"
            if number:
                with indexing(made):  # as its manager would
                    pass
        for command in [*commands, "submit -force d.dag"]:
            if command == "submit -force d.dag":
                (place / "d.dag").write_text(rest)
            seconds = min(cpu_seconds(place, command) for _ in range(3 if command in commands else 1))
            slowest[command] = max(seconds, slowest.get(command, 0))
    return slowest


def print_runs(columns):
    for command in columns[0]:
        print_row(f"`dag {command}`", *(f"{column[command]:.2f} s" for column in columns))


def cpu_seconds(folder, command):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(["dag", *command.split()], cwd=folder, **quiet) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 or b"bad failed" in said, said
    return usage.ru_utime + usage.ru_stime


def measure_page(folder, nodes):
    survey(folder, (nodes - 4) // 3)
    path = folder / dag(folder, "report").strip()
    print(f"{nodes:,} nodes: {path.stat().st_size / 1e6:.2f} MB")
    with chromium() as browser:
        page = browser.new_page()
        steps = {
            "load": lambda: (page.goto(path.as_uri()), page.wait_for_selector(".nodes tbody tr")),
            "open a box": lambda: page.click(".box.failed"),
            "sort by time": lambda: page.click("th:has-text('Took')"),
            "sort by name": lambda: page.click(".nodes th"),
            "search": lambda: page.fill("#nodes input", "call_77"),
        }
        for name, step in steps.items():
            began = time.monotonic()
            step()
            print(f"{time.monotonic() - began:6.2f} s  {name}")


def measure_forecast(folder):
    chance = random.Random(1)
    (folder / "j.sub").write_text("executable = /bin/sleep\narguments = $(seconds)\nqueue\n")
    lines = [f'JOB n{n} j.sub\nVARS n{n} seconds="{chance.uniform(0.3, 2):.2f}"' for n in range(40)]
    lines += [f"PARENT n{chance.randrange(n)} CHILD n{n}" for n in range(6, 40)]
    (folder / "d.dag").write_text("\n".join(lines))
    dag(folder, "submit", "--cpus", "8", "d.dag")
    throttles = ["--cpus 8", "--cpus 3", "--cpus 8 -maxjobs 5"]
    forecasts = [
        dag(folder, "submit", "-force", "--dry-run", "--json", *each.split(), "d.dag") for each in throttles
    ]
    for flags, forecast in zip(throttles, map(json.loads, forecasts), strict=True):
        dag(folder, "submit", "-force", *flags.split(), "d.dag")
        summary = json.loads(dag(folder, "status", "--json"))
        expected, took = forecast["seconds"], summary["updated"] - summary["started"]
        print(f"{flags:<20}  forecast {expected:5.2f} s, took {took:5.2f} s: {expected / took - 1:+.1%}")


def main():
    measures = {
        "chain": measure_chain,
        "runs": measure_runs,
        "page": measure_page,
        "forecast": measure_forecast,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in measures:
        sys.exit(__doc__)
    results = []
    for sizes in [[int(word)] for word in sys.argv[2:]] or [[]]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_STATE_HOME"] = folder
            results.append(measures[sys.argv[1]](Path(folder), *sizes))
    if sys.argv[1] == "runs":
        print_runs(results)


if __name__ == "__main__":
    main()
