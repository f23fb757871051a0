"""The texts of a journal that may hold secrets: reasons, stderr, and the values given to `dag edit`.

Colleagues read the journal, so those texts go to `private.UID` beside it, which only that user can read. Each is a
line of JSON, `[KEY, TEXT]`. In its place the journal has the redacted text and a reference:

    "reason":"cannot open ... No such file or directory [private UID:OFFSET:KEY]"

The random key tells the line that was meant from one that took its place after a power cut.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar, cast, get_args

from dagman.common.problems import InvalidInput, Problem
from dagman.common.users import user_name
from dagman.common.whole_files import replace_file, sync_folder
from dagman.engine.facts import Fact, NodeFailed, NodesEdited
from dagman.folder.layout import RunFolder, typed
from dagman.folder.permissions import PRIVATE, open_private
from dagman.journal.records import decode, opening_of
from dagman.journal.redaction import LEFT_OUT, is_shared_stderr, redacted, redacted_summary

REFERENCE_MARK = b" [private "
_REFERENCE = re.compile(r" \[private (\d+):(\d+):([0-9a-f]{8})\]\Z")
_UNREADABLE = re.compile(r" \[(the rest is private to [^\]]+|the rest is lost)\]\Z")
_SIZE = re.compile(r"[\d.]+ ?[KMGT]?i?B?", re.IGNORECASE)
# A batch system shows these to everyone who lists its queue.
_PUBLIC_COMMANDS = ("batch_name", "accounting_group", "accounting_group_user")
_TEXT_FIELDS = ("reason", "stderr", "text", "detail", "destination", "commands", "attributes", "options")
_FIELDS_OF: dict[type, tuple[str, ...]] = {
    kind: tuple(name for name in kind._fields if name in _TEXT_FIELDS) for kind in get_args(Fact)
}
_REMEMBERED_TEXTS = 256

F = TypeVar("F", bound=Fact)
Change = Callable[[str, str], str]  # from the name of a field or submit command and its text, to the new text


def _changed(fact: Fact, of_field: Change, of_command: Change) -> Fact:
    def of_commands(commands: Mapping[str, str]) -> dict[str, str]:
        return {name: of_command(name, value) for name, value in commands.items()}

    for name in _FIELDS_OF[type(fact)]:
        if not (value := getattr(fact, name)):
            continue
        new: Any = value
        if name in ("commands", "attributes"):
            new = of_commands(value)
        elif name != "options":
            new = of_field(name, value)
        elif "job_commands" in value:
            new = {**value, "job_commands": of_commands(value["job_commands"])}
        if new is not value:
            fact = fact._replace(**{name: new})
    return fact


class PrivateWriter:
    """Flush it before the journal. Its file is made when there is something to keep in it."""

    def __init__(self, journal: str) -> None:
        self._journal = journal
        self._path = _path(journal, os.geteuid())
        self._descriptor: int | None = None
        self._pending = bytearray()
        self._must_last = False
        self._reference = lru_cache(_REMEMBERED_TEXTS)(self._add)
        try:
            self._length = self._synced = os.path.getsize(self._path)
        except FileNotFoundError:
            self._length = self._synced = 0

    def hide(self, fact: Fact) -> Fact:
        """The fact as the journal is to have it."""
        for name in _FIELDS_OF[type(fact)]:
            if getattr(fact, name):
                return self._with_references(fact)
        return fact

    def _with_references(self, fact: Fact) -> Fact:
        def of_field(name: str, text: str) -> str:
            if name != "stderr":
                return text if (public := redacted(text)) == text else public + self._reference(text)
            if type(fact) is NodeFailed and is_shared_stderr(text, fact.error_file, self._journal):
                return text
            return LEFT_OUT + self._reference(text)

        return _changed(fact, of_field, self._hide_command)

    def flush(self) -> None:
        """After an error such as a full disk, calling it again goes on where it stopped."""
        while self._pending:
            if self._descriptor is None:
                self._descriptor = open_private(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW)
                sync_folder(os.path.dirname(self._path))
            written = os.pwrite(self._descriptor, self._pending, self._length)
            self._length += written
            del self._pending[:written]
        if self._must_last:
            self.sync()
            self._must_last = False

    def sync(self) -> None:
        """Put what has been flushed on the disk."""
        if self._descriptor is not None and (length := self._length) > self._synced:
            os.fsync(self._descriptor)
            self._synced = length

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _hide_command(self, name: str, value: str) -> str:
        if _is_public_command(name, value):
            return value
        self._must_last = True  # jobs need this value after a power cut, unlike a reason
        return LEFT_OUT + self._reference(value)

    def _add(self, text: str) -> str:
        key, offset = os.urandom(4).hex(), self._length + len(self._pending)
        self._pending += f"{json.dumps([key, text])}\n".encode()
        return f" [private {os.geteuid()}:{offset}:{key}]"


def _is_public_command(name: str, value: str) -> bool:
    is_size = name.startswith("request_") and _SIZE.fullmatch(value)
    return bool(is_size) or name in _PUBLIC_COMMANDS or redacted(value) == value


def without_private_commands(options: Mapping[str, Any]) -> dict[str, Any]:
    """A run's options, for a file that has no private part."""
    commands = {
        name: value if _is_public_command(name, value) else f"{LEFT_OUT} [the rest is lost]"
        for name, value in options.get("job_commands", {}).items()
    }
    return {**options, "job_commands": commands} if commands else dict(options)


def reveal(fact: F, journal: str) -> F:
    """A fact of this journal with its texts put back, as far as this user may read them."""
    if not _FIELDS_OF[type(fact)]:
        return fact

    def whole(_: str, text: str) -> str:
        if not (text.endswith("]") and (found := _REFERENCE.search(text))):
            return text
        user, offset, public = int(found[1]), int(found[2]), text[: found.start()]
        try:
            with open(_path(journal, user), "rb") as file:
                file.seek(offset)
                key, private = json.loads(file.readline())
            if key == found[3]:
                return str(private)
        except PermissionError:
            return f"{public} [the rest is private to {user_name(user)}]"
        except (FileNotFoundError, ValueError, TypeError):
            pass
        return f"{public} [the rest is lost]"

    return cast(F, _changed(fact, whole, whole))


def is_unreadable(value: str) -> bool:
    """Whether `reveal` could not put this value back."""
    return _UNREADABLE.search(value) is not None


def refuse_unreadable_edits(folder: RunFolder, offset: int) -> None:
    """Before going on with the run that begins at `offset`: its jobs must not start without their edits."""
    unreadable: dict[tuple[int, str, str, str], str] = {}
    with open(folder.journal, "rb") as journal:
        journal.seek(offset)
        opening = opening_of(NodesEdited)
        for fact in filter(None, (decode(line) for line in journal if line.startswith(opening))):
            edit = reveal(fact, folder.journal)
            assert isinstance(edit, NodesEdited)
            for name, value in edit.commands.items():
                for node in edit.nodes:
                    unreadable.pop((edit.dag, edit.inside, node, name), None)
                    if found := _UNREADABLE.search(value):
                        unreadable[edit.dag, edit.inside, node, name] = found[1].removeprefix("the rest ")
    for (_, inside, node, name), why in unreadable.items():
        file = typed(folder.dag_file)
        hint = (
            f'End the run with "dag stop {file}". Then "dag submit {file}" skips the finished nodes, '
            "and runs the others without edits. Nothing was changed."
        )
        raise InvalidInput(
            Problem(f'"dag edit" changed {name} of {inside}{node}, and the new value {why}', hint=hint)
        )


def store_status(folder: RunFolder, status: Mapping[str, Any]) -> None:
    """Write status.json for all who see the run and, where that leaves something out, the whole for its owner."""
    public = redacted_summary(status, folder.journal)
    if public != status:
        replace_file(folder.private_status, [json.dumps(status)], mode=PRIVATE)
    else:
        with suppress(FileNotFoundError):
            os.unlink(folder.private_status)
    replace_file(folder.status, [json.dumps(public)])


def _path(journal: str, user: int) -> str:
    return os.path.join(os.path.dirname(journal), f"private.{user}")
