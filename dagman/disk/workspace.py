"""What planning asks, answered from the nodes' descriptions, their records and the files of this machine."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from stat import S_ISDIR, S_ISREG

from dagman.common.paths import folders_above
from dagman.common.problems import InvalidInput
from dagman.common.units import KIB
from dagman.disk.links import RealKeys
from dagman.disk.model import NodeFiles, PlanStep, Sizes
from dagman.engine.facts import DiskOrderChosen
from dagman.engine.state.dag import DagState
from dagman.graph.spec import Inline, Kind
from dagman.job import Job
from dagman.journal.file import records_since
from dagman.language.submit.parts.tracking import PASSES_VALUES_ON, temporary_names
from dagman.loading.jobs import Describer, RunNumbers
from dagman.results.comparing.assessment import Assessor
from dagman.results.nodes.work import NodeWork
from dagman.results.programs.called_scripts import calls_of
from dagman.results.programs.command_words import is_source_code
from dagman.results.records.history import History
from dagman.results.records.record import ABSENT, LOT, Result, Stamp, is_remote
from dagman.settings import LOCAL

_QUEUES_FROM_FILES = re.compile(r"^[ \t]*queue\b.*\b(?:matching|from)\b(?![ \t]*\()", re.I | re.M)
_MOST_SCRIPTS = 256
_LARGEST_VALUE_SEARCHED = 1 << 20


class LocalWorkspace:
    """Descriptions are read once, and again when their nodes begin. It changes nothing."""

    def __init__(self, assessor: Assessor, targets: Collection[str]) -> None:
        self.targets = frozenset(targets)
        self._assessor, self._loader, self._observer = assessor, assessor.loader, assessor.observer
        self.stamper = assessor.observer.stamper
        self._real_keys = RealKeys(self.stamper)
        self._keys_in_script = lru_cache(_MOST_SCRIPTS)(self._read_script)
        self._describer = Describer(self._loader, "", lambda _: None, run_programs=False)
        self.unusual_order: Sequence[str] = ()
        with suppress(FileNotFoundError, ValueError):  # there is no journal yet, or it is empty
            for _, fact in records_since(assessor.folder.journal, DiskOrderChosen, 0):
                self.unusual_order = fact.nodes
        self._files: dict[str, NodeFiles] = {}  # by full name
        self._parameters: dict[str, str] = {}
        self._sources: dict[str, list[str]] = {}  # of the transfers to this machine
        self._inners: dict[str, DagState | None] = {}
        self.runs_here = (self._loader.options.backend or self._loader.site.get("backend") or LOCAL) == LOCAL

    @cached_property
    def history(self) -> History:
        """With the runs before the last that started over, whose sizes still count."""
        return History(self._assessor.folder, whole=True)

    def close(self) -> None:
        if "history" in vars(self):
            self.history.close()

    def forget(self) -> None:
        self._files.clear()
        self._inners.clear()
        self._real_keys.forget()

    def forget_inside(self, dag: DagState) -> None:
        """Of a sub-DAG that has just opened. Costs only its own nodes."""
        self._inners.pop(dag.path[:-1], None)
        for name in map(dag.path.__add__, dag.graph.names):
            self._files.pop(name, None)
            self._inners.pop(name, None)

    def files_of(self, dag: DagState, node: int) -> NodeFiles:
        name = dag.path + dag.graph.names[node]
        if name not in self._files:
            spec, result = dag.specs[node], self.history.result(name)
            numbers = RunNumbers(*result.numbers) if result else RunNumbers()
            if (attempt := dag.attempts.get(node)) and attempt.cluster:
                began = self.history.attempt(name)
                numbers = RunNumbers(*began.numbers) if began else numbers
            try:
                has_jobs = not spec.noop and spec.kind is not Kind.SUBDAG
                jobs = self._describer.jobs_as_then(dag, node, numbers) if has_jobs else ()
                says = self._read(dag, node, jobs)
                if spec.noop and result:
                    says = says._replace(temporary=self._deleted_of(result))
                is_open = has_jobs and self._queues_from_files(dag, node)
                self._files[name] = says._replace(is_open=is_open)
            except InvalidInput:
                self._files[name] = NodeFiles(is_open=True, is_unreadable=True)
        return self._files[name]

    def described(self, dag: DagState, node: int, jobs: Sequence[Job]) -> NodeFiles:
        """By the jobs that are about to be submitted."""
        name = dag.path + dag.graph.names[node]
        with suppress(InvalidInput):  # a DATA node's file, which its backend will refuse
            self._files[name] = self._read(dag, node, jobs)._replace(description="")
        return self.files_of(dag, node)

    def inner(self, dag: DagState, node: int) -> DagState | None:
        own_name = dag.graph.names[node]
        if (name := dag.path + own_name) not in self._inners:
            self._inners[name] = None
            with suppress(InvalidInput):
                loaded = self._loader.inner(dag, node)
                if all(outer.dag.files != loaded.dag.files for outer, _ in dag.with_outer_nodes(node)):
                    self._inners[name] = self._loader.unopened(loaded, dag, own_name)
        return self._inners[name]

    def stays_done(self, name: str, after: Sequence[str]) -> bool:
        history = self.history
        opening = history.openings.get(f"{name.rpartition('/')[0]}/")
        if not history.stands(name) or (opening and opening.starts_over):
            return False
        return all(history.ended(parent) < history.began(name) for parent in after)

    def size_now(self, key: str) -> int | None:
        path = self.stamper.path(key)
        return sum(found.st_size for _, found in plain_files(path)) if os.path.lexists(path) else None

    def bytes_written(self, step: PlanStep, since_ns: int) -> int:
        """By a step that runs. A folder that stays is left out, since many nodes may share it."""
        path, lasting = self.stamper.path, map(self.stamper.path, step.says.outputs)
        tops = (*(path(file.key) for file in step.files), *filter(os.path.isfile, lasting))
        return sum(
            found.st_size for top in tops for _, found in plain_files(top) if found.st_ctime_ns >= since_ns
        )

    def size_of_sources(self, name: str) -> int | None:
        if not (sources := self._sources.get(name)):
            return None
        answers, glance = self._observer.remote.answers, self.stamper.glance
        if any(is_remote(key) and key not in answers for key in sources):
            self._observer.remote.ask(
                key for each in self._sources.values() for key in each if is_remote(key)
            )
        stamps = [answers.get(key) if is_remote(key) else glance(key, 0) for key in sources]
        sizes = [stamp.size for stamp in stamps if isinstance(stamp, Stamp) and stamp.size > 0]
        return sum(sizes) if len(sizes) == len(sources) else None

    def earlier_sizes(self, step: PlanStep) -> Sizes | None:
        result = self.history.result(step.name)
        if not result or result.parameters != self._parameters.get(step.name):
            return None
        stamper = self.stamper
        for key, then in result.programs.items():
            if (now := stamper.glance(key, 0)) != ABSENT and not stamper.is_as(key, now, then):
                return None
        for key, then in result.inputs.items():
            now = ABSENT if is_remote(key) else stamper.glance(key, 0)
            has_shrunk = 0 <= now.size < then.size / 2 and os.path.isfile(stamper.path(key))
            if has_shrunk or (now != ABSENT and now.size > then.size):
                return None
        return _sizes_in(result, step)

    def sizes_made(self, step: PlanStep) -> Sizes | None:
        self.history.catch_up()
        result = self.history.result(step.name)
        return result and _sizes_in(result, step)

    def _read(self, dag: DagState, node: int, jobs: Sequence[Job]) -> NodeFiles:
        observer, name = self._observer, dag.path + dag.graph.names[node]
        work = observer.reader.work(dag, node, jobs)
        self._parameters[name] = work.spelled_parameters
        value_file = jobs[0].tracking.value_file if jobs else ""
        value = value_file and self.stamper.key(value_file, jobs[0].folder)
        outputs = [key for key in work.outputs if _is_file_here(key) and key != value]
        # An input that it updates is the user's, and a folder that jobs run in holds more than it made.
        spared = {*work.updated, *work.programs}
        listed = {key for job in jobs for key in self._temporary_of(job) if key not in spared}
        temporary = tuple(key for key in outputs if key in listed)
        expected = ((each, job.folder) for job in jobs for each in job.supervision.expected_outputs)
        cleared = {self.stamper.key(*each) for each in expected if each[0]} if temporary else ()
        description = observer.reader.description(dag, node) or ""
        read = (description, *work.inputs, *work.updated, *work.programs)
        inputs = tuple(key for key in read if key and _is_file_here(key))
        named = tuple(dict.fromkeys([*work.possible_inputs, *observer.named(work), *work.written]))
        folders = {folder: None for key in temporary for folder in folders_above(key)}
        if jobs and jobs[0].data and outputs:
            self._sources[name] = [key for key in work.inputs if not key.startswith(LOT)]
        return NodeFiles(
            temporary,
            tuple(key for key in outputs if key not in listed),
            inputs,
            named,
            self._requested(dag, jobs, has_temporary=bool(temporary)),
            description,
            uncleared=tuple(key for key in temporary if key not in cleared),
            passes_values_on=bool(jobs) and PASSES_VALUES_ON in jobs[0].commands,
            is_target=name in self.targets,
            in_scripts=self._named_in_scripts(work, named),
            behind_links=tuple(self._real_keys.behind_links((*inputs, *named, *folders))),
            value=value,
            read_value=partial(_start_of_file, self.stamper.path(value)) if value else None,
        )

    def _named_in_scripts(self, work: NodeWork, named: Sequence[str]) -> tuple[tuple[str, ...], ...]:
        if not work.commands:
            return ()
        words, stamper, folder = work.commands[0], self.stamper, work.commands[0].folders[-1]
        run = (stamper.key(word, folder) for word in words.run if "/" in word)
        scripts = (*work.programs, *run, *filter(is_source_code, (*named, *work.inputs)))
        return tuple(
            self._keys_in_script(script, folder, stamp)
            for script in dict.fromkeys(scripts)
            if not is_remote(script) and (stamp := stamper.glance(script, 0)).size > 0
        )

    def _read_script(self, script: str, folder: str, stamp: Stamp) -> tuple[str, ...]:
        if not (words := calls_of(self.stamper.path(script), folder, stamp).words):
            return ()
        # A pattern with no folder is mostly one of a `case`.
        plain = (name for name in dict.fromkeys(words.named) if name and "$" not in name)
        names = [name for name in plain if "*" not in name.partition("/")[0]]
        keys = [self.stamper.key(name, each) for each in words.folders for name in names]
        return (*keys, *(real for _, real in self._real_keys.behind_links(keys)))

    def _deleted_of(self, result: Result) -> tuple[str, ...]:
        """A NOOP node has no description, but a reader may need what it once made."""
        deleted = self.history.temporary
        return tuple(key for key in result.outputs if key in deleted and not self.stamper.exists(key))

    def _temporary_of(self, job: Job) -> Iterator[str]:
        for name in temporary_names(job):
            path = self.stamper.path(key := self.stamper.key(name, job.folder))
            folders = (job.folder, os.path.dirname(self._loader.files[0]))
            if key != "." and not any(f"{folder}/".startswith(os.path.join(path, "")) for folder in folders):
                yield key

    def _requested(self, dag: DagState, jobs: Sequence[Job], *, has_temporary: bool) -> int | None:
        """Elsewhere, request_disk mostly means the scratch space of another host, which is not our free space."""
        root = dag
        while root.parent:
            root = root.parent
        if not (has_temporary or root.settings.max_disk or self.runs_here):
            return None
        return sum(job.resources.disk_kib for job in jobs) * KIB or None

    def _queues_from_files(self, dag: DagState, node: int) -> bool:
        source, key = dag.graph.sources[node], self._observer.reader.description(dag, node)
        if isinstance(source, Inline):
            return bool(_QUEUES_FROM_FILES.search(source.text))
        return bool(
            key and _QUEUES_FROM_FILES.search(self._observer.reader.text_of(key, self.stamper.glance(key)))
        )


def plain_files(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """The file itself, or those in a folder at any depth. No link is followed."""
    unseen = [top]
    while unseen:
        with suppress(OSError):
            found = os.lstat(path := unseen.pop())
            if S_ISREG(found.st_mode):
                yield path, found
            elif S_ISDIR(found.st_mode):
                unseen += [os.path.join(path, name) for name in os.listdir(path)]


def _start_of_file(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(_LARGEST_VALUE_SEARCHED)
    return b""


def _is_file_here(key: str) -> bool:
    return not (is_remote(key) or key.startswith(LOT))


def _sizes_in(result: Result, step: PlanStep) -> Sizes:
    temporary, lasting = dict.fromkeys((file.key for file in step.files), 0), 0
    for key, stamp in result.outputs.items():
        top = key
        while top and top not in temporary:
            top = top.rpartition("/")[0]
        if top:
            temporary[top] += max(stamp.size, 0)
        elif key != step.says.value:
            lasting += max(stamp.size, 0)
    return Sizes(tuple(temporary.values()), 0, lasting)
