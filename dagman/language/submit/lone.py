"""A submit file as condor_submit reads it: every `queue` statement counts, and an empty list gives no job."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.job import Job
from dagman.language.submit import advice
from dagman.language.submit.context import NodeContext
from dagman.language.submit.macros.scope import MacroScope
from dagman.language.submit.parts.plan import JobRecipe
from dagman.language.submit.queue.items import Items, queued_items
from dagman.language.submit.reading import DefinitionsAtQueue, FilesAndPrograms
from dagman.language.submit.syntax import Assignment, Description, Directive, QueueStatement, Statement


class QueuedJobs(NamedTuple):
    """What one `queue` statement asks for. Its includes, conditions and lists are settled, and its macros are not."""

    assignments: Sequence[Assignment]  # one for each name
    items: Items
    place: Place

    @property
    def size(self) -> int:
        return len(self.items.rows) * self.items.repeats


Clusters = list[list[QueuedJobs]]


def read_clusters(
    description: Description,
    source: str,
    context: NodeContext,
    warn: Callable[[Problem], None],
    *,
    first: Sequence[Statement] = (),
    before_queue: Sequence[Statement] = (),
    queue: QueueStatement | None = None,
    run_programs: bool = True,
) -> Clusters:
    """`first`, `before_queue` and `queue` are from the command line: name=value, -append and -queue.
    As under HTCondor, another executable begins another cluster, and a file with no `queue` has one job."""
    own = [each for each in description.statements if isinstance(each, QueueStatement)]
    if own and queue:
        hint = "Leave out one of the two."
        raise InvalidInput(Problem("-queue conflicts with this queue statement", own[0].place, hint))
    last = [] if own else [queue or QueueStatement("", Place(description.file))]
    statements = [*first, *description.statements, *last]
    reader = _EveryQueue(statements, before_queue, description, source, context, warn, run_programs)
    clusters: Clusters = []
    executable = None
    for queued in reader.queued:
        its_executable = next((text for name, text, _ in queued.assignments if name == "executable"), "")
        if its_executable != executable:
            clusters.append([])
        executable = its_executable
        clusters[-1].append(queued)
    return clusters


def jobs_of(cluster: Iterable[QueuedJobs], source: str, context: NodeContext) -> list[Job]:
    """It reads no file and runs no program, so it gives the same jobs at any time."""
    jobs: list[Job] = []
    external = FilesAndPrograms(lambda _: None, run_programs=False)
    for assignments, items, place in cluster:
        description = _description_of([*assignments, QueueStatement("", place)], place.file)
        recipe = JobRecipe(
            DefinitionsAtQueue(description, source, context, external), context, None, is_file=True
        )
        jobs += recipe.jobs(items, context, first_process=len(jobs))
    return jobs


def _description_of(statements: Iterable[Statement], file: str) -> Description:
    description = Description("", file)
    description.statements = list(statements)
    return description


class _EveryQueue(DefinitionsAtQueue):
    """Each `queue` is handed to the reading as a directive, which takes note and lets it go on."""

    def __init__(
        self,
        statements: Sequence[Statement],
        before_queue: Sequence[Statement],
        original: Description,
        source: str,
        context: NodeContext,
        warn: Callable[[Problem], None],
        run_programs: bool,
    ) -> None:
        self.queued: list[QueuedJobs] = []
        self._queues: dict[Place, QueueStatement] = {}
        self._warn = warn
        description = _description_of(self._with_directives(statements, before_queue), original.file)
        description.mentions = original.mentions
        super().__init__(description, source, context, FilesAndPrograms(warn, run_programs))
        for problem in advice.warnings(self, context):
            warn(problem)

    def _with_directives(
        self, statements: Iterable[Statement], before_queue: Sequence[Statement]
    ) -> Iterator[Statement]:
        for statement in statements:
            if isinstance(statement, QueueStatement):
                self._queues[statement.place] = statement
                yield from before_queue
                yield Directive("queue", "", statement.place)
            else:
                yield statement

    def _direct(self, statement: Directive, files: list[Description]) -> None:
        if statement.keyword != "queue":
            super()._direct(statement, files)
            return
        external, warnings = self._external, list[Problem]()
        external.warn, external.found_no_items = warnings.append, False
        scope = MacroScope(self.table, self.source, self._scope.context)
        items = queued_items(self._queues[statement.place], scope, external)
        external.warn = self._warn
        if not external.found_no_items:
            for problem in warnings:
                self._warn(problem)
            assignments = [Assignment(each.name, each.text or "", each.place) for each in self.table.values()]
            self.queued.append(QueuedJobs(assignments, items, statement.place))
