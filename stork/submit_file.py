"""Stork submit files: records of ClassAd attributes, one for each request."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice

from dagman.common.problems import InvalidInput, Place, Problem, nearest
from dagman.language.classad import UNDEFINED, ClassAdSyntaxError, Field, RecordValue, evaluate, parse_records
from stork.requests import Request, read_request

MAX_LENGTH = 64 * 2**20
_KEPT_LENGTH = 2**18
_MAX_DEPTH = 30
_MAX_ERRORS = 50
_MAX_VALUE_LENGTH = 100_000
_VARIABLE = re.compile(r"\$\(([\w.]{1,200})\)")
_FROM_FILE = re.compile(r"\$read_from_file\(([^,]*),([^,]*)\)")
_BARE_WORD = re.compile(r"(?>(?:[\w./ \t+-]|\$\([\w.]+\))+)")
# Whatever may be a password, a token or the signature in a query, even in a URL that is broken.
_SECRET = re.compile(r'(?<=://)[^"\s]{0,2000}@|(?<=\?)[^"\s]+')


class SubmitFile:
    """A parsed file. Its requests depend on the folder and the variables that it is used with."""

    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        if len(text) > MAX_LENGTH:
            raise InvalidInput(Problem("the file is larger than 64 MiB", Place(name), "Split it."))
        # A DAG uses a short file for many nodes. A long one is used once, and would fill the memory.
        self._kept = list(self._parse()) if len(text) <= _KEPT_LENGTH else None

    def _records(self) -> Iterator[RecordValue]:
        return iter(self._kept or self._parse())

    def _parse(self) -> Iterator[RecordValue]:
        record = None
        try:
            for record in parse_records(self._text):
                yield record
        except ClassAdSyntaxError as error:
            hint = 'A request looks like [ dap_type = transfer; src_url = "..."; dest_url = "..."; ]'
            raise InvalidInput(Problem(_hide(error.message), self._place(error.offset), hint)) from None
        if not record:
            raise InvalidInput(
                Problem("the file holds no request", Place(self._name), "Add a record in [ ].")
            )

    @classmethod
    def read(cls, path: str) -> "SubmitFile":
        try:
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                return cls(file.read(MAX_LENGTH + 1), path)
        except OSError as error:
            problem = Problem(f"cannot read the file: {error.strerror}", Place(path), "Check the path.")
            raise InvalidInput(problem) from None

    def requests(self, folder: str, variables: Mapping[str, str]) -> tuple[list[Request], list[Problem]]:
        """The requests and the warnings. With any error it raises InvalidInput, so that none is queued."""
        requests: list[Request] = []
        warnings: dict[str, Problem] = {}
        errors: list[Problem] = []
        for record in self._records():
            request, problems = self._request(record, folder, variables)
            requests += [request] if request else []
            for problem in problems:
                if problem.warning:
                    warnings.setdefault(problem.message, problem)
                else:
                    errors.append(problem)
            if len(errors) >= _MAX_ERRORS:
                break
        if errors:
            raise InvalidInput(*errors[:_MAX_ERRORS], *warnings.values())
        return requests, list(warnings.values())

    def check(self, folder: str, variables: Mapping[str, str]) -> list[Problem]:
        """All that is wrong, ahead of time: a file that `$read_from_file` names may be written later."""
        records = (one for one in self._records() if not any(map(_reads_a_file, one.fields.values())))
        problems = (problem for one in records for problem in self._request(one, folder, variables)[1])
        return list(islice(problems, _MAX_ERRORS))

    def _request(
        self, record: RecordValue, folder: str, variables: Mapping[str, str]
    ) -> tuple[Request | None, list[Problem]]:
        def locate(name: str) -> Place:
            field = record.fields.get(name)
            return self._place(field.offset, len(field.name)) if field else self._place(record.offset)

        attributes, problems = {}, []
        for name, field in record.fields.items():
            try:
                attributes[name] = _filled(_value(field), folder, variables)
            except ValueError as error:
                problems.append(Problem(error.args[0], locate(name), *error.args[1:]))
        request, problems = (None, problems) if problems else read_request(attributes, folder, locate)
        return request, [problem._replace(message=_hide(problem.message)) for problem in problems]

    def value_of(self, name: str) -> object:
        field = next(self._records()).fields.get(name.lower())
        return _value(field) if field else None

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self._text))]

    def _place(self, offset: int, width: int = 1) -> Place:
        line = bisect_right(self._line_starts, offset)
        start = self._line_starts[line - 1]
        end = self._line_starts[line] if line < len(self._line_starts) else len(self._text)
        shown = _hide(self._text[start:end].rstrip("\r\n")) if end - start < 5000 else ""
        return Place(self._name, line, offset - start + 1, width, shown)


def _hide(text: str) -> str:
    """As long as before, so that columns stay right."""
    return _SECRET.sub(lambda found: re.sub(r"[^@]", "*", found[0]), text)


def _value(field: Field) -> object:
    """Stork's own samples leave words unquoted: `transfer`, `100 MB`, `ftp-file`."""
    value = evaluate(field.expr) if field.expr else UNDEFINED
    if isinstance(value, (str, int, float, list)):
        return value
    if field.text.lower() == "undefined":
        return None
    return field.text if _BARE_WORD.fullmatch(field.text) else value


def _reads_a_file(field: Field) -> bool:
    return "$read_from_file(" in field.text


def _filled(value: object, folder: str, variables: Mapping[str, str]) -> object:
    """Variables go in after parsing, so that no quote or bracket in one can change the record."""
    if isinstance(value, list):
        return [_filled(item, folder, variables) if isinstance(item, str) else item for item in value]
    if not isinstance(value, str) or "$" not in value:
        return value
    if found := _FROM_FILE.fullmatch(value):
        path, name = (_with_variables(part.strip(), variables) for part in found.groups())
        return _from_file(os.path.join(folder, path), name)
    return _with_variables(value, variables)


def _with_variables(text: str, variables: Mapping[str, str]) -> str:
    """A value may name other variables, as it may in a job's submit file."""
    known = {"dollar": "$"}

    def expand(text: str, within: tuple[str, ...]) -> str:
        length = len(text)

        def replace(found: re.Match[str]) -> str:
            nonlocal length
            if (name := found[1].lower()) not in known:
                if name not in variables:
                    guess = nearest(name, variables)
                    hint = f"Did you mean $({guess})?" if guess else "Give it with VARS or --var."
                    raise ValueError(f"{found[0]} has no value", hint)
                if name in within or len(within) >= _MAX_DEPTH:
                    raise ValueError(f"{found[0]} is defined by itself, or more than {_MAX_DEPTH} steps deep")
                known[name] = expand(variables[name], (*within, name))
            if (length := length + len(known[name])) > _MAX_VALUE_LENGTH:
                raise ValueError(f"this value grows past {_MAX_VALUE_LENGTH} characters")
            return known[name]

        return _VARIABLE.sub(replace, text)

    return expand(text, ())


def _from_file(path: str, name: str) -> object:
    try:
        value = SubmitFile.read(path).value_of(name)
    except InvalidInput as error:
        raise ValueError(f"$read_from_file: {path}: {error.problems[0].message}") from None
    if value is None:
        raise ValueError(f"$read_from_file: {path} has no attribute {name}")
    return value
