"""Single parts of the jobs of many nodes, for listings. To make each whole job would take several times as long."""

from collections.abc import Hashable

from dagman.engine.macros import SubmitMacros
from dagman.engine.state.dag import DagState
from dagman.language.submit import NodeContext
from dagman.language.submit.cache import remember
from dagman.language.submit.parts.draft import Draft, SubmitCommands
from dagman.loading.jobs import Describer, RunNumbers


class NodeDrafts:
    """Of the nodes that set the same names for one description, the first is described whole, and lends its form
    to the others. So it does not see a file change, and is for one listing of a DAG that no rule applies to."""

    def __init__(self, describer: Describer, dag: DagState, run_id: str) -> None:
        self._describer, self._dag, self._run_id = describer, dag, run_id
        self._firsts: dict[Hashable, Draft | None] = {}

    def draft(self, node: int, cluster: int, retry: int, submitted_at: int) -> Draft | None:
        """None if only `Describer` can tell. Raises `InvalidInput` as that does."""
        dag = self._dag
        before, after = self._describer.variables(dag, node)
        key = (dag.graph.sources[node], dag.specs[node].folder, *before, None, *after)
        if (first := self._firsts.get(key)) is None:
            if key not in self._firsts:
                numbers = RunNumbers(cluster, retry, dag.id, 0, 0, submitted_at, self._run_id)
                remember(self._firsts, key, self._first(node, numbers))
            return self._firsts[key]
        seed, like = f"{self._run_id}.{cluster}", first.context
        if dag.dag.job_ids:
            cluster = dag.dag.lone_job_id(dag.id, node)[0]

        def builtin(name: str) -> str | None:
            return SubmitMacros(dag.graph, node, retry, dag.id, 0, 0).value(name)

        fields = (
            like.folder,
            cluster,
            before,
            after,
            builtin,
            like.environment,
            seed,
            submitted_at,
            like.dag_files,
        )
        return Draft(first.form, NodeContext._make(fields))

    def _first(self, node: int, numbers: RunNumbers) -> Draft | None:
        commands = self._describer.jobs_as_then(self._dag, node, numbers)[0].commands
        if not isinstance(commands, SubmitCommands):
            return None
        is_plain = self._describer.files.is_plain(self._dag.graph.sources[node], commands.draft.context)
        return commands.draft if is_plain else None
