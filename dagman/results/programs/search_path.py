"""The user's own programs that a command finds on its PATH, as in `~/bin`, `./bin` or a conda environment."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from dagman.results.programs.command_words import CommandWords

# An upgrade of a language must not make weeks of work run again, any more than one of its libraries does.
_IS_INTERPRETER = re.compile(
    r"(?:i?python|pypy|perl|ruby|lua)[\d.]*|R|Rscript|julia|java|node|\w{0,2}sh"
).fullmatch
_RUN_OTHERS = frozenset(
    ("xargs", "parallel", "find", "timeout", "time", "env", "nice", "stdbuf", "srun", "mpirun", "mpiexec")
)
_OF_THE_SITE = ("/usr/", "/bin/", "/sbin/", "/snap/", "/cvmfs/")
_SECONDS_TRUSTED = 1.0  # for which a listing is used again
_MOST_REMEMBERED = 100


class SearchPaths:
    def __init__(self) -> None:
        self._listed: dict[tuple[str, str], tuple[float, Mapping[str, str]]] = {}

    def programs(self, words: CommandWords, search_path: str) -> list[str]:
        """Their absolute paths."""
        homes = self._homes(search_path, words.folders[-1])
        if not homes:
            return []
        names = words.run if _RUN_OTHERS.isdisjoint(words.named) else words.named
        paths = [os.path.join(homes[name], name) for name in names if name in homes]
        return [path for path in paths if not os.path.realpath(path).startswith(_OF_THE_SITE)]

    def _homes(self, search_path: str, folder: str) -> Mapping[str, str]:
        """By the name of each program, its folder."""
        now, known = time.monotonic(), self._listed.get((search_path, folder))
        if known and now - known[0] < _SECONDS_TRUSTED:
            return known[1]
        homes: dict[str, str] = {}
        for entry in reversed(search_path.split(":")):
            home = os.path.join(folder, os.path.expanduser(entry))
            with suppress(OSError):
                if entry and not home.startswith(_OF_THE_SITE) and _is_users(home, folder):
                    homes |= {name: home for name in os.listdir(home) if not _IS_INTERPRETER(name)}
        if len(self._listed) >= _MOST_REMEMBERED:
            self._listed.clear()
        self._listed[search_path, folder] = now, homes
        return homes


def _is_users(home: str, folder: str) -> bool:
    """A colleague's counts too, if it lies in the project or is shared for writing."""
    return home.startswith(f"{folder}/") or os.access(home, os.W_OK)
