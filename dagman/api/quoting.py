"""Getting a user's text through DAG and submit files unchanged. What cannot pass raises `Unwritable`."""

import os
import re
from collections.abc import Iterable, Sequence

# The submit language has no way to write a newline or `$$(`. So the words for job/start.sh spell these, and
# all that might pass for a macro, as octal escapes, which it undoes.
_TO_ESCAPE = re.compile(r"[\\\x00-\x1f\x7f-\xa0\u1680\u2000-\u202f\u205f\u3000\ufeff\ud800-\udfff]|^-(?=-\Z)")
_MACRO_OPENING = re.compile(r"(\$\w*)\(")
_LATE_MACRO = "$$("

is_plain_line = re.compile(r"[ !#%&(-,.-\[\]-~][ !#%&(-\[\]-~]*").fullmatch  # no quote, $ or backslash
_is_plain_word = re.compile(r"(?!--\Z)[!#%&(-\[\]-~]+").fullmatch
is_listable = re.compile(r"(?![ /]|\.\./)[\w !#%&()+./:=@^~-]+(?<! )").fullmatch  # in transfer_input_files


class Unwritable(Exception):
    """Its text says why."""


def escaped(word: str) -> str:
    if "\0" in word:
        raise Unwritable(f"{word!r:.80} holds a NUL character, which no program can be given")
    return _MACRO_OPENING.sub(r"\1\\0050", _TO_ESCAPE.sub(_octal, word))


def _octal(found: re.Match[str]) -> str:
    try:
        return "".join(f"\\0{byte:03o}" for byte in os.fsencode(found[0]))
    except UnicodeEncodeError:
        raise Unwritable(f"{found.string!r:.80} holds half of a surrogate pair, which is no text") from None


def in_single_quotes(text: str) -> str:
    """For a place between single quotes, in a submit command's value that stands between double ones."""
    return text.replace("'", "''").replace('"', '""')


def plain_words(words: Sequence[str]) -> str | None:
    """Joined by blanks, if none of them needs quoting of any kind."""
    line = " ".join(words)
    is_plain = is_plain_line(line) and line.count(" ") == len(words) - 1 and "--" not in words and all(words)
    return line if is_plain else None


def start_words(words: Iterable[str]) -> str:
    """Words for job/start.sh, as part of `arguments`."""
    return " ".join(
        [word if _is_plain_word(word) else f"'{in_single_quotes(escaped(word))}'" for word in words]
    )


def submit_words(words: Iterable[str]) -> str:
    """The whole value of a submit command such as `environment`."""
    return '"' + literal(" ".join(f"'{in_single_quotes(word)}'" for word in words)) + '"'


def literal(text: str) -> str:
    """The value of a macro that is to expand to this text."""
    if _LATE_MACRO in text:
        raise Unwritable(f"{text!r:.80} holds {_LATE_MACRO}, which a submit file cannot pass on")
    if text != text.strip():
        raise Unwritable(f"{text!r:.80} begins or ends with a blank, which a submit file would drop")
    return one_line(text).replace("$", "$(DOLLAR)")


def fits_submit_file(word: str) -> bool:
    return _LATE_MACRO not in word and "\n" not in word and "\r" not in word


def one_line(text: str) -> str:
    if "\n" in text or "\r" in text or "\0" in text:
        raise Unwritable("a line break or NUL character cannot stand in this place of a DAG file")
    return text


def vars_value(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def dag_path(path: str) -> str:
    """A file or folder as one word of a DAG file."""
    if re.fullmatch(r"""[^\s"'{@][^\s]*(?<!\\)""", one_line(path)):
        return path
    if '"' in path or path.startswith(("{", "@=")):
        raise Unwritable(f"a DAG file cannot name the path {path!r:.80}")
    return vars_value(path)
