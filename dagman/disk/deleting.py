"""Deleting temporary files: only what their node's record lists, and only while it is as the node made it."""

import os
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from dagman.common.paths import folders_above
from dagman.disk.links import passed_by, real_place
from dagman.disk.model import PlanStep, Readers, Reading, TemporaryFile
from dagman.results.comparing.own_changes import Became
from dagman.results.files.listings import within
from dagman.results.files.stamps import Stamper
from dagman.results.records.history import History
from dagman.results.records.record import ABSENT, NO_FILES, PRESENT, Result, Stamp, Stamps, is_remote

Links = dict[str, list[str]]  # by real path: the outputs that are links to it, or into it
_MOST_REMEMBERED = 64


class Deletion(NamedTuple):
    """It is written to the journal first, and carried out once that is safe on the disk."""

    file: TemporaryFile
    files: dict[str, Stamp]  # by key, each as it looked then
    folder: Stamp | None  # likewise, if it is a folder
    removes_folder: bool
    changes: list[Became]
    kept: list[str]  # sentences on what stays
    link: str = ""  # the output that leads to it, if that is why


class _Made(NamedTuple):
    outputs: Stamps
    keys: list[str]  # of those, in order
    links: Links
    used_up: list[str]  # the files that were there for it to read, and are gone


class Deleter:
    def __init__(self, history: History, stamper: Stamper) -> None:
        self._history, self._stamper = history, stamper
        # One node may make thousands of files, and one group of thousands read them.
        self._made = lru_cache(_MOST_REMEMBERED)(self._read_made)
        self._group_links: WeakKeyDictionary[Readers, Links] = WeakKeyDictionary()

    def prepare(self, file: TemporaryFile, of_other_nodes: Container[str]) -> Deletion:
        """Changes nothing. The history must be up to date."""
        history, stamper, maker, top = self._history, self._stamper, file.maker.name, file.key
        deletion = Deletion(file, {}, None, False, [], [])
        made = self._made(maker, history.ended(maker))
        if not history.ended(maker) or top not in made.outputs:  # one that was only adopted never ran
            deletion.kept.append(f"{top} is not known to be made by {maker}")
            return deletion
        if link := self._link_to(file):
            deletion.kept.append(f"{top} is what the link {link} leads to")
            return deletion._replace(link=link)
        run_began_ns = history.time_of_run(maker) * 1e9
        made_since_ns = run_began_ns if top in file.maker.says.uncleared else 0
        used_up = next((key for key in made.used_up if self._is_users(key, file.maker, of_other_nodes)), "")
        for key in (top, *within(top, made.keys)):
            if (then := made.outputs[key]).size < 0:
                continue
            now = stamper.glance(key)
            if now == ABSENT:  # a reader has deleted it
                deletion.changes.append((key, then.size, then.modified_ns, ABSENT))
            elif self._is_behind_link(key, top) or self._is_of_other_node(key, top, of_other_nodes):
                continue
            elif then.changed_ns < made_since_ns:
                deletion.kept.append(f"{key} was there before {maker} ran")
            elif used_up and then.modified_ns < run_began_ns:  # as after `mv` or `gzip`
                deletion.kept.append(f"{key} may be all that is left of {used_up}")
            elif not stamper.is_as(key, now, then):
                deletion.kept.append(f"{key} has been changed since {maker} made it")
            else:
                deletion.files[key] = now
                deletion.changes.extend((key, *looks, ABSENT) for looks in {then[:2], now[:2]})
        return self._with_folder(deletion) if made.outputs[top] == PRESENT else deletion

    def carry_out(self, deletion: Deletion) -> tuple[list[Became], list[str]]:
        """Returns how its folder has changed, and sentences on what stays."""
        stamper, kept, top = self._stamper, [*deletion.kept], deletion.file.key
        for key, then in deletion.files.items():
            try:
                if stamper.glance(key)[:2] in (then[:2], ABSENT[:2]):
                    os.unlink(stamper.path(key))
                else:
                    kept.append(f"{key} has been changed since {deletion.file.maker.name} made it")
            except FileNotFoundError:
                pass
            except OSError as error:
                kept.append(f"{key} cannot be deleted: {error.strerror}")
        if deletion.folder is None:
            return [], kept
        path = stamper.path(top)
        for folder, _, _ in () if os.path.islink(path) else os.walk(path, topdown=False):
            if deletion.removes_folder or folder != path:
                with suppress(OSError):  # it holds a file that stays
                    os.rmdir(folder)
        now = stamper.stamp(top)
        return ([] if now[:2] == deletion.folder[:2] else [(top, *deletion.folder[:2], now)]), kept

    def _link_to(self, file: TemporaryFile) -> str:
        """An output of one of its readers, or of its maker, that is only a link to it."""
        path = self._stamper.path
        real = real_place(path(file.key))
        links = [self._links_of(file.maker)]
        for group in (group for group in file.groups if group.how is not Reading.POSSIBLE):
            if group not in self._group_links:
                self._group_links[group] = _merged(map(self._links_of, group.steps))
            links.append(self._group_links[group])
        keys = (key for each in links for key in each.get(real, ()))
        others = (key for key in keys if not f"{key}/".startswith(f"{file.key}/"))
        return next((key for key in others if os.path.islink(path(key))), "")

    def _links_of(self, step: PlanStep) -> Links:
        return self._made(step.name, self._history.ended(step.name)).links

    def _read_made(self, name: str, _ended: int) -> _Made:
        result, links = self._history.result(name), Links()
        outputs = result.outputs if result else NO_FILES
        for key in outputs:
            if os.path.islink(path := self._stamper.path(key)):
                for target in passed_by(path):
                    links.setdefault(target, []).append(key)
        began = self._history.attempt(name) or Result()
        read = (
            key
            for key, then in {**began.inputs, **began.programs}.items()
            if then.size > 0 and not is_remote(key)
        )
        lasting = (key for key in read if key not in self._history.temporary)
        return _Made(
            outputs, sorted(outputs), links, [key for key in lasting if self._stamper.glance(key).size <= 0]
        )

    def _with_folder(self, deletion: Deletion) -> Deletion:
        """A folder that was there when its job began stays, empty, since the job may count on it."""
        top, stamper = deletion.file.key, self._stamper
        began = self._history.attempt(deletion.file.maker.name)
        removes_folder = began is not None and top not in began.outputs
        if removes_folder or not stamper.exists(top):
            deletion.changes.append((top, *PRESENT[:2], ABSENT))
        if not stamper.is_folder(top):
            return deletion
        folder = stamper.glance(top)
        if removes_folder and all(key in deletion.files for key, _ in stamper.files_in(top)):
            deletion.changes.append((top, *folder[:2], ABSENT))
        return deletion._replace(folder=folder, removes_folder=removes_folder)

    def _is_users(self, read: str, reader: PlanStep, declared: Container[str]) -> bool:
        """A folder or a pattern may have been emptied of temporary files."""
        if reader.groups and ("*" in read or self._stamper.is_folder(read)):
            return False
        return not any(key in declared for key in (read, *folders_above(read)))

    def _is_behind_link(self, key: str, top: str) -> bool:
        """A job may link to a folder of the user's, whose files its record then lists."""
        while key != top:
            key = key.rpartition("/")[0]
            if os.path.islink(self._stamper.path(key)):
                return True
        return False

    def _is_of_other_node(self, key: str, top: str, declared: Container[str]) -> bool:
        while key != top:
            if key in declared:
                return True
            key = key.rpartition("/")[0]
        return False


def _merged(several: Iterable[Links]) -> Links:
    merged = Links()
    for links in several:
        for target, keys in links.items():
            merged.setdefault(target, []).extend(keys)
    return merged
