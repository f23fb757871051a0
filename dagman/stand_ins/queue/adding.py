"""Getting clusters into the newest queue, or into a new one if that has ended."""

import errno
import hashlib
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

from dagman.common.problems import DagmanError
from dagman.common.site import FILE_NAME, Site
from dagman.common.whole_files import replace_file, sync_folder
from dagman.engine.facts import SubmitFailed, Submitted
from dagman.folder.layout import RunFolder
from dagman.folder.lock import holder_of
from dagman.folder.permissions import PRIVATE
from dagman.folder.register import KEPT_SECONDS
from dagman.journal.file import records_since, survey
from dagman.journal.private import reveal
from dagman.journal.records import records_backwards
from dagman.loading.root_files import QUEUE_FILE
from dagman.loading.submit_queue import StoredCluster, submission_file, write_queue, write_submission
from dagman.run.steering.inbox import Command, Selection, ask
from dagman.settings import LOCAL
from dagman.stand_ins.queue.starting import (
    HOST_MARK,
    NAMED_SETTINGS,
    failure_of_manager,
    queues_folder,
    start_manager,
)

_PAUSE_SECONDS = 0.02


def add_to_queue(submissions: Sequence[StoredCluster], site: Site) -> RunFolder:
    """Returns the queue, whose journal then has the jobs. If this raises, they will not run."""
    settings = _settings_files()
    line = os.path.join(queues_folder(), _key(settings, site))
    os.makedirs(line, mode=0o700, exist_ok=True)
    number, clusters = max(_numbers(line), default=0), {each.cluster for each in submissions}
    while True:
        queue = RunFolder(os.path.join(line, str(number), QUEUE_FILE))
        is_new = not os.path.exists(queue.dag_file) and _create(queue, submissions, settings)
        if is_new:
            _delete_old(line, number)
        try:
            if (is_new or holder_of(queue) or not _has_ended(queue)) and _offer(queue, submissions, is_new):
                return queue
        finally:
            # Without its file, a cluster that the queue lists cannot start later, behind the user's back.
            for cluster in clusters - _submitted_to(queue, clusters):
                with suppress(FileNotFoundError):
                    os.unlink(submission_file(queue.dag_file, cluster))
        number += 1


def _settings_files() -> dict[str, bytes]:
    """By the name that its copy gets."""
    named = os.environ.get("DAGMAN_SETTINGS")
    with suppress(FileNotFoundError), open(named or FILE_NAME, "rb") as file:
        return {NAMED_SETTINGS if named else FILE_NAME: file.read()}
    return {}


def _key(settings: dict[str, bytes], site: Site) -> str:
    """Folders with equal settings share a queue. The files and lines of the rules do not count.
    Jobs inherit their manager's umask, so a call with another needs a queue of its own."""
    os.umask(umask := os.umask(0o077))
    tables = sorted((name, value) for name, value in site.items() if name != "rules")
    rules = [table for table, _, _ in site.get("rules", ())]
    key = hashlib.sha256(repr((settings, tables, rules, umask)).encode()).hexdigest()[:12]
    return f"{key}{HOST_MARK}{os.uname().nodename}" if site.get("backend", LOCAL) == LOCAL else key


def _numbers(line: str) -> list[int]:
    return [int(name) for name in os.listdir(line) if name.isdecimal()]


def _create(queue: RunFolder, submissions: Sequence[StoredCluster], settings: dict[str, bytes]) -> bool:
    """False if a rival was quicker."""
    folder = os.path.dirname(queue.dag_file)
    draft = tempfile.mkdtemp(prefix=".", dir=os.path.dirname(folder))
    try:
        for name, text in settings.items():
            replace_file(os.path.join(draft, name), [text], durable=True, mode=PRIVATE)
        for submission in submissions:
            write_submission(os.path.join(draft, QUEUE_FILE), submission)
        write_queue(os.path.join(draft, QUEUE_FILE), [each.cluster for each in submissions])
        os.rename(draft, folder)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            return False
        raise
    sync_folder(os.path.dirname(folder))
    return True


def _has_ended(queue: RunFolder) -> bool:
    last = survey(queue.journal).last_run
    return bool(last and last.ended)


def _offer(queue: RunFolder, submissions: Sequence[StoredCluster], is_written: bool) -> bool:
    """False if the queue is full or has ended without them."""
    for submission in () if is_written else submissions:
        write_submission(queue.dag_file, submission)
    clusters = {each.cluster for each in submissions}
    command = Command("add clusters", Selection([str(each.cluster) for each in submissions]))
    reply = None
    while reply is None and _await_manager(queue):
        try:
            reply = ask(queue, command)
        except DagmanError:
            if holder_of(queue):  # otherwise it has died, and the next one is asked again
                raise
    if reply and reply.error:
        raise DagmanError(f"error: {reply.message}")
    if (submitted := _submitted_to(queue, clusters)) == clusters:
        return True
    if not (is_written or (reply and reply.nodes) or submitted):
        return False
    failures = [
        reveal(fact, queue.journal).reason for _, fact in records_since(queue.journal, SubmitFailed, 0)
    ]
    others = "".join(f" Cluster {cluster} was submitted." for cluster in sorted(submitted))
    raise DagmanError(f"error: {failures[-1] if failures else 'the queue was stopped.'}{others}")


def _await_manager(queue: RunFolder) -> bool:
    """False if the run has ended."""
    manager = None
    while not (os.path.isdir(queue.inbox) and holder_of(queue)):
        if _has_ended(queue):
            return False
        if manager and manager.poll():
            raise failure_of_manager(queue)
        if manager is None or manager.returncode == 0:
            manager = start_manager(queue)
        time.sleep(_PAUSE_SECONDS)
    return True


def _submitted_to(queue: RunFolder, clusters: set[int]) -> set[int]:
    """Those of these clusters that its journal has. They are near its end, however many came before."""
    if not (queue.has_run() and os.path.getsize(queue.journal)):
        return set()
    found = set()
    with open(queue.journal, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        for cluster in clusters:
            about = records_backwards(text, b',"cluster":%d,' % cluster, 0, len(text))
            if any(isinstance(fact, Submitted) for _, fact in about):
                found.add(cluster)
    return found


def _delete_old(line: str, newest: int) -> None:
    for number in sorted(_numbers(line)):
        queue = RunFolder(os.path.join(line, str(number), QUEUE_FILE))
        with suppress(OSError, DagmanError):
            if number >= newest or time.time() - os.path.getmtime(queue.journal) < KEPT_SECONDS:
                return
            if _has_ended(queue):
                shutil.rmtree(os.path.dirname(queue.dag_file))
