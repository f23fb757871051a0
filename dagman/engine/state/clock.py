"""When the clock is set, the moments that the engine remembers move with it, so that ages and delays stay right."""

from dagman.engine.state import moves
from dagman.engine.state.dag import DagState, JobTable


def shift_dag(dag: DagState, seconds: float) -> None:
    """Sets its timers afresh."""
    dag.opened = dag.opened._replace(time=dag.opened.time + seconds)
    dag.next_start = dag.next_start and dag.next_start + seconds
    dag.scripts.update({tag: run._replace(began=run.began + seconds) for tag, run in dag.scripts.items()})
    for node, due in list(dag.delayed.items()):
        moves.delay(dag, node, due + seconds)
    dag.agenda.dags[dag] = None


def shift_jobs(table: JobTable, seconds: float) -> None:
    """Sets their timers afresh. A deferral_time names a time by the clock, so it stays."""
    table.unconfirmed = {job: since + seconds for job, since in table.unconfirmed.items()}
    for cluster in table.clusters.values():
        cluster.submitted = cluster.submitted._replace(time=cluster.submitted.time + seconds)
        for job in cluster.jobs:
            job.entered += seconds
            job.static_ad = None  # it has the QDate
            if job.starts:
                job.started, job.first_started = job.started + seconds, job.first_started + seconds
            if job.hold:
                job.hold = job.hold._replace(time=job.hold.time + seconds)
            if job.ended:
                job.ended = job.ended._replace(time=job.ended.time + seconds)
            job.check_at = job.check_at and job.check_at + seconds
            for due in filter(None, (job.check_at, job.start_at)):
                table.agenda.review_at(due, job)
