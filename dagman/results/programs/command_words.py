"""The words of a command that may name files, however the line is spelled."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

# No job writes these. If one changes while the job runs, its user was at work.
is_source_code = re.compile(r"[^*]*\.(?:py|sh|bash|[rR]|jl|pl|rb|m|awk|C|js|lua|do|sql|ipynb|Rmd)").fullmatch
_IS_PLAIN = re.compile(r"[\w./+@%-]*").fullmatch
_TOKEN = re.compile(
    r"""(?P<redirect>[0-9&]?>>?[|&]?)|(?P<end>[;&|\n()`])"""
    r"""|(?P<word>(?>(?:[^\s;&|<>()`'"\\]++|\\.|'[^']*+'|"(?>(?:[^"\\]|\\.)*)")+))""",
    re.S,
)
_QUOTING = re.compile(r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)\"""", re.S)
_VARIABLE = re.compile(r"\$\{(\w+)(?::?[-=]([^{}]*))?\}|\$(\w+)")
_CHOICE = re.compile(r"(?<!\$)\{(?:([^{},]*,[^{}]*)|(\d{1,9})\.\.(\d{1,9}))\}")
_WILDCARD = re.compile(r"(?:[*?]|\[[\w!^-]+\])+")
SHELLS = ("sh", "bash", "/bin/sh", "/bin/bash")
_MOST_BRACES, _MOST_CHOICES = 8, 1000
_COPIES = frozenset(("cp", "mv", "ln", "install", "rsync"))  # which write to their last word
_BEFORE_PROGRAM = frozenset(
    ("exec", "time", "env", "nice", "nohup", "srun", "if", "then", "else", "do", "!", "{")
)
_INNER_SEPARATORS = re.compile(r"[=,:]")
_IS_PYTHON = re.compile(r"(?:.*/)?(?:i?python|pypy)[\d.]*").fullmatch
_MOST_NESTING = 3  # as in sh -c "ssh host 'python fit.py'"
_LONGEST_PATH = 4096


class CommandWords:
    """Too many guesses do no harm, since only those that name a file count."""

    __slots__ = (
        "_assigned",
        "_environment",
        "commands",
        "folders",
        "modules",
        "named",
        "python_code",
        "read",
        "run",
        "sourced",
        "written",
    )

    def __init__(self, words: Sequence[str], folder: str, environment: Mapping[str, str]) -> None:
        self.named: list[str] = []
        self.written: list[str] = []  # what follows a `>`, and where a copy goes
        self.read: list[str] = []  # what follows a `<`
        self.commands: list[Sequence[str]] = []  # each a program with its arguments
        self.run: list[str] = []  # the first word of each command
        self.sourced: list[str] = []  # what follows `source` or `.`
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

    def search_path(self, caller: "CommandWords | None" = None) -> str:
        """Its PATH. The words of a script have that of the command that is its `caller`."""
        outer = caller or self
        inherited = caller.search_path() if caller else self._environment.get("PATH", "")
        if "PATH" not in self._assigned:
            return inherited
        known = {**outer._environment, "PATH": inherited}
        return _VARIABLE.sub(lambda found: known.get(found[1] or found[3], found[0]), self._assigned["PATH"])

    @property
    def first_program(self) -> str:
        """Apart from the shell that reads the line."""
        return next((word for word in self.run if _IS_PLAIN(word) and word not in SHELLS), "")

    def _take(self, words: Sequence[str], depth: int) -> None:
        """Those of one command."""
        previous, is_python, program = "", False, ""
        for word in words:
            if not (program or word in _BEFORE_PROGRAM or "=" in word):
                self.run.append(program := word)
            elif previous is program and program in (".", "source"):
                self.sourced.append(word)
            elif previous == "-c" and program in SHELLS and _IS_PLAIN(word):
                self.run.append(word)
            if previous in ("cd", "pushd"):
                self.folders.append(os.path.join(self.folders[-1], word))
            elif is_python and previous == "-m":
                self.modules.append(word)
            elif is_python and previous == "-c":
                self.python_code.append(word)
            elif is_python and word.startswith("-m"):
                self.modules += filter(None, [word[2:]])
            previous = word
            is_python = is_python or ("py" in word and bool(_IS_PYTHON(word)))
            if 0 < len(word) < _LONGEST_PATH:
                if word[0] not in "-@":
                    self.named.append(word)
                elif "." in word and word[1] != "-":  # as in -fsum.awk, or @options.txt
                    self.named += [word[2:]] if word[0] == "-" else [word, word[1:]]
            if not _IS_PLAIN(word):
                self._take_apart(word, depth)
        if program:
            self.commands.append(words[words.index(program) :])
        if program.rpartition("/")[2] in _COPIES and "-t" not in words:
            files = [word for word in words[words.index(program) + 1 :] if not word.startswith("-")]
            self.written += files[1:][-1:]

    def _take_apart(self, text: str, depth: int) -> None:
        """A word may be a whole line for a shell, `--config=a.yaml`, or a list."""
        words, read, previous = list[str](), list[str](), ""
        for token in _TOKEN.finditer(text):
            if token.lastgroup == "word":
                is_read = text.endswith(("<", "< "), 0, token.start())
                word = self._as_the_shell_reads(token[0])
                (self.written if previous == "redirect" else read if is_read else words).append(word)
            elif token.lastgroup == "end" and words and depth < _MOST_NESTING:
                self._take(words, depth + 1)
                words = []
            previous = token.lastgroup or ""
        if words == [text]:
            self.named += names_in(text) if len(text) < _LONGEST_PATH else ()
        elif depth < _MOST_NESTING:
            self._take(words, depth + 1)
        if read := [word for word in read if word]:
            self.named += read
            self.read += read

    def _as_the_shell_reads(self, word: str) -> str:
        if _IS_PLAIN(word):
            return word
        word = _VARIABLE.sub(self._value, _QUOTING.sub(lambda found: found[found.lastindex or 0], word))
        name, equals, value = word.partition("=")
        if equals and name.isidentifier():
            self._assigned[name] = value
        return os.path.expanduser(word)

    def _value(self, found: re.Match[str]) -> str:
        name = found[1] or found[3]
        if name == "PWD":
            return self.folders[-1]
        return self._assigned.get(name) or self._environment.get(name) or found[2] or found[0]


def names_in(word: str) -> list[str]:
    """Each of `a,b`, `--out=a` or `{a,b}.txt`. All wildcards become `*`."""
    names = [word, word.partition("=")[2], *_INNER_SEPARATORS.split(word)]
    if 0 < word.count("{") <= _MOST_BRACES:
        names += islice(_choices(word), _MOST_CHOICES)
    return [
        name for name in dict.fromkeys([_WILDCARD.sub("*", each) for each in names]) if name and name != word
    ]


def _choices(word: str) -> Iterator[str]:
    if not (found := _CHOICE.search(word)):
        yield word
        return
    width = len(found[2]) if found[2] and found[2][0] == "0" else 1
    numbers = range(int(found[2] or 0), int(found[3] or 0) + 1)
    for choice in found[1].split(",") if found[1] else (f"{number:0{width}}" for number in numbers):
        for rest in _choices(word[found.end() :]):
            yield word[: found.start()] + choice + rest
