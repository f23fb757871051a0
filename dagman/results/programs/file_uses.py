"""What a job's commands, and the shell scripts that they run, show of which files they read and which they write."""

import os
import re
from collections.abc import Callable, Sequence

from dagman.results.programs.called_scripts import shell_words
from dagman.results.programs.command_words import SHELLS, CommandWords, names_in

_READERS = frozenset(
    (
        *(
            "cat",
            "zcat",
            "head",
            "tail",
            "grep",
            "zgrep",
            "wc",
            "cut",
            "paste",
            "join",
            "comm",
            "sort",
            "sed",
        ),
        *("awk", "jq", "diff", "cmp", "md5sum", "sha256sum", "cp", "source", ".", "echo", "ls", "test", "["),
    )
)
_EDITORS = frozenset(("sed", "perl", "yq"))
_IS_IN_PLACE_FLAG = re.compile(r"-[a-zA-Z]*i|--in-?place").match
_OUTPUT_FLAG = re.compile(r"(?:-o|--?(?:out|log|save|dest)[\w-]*|of(?==))(?:=(.*))?").fullmatch
_MOST_NESTED_SCRIPTS = 2


class FileUses:
    """Files go by their keys."""

    def __init__(self, commands: Sequence[CommandWords], key: Callable[[str, str], str]) -> None:
        self._key = key
        self.written: set[str] = set()
        self._read: set[str] = set()
        self._given_to_others: set[str] = set()  # to programs of which nothing is known
        for words in commands:
            self._take(words, 0)

    def is_only_read(self, key: str) -> bool:
        return key in self._read and not (key in self.written or key in self._given_to_others)

    def _take(self, words: CommandWords, depth: int) -> None:
        self._read |= self._keys(words.read, words)
        self.written |= self._keys(words.written, words)
        for line in words.commands:
            program, *arguments = line[1:] if line[0] in SHELLS and line[1:] else line
            name, files = os.path.basename(program), self._keys(arguments, words)
            self.written |= self._keys(_after_output_flags(arguments), words)
            if name == "tee" or (name in _EDITORS and any(map(_IS_IN_PLACE_FLAG, arguments))):
                self.written |= files
            elif name in _READERS:
                self._read |= files
            elif depth < _MOST_NESTED_SCRIPTS and (script := _script(program, arguments, words.folders[-1])):
                self._take(script, depth + 1)
            else:
                self._given_to_others |= files

    def _keys(self, names: Sequence[str], words: CommandWords) -> set[str]:
        names = [*names, *(each for name in names for each in names_in(name))]
        return {self._key(name, folder) for name in names if name for folder in words.folders}


def _script(program: str, arguments: Sequence[str], folder: str) -> CommandWords | None:
    numbered = {str(number): word for number, word in enumerate(arguments, 1)}
    path = os.path.join(folder, program)
    return shell_words(path, folder, numbered) if os.path.isfile(path) else None


def _after_output_flags(arguments: Sequence[str]) -> list[str]:
    flags = zip(map(_OUTPUT_FLAG, arguments), [*arguments, ""][1:], strict=True)
    return [found[1] or following for found, following in flags if found]
