"""The process that runs a queue: `python -m dagman.stand_ins.queue.manager FILE`."""

import os
import signal
import sys

from dagman.common.problems import DagmanError, Problem
from dagman.folder.layout import RunFolder
from dagman.folder.lock import Busy, Lock
from dagman.journal.file import survey
from dagman.run.manager import StopRequests
from dagman.run.submit import run_dag
from dagman.run.watcher import Watcher
from dagman.settings import Options

# A DAG's limits are for its nodes, and a cluster that is not submitted would be missing from condor_q.
_AS_A_SCHEDD = dict.fromkeys(
    ("max_jobs", "max_idle", "max_job_holds", "max_rescue_number", "starts_per_second"), 0
)


class _Printer(Watcher):
    def said(self, message: str | Problem) -> None:
        print(message, flush=True)


def manage(file: str) -> None:
    folder = RunFolder(file)
    try:
        lock = Lock(folder)
    except Busy:  # another command has started one at the same time
        return
    try:
        last = survey(folder.journal).last_run
        if last and last.ended:  # a new run would repeat the jobs that failed
            return
        stop_requests = StopRequests()
        signal.signal(signal.SIGTERM, lambda *_: stop_requests.add("leave"))
        options = Options((file,), _AS_A_SCHEDD, changed="keep")
        run_dag(options, os.path.dirname(file), _Printer(), stop_requests, wait_for_user=True, lock=lock)
    finally:
        lock.release()


if __name__ == "__main__":
    try:
        manage(sys.argv[1])
    except DagmanError as error:
        sys.exit(str(error))
