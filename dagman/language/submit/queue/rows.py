"""The rows of `queue ... from`: HTCondor's plain lines, and tables as spreadsheets and R save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from dagman.common.problems import InvalidInput, Place, Problem, nearest
from dagman.language.submit import limits
from dagman.language.submit.catalogue import treatment
from dagman.language.submit.syntax import BLANKS, standard_name

NAME = re.compile(r"\+?[A-Za-z_][\w.]*", re.A)

_FIELD_GAP = re.compile(r"[ \t]*+,[ \t]*|[ \t]+")
_UNIT_SEPARATOR = "\x1f"
_SEPARATORS = {
    ",": "commas",
    "\t": "tabs",
    ";": "semicolons",
    "|": "bars",
    _UNIT_SEPARATOR: "",
    " ": "blanks",
}
_STATED_SEPARATOR = re.compile(r'"?sep=([,;|\t])"?[,;]*\n', re.I)  # Excel's first line
_UNIT = re.compile(r"\s*[(\[].*", re.S)
_ONLY_A_UNIT = re.compile(r"-|\([^\d()]{1,12}\)|\[[^\d\[\]]{1,12}\]")
_TOTAL = re.compile(r"(?:Grand )?(?:Totals?|TOTALS?):?")
_SHELL_COMMANDS = re.compile(r"[^\s,;]*[\s,].*; ")  # in the last field, where semicolons separate nothing
_OPTION = re.compile(r"\s--?[A-Za-z]")
_RULE = re.compile(r"[-=:+| ]*---[-=:+| ]*")  # drawn under a header
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+")
_ONE_R_COLUMN = re.compile(r'"[^"\n]+"\n"[^"\n]+" [^ \n]')  # a title, then a row's name and value
_END_OF_DOS_FILE = "\x1a"
_SPREADSHEET_FILES = (".csv", ".tsv")
_LINES_TO_FIND_HEADER = 100


class ItemRow(NamedTuple):
    line: int
    fields: Sequence[str]


class Table(NamedTuple):
    names: tuple[str, ...]
    rows: list[ItemRow]


class MacrosInUse(NamedTuple):
    """What the description reads, by which a table's header is recognised."""

    mentioned: set[str]
    undefined: set[str]  # those that have no value and no default unless the table gives them one


def split_line(line: str, count: int) -> list[str]:
    """As HTCondor does: commas or blanks separate, and the last of `count` fields takes the rest."""
    if count < 2:
        return [line]
    fields = line.split(_UNIT_SEPARATOR) if _UNIT_SEPARATOR in line else _FIELD_GAP.split(line, count - 1)
    return [field.strip(BLANKS) for field in fields[:count]]


def refuse_misread_lines(lines: Sequence[tuple[int, str]], names: tuple[str, ...], file: str) -> None:
    """Lines without TABLE mean what they do to HTCondor. Refuse a table that this would turn into wrong values."""
    if not lines:
        return
    first_line, first = lines[0]
    if _is_header(first, names):
        hint = (
            'Write "queue from TABLE", or pass over the line with "from [1:]". '
            "If it is a job, give the variables other names."
        )
        raise _fault("this line is a header, and would run as a job", file, first_line, hint)
    for number, message in _misread_lines(lines, len(names), file.lower().endswith(_SPREADSHEET_FILES)):
        raise _fault(message, file, number, 'Give it a header with the names, and write "queue from TABLE".')


def _is_header(line: str, names: tuple[str, ...]) -> bool:
    """Whether it begins with these names, and is no command such as "train --rate 1"."""
    words = re.findall(r'[^\s,;"]+', line.lower())
    return words[: len(names)] == [name.lower() for name in names] and not _OPTION.search(line)


def _misread_lines(
    lines: Sequence[tuple[int, str]], count: int, is_spreadsheet: bool
) -> Iterator[tuple[int, str]]:
    """A file is a table if its name says so, or if each line has `count` fields under one separator."""
    last = lines[-1][1]
    for separator in ("\t", ";", ","):
        if separator not in last and (separator != "," or count > 1):
            continue
        if separator == ";" and not is_spreadsheet and _SHELL_COMMANDS.match(last):
            continue
        if separator != "\t" and not is_spreadsheet and _ends_in_lists(lines, separator, count):
            continue
        widths = [len(_cells(line, separator)) for _, line in lines]
        if not (max(widths) >= count if is_spreadsheet else set(widths) == {count} and count > 1):
            continue
        if widths[0] == 1 < count:
            yield lines[0][0], "this line stands above the table, and would run as a job"
        for number, line in lines:
            if _UNIT_SEPARATOR not in line and _is_misread(line, separator, count, is_spreadsheet):
                how = "without TABLE, commas and blanks separate fields, and quotes are kept"
                yield number, f"this is a table with {_SEPARATORS[separator]}, and would be misread: {how}"
        break
    for number, line in lines if count > 1 else ():
        fields = split_line(line, count) if '"' in line else ()
        if any(field.count('"') == 1 and field[0] == '"' for field in fields):
            yield number, "a quoted value here would be split at its blank, comma or line break"


def _ends_in_lists(lines: Sequence[tuple[int, str]], separator: str, count: int) -> bool:
    """Whether blanks separate all the fields of every line, so that this separator only occurs within the last,
    as in "b17 left.fq, right.fq"."""
    starts = (line.partition(separator)[0] for _, line in lines)
    return count > 1 and all('"' not in start and len(start.split()) >= count for start in starts)


def _is_misread(line: str, separator: str, count: int, is_spreadsheet: bool) -> bool:
    cells, fields = _cells(line, separator), split_line(line, count)
    if not is_spreadsheet:  # quotes around a whole field may be meant for the command that gets it
        fields = [field.strip('"') for field in fields]
    takes_the_rest = not is_spreadsheet or len(_trimmed(cells)) > count
    return bool(cells) and _padded(fields, count - takes_the_rest) != _padded(cells, count - takes_the_rest)


def read_table(
    text: str,
    file: str,
    first_line: int,
    names: tuple[str, ...],
    macros: MacrosInUse,
    warn: Callable[[Problem], None],
) -> Table:
    """`names` are those on the queue line, which stand for the columns in their order. Else the header names them."""
    separators = list(_SEPARATORS)
    if stated := _STATED_SEPARATOR.match(text):
        separators, text, first_line = [stated[1]], text[stated.end() :], first_line + 1
    wanted = set(names) or macros.undefined or macros.mentioned
    text = text.rstrip("\n").removesuffix(_END_OF_DOS_FILE)
    if _ONE_R_COLUMN.match(text):
        separator, header = " ", next(_rows(text, " ", file, first_line))
    else:
        separator, header = _find_header(text, separators, wanted, file, first_line)
    rows = [row for row in _rows(text, separator, file, first_line) if row.line > header.line]
    if rows and _RULE.fullmatch("".join(rows[0].fields)):
        del rows[0]
    if not rows:
        raise _fault("the table has no rows below its header", file, header.line, "Add some, or use NOOP.")
    titles = _trimmed(header.fields)
    if _has_row_names(text, titles, rows):
        rows = [ItemRow(line, fields[1:]) for line, fields in rows]
    if names and not titles[0] and len(titles) > len(names):  # row names under an empty title
        titles, rows = titles[1:], [ItemRow(line, fields[1:]) for line, fields in rows]
    place = Place(file, header.line)
    if names:
        _check_order(names, titles, place)
        _check_that_titles_are_no_values(names, titles, rows[0], place)
        columns = {name: column for column, name in enumerate(names)}
    else:
        columns = _columns(titles, macros, place)
        _check_macros(columns, titles, macros, place)
    width = len(names) if 0 < len(names) < len(titles) else len(titles)
    is_typed = separator == "," and '"' not in text  # a program would have written every field
    if all(len(row.fields) < len(titles) for row in rows):
        message = (
            f"the header has {len(titles)} columns between {_SEPARATORS[separator]}, and no row has so many"
        )
        raise _fault(
            message, file, header.line, "Use one separator throughout, and give every row each field."
        )
    _refuse_notes(rows, len(titles), file)
    table = Table(tuple(columns), [])
    for row in rows:
        fields = _fitted(row, titles, is_typed, file, warn)
        fields[width - 1 :] = [separator.join(fields[width - 1 :])]
        table.rows.append(ItemRow(row.line, [fields[column].strip(BLANKS) for column in columns.values()]))
    return table


def _rows(text: str, separator: str, file: str, first_line: int, *, strict: bool = True) -> Iterator[ItemRow]:
    """Those that are not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.FILE_CHARACTERS))
    is_padded = separator == " " or f'{separator} "' in text
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=is_padded, strict=strict)
    line = first_line
    try:
        for fields in reader:
            if "".join(fields).strip(BLANKS):
                yield ItemRow(line, fields)
            line = first_line + reader.line_num
    except csv.Error:
        message = "a quoted value in this row is never closed, or text follows its closing quote"
        raise _fault(
            message, file, line, 'Put quotes around the whole value, and write "" for one in it.'
        ) from None


def _find_header(
    text: str, separators: list[str], wanted: set[str], file: str, first_line: int
) -> tuple[str, ItemRow]:
    """The row that has the most of the wanted names, under any separator. Titles may stand above it."""
    start = "".join(islice(io.StringIO(text), _LINES_TO_FIND_HEADER))
    candidates = []
    for separator in separators:
        rows = list(_rows(start, separator, file, first_line, strict=False))
        widths = [len(_trimmed(row.fields)) for row in rows]
        for position, row in enumerate(rows):
            width, below = widths[position], widths[position + 1 :]
            if separator == " " and (width == 1 or re.search(r"[,\t;|]", "".join(row.fields))):
                continue
            found = len(wanted & {name for title in row.fields for name in _spellings(title)})
            fits = bool(below) and below[0] - width in (0, 1)
            if separator != " " or fits:
                candidates.append(((found, -row.line, width > 1 and separator != " ", fits), separator, row))
    if not candidates:
        raise _fault(
            "the table is empty", file, 0, "Give it a header with the names, and a row for each job."
        )
    # Without a name to go by, a title is a row of one cell.
    if not max(score[0] for score, _, _ in candidates):
        candidates = [each for each in candidates if each[0][2]] or candidates
    _, separator, header = max(candidates, key=lambda candidate: candidate[0])
    return separator, header


def _has_row_names(text: str, titles: list[str], rows: list[ItemRow]) -> bool:
    """R's write.table begins each row with its name, in quotes, and gives that column no title."""
    if not titles[0] or any(len(row.fields) != len(titles) + 1 for row in rows):
        return False
    return (
        all(f'"{row.fields[0]}"' in text for row in rows[:10])
        and f'"{titles[0]}"' in text
        and any(row.fields[-1] for row in rows)
    )


def _fitted(
    row: ItemRow, titles: list[str], is_typed: bool, file: str, warn: Callable[[Problem], None]
) -> list[str]:
    """One field for each title. In a table that was typed, the last may hold commas or be left out, as for HTCondor."""
    fields, width = list(row.fields), len(titles)
    if _trimmed(fields) == titles:
        raise _fault("this row repeats the header", file, row.line, "Remove it.")
    if len(fields) == width:
        return fields
    message = f"this row has {len(fields)} field{'s' * (len(fields) > 1)}, and the header has {width}"
    if len(fields) < width:
        problem = Problem(message, Place(file, row.line), "Give it every field, even those that are empty.")
        if not is_typed:
            raise InvalidInput(problem)
        warn(problem._replace(message=f"{message}, so its last variables are empty", warning=True))
        return _padded(fields, width)
    surplus = fields[width : len(_trimmed(fields))]
    if surplus and not (is_typed and all(field.startswith(" ") for field in surplus)):
        hint = "Put double quotes around a value that holds the separator, and give a column of row names a title."
        raise _fault(message, file, row.line, hint)
    return [*fields[: width - 1], ",".join([fields[width - 1], *surplus])]


def _columns(titles: list[str], macros: MacrosInUse, place: Place) -> dict[str, int]:
    """The column of each variable."""
    spellings = [_spellings(title) for title in titles]
    exact = [standard_name(title) if NAME.fullmatch(title) else None for title in titles]
    pairs = [(name, column) for column, name in enumerate(exact) if name]
    for column, names in enumerate(spellings):
        if exact[column]:
            continue
        if commands := [name for name in names if name.startswith("request_") and treatment(name)]:
            message = f"the title of column {column + 1} is not quite the command {commands[-1]}"
            raise InvalidInput(
                Problem(message, place, "Give it just that name, and put any unit in its values.")
            )
        for name in names:
            if name in macros.mentioned and name not in exact:
                if treatment(name):
                    message = f"column {column + 1} would set the submit command {name}"
                    raise InvalidInput(Problem(message, place, "Give it another title, or just that name."))
                pairs.append((name, column))
    for name, count in Counter(name.lower() for name, _ in pairs).items():
        if count > 1 and (name in macros.mentioned or name.startswith("my.") or treatment(name)):
            raise InvalidInput(Problem(f'{count} columns are named "{name}"', place, "Rename all but one."))
    return dict(pairs)


def _check_macros(columns: dict[str, int], titles: list[str], macros: MacrosInUse, place: Place) -> None:
    """A macro that no column defines would be empty in every job."""
    spare = [
        names[0] for title in titles if (names := _spellings(title)) and macros.mentioned.isdisjoint(names)
    ]
    for name in sorted(macros.undefined - {name.lower() for name in columns}):
        meant = nearest(name, spare) or next((other for other in spare if name in other.split("_")), None)
        message = f'the table has no column "{name}", so $({name}) would be empty'
        hint = f"Give the table a header that names it, or write $({name}:) if it may be empty."
        raise InvalidInput(Problem(message, place, f"Did you mean $({meant})? {hint}" if meant else hint))


def refuse_rows_that_are_no_jobs(first: ItemRow, last: ItemRow, file: str) -> None:
    """Units under the header, and totals at the end."""
    cells = [cell for cell in first.fields if cell]
    if cells and all(map(_ONLY_A_UNIT.fullmatch, cells)):
        hint = 'Remove it, or pass over it with "from TABLE [1:]".'
        raise _fault("this row holds units, and would run as a job", file, first.line, hint)
    if last is not first and _TOTAL.fullmatch(next(filter(None, last.fields), "")):
        hint = 'Remove it, or pass over it with "from TABLE [:-1]".'
        raise _fault("this row holds totals, and would run as a job", file, last.line, hint)


def _refuse_notes(rows: list[ItemRow], width: int, file: str) -> None:
    """A comment among the rows, and a note under them, which an empty row sets apart. Each fills only one cell."""
    notes = takewhile(lambda row: len(_trimmed(row.fields)) == 1, reversed(rows))
    end = len(rows) - sum(1 for _ in notes)
    for position, row in enumerate(rows if width > 1 else ()):
        is_comment = len(row.fields) < width and row.fields[0].lstrip(BLANKS).startswith(("#", "```"))
        if is_comment or (0 < end <= position and _has_empty_row_between(rows[position - 1], row)):
            hint = "Remove it. If it is a job, give it every field, and leave no empty row above it."
            raise _fault("this row looks like a note, and would run as a job", file, row.line, hint)


def _has_empty_row_between(upper: ItemRow, lower: ItemRow) -> bool:
    return lower.line > upper.line + 1 + sum(field.count("\n") for field in upper.fields)


def _check_that_titles_are_no_values(
    names: tuple[str, ...], titles: list[str], first: ItemRow, place: Place
) -> None:
    """With names on the queue line, nothing else would show that a table lacks its header, and so loses a job."""
    if any(name.lower() in _spellings(title) for name in names for title in titles):
        return
    for title, value in zip(titles, first.fields, strict=False):
        value = value.strip(BLANKS)
        are_numbers = _NUMBER.fullmatch(title) and _NUMBER.fullmatch(value)
        if are_numbers or (title and re.sub(r"[0-9]+", "0", title) == re.sub(r"[0-9]+", "0", value)):
            message = (
                "this row is taken for the header and would not run, but it looks like the rows below it"
            )
            raise InvalidInput(Problem(message, place, "Put a header with the names above the first job."))


def _check_order(names: tuple[str, ...], titles: list[str], place: Place) -> None:
    spellings = [_spellings(title) for title in titles]
    places = [next((at for at, each in enumerate(spellings) if name.lower() in each), None) for name in names]
    is_moved = any(found not in (None, column) for column, found in enumerate(places))
    if is_moved or len(names) > len(titles) or (len(names) < len(titles) and places[-1] is not None):
        message = "the names on the queue line do not match the columns of this header, in their order"
        raise InvalidInput(Problem(message, place, 'Leave them out: "queue from TABLE" takes the header\'s.'))


def _spellings(title: str) -> list[str]:
    """The macros that a title may stand for: "Read length (bp)" is read_length_bp or read_length."""
    title = title.strip(BLANKS).strip('"')
    if NAME.fullmatch(title):
        return [standard_name(title).lower()]
    names = ("_".join(re.findall(r"[a-z0-9]+", text.lower())) for text in (title, _UNIT.sub("", title)))
    return list(dict.fromkeys(filter(None, names)))


def _cells(line: str, separator: str) -> list[str]:
    """Nothing for a line that is no row of a table."""
    try:
        (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
    except csv.Error:
        return []
    return [cell.strip(BLANKS) for cell in cells]


def _trimmed(fields: Sequence[str]) -> list[str]:
    """Without the empty columns at the end, which spreadsheets add."""
    cells = [field.strip(BLANKS) for field in fields]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _padded(fields: list[str], width: int) -> list[str]:
    return fields[:width] + [""] * (width - len(fields))


def _fault(message: str, file: str, line: int, hint: str) -> InvalidInput:
    return InvalidInput(Problem(message, Place(file, line), hint))
