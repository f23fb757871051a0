"""The commands that set something on a node, or on ALL_NODES."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from dagman.graph.spec import Role, Script, Tolerance, category_named
from dagman.language.dag.words import DagLine


class SpecChange(NamedTuple):
    """Fields of a `NodeSpec`. A later change with the same first field replaces an earlier one."""

    target: str
    fields: tuple[tuple[str, Any], ...]


_NOT_FOR = {
    "RETRY": (Role.FINAL, Role.SERVICE, Role.PROVISIONER),
    "ABORT_DAG_ON": (Role.FINAL,),
    "PRIORITY": (Role.FINAL, Role.SERVICE, Role.PROVISIONER),
    "CATEGORY": (Role.FINAL, Role.SERVICE, Role.PROVISIONER),
    "DONE": (Role.FINAL,),
}
ONE_NODE_ONLY = ("DONE", "SAVE_POINT_FILE")


def read_change(line: DagLine, category_prefix: str) -> SpecChange:
    if line.command == "SCRIPT":
        return _script(line)
    target = line.word("the node's name")
    if line.command == "CATEGORY":
        fields: dict[str, Any] = {"category": read_category(line, category_prefix)}
    else:
        fields = _READERS[line.command](line, target)
    line.end()
    line.point_at(target)
    return SpecChange(target, tuple(fields.items()))


def read_category(line: DagLine, prefix: str) -> str:
    return category_named(line.word("the category"), prefix)


def check_role(line: DagLine, name: str, role: Role) -> None:
    if role in _NOT_FOR.get(line.command, ()):
        command = line.text.split()[0].upper()
        raise line.error(f'the {role.name} node "{name}" cannot take {command}', "Remove this line.")


def _script(line: DagLine) -> SpecChange:
    options: dict[str, Any] = {}
    while (word := line.keyword(("PRE", "POST", "HOLD", "DEFER", "DEBUG"), required=True)) in (
        "DEFER",
        "DEBUG",
    ):
        if word == "DEFER":
            options["defer_status"] = line.integer("the exit code")
            options["defer_seconds"] = line.integer("the number of seconds", 0)
        else:
            options["debug_file"] = line.path("the file")
            options["debug_streams"] = line.keyword(("STDOUT", "STDERR", "ALL"), required=True)
    target = line.word("the node's name")
    script = Script(line.path("the program"), tuple(line.rest().split()), **options)
    line.point_at(target)
    return SpecChange(target, ((word.lower(), script),))


def _retry(line: DagLine, _: str) -> dict[str, Any]:
    retries = line.integer("the number of retries", 0)
    unless_exit = line.integer("the exit code") if line.keyword(("UNLESS-EXIT",)) else None
    return {"retries": retries} if unless_exit is None else {"retries": retries, "unless_exit": unless_exit}


def _abort(line: DagLine, _: str) -> dict[str, Any]:
    code = line.integer("the exit code")
    returned = line.integer("the code to return", 0, 255) if line.keyword(("RETURN",)) else None
    return {"abort_on": code, "abort_return": returned}


def _tolerance(line: DagLine, _: str) -> dict[str, Any]:
    word = line.word("the number of jobs")
    if percent := word.endswith("%"):
        amount = line.as_integer(word[:-1], "the percentage", 0, 100)
    else:
        amount = line.as_integer(word, "the number of jobs", 0)
    manner = line.keyword(("FAIL-FAST", "WAIT"))
    return {"tolerance": Tolerance(amount, percent, manner == "FAIL-FAST" if manner else None)}


def _save_point(line: DagLine, target: str) -> dict[str, Any]:
    usual = f"{target}-{os.path.basename(line.file)}.save"
    return {"save_point": line.path("the file") if line.has_more else usual}


_READERS: dict[str, Callable[[DagLine, str], dict[str, Any]]] = {
    "RETRY": _retry,
    "ABORT_DAG_ON": _abort,
    "TOLERANCE": _tolerance,
    "SAVE_POINT_FILE": _save_point,
    "PRE_SKIP": lambda line, _: {"pre_skip": line.integer("the exit code", 0, 255) or None},
    "PRIORITY": lambda line, _: {"priority": line.integer("the priority")},
    "DONE": lambda line, _: {"done": True},
}
COMMANDS = {*_READERS, "SCRIPT", "CATEGORY"}
