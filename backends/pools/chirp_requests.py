"""Answering the Chirp requests for files that a job leaves in its stage, on a host without a shared folder."""

import time
from contextlib import suppress
from pathlib import Path

from dagman._backends.worker.chirp.mailbox import ANSWER, FOLDER, REPLY, REQUEST, Answerer
from dagman._backends.worker.chirp.submit_folder import SubmitFolder
from dagman._backends.worker.files import file_stream
from dagman._backends.worker.files.file_stream import Wire
from dagman._backends.worker.protocol import Task

_LINGER_SECONDS = 0.5  # after an answer, since one command of a job makes several requests
_LONGEST_TURN_SECONDS = 10.0  # other launches' files wait for the session
_PAUSE_SECONDS = 0.01


class ChirpRequests:
    def __init__(self, task: Task, stage: str) -> None:
        self.mailbox = f"{stage}/{FOLDER}"  # on the host
        self._tag = task.tag
        self._answerer = Answerer(SubmitFolder(task.shape))

    def answer(self, wire: Wire, transit: str) -> None:
        """Answer for as long as requests keep coming. `transit` is a folder to work in."""
        began = answered_at = time.monotonic()
        sent = b""
        while True:
            answer = self._next_answer(wire, transit)
            now = time.monotonic()
            if answer and answer != sent:
                Path(transit, ANSWER).write_bytes(answer)
                wire.say("put", f"{self._tag}/{FOLDER}/{REPLY}")
                file_stream.send(wire, f"{transit}/{ANSWER}", ANSWER)
                wire.say("end")
                file_stream.receive(wire, transit)
                sent, answered_at = answer, time.monotonic()
            elif not sent or now - answered_at > _LINGER_SECONDS:
                return
            if now - began > _LONGEST_TURN_SECONDS:
                return
            time.sleep(_PAUSE_SECONDS)

    def _next_answer(self, wire: Wire, transit: str) -> bytes:
        request = Path(transit, FOLDER, REQUEST)
        request.unlink(missing_ok=True)
        wire.say("get", self._tag, {f"{FOLDER}/{REQUEST}": 0}, None)
        with suppress(FileNotFoundError, ValueError, TypeError):  # the host removes one that is answered
            file_stream.receive(wire, transit)
            return self._answerer.answer(request.read_bytes())
        return b""
