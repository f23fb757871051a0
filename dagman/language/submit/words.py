"""Splitting arguments, environments and lists. A `$$(...)` stays whole, to be filled in at launch."""

import re

from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.syntax import BLANKS

# Most texts need none of these patterns, so they are compiled when they are first used.
_LATE = r"\$\$\((?:\[(?:(?!\$\$\().)*?\]|[^()]*)\)"
_BLANK = r" \t\r\n"
_OLD_WORD = rf"(?:{_LATE}|[^{_BLANK}])+"
_NEW_TOKEN = rf"({_LATE}|[^{_BLANK}'$]+|\$)|'((?>(?:{_LATE}|''|[^'])*))'|([{_BLANK}]+)|'"
_QUOTED = r'"((?>(?:[^"]|"")*))"'
_LIST_ITEM = rf"(?:{_LATE}|[^,\n])+"
_OLD_ENTRY = rf"(?:{_LATE}|[^;\n])+"
_REMAP = rf"(?:{_LATE}|\\.|[^;])+"
_REMAP_SIDES = r"(?s)((?>(?:\\.|[^=])*))=(.*)"


def arguments(text: str) -> list[str]:
    """Either syntax: the new one if the text starts with a double quote."""
    if '"' not in text:
        return text.split() if text.isprintable() and "$$(" not in text else re.findall(_OLD_WORD, text)
    if text[0] == '"':
        return quoted_words(text)
    if text.count('"') > text.count('\\"'):
        hint = "To group words, put double quotes around the whole value and single quotes around the group."
        raise BadValue("a double quote stands inside unquoted arguments", hint)
    return re.findall(_OLD_WORD, text.replace('\\"', '"'))


def quoted_words(text: str) -> list[str]:
    """The new syntax, in which single quotes group. The double quotes around it all may be left out."""
    if text.startswith('"'):
        found = re.fullmatch(_QUOTED, text)
        if not found:
            hint = 'The value must end with a double quote, and any inside it must be doubled ("").'
            raise BadValue("the double quotes do not match", hint)
        text = found[1].replace('""', '"')
    if "'" not in text and "$$(" not in text and text.isprintable():
        return text.split()
    words: list[list[str]] = [[]]
    for token in re.finditer(_NEW_TOKEN, text):
        plain, grouped, blank = token.groups()
        if blank:
            words.append([])
        elif plain or grouped is not None:
            words[-1].append(plain or grouped.replace("''", "'"))
        else:
            raise BadValue("a single quote is never closed", "Close it. Inside a group, write '' for one.")
    return ["".join(word) for word in words if word]


def environment(text: str) -> dict[str, str]:
    if text.startswith('"'):
        entries = quoted_words(text)
    else:
        entries = [entry.lstrip(BLANKS) for entry in re.findall(_OLD_ENTRY, text) if entry.strip(BLANKS)]
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not name or not equals:
            # The entry may be the second half of a secret that holds a blank, so it is not repeated.
            hint = "Write NAME=value. Inside double quotes, a value with blanks needs single quotes."
            raise BadValue(f"entry {entries.index(entry) + 1} of the environment has no NAME=", hint)
        variables[name] = value
    return variables


def file_list(text: str) -> tuple[str, ...]:
    """Names between commas, which may hold blanks."""
    text = unquoted(text)
    items = re.findall(_LIST_ITEM, text) if "$$(" in text or "\n" in text else text.split(",")
    return tuple(name for item in items if (name := item.strip(BLANKS)))


def remaps(text: str) -> tuple[tuple[str, str], ...]:
    pairs = []
    for entry in re.findall(_REMAP, unquoted(text)):
        if found := re.fullmatch(_REMAP_SIDES, entry):
            name, target = (re.sub(r"\\([;=\\])", r"\1", side.strip(BLANKS)) for side in found.groups())
            if name and target:
                pairs.append((name, target))
    return tuple(pairs)


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text
