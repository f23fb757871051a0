"""The table of names that a description and its node define, before anything is expanded."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from dagman.common.problems import Place
from dagman.language.submit.macros.templates import Template


class DefinedBy(Enum):
    BEFORE = "before"
    FILE = "file"
    AFTER = "after"
    QUEUE = "queue"
    RULE = "rule"  # of dagman.toml


@dataclass(slots=True, eq=False)
class Definition:
    """One name. Only a file's own text is held here, so that many nodes can share a table."""

    name: str  # in lower case, or `my.Name`
    origin: DefinedBy
    place: Place
    hidden: "Definition | None"  # of an earlier origin: what this one's own name means inside it
    text: str | None = None
    template: Template | None = None


Table = dict[str, Definition]  # by lower-case name


def declare(table: Table, names: Iterable[str], origin: DefinedBy, place: Place) -> None:
    """Add names whose text comes with each job."""
    for name in names:
        table[name.lower()] = Definition(name, origin, place, table.get(name.lower()))
