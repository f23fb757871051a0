"""Which queue a DAG's transfers use, where colleagues take turns to run it.

A queue holds its user's URLs and works with their credentials, so it is private. The DAG's first user has `queue`,
and each further one `queue.UID`. From then on, the file `last-user` belongs to whoever last queued a transfer.
"""

import os

from dagman.common.users import user_name
from dagman.common.whole_files import replace_file


class UserQueues:
    def __init__(self, folder: str) -> None:
        self._first, self._last_user = os.path.join(folder, "queue"), os.path.join(folder, "last-user")
        owner = _owner(self._first)
        is_a_colleagues = owner not in (None, os.geteuid()) and not os.access(self._first, os.W_OK)
        self.own = f"{self._first}.{os.geteuid()}" if is_a_colleagues else self._first
        self._is_noted = False

    def colleague_with_the_transfers(self) -> str | None:
        """The name of the user who last queued a transfer, unless that is this one."""
        user = _owner(self._last_user)
        if user is None and self.own != self._first:
            user = _owner(self._first)
        return None if user is None or user == os.geteuid() else user_name(user)

    def note_use(self) -> None:
        """Call it before queueing a transfer."""
        if not self._is_noted and self.colleague_with_the_transfers():
            replace_file(self._last_user, [], durable=True, many_writers=True)
        self._is_noted = True


def _owner(path: str) -> int | None:
    try:
        return os.stat(path).st_uid
    except OSError:
        return None
