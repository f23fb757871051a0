"""What a job may do through Chirp, by HTCondor's commands and attributes."""

from dagman.language.submit import expressions
from dagman.language.submit.parts.attributes import from_commands
from dagman.language.submit.parts.draft import Draft


def rights(draft: Draft) -> tuple[str, ...]:
    """Any of files, updates and delayed. HTCondor gives the last to every job. Here a job has it if it asks for
    any, or if its policy reads an attribute that only a delayed update would set: a port would cost every
    job time."""
    files = _wish(draft, "my.wantioproxy")
    if files is None:
        files = bool(draft.read("want_io_proxy", expressions.boolean))
    updates, delayed = _wish(draft, "my.wantremoteupdates"), _wish(draft, "my.wantdelayedupdates")
    if updates is None:
        updates = files
    if delayed is None:
        delayed = files or updates or any(map(_reads_delayed_update, draft.part(from_commands).values()))
    wishes = {"files": files, "updates": updates, "delayed": delayed}
    return tuple(right for right, is_wanted in wishes.items() if is_wanted)


def folders(draft: Draft) -> tuple[str, ...]:
    """Those of +LimitDirectoryAccess, which take the place of the job's own. HTCondor lets Chirp reach all the
    user's files, which a job's host should not."""
    definition = draft.table.get("my.limitdirectoryaccess")
    text = draft.read_from(definition, expressions.string) if definition else None
    return tuple(filter(None, map(str.strip, (text or "").split(","))))


def _wish(draft: Draft, attribute: str) -> bool | None:
    definition = draft.table.get(attribute)
    return draft.read_from(definition, expressions.maybe_boolean) if definition else None


def _reads_delayed_update(expression: str) -> bool:
    return "chirp" in expression.lower() and any(
        name.startswith("chirp") for name in expressions.references(expression)
    )
