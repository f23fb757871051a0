"""Macro expansion for one job."""

import time
from collections.abc import Mapping

from dagman.common.problems import InvalidInput, Place
from dagman.job import NOTHING
from dagman.language.submit import limits
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.context import NodeContext
from dagman.language.submit.macros.definitions import DefinedBy, Definition, Table
from dagman.language.submit.macros.predefined import CLUSTER_MACROS, PREDEFINED
from dagman.language.submit.macros.templates import (
    MacroCall,
    Reference,
    RunawayExpansion,
    Template,
    compile_template,
    name_before_default,
    reference,
    too_deep,
    too_long,
)
from dagman.language.submit.syntax import is_quoted

_BEFORE, _AFTER = DefinedBy.BEFORE, DefinedBy.AFTER  # looking a member up costs as much as a short macro
_STEP_CHARACTERS = 50


class MacroScope:
    """The macros of one job. `varies` is raised by reading anything that another job may see differently."""

    __slots__ = (
        "_characters",
        "_depth",
        "_open",
        "_steps",
        "context",
        "draws",
        "effort",
        "is_numbered",
        "item",
        "process",
        "row",
        "source",
        "step",
        "submitted_at",
        "table",
        "varies",
    )

    def __init__(self, table: Table, source: str, context: NodeContext) -> None:
        self.table = table
        self.source = source  # the file, as the node names it
        self.context = context
        self.submitted_at = context.submitted_at or time.time()
        self.process = self.row = self.step = 0
        self.item: Mapping[str, str] = NOTHING  # the variables of `queue`
        self.varies = False
        self.is_numbered = False  # whether it has read $(Cluster), or drawn a number that follows from it
        self.effort = 0  # what expanding has cost so far, in characters

    def copy(self) -> "MacroScope":
        """For the same job, but with an expansion of its own, so that threads need not take turns."""
        other = MacroScope(self.table, self.source, self.context)
        other.submitted_at, other.item = self.submitted_at, self.item
        other.process, other.row, other.step = self.process, self.row, self.step
        return other

    def value(self, definition: Definition) -> str:
        """The expanded text of a definition."""
        text = definition.text
        if text is None:
            text = self.raw(definition)
        if "$" not in text:
            return text
        self._open = [definition]
        self._characters = self._steps = self._depth = self.draws = 0
        try:
            text = self._render(definition.template or _template(definition, text))
        except BadValue as error:
            raise self.refusal(self._open[-1], error) from None
        self.effort += self._characters + self._steps * _STEP_CHARACTERS
        return text

    def expand(self, text: str, place: Place) -> str:
        """Expand a text that defines nothing, such as a condition."""
        return self.value(Definition("", DefinedBy.FILE, place, None, text))

    def raw(self, definition: Definition) -> str:
        if definition.text is not None:
            return definition.text
        self.varies = True
        origin, context = definition.origin, self.context
        source = context.before if origin is _BEFORE else context.after if origin is _AFTER else self.item
        return source[definition.name]

    def refusal(self, definition: Definition, error: BadValue) -> InvalidInput:
        error = error.expanded_from(definition.text if is_quoted(definition.name) else None)
        if definition.origin in (_BEFORE, _AFTER):
            error = BadValue(f"{error.message} (the node sets {definition.name}, as with VARS)", error.hint)
        return error.at(definition.place)

    def is_defined(self, name: str) -> bool:
        definition = self.table.get(name)
        return bool(self.raw(definition) if definition else self._automatic(name))

    def is_automatic(self, name: str) -> bool:
        return self._automatic(name) is not None

    def macro(self, name: str) -> str | None:
        """The value of a lower-case name, or None if it has no text. For use inside an expansion."""
        definition = self.table.get(name)
        if definition in self._open:
            # A definition's own name means what it replaced. Any longer way back to it is a circle.
            if self._open[-1].name.lower() != name:
                circle = [one.name for one in self._open[self._open.index(definition) :]]
                hint = "Give one of them a value that does not use the others."
                raise RunawayExpansion(
                    f"macros are defined in a circle: {' -> '.join([*circle, name])}", hint
                )
            definition = self._open[-1].hidden
        if definition is None:
            return self._automatic(name) or None
        text = self.raw(definition)
        if "$" not in text:
            return text or None
        self._open.append(definition)
        text = self._render(definition.template or _template(definition, text))
        self._open.pop()
        return text

    def random_seed(self) -> str:
        """Differs for each draw, and is the same whenever this job's value is expanded again."""
        self.varies = self.is_numbered = True
        self.draws += 1
        return f"{self.context.seed} {self.context.cluster}.{self.process} {self._open[0].name} {self.draws}"

    def _automatic(self, name: str) -> str | None:
        self.is_numbered |= name in CLUSTER_MACROS
        predefined = PREDEFINED.get(name)
        text = predefined(self) if predefined else self.context.builtin(name)
        self.varies |= predefined is not None or text is not None
        return text

    def _render(self, template: Template) -> str:
        self._depth += 1
        if self._depth > limits.MACRO_DEPTH:
            raise too_deep()
        pieces = []
        for piece in template:
            if isinstance(piece, str):
                text = piece
            else:
                text = self._follow(piece) if isinstance(piece, Reference) else self._call(piece)
                self._steps += 1
            self._characters += len(text)
            if self._characters > limits.MACRO_CHARACTERS or self._steps > limits.MACRO_STEPS:
                raise too_long()
            pieces.append(text)
        self._depth -= 1
        return "".join(pieces)

    def _follow(self, target: Reference) -> str:
        text = self.macro(target.name)
        return target.default if text is None else text

    def _call(self, call: MacroCall) -> str:
        if call.function:
            from dagman.language.submit.macros import functions

            return functions.call(call.function, self._render(call.inside), self)
        if name := name_before_default(call.inside):
            text = self.macro(name)
            return self._render(call.inside).partition(":")[2] if text is None else text
        inside = self._render(call.inside)
        target = reference(inside)
        return self._follow(target) if target else f"$({inside})"


def _template(definition: Definition, text: str) -> Template:
    template = compile_template(text)
    if definition.text is not None:
        definition.template = template
    return template
