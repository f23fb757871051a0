"""condor_submit."""

import os
import re
import sys
import time
from collections.abc import Sequence

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.site import Site, read_site
from dagman.folder.ids import ClusterIds
from dagman.folder.layout import RunFolder, shown
from dagman.job import Job
from dagman.language.submit import NodeContext
from dagman.language.submit.advice import ONLY_ON_HTCONDOR
from dagman.language.submit.lone import Clusters, read_clusters
from dagman.language.submit.sources import read_text
from dagman.language.submit.syntax import Description, QueueStatement, Statement
from dagman.loading.backends import Backends
from dagman.loading.missing_files import NeededFiles
from dagman.loading.rules import Rules
from dagman.loading.submit_queue import PLACES, StoredCluster
from dagman.settings import LOCAL, Options
from dagman.stand_ins.flags import NO_SCHEDD, ToolFlag, read_flags
from dagman.stand_ins.queue.adding import add_to_queue
from dagman.stand_ins.queue.schedd import await_schedd

_FLAGS = (
    ToolFlag("terse", 3),
    ToolFlag("append", 1, 1),
    ToolFlag("queue", 1, "words"),
    ToolFlag("batch-name", 1, 1),
    ToolFlag("file", 1, 1),
    ToolFlag("unused", 1),
    ToolFlag("disable", 3),
    ToolFlag("interactive", 1, refusal='Use the cluster\'s own command, such as "srun --pty bash".'),
    ToolFlag("dry-run", 3, has_suffix=True, refusal='"dag check FILE" checks a submit file.'),
    *(ToolFlag(name, 1, refusal=NO_SCHEDD) for name in ("name", "remote", "pool", "spool")),
)
_MACRO = re.compile(r"[-+]?[\w.]+\s*=")
_READS_ENVIRONMENT = re.compile(r"get_?env|\$ENV", re.I)
_MOST_CHECKED = 20  # jobs of each cluster that their backend is asked about


def main(words: list[str]) -> int:
    files: list[str] = []
    first: list[Statement] = []
    before_queue: list[Statement] = []
    is_terse, checks_files = False, True
    for given in read_flags("condor_submit", _FLAGS, words):
        if given.name == "append":
            before_queue += _statements(given.value, "-append")
        elif given.name == "batch-name":
            before_queue += _statements(f"batch_name = {given.value}", "-batch-name")
        elif given.name == "queue":  # the rest of the line is its own, unless it is a flag
            before_queue += _statements(f"queue {' '.join(given.values)}", "-queue")
        elif not given.name and _MACRO.match(given.value):
            first += _statements(given.value, "the command line")
        elif given.name in ("", "file"):
            files.append(given.value)
        is_terse |= given.name == "terse"
        checks_files &= given.name != "disable"
    if len(files) > 1:
        raise InvalidInput(Problem("condor_submit takes one submit file", hint="Call it once for each."))
    file, site = files[0] if files else "-", read_site(os.getcwd())
    submissions = _read(file, first, before_queue, site)
    checked = [_checked_jobs(submission, site, checks_files) for submission in submissions]
    sizes = [len(jobs) for jobs, _ in checked]
    if submissions:
        queue = add_to_queue(submissions, site)
        for submission, (jobs, backend) in zip(submissions, checked, strict=True):
            if backend == "htcondor":
                await_schedd(queue, submission.cluster, jobs)
    else:
        print(f'warning: "{file}" has only empty "queue" commands, so no job is queued', file=sys.stderr)
    if not is_terse:
        print(f"Submitting job(s){'.' * sum(sizes)}")
    for (cluster, *_), size in zip(submissions, sizes, strict=True):
        print(
            f"{cluster}.0 - {cluster}.{size - 1}"
            if is_terse
            else f"{size} job(s) submitted to cluster {cluster}."
        )
    return 0


def _statements(text: str, origin: str) -> list[Statement]:
    return Description(text, origin).statements


def _read(
    file: str, first: Sequence[Statement], appended: Sequence[Statement], site: Site
) -> list[StoredCluster]:
    told: set[str] = set()

    def warn(problem: Problem) -> None:
        is_moot = problem.hint == ONLY_ON_HTCONDOR and site.get("backend") == "htcondor"
        if not is_moot and problem.message not in told:
            told.add(problem.message)
            print(problem, file=sys.stderr)

    ids, folder, now = ClusterIds(), os.getcwd(), time.time()
    text = (
        os.fsdecode(sys.stdin.buffer.read()).removeprefix("\ufeff") if file == "-" else read_text(file, None)
    )
    context = NodeContext(folder, ids.take(), {}, {}, lambda _: None, os.environ, f"{now}", now)
    clusters = read_clusters(
        Description(text, "(stdin)" if file == "-" else file),
        file,
        context,
        warn,
        first=first,
        before_queue=[each for each in appended if not isinstance(each, QueueStatement)],
        queue=next((each for each in appended if isinstance(each, QueueStatement)), None),
    )
    if len(clusters) > PLACES:
        hint = "Give the jobs one executable, and tell them apart by their arguments."
        raise InvalidInput(Problem(f"this names more than {PLACES:,} executables", Place(file), hint))
    environment = dict(os.environ) if _reads_environment(clusters, site) else {}
    return [
        StoredCluster(ids.take() if index else context.cluster, now, folder, file, environment, cluster)
        for index, cluster in enumerate(clusters)
    ]


def _reads_environment(clusters: Clusters, site: Site) -> bool:
    """It may hold secrets, so it is stored only then."""
    texts = (
        f"{[each[:2] for each in queued.assignments]} {queued.items.names} {queued.items.rows}"
        for cluster in clusters
        for queued in cluster
    )
    return any(map(_READS_ENVIRONMENT.search, (repr(site.get("rules")), *texts)))


def _checked_jobs(submission: StoredCluster, site: Site, checks_files: bool) -> tuple[Sequence[Job], str]:
    """With their backend. One that could never start is refused now: later it would only leave the queue."""
    jobs = Rules(site, lambda _: None).applied(submission.jobs({}), submission.file, ())
    place = Place(submission.file)
    backends = Backends(
        Options(()), site, RunFolder(os.path.join(submission.folder, submission.file)), "check"
    )
    backends.check_settings()
    name = backends.queue_for(jobs[0], None).backend
    if checks_files and (name == LOCAL or not site.get(name, {}).keys() & {"login", "hosts"}):
        for job in {(job.executable, job.folder): job for job in jobs}.values():
            _refuse_missing_files(job, place)
    kinds = {(job.resources, job.attributes.get("Requirements")): job for job in jobs if not job.policy}
    for job in list(kinds.values())[:_MOST_CHECKED]:
        if errors := [each for each in backends.get(name).check(job) if not each.warning]:
            raise InvalidInput(*(each._replace(place=each.place or place) for each in errors))
    return jobs, name


def _refuse_missing_files(job: Job, place: Place) -> None:
    """As HTCondor's does: the folder, and a program that is to be read from here. Inputs may still come."""
    for fault in NeededFiles().folder_and_program(job):
        if fault.path == job.folder or (fault.path == job.executable and job.transfer.executable):
            raise InvalidInput(Problem(f"{fault.what} {shown(fault.path)} {fault.fault}", place, fault.hint))
