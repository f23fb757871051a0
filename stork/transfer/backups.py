"""Keeping the local files that a transfer replaces or deletes, for a caller that knows which of them matter."""

import itertools
import os
from collections.abc import Sequence

from dagman.common import kept_files
from dagman.common.transfer_errors import PermanentError
from stork.urls import Url


def back_up(url: Url, folders: Sequence[str], *, in_place: bool = False) -> None:
    """`folders` are as in `CopyOptions.backups`. The file becomes `FOLDER/N/its/whole/path`, with the lowest N
    that is free. One that is to be written `in_place` is copied."""
    if not (folders and url.is_local and os.path.isfile(url.path)):
        return
    folder, nearby = folders
    try:
        os.makedirs(folder, 0o700, exist_ok=True)  # the file may come from a private folder
        for number in itertools.count():
            place = os.path.join(folder, str(number), url.path.lstrip("/"))
            if not os.path.lexists(place):
                kept_files.keep(
                    url.path, place, kept_files.copy if in_place else kept_files.second_name, nearby
                )
                return
            if not in_place and os.path.exists(place) and os.path.samefile(place, url.path):
                return
    except OSError as error:
        cause = f"would be lost, and cannot be kept in {folder}: {error.strerror}"
        raise PermanentError(f"{cause}. Move it away, or delete it.", url) from None
