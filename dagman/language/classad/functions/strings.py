"""Functions of strings."""

import pwd
import re
from collections.abc import Sequence
from itertools import dropwhile

from dagman.language.classad.functions.table import (
    BadArgument,
    CallSite,
    a_list,
    a_string,
    an_integer,
    as_string,
    builtin,
    check_length,
    defined,
)
from dagman.language.classad.values import ERROR, UNDEFINED, Value, from_bytes, to_bytes
from dagman.language.classad.words import join_words, split_words

builtin("string")(as_string)
builtin("toUpper")(lambda value: from_bytes(to_bytes(as_string(value)).upper()))
builtin("toLower")(lambda value: from_bytes(to_bytes(as_string(value)).lower()))
builtin("strcat")(lambda *values: _joined("", values))


@builtin("join")
def join(first: Value, *values: Value) -> Value:
    separator, items = first, [*values]
    if not values and isinstance(first, list):
        separator, items = "", first
    elif len(values) == 1 and isinstance(values[0], list):
        items = values[0]
    between = "" if separator is UNDEFINED else as_string(separator)
    present = [item for item in items if item is not UNDEFINED]
    if not present and (items or separator is UNDEFINED):
        return UNDEFINED
    return _joined(between, [*dropwhile(_is_empty, present)])


def _is_empty(value: Value) -> bool:
    """HTCondor writes no separator while it has written nothing else."""
    return value == ""


def _joined(separator: str, values: Sequence[Value]) -> str:
    pieces = [*map(as_string, values)]
    check_length(sum(map(len, pieces)) + len(separator) * (len(pieces) - 1))
    return separator.join(pieces)


@builtin("substr")
def substring(text: Value, offset: Value, length: Value = 2**62) -> Value:
    defined(text, offset, length)
    return from_bytes(to_bytes(a_string(text))[an_integer(offset) :][: an_integer(length)])


def _pair(left: Value, right: Value) -> tuple[bytes, bytes]:
    defined(left, right)
    return to_bytes(as_string(left)), to_bytes(as_string(right))


def _order(left: bytes, right: bytes) -> int:
    return (left > right) - (left < right)


builtin("strcmp")(lambda left, right: _order(*_pair(left, right)))
builtin("stricmp")(lambda left, right: _order(*map(bytes.lower, _pair(left, right))))


@builtin("versioncmp")
def compare_versions(left: Value, right: Value) -> int:
    """The order of C's strverscmp: 000, 00, 01, 010, 09, 0, 1, 9, 10."""
    one, other = (text + b"\0" for text in _pair(left, right))
    if one == other:
        return 0
    split = next(index for index, byte in enumerate(one) if byte != other[index])
    start = len(one[:split].rstrip(b"0123456789"))
    ours, theirs = (_leading_digits(text[start:]) for text in (one, other))
    if ours and theirs and len(ours) != len(theirs) and b"0" not in (ours[:1], theirs[:1]):
        return len(ours) - len(theirs)
    only_zeros = start < split and not one[start:split].strip(b"0")
    if only_zeros and (start + len(ours) == split or start + len(theirs) == split):
        return other[split] - one[split] if ours != theirs else one[split] - other[split]
    return one[split] - other[split]


def _leading_digits(text: bytes) -> bytes:
    return text[: len(text) - len(text.lstrip(b"0123456789"))]


builtin("versionGT")(lambda left, right: compare_versions(left, right) > 0)
builtin("versionGE")(lambda left, right: compare_versions(left, right) >= 0)
builtin("versionLT")(lambda left, right: compare_versions(left, right) < 0)
builtin("versionLE")(lambda left, right: compare_versions(left, right) <= 0)
builtin("versionEQ")(lambda left, right: compare_versions(left, right) == 0)


@builtin("version_in_range")
def version_in_range(version: Value, lowest: Value, highest: Value) -> Value:
    defined(lowest, highest)
    if version is UNDEFINED:
        return ERROR
    above, below = compare_versions(version, lowest), compare_versions(version, highest)
    return above >= 0 >= below


@builtin("split")
def split(site: CallSite, value: Value, delimiters: Value = ", \t") -> Value:
    """Delimiters run together, but the same one twice, blanks aside, has an empty item between."""
    text, marks = a_string(value), set(a_string(delimiters))
    site.evaluation.spend(len(text))
    items: list[Value] = []
    word, previous = "", ""
    for character in text:
        if character not in marks:
            word += character
            continue
        if word:
            items.append(word)
            word, previous = "", ""
        if not character.isspace():
            items += [""] * (character == previous)
            previous = character
    return [*items, word] if word else items


builtin("splitUserName")(lambda name: [*a_string(name).partition("@")[::2]])
builtin("splitSlotName")(lambda name: name.split("@", 1) if "@" in a_string(name) else ["", name])
builtin("listToArgs")(lambda items: join_words([*map(a_string, a_list(items))]))


@builtin("argsToList")
def arguments_to_list(site: CallSite, text: Value) -> list[str]:
    site.evaluation.spend(len(a_string(text)))
    words = split_words(a_string(text))
    if words is None:
        raise BadArgument
    return words


@builtin("envV1ToV2")
def convert_environment(site: CallSite, text: Value) -> Value:
    defined(text)
    site.evaluation.spend(len(a_string(text)))
    return _environment(
        [setting.lstrip() for setting in re.split("[;\n]", a_string(text)) if setting.strip()]
    )


@builtin("mergeEnvironment")
def merge_environments(site: CallSite, *texts: Value) -> Value:
    return _environment(
        [word for text in texts if text is not UNDEFINED for word in arguments_to_list(site, text)]
    )


def _environment(settings: list[str]) -> Value:
    if any(setting.find("=") < 1 for setting in settings):
        return ERROR
    by_name = {setting.partition("=")[0]: setting for setting in settings}
    return join_words([by_name[name] for name in sorted(by_name)])


@builtin("userHome")
def user_home(user: Value, default: Value = UNDEFINED) -> Value:
    try:
        return pwd.getpwnam(user).pw_dir if isinstance(user, str) else default
    except KeyError:
        return default


@builtin("userMap")
def user_map(map_name: Value, user: Value, preferred: Value = UNDEFINED, default: Value = UNDEFINED) -> Value:
    """The maps belong to a pool's configuration, so here nobody is in one."""
    return default
