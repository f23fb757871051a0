"""Giving a job whose sandbox stands for its folder (`dag_mirror_folder`) all the files that it is known to read."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from dagman.job import Job


def with_tracked_files(job: Job, reads: Iterable[str]) -> Job:
    """`reads` are absolute paths. Those outside the job's folder are expected to be on the host."""
    inside = os.path.join(job.folder, "")
    # A folder of the user's that the job fills is there when it starts, as it is at home.
    folders = filter(
        os.path.isdir, (os.path.join(job.folder, name) for name in job.supervision.expected_outputs)
    )
    paths = (os.path.normpath(path) for path in (*reads, *_possible_inputs(job), *folders))
    names = [
        path.removeprefix(inside) for path in paths if path.startswith(inside) and path != job.executable
    ]
    urls = [name for name in job.tracking.inputs if "://" in name]
    listed = dict.fromkeys((*job.transfer.inputs, *names, *urls))
    inputs = tuple(name for name in listed if "://" in name or not _is_in_a_folder_of(name, listed))
    return (
        job if inputs == job.transfer.inputs else replace(job, transfer=job.transfer._replace(inputs=inputs))
    )


def _possible_inputs(job: Job) -> Iterator[str]:
    """Such as a `Path` among a function's arguments. One that is or holds a declared output is for writing."""
    made = [os.path.join(job.folder, name, "") for name in job.supervision.expected_outputs]
    for name in job.tracking.possible_inputs:
        path = os.path.normpath(os.path.join(job.folder, name))
        if os.path.exists(path) and not any(each.startswith(f"{path}/") for each in made):
            yield path


def _is_in_a_folder_of(name: str, listed: dict[str, None]) -> bool:
    while (name := os.path.dirname(name)).strip("/"):
        if name in listed:
            return True
    return False
