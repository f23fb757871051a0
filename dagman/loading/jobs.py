"""From a node to what a backend can run: its jobs, or one of its scripts."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from dagman.backend import Launch
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.site import FILE_NAME, Site
from dagman.engine.macros import SubmitMacros, script_arguments
from dagman.engine.state.dag import Cluster, DagState, ScriptRun
from dagman.engine.state.nodes import FAILED
from dagman.folder.ids import ClusterIds
from dagman.folder.layout import RunFolder
from dagman.graph.spec import Kind, Script
from dagman.job import NOTHING, DataFile, Job
from dagman.language.dag.extras import own_files
from dagman.language.submit import NodeContext, SubmitFiles
from dagman.language.submit.advice import ONLY_ON_HTCONDOR
from dagman.language.submit.cache import remember
from dagman.language.submit.clashes import results
from dagman.language.submit.parts.draft import SubmitCommands
from dagman.loading.dags import Loader, node_folder

if TYPE_CHECKING:
    from dagman.loading.rules import Rules

_MOST_NUMBERS_TRIED = 26  # ever further apart, so they reach past 60 million


class RunNumbers(NamedTuple):
    """What a submit file can read that differs from one attempt to the next. With the same numbers, the same file
    gives the same jobs."""

    cluster: int = 0
    retry: int = 0
    dag_id: int = 0
    dag_status: int = 0
    failed_count: int = 0
    submitted_at: int = 1
    run_id: str = ""  # with the cluster, it seeds $RANDOM_CHOICE and $RANDOM_INTEGER

    @classmethod
    def of(cls, cluster: Cluster, run_id: str) -> "RunNumbers":
        dag, submitted = cluster.dag, cluster.submitted
        retry = dag.retries_used.get(cluster.node, 0)
        return cls(
            submitted.cluster,
            retry,
            dag.id,
            cluster.dag_status,
            cluster.failed_count,
            int(submitted.time),
            run_id,
        )


class Describer:
    def __init__(
        self, loader: Loader, run_id: str, warn: Callable[[Problem], None], *, run_programs: bool = True
    ) -> None:
        self._loader = loader
        self._run_id = run_id
        self._dag_files: dict[int, frozenset[str]] = {}  # by the DAG's id
        on_htcondor = (loader.options.backend or loader.site.get("backend")) == "htcondor"
        self._warn = warn
        self._rules: tuple[Site, Rules] | None = None
        self.files = SubmitFiles(
            transfer=loader.options.transfer,
            warn=lambda problem: None if on_htcondor and problem.hint == ONLY_ON_HTCONDOR else warn(problem),
            run_programs=run_programs,
        )

    def new_jobs(self, dag: DagState, node: int, ids: ClusterIds, now: float) -> tuple[int, Sequence[Job]]:
        """The jobs of a new attempt, and its $(Cluster).

        People name results after that number, or after a random one, to keep runs apart. Results can come from
        another account or machine, whose numbers we do not know, so a number whose files exist is passed over."""
        if dag.dag.is_queue:
            from dagman.loading.submit_queue import cluster_of

            number = cluster_of(str(dag.graph.sources[node]))
            return number, self.jobs(dag, node, number, now=now)
        number = ids.take()
        earlier: list[str] = []
        jobs = self.jobs(dag, node, number, now=now)
        for tries in range(_MOST_NUMBERS_TRIED):
            commands = jobs[0].commands
            if not (isinstance(commands, SubmitCommands) and commands.is_numbered):
                break
            taken = [path for path in results(jobs[0]) if os.path.lexists(path)]
            if not taken or taken == earlier:  # the same files under two numbers are not named after them
                break
            if tries and any(str(number) in path for path in taken):
                ids.skip_past(number + 2**tries)
            number, earlier = ids.take(), taken
            jobs = self.jobs(dag, node, number, now=now)
        return number, jobs

    def jobs(
        self, dag: DagState, node: int, cluster: int, trial: Mapping[str, str] = NOTHING, *, now: float = 0.0
    ) -> Sequence[Job]:
        """Raises `InvalidInput` if its file is missing or wrong."""
        attempt = dag.attempts.get(node)
        if attempt and attempt.cluster and attempt.cluster.submitted.cluster == cluster:
            return self.jobs_as_then(dag, node, RunNumbers.of(attempt.cluster, self._run_id), trial)
        return self.jobs_as_then(dag, node, self.numbers(dag, node, cluster, now), trial)

    def numbers(self, dag: DagState, node: int, cluster: int, now: float) -> RunNumbers:
        """Those of an attempt that is submitted now."""
        failed = dag.count(FAILED) if dag.failures else 0
        return RunNumbers(
            cluster, dag.retries_used.get(node, 0), dag.id, dag.status_code, failed, int(now), self._run_id
        )

    def jobs_as_then(
        self, dag: DagState, node: int, numbers: RunNumbers, trial: Mapping[str, str] = NOTHING
    ) -> Sequence[Job]:
        if not (trial or dag.edits):
            return self._jobs_with(dag, node, numbers, NOTHING)
        edits = {**dag.edits.get(node, NOTHING), **trial}
        of_node = {name: text for name, text in edits.items() if ":" not in name}
        jobs = self._jobs_with(dag, node, numbers, of_node)
        if len(of_node) == len(edits):
            return jobs
        from dagman.loading.process_edits import with_process_edits

        return with_process_edits(jobs, edits)

    def _jobs_with(
        self, dag: DagState, node: int, numbers: RunNumbers, edits: Mapping[str, str]
    ) -> Sequence[Job]:
        if dag.dag.is_queue:
            from dagman.loading.submit_queue import read_submission

            submission = read_submission(str(dag.graph.sources[node]))
            return self._by_rules(submission.jobs(edits), submission.file, edits)
        before, after = self.variables(dag, node)
        if edits:
            after = {**after, **edits}
        folder, source = node_folder(dag, node), dag.graph.sources[node]
        cluster, retry, dag_id, dag_status, failed_count, submitted_at, run_id = numbers
        macros = SubmitMacros(dag.graph, node, retry, dag_id, dag_status, failed_count)
        if dag.specs[node].kind is Kind.DATA:
            assert isinstance(source, str)
            builtin = {name: macros.value(name) or "" for name in ("job", "retry")}
            data = DataFile(os.path.join(folder, source), {**builtin, **before, **after})
            return [Job("", (), folder, universe="data", priority=dag.priority(node), data=data)]
        environment = self._loader.environments[dag.id]
        seed = f"{run_id}.{cluster}"
        if dag.dag.job_ids:
            cluster = dag.dag.lone_job_id(dag_id, node)[0]
        dag_files = self._dag_files.get(dag.id) or remember(self._dag_files, dag.id, self._files_of(dag))
        context = NodeContext(
            folder, cluster, before, after, macros.value, environment, seed, submitted_at, dag_files
        )
        jobs = self.files.describe(source, context)
        if not jobs:
            place = Place(source if isinstance(source, str) else source.file)
            raise InvalidInput(
                Problem("its queue line gives no job", place, "Use NOOP for a node that runs nothing.")
            )
        if len(jobs) > 1 and dag.settings.prohibit_multi_jobs:
            message = f"it gives {len(jobs)} jobs, and DAGMAN_PROHIBIT_MULTI_JOBS allows a node only one"
            raise InvalidInput(Problem(message, dag.graph.place(node), "Give each job a node of its own."))
        return self._by_rules(jobs, dag.graph.names[node], edits)

    def _by_rules(self, jobs: Sequence[Job], node: str, edits: Mapping[str, str]) -> Sequence[Job]:
        return self.rules.applied(jobs, node, edits) if "rules" in self._loader.site else jobs

    @property
    def rules(self) -> "Rules":
        """Those of dagman.toml as it was last read."""
        site = self._loader.site
        if not self._rules or self._rules[0] is not site:
            from dagman.loading.rules import Rules  # with the ClassAd language, which most runs never load

            self._rules = site, Rules(site, self._warn)
        return self._rules[1]

    def forget_dag_files(self) -> None:
        self._dag_files.clear()

    def script(self, run: ScriptRun, tag: str) -> Launch:
        dag, node = run.dag, run.node
        spec, folder = dag.specs[node], node_folder(dag, node)
        job = Job("", (), folder, self._loader.environments[dag.id], universe="script")
        # An edit of the DAG may have removed a script that is still running, and must be found by its tag.
        if script := spec.script(run.kind):
            job.executable = os.path.join(folder, script.program)
            job.arguments = script_arguments(dag, node, script)
            if script.debug_file:
                job.output, job.error = debug_captures(RunFolder(self._loader.files[0]), tag, script)
        return Launch(tag, job, dag.graph.names[node], spec.category, dag_id=dag.id, queued_at=run.began)

    def _files_of(self, dag: DagState) -> frozenset[str]:
        """The files that this DAG, and those around it, would be read from again after a restart."""
        run = RunFolder(self._loader.files[0])
        paths = {os.path.join(os.path.dirname(run.dag_file), FILE_NAME), run.journal}
        around: DagState | None = dag
        while around:
            paths |= own_files(around.dag)
            around = around.parent
        return frozenset(paths)

    def variables(self, dag: DagState, node: int) -> tuple[Mapping[str, str], Mapping[str, str]]:
        """Those that are set before its description is read, and those after."""
        before = {**dag.settings.inherited, **self._loader.options.job_commands}
        after = {"dag_node_name": dag.graph.names[node].replace("$", "$(DOLLAR)")}
        if priority := dag.priority(node):
            before["priority"] = str(priority)
        for name, value, append in dag.graph.variables(node):
            side = after if (dag.settings.append_vars if append is None else append) else before
            side[macro_key(name)] = value
        if dag.settings.suppress_job_logs:
            after["log"] = ""
        if dag.settings.record_retry:
            after["my.DAGManNodeRetry"] = str(dag.retries_used.get(node, 0))
        return before, after


def macro_key(name: str) -> str:
    """Macros ignore case, but an attribute keeps its spelling for the job ad."""
    key = name.lower()
    if key.startswith(("my.", "+")):
        return f"my.{name[1:] if key[0] == '+' else name[3:]}"
    return key


def debug_captures(folder: RunFolder, tag: str, script: Script) -> tuple[str | None, str | None]:
    """Where a script's output and error gather while it runs."""
    stem = os.path.join(folder.path, f"scripts.{os.geteuid()}", tag)
    with suppress(OSError):  # it is there, or the script's start will tell the cause
        os.mkdir(os.path.dirname(stem), 0o700)
    return (
        None if script.debug_streams == "STDERR" else f"{stem}.out",
        None if script.debug_streams == "STDOUT" else f"{stem}.err",
    )
