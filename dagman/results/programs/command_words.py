"""The words of a command that may name files, however the line is spelled."""

import os
import re
from collections.abc import Mapping, Sequence

_IS_PLAIN = re.compile(r"[\w./+@%-]*").fullmatch
_TOKEN = re.compile(
    r"""(?P<redirect>[0-9&]?>>?\|?)|(?P<word>(?:[^\s;&|<>()`'"\\]++|\\.|'[^']*+'|"(?:[^"\\]|\\.)*+")++)""",
    re.S,
)
_QUOTING = re.compile(r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)\"""", re.S)
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_INNER_SEPARATORS = re.compile(r"[=,:]")
_IS_PYTHON = re.compile(r"(?:.*/)?(?:i?python|pypy)[\d.]*").fullmatch
_MOST_NESTING = 3  # as in sh -c "ssh host 'python fit.py'"
_LONGEST_PATH = 4096


class CommandWords:
    """Too many guesses do no harm, since only those that name a file count."""

    __slots__ = ("_assigned", "_environment", "folders", "modules", "named", "python_code", "written")

    def __init__(self, words: Sequence[str], folder: str, environment: Mapping[str, str]) -> None:
        self.named: list[str] = []
        self.written: list[str] = []  # what follows a `>`
        self.folders = [folder]  # where they may be: the job's folder, and each that it changes to
        self.modules: list[str] = []  # what follows Python's -m
        self.python_code: list[str] = []  # what follows its -c
        self._environment = environment
        self._assigned: dict[str, str] = {}
        self._take(words, 0)

    @property
    def python_path(self) -> list[str]:
        listed = self._assigned.get("PYTHONPATH") or self._environment.get("PYTHONPATH", "")
        return [os.path.join(self.folders[-1], each) for each in listed.split(":") if each]

    def _take(self, words: Sequence[str], depth: int) -> None:
        previous, is_python = "", False
        for word in words:
            if previous in ("cd", "pushd"):
                self.folders.append(os.path.join(self.folders[-1], word))
            elif is_python and previous == "-m":
                self.modules.append(word)
            elif is_python and previous == "-c":
                self.python_code.append(word)
            previous = word
            is_python = is_python or ("py" in word and bool(_IS_PYTHON(word)))
            if 0 < len(word) < _LONGEST_PATH and word[0] != "-":
                self.named.append(word)
            if not _IS_PLAIN(word):
                self._take_apart(word, depth)

    def _take_apart(self, text: str, depth: int) -> None:
        """A word may be a whole line for a shell, `--config=a.yaml`, or a list."""
        words, is_written = list[str](), False
        for token in _TOKEN.finditer(text):
            if token.lastgroup == "word":
                (self.written if is_written else words).append(self._as_the_shell_reads(token[0]))
            is_written = token.lastgroup == "redirect"
        if words == [text]:
            self.named += [part for part in _INNER_SEPARATORS.split(text) if part and part != text]
        elif depth < _MOST_NESTING:
            self._take(words, depth + 1)

    def _as_the_shell_reads(self, word: str) -> str:
        if _IS_PLAIN(word):
            return word
        word = _VARIABLE.sub(self._value, _QUOTING.sub(lambda found: found[found.lastindex or 0], word))
        name, equals, value = word.partition("=")
        if equals and name.isidentifier():
            self._assigned[name] = value
        return os.path.expanduser(word)

    def _value(self, found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if name == "PWD":
            return self.folders[-1]
        return self._assigned.get(name) or self._environment.get(name, found[0])
