"""Whether a file that a job only names, and that changed while the job ran, was edited by its user.

Nothing tells who wrote a file, so it passes for the job's own unless there is a sign that the job only reads it.
Then the node keeps the stamp from before, and runs again. If the file changes under that run too, it is the job's.
"""

import re

from dagman.results.observing import Begun
from dagman.results.record import Result
from dagman.results.stamps import Stamper

_IS_SETTINGS_FILE = re.compile(
    r"(?i)\.(?:ini|cfg|conf|toml|nml)$|(?:config|settings|params?|parameters|options)[^/]*\.(?:ya?ml|json|txt|xml)$"
).search
_CLOCK_SLACK_SECONDS = 2  # between this machine and the file's server


def with_users_edits(
    begun: Begun, result: Result, earlier: Result | None, stamper: Stamper, ended: float | None
) -> Result:
    """`result` has all such files as `touched`. Nothing of the node ran after the time `ended`."""
    work, before = begun
    redirected = {stamper.key(word, words.folders[-1]) for words in work.commands for word in words.read}
    written = {
        stamper.key(word, folder)
        for words in work.commands
        for folder in words.folders
        for word in filter(None, words.edited)
    }
    is_same_work = earlier is not None and earlier.parameters == before.parameters

    def is_only_read(key: str) -> bool:
        if "*" in key or (stamp := stamper.stamp_of_file(key)) is None:
            return False
        if earlier and key in earlier.edited_meanwhile:
            return False
        if ended and stamp.changed_ns > (ended + _CLOCK_SLACK_SECONDS) * 1e9:  # as while no manager ran
            return True
        if key in written or (earlier and key in earlier.touched):
            return False
        if earlier and is_same_work and (key in earlier.programs or key in earlier.inputs):
            return True
        return key in redirected or bool(_IS_SETTINGS_FILE(key))

    changed = (key for key in result.touched if key in before.programs or key in before.inputs)
    edited = [key for key in changed if key not in work.returning and is_only_read(key)]
    return result._replace(
        inputs={**result.inputs, **{key: before.inputs[key] for key in edited if key in before.inputs}},
        programs={
            **result.programs,
            **{key: before.programs[key] for key in edited if key in before.programs},
        },
        touched=[key for key in result.touched if key not in edited],
        edited_meanwhile=edited,
    )
