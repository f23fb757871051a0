"""The journal's format: one fact to a line, as a JSON object that ends with the checksum of all before it.

    {"e":"NodeDone","time":1798201539.228,"dag":1,"node":"A","crc":"5b1f0a77"}

Fields that have their default value are left out.
"""

import json
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args
from zlib import crc32

from dagman.engine.facts import Fact

VERSION = 2

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Fact)}
_SEAL = b',"crc":"%08x"}\n'
_SPELLINGS = {
    str: ("%s", "_quote({})"),
    int: ("%d", "{}"),
    float: ("%.6f", "{}"),
    bool: ("%s", "('true' if {} else 'false')"),
}
_SEAL_LENGTH = len(_SEAL % 0)
_writers: dict[type, Callable[..., bytes]] = {}
_quote = json.encoder.encode_basestring_ascii
_load = json.JSONDecoder().raw_decode
_dump = json.JSONEncoder(separators=(",", ":"), default=dict, check_circular=False).encode


def opening_of(kind: type) -> bytes:
    """How the records of a kind begin, for finding them without reading the others."""
    return f'{{"e":"{kind.__name__}","time":'.encode()


def encode(fact: Fact) -> bytes:
    return (_writers.get(kind := type(fact)) or _writers.setdefault(kind, _writer_of(kind)))(*fact)


def _writer_of(kind: Any) -> Callable[..., bytes]:
    """A function of the kind's fields, made as namedtuple makes its own. A job has five records, and json.dumps on a
    dict, or a loop over the fields, would be a quarter of all that it costs the manager."""
    form, values, optional = f"{opening_of(kind).decode()}%.3f", "time, ", ""
    for field in kind._fields[1:]:
        mark, spell = _SPELLINGS.get(kind.__annotations__[field], ("%s", "_dump({})"))
        part, value = f',"{field}":{mark}', spell.format(field)
        if field in kind._field_defaults:
            optional += f" + ('' if {field} == defaults[{field!r}] else {part!r} % {value})"
        else:
            form, values = form + part, f"{values}{value}, "
    sealed = f"(_body := ({form!r} % ({values}){optional}).encode()) + {_SEAL!r} % crc32(_body)"
    names = {"_quote": _quote, "_dump": _dump, "crc32": crc32, "defaults": kind._field_defaults}
    writer: Callable[..., bytes] = eval(f"lambda {', '.join(kind._fields)}: {sealed}", names)
    return writer


def decode(line: bytes) -> Fact | None:
    """The fact on this line, or None if the line is not whole and sound."""
    facts = decode_all([line])
    return facts[0] if facts else None


def decode_last_field(line: bytes, name: bytes) -> Any:
    """In half the time of `decode`. None if the line is not sound, or has no such field."""
    body = line[:-_SEAL_LENGTH]
    start = body.find(b',"%b":' % name)
    if start < 0 or line[-_SEAL_LENGTH:] != _SEAL % crc32(body):
        return None
    return _load(body.decode(), start + len(name) + 4)[0]


def decode_all(lines: Sequence[bytes]) -> list[Fact] | None:
    """None unless all are whole and sound. Many at once take a third less time."""
    bodies = [line[:-_SEAL_LENGTH] for line in lines]
    if b"".join([line[-_SEAL_LENGTH:] for line in lines]) != _SEAL * len(lines) % tuple(map(crc32, bodies)):
        return None
    try:
        records = json.loads(b"[%b}]" % b"},".join(bodies))
        return [_KINDS[fields.pop("e")](**fields) for fields in records]
    except (ValueError, KeyError, TypeError):
        return None


def records_backwards(
    text: mmap.mmap, mark: bytes, start: int, end: int
) -> Iterator[tuple[int, Fact | None]]:
    """Those that hold `mark`, each with its place, the latest first. None stands for a damaged one."""
    while (end := text.rfind(mark, start, end)) >= 0:
        yield end, decode(text[text.rfind(b"\n", 0, end) + 1 : text.find(b"\n", end) + 1])
