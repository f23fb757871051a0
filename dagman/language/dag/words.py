"""One line of a DAG file, taken word by word, so that an error can point at its word."""

import re
from collections.abc import Collection

from dagman.common.problems import InvalidInput, Place, Problem, nearest
from dagman.language.masking import masked

USAGE = {
    "JOB": "JOB name file [DIR folder] [NOOP] [DONE]",
    "NODE": "NODE name file [DIR folder] [NOOP] [DONE]",
    "DATA": "DATA name file [DIR folder] [NOOP] [DONE]",
    "FINAL": "FINAL name file [DIR folder] [NOOP]",
    "SERVICE": "SERVICE name file [DIR folder] [NOOP]",
    "PROVISIONER": "PROVISIONER name file [DIR folder]",
    "SUBDAG": "SUBDAG EXTERNAL name file [DIR folder] [NOOP] [DONE]",
    "SPLICE": "SPLICE name file [DIR folder]",
    "SUBMIT_DESCRIPTION": "SUBMIT-DESCRIPTION name {, then its lines, then }",
    "INCLUDE": "INCLUDE file",
    "PARENT": "PARENT name... CHILD name...",
    "WEAK": "WEAK PARENT name... CHILD name...",
    "CONNECT": "CONNECT splice splice",
    "PIN_IN": "PIN_IN node number",
    "PIN_OUT": "PIN_OUT node number",
    "VARS": 'VARS node [PREPEND|APPEND] name="value"...',
    "SCRIPT": "SCRIPT [DEFER code seconds] [DEBUG file STDOUT|STDERR|ALL] PRE|POST|HOLD node program [arguments]",
    "PRE_SKIP": "PRE_SKIP node code",
    "RETRY": "RETRY node times [UNLESS-EXIT code]",
    "ABORT_DAG_ON": "ABORT-DAG-ON node code [RETURN code]",
    "TOLERANCE": "TOLERANCE node n[%] [FAIL-FAST|WAIT]",
    "PRIORITY": "PRIORITY node number",
    "CATEGORY": "CATEGORY node category",
    "MAXJOBS": "MAXJOBS category number",
    "DONE": "DONE node",
    "SAVE_POINT_FILE": "SAVE_POINT_FILE node [file]",
    "CONFIG": "CONFIG file",
    "ENV": "ENV GET name... or ENV SET name=value;name=value",
    "SET_JOB_ATTR": "SET_JOB_ATTR name = value",
    "DOT": "DOT file [UPDATE|DONT-UPDATE] [OVERWRITE|DONT-OVERWRITE] [INCLUDE file]",
    "NODE_STATUS_FILE": "NODE_STATUS_FILE file [seconds] [ALWAYS-UPDATE] [COMPACT]",
    "JOBSTATE_LOG": "JOBSTATE_LOG file",
    "REJECT": "REJECT",
}

_WORD = re.compile(r"\S+")
_PATH = re.compile(r"""(["'])(.*?)\1(?!\S)""")
_INTEGER = re.compile(r"[+-]?[0-9]{1,10}(?![0-9])")
_SCRIPT_START = re.compile(r".*?\s(?:PRE|POST|HOLD)\s+\S+\s+\S+", re.I)
_UP_TO_A_VALUE = re.compile(r"""[^="']*+=""")
_TWO_WORDS = re.compile(r"\s*\S+\s*\S*")
_END_OF_A_VALUE = re.compile(r"(?=.*[\"'])")  # on a line of its own, for want of a backslash
_LARGEST = 2**31 - 1


class DagLine:
    """`place` and `error` speak of the word that was taken last."""

    __slots__ = ("_end", "_start", "command", "file", "number", "text", "warnings")

    def __init__(self, file: str, number: int, text: str) -> None:
        self.file, self.number, self.text = file, number, text
        self._start = self._end = 0
        self.warnings: tuple[Problem, ...] = ()
        self.command = self.optional().upper().replace("-", "_")

    def optional(self) -> str:
        """The next word, or nothing at the end of the line."""
        found = _WORD.search(self.text, self._end)
        self._start, self._end = found.span() if found else (self._end, self._end)
        return found[0] if found else ""

    def word(self, what: str) -> str:
        if word := self.optional():
            return word
        raise self.error(f"{what} is missing")

    def path(self, what: str) -> str:
        word = self.word(what)
        if word[0] not in "\"'":
            return word
        quoted = _PATH.match(self.text, self._start)
        if quoted is None or not quoted[2]:
            raise self.error(f"{what} is empty" if quoted else "this quote is never closed")
        self._end = quoted.end()
        return re.sub(r"""\\([\\"'])""", r"\1", quoted[2])

    def integer(self, what: str, least: int = -_LARGEST, most: int = _LARGEST) -> int:
        return self.as_integer(self.word(what), what, least, most)

    def as_integer(self, word: str, what: str, least: int = -_LARGEST, most: int = _LARGEST) -> int:
        found = _INTEGER.match(word)
        if not found or not least <= int(found[0]) <= most:
            bounds = f" from {least} to {most}" if most < _LARGEST else f", {least} or more" * (least >= 0)
            raise self.error(f'{what} must be a whole number{bounds}, not "{word[:60]}"')
        if word[found.end() :] not in ("", ".0"):
            message = f'"{word[:60]}" is read as {found[0]}, as under DAGMan'
            self.warnings += (Problem(message, self.place, "Write a whole number.", warning=True),)
        return int(found[0])

    def keyword(self, choices: Collection[str], *, required: bool = False) -> str:
        """The next word in capitals, which must be one of these, or nothing at the end of the line."""
        word = self.word(" or ".join(choices)) if required else self.optional()
        if not word or (keyword := word.upper().replace("_", "-")) in choices:
            return word and keyword
        if word.startswith("#"):
            raise self.error("a comment cannot follow a command", "Give the comment a line of its own.")
        guess = nearest(word, choices)
        raise self.error(f'"{word[:60]}" does not belong here', f"Did you mean {guess}?" if guess else "")

    def rest(self) -> str:
        rest = self.text[self._end :].strip()
        self._end = len(self.text.rstrip())
        self._start = self._end - len(rest)
        return rest

    @property
    def has_more(self) -> bool:
        return _WORD.search(self.text, self._end) is not None

    def end(self) -> None:
        self.keyword(())

    def point_at(self, word: str) -> None:
        if found := re.search(rf"(?<=\s){re.escape(word)}(?!\S)", self.text):
            self._start, self._end = found.span()

    def narrow(self, skipped: int) -> None:
        """Point at the word that stands this far into what was taken last."""
        self._end = self._start + skipped
        self.optional()

    @property
    def place(self) -> Place:
        return Place(self.file, self.number, self._start + 1, self._end - self._start, self._quotable())

    def error(self, message: str, hint: str = "", *, at: str = "") -> InvalidInput:
        if at:
            self.point_at(at)
        place = self.place
        word = self.text[self._start : self._end]
        for length in (100, 60) if word else ():  # at which messages cut a word
            message = message.replace(
                f'"{word[:length]}"', f'"{place.text[self._start : self._end][:length]}"'
            )
        return InvalidInput(Problem(message, place, hint or f"Write: {USAGE[self.command]}"))

    def _quotable(self) -> str:
        """The line without the values of variables, nor the arguments of a script."""
        text = self.text
        if self.command == "SCRIPT":
            found = _SCRIPT_START.match(text)
        elif self.command in ("VARS", "ENV", "SET_JOB_ATTR"):
            found = _UP_TO_A_VALUE.match(text) or _TWO_WORDS.match(text)
        elif self.command not in USAGE:
            found = _UP_TO_A_VALUE.match(text) or _END_OF_A_VALUE.match(text)
        else:
            found = None
        return masked(text, found.end()) if found else text
