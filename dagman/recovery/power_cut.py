"""After a power cut: taking out of the journal the jobs whose files may not have reached the disk.

All that was decided after the first such job may rest on it, and goes too. None of that has left this machine
(see `syncing`), so the next manager simply decides it again. What users ordered stays, and so does what became of
jobs elsewhere.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from dagman.backend import AllocationChanged, Backend, Ended, Event, Notice, Started
from dagman.common.problems import DagmanError
from dagman.common.whole_files import replacing
from dagman.engine import facts
from dagman.folder.layout import RunFolder
from dagman.folder.lock import Lock
from dagman.journal.file import LastRun, last_sync, survey
from dagman.journal.records import decode, encode
from dagman.loading.backends import Backends
from dagman.recovery.replay import loader_for
from dagman.settings import LOCAL

_MOST_NAMES = 20
_ORDERS = facts.SteeringFact | facts.Paused | facts.ManagerStarted


def drop_unsynced_results(folder: RunFolder) -> str | None:
    """Call it with the lock held, before the journal is read for a new start. Returns what to tell the user."""
    run = survey(folder.journal).last_run
    if run is None or run.ended or (synced := last_sync(folder.journal, run)) is None:
        return None
    if synced.power_cut:
        return synced.power_cut
    on_this_host = _backends_on_this_host(folder, run)
    if not (kept := _kept_tags(on_this_host)):
        return None
    split = _JournalCut(run, kept, set(on_this_host), synced.length)
    for offset, line in _lines(folder.journal, run.offset):
        split.take(offset, line)
    mark = facts.FilesSynced(time.time(), split.trusted_length, _announcement(synced.time, split.repeated()))
    _replace_tail(folder.journal, split.trusted_length, [*split.kept_lines, encode(mark)])
    return mark.power_cut


def repair_for_views(folder: RunFolder) -> None:
    """For a run with no manager, so that no view calls a node done whose files a power cut has taken.
    Only on the manager's own host: from any other, telling a cut takes many seconds."""
    with suppress(OSError, DagmanError):  # the reader may not write here, or a new manager has come
        run = survey(folder.journal).last_run
        if run is None or run.ended or run.host != os.uname().nodename:
            return
        synced = last_sync(folder.journal, run)
        if synced and not synced.power_cut and _kept_tags(_backends_on_this_host(folder, run)):
            lock = Lock(folder)
            try:
                drop_unsynced_results(folder)
            finally:
                lock.release()


def _backends_on_this_host(folder: RunFolder, run: LastRun) -> dict[str, Backend]:
    loader = loader_for(run)
    return Backends(loader.options, loader.site, folder, run.started.run_id).on_this_host()


def _kept_tags(backends: dict[str, Backend]) -> dict[str, set[str]]:
    """For each that has met a power cut."""
    answers = {name: backend.kept_through_power_cut() for name, backend in backends.items()}
    return {name: tags for name, tags in answers.items() if tags is not None}


class _JournalCut:
    """Takes a run's lines in order, and finds where trust ends and what is kept of the rest."""

    def __init__(self, run: LastRun, kept: dict[str, set[str]], on_this_host: set[str], synced: int) -> None:
        self._root, self._kept, self._on_this_host, self._synced = run.opened.dag, kept, on_this_host, synced
        self.trusted_length = 0
        self.kept_lines: list[bytes] = []
        self._is_past_trust = False
        self._paths: dict[int, str] = {}  # of the sub-DAGs, by id
        self._nodes: dict[int, str] = {}  # by cluster
        self._live: dict[str, tuple[str, str]] = {}  # by tag: the backend and the node
        self._elsewhere: set[str] = set()  # the launches on other machines, where trust ends
        self._repeated: dict[str, None] = {}

    def take(self, offset: int, line: bytes) -> None:
        fact = decode(line)
        # Blocks that were never synced can reach the disk in any order, so damage there is the cut's doing.
        if not self._is_past_trust and offset >= self._synced and (fact is None or self._is_doubtful(fact)):
            self._is_past_trust = True
            self._elsewhere = {tag for tag, (name, _) in self._live.items() if name not in self._on_this_host}
        if not self._is_past_trust:
            self.trusted_length = offset + len(line)
        elif fact and self._stays(fact):
            self.kept_lines.append(line)
        if fact:
            self._follow(fact)

    def repeated(self) -> list[str]:
        return list(self._repeated)

    def _is_doubtful(self, fact: facts.Fact) -> bool:
        if not (isinstance(fact, Ended) and fact.tag in self._live):
            return False
        backend = self._live[fact.tag][0]
        return backend in self._kept and fact.tag not in self._kept[backend]

    def _stays(self, fact: facts.Fact) -> bool:
        if isinstance(fact, facts.DagStopping):  # an abort was decided by a job's end
            return fact.dag == self._root and fact.how != "aborted"
        if isinstance(fact, AllocationChanged):
            return True
        if isinstance(fact, Event) and not isinstance(fact, Notice):
            return fact.tag in self._elsewhere
        return isinstance(fact, _ORDERS)

    def _follow(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.DagOpened) and fact.parent:
            self._paths[fact.dag] = f"{self._paths.get(fact.parent, '')}{fact.node}/"
        elif isinstance(fact, facts.Submitted):
            self._nodes[fact.cluster] = self._paths.get(fact.dag, "") + fact.node
        elif isinstance(fact, facts.Launched):
            self._live[fact.tag] = fact.backend, self._nodes.get(int(fact.tag.partition(".")[0]), fact.tag)
        elif isinstance(fact, facts.ScriptLaunched):
            self._live[fact.tag] = (
                LOCAL,
                f"the {fact.kind.upper()} script of {self._paths.get(fact.dag, '')}{fact.node}",
            )
        elif isinstance(fact, Started | Ended) and fact.tag in self._live:
            backend, node = self._live.pop(fact.tag) if isinstance(fact, Ended) else self._live[fact.tag]
            if self._is_past_trust and backend in self._kept:
                self._repeated[node] = None


def _lines(path: str, offset: int) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        file.seek(offset)
        for line in file:
            yield offset, line
            offset += len(line)


def _announcement(synced_at: float, nodes: list[str]) -> str:
    more = [f"and {len(nodes) - _MOST_NAMES} more"] * (len(nodes) > _MOST_NAMES)
    named = f" These are known: {', '.join(chain(nodes[:_MOST_NAMES], more))}." if nodes else ""
    return (
        "The machine lost power or was restarted, or its disk was mounted anew. Jobs and scripts that ran on it after "
        f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(synced_at))} run again, unless their files are known to"
        f" have reached the disk.{named}"
    )


def _replace_tail(path: str, length: int, lines: list[bytes]) -> None:
    """In a copy, so that a second cut loses none of `lines`."""
    with open(path, "rb") as old, replacing(path, durable=True, mode=0o600) as new:
        shutil.copyfileobj(old, new)
        new.truncate(new.seek(length))
        new.writelines(lines)
        with suppress(OSError):  # the file system keeps no modes
            shutil.copystat(path, new.name)
