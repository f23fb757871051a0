"""What a packed job finds in its batch system's variables: its own share, id and folders, never its neighbours'."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Callable

from ..protocol import Shape, Task
from .node import BatchNode
from .tripwire import Tripwire

LEAST_SHARE_MIB = 128  # as a batch job of its own would get
#: Lists the variables that differ from job to job, for a fork server, which must not share what was made of them.
_LIST = "_DAGMAN_OWN_VARIABLES"
_SCRATCH_NAME = re.compile("TMP|TEMP|SCRATCH")  # as in SLURM_TMPDIR, which many sites set
_NOT_THERE = re.compile(
    r"(?!rm: ).*(No such file|Permission denied|Read-only|can't cd|not exist|[Ii]nvalid job)"
)


class PackedVariables:
    def __init__(self, node: BatchNode, cpus: int, discard: Callable[[str], None]) -> None:
        """Raises OSError if this host can have no `Tripwire`."""
        conventions, given = node.conventions, node.variables_for_program()
        self._conventions, self._cpus, self._discard = conventions, cpus, discard
        self._id_names = [
            name for name in (conventions.id_variable, *conventions.id_aliases) if name in given
        ]
        self._site_folders = {
            name: path
            for name, path in given.items()
            if _SCRATCH_NAME.search(name) and os.path.isdir(path) and os.access(path, os.W_OK)
        }
        own = {*self._id_names, *self._site_folders}
        self._common = {name: value for name, value in given.items() if name not in own}
        self._common[_LIST] = " ".join(sorted(own))
        self.ids: dict[str, str] = {}  # by tag, from a task's arrival until it is forgotten
        self._folders: dict[str, set[str]] = {}  # by tag
        self._tripwires: dict[str, Tripwire] = {}  # by tag
        self._spare_tripwires = [Tripwire()] if conventions.client_variables else []

    def add_common(self, shape: Shape) -> None:
        if not self._common.keys() <= shape.environment.keys():  # like tasks share their shape
            for name in self._common:
                shape.environment.setdefault(name, self._share(name, shape))

    def _share(self, name: str, shape: Shape) -> str:
        """A job that sizes itself by these variables must keep to its share."""
        value, conventions, cpus = self._common[name], self._conventions, max(shape.cpus, 1)
        if name == conventions.memory_variable and value.isdecimal():
            asked_mib = shape.memory_mib and max(shape.memory_mib, LEAST_SHARE_MIB)
            return str(asked_mib or int(value) * cpus // self._cpus)
        return str(cpus) if name in conventions.cpu_count_variables else value

    def own(self, task: Task) -> dict[str, str]:
        """Those that no other job has. An id or a folder that the job sets itself stands."""
        tag, given, own_id = task.tag, task.shape.environment, self.ids[task.tag]
        variables = {name: own_id for name in self._id_names if name not in given}
        for name, site_folder in self._site_folders.items():
            if name not in given:
                folder = variables[name] = os.path.join(site_folder, own_id)
                os.makedirs(folder, 0o700, exist_ok=True)
                self._folders.setdefault(tag, set()).add(folder)
        if names := self._conventions.client_variables:
            if tag not in self._tripwires:
                self._tripwires[tag] = self._spare_tripwires.pop() if self._spare_tripwires else Tripwire()
            variables.update(dict.fromkeys(names, self._tripwires[tag].path))
        return variables

    def has_called_system(self, tag: str) -> bool:
        return tag in self._tripwires and self._tripwires[tag].is_tripped

    def has_missed_its_id(self, tag: str, stderr: str) -> bool:
        """Whether it looked in vain for what only a real batch job has, such as a folder that the site makes."""
        own_id = self.ids[tag]
        return own_id in stderr and any(
            own_id in line and _NOT_THERE.match(line) for line in stderr.split("\n")
        )

    def forget(self, tag: str) -> None:
        self.ids.pop(tag, None)
        if tripwire := self._tripwires.pop(tag, None):
            if tripwire.is_tripped:
                tripwire.close()
            else:
                self._spare_tripwires.append(tripwire)
        for folder in self._folders.pop(tag, ()):
            with suppress(OSError):
                os.rmdir(folder)
                continue
            self._discard(folder)
