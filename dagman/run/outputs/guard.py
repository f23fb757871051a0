"""What happens to a node's declared outputs before each launch, and when its attempt ends.

A file is deleted only if the journal shows that the workflow made it, and nobody has edited it since.
Every step can be repeated, and comes before the fact that it belongs to, so a crash skips none.
"""

import filecmp
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from dagman.common import kept_files
from dagman.common.problems import InvalidInput, Problem
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.engine.state.dag import COMPLETED, Cluster, DagState, JobState
from dagman.folder.layout import RunFolder, shown
from dagman.graph.spec import Kind
from dagman.job import Job
from dagman.journal.file import records_since
from dagman.language.submit.clashes import declared_results
from dagman.loading.jobs import Describer
from dagman.results.nodes.work import NodeWork
from dagman.results.recording.recorder import Recorder
from dagman.run.outputs.emptying import empty
from dagman.run.outputs.left_over import LeftOver
from dagman.run.outputs.places import Places, discard_tree

_MOST_TOLD = 5  # of each kind of message, in one run
_LARGEST_COMPARED = 64 << 20
_COMPILED = "/__pycache__/"


class FileKept(Problem):
    """The warning that a file of the user's is no longer under its name."""


@dataclass(slots=True)
class _AttemptOutputs:
    cluster: Cluster
    declarers: Counter[str] = field(default_factory=Counter)  # by output: how many of its jobs declare it
    launched: dict[int, Job] = field(default_factory=dict)  # by process
    absent: set[str] = field(default_factory=set)  # the outputs that were not there when it began
    is_fresh: bool = True  # none of its jobs has run
    has_leftovers: bool = False


class OutputGuard:
    def __init__(
        self,
        run: RunFolder,
        started: float,
        results: Recorder,
        describer: Describer,
        record: Callable[[facts.Fact], object],
        say: Callable[[str | Problem], None],
    ) -> None:
        self._run, self._started, self._results, self._describer = run, started, results, describer
        self._record, self._say = record, say
        self._places = Places(run)
        self._attempts: dict[str, _AttemptOutputs] = {}  # by the full name of the node
        self._declared: Counter[str] = Counter()  # by output: how many of those attempts have it
        self._backed_up: set[str] = set()
        self._looked_at: dict[str, set[str]] = {}  # by node: its `dag_outputs`, until it succeeds
        self._walked: set[str] = set()  # the folders among those, which many nodes may share
        self._told: Counter[str] = Counter()
        self._left_over = LeftOver(results)
        self._unmoved: dict[str, dict[str, str]] = {}  # by node: the files left over that it would read
        results.before_reading = self._set_aside_left_over

    # Before a node begins

    def _set_aside_left_over(self, dag: DagState, name: str, work: NodeWork) -> bool:
        left = self._left_over.of_dropped_samples(dag, work)
        try:
            self._set_aside(left)
        except OSError:  # its job is held for that
            self._unmoved[name] = left
        return bool(left)

    def _set_aside(self, left: dict[str, str]) -> None:
        for key, maker in left.items():
            path = self._results.assessor.observer.stamper.path(key)
            if os.path.isdir(path):
                for inner, _, _ in os.walk(path, topdown=False):
                    with suppress(OSError):  # it holds files of others
                        os.rmdir(inner)
            elif os.path.lexists(path):
                folder = self._places.keep(path, os.rename, os.path.dirname(path))
                message = (
                    f'{shown(path)!r} is left from "{maker}", a node that is gone, and would still be read'
                )
                self._tell("kept", FileKept(message, hint=f"It is moved to {shown(folder)}.", warning=True))

    # Before a launch

    def make_way(self, job: JobState, backend: str) -> None:
        """Raises OSError if a file can be neither deleted nor kept. The job must then not start."""
        description = job.description
        if self._unmoved:
            self._set_aside(self._unmoved.get(job.cluster.node_name, {}))
        if description.supervision.expected_outputs:
            self._clear(self._attempt_of(job.cluster), job)
        # The backups of condor_submit's queue would fill the user's home folder, where nobody would look for them.
        is_queue = job.cluster.dag.dag.is_queue
        if description.transfer.outputs and not (description.transfer.mirrors_folder or is_queue):
            self._back_up_delivered(job, backend)
        if description.tracking.outputs:
            self._back_up_tracked(job)

    def with_backups(self, job: Job, cluster: Cluster) -> Job:
        """The job of a DATA node, told where to put the files that it replaces."""
        assert job.data
        folder = self._places.backups(cluster.node_name)
        return replace(job, data=job.data._replace(backup_folder=folder))

    def follow(self, cluster: Cluster) -> None:
        """Take up an attempt that an earlier manager began, or whose description has been edited."""
        if cluster.descriptions and cluster.descriptions[0].supervision.expected_outputs:
            self._declare(self._attempt_of(cluster), cluster.descriptions)

    def follow_reload(self, engine: Engine) -> None:
        for attempt in self._attempts.values():
            dag, name = engine.dags.get(attempt.cluster.dag.id), attempt.cluster.submitted.node
            state = dag.attempts.get(dag.graph.index.get(name, -1)) if dag else None
            if (
                state
                and state.cluster
                and state.cluster.submitted.cluster == attempt.cluster.submitted.cluster
            ):
                attempt.cluster = state.cluster

    def _declare(self, attempt: _AttemptOutputs, jobs: Iterable[Job]) -> None:
        for path in attempt.declarers:
            self._declared[path] -= 1
            if not self._declared[path]:
                del self._declared[path]
        attempt.declarers = Counter(path for job in jobs for path in _outputs_of(job))
        self._declared.update(attempt.declarers.keys())

    def _attempt_of(self, cluster: Cluster, jobs: Iterable[Job] | None = None) -> _AttemptOutputs:
        dag, node = cluster.dag, cluster.node
        attempt = self._attempts.get(cluster.node_name)
        if attempt and attempt.cluster.submitted.cluster == cluster.submitted.cluster:
            return attempt
        if attempt:  # it was called off
            self._end(attempt, succeeded=())
        described = list(jobs or cluster.descriptions or ())
        attempt = _AttemptOutputs(cluster)
        self._declare(attempt, described)
        attempt.launched = {
            job.process: each for job, each in zip(cluster.jobs, described, strict=False) if job.launches
        }
        attempt.is_fresh = not any(job.launches or job.finished for job in cluster.jobs)
        if attempt.launched:
            attempt.absent = attempt.declarers.keys() - self._results.folders_at_start(dag, node)
        self._attempts[cluster.node_name] = attempt
        return attempt

    def _clear(self, attempt: _AttemptOutputs, job: JobState) -> None:
        description = job.description
        earlier = attempt.launched.get(job.process)
        # Its jobs may share an output, which is then cleared before the first of them.
        paths = [
            path for path in _outputs_of(description) if attempt.is_fresh or attempt.declarers[path] <= 1
        ]
        if earlier and description.keeps_checkpoints and not job.starts_afresh:
            paths = []  # it goes on from where it was
        for path in paths:
            if is_there := os.path.lexists(path):
                if earlier and path in _outputs_of(earlier):
                    self._take_leftovers(attempt, description, path, job.hold.time if job.hold else None)
                else:
                    self._take_old_files(attempt, description, path)
            if not (is_there and os.path.lexists(path)):
                attempt.absent.add(path)
        attempt.launched[job.process], attempt.is_fresh = description, False

    def _take_old_files(self, attempt: _AttemptOutputs, job: Job, output: str) -> None:
        cluster, is_jobs = attempt.cluster, self._is_made_by_jobs(output)
        has_pre_script = cluster.dag.specs[cluster.node].pre

        def remove(path: str) -> None:
            if self._results.own.is_own(path) or _COMPILED in path or (is_jobs and _is_link_to_no_file(path)):
                os.unlink(path)
            elif not (has_pre_script and os.lstat(path).st_ctime >= self._started):
                self._keep(cluster, path, os.rename, os.path.dirname(output))

        self._empty(attempt, job, output, remove, is_jobs)

    def _back_up_delivered(self, job: JobState, backend: str) -> None:
        """`transfer_output_files` keep HTCondor's rules: they stay until the job's own files replace them."""
        description = job.description
        # Our worker delivers by a rename. HTCondor, and a job that runs in place, write into the old file.
        is_renamed = description.transfer.sandbox and backend != "htcondor"
        for name in declared_results(description):
            path = os.path.normpath(os.path.join(description.folder, name))
            with suppress(FileNotFoundError):
                if (
                    path in self._backed_up
                    or not os.path.isfile(path)
                    or os.path.getmtime(path) >= self._started
                ):
                    continue
                if not (
                    self._results.own.is_own(path)
                    or path in self._results.reads(job.cluster.dag, job.cluster.node)
                ):
                    how = kept_files.second_name if is_renamed else kept_files.copy
                    self._keep(
                        job.cluster,
                        os.path.realpath(path) if os.path.islink(path) else path,
                        how,
                        os.path.dirname(path),
                    )
                    self._backed_up.add(path)

    def _back_up_tracked(self, job: JobState) -> None:
        """`dag_outputs` stay where they are, since the job may go on from them. What the workflow did not
        make, or what was edited, gets a copy."""
        description, name = job.description, job.cluster.node_name
        outputs = _paths_of(description.tracking.outputs, description.folder)
        looked_at = self._looked_at.setdefault(name, set())
        for output in outputs - looked_at - self._walked:
            if not self._places.is_among_own_files(output):
                for path in self._results.files_in(output):
                    if self._needs_copy(path, name):
                        self._keep(job.cluster, path, kept_files.copy, os.path.dirname(output))
                        self._backed_up.add(path)
                if "*" in output or os.path.isdir(output):
                    self._walked.add(output)
            looked_at.add(output)

    def _needs_copy(self, path: str, node: str) -> bool:
        """Since this run began, a file that other nodes declare too may have been written by one of them."""
        own = self._results.own
        if own.is_own(path):
            return False
        if own.makers(path) == {node}:
            return True
        is_older = path not in self._backed_up and os.path.getmtime(path) < self._started
        return is_older and not self._places.is_kept(path)

    # After an attempt

    def end(
        self, dag: DagState, node: int, fact: facts.NodeDone | facts.NodeRetried | facts.NodeFailed
    ) -> None:
        cluster = (state := dag.attempts.get(node)) and state.cluster
        if not cluster:
            return
        if self._looked_at and isinstance(fact, facts.NodeDone):
            self._looked_at.pop(cluster.node_name, None)
        if dag.specs[node].kind is Kind.DATA:
            self._sort_backups(cluster)
            self._keep_remote_files()
        elif cluster.descriptions is None and any(job.launches for job in cluster.jobs):  # as after a crash
            with suppress(InvalidInput):
                self._attempt_of(cluster, self._describer.jobs(dag, node, cluster.submitted.cluster))
        if self._attempts and (attempt := self._attempts.get(cluster.node_name)):
            good = [job.process for job in cluster.jobs if job.status == COMPLETED and not job.code]
            if isinstance(fact, facts.NodeDone):
                # A POST script may forgive a job. Without one, the node has only tolerated it.
                self._end(
                    attempt,
                    attempt.launched if dag.specs[node].post or len(cluster.jobs) == 1 else good,
                    done=True,
                )
            else:
                are_some_good = isinstance(fact, facts.NodeFailed) and cluster.failed
                self._end(attempt, good if are_some_good else ())

    def close(self, dag: DagState) -> None:
        """The attempts that a stop has ended."""
        for attempt in [each for each in self._attempts.values() if each.cluster.dag.id == dag.id]:
            jobs = attempt.cluster.jobs
            good = [job.process for job in jobs if job.status == COMPLETED and not job.code]
            self._end(attempt, good if len(good) < len(jobs) else ())
        if dag.parent is None:
            self._keep_remote_files()
            if (untold := self._told["kept"] - _MOST_TOLD) > 0:
                self._say(f"{untold} more files were kept in the same way.")
            self._places.tidy()

    def _end(self, attempt: _AttemptOutputs, succeeded: Iterable[int], *, done: bool = False) -> None:
        """`succeeded` are the jobs whose outputs stand."""
        cluster, good = attempt.cluster, set(succeeded)
        bad = attempt.launched.keys() - good
        whole = {
            path
            for process in (good & attempt.launched.keys() if bad else ())
            for path in _outputs_of(attempt.launched[process])
        }
        if done:
            self._places.discard_leftovers(cluster.node_name)
        for process in bad:
            job = attempt.launched[process]
            for path in _outputs_of(job):
                try:
                    if (
                        path not in whole
                        and _is_there_now(path)
                        and (attempt.declarers[path] <= 1 or not good)
                    ):
                        self._take_leftovers(attempt, job, path)
                except OSError as error:
                    message = (
                        f'cannot move {shown(path)} aside, which "{cluster.node_name}" left: {error.strerror}'
                    )
                    self._say(Problem(message, hint="It may be incomplete.", warning=True))
        if made := [path for path in attempt.absent if os.path.isdir(path)]:
            self._note_made_by_jobs(made, cluster.submitted.time)
        self._declare(attempt, ())
        del self._attempts[cluster.node_name]

    def _take_leftovers(
        self, attempt: _AttemptOutputs, job: Job, output: str, held_at: float | None = None
    ) -> None:
        cluster, nearby = attempt.cluster, os.path.dirname(output)

        def remove(path: str) -> None:
            if held_at and os.lstat(path).st_ctime > held_at:  # by its user, meanwhile
                self._keep(cluster, path, os.rename, nearby)
                return
            name, is_first = cluster.node_name, not attempt.has_leftovers
            if is_first:
                self._places.discard_leftovers(name)
            folder, attempt.has_leftovers = self._places.keep_leftover(name, path, nearby), True
            if is_first:
                self._tell("failed", f"What {name} left unfinished is in {shown(folder)}.")

        self._empty(attempt, job, output, remove, output in attempt.absent or self._is_made_by_jobs(output))

    def _sort_backups(self, cluster: Cluster) -> None:
        """Of what a DATA node's transfers have replaced, keep what would otherwise be lost."""
        top = self._places.backups(cluster.node_name)
        try:
            for folder, _, names in os.walk(top):
                for backup in (os.path.join(folder, name) for name in names):
                    path = "/" + os.path.relpath(backup, top).partition("/")[2]
                    if not (self._results.own.is_own(path, at=backup) or _are_alike(path, backup)):
                        self._keep(cluster, path, os.rename, folder, source=backup)
        except OSError as error:
            message = f'cannot sort the files that "{cluster.node_name}" replaced: {error.strerror}'
            self._say(Problem(message, hint=f"They are in {shown(top)}.", warning=True))
        else:
            discard_tree(top)

    def _keep_remote_files(self) -> None:
        """Those that transfers fetched before they replaced or deleted them. See Stork's `Uploads`."""
        top = kept_files.replaced_on_servers(os.path.join(self._run.path, kept_files.UPLOADS))
        try:
            whole = [name for name in os.listdir(top) if name[0] != "."] if os.path.isdir(top) else []
            for each in (os.path.join(top, name) for name in whole):
                for copy in [
                    os.path.join(above, name) for above, _, names in os.walk(each) for name in names
                ]:
                    name = os.path.relpath(copy, each)
                    folder = self._places.keep(name, os.rename, top, copy)
                    message = f"a transfer has replaced or deleted {name.replace('/', '://', 1)!r}"
                    why = "which this workflow did not make, or which has been edited"
                    hint = f"It is kept in {shown(folder)}."
                    self._tell("kept", FileKept(f"{message}, {why}", hint=hint, warning=True))
                discard_tree(each)
        except OSError as error:
            message = f"cannot sort the files that transfers replaced on servers: {error.strerror}"
            self._say(Problem(message, hint=f"They are in {shown(top)}.", warning=True))

    # Both

    def _empty(
        self, attempt: _AttemptOutputs, job: Job, output: str, remove: Callable[[str], None], is_jobs: bool
    ) -> None:
        if self._places.is_or_holds_own_files(output) or os.path.join(job.folder, "").startswith(
            f"{output}/"
        ):
            return
        dag, name = attempt.cluster.dag, attempt.cluster.node_name
        listed = (
            job.executable,
            job.input,
            job.output,
            job.error,
            job.log,
            *job.transfer.inputs,
            *job.tracking.inputs,
        )
        used = {os.path.normpath(os.path.join(job.folder, path)) for path in listed if path}
        used.update(self._results.reads(dag, attempt.cluster.node, any_word=False))

        def is_spared(path: str) -> bool:
            """The job's inputs and logs, and the outputs of other nodes."""
            if path in used or self._declared[path] > (path in attempt.declarers):
                return True
            own = self._results.own
            others = (maker for maker in own.makers(path) if maker != name and _is_in_workflow(maker, dag))
            return any(others) and own.is_own(path)

        empty(output, is_spared, remove, is_jobs=is_jobs)

    def _keep(
        self, cluster: Cluster, path: str, how: kept_files.Keeper, nearby: str, source: str | None = None
    ) -> None:
        folder = self._places.keep(path, how, nearby, source)
        why = "has been edited" if self._results.own.was_made(path) else "this workflow did not make"
        message = f'"{cluster.node_name}" {"has replaced" if source else "will replace"} {shown(path)!r}, which {why}'
        self._tell("kept", FileKept(message, hint=f"It is kept in {shown(folder)}.", warning=True))

    def _tell(self, kind: str, message: str | Problem) -> None:
        self._told[kind] += 1
        if self._told[kind] <= _MOST_TOLD:
            self._say(message)

    def _is_made_by_jobs(self, output: str) -> bool:
        return os.path.isdir(output) and self._places.key(output) in self._made_by_jobs

    def _note_made_by_jobs(self, folders: list[str], time: float) -> None:
        keys = sorted(map(self._places.key, folders))
        if "_made_by_jobs" in vars(self):
            keys = [key for key in keys if key not in self._made_by_jobs]
            self._made_by_jobs.update(keys)
        if keys:
            self._record(facts.FoldersMade(time, keys))

    @cached_property
    def _made_by_jobs(self) -> set[str]:
        self._results.history  # noqa: B018 - which writes out the journal
        return {
            key for _, fact in records_since(self._run.journal, facts.FoldersMade, 0) for key in fact.folders
        }


def _outputs_of(job: Job) -> set[str]:
    return _paths_of(job.supervision.expected_outputs, job.folder)


def _paths_of(names: Iterable[str], folder: str) -> set[str]:
    return {
        _tidied(os.path.join(folder, name))
        for name in names
        if name and "://" not in name and "$$(" not in name
    }


def _tidied(path: str) -> str:
    """Where `..` leads depends on links."""
    if "/../" not in path:
        return os.path.normpath(path)
    head, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(head), name))


def _is_in_workflow(name: str, dag: DagState) -> bool:
    """A node of another sub-DAG is taken to be."""
    if not name.startswith(dag.path):
        return True
    own = name.removeprefix(dag.path)
    return own in dag.graph.index or own.partition("/")[0] in dag.graph.index


def _is_there_now(path: str) -> bool:
    with suppress(OSError):  # opening its folder makes NFS forget that it was not there
        os.close(os.open(os.path.dirname(path), os.O_RDONLY))
    return os.path.lexists(path)


def _is_link_to_no_file(path: str) -> bool:
    """Results record only files, and such a link holds nothing."""
    return os.path.islink(path) and not os.path.isfile(path)


def _are_alike(path: str, backup: str) -> bool:
    """Whether the file that is there now has all that the earlier one had."""
    try:
        if os.path.samefile(path, backup):
            return True
        now, then = os.stat(path), os.stat(backup)
        if now.st_size > _LARGEST_COMPARED:  # a transfer gives a file the time of its source
            return (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
        return filecmp.cmp(path, backup, shallow=False)
    except OSError:
        return False
