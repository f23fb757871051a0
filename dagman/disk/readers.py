"""Which steps read each temporary file. In doubt a step counts, since a file that goes too early is lost."""

import os
import re
from collections.abc import Iterable

from dagman.common.paths import folders_above
from dagman.disk.model import NodeFiles, PlanStep, Readers, Reading, StepProgress, TemporaryFile
from dagman.disk.steps import RunSteps
from dagman.results.files.listings import within

_END_OF_NAME = rb"[/\x94]"  # in a pickle, the second follows each string


class FileReaders:
    """Making one gives the steps their `files` and `groups`."""

    def __init__(self, steps: RunSteps) -> None:
        self.files: dict[str, TemporaryFile] = {}
        self.shared: list[str] = []  # called temporary, but also the output of another node
        self.groups: list[Readers] = []
        self.declared = {key for step in steps.all for key in step.says.outputs}  # all outputs, in the end
        self._find_files(steps.all)
        self._keys = sorted(self.files)
        self._found: dict[str, list[TemporaryFile]] = {}
        self._of_scripts: dict[tuple[str, ...], list[str]] = {}
        self._spelled = dict(pair for step in steps.all for pair in _linked_folders(step))
        if self.files:
            self._add_named(steps.all)
            self._add_children(steps.all)
            self._add_heirs(steps.all)
            self._add_open_descendants(steps.all)
            user = PlanStep()
            user.progress = StepProgress.LEFT_OUT
            self._join(
                Reading.POSSIBLE, [user], (file for file in self.files.values() if file.maker.says.is_target)
            )
            for subdag, inside in steps.repeating.items():
                self._add_next_round(subdag, set(inside))

    def keys_read(self, says: NodeFiles) -> list[str]:
        """The files, folders and patterns by which a node reaches temporary files."""
        own = {*says.temporary, *says.outputs}
        inputs, named = self._spellings(says.inputs, says), self._spellings(says.named, says)
        named += (key for script in says.in_scripts for key in self._read_by_script(script))
        exact = [key for key in (*inputs, *named) if key not in own and self._around(key)]
        several = [key for key in inputs if key not in own and self.matching(key)]
        for key in named:
            # `sort -T tmp tmp/a` reads only tmp/a, while `merge tmp` may read all that is there.
            if key not in own and key != "." and self.matching(key):
                is_only_the_place = any(each.startswith(f"{key}/") for each in (*exact, *own))
                several += [] if is_only_the_place else [key]
        return [*dict.fromkeys([*exact, *several])]

    def matching(self, key: str) -> list[TemporaryFile]:
        """The temporary file or folder that holds it, or those that it holds or fits."""
        if file := self._around(key):
            return [file]
        if key not in self._found:
            keys = (each for each in self._keys if each[0] != "/") if key == "." else within(key, self._keys)
            if not (found := [self.files[each] for each in keys] or self._with_fitting_files(key)):
                return found
            self._found[key] = found
        return self._found[key]

    def needed_by(self, step: PlanStep, says: NodeFiles) -> list[TemporaryFile]:
        """The files that must be there when it runs."""
        named = [file for key in self.keys_read(says) for file in self.matching(key)]
        likely = (file for group in step.groups if group.how is Reading.LIKELY for file in group.files)
        return [file for file in dict.fromkeys((*named, *likely)) if file.maker is not step]

    def _read_by_script(self, words: tuple[str, ...]) -> list[str]:
        """A script mostly serves many nodes, so a folder that it names is taken to be only their place."""
        if (keys := self._of_scripts.get(words)) is None:
            spellings = self._spellings(words, NodeFiles())
            keys = self._of_scripts[words] = [key for key in spellings if "*" in key or self._around(key)]
        return keys

    def _spellings(self, keys: Iterable[str], says: NodeFiles) -> list[str]:
        """With the real keys of those that lead through links, and each as the makers of files there name it."""
        real = dict(says.behind_links)
        found = [each for key in keys for each in ((key, real[key]) if key in real else (key,))]
        for key in [*found] if self._spelled else ():
            if folder := next(filter(self._spelled.__contains__, (key, *folders_above(key))), None):
                found.append(self._spelled[folder] + key.removeprefix(folder))
        return found

    def _find_files(self, steps: Iterable[PlanStep]) -> None:
        for step in steps:
            for key in step.says.temporary:
                if key in self.declared:
                    self.shared.append(key)
                self.declared.add(key)
                self.files[key] = TemporaryFile(key, step)
        for key in self.shared:
            self.files.pop(key, None)
        for file in self.files.values():
            file.maker.files.append(file)

    def _around(self, key: str) -> TemporaryFile | None:
        while key and key not in self.files:
            key = key.rpartition("/")[0]
        return self.files.get(key)

    def _with_fitting_files(self, pattern: str) -> list[TemporaryFile]:
        """The temporary folders in which a pattern such as `parts*/a.txt` may find files."""
        folder = pattern.rpartition("/")[0]
        return self.matching(folder) if "*" in folder else []

    def _join(self, how: Reading, steps: list[PlanStep], files: Iterable[TemporaryFile]) -> None:
        group = Readers(how, steps)
        group.files += files
        if steps and group.files:
            self.groups.append(group)
            for step in steps:
                step.groups.append(group)
            for file in group.files:
                file.groups.append(group)

    def _add_named(self, steps: Iterable[PlanStep]) -> None:
        readers: dict[str, list[PlanStep]] = {}
        for step in steps:
            for key in self.keys_read(step.says):
                readers.setdefault(key, []).append(step)
        for key, theirs in readers.items():
            self._join(Reading.NAMED, theirs, self.matching(key))

    def _add_children(self, steps: Iterable[PlanStep]) -> None:
        """A child may open a file without naming it. It is taken not to only if it names another output of that
        parent, and some node names this one."""
        for step in steps:
            if makers := [parent for parent in step.parents if parent.files and step.name]:
                named = {*step.says.inputs, *step.says.named}
                named.update(file.key for key in [*named] if (file := self._around(key)))
                files: list[TemporaryFile] = []
                for maker in makers:
                    names_another = not named.isdisjoint((*maker.says.temporary, *maker.says.outputs))
                    is_told = names_another or _is_inside(maker, step)
                    files += (file for file in maker.files if not (is_told and file.has_named_reader))
                self._join(Reading.LIKELY, [step], files)

    def _add_heirs(self, steps: Iterable[PlanStep]) -> None:
        """Some steps stand between a maker and its true children: a point where edges meet, the two ends of a
        sub-DAG, a node that passes values on, and a function that returns a file's name."""
        passed: dict[PlanStep, list[TemporaryFile]] = {}
        for step in steps:
            if step.is_subdag:
                inside = [parent for parent in step.parents if _is_inside(parent, step)]
                last = [parent for parent in inside if parent.children == [step]]
                files = [file for each in last for file in each.files if not file.has_named_reader]
                files += (file for each in last for file in passed.get(each, ()))
            elif step.says.passes_values_on or not step.name:
                files = [file for each in step.parents for file in (*each.files, *passed.get(each, ()))]
            elif step.says.read_value and step.groups:
                files = named_in_value(step)
            else:
                continue
            if step.subdag:  # whose nodes have told what they read, if they name it
                unnamed = (file for file in dict.fromkeys(files) if not file.has_named_reader)
                self._join(Reading.LIKELY, [step.subdag], unnamed)
            elif files:
                passed[step] = [*dict.fromkeys(files)]
                self._join(Reading.LIKELY, [child for child in step.children if child.name], passed[step])

    def _add_open_descendants(self, steps: list[PlanStep]) -> None:
        """Of the open steps after a maker only the last ones count, since the others end before them. A file that
        has its readers in its own sub-DAG does not wait for those outside."""
        if not any(map(_is_open, steps)):
            return
        below: dict[PlanStep, frozenset[PlanStep]] = {}  # in the same DAG, or deeper
        after: dict[PlanStep, frozenset[PlanStep]] = {}  # anywhere
        held: dict[frozenset[PlanStep], list[TemporaryFile]] = {}
        for step in reversed(steps):
            within_dag = [child for child in step.children if not _is_inside(step, child)]
            last_below, last_after = _joined(below, within_dag), _joined(after, step.children)
            itself = frozenset([step] if _is_open(step) else [])
            below[step], after[step] = last_below or itself, last_after or itself
            for file in step.files:
                if last := last_below if file.has_named_reader else last_after:
                    held.setdefault(last, []).append(file)
        for last, files in held.items():
            self._join(Reading.POSSIBLE, [*last], files)

    def _add_next_round(self, subdag: PlanStep, inside: set[PlanStep]) -> None:
        read = {file: None for step in inside for file in step.files_read() if file.maker not in inside}
        self._join(Reading.POSSIBLE, [subdag], read)


def named_in_value(step: PlanStep) -> list[TemporaryFile]:
    """Of the files that it reads. A pickled `Path` has its parts one by one, so only the last is looked for."""
    if not (step.says.read_value and step.children and (files := dict.fromkeys(step.files_read()))):
        return []
    value = step.says.read_value()
    names = ((file, os.fsencode(os.path.basename(file.key))) for file in files)
    return [
        file for file, name in names if name in value and re.search(re.escape(name) + _END_OF_NAME, value)
    ]


def _linked_folders(maker: PlanStep) -> list[tuple[str, str]]:
    """The real key of each folder around its temporary files, with its own name for it, where the two differ."""
    if not maker.says.behind_links:
        return []
    folders = {folder for file in maker.files for folder in folders_above(file.key)}
    return [(real, key) for key, real in maker.says.behind_links if key in folders]


def _is_open(step: PlanStep) -> bool:
    return step.says.is_open and step.progress is not StepProgress.DONE


def _is_inside(step: PlanStep, subdag: PlanStep) -> bool:
    return subdag.is_subdag and step.name.startswith(f"{subdag.name}/")


def _joined(sets: dict[PlanStep, frozenset[PlanStep]], steps: Iterable[PlanStep]) -> frozenset[PlanStep]:
    distinct = {sets[step] for step in steps if sets[step]}
    return distinct.pop() if len(distinct) == 1 else frozenset().union(*distinct)
