"""Orders to the scheduler, one file each. An order is accepted once its file is on the disk, and carried
out once the file is gone. A crash in between repeats it, so every order can be repeated."""

import json
import os
import time
from typing import Any

from stork.state.files import token, write_whole
from stork.state.folder import FORMAT, Folder

Order = dict[str, Any]

_last_stamp = 0


def post(folder: Folder, order: Order) -> str:
    """The path of the order's file. Names sort in the order of posting."""
    global _last_stamp
    _last_stamp = stamp = max(time.time_ns(), _last_stamp + 1)
    path = os.path.join(folder.inbox, f"{stamp:020}-{token()}.json")
    write_whole(path, json.dumps({"format": FORMAT, **order}, default=str).encode(), durable=True)
    return path


def read(path: str) -> Order:
    """Raises ValueError for a file that is no order of ours."""
    with open(path, "rb") as file:
        order = json.load(file)
    if not isinstance(order, dict) or order.get("format") != FORMAT:
        raise ValueError("it is not an order of a format that this Stork knows")
    return order


def is_pending(path: str) -> bool:
    # NFS may answer a `stat` from its cache, but not an `open`.
    try:
        os.close(os.open(path, os.O_RDONLY))
    except FileNotFoundError:
        return False
    return True
