"""The lines of a description, as statements. Nothing is expanded or judged here."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dagman.common.problems import Place, Problem, nearest
from dagman.language.masking import masked
from dagman.language.submit.catalogue import treatment

BLANKS = " \t\r\n\f\v"
COMMENT_HINT = 'A comment needs a line of its own: after a value, "#" is part of it.'

_ASSIGNMENT = re.compile(r"([-+]?[\w.]+)[ \t]*(@?=)[ \t]*(.*)", re.ASCII | re.DOTALL)
_KEYWORD = re.compile(r"(queue|if|elif|else[ \t]+if|else|endif)(?:[ \t]+|$)(.*)", re.I | re.DOTALL)
_DIRECTIVE = re.compile(r"@?(include|error|warning|use)\b([^:=]*):(.*)", re.I | re.DOTALL)
_MAY_HOLD_SECRETS = re.compile(r"env|arg(?:s|uments)|shell", re.I)
_LIST_START = re.compile(r"\b(?:in\b|from\s*(?:table\s*)?\()", re.I)
_MENTION = re.compile(r"\$[A-Za-z_]*\(([^$()]*)|defined[ \t]+([\w.]+)", re.I)


class Assignment(NamedTuple):
    name: str  # in lower case, or `my.Name`
    text: str
    place: Place


class Directive(NamedTuple):
    keyword: str  # if, elif, else, endif, include, error or warning
    text: str
    place: Place
    options: str = ""  # what stands before the colon


class QueueStatement(NamedTuple):
    text: str
    place: Place
    rows: tuple[tuple[int, str], ...] | None = None  # the numbered lines under an open parenthesis


# A faulty line counts only if it is reached: not in a branch that is passed over, nor after `queue`.
Statement = Assignment | Directive | QueueStatement | Problem
Lines = Iterator[tuple[int, str]]


class Description:
    """One parsed text. It is compared by identity, so it is cheap in a key."""

    __slots__ = ("file", "is_straight", "mentions", "statements")

    def __init__(self, text: str, file: str, first_line: int = 1) -> None:
        self.file = file
        lines = logical_lines(text, first_line)
        self.statements = [
            _statement(line, Place(file, number, text=_quotable(line)), lines) for number, line in lines
        ]
        self.is_straight = not any(isinstance(statement, Directive) for statement in self.statements)
        self.mentions = mentioned_names(text)


def mentioned_names(text: str) -> set[str]:
    """The names that a text may read as macros."""
    inside = " ".join(part for found in _MENTION.findall(text) for part in found)
    return set(re.findall(r"[\w.]+", inside.lower()))


def is_quoted(name: str) -> bool:
    """Whether messages may show what a file gives this name. Macros, environments and arguments can be secrets."""
    name = standard_name(name or "-")
    return not _MAY_HOLD_SECRETS.search(name) and (name.startswith("my.") or treatment(name) is not None)


def _quotable(line: str) -> str:
    if found := _ASSIGNMENT.fullmatch(line):
        return line if is_quoted(found[1]) else masked(line, found.start(3))
    if _KEYWORD.fullmatch(line) or _DIRECTIVE.fullmatch(line):
        return masked(line, found.end()) if (found := _LIST_START.search(line)) else line
    name = re.match(r"[^=]*=(?!=*$)|[A-Za-z][a-z_]{0,30}(?=[\s:])|[a-z]{1,7}$", line)
    return masked(line, name.end() if name else 0)


def has_comment(text: str) -> bool:
    """Whether a line seems to end in a comment, which this language does not have."""
    return re.search(r"[ \t]#", text.rpartition('"')[2]) is not None


def logical_lines(text: str, first_line: int = 1, *, comments: bool = True) -> Lines:
    """Trimmed lines that are not blank, with their numbers. A backslash at the end joins the next one."""
    pieces: list[str] = []
    start = first_line
    for number, raw in enumerate([*text.split("\n"), ""], first_line):
        line = raw.strip(BLANKS)
        if comments and line.startswith("#"):
            continue
        if not pieces:
            start = number
        if line.endswith("\\"):
            pieces.append(line[:-1])
            continue
        if pieces:
            line = "".join([*pieces, line]).strip(BLANKS)
            pieces.clear()
        if line:
            yield start, line


def _statement(line: str, place: Place, following: Lines) -> Statement:
    if found := _ASSIGNMENT.fullmatch(line):
        name, operator, text = found.groups()
        if name.lower() == "queue":
            return Problem('"queue" takes no equals sign', place, f'Write "queue {text[:60]}".')
        if operator == "=":
            return _assignment(name, text, place)
        body = _lines_up_to(re.compile(rf"@{re.escape(text)}(?!\w)"), following)
        if body is None:
            return Problem("this value is never closed", place, f"End it with a line that says @{text}.")
        return _assignment(name, "\n".join(line for _, line in body), place)
    if found := _KEYWORD.fullmatch(line):
        keyword, text = " ".join(found[1].lower().split()), found[2]
        if keyword == "queue":
            return _queue(text, place, following)
        if keyword == "else if":
            return Problem('"else if" would be read as a plain "else"', place, 'Write "elif".')
        return Directive(keyword, text, place)
    if found := _DIRECTIVE.fullmatch(line):
        if found[1].lower() == "use":
            hint = "Write out the commands that the template stands for, or include a file that has them."
            return Problem('"use" names a template from the configuration of a pool', place, hint)
        return Directive(found[1].lower(), found[3].strip(BLANKS), place, found[2].strip(BLANKS))
    return _unreadable(line, place)


def _assignment(name: str, text: str, place: Place) -> Assignment:
    return Assignment(standard_name(name), "" if name[0] == "-" else text, place)


def standard_name(name: str) -> str:
    """A name in lower case, or `my.Name` for an attribute."""
    if name[0] in "+-":
        return f"my.{name[1:]}"
    return f"my.{name[3:]}" if name[:3].lower() == "my." else name.lower()


def _queue(text: str, place: Place, following: Lines) -> Statement:
    if text.count("(") <= text.count(")"):
        return QueueStatement(text, place)
    rows = _lines_up_to(re.compile(r"\)"), following)
    if rows is None:
        return Problem("this list is never closed", place, 'End it with a line that starts with ")".')
    return QueueStatement(text, place, tuple(rows))


def _lines_up_to(end: re.Pattern[str], following: Lines) -> list[tuple[int, str]] | None:
    body: list[tuple[int, str]] = []
    for number, line in following:
        if end.match(line):
            return body
        body.append((number, line))
    return None


def _unreadable(line: str, place: Place) -> Problem:
    name, _, value = line.partition("=")
    if value.strip("="):
        hint = "A name holds only the letters A to Z, digits, dots and underscores."
        return Problem(f'"{name.strip(BLANKS)[:60]}" cannot be the name of a command or macro', place, hint)
    keyword = nearest(line.partition(" ")[0], ["queue", "endif", "else", "elif"])
    hint = f'Did you mean "{keyword}"?' if keyword else 'Write "name = value", or start a comment with "#".'
    return Problem("this line is not a command or setting", place, hint)
