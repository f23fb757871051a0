"""Searching the code that a job runs: its command line, its program or script, and the scripts that these name."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from dagman.job import Job

_SCRIPT_BYTES = 1 << 18
_PACK_BYTES = 4 << 20
_MOST_FILES = 32  # that are read for one script
_MOST_KEPT = 4096
_PATH = r"[\w.+@/-]+"
_PACK = re.compile(r"\b(calls|part)-[0-9a-f]+\.pack$")  # which holds the functions of Python nodes
# Data files are not opened: there may be some for each job, on a network file system.
_SCRIPT = re.compile(
    rf"\.(sh|bash|[ckz]sh|tcsh|sbatch|slurm|py|[Rr]|pl|rb|jl|m|js|lua|tcl|mk)$|{_PACK.pattern}"
    r"|(^\.\.?|\bbin|\bscripts)/[\w-]+$"
)
_INTERPRETED = re.compile(
    rf"(?<![\w.-])(?:(?:ba|da|t?c|k|z)?sh|source|python[\d.]*|perl|Rscript|julia) +(?:-\S+ +)*['\"]?({_PATH})"
)
_IMPORTED = re.compile(r"^[ \t]*(?:from|import) +\.?(\w[\w.]*)", re.MULTILINE)


class CodeSearch:
    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)
        self._pattern_in_bytes = re.compile(pattern.encode())
        self._verdicts: dict[tuple[str, str], bool] = {}

    def finds_in(self, job: Job) -> bool:
        if self._pattern.search(arguments := " ".join(job.arguments)):
            return True
        named = _scripts_named_in(f"{os.path.basename(job.executable)} {arguments}")
        sent = filter(_SCRIPT.search, job.transfer.inputs)
        return any(self._finds_from(name, job.folder) for name in {job.executable, *named, *sent})

    def _finds_from(self, name: str, folder: str) -> bool:
        key = os.path.join(folder, name), folder
        if key not in self._verdicts:
            if len(self._verdicts) >= _MOST_KEPT:
                self._verdicts.clear()
            is_in_scripts = any(map(self._pattern.search, _texts_from(*key)))
            self._verdicts[key] = is_in_scripts or self._finds_in_program(key[0])
        return self._verdicts[key]

    def _finds_in_program(self, path: str) -> bool:
        """A compiled program holds the names of the variables that it reads."""
        if not (os.path.isfile(path) and os.access(path, os.X_OK)):
            return False
        with (
            suppress(OSError, ValueError),  # the latter for an empty file
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return bool(self._pattern_in_bytes.search(content))
        return False


def _scripts_named_in(text: str) -> list[str]:
    return [*filter(_SCRIPT.search, re.findall(_PATH, text)), *_INTERPRETED.findall(text)]


def _texts_from(first: str, folder: str) -> Iterator[str]:
    """Of a script and of those that it names, nearest first."""
    paths, seen, files_read = [first], {first}, 0
    for path in paths:
        if files_read < _MOST_FILES and (text := _text_of(path)):
            files_read += 1
            yield text
            further = [] if _PACK.search(path) else _paths_named_in(text, os.path.dirname(path), folder)
            paths += [each for each in dict.fromkeys(further) if each not in seen]
            seen.update(further)


def _paths_named_in(text: str, own_folder: str, job_folder: str) -> list[str]:
    """A name may follow a variable, as in $HERE/lib.sh, so it is also looked for beside the script."""
    names = [*_scripts_named_in(text), *(f"{name.replace('.', '/')}.py" for name in _IMPORTED.findall(text))]
    return [
        os.path.normpath(path)
        for name in names
        for path in (
            os.path.join(job_folder, name),
            os.path.join(own_folder, name.lstrip("/")),
            os.path.join(own_folder, os.path.basename(name)),
        )
    ]


def _text_of(path: str) -> str:
    """Nothing for a compiled program, or for what is no plain file."""
    is_pack = _PACK.search(path)
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start = file.read(_PACK_BYTES if is_pack else _SCRIPT_BYTES)
            return start.decode("latin-1") if is_pack or b"\0" not in start[:1024] else ""
    return ""
