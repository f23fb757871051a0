"""What `dag check` can tell of the URLs that a job's own files come from and go to."""

from dagman._backends.worker.files.urls import is_url
from dagman.common.problems import Problem
from dagman.job import Job


def url_problems(job: Job) -> list[Problem]:
    """For backends whose jobs move their URLs by Stork's code: unknown schemes and missing plug-ins."""
    transfer = job.transfer
    read = [(name, False) for name in transfer.inputs]
    written = [(name, True) for name in (transfer.destination or "", *dict(transfer.remaps).values())]
    written.append((transfer.checkpoint_destination or "", True))
    # What $$() stands for is known only once the job has a machine.
    urls = [(name, writing) for name, writing in read + written if is_url(name) and "$$" not in name]
    urls = [url for url in urls if url[0].partition(":")[0].lower() not in dict(transfer.plugins)]
    if not urls:
        return []
    from dagman.common.transfer_errors import PermanentError
    from stork.protocols import check_scheme
    from stork.urls import Url

    reasons: dict[str, None] = {}
    for name, writing in urls:
        try:
            check_scheme(Url.parse(name, job.folder), writing)
        except PermanentError as error:
            reasons[error.reason] = None
    return [Problem(reason) for reason in reasons]
