"""How calls to the submit folder travel from a host that does not have it: as two files in the launch's stage.

The host writes `request`, which the manager fetches, and the manager sends `reply/answer`. Each is a line of JSON
and then any data. A call has a random id, by which its answer is known:

    request    [ID, OPERATION, ARGUMENTS]
    answer     [ID, ERRNO, LENGTH]           the length shows when all of it has arrived
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from typing import Any, Sequence

from ..protocol import line
from ..system import disks
from .submit_folder import SubmitFolder

FOLDER = "chirp"  # in the stage
REQUEST, REPLY, ANSWER = "request", "reply", "answer"
_PAUSE_SECONDS = (0.005, 0.2)  # the least and most between two looks


class Mailbox:
    """The host's end. A call waits for as long as the manager is away."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def call(self, operation: str, arguments: Sequence[Any], data: bytes = b"") -> bytes:
        call_id, request = os.urandom(8).hex(), f"{self._folder}/{REQUEST}"
        os.makedirs(self._folder, 0o700, exist_ok=True)
        with disks.replacing(request, mode=0o600) as file:
            file.write(line((call_id, operation, arguments)) + data)
        pause, longest = _PAUSE_SECONDS
        while (answer := self._answer_to(call_id)) is None:
            time.sleep(pause)
            pause = min(1.2 * pause, longest)
        os.unlink(request)
        number, data = answer
        if number:
            raise OSError(number, os.strerror(number))
        return data

    def _answer_to(self, call_id: str) -> tuple[int, bytes] | None:
        disks.refresh_folders([self._folder, f"{self._folder}/{REPLY}"])
        with suppress(OSError, ValueError), open(f"{self._folder}/{REPLY}/{ANSWER}", "rb") as file:
            answered, number, length = json.loads(file.readline())
            if answered == call_id and len(data := file.read()) == length:
                return number, data
        return None


class Answerer:
    """The manager's end. A request that is fetched twice is carried out once."""

    def __init__(self, folder: SubmitFolder) -> None:
        self._folder = folder
        self._call_id: object = None
        self._answer = b""

    def answer(self, request: bytes) -> bytes:
        """Raises ValueError or TypeError for what is no request."""
        head, _, data = request.partition(b"\n")
        call_id, operation, arguments = json.loads(head)
        if call_id != self._call_id:
            try:
                number, data = 0, self._folder.call(operation, arguments, data)
            except OSError as error:
                number, data = error.errno or 1, b""
            self._call_id, self._answer = call_id, line((call_id, number, len(data))) + data
        return self._answer
