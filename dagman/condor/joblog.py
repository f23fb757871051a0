"""The `log` file of a submit description: its jobs' events, in HTCondor's format."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from dagman.backend import HeldThere, Interrupted, ReleasedThere, RequeuedThere, Started, Suspended
from dagman.condor import eventlog
from dagman.engine.facts import Fact, JobHeld, JobReleased, JobRequeued
from dagman.engine.state.dag import COMPLETED, REMOVED, Cluster, JobState
from dagman.folder.permissions import has_no_more_readers, is_private
from dagman.journal.redaction import private_words, redacted
from dagman.language.text import open_text
from dagman.loading.dags import node_folder

_WORD_PART = re.compile(r"\w+")


def log_of(job: JobState) -> str | None:
    """The file that we write this job's events to. A backend that applies policy writes them itself."""
    cluster = job.cluster
    if cluster.descriptions is None or (cluster.queue and cluster.queue.applies_policy):
        return None
    return cluster.descriptions[job.process].log


def submit_event(cluster: Cluster) -> eventlog.LogEvent:
    if cluster.dag.dag.is_queue or cluster.dag.dag.job_ids:
        return eventlog.submitted()
    return eventlog.submitted(f"DAG Node: {cluster.submitted.node}")


def events_of(job: JobState, fact: Fact, log: str) -> Iterator[eventlog.LogEvent]:
    """What a fact that has just been applied means in the file `log`."""
    told = partial(_reason_for_log, job, log)
    if job.status == COMPLETED:
        yield eventlog.terminated(job.code, job.ended.cpu_seconds if job.ended else 0)
    elif job.status == REMOVED:
        yield eventlog.aborted(told(job.removal.reason) if job.removal else "")
    elif isinstance(fact, Started):
        yield eventlog.executing(fact.host)
    elif isinstance(fact, Suspended):
        yield eventlog.suspended() if fact.reason else eventlog.unsuspended()
    elif isinstance(fact, JobHeld | HeldThere) and job.hold is fact:  # not its confirmation
        yield eventlog.held(told(fact.reason), fact.code, fact.subcode)
    elif isinstance(fact, JobReleased | ReleasedThere):
        yield eventlog.released(told(fact.reason) if isinstance(fact, JobReleased) else "")
    elif isinstance(fact, JobRequeued | RequeuedThere) or (
        isinstance(fact, Interrupted) and fact.how in ("evicted", "lost")
    ):
        yield eventlog.evicted(told(fact.reason))


def _reason_for_log(job: JobState, log: str, reason: str) -> str:
    """A private log gets all of it. So does any other, if its words stand in submit and DAG files that the log's
    readers can read: programs look for the text of `periodic_hold_reason`, or for the expression behind a hold."""
    if (public := redacted(reason)) == reason or is_private(log):
        return reason
    dag, node = job.cluster.dag, job.cluster.node
    source = dag.graph.sources[node]
    file = os.path.join(node_folder(dag, node), source) if isinstance(source, str) else source.file
    unseen = {part.lower() for word in private_words(reason) for part in _WORD_PART.findall(word) or [word]}
    for path in dict.fromkeys([file, *dag.dag.files]):
        with suppress(OSError), open_text(path) as text:
            for line in text if has_no_more_readers(log, [path]) else ():
                unseen.difference_update(_WORD_PART.findall(line.lower()), line.lower().split())
                if not unseen:
                    return reason
    return public
