"""What the backend keeps on disk: the event logs, where the jobs were sent, and a lock for condor_submit."""

import fcntl
import glob
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from backends.htcondor.log import Log
from dagman.problems import InvalidInput, Place, Problem

_VERSION = 1
_JOBS_PER_LOG = 5000  # a log is deleted when its jobs are over, so a long run does not pile them up
_LONGEST_SUBMIT_SECONDS = 120


class Folder:
    def __init__(self, path: str, run_id: str) -> None:
        self._path = path
        self._stem = os.path.join(path, run_id)
        self.logs: dict[Log, set[str]] = {}  # each with the launches that may still need it
        self._newest: Log | None = None
        self._room = 0

    def check_origin(self, schedd: str | None) -> None:
        """Another schedd would not know our jobs, and we would take them for lost and run them again."""
        path = f"{self._stem}.json"
        try:
            with open(path, encoding="utf-8") as file:
                origin = json.load(file)
        except (FileNotFoundError, ValueError):  # it is complete before anything is submitted
            return
        if origin["version"] > _VERSION:
            message = "this file was written by a newer version of dagman"
            raise InvalidInput(Problem(message, Place(path), "Upgrade dagman to go on with this run."))
        if origin["schedd"] and origin["schedd"] != schedd:
            hint = f'Set schedd = "{origin["schedd"]}" under [htcondor] again, until this run is over.'
            raise InvalidInput(
                Problem(f"the jobs of this run went to the schedd {origin['schedd']}", hint=hint)
            )
        if not schedd and origin["host"] != os.uname().nodename:
            hint = 'Go on there, or give that schedd\'s name under [htcondor], as schedd = "NAME".'
            raise InvalidInput(
                Problem(f"the jobs of this run went to the schedd of {origin['host']}", hint=hint)
            )

    def adopt(self, tags: set[str]) -> None:
        for path in glob.glob(f"{glob.escape(self._stem)}.*.log"):
            self.logs[Log(path)] = set(tags)

    def log_for(self, tags: list[str], schedd: str | None) -> str:
        if self._newest is None or self._room <= 0:
            os.makedirs(self._path, exist_ok=True)
            if not self.logs:
                with open(f"{self._stem}.json", "w", encoding="utf-8") as file:
                    json.dump({"version": _VERSION, "host": os.uname().nodename, "schedd": schedd}, file)
            path = f"{self._stem}.{os.urandom(4).hex()}.log"
            open(path, "xb").close()  # a later manager must find it before HTCondor has written to it
            self._newest, self._room = Log(path), _JOBS_PER_LOG
            self.logs[self._newest] = set()
        self._room -= len(tags)
        self.logs[self._newest].update(tags)
        return self._newest.path

    def forget(self, tags: set[str]) -> None:
        for log, users in list(self.logs.items()):
            users -= tags
            if not users and log is not self._newest:
                del self.logs[log]
                _remove(log.path)

    def clear(self) -> None:
        for path in glob.glob(f"{glob.escape(self._stem)}.*"):
            _remove(path)
        with suppress(OSError):
            os.rmdir(self._path)

    @contextmanager
    def submit_lock(self) -> Iterator[int]:
        """condor_submit inherits it, so it stays locked for as long as that runs, whatever becomes of us."""
        with open(f"{self._stem}.lock", "w+b") as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield file.fileno()

    def is_submitting(self) -> bool:
        """Whether a condor_submit still runs that an earlier manager started."""
        path = f"{self._stem}.lock"
        try:
            with open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        except OSError:  # a file system without locks
            return time.time() - os.path.getmtime(path) < _LONGEST_SUBMIT_SECONDS
        return False


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
