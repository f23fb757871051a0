"""Making a node's record: its files are looked at as it begins, and again when it has succeeded."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from dagman.common.paths import is_device
from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder
from dagman.graph.spec import Inline, Kind
from dagman.loading.dags import Loader
from dagman.loading.jobs import Describer, RunNumbers
from dagman.results.files.listings import folder_of
from dagman.results.files.remote import RemoteFiles
from dagman.results.files.stamps import ANY_TIME, Stamper
from dagman.results.nodes.work import NodeWork, WorkReader, is_listed_by_program, reads_more
from dagman.results.programs.called_scripts import calls_of
from dagman.results.programs.command_words import CommandWords, is_source_code
from dagman.results.programs.python_imports import is_python_script, own_modules
from dagman.results.records.record import (
    ABSENT,
    NO_FILES,
    NOT_ASKED,
    PRESENT,
    Result,
    Stamp,
    Stamps,
    is_remote,
)
from dagman.results.records.salts import Salt, Salts

# An upgrade of the system, or another login node, must not make weeks of work run again.
_OF_THE_SYSTEM = (
    "/bin/",
    "/sbin/",
    "/usr/bin/",
    "/usr/sbin/",
    "/usr/lib",
    "/lib/",
    "/lib64/",
    "/etc/",
    "/proc/",
    "/sys/",
)
_MOST_FILES_OF_SHARED_FOLDER = 1000
_MOST_NAMES_LISTED = 300_000  # of one folder in one run, for the patterns in commands
_CALLS_THAT_SHOW_A_HABIT = 20  # of one function, that each changed a folder that they were given


def _is_of_the_system(path: str) -> bool:
    return path.startswith(_OF_THE_SYSTEM) or is_device(path)


class Begun(NamedTuple):
    work: NodeWork
    result: Result  # so far: it has only the files that were there, and as outputs the folders among them


class Observer:
    def __init__(self, loader: Loader) -> None:
        self.stamper = Stamper(RunFolder(loader.files[0]))
        self.remote = RemoteFiles(loader.site)
        # A rule can change a job's work as an edit of its file can.
        rules = (
            {"[[rules]]": repr([rule[0] for rule in loader.site["rules"]])} if "rules" in loader.site else {}
        )
        self.salts = Salts(loader.files, loader.options.job_commands)
        self.reader = WorkReader(
            self.stamper, self.remote, self.salts, {**loader.options.job_commands, **rules}
        )
        self._describer = Describer(loader, "", lambda _: None, run_programs=False)
        self._listing_describer = Describer(loader, "", lambda _: None)  # for `queue from PROGRAM |`
        self._large_folders: dict[str, str] = {}  # by key: the first node to have it as an output
        self._changed_by: Counter[tuple[str, str]] = Counter()  # by possible input and function
        self._last_description, self._its_text, self._it_reads_more = NO_FILES, "", False

    def work_as_then(
        self, dag: DagState, node: int, numbers: Sequence[object], salt: Salt | None = None
    ) -> NodeWork:
        """By today's files, but with the $(Cluster) and other numbers of an earlier run. Raises `InvalidInput`."""
        spec = dag.specs[node]
        has_jobs = not spec.noop and spec.kind is not Kind.SUBDAG
        is_listed = has_jobs and is_listed_by_program(self._text_of_description(dag, node))
        describer = self._listing_describer if is_listed else self._describer
        jobs = describer.jobs_as_then(dag, node, RunNumbers(*numbers)) if has_jobs else ()  # type: ignore[arg-type]
        return self.reader.work(dag, node, jobs, salt)

    def spelling(self, dag: DagState, node: int) -> Result:
        """Look before its description is read, so that an edit in between cannot pass for what was read."""
        lines, is_open = self.reader.lines(dag, node)
        if (key := self.reader.description(dag, node)) is None:
            source = dag.graph.sources[node]
            inputs = (
                self._read_by_programs(dag, node, source.text) if isinstance(source, Inline) else NO_FILES
            )
            return Result("", (), lines, NO_FILES, is_open, inputs)
        stamp = self.stamper.stamp(key)
        if self._last_description.get(key) is not stamp:  # most nodes share theirs with the one before
            self._last_description = {key: stamp} if stamp != ABSENT else NO_FILES
            self._its_text = "" if dag.specs[node].kind is Kind.SUBDAG else self.reader.text_of(key, stamp)
            self._it_reads_more = reads_more(self._its_text)
        inputs = self._read_by_programs(dag, node, self._its_text)
        return Result("", (), lines, self._last_description, is_open or self._it_reads_more, inputs)

    def _read_by_programs(self, dag: DagState, node: int, text: str) -> Stamps:
        if not (keys := self.reader.named_by_programs(dag, node, text)):
            return NO_FILES
        stamps = ((key, self.stamper.stamp_of_file(key)) for key in keys if not _is_of_the_system(key))
        return {key: stamp for key, stamp in stamps if stamp}

    def _text_of_description(self, dag: DagState, node: int) -> str:
        if key := self.reader.description(dag, node):
            return self.reader.text_of(key, self.stamper.stamp(key))
        return self.description_text(dag, node, Result())

    def description_text(self, dag: DagState, node: int, spelling: Result) -> str:
        source = dag.graph.sources[node]
        texts = (self.reader.text_of(key, stamp) for key, stamp in spelling.description.items())
        return source.text if isinstance(source, Inline) else "".join(texts)

    def begin(
        self, spelling: Result, work: NodeWork, numbers: Sequence[object], why: str, since: float
    ) -> Begun:
        """Folders are not walked again if they were after the time `since`."""
        stamper, inputs, folders = self.stamper, {**spelling.inputs}, {}
        possible, written = self._possible_inputs(work) if work.possible_inputs else ((), ())
        for key in (*work.inputs, *possible):
            stamp = Stamp(NOT_ASKED, time.time_ns()) if is_remote(key) else stamper.stamp_of_input(key, since)
            if stamp != ABSENT:
                inputs[key] = stamp
        for key in work.outputs:
            if key not in self._large_folders and stamper.is_folder(key):
                folders[key] = stamper.glance(key)
        programs, touched = self._programs(work)
        result = Result(
            work.spelled_parameters,
            numbers,
            spelling.lines,
            spelling.description,
            spelling.reads_more,
            inputs,
            programs,
            folders,
            touched=[*touched, *written],
            why=why,
            salt=work.salt.name,
            declared=tuple(work.outputs),
        )
        return Begun(work, result)

    def _possible_inputs(self, work: NodeWork) -> tuple[Sequence[str], Sequence[str]]:
        """Those to look at, and those that its function is known to write. Walking the folder that a function writes
        to for each of its calls would cost their number squared."""
        function = work.parameters.get("function", "")
        written = [
            key for key in work.possible_inputs if self._changed_by[key, function] >= _CALLS_THAT_SHOW_A_HABIT
        ]
        return [
            key for key in work.possible_inputs if key not in work.outputs and key not in written
        ], written

    def finish(self, name: str, begun: Begun, earlier: Result | None) -> Result:
        work, result = begun
        if not (work.inputs or work.outputs or result.inputs or result.programs or result.declared):
            return result
        stamper, programs, touched = self.stamper, {}, list(result.touched)
        for key, then in result.programs.items():
            if self._is_crowded(key):
                programs[key] = then
                touched.append(folder_of(key))
            elif (
                key in work.programs
                or stamper.glance(key)[:2] == then[:2]
                or self.is_never_written(key, work)
            ):
                programs[key] = then
            else:
                touched.append(key)
        # An input that was missing has come while the job waited or was held.
        inputs = {key: result.inputs.get(key) or self._late_input(key) for key in work.inputs}
        for key in result.inputs.keys() - inputs.keys():  # the possible ones
            if stamper.glance(key)[:2] == result.inputs[key][:2]:
                inputs[key] = result.inputs[key]
            else:
                touched.append(key)
                if (function := work.parameters.get("function")) and stamper.is_folder(key):
                    self._changed_by[key, function] += 1
        for key, inode in work.returning.items():
            if inode != stamper.inode(key):  # the job changed it, and its sandbox brought it back
                inputs[key] = stamper.stamp(key)
                touched.append(key)
        outputs: dict[str, Stamp] = {}
        for key in work.outputs:
            outputs |= self._made(name, key, result.outputs.get(key, ABSENT), earlier)
        return result._replace(
            inputs=inputs,
            programs=programs,
            outputs=outputs,
            touched=touched,
            declared=(),
            has_remote_files=any(map(is_remote, (*inputs, *work.outputs))),
        )

    def is_never_written(self, key: str, work: NodeWork) -> bool:
        """Whether a program that changed while its job ran was changed by its user. A command can build
        what a later one runs, but nothing comes before the first."""
        if key in work.programs or is_source_code(key):
            return True
        firsts = ((words.first_program, words.folders[0]) for words in work.commands)
        return any(word and self.stamper.key(word, folder) == key for word, folder in firsts)

    def take(self, dag: DagState, node: int, earlier: Result | None) -> Result:
        """The record of a node whose result is to count as current, whatever it was made with."""
        name, numbers = dag.path + dag.graph.names[node], (earlier and earlier.numbers) or RunNumbers()
        spelling, work = self.spelling(dag, node), self.reader.work(dag, node, ())
        with suppress(InvalidInput):  # then only its scripts count
            work = self.work_as_then(dag, node, numbers)
        work.written += earlier.touched if earlier else ()
        begun = self.begin(spelling, work, numbers, earlier.why if earlier else "", 0)
        result = self.finish(name, Begun(work, begun.result._replace(outputs=NO_FILES)), None)
        if earlier:  # a file that was edited by hand, or put there, does not become the node's own
            kept = {
                key: stamp for key, stamp in earlier.outputs.items() if stamp == ABSENT or self._is_there(key)
            }
            new = {key: PRESENT if self._is_there(key) else ABSENT for key in work.outputs if key not in kept}
            result = result._replace(outputs=kept | new)
        return result

    def _is_there(self, key: str) -> bool:
        return is_remote(key) or self.stamper.exists(key)

    def _late_input(self, key: str) -> Stamp:
        return Stamp(NOT_ASKED, time.time_ns()) if is_remote(key) else self.stamper.stamp_of_input(key)

    def _made(self, name: str, key: str, before: Stamp, earlier: Result | None) -> Stamps:
        """Of a folder, the files that are newer than all that it held before, or that were the node's already."""
        stamper = self.stamper
        if is_remote(key):
            return {key: Stamp(NOT_ASKED, time.time_ns())}
        if not stamper.is_folder(key):
            return {key: stamper.stamp(key)}
        # Walking it for each node would cost their number squared.
        if self._large_folders.get(key, name) != name:
            return {key: PRESENT}
        own = earlier.outputs if earlier else NO_FILES
        found = list(stamper.files_in(key))
        files = {
            each: stamper.stamp(each)
            for each, at in found
            if at.st_ctime_ns > before.changed_ns or each in own
        }
        if len(found) - len(files) > _MOST_FILES_OF_SHARED_FOLDER:
            self._large_folders[key] = name
        return {key: PRESENT, **files}

    def _programs(self, work: NodeWork) -> tuple[Stamps, Sequence[str]]:
        """The files that its commands name and that are there now, and apart from those, what it is known to write."""
        stamper, programs, missing = self.stamper, {}, []
        written = self.written(work)
        others = {*written, *work.inputs, *work.outputs}
        for key in work.programs + self.named(work):
            if key not in others and not _is_of_the_system(key):
                others.add(key)
                if stamp := self._stamp_of_pattern(key) if "*" in key else stamper.stamp_of_file(key):
                    programs[key] = stamp
                else:
                    missing.append(key)
        if programs or work.inputs or work.runs_python_code:
            self._add_called(work, programs, written)
        touched = (
            [key for key in dict.fromkeys(written) if key not in work.outputs and self._is_there(key)]
            if written
            else []
        )
        if stamper.has_walked_folders:  # so some node may have one as an input, to which this one adds
            folders = {key.rpartition("/")[0] for key in (*written, *missing) if key not in touched}
            touched += [key for key in folders if key and not is_remote(key) and stamper.is_folder(key)]
        return programs, touched

    def written(self, work: NodeWork) -> list[str]:
        written, key = work.written, self.stamper.key
        for words in work.commands:
            if words.written:
                written = written + [key(word, words.folders[-1]) for word in words.written if word]
        return written

    def named(self, work: NodeWork) -> list[str]:
        key = self.stamper.key
        return [
            key(word, folder) for words in work.commands for folder in words.folders for word in words.named
        ]

    def _stamp_of_pattern(self, key: str) -> Stamp | None:
        if key == "*" or not self.stamper.is_folder(folder_of(key)):  # a bare one mostly multiplies
            return None
        return (
            self.stamper.glance(key, ANY_TIME)
            if self._is_crowded(key)
            else self.stamper.stamp_of_program(key)
        )

    def _is_crowded(self, key: str) -> bool:
        """Looking at a folder of samples for the node of each would cost their number squared. Past a limit, the
        last look stands for a pattern, and what has come since is taken in when the run ends."""
        return "*" in key and self.stamper.listings.names_read[folder_of(key)] > _MOST_NAMES_LISTED

    def _add_called(self, work: NodeWork, programs: dict[str, Stamp], written: Collection[str]) -> None:
        """What its scripts run, load or import, in turn."""
        stamper, commands = self.stamper, [*work.commands]
        scripts = programs | {
            key: stamper.glance(key) for key in work.inputs if is_source_code(key) and not is_remote(key)
        }
        unseen = [*scripts]
        for key in unseen if commands else ():
            calls = calls_of(stamper.path(key), commands[0].folders[-1], scripts[key])
            commands += [calls.words] if calls.words else ()
            search_path = calls.words and not work.is_in_container and calls.words.search_path(commands[0])
            on_path = (
                self.reader.search_paths.programs(calls.words, search_path)
                if calls.words and search_path
                else ()
            )
            for called in map(stamper.key, (*calls.paths, *on_path)):
                is_known = called in scripts or called in written or called in work.outputs
                if not (is_known or _is_of_the_system(called)) and (stamp := stamper.stamp_of_file(called)):
                    scripts[called] = stamp
                    unseen.append(called)
                    if called not in work.inputs:
                        programs[called] = stamp
        for key in self._imported(commands, scripts):
            if key not in work.inputs and (stamp := stamper.stamp_of_file(key)):
                programs[key] = stamp

    def _imported(self, commands: Sequence[CommandWords], files: Stamps) -> list[str]:
        path = self.stamper.path
        scripts = [path(key) for key, stamp in files.items() if is_python_script(path(key), stamp)]
        modules = [name for words in commands for name in words.modules]
        code = {text for words in commands for text in words.python_code}
        if not (scripts or modules or code):
            return []
        roots = dict.fromkeys(root for words in commands for root in _roots(words))
        return [
            self.stamper.key(file) for file in own_modules(scripts, dict.fromkeys(modules), code, [*roots])
        ]


def _roots(words: CommandWords) -> list[str]:
    return [*words.python_path, *reversed(words.folders)]
