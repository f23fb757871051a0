"""The file that lists a run's allocations. Each is in it before the batch system hears of it, and until it is over.

    ["dagman-allocations", VERSION, RUN_ID, MANAGER, [AllocationRecord, ...]]

MANAGER counts the managers that have written it.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from dagman.backend import Context
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import refuse_newer
from dagman.common.whole_files import replace_file, sync_folder

_FORMAT = "dagman-allocations"
_VERSION = 1


class AllocationRecord(NamedTuple):
    tag: str  # of its launch
    group: str  # which jobs may share it
    cpus: int
    memory_mib: int  # for its jobs; 0 if they state none


class AllocationList:
    def __init__(self, context: Context) -> None:
        self.path = os.path.join(context.folder, "allocations")
        self.manager = 0
        self._run_id = context.run_id

    def read(self) -> list[AllocationRecord]:
        """Those that earlier managers of this run left."""
        try:
            with open(self.path, "rb") as file:
                _, version, *fields = json.load(file)
            refuse_newer("list of allocations", version, _VERSION, Place(self.path))
            run_id, manager, records = fields
            self.manager = manager + 1
            return [AllocationRecord(*record) for record in records] if run_id == self._run_id else []
        except FileNotFoundError:
            return []
        except OSError as error:
            raise InvalidInput(Problem(f"cannot read: {error.strerror}", Place(self.path))) from None
        except (ValueError, TypeError, RecursionError):
            hint = "Make sure that the batch system has none of this run's jobs left, then remove the file."
            raise InvalidInput(
                Problem("this list of allocations is damaged", Place(self.path), hint)
            ) from None

    def write(self, records: Iterable[AllocationRecord]) -> None:
        """Returns once it is durable, or raises OSError."""
        folder = os.path.dirname(self.path)
        os.makedirs(folder, exist_ok=True)
        text = json.dumps([_FORMAT, _VERSION, self._run_id, self.manager, list(records)])
        replace_file(self.path, [text, "\n"], durable=True)
        sync_folder(os.path.dirname(folder))

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)
