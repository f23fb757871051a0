"""Which names are meant: by the wildcards in a URL, and by `include` and `exclude`."""

import re
from collections.abc import Iterable
from fnmatch import translate

from dagman.common.transfer_errors import PermanentError
from stork.urls import Url

Positions = frozenset[int]  # the parts of a pattern that the next name of a path may match

_FILTER_TOKEN = re.compile(r"\\.|\*\*+|\[[^\]]+\]|.", re.DOTALL)
_ONLY_RCLONE_KNOWS = re.compile(r"\{\{.*\}\}|\[:\^?[a-z]+:\]|\\[dDsSwW]")
_FILTER_MEANINGS = {"*": "[^/]*", "?": "[^/]", "{": "(?:", "}": ")"}


def fixed_part(pattern: Url) -> Url:
    """The folder in which the first wildcard stands."""
    return pattern.with_path(pattern.written_path.partition("*")[0].rpartition("/")[0] + "/")


class Wildcards:
    """`*` stands for any part of one name, and `**` for any number of folders. As in a shell, neither
    matches a leading dot. A path is matched one name at a time, so that a walk enters no folder in vain."""

    def __init__(self, pattern: Url) -> None:
        self._parts: list[re.Pattern[str] | None] = []  # None for `**`
        for part in filter(None, pattern.written_path[len(fixed_part(pattern).written_path) :].split("/")):
            if part.startswith("**"):
                self._parts.append(None)
            if part == "*" or part.strip("*"):
                pieces = (pattern.with_path(piece).path for piece in part.split("*"))
                glob = "*".join(re.sub(r"[*?[]", r"[\g<0>]", piece) for piece in pieces)
                self._parts.append(re.compile((r"(?!\.)" if part[0] == "*" else "") + translate(glob)))
        self.start = self._with_empty_matches([0])

    def step(self, positions: Positions, name: str) -> Positions:
        following = []
        for position in positions - {len(self._parts)}:
            if (part := self._parts[position]) is None:
                following += [] if name.startswith(".") else [position]
            elif part.match(name):
                following.append(position + 1)
        return self._with_empty_matches(following)

    def is_match(self, positions: Positions) -> bool:
        return len(self._parts) in positions

    def goes_deeper(self, positions: Positions) -> bool:
        return any(position < len(self._parts) for position in positions)

    def _with_empty_matches(self, positions: list[int]) -> Positions:
        for position in positions:
            if position < len(self._parts) and self._parts[position] is None:
                positions.append(position + 1)
        return frozenset(positions)


class Filters:
    """rclone's patterns, for paths below the source. With any `include`, all else is left out.
    An `exclude` beats an `include`."""

    def __init__(self, include: Iterable[str] = (), exclude: Iterable[str] = ()) -> None:
        self.include, self.exclude = list(include), list(exclude)
        self._included = [_compile(pattern) for pattern in self.include]
        self._excluded = [_compile(pattern) for pattern in self.exclude]
        self._excluded_whole = [_compile(one) for one in self.exclude if one.endswith(("/", "**"))]

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude)

    def takes(self, path: str) -> bool:
        if any(pattern.search(path) for pattern in self._excluded):
            return False
        return not self._included or any(pattern.search(path) for pattern in self._included)

    def enters(self, folder: str) -> bool:
        return not any(pattern.search(f"{folder}/") for pattern in self._excluded_whole)


def _compile(pattern: str) -> re.Pattern[str]:
    """It matches the end of a path, from a slash; with a leading slash, the whole path."""
    if _ONLY_RCLONE_KNOWS.search(re.sub(r"\\\W", "_", pattern)):  # as an exclude, it would protect nothing
        raise PermanentError(
            f"{pattern[:80]!r} is no pattern: in place of {{{{ }}}}, [: :] or \\d, write ranges such as [0-9]"
        )
    pattern = re.sub(r"\A\./", "/", pattern)
    parts, depth = [], 0
    for token in _FILTER_TOKEN.findall(pattern.removeprefix("/") + "**" * pattern.endswith("/")):
        depth += (token == "{") - (token == "}")
        if token.startswith("**"):
            parts.append(".*")
        elif token.startswith("["):
            parts.append(token.replace("[!", "[^", 1))
        elif token == "," and depth:
            parts.append("|")
        else:
            parts.append(_FILTER_MEANINGS.get(token) or re.escape(token[-1]))
    start = r"\A" if pattern.startswith("/") else r"(?:\A|/)"
    try:
        return re.compile(rf"{start}(?:{''.join(parts)})\Z", re.DOTALL)
    except re.error:
        raise PermanentError(
            f"{pattern[:80]!r} is no pattern: look at its [ ] and {{ }}, or put a \\ before them"
        ) from None
