"""Functions that take a regular expression."""

import re

from dagman.language.classad.functions.pcre import Groups, Regex, compile_regex, search
from dagman.language.classad.functions.stringlists import DELIMITERS, items_of
from dagman.language.classad.functions.table import (
    BadArgument,
    CallSite,
    a_list,
    a_string,
    builtin,
    check_length,
    defined,
    sound,
)
from dagman.language.classad.values import UNDEFINED, Value, from_bytes, to_bytes

_STEPS_PER_CHARACTER = 2  # of a pattern


def _compiled_or_none(site: CallSite, pattern: Value, options: Value) -> "Regex | None":
    text = a_string(pattern)
    site.evaluation.spend(len(text) * _STEPS_PER_CHARACTER)
    return compile_regex(to_bytes(text), a_string(options).lower())


def _compiled(site: CallSite, pattern: Value, options: Value) -> Regex:
    regex = _compiled_or_none(site, pattern, options)
    if not regex:
        raise BadArgument
    return regex


def _found(site: CallSite, regex: Regex, text: Value) -> bool:
    return search(regex, to_bytes(a_string(text)), site.evaluation.spend) is not None


@builtin("regexp")
def regexp(site: CallSite, pattern: Value, text: Value, options: Value = "") -> Value:
    sound(pattern, text, options)
    return _found(site, _compiled(site, pattern, options), text)


@builtin("regexpMember")
def regexp_member(site: CallSite, pattern: Value, items: Value, options: Value = "") -> Value:
    defined(pattern, items, options)
    regex = _compiled_or_none(site, pattern, options)  # here alone, a faulty pattern just matches nothing
    texts = (a_string(item) for item in a_list(items) if item is not UNDEFINED)
    if any(regex and _found(site, regex, text) for text in texts):
        return True
    return UNDEFINED if UNDEFINED in a_list(items) else False


@builtin("stringList_regexpMember")
def regexp_string_list_member(
    site: CallSite, pattern: Value, text: Value, delimiters: Value = DELIMITERS, options: Value = ""
) -> Value:
    regex, items = _compiled(site, pattern, options), items_of(site, text, delimiters)
    return any(_found(site, regex, item) for item in items) if items else UNDEFINED


def _enter_substitution(name: str, implied_options: str) -> None:
    @builtin(name)
    def substitute(
        site: CallSite, pattern: Value, text: Value, template: Value, options: Value = ""
    ) -> Value:
        sound(pattern, text, template, options)
        regex = _compiled(site, pattern, options)
        chosen = implied_options or a_string(options).lower()
        return _substituted(site, regex, to_bytes(a_string(text)), to_bytes(a_string(template)), chosen)


_enter_substitution("regexps", "")
_enter_substitution("replace", "f")
_enter_substitution("replaceAll", "fg")


def _substituted(site: CallSite, regex: Regex, text: bytes, template: bytes, options: str) -> str:
    """The option f keeps the text around the matches, and g goes on after the first."""
    result = bytearray()
    kept = start = 0
    while start <= len(text) and (groups := search(regex, text, site.evaluation.spend, start)):
        begin, end = groups[:2]
        if "f" in options:
            result += text[kept:begin]
        site.evaluation.spend(len(template))
        for index, piece in enumerate(re.split(rb"\\(\d)", template)):
            result += _group(text, groups, int(piece)) if index % 2 else piece
            check_length(len(result))
        kept, start = end, max(end, begin + 1)
        if "g" not in options:
            break
    return from_bytes(bytes(result) + (text[kept:] if "f" in options else b""))


def _group(text: bytes, groups: Groups, number: int) -> bytes:
    if max(groups[2 * number :], default=-1) < 0:  # past the last group that matched
        raise BadArgument
    return text[groups[2 * number] : groups[2 * number + 1]]
