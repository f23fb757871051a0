"""Assembles jobs. The first shows which parts can differ, and later ones build only those."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from dagman.job import Job
from dagman.language.submit import attributes, limits, policy, program, transfer
from dagman.language.submit.context import NodeContext
from dagman.language.submit.definitions import Origin, declare
from dagman.language.submit.draft import Draft, Form, Lines, TransferMode
from dagman.language.submit.items import Items
from dagman.language.submit.reading import Reading
from dagman.language.submit.templates import BadValue
from dagman.problems import InvalidInput, Place, Problem

_PARTS: dict[str, Callable[[Draft], Any]] = {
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
}
_SAMPLE_CHARACTERS = 2 * limits.MACRO_CHARACTERS  # enough to foresee what the rest of a queue will cost
_POSITIONS = {field.name: position for position, field in enumerate(fields(Job))}
_DEFAULTS = [
    field.default_factory() if callable(field.default_factory) else field.default for field in fields(Job)
]


class Plan:
    """How to make the jobs of all the nodes that read a description alike and set the same names."""

    def __init__(self, reading: Reading, context: NodeContext, mode: TransferMode) -> None:
        self.form = Form(reading.table, reading.file, reading.source, mode)
        queue = reading.queue
        self.queue = queue if queue and queue.text not in ("", "1") else None  # None: just one job
        self._environment = context.environment  # plans are found by its id, which must stay taken
        self._assembler = Assembler(self.form)
        self._with_items: tuple[tuple[str, ...], Assembler] = ((), self._assembler)

    def job(self, context: NodeContext) -> Job:
        return self._assembler.job(Draft(self.form, context))

    def jobs(self, items: Items, context: NodeContext) -> list[Job]:
        assembler = self._assembler_for(items.names)
        jobs: list[Job] = []
        effort, count = 0, len(items.rows) * items.repeats
        for row, text in items.rows:
            variables = items.variables(text)
            for step in range(items.repeats):
                draft = Draft(assembler.form, context)
                draft.process, draft.row, draft.step, draft.item = len(jobs), row, step, variables
                jobs.append(assembler.job(draft))
                effort += draft.effort
                if effort > _SAMPLE_CHARACTERS and effort * count > limits.NODE_CHARACTERS * len(jobs):
                    message = (
                        f"the macros of these jobs come to more than {limits.NODE_CHARACTERS:,} characters"
                    )
                    raise BadValue(message, "Put long lists in files.").at(self._queue_place())
        return jobs

    def _queue_place(self) -> Place:
        assert self.queue
        return self.queue.place

    def _assembler_for(self, names: tuple[str, ...]) -> "Assembler":
        """The variables of `queue` may be commands, so they make a form of their own."""
        if names != self._with_items[0]:
            form, table = self.form, dict(self.form.table)
            declare(table, names, Origin.QUEUE, self._queue_place())
            self._with_items = (names, Assembler(Form(table, form.file, form.source, form.transfer_mode)))
        return self._with_items[1]


class Assembler:
    def __init__(self, form: Form) -> None:
        self.form = form
        self._shared: list[Any] = []  # the fields of a job, of which the constant ones are right for all
        self._varying: list[tuple[int, Callable[[Draft], Any]]] = []
        self._needs_match = False

    def job(self, draft: Draft) -> Job:
        if self._shared:
            values = self._shared.copy()
            for position, build in self._varying:
                values[position] = build(draft)
        else:
            values = self._learn(draft)
        job = Job(*values)
        job.needs_match = self._needs_match or draft.needs_match
        job.commands = Lines(draft)
        return job

    def _learn(self, draft: Draft) -> list[Any]:
        values = _DEFAULTS.copy()
        problems: dict[Problem, None] = {}
        for name, build in _PARTS.items():
            try:
                values[_POSITIONS[name]] = draft.part(build)
            except InvalidInput as error:
                problems |= dict.fromkeys(error.problems)
        if problems:
            raise InvalidInput(*sorted(problems, key=lambda problem: problem.place or ()))
        constants = self.form.constants
        self._varying = [
            (_POSITIONS[name], build) for name, build in _PARTS.items() if build not in constants
        ]
        self._needs_match = any(constants[build][1] for build in _PARTS.values() if build in constants)
        self._shared = values
        return values
