"""Sources whose times are whole seconds: a file that is written twice within one second shows no change."""

import time

from stork.protocols.driver import Info, ProtocolDriver

_CLOCK_ERROR = 10.0  # seconds by which a server's clock may differ from ours
_MOMENT = 1e-4  # seconds


def may_change_unseen(driver: ProtocolDriver, info: Info) -> bool:
    """Whether the file, just described, could still be written again and keep its size and time."""
    if info.md5 or info.modified is None or driver.time_step < 1:
        return False
    return abs(time.time() - info.modified) < driver.time_step + _CLOCK_ERROR


def dated_earlier(info: Info) -> Info:
    """For the copy of such a file. As its time is then not its source's, any later sync compares their contents."""
    return info if info.modified is None else info._replace(modified=info.modified - _MOMENT)
