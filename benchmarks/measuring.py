"""Timing one whole process, and printing the rows of docs/benchmarks.md."""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

SKIPPED = 77  # the exit code of a benchmark that cannot run here
# The peers stay out of our own environment. `make bench` names the Python of theirs.
PEERS_PYTHON = os.environ.get("PEERS_PYTHON", sys.executable)


class Cost(NamedTuple):
    seconds: float
    mib: float  # the peak memory of the largest process


@contextmanager
def new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        yield Path(folder)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with open(path, "w") as file:
        file.writelines(f"{line}\n" for line in lines)


def bare_environment(folder: Path) -> dict[str, str]:
    """As DAG jobs get: loading a locale would slow the other tools' jobs."""
    places = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(folder)}
    places["DAGMAN_ACCOUNT"] = str(folder / "account")  # so that it waits for nobody's runs
    return places | {"LC_ALL": "C", "CONDOR_CONFIG": "ONLY_ENV"}


def measure(command: str, folder: Path, *, code: int = 0) -> Cost:
    """Ends the benchmark unless the command exits with `code`."""
    with tempfile.TemporaryFile("w+") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
        start = time.perf_counter()
        child = subprocess.Popen(shlex.split(command), cwd=folder, env=bare_environment(folder), **streams)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if os.waitstatus_to_exitcode(child.returncode) != code:
            errors.seek(0)
            sys.exit(f"{errors.read()[-2000:]}\n{command}: wait status {child.returncode}")
    return Cost(seconds, usage.ru_maxrss / 1024)


@contextmanager
def started(command: str, folder: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """For a command that the benchmark watches and ends."""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(shlex.split(command), cwd=folder, env=bare_environment(folder), **streams) as child:
        try:
            yield child
        finally:
            child.kill()


def wait_until(condition: Callable[[], bool], child: "subprocess.Popen[bytes]") -> None:
    while not condition():
        if child.poll() is not None:
            sys.exit(f"{child.args}: ended too early, with {child.returncode}")
        time.sleep(0.01)


def medians(one_round: Callable[[], list[Cost]], rounds: int = 3) -> list[Cost]:
    """The median of each of a round's costs. Taking turns lets a busy moment hit them alike."""
    columns = zip(*(one_round() for _ in range(rounds)), strict=True)
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in columns]


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def spelled(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def times(ours: float, theirs: float, name: str, unit: str = "s") -> str:
    amount = spelled(theirs) if unit == "s" else f"{theirs:,.0f} {unit}"
    return f"{ours / theirs:.2f} × {name} ({amount})"  # noqa: RUF001


def print_beside(work: str, seconds: Mapping[str, float], mib: float = 0) -> None:
    """The first of `seconds`, beside each of the others. `mib` is its memory."""
    (_, ours), *others = seconds.items()
    cost = spelled(ours) + (f", {mib:,.0f} MiB" if mib else "")
    print_row(work, cost, ", ".join(times(ours, theirs, name) for name, theirs in others))


def leave_out(what: str, why: str) -> None:
    print(f"Left out {what}: {why}", file=sys.stderr, flush=True)


def skip(why: str) -> NoReturn:
    leave_out(" ".join([Path(sys.argv[0]).name, *sys.argv[1:]]), why)
    sys.exit(SKIPPED)


def can_import(python: str, module: str) -> bool:
    return not subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode
