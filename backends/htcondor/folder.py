"""What the backend keeps on disk: the event logs, where the jobs were sent, and a lock for condor_submit."""

import fcntl
import glob
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dagman._backends.htcondor.log import Log
from dagman._backends.worker.system import processes
from dagman._backends.worker.system.disks import sync_name
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import refuse_newer
from dagman.common.whole_files import replace_file

_VERSION = 1
_ASK_THE_OWNER = "Only the user who submitted the jobs of this run can go on with it."
_JOBS_PER_LOG = 5000  # a log is deleted when its jobs are over, so a long run does not pile them up
_NOTE_BYTES = 512
_LONGEST_SUBMIT_SECONDS = 600
_LONGEST_START_SECONDS = 120  # for a condor_submit whose manager died before it could write down its number


class CondorFolder:
    def __init__(self, path: str, run_id: str) -> None:
        self._path = path
        self._stem = os.path.join(path, run_id)
        self.logs: dict[Log, set[str]] = {}  # each with the launches that may still need it
        self._newest: Log | None = None
        self._room = 0
        self._origin: dict[str, object] = {}  # as written
        self._began_waiting = 0.0

    def check_origin(self, schedd: str | None) -> None:
        """Another schedd would not know our jobs, and we would take them for lost and run them again."""
        path = f"{self._stem}.json"
        try:
            with open(path, encoding="utf-8") as file:
                origin = json.load(file)
        except (FileNotFoundError, ValueError):  # it is complete before anything is submitted
            return
        except OSError as error:
            raise InvalidInput(
                Problem(f"cannot read: {error.strerror}", Place(path), _ASK_THE_OWNER)
            ) from None
        refuse_newer("file", origin["version"], _VERSION, Place(path))
        went = "the jobs of this run went to the schedd"
        if origin["schedd"] and origin["schedd"] != schedd:
            hint = f'Set schedd = "{origin["schedd"]}" under [htcondor] again, until this run is over.'
            raise InvalidInput(Problem(f"{went} {origin['schedd']}", hint=hint))
        if not schedd and origin["host"] != os.uname().nodename:
            hint = 'Go on there, or give that schedd\'s name under [htcondor], as schedd = "NAME".'
            raise InvalidInput(Problem(f"{went} of {origin['host']}", hint=hint))

    def adopt(self, tags: set[str]) -> None:
        for path in glob.glob(f"{glob.escape(self._stem)}.*.log"):
            if not os.access(path, os.R_OK):
                raise InvalidInput(Problem("cannot read: Permission denied", Place(path), _ASK_THE_OWNER))
            self.logs[Log(path)] = set(tags)

    def log_for(self, tags: list[str], schedd: str | None) -> str:
        origin = {"version": _VERSION, "host": os.uname().nodename, "schedd": schedd}
        os.makedirs(self._path, exist_ok=True)
        if origin != self._origin:
            replace_file(f"{self._stem}.json", [json.dumps(origin)], durable=True)
            self._origin = origin
        if self._newest is None or self._room <= 0:
            path = f"{self._stem}.{os.urandom(4).hex()}.log"
            # A later manager must find it before HTCondor has written to it. Hold reasons in it quote arguments.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            sync_name(path)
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
        """condor_submit inherits it, so it stays locked for as long as that runs, whatever becomes of us.
        For file systems without locks, `note_process` writes into it who runs."""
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
            return self._may_still_run(path)
        return False

    def _may_still_run(self, path: str) -> bool:
        self._began_waiting = self._began_waiting or time.monotonic()
        waited = time.monotonic() - self._began_waiting
        try:
            with open(path, encoding="utf-8") as file:
                host, pid, identity = json.load(file)
        except (OSError, ValueError):
            return waited < _LONGEST_START_SECONDS
        if not pid:
            return False
        if host == os.uname().nodename:
            return identity is not None and processes.identity(pid) == identity
        return waited < _LONGEST_SUBMIT_SECONDS


def note_process(lock: int, pid: int) -> None:
    """Which condor_submit has the lock. 0 says that it has ended."""
    with suppress(OSError):
        note = json.dumps([os.uname().nodename, pid, pid and processes.identity(pid)])
        os.pwrite(lock, note.ljust(_NOTE_BYTES).encode(), 0)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
