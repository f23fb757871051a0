"""Looking out for a run that stands still, and acting on it."""

import os
import shlex
import time
from collections import defaultdict

from dagman.common.units import plural
from dagman.engine.stall import closed_categories, facts_to_end_stall, left_waiting_for_room, stands_still
from dagman.engine.state.dag import JobState
from dagman.engine.state.steering import live_cluster
from dagman.folder.layout import SUFFIX, RunFolder, typed
from dagman.folder.lock import holder_of
from dagman.run.executor import Executor

_PAUSE_SECONDS = (1.0, 10.0)  # between two looks at a run that has not changed: at first, and at most
_NOTICE_SECONDS = 5.0  # for how long it waits for somebody else before the user is told


class StallWatch:
    def __init__(self, executor: Executor, *, wait_for_user: bool) -> None:
        """With `wait_for_user`, held jobs stay held, instead of being given up when nothing else moves."""
        self._executor = executor
        self._wait_for_user = wait_for_user
        self._journal_length = -1
        self._changed_at = self._due = 0.0  # by the monotonic clock
        self._has_told = False

    def look(self, now: float) -> None:
        """Call it a few times a second. A quiet run is looked at too: a hold can become final as time passes."""
        executor, engine, steady = self._executor, self._executor.engine, time.monotonic()
        if engine.busy or engine.root is None:
            return
        if executor.journal.length != self._journal_length:
            self._journal_length, self._changed_at, self._has_told = executor.journal.length, steady, False
        elif steady < self._due:
            return
        least, most = _PAUSE_SECONDS
        quiet_seconds = steady - self._changed_at
        self._due = steady + min(max(least, quiet_seconds), most)
        if facts := facts_to_end_stall(
            engine, now, wait_for_user=self._wait_for_user and not engine.root.stop
        ):
            for fact in facts:
                executor.record(fact)
            return
        if jobs := left_waiting_for_room(engine, now):
            self._unblock(jobs)
        if quiet_seconds >= _NOTICE_SECONDS and not self._has_told and (message := self._notice(jobs, now)):
            self._has_told = True
            executor.watcher.said(message)
            executor.on_trouble(message)

    def _unblock(self, jobs: list[JobState]) -> None:
        tags = defaultdict(list)
        for job in jobs:
            tags[job.backend].append(job.tag or "")
        has_failed = any(dag.failures for dag in self._executor.engine.dags.values())
        for name, theirs in tags.items():
            backend = self._executor.outboxes[name].backend
            backend.unblock(theirs, run_has_failed=has_failed, is_abandoned=self._is_abandoned)

    def _is_abandoned(self, backend_folder: str) -> bool:
        """Another DAG that is not running releases its lots only if its user goes on with it."""
        try:
            folder = RunFolder(os.path.dirname(backend_folder).removesuffix(SUFFIX))
            return not self._wait_for_user and holder_of(folder) is None
        except OSError:
            return False

    def _notice(self, jobs: list[JobState], now: float) -> str:
        """For a wait that somebody else must end."""
        engine, file = self._executor.engine, typed(self._executor.folder.dag_file)
        if jobs:
            return (
                f"Nothing runs, with {plural(len(jobs), 'node')} waiting: {jobs[0].waiting_reason}. The run goes on "
                "when a lot expires, or files or others' lots make way."
            )
        for dag in engine.dags.values():
            if dag.provisioner is not None and not dag.provisioned and live_cluster(dag, dag.provisioner):
                name = shlex.quote(dag.path + dag.graph.names[dag.provisioner])
                return (
                    f'The other nodes wait for the PROVISIONER. Once it is ready, "dag edit {file} {name} '
                    '+ProvisionerState=2" lets them start.'
                )
            for category in closed_categories(dag) if stands_still(engine, now) else ():
                limit = f"--category {shlex.quote(dag.path + category)}=N"
                return f'Nothing runs: a category is limited to 0. "dag throttle {file} {limit}" raises that.'
        return ""
