"""The submit language: from the text of a description to `Job` values.

`sources` reads files, `syntax` makes statements of them and `reading` runs those into a table of
definitions. A `Scope` expands the table for one job, and `plan` assembles the job from parts, of which it
keeps all that no node can change.
"""

from dagman.language.submit.context import NodeContext
from dagman.language.submit.files import SubmitFiles

__all__ = ["NodeContext", "SubmitFiles"]
