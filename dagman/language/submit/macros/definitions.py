"""The table of names that a description and its node define, before anything is expanded."""

from collections.abc import Iterable
from enum import Enum

from dagman.common.problems import Place
from dagman.language.submit.macros.templates import Template


class DefinedBy(Enum):
    BEFORE = "before"
    FILE = "file"
    AFTER = "after"
    QUEUE = "queue"


class Definition:
    """One name. Only a file's own text is held here, so that many nodes can share a table."""

    __slots__ = ("hidden", "name", "origin", "place", "template", "text")

    def __init__(
        self, name: str, origin: DefinedBy, place: Place, hidden: "Definition | None", text: str | None = None
    ) -> None:
        self.name = name  # in lower case, or `my.Name`
        self.origin = origin
        self.place = place
        self.hidden = hidden  # of an earlier origin: what this one's own name means inside it
        self.text = text
        self.template: Template | None = None


Table = dict[str, Definition]  # by lower-case name


def declare(table: Table, names: Iterable[str], origin: DefinedBy, place: Place) -> None:
    """Add names whose text comes with each job."""
    for name in names:
        table[name.lower()] = Definition(name, origin, place, table.get(name.lower()))
