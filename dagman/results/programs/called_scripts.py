"""The programs that a script of the user's runs or loads by name, found without running anything."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from dagman.results.programs.command_words import CommandWords, is_source_code

_LARGEST_SCRIPT = 256 << 10
_MOST_FOLDERS = 8  # of those that a script changes to
_IS_SETUP_FILE = re.compile(r"(?:^|/)(?:\.\w*(?:rc|profile)|activate|profile\.d/.*)$").search
_SHELL_LINE = re.compile(r"#!.*\b(?:ba|da|k|z)?sh\b").match
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*", re.M)
_LOADS_FILES = (".R", ".r", ".Rmd", ".jl", ".pl", ".rb", ".lua", ".m", ".do")
_LOAD = re.compile(
    r"""\b(?:source|include|require|require_relative|do|dofile|load|run)\b[ (]*(?:[\w.:]+\()*["']([\w./+-]+)["']"""
)
# As in "$(dirname "$0")/lib.sh" or $HERE/lib.sh, which mostly mean the script's own folder.
_AFTER_UNKNOWN_FOLDER = re.compile(r"(?:^|.*[$)}]\w*)/([\w./+-]+)").fullmatch


class Calls(NamedTuple):
    paths: Sequence[str] = ()  # each counts if it is a file
    words: CommandWords | None = None  # of a shell script


@lru_cache(maxsize=1024)
def calls_of(path: str, folder: str, _version: object) -> Calls:
    """Of a script that is run from `folder`. Its data files are left out, since it may write them."""
    home = os.path.dirname(os.path.realpath(path))
    if path.endswith(_LOADS_FILES):
        names = [name for name in _LOAD.findall(_COMMENT.sub("", _text_of(path))) if is_source_code(name)]
        return Calls([os.path.join(each, name) for name in names for each in (folder, os.path.dirname(path))])
    if (words := shell_words(path, folder, {})) is None:
        return Calls()
    run = (name for name in words.run if "/" in name)
    left_out = {*words.written, *(name for name in words.sourced if _sets_up_shell(name, folder))}
    names = [*filter(is_source_code, words.named), *words.sourced, *run]
    names = [name for name in dict.fromkeys(names) if name not in left_out]
    paths = [os.path.join(each, name) for name in names for each in words.folders[:_MOST_FOLDERS]]
    paths += [os.path.join(home, found[1]) for name in names if (found := _AFTER_UNKNOWN_FOLDER(name))]
    return Calls([*dict.fromkeys(paths)], words)


def shell_words(path: str, folder: str, variables: Mapping[str, str]) -> CommandWords | None:
    """None unless it is a shell script."""
    text = _text_of(path)
    if not (path.endswith((".sh", ".bash")) or _SHELL_LINE(text)):
        return None
    return CommandWords([_COMMENT.sub("", text).replace("\\\n", "")], folder, variables)


def _sets_up_shell(name: str, folder: str) -> bool:
    """A new alias in ~/.bashrc, or an update of conda, must not make weeks of work run again."""
    is_installed = name.startswith("/") and not name.startswith(f"{folder}/") and os.path.exists(name)
    return is_installed or bool(_IS_SETUP_FILE(name))


def _text_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            start = file.read(2)
            if start != b"#!" and not is_source_code(path):
                return ""
            return (start + file.read(_LARGEST_SCRIPT)).decode(errors="replace")
    except OSError:
        return ""
