"""The work of transfer, reserve, release and remove nodes, and the files that it touches."""

import os
from collections.abc import Sequence
from typing import Any, Literal, TypedDict
from urllib.parse import unquote

from dagman.api.building.options import NodeOptions, Text, word_of
from dagman.api.errors import refusal, refuse_unknown
from dagman.api.nodes import Node, Pairs, StorkWork
from dagman.common.paths import is_url


class _TransferAttributes(TypedDict, total=False):
    mirrors: Sequence[str]
    alt_protocols: Sequence[str]
    max_retry: int
    restart_in: float | str
    checksum: str
    verify_checksum: bool
    verify_filesize: bool
    sync_only: bool
    recursive_copy: bool
    if_exists: Literal["replace", "skip", "fail"]


class TransferOptions(NodeOptions, _TransferAttributes, total=False):
    """What a transfer takes: those of every node, and the attributes of a Stork request."""


def take_attributes(options: Any) -> Pairs:
    """Remove Stork's attributes from the options, and return them as text."""
    refuse_unknown(options, TransferOptions.__optional_keys__, "option")
    given = {
        name: options.pop(name) for name in sorted(options.keys() & _TransferAttributes.__optional_keys__)
    }
    return tuple(
        (name, ", ".join(map(word_of, value)) if isinstance(value, list | tuple) else word_of(value))
        for name, value in given.items()
        if value is not None
    )


def location(given: Text) -> str:
    """A URL, or a plain path for whatever is on this machine."""
    text = word_of(given)
    if not text:
        raise refusal("a path or URL cannot be empty")
    for prefix in ("file:///", "file://localhost/"):
        if text.startswith(prefix):
            path = text[len(prefix) - 1 :]
            # `Path.as_uri` escapes blanks and accents, which Stork would take as they are written.
            return path if os.path.exists(path) else unquote(path, errors="surrogateescape")
    return text if is_url(text) else os.path.expanduser(text)


def base_name(place: str) -> str:
    """Its last part, without the login or query of a URL, which may be secrets."""
    path = place.partition("?")[0].split("/", 3)[-1].rpartition("@")[2] if is_url(place) else place
    return os.path.basename(path.rstrip("/"))


def transfer(source: str, destination: str, lot: Node | None, attributes: Pairs) -> StorkWork:
    several = "*" in source or source.endswith("/") or ("recursive_copy", "True") in attributes
    made = destination
    if several:
        made = os.path.join(destination, "")
    elif destination.endswith("/"):
        made += unquote(base_name(source)) if is_url(source) else base_name(source)
    return StorkWork("transfer", (("src_url", source), ("dest_url", destination), *attributes), made, lot)


def checked_lot(lot: Node) -> Node:
    if not (isinstance(lot.work, StorkWork) and lot.work.kind == "reserve"):
        raise refusal(f'"{lot.name}" reserves no space', "Give the node that reserve() returned.")
    return lot
