"""Whether a file that a job only names, and that changed while the job ran, was written by the job or by its user.

No file says who wrote it, so signs decide. Unless they point to the job, the node keeps the stamp from before, and so
is not current. If the file changes under its next run too, it is the job's.
"""

import os
import re
from collections.abc import Callable
from typing import Literal

from dagman.results.files.stamps import Stamper
from dagman.results.nodes.observing import Begun
from dagman.results.programs.file_uses import FileUses
from dagman.results.records.record import Result, Stamp

Writer = Literal["job", "user", "either"]

_IS_SETTINGS_FILE = re.compile(
    r"(?i)\.(?:ini|cfg|conf|toml|nml)$|(?:config|settings|params?|parameters|options)[^/]*\.(?:ya?ml|json|txt|xml)$"
).search
_NAMES_OF_OUTPUTS = re.compile(
    r"(?i)(?<![a-z])(?:log(?:file)?|out(?:put|file)?|err|lock|db|sqlite|ckpt|checkpoint)s?(?![a-z])"
)
_CLOCK_SLACK_SECONDS = 2  # between this machine and the file's server


class EditedMeanwhile:
    def __init__(self, stamper: Stamper, was_running: Callable[[float], bool]) -> None:
        """`was_running` tells whether this run or any earlier one was going on at some time."""
        self._stamper, self._was_running = stamper, was_running
        self._edited: set[str] = set()  # the files that may have been edited by their user during this run

    def with_users_edits(self, begun: Begun, result: Result, earlier: Result, ended: float | None) -> Result:
        """`result` has all such files as `touched`. Nothing of the node ran after the time `ended`."""
        work, before = begun
        uses, read = FileUses(work.commands, self._stamper.key), {**before.inputs, **before.programs}
        is_same_work = earlier.parameters == before.parameters

        def writer_of(key: str) -> Writer:
            if key in earlier.edited_meanwhile or key in work.returning:
                return "job"
            if "*" in key:  # what other nodes have added to it is taken in when the run ends
                return "user" if uses.is_only_read(key) else "job"
            if (now := self._stamper.stamp_of_file(key)) is None:
                return "job"
            if ended and now.changed_ns > (ended + _CLOCK_SLACK_SECONDS) * 1e9:  # as while no manager ran
                return "user"
            if key in uses.written or key in earlier.touched:
                return "job"
            was_left_alone = key in earlier.programs or key in earlier.inputs
            if (was_left_alone and is_same_work) or uses.is_only_read(key) or _IS_SETTINGS_FILE(key):
                return "user"
            is_jobs = is_like_an_output(key, read[key]) or (
                not was_left_alone and self._was_made(key, read[key])
            )
            return "job" if is_jobs else "either"

        writers = {key: writer_of(key) for key in result.touched if key in read}
        edited = [key for key, writer in writers.items() if writer != "job"]
        self._edited.update(edited)
        return result._replace(
            inputs={**result.inputs, **{key: read[key] for key in edited if key in before.inputs}},
            programs={**result.programs, **{key: read[key] for key in edited if key in before.programs}},
            touched=[key for key in result.touched if key not in edited],
            edited_meanwhile=edited,
            perhaps_written=[key for key in edited if writers[key] == "either"],
        )

    def _was_made(self, key: str, then: Stamp) -> bool:
        """By the workflow, as when a job writes over what its last attempt left."""
        return key not in self._edited and self._was_running(then.modified_ns / 1e9)


def is_like_an_output(key: str, then: Stamp) -> bool:
    """Whether it had nothing to read, or is of a kind that nobody edits by hand."""
    return then.size == 0 or bool(_NAMES_OF_OUTPUTS.search(os.path.basename(key)))
