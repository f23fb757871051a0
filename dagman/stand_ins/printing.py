"""-autoformat, -format, -long and -json, which condor_q, condor_history and condor_status share."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from dagman.common.problems import InvalidInput, Problem
from dagman.jobad import ad_file_text
from dagman.language.classad import UNDEFINED, Ad, Expr, Value, parse, tree, unparse
from dagman.language.classad.spelling import expression_of, unparse_for_ad_file
from dagman.stand_ins.flags import Given, ToolFlag, expression

T = TypeVar("T")
FLAGS = (
    ToolFlag("af", 2, "words", has_suffix=True),
    ToolFlag("autoformat", 5, "words", has_suffix=True),
    ToolFlag("attributes", 2, 1),
    ToolFlag("format", 1, 2),
    ToolFlag("long", 1),
    ToolFlag("json", 2),
    ToolFlag("wide", 1, has_suffix=True),  # nothing is ever cut short
)
_OPTIONS = "jlhVr,tng"
_CONVERSION = re.compile(r"%%|%([-+ #0]*[0-9]{0,4}(?:\.[0-9]{0,3})?)(?:ll?|h)?([A-Za-z])")
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\r": "\r", "\\\\": "\\", '\\"': '"'}


class AdSource(NamedTuple, Generic[T]):
    """How to look at a job, or at a machine."""

    reader: Callable[[Expr], Callable[[T], Value]]
    attributes: Callable[[T], Mapping[str, str]]  # as ClassAd text
    ids: Callable[[T], tuple[int, int]] | None = None


class Output:
    """What the flags of `FLAGS` ask for."""

    def __init__(self) -> None:
        self.form = ""  # "long", "json", "columns", or nothing for the command's own table
        self._options = ""
        self._columns: list[str] = []
        self._formats: list[tuple[str, Expr]] = []
        self._attributes: set[str] = set()

    def take(self, given: Given) -> None:
        """Other flags are passed over."""
        if given.name in ("af", "autoformat"):
            if strange := given.suffix.strip(_OPTIONS) or not given.values:
                message = "needs an attribute" if strange is True else f'has no option "{strange}"'
                raise InvalidInput(Problem(f"-{given.name} {message}", hint="Write it as -af:j JobStatus."))
            self._options += given.suffix
            self._columns += given.values
            self.form = self.form or "columns"
        elif given.name == "format":
            self._formats.append((given.values[0], expression(given.values[1])))
            self.form = self.form or "columns"
        elif given.name == "attributes":
            self._attributes.update(given.value.lower().replace(",", " ").split())
        elif given.name == "json" or (given.name == "long" and self.form != "json"):
            self.form = given.name

    def print(self, rows: Sequence[T], source: AdSource[T]) -> None:
        if self.form == "columns":
            if self._formats and self._columns:
                raise InvalidInput(Problem("-format and -af cannot be mixed", hint="Use one of them."))
            sys.stdout.writelines(
                self._formatted(rows, source) if self._formats else self._table(rows, source)
            )
            return
        ads = (self._chosen(source.attributes(row)) for row in rows)
        if self.form == "long":
            sys.stdout.writelines(f"{ad_file_text(ad)}\n" for ad in ads)
        elif rows:
            sys.stdout.writelines(f"{',' if index else '['}\n{_json(ad)}\n" for index, ad in enumerate(ads))
            print("]")

    def _chosen(self, attributes: Mapping[str, str]) -> dict[str, str]:
        wanted = self._attributes | {column.lower() for column in self._columns}
        names = sorted(attributes, key=str.lower)
        return {name: attributes[name] for name in names if not wanted or name.lower() in wanted}

    def _formatted(self, rows: Sequence[T], source: AdSource[T]) -> Iterator[str]:
        formats = [(_with_escapes(text), source.reader(each)) for text, each in self._formats]
        return (_by_format(text, read(row)) for row in rows for text, read in formats)

    def _table(self, rows: Sequence[T], source: AdSource[T]) -> Iterator[str]:
        options, headings = self._options, list(self._columns)
        cells = [self._cell(column, source) for column in self._columns]
        if "j" in options and (ids := source.ids):
            spelling = "%4d.%-3d" if "h" in options else "%d.%d"
            cells.insert(0, lambda row: spelling % ids(row))
            headings.insert(0, " ID")
        lines: Iterable[list[str]] = ([cell(row) for cell in cells] for row in rows)
        if "h" in options:
            lines = list(chain([headings], lines))
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
            lines = ([text.ljust(width) for text, width in zip(line, widths, strict=True)] for line in lines)
        after = "\n" if "n" in options else "," if "," in options else ""
        between = after + ("\t" if "t" in options else "" if "g" in options else " ")
        start = "\n" if "g" in options else ""
        return (f"{start}{between.join(line)}\n" for line in lines)

    def _cell(self, column: str, source: AdSource[T]) -> Callable[[T], str]:
        parsed, label = expression(column), f"{column} = " if "l" in self._options else ""
        if "r" not in self._options:
            read, spell = source.reader(parsed), _quoted if "V" in self._options else _plain
            return lambda row: label + spell(read(row))

        def raw(row: T) -> str:
            found = Ad(source.attributes(row)).lookup(parsed.key) if isinstance(parsed, tree.Name) else parsed
            return label + (unparse_for_ad_file(found) if found else "undefined")

        return raw


def _plain(value: Value) -> str:
    return str(value) if type(value) in (str, int) else _quoted(value)


def _quoted(value: Value) -> str:
    return unparse_for_ad_file(expression_of(value))


def _with_escapes(text: str) -> str:
    return re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), text)


def _by_format(text: str, value: Value) -> str:
    """A value that does not suit its conversion prints nothing, not even the text around it."""
    found = next((each for each in _CONVERSION.finditer(text) if each[2]), None)
    if found is None:
        return text.replace("%%", "%")
    flags, kind = found.groups()
    if kind in "vV":
        middle = f"%{flags}s" % (_plain if kind == "v" else _quoted)(value)
    elif kind == "s" and value is not UNDEFINED:
        middle = f"%{flags}s" % _plain(value)
    elif kind in "diuxXofeEgG" and isinstance(value, int | float) and math.isfinite(value):
        middle = f"%{flags}{kind}" % (value if kind in "feEgG" else int(value))
    else:
        return ""
    return text[: found.start()].replace("%%", "%") + middle + text[found.end() :].replace("%%", "%")


def _json(attributes: Mapping[str, str]) -> str:
    lines = ",\n".join(f'  "{name}": {_json_of_text(text)}' for name, text in attributes.items())
    return f"{{\n{lines}\n}}"


def _json_of_text(text: str) -> str:
    is_json = text.isdecimal() or (text[0] == text[-1] == '"' and text.count('"') == 2 and "\\" not in text)
    return text if is_json else _json_of(parse(text))


def _json_of(expr: Expr) -> str:
    if isinstance(expr, tree.ListOf):
        return f"[ {', '.join(map(_json_of, expr.parts()))} ]"
    if isinstance(expr, tree.RecordOf):
        fields = (f"{json.dumps(name)}: {_json_of(value)}" for name, value in expr.entries.values())
        return f"{{ {', '.join(fields)} }}"
    if isinstance(expr, tree.Constant):
        if expr.value is UNDEFINED:
            return "null"
        if isinstance(expr.value, str | int) or (isinstance(expr.value, float) and math.isfinite(expr.value)):
            return json.dumps(expr.value, ensure_ascii=False)
    if re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text := unparse(expr)):
        return text
    return f'"\\/Expr({json.dumps(text, ensure_ascii=False)[1:-1]})\\/"'
