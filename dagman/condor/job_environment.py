"""What the scripts and jobs of a run that a stand-in has started need, to find the stand-ins and the user's runs."""

import os
from collections.abc import Mapping
from dataclasses import replace

from dagman.common.stand_in_mark import FOLDER_VARIABLE
from dagman.job import Job

_PATH_OF_A_SHELL = "/usr/local/bin:/usr/bin:/bin"  # what it searches if it has no PATH, as jobs mostly do not
_HOMES = {"XDG_STATE_HOME": "~/.local/state", "XDG_CONFIG_HOME": "~/.config"}


class StandInEnvironment:
    """Only a launch gets it, so that a node's result is the same whichever command has started the run."""

    def __init__(self) -> None:
        self._folder = os.environ[FOLDER_VARIABLE]
        self._added = {
            name: os.environ.get(name) or os.path.expanduser(usual) for name, usual in _HOMES.items()
        }
        if settings := os.environ.get("DAGMAN_SETTINGS"):
            self._added["DAGMAN_SETTINGS"] = os.path.abspath(settings)
        # Like jobs share one environment, by which backends know them to be alike.
        self._last: tuple[Mapping[str, str], Mapping[str, str]] | None = None

    def added_to(self, job: Job) -> Job:
        if job.container or job.data:  # an image has its own PATH, and none of our files
            return job
        if self._last is None or self._last[0] is not job.environment:
            path = job.environment.get("PATH", _PATH_OF_A_SHELL)
            if self._folder not in path.split(os.pathsep):
                path = f"{self._folder}{os.pathsep}{path}"
            self._last = job.environment, {**self._added, **job.environment, "PATH": path}
        return replace(job, environment=self._last[1])
