"""The journal's format: one fact to a line, as a JSON object that ends with the checksum of all before it.

    {"e":"NodeDone","time":1798201539.228,"dag":1,"node":"A","crc":"5b1f0a77"}

Fields that have their default value are left out.
"""

import json
from typing import Any, get_args
from zlib import crc32

from dagman.engine.facts import Fact

VERSION = 1

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Fact)}
_NO_DEFAULT = object()
_LAYOUTS = {
    kind: (
        f'{{"e":"{name}","time":',
        [(f',"{field}":', kind._field_defaults.get(field, _NO_DEFAULT)) for field in kind._fields[1:]],
    )
    for name, kind in _KINDS.items()
}
_SEAL = b',"crc":"%08x"}\n'
_SEAL_LENGTH = len(_SEAL % 0)
_quote = json.encoder.encode_basestring_ascii
_dump = json.JSONEncoder(separators=(",", ":"), default=dict).encode
_load = json.JSONDecoder().raw_decode


def opening_of(kind: type) -> bytes:
    """How the records of a kind begin, for finding them without reading the others."""
    return _LAYOUTS[kind][0].encode()


def encode(fact: Fact) -> bytes:
    # Spelled out, because json.dumps on a dict takes three times as long, five times for every job.
    opening, fields = _LAYOUTS[type(fact)]
    values = iter(fact)
    text = f"{opening}{next(values):.3f}"
    for (key, default), value in zip(fields, values, strict=True):
        if value != default:
            kind = type(value)
            text += key + (_quote(value) if kind is str else str(value) if kind is int else _dump(value))  # type: ignore[arg-type]
    body = text.encode()
    return body + _SEAL % crc32(body)


def decode(line: bytes) -> Fact | None:
    """The fact on this line, or None if the line is not whole and sound."""
    if line[-_SEAL_LENGTH:] != _SEAL % crc32(line[:-_SEAL_LENGTH]):
        return None
    try:
        fields = _load(line.decode())[0]
        del fields["crc"]
        fact: Fact = _KINDS[fields.pop("e")](**fields)
    except (ValueError, KeyError, TypeError):
        return None
    return fact
