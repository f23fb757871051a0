"""Finding the nodes that make a path."""

import os
import re
from collections.abc import Sequence
from fnmatch import translate
from functools import cache, cached_property
from glob import escape
from typing import Generic, TypeVar

from dagman.common.paths import folders_above, is_url

_Maker = TypeVar("_Maker")  # a node, or its name


class OutputIndex(Generic[_Maker]):
    def __init__(self) -> None:
        self.by_path: dict[str, list[_Maker]] = {}  # fill it before calling `of`, which caches

    def of(self, path: str) -> Sequence[_Maker]:
        """The nodes that make this file, a folder above it, files inside it, or files that its `*` stands for."""
        if exact := self.by_path.get(path):
            return exact
        around = next(filter(None, map(self.by_path.get, folders_above(path))), [])
        inside = self._below.get(os.path.dirname(path.partition("*")[0]) if "*" in path else path, [])
        if "*" in path:
            steps = [
                re.compile(translate("*".join(map(escape, step.split("*"))))) for step in path.split("/")
            ]
            # Compare only the parts that both have: runs/*/result matches runs/1 and runs/1/result/table.
            inside = [each for each in inside if all(map(re.Pattern.match, steps, each.split("/")))]
        return [*around, *(node for each in inside for node in self.by_path[each])]

    def through_links(self, folder: str) -> "OutputIndex[_Maker]":
        """The same, by real and absolute paths. An output that is itself a link stays what it is."""
        real, resolved = (
            cache(lambda path: os.path.realpath(os.path.join(folder, path))),
            OutputIndex[_Maker](),
        )
        for path, nodes in self.by_path.items():
            if not is_url(path):
                above, name = os.path.split(path)
                resolved.by_path.setdefault(os.path.join(real(above), name), []).extend(nodes)
        return resolved

    @cached_property
    def _below(self) -> dict[str, list[str]]:
        below: dict[str, list[str]] = {}
        for path in self.by_path:
            for folder in (*folders_above(path), ""):
                below.setdefault(folder, []).append(path)
        return below
