"""Looking at a pool from outside."""

from pathlib import Path

from backends.worker import processes
from backends.worker.records import Records


def records_of(driver):
    (path,) = Path(driver.context.folder).glob("*.jsonl")
    return Records(str(path))


def is_alive(pid):
    return processes.identity(int(pid)) is not None


def pid_in(driver, name):
    driver.until(lambda: driver.lines(name))
    return int(driver.lines(name)[0])
