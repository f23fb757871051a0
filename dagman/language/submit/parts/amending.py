"""Making a job anew with further commands, which beat those of its description and its node."""

from collections.abc import Iterable
from typing import NamedTuple

from dagman.common.problems import Place
from dagman.job import Job
from dagman.language.submit.cache import remember
from dagman.language.submit.catalogue import ALIASES
from dagman.language.submit.macros.definitions import DefinedBy, Definition
from dagman.language.submit.parts.draft import Draft, Form, SubmitCommands
from dagman.language.submit.parts.plan import Assembler

# What would still decide after these commands were set, and are no plain spelling of them.
_OVERRIDING = {
    "arguments": ("my.arguments", "arguments2"),
    "environment": ("my.environment", "environment2"),
    "container_image": ("my.singularityimage",),
}


class Amendment(NamedTuple):
    label: str  # what `amendments_in` tells of it
    place: Place
    # Names in lower case, or `my.Name`, with texts that may hold macros.
    commands: tuple[tuple[str, str], ...]


def command_of(name: str) -> str:
    """The same lower-case name for all the spellings of one command."""
    name = name.lower()
    return ALIASES.get(name, (name,))[0]


def spellings_of(name: str) -> list[str]:
    """All the lower-case names by which a description can state what this one does."""
    command = command_of(name)
    plain = [spelling for spelling, (meant, _) in ALIASES.items() if meant == command] or [command]
    attributes = [f"my.{spelling}" for spelling in plain if spelling == command.replace("_", "")]
    return [*dict.fromkeys([*plain, *attributes, *_OVERRIDING.get(command, ())])]


def amendments_in(jobs: Iterable[Job]) -> tuple[str, ...]:
    """The labels of those that any of the jobs was made with."""
    forms = dict.fromkeys(job.commands.draft.form for job in jobs if isinstance(job.commands, SubmitCommands))
    return tuple(dict.fromkeys(label for form in forms for label in form.amendments))


class Amender:
    """Jobs that shared their parts before an amendment share them after it."""

    def __init__(self) -> None:
        self._assemblers: dict[tuple[Form, Amendment], Assembler] = {}

    def amended(self, job: Job, amendment: Amendment) -> Job:
        assert isinstance(job.commands, SubmitCommands)
        old = job.commands.draft
        key = old.form, amendment
        assembler = self._assemblers.get(key) or remember(self._assemblers, key, Assembler(_form(*key)))
        draft = Draft(assembler.form, old.context)
        draft.submitted_at, draft.item = old.submitted_at, old.item
        draft.process, draft.row, draft.step = old.process, old.row, old.step
        return assembler.job(draft)


def _form(old: Form, amendment: Amendment) -> Form:
    table = dict(old.table)
    for name, text in amendment.commands:
        hidden = old.commands.get(command_of(name)) or table.get(name.lower())
        for spelling in spellings_of(name):
            if spelling.startswith("my.") or command_of(spelling) != command_of(name):  # not a macro, then
                table.pop(spelling, None)
        table[name.lower()] = Definition(name, DefinedBy.RULE, amendment.place, hidden, text)
    form = Form(table, old.file, old.source, old.transfer_mode, old.own_files)
    form.amendments = (*old.amendments, amendment.label)
    return form
