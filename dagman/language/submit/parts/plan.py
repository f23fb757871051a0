"""Assembles jobs. The first shows which parts can differ, and later ones build only those."""

import os
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.job import Job
from dagman.language.submit import limits
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.clashes import clash_between, clashes
from dagman.language.submit.context import NodeContext
from dagman.language.submit.macros.definitions import DefinedBy, declare
from dagman.language.submit.parts import attributes, policy, program, sites, tracking, transfer
from dagman.language.submit.parts.draft import Draft, Form, SubmitCommands, TransferMode
from dagman.language.submit.reading import DefinitionsAtQueue

if TYPE_CHECKING:
    from dagman.language.submit.queue.items import Items

PARTS: dict[str, Callable[[Draft], Any]] = {
    "executable": program.executable,
    "arguments": program.arguments,
    "folder": program.folder,
    "environment": program.environment,
    **{name: program.stream(name) for name in ("input", "log")},
    **{name: transfer.written_stream(name) for name in ("output", "error")},
    "universe": program.universe,
    "priority": program.priority,
    "container": program.container,
    "backend": program.backend,
    "transfer": transfer.transfer,
    "attributes": attributes.attributes,
    "resources": policy.resources,
    "policy": policy.policy,
    "supervision": policy.supervision,
    "cluster_limits": policy.cluster_limits,
    "tracking": tracking.tracking,
    "stated_seconds": sites.stated_seconds,
    "needs_htcondor": sites.needs_htcondor,
}
_FILE_PARTS = ("executable", "folder", "input", "log", "output", "error", "container", "transfer")
_SAMPLE_CHARACTERS = 2 * limits.MACRO_CHARACTERS  # enough to foresee what the rest of a queue will cost
_POSITIONS = {field.name: position for position, field in enumerate(fields(Job))}
_DEFAULTS = [
    field.default_factory() if callable(field.default_factory) else field.default for field in fields(Job)
]


class JobRecipe:
    """How to make the jobs of all the nodes that read a description alike and set the same names."""

    def __init__(
        self, reading: DefinitionsAtQueue, context: NodeContext, mode: TransferMode, *, is_file: bool
    ) -> None:
        paths = [os.path.join(context.folder, reading.source)] * is_file + reading.included_files
        self.form = Form(
            reading.table, reading.file, reading.source, mode, frozenset(map(os.path.normpath, paths))
        )
        queue = reading.queue
        self.queue = queue if queue and queue.text not in ("", "1") else None  # None: just one job
        self._queue_place = queue.place if queue else Place(reading.file)
        self._environment = context.environment  # plans are found by its id, which must stay taken
        self._assembler = Assembler(self.form)
        self._with_items: tuple[tuple[tuple[str, ...], str], Assembler] = (((), ""), self._assembler)

    def job(self, context: NodeContext) -> Job:
        return self._assembler.job(Draft(self.form, context))

    def jobs(self, items: "Items", context: NodeContext, first_process: int = 0) -> list[Job]:
        assembler = self._assembler_for(items.names, items.path)
        jobs: list[Job] = []
        effort, count = 0, len(items.rows) * items.repeats
        for index, row in items.rows:
            variables = items.variables(row)
            for step in range(items.repeats):
                draft = Draft(assembler.form, context)
                draft.process = first_process + len(jobs)
                draft.row, draft.step, draft.item = index, step, variables
                try:
                    jobs.append(assembler.job(draft))
                except InvalidInput as error:
                    if not row.line:
                        raise
                    where = f", for the row at {items.file}:{row.line}"
                    problems = (each._replace(message=each.message + where) for each in error.problems)
                    raise InvalidInput(*problems) from None
                effort += draft.effort
                if effort > _SAMPLE_CHARACTERS and effort * count > limits.NODE_CHARACTERS * len(jobs):
                    message = (
                        f"the macros of these jobs come to more than {limits.NODE_CHARACTERS:,} characters"
                    )
                    raise BadValue(message, "Put long lists in files.").at(self._queue_place)
        if len(jobs) > 1 and assembler.files_vary and (clash := clash_between(jobs)):
            raise draft.fault(*clash)
        return jobs

    def _assembler_for(self, names: tuple[str, ...], rows_file: str) -> "Assembler":
        """The variables of `queue` may be commands, so they make a form of their own."""
        if (names, rows_file) != self._with_items[0]:
            form, table = self.form, dict(self.form.table)
            declare(table, names, DefinedBy.QUEUE, self._queue_place)
            own_files = form.own_files | {os.path.normpath(rows_file)} if rows_file else form.own_files
            form = Form(table, form.file, form.source, form.transfer_mode, own_files)
            self._with_items = ((names, rows_file), Assembler(form))
        return self._with_items[1]


class Assembler:
    def __init__(self, form: Form) -> None:
        self.form = form
        self._shared: list[Any] = []  # the fields of a job, of which the constant ones are right for all
        self._varying: list[tuple[int, Callable[[Draft], Any]]] = []
        self._needs_match = False
        self._workflow_files: frozenset[str] | None = None
        self._must_check_files = True  # until a job has passed, and then if its files differ from job to job

    @property
    def files_vary(self) -> bool:
        return any(PARTS[name] not in self.form.constants for name in _FILE_PARTS)

    def job(self, draft: Draft) -> Job:
        if self._shared:
            values = self._shared.copy()
            for position, build in self._varying:
                values[position] = build(draft)
        else:
            values = self._learn(draft)
        job = Job(*values)
        job.needs_match = self._needs_match or draft.needs_match
        job.commands = SubmitCommands(draft)
        if self._must_check_files:
            self._check_files(job, draft)
        return job

    def _check_files(self, job: Job, draft: Draft) -> None:
        is_first = self._workflow_files is None
        workflow_files = self._workflow_files or self.form.own_files | draft.context.dag_files
        for clash in clashes(job, workflow_files, follow_links=is_first):
            raise draft.fault(*clash)
        if is_first:
            self._workflow_files = workflow_files
            self._must_check_files = self.files_vary

    def _learn(self, draft: Draft) -> list[Any]:
        values = _DEFAULTS.copy()
        problems: dict[Problem, None] = {}
        for name, build in PARTS.items():
            try:
                values[_POSITIONS[name]] = draft.part(build)
            except InvalidInput as error:
                problems |= dict.fromkeys(error.problems)
        if problems:
            raise InvalidInput(*sorted(problems, key=lambda problem: problem.place or ()))
        constants = self.form.constants
        self._varying = [(_POSITIONS[name], build) for name, build in PARTS.items() if build not in constants]
        self._needs_match = any(constants[build][1] for build in PARTS.values() if build in constants)
        self._shared = values
        return values
