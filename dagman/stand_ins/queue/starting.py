"""Where the queues are, and starting the manager of one.

`queues/KEY/N/` in the user's state folder is the Nth queue for one set of settings. Only the newest takes clusters.
It has its own copy of those settings, so that any later command can start its manager again.
"""

import os
import subprocess
import sys

from dagman.common.problems import DagmanError
from dagman.common.site import state_folder
from dagman.folder.layout import RunFolder
from dagman.folder.permissions import open_private
from dagman.stand_ins.calling_job import environment_for_manager

NAMED_SETTINGS = "named.toml"  # the copy of the file that DAGMAN_SETTINGS named
HOST_MARK = "@"  # in the KEY of a queue whose jobs run on the machine named after it


def queues_folder() -> str:
    return os.path.join(state_folder(), "queues")


def is_for_this_host(queue: RunFolder) -> bool:
    key = os.path.basename(os.path.dirname(os.path.dirname(queue.dag_file)))
    return key.partition(HOST_MARK)[2] in ("", os.uname().nodename)


def start_manager(queue: RunFolder) -> "subprocess.Popen[bytes]":
    """It takes over the jobs of one that has died, and ends at once if it is not needed."""
    folder = os.path.dirname(queue.dag_file)
    environment = environment_for_manager()
    environment.pop("DAGMAN_SETTINGS", None)
    if os.path.exists(named := os.path.join(folder, NAMED_SETTINGS)):
        environment["DAGMAN_SETTINGS"] = named
    output = open_private(_output_of(queue), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "dagman.stand_ins.queue.manager", queue.dag_file],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    finally:
        os.close(output)


def failure_of_manager(queue: RunFolder) -> DagmanError:
    with open(_output_of(queue), errors="replace") as file:
        last_words = "".join(file.readlines()[-5:]).rstrip()
    return DagmanError(f"error: the queue's manager has ended. {_output_of(queue)} says:\n{last_words}")


def _output_of(queue: RunFolder) -> str:
    return os.path.join(os.path.dirname(queue.dag_file), "output")
