"""Refusing what a newer version of dagman stored, in the same words for every format."""

from dagman.common.problems import InvalidInput, Place, Problem

UPGRADE = "Upgrade dagman. A newer version wrote it, and it was not touched."


def refuse_newer(what: str, found: int, known: int, place: Place) -> None:
    """Call it before anything is written. `what` is a noun, such as "journal"."""
    if found > known:
        raise InvalidInput(newer_format(what, found, known, place))


def newer_format(what: str, found: int, known: int, place: Place | None = None) -> Problem:
    message = f"this {what} has format {found}, and this dagman reads up to {known}"
    return Problem(message, place, UPGRADE)
