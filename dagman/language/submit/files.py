"""The package's entry point: the jobs of a node, from its description."""

from collections.abc import Callable, Hashable, Sequence

from dagman.common.problems import InvalidInput, Problem
from dagman.graph.spec import Inline
from dagman.job import Job
from dagman.language.submit import advice
from dagman.language.submit.cache import remember
from dagman.language.submit.context import NodeContext
from dagman.language.submit.macros.scope import MacroScope
from dagman.language.submit.parts.draft import TransferMode
from dagman.language.submit.parts.plan import JobRecipe
from dagman.language.submit.reading import DefinitionsAtQueue, FilesAndPrograms

_MOST_WARNINGS = 200


class SubmitFiles:
    """Describes nodes, and keeps what they have in common.

    `transfer` decides on a sandbox for the descriptions that say neither YES nor NO. `warn` hears each
    message once. Without `run_programs`, a description that needs a program's output may give no jobs.
    """

    def __init__(
        self, *, transfer: TransferMode = None, warn: Callable[[Problem], None], run_programs: bool = True
    ) -> None:
        self._transfer = transfer
        self._warn = warn
        self._warned: set[str] = set()
        self._external = FilesAndPrograms(self._warn_once, run_programs)
        self._plans: dict[Hashable, JobRecipe] = {}

    def describe(self, source: str | Inline, context: NodeContext) -> Sequence[Job]:
        """One job for each process. A file's name is absolute, or relative to the node's folder."""
        external = self._external
        external.skipped_a_program = external.found_no_items = False
        try:
            plan = self._plan(source, context)
            if plan.queue is None:
                return [plan.job(context)]
            from dagman.language.submit.queue.items import queued_items  # with the readers of tables

            scope = MacroScope(plan.form.table, plan.form.source, context)
            return plan.jobs(queued_items(plan.queue, scope, external), context)
        except InvalidInput:
            if external.skipped_a_program:  # whose output may supply what is missing
                return []
            raise

    def is_plain(self, source: str | Inline, context: NodeContext) -> bool:
        """Whether it gives one job, by the same lines whatever the values of the node's variables."""
        sources = self._external.sources
        description = (
            sources.load(source, context.folder) if isinstance(source, str) else sources.parse(source)
        )
        return description.is_straight and self._plan(source, context).queue is None

    @property
    def skipped_a_program(self) -> bool:
        """Whether the latest description lacked a program's output, so that its jobs are not the real ones."""
        return self._external.skipped_a_program

    @property
    def found_no_items(self) -> bool:
        """Whether the list of the latest description's `queue` was empty."""
        return self._external.found_no_items

    def _plan(self, source: str | Inline, context: NodeContext) -> JobRecipe:
        sources = self._external.sources
        if isinstance(source, str):
            name, description = source, sources.load(source, context.folder)
        else:
            name, description = source.file, sources.parse(source)
        key: tuple[Hashable, ...]
        key = (description, context.folder, id(context.environment), *context.before, None, *context.after)
        reading = None
        if not description.is_straight:
            reading = DefinitionsAtQueue(description, name, context, self._external)
            key += (None, *reading.path)
        if plan := self._plans.get(key):
            return plan
        reading = reading or DefinitionsAtQueue(description, name, context, self._external)
        for problem in advice.warnings(reading, context):
            self._warn_once(problem)
        return remember(
            self._plans, key, JobRecipe(reading, context, self._transfer, is_file=isinstance(source, str))
        )

    def _warn_once(self, problem: Problem) -> None:
        if problem.message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(problem.message)
            self._warn(problem)
