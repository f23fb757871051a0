"""Waiting for a real pool to take a queue's jobs. Until it has, they are in no log, and none is held."""

import mmap
import sys
import time
from collections.abc import Sequence

from dagman.backend import Event, Refused, Waiting
from dagman.common.problems import DagmanError, printable
from dagman.engine.facts import Launched
from dagman.folder.layout import RunFolder
from dagman.folder.lock import holder_of
from dagman.job import Job
from dagman.journal.private import reveal
from dagman.journal.records import records_backwards

_PAUSE_SECONDS = (0.02, 1.0)  # at first, and at most


def await_schedd(queue: RunFolder, cluster: int, jobs: Sequence[Job]) -> None:
    """Until each job is queued, held, refused, or known to wait. Raises if all are refused, as condor_submit fails."""
    pause, most = _PAUSE_SECONDS
    while True:
        is_alive, news = holder_of(queue), _latest_news(queue, cluster)
        if not is_alive or all(_is_answer(fact, jobs[process]) for process, fact in news.items()):
            break
        time.sleep(pause := min(pause * 1.5, most))
    refusals = {process: fact.reason for process, fact in news.items() if isinstance(fact, Refused)}
    if len(refusals) == len(jobs):
        raise DagmanError(printable(f"error: {refusals[0]}"))
    for process, reason in sorted(refusals.items()):
        print(printable(f"warning: job {cluster}.{process} will not run: {reason}"), file=sys.stderr)


def _latest_news(queue: RunFolder, cluster: int) -> dict[int, Launched | Event]:
    """By process, for those that have been launched."""
    news: dict[int, Launched | Event] = {}
    with open(queue.journal, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        for _, fact in records_backwards(text, b',"tag":"%d.' % cluster, 0, len(text)):
            if isinstance(fact, Launched | Event) and (tag := getattr(fact, "tag", "")):
                news.setdefault(int(tag.split(".")[1]), reveal(fact, queue.journal))
    return news


def _is_answer(fact: Launched | Event, job: Job) -> bool:
    """A job that starts held gets its id first, and its hold a moment later."""
    awaits_hold = isinstance(fact, Waiting) and fact.backend_id and job.policy and job.policy.starts_held
    return not (isinstance(fact, Launched) or awaits_hold)
