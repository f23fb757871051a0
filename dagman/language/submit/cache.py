"""A DAG may have a submit file for each of a million nodes, so whatever is kept per file is bounded."""

from typing import TypeVar

CAPACITY = 512

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(cache: dict[Key, Value], key: Key, value: Value) -> Value:
    """Store a value, at the cost of the oldest one if the cache is full."""
    if len(cache) >= CAPACITY and key not in cache:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
