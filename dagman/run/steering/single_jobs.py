"""The commands of the stand-ins, which name jobs where those of `dag` name nodes.

A command's patterns are addresses: CLUSTER.PROCESS for a job, the id of a DAG for the job that stands for it, and
"node NAME" for a job of a lone submit file that has not been submitted yet. The reply lists those that it reached.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dagman.backend import JOB_REMOVED, Ended, HoldCode
from dagman.common.problems import DagmanError
from dagman.engine import facts
from dagman.engine.facts import Fact
from dagman.engine.state.dag import HELD, Cluster, DagState, JobState
from dagman.engine.state.nodes import READY, WAITING
from dagman.run.executor import Executor, in_one_line
from dagman.run.steering.inbox import UNSUBMITTED, Command, Reply

VERBS = ("add clusters", "remove jobs", "hold jobs", "release jobs", "edit jobs")


def obey_for_jobs(executor: Executor, command: Command, now: float) -> Reply:
    """When this returns, the journal and the jobs' logs tell of it, so the sender's next look sees it."""
    if command.verb != "add clusters":
        executor.sync_files()  # a power cut undoes all that follows an unsynced job, and a removed one would run
    try:
        if command.verb == "add clusters":
            reached, changes = _add_clusters(executor, command.selection.patterns, now)
        elif command.verb == "edit jobs":
            reached, changes = _edit(executor, command, now)
        else:
            by_address = {each: _change(executor, each, command, now) for each in command.selection.patterns}
            reached, changes = (
                [each for each, fact in by_address.items() if fact],
                [*filter(None, by_address.values())],
            )
    except DagmanError as error:
        return Reply(in_one_line(error), error=True)
    for fact in changes:
        executor.record(fact)
    if command.verb == "add clusters":
        while action := executor.engine.next_action(now):
            executor.perform(action, now)
    executor.retry_on_full_disk(executor.journal.sync)
    executor.condor_files.flush()
    return Reply("", reached)


def _add_clusters(executor: Executor, clusters: Sequence[str], now: float) -> tuple[list[str], list[Fact]]:
    """All of them, or none if the queue is full or about to end. To add one again changes nothing."""
    from dagman.loading import submit_queue

    dag = executor.engine.root
    assert dag and dag.dag.is_queue
    graph, file = dag.graph, dag.dag.files[0]
    taken = [submit_queue.cluster_of(path) for path in graph.sources if path and isinstance(path, str)]
    if not (new := [cluster for cluster in map(int, clusters) if cluster not in taken]):
        return list(clusters), []
    if dag.winding_up or dag.stop or len(taken) + len(new) > len(graph.names):
        return [], []
    try:
        submit_queue.write_queue(file, [*taken, *new])
    except OSError as error:
        raise DagmanError(f"cannot write {file}: {error.strerror}") from None
    for node, cluster in enumerate(new, len(taken)):
        graph.sources[node], graph.specs[node] = (
            submit_queue.submission_file(file, cluster),
            submit_queue.TAKEN,
        )
    return list(clusters), [facts.NodesReset(now, dag.id, graph.names[len(taken) : len(taken) + len(new)])]


def _find(executor: Executor, address: str) -> JobState | DagState | int | None:
    """A number is a node of the root DAG that has no job yet."""
    engine = executor.engine
    if not address.startswith(UNSUBMITTED):
        cluster, dot, process = address.partition(".")
        return engine.jobs.find(int(cluster), int(process)) if dot else engine.dags.get(int(cluster))
    root = engine.root
    if root is None or (node := root.graph.index.get(address.removeprefix(UNSUBMITTED))) is None:
        return None
    if (attempt := root.attempts.get(node)) and attempt.cluster:  # since the sender looked
        return engine.jobs.find(attempt.cluster.submitted.cluster, 0)
    return node if root.nodes.states[node] in (WAITING, READY) else None


def _change(executor: Executor, address: str, command: Command, now: float) -> Fact | None:
    found, reason = _find(executor, address), command.selection.reason or ""
    if isinstance(found, JobState):
        return _change_job(found, command.verb, reason, now)
    if isinstance(found, DagState):
        if command.verb == "remove jobs":
            return facts.DagStopping(now, found.id, "removed", reason)
        pause = command.verb == "hold jobs"
        return (
            None
            if found.parent or found.stop or executor.engine.paused == pause
            else facts.Paused(now, pause)
        )
    if found is None or (root := executor.engine.root) is None:
        return None
    name = root.graph.names[found]
    if command.verb == "remove jobs":
        return facts.NodeFailed(now, root.id, name, JOB_REMOVED, reason)
    return (facts.NodesHeld if command.verb == "hold jobs" else facts.NodesReleased)(now, root.id, [name])


def _change_job(job: JobState, verb: str, reason: str, now: float) -> Fact | None:
    if verb == "remove jobs":
        return facts.JobRemoved(*job.stamp(now), reason)
    if job.removal or isinstance(job.outcome, Ended):  # a hold would throw finished work away
        return None
    if verb == "hold jobs":
        return None if job.status == HELD else facts.JobHeld(*job.stamp(now), HoldCode.USER_REQUEST, reason)
    dag = job.cluster.dag
    if job.cluster.node in dag.held_nodes:  # which would hold it again at once
        return facts.NodesReleased(now, dag.id, [job.cluster.submitted.node])
    return facts.JobReleased(*job.stamp(now), reason) if job.status == HELD else None


def _edit(executor: Executor, command: Command, now: float) -> tuple[list[str], list[Fact]]:
    """Nothing is changed unless the edit suits every job."""
    reached, unsubmitted = [], []
    chosen: dict[Cluster, list[int]] = defaultdict(list)
    for address in command.selection.patterns:
        found = _find(executor, address)
        if isinstance(found, DagState):
            raise DagmanError('the job of a DAG cannot be edited. "dag throttle" changes its limits.')
        if isinstance(found, JobState):
            chosen[found.cluster].append(found.process)
        elif found is not None:
            unsubmitted.append(address.removeprefix(UNSUBMITTED))
        if found is not None:
            reached.append(address)
    changes: list[Fact] = []
    for cluster, processes in chosen.items():
        commands = _commands_for(cluster, processes, command.settings)
        jobs = executor.describer.jobs(cluster.dag, cluster.node, cluster.submitted.cluster, commands)
        is_watched = cluster.submitted.policy or (cluster.queue and cluster.queue.applies_policy)
        if not is_watched and any(job.policy for job in jobs):
            raise DagmanError("a job that was submitted with no policy cannot get one. Submit it again.")
        changes.append(facts.NodesEdited(now, cluster.dag.id, [cluster.submitted.node], commands))
    if unsubmitted and (root := executor.engine.root):
        executor.describer.jobs(root, root.graph.index[unsubmitted[0]], 0, command.settings)
        changes.append(facts.NodesEdited(now, root.id, unsubmitted, command.settings))
    return reached, changes


def _commands_for(cluster: Cluster, processes: Iterable[int], commands: Mapping[str, str]) -> dict[str, str]:
    from dagman.loading.process_edits import for_process

    if len(cluster.jobs) == 1:
        return dict(commands)
    return {for_process(process, name): text for process in processes for name, text in commands.items()}
