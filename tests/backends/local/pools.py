"""Looking at a pool from outside."""

from pathlib import Path

from dagman._backends.worker.pool.records import Records
from dagman._backends.worker.system import processes


def records_of(driver):
    (path,) = Path(driver.context.folder).glob("*.jsonl")
    return Records(str(path))


def is_alive(pid):
    return processes.identity(int(pid)) is not None


def pid_in(driver, name):
    driver.until(lambda: driver.lines(name))
    return int(driver.lines(name)[0])
