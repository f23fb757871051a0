"""A job in the making: its commands, and the parts that are built from them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.catalogue import ALIASES, treatment
from dagman.language.submit.context import NodeContext
from dagman.language.submit.macros.definitions import DefinedBy, Definition, Table
from dagman.language.submit.macros.scope import MacroScope
from dagman.language.submit.syntax import BLANKS, mentioned_names

T = TypeVar("T")
TransferMode = Literal["always", "if-needed"] | None
# How the attributes begin by which sites place and account for jobs, and the one by which DAGMan counts retries.
_PLACING_ATTRIBUTES = (
    "request",
    "want",
    "desired",
    "maxruntime",
    "maxwall",
    "jobflavour",
    "project",
    "dagmannode",
)


class Form:
    """What the jobs of one table, folder and environment share."""

    def __init__(
        self, table: Table, file: str, source: str, transfer_mode: TransferMode, own_files: frozenset[str]
    ) -> None:
        self.own_files = own_files  # the submit file and those that it includes, by their normal paths
        self.table = table
        self.file = file
        self.source = source
        self.transfer_mode = transfer_mode
        self.commands = _commands(table)
        self.amendments: tuple[str, ...] = ()  # see `amending`
        # The parts that read nothing of a particular job, each with whether it waits for a match.
        self.constants: dict[Callable[[Draft], Any], tuple[Any, bool]] = {}


def _commands(table: Table) -> dict[str, Definition]:
    """The winning spelling of each command."""
    spelled = [(_strength(name, table), -ALIASES[name][1], name) for name in table if name in ALIASES]
    return {ALIASES[name][0]: table[name] for *_, name in sorted(spelled)}


def _strength(name: str, table: Table) -> int:
    """What a node sets last beats any spelling in the file, unless it fills in a macro: `arguments = -v $(args)`."""
    origin = table[name].origin
    if origin is DefinedBy.AFTER:
        is_other_spelling = ALIASES[name][1] > 0
        return 0 if is_other_spelling and name in macros_read_in(table) else 1
    return 2 if origin is DefinedBy.RULE else 0


def macros_read_in(table: Table) -> set[str]:
    return mentioned_names(" ".join(definition.text or "" for definition in table.values()))


class Draft(MacroScope):
    __slots__ = ("form", "needs_match")

    def __init__(self, form: Form, context: NodeContext) -> None:
        MacroScope.__init__(self, form.table, form.source, context)
        self.form = form
        self.needs_match = False

    def part(self, build: Callable[["Draft"], T]) -> T:
        """Build a part of the job, or take it from an earlier job if it cannot differ."""
        value: T
        if known := self.form.constants.get(build):
            value, needs_match = known
            self.needs_match |= needs_match
            return value
        varied, needed_match = self.varies, self.needs_match
        self.varies = self.needs_match = False
        value = build(self)
        if not self.varies:
            self.form.constants[build] = (value, self.needs_match)
        self.varies |= varied
        self.needs_match |= needed_match
        return value

    def text(self, command: str) -> str:
        """The value of a command; empty if it is not given."""
        definition = self.form.commands.get(command)
        return self.text_of(definition) if definition else ""

    def text_of(self, definition: Definition) -> str:
        text = self.value(definition).strip(BLANKS)
        if "$$(" in text:
            self.needs_match = True
        return text

    def read(self, command: str, convert: Callable[[str], T]) -> T | None:
        """The converted value of a command, or None if it is empty or not given."""
        definition = self.form.commands.get(command)
        return self.read_from(definition, convert) if definition else None

    def read_from(self, definition: Definition, convert: Callable[[str], T]) -> T | None:
        text = self.text_of(definition)
        try:
            return convert(text) if text else None
        except BadValue as error:
            raise self.refusal(definition, error.about(definition.name)) from None

    def fault(self, command: str, message: str, hint: str) -> InvalidInput:
        if definition := self.form.commands.get(command):
            return self.refusal(definition, BadValue(message, hint))
        return InvalidInput(Problem(message, Place(self.form.file), hint))


class SubmitCommands(Mapping[str, str]):
    """`Job.commands`. Names are in lower case, or `my.Name`, and are looked up in any case.

    Of the spellings of one command, the one that counts comes last. Values are expanded when asked for, but only
    from what was fixed when the job was made, so any thread gets the same ones at any time."""

    __slots__ = ("draft",)

    def __init__(self, draft: Draft) -> None:
        self.draft = draft

    def __getitem__(self, name: str) -> str:
        definition = self.draft.table[name.lower()]
        if definition.text is not None and "$" not in definition.text:
            return definition.text.strip(BLANKS)
        try:
            return self.draft.copy().value(definition).strip(BLANKS)
        except InvalidInput:
            if treatment(name.lower()):
                raise
            return self.draft.raw(definition)  # a macro that nothing uses may hold anything

    @property
    def files(self) -> frozenset[str]:
        """The paths of the submit file, of those that it includes, and of its list of items."""
        return self.draft.form.own_files

    @property
    def is_numbered(self) -> bool:
        """Whether another $(Cluster) may have made another job."""
        return self.draft.is_numbered

    def attributes_from_variables(self) -> list[tuple[str, str]]:
        """The job's own attributes that a node's variables give or fill in, apart from those that ask for resources."""
        return [
            (name, self[name])
            for name, definition in self.draft.table.items()
            if name.startswith("my.") and (definition.text is None or "$(" in definition.text)
            if not (treatment(name) or treatment(name[3:]) or name[3:].startswith(_PLACING_ATTRIBUTES))
        ]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.lower() in self.draft.table

    def __iter__(self) -> Iterator[str]:
        table = self.draft.table
        winners = [definition.name for definition in self.draft.form.commands.values()]
        return iter([each.name for each in table.values() if each.name not in winners] + winners)

    def __len__(self) -> int:
        return len(self.draft.table)
