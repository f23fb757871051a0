"""The names of the users of this machine. In a container, a user often has none."""

import os
import pwd
from functools import cache


def user_name(user: int) -> str:
    """For a message."""
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return f"user {user}"


@cache
def own_name() -> str:
    """The Owner of our jobs."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return os.environ.get("USER") or str(os.getuid())
