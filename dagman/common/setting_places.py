"""Where each setting is written, so that an error can name the file and the line."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dagman.common.problems import Place


class _Origin(NamedTuple):
    path: str
    text: str  # of the whole file
    keys: tuple[str, ...]  # from the top of the file down to the setting


class PlacedTable(dict[str, Any]):
    """A table that knows which file gave each of its keys. `overlay` and `only` keep that knowledge."""

    def __init__(self, values: Mapping[str, Any], origins: Mapping[str, _Origin]) -> None:
        super().__init__(values)
        self.origins = origins


def placed(table: Mapping[str, Any], path: str, text: str, above: tuple[str, ...] = ()) -> dict[str, Any]:
    """`table` was read from `text`."""
    values = {
        key: placed(value, path, text, (*above, key)) if isinstance(value, dict) else value
        for key, value in table.items()
    }
    return PlacedTable(values, {key: _Origin(path, text, (*above, key)) for key in table})


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = overlay(below[key], value) if both_tables else value
    kept = {key: origin for key, origin in _origins(below).items() if key not in above}
    return PlacedTable(merged, {**kept, **_origins(above)})


def only(table: Mapping[str, Any], is_kept: Callable[[str], bool]) -> dict[str, Any]:
    return PlacedTable({key: value for key, value in table.items() if is_kept(key)}, _origins(table))


def place_of(table: Mapping[str, Any], key: str) -> Place | None:
    """None for a key that comes from no file, as that of a flag."""
    origin = _origins(table).get(key)
    return Place(origin.path, _line_of(origin)) if origin else None


def _origins(table: Mapping[str, Any]) -> Mapping[str, _Origin]:
    return table.origins if isinstance(table, PlacedTable) else {}


def _line_of(origin: _Origin) -> int:
    """tomllib tells no lines. So each word that may be this key gets its line's number added, and the text is
    read again: the one that turns up in the right table is it. 0 if none does."""
    import tomllib

    *above, key = origin.keys
    spelling = re.compile(rf"""(?<![\w-]){re.escape(key)}(?=["']?[ \t]*+[]=.])""")
    mark = f"{key}-in-line-"
    lines = enumerate(origin.text.split("\n"), 1)
    marked = "\n".join(f"{mark}{number}".join(spelling.split(line)) for number, line in lines)
    try:
        table = tomllib.loads(marked)
        for name in above:
            table = table[name]
        return min(int(name.removeprefix(mark)) for name in table if name.startswith(mark))
    except (ValueError, KeyError):
        return 0
