"""The names of this host's users."""

from __future__ import annotations

import pwd
from functools import lru_cache


def user_name(uid: int) -> str:
    """Its number if it has no name, as in many containers. `ls` and `ps` show the same."""
    try:
        return _listed_name(uid)
    except KeyError:
        return str(uid)


@lru_cache(maxsize=None)  # which keeps no failure: a directory service may be away only for a moment
def _listed_name(uid: int) -> str:
    return pwd.getpwuid(uid).pw_name
