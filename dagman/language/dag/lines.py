"""The lines of a DAG or settings file, read in blocks so that a huge file is never in memory."""

import re
from collections.abc import Iterable, Iterator

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.language.dag import limits
from dagman.language.text import open_text

_BLOCK = 1 << 18
_CONTINUED = re.compile(r"\\[ \t]*$", re.MULTILINE)


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//"))


def read_blocks(path: str, name: str, asker: Place | None = None) -> Iterator[list[str]]:
    """Lists of lines. One that is continued stands whole in the place of its first part, with blanks for the rest."""
    unfinished: list[str] = []
    try:
        with open_text(path) as file:
            lines_before = 0
            while block := file.read(_BLOCK):
                if "\0" not in block:
                    block += file.readline(limits.LINE_CHARACTERS)
                _refuse_junk(block, name, lines_before)
                lines = block.removesuffix("\n").split("\n")
                lines_before += len(lines)
                if unfinished or ("\\" in block and _CONTINUED.search(block)):
                    lines = list(_joined(lines, unfinished))
                yield lines
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(Problem(f"cannot read {name[:300]}: {cause}", asker, "Check the name.")) from None
    yield ["".join(unfinished)]


def _joined(lines: Iterable[str], unfinished: list[str]) -> Iterator[str]:
    for line in lines:
        if is_comment(line):
            if unfinished:
                unfinished.append("")
            else:
                yield line
            continue
        part = line.strip() if unfinished else line.rstrip()
        unfinished.append(part.removesuffix("\\"))
        if not part.endswith("\\"):
            yield "".join(unfinished)
            yield from [""] * (len(unfinished) - 1)
            unfinished.clear()


def _refuse_junk(block: str, name: str, lines_before: int) -> None:
    if (position := block.find("\0")) >= 0:
        message, hint = "this is not plain text: it is binary, or was saved as UTF-16", "Save it as UTF-8."
    elif (position := len(block) - 1) >= limits.LINE_CHARACTERS:
        message, hint = f"this line is longer than {limits.LINE_CHARACTERS:,} characters", "Split it."
    else:
        return
    raise InvalidInput(Problem(message, Place(name, lines_before + block.count("\n", 0, position) + 1), hint))
