"""The `log` file of a submit description: its jobs' events, in HTCondor's format."""

from collections.abc import Iterator

from dagman.backend import Interrupted, Started
from dagman.engine.cluster import COMPLETED, REMOVED, Cluster, JobState
from dagman.engine.facts import Fact, JobHeld, JobReleased, JobRequeued
from dagman.language import eventlog


def log_of(job: JobState) -> str | None:
    """The file that we write this job's events to. A backend that applies policy writes them itself."""
    cluster = job.cluster
    if cluster.descriptions is None or (cluster.venue and cluster.venue.applies_policy):
        return None
    return cluster.descriptions[job.process].log


def submit_event(cluster: Cluster) -> eventlog.LogEvent:
    return eventlog.submitted(f"DAG Node: {cluster.submitted.node}")


def events_of(job: JobState, fact: Fact) -> Iterator[eventlog.LogEvent]:
    """What a fact that has just been applied means in the log."""
    if job.status == COMPLETED:
        yield eventlog.terminated(job.code, job.ended.cpu_seconds if job.ended else 0)
    elif job.status == REMOVED:
        yield eventlog.aborted(job.removal.reason if job.removal else "")
    elif isinstance(fact, Started):
        yield eventlog.executing(fact.host)
    elif isinstance(fact, JobHeld):
        yield eventlog.held(fact.reason, fact.code, fact.subcode)
    elif isinstance(fact, JobReleased):
        yield eventlog.released(fact.reason)
    elif isinstance(fact, JobRequeued) or (isinstance(fact, Interrupted) and fact.how in ("evicted", "lost")):
        yield eventlog.evicted(fact.reason)
