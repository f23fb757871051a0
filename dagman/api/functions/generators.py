"""The random generators that a call gets a copy of. job/draws.py watches whether it draws from them."""

import dis
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import NamedTuple

from dagman.api.functions.modules import Source
from dagman.api.job.draws import generator_kinds, state_of, stream_of

_SEEDS_AT_IMPORT = re.compile(rb"^(np\.|numpy\.)?random\.seed\(\s*(?!None\b)[^\s)]", re.MULTILINE)
_SEEDING_METHODS = ("seed", "setstate", "set_state")
# What code may seed by itself: a module's default generator, an object with such a method, or NumPy's newer kind.
_DEFAULT, _BY_METHOD, _BY_STATE = "default", "by method", "by state"


class SentGenerator(NamedTuple):
    original: object  # which is told from others by its identity. None for a module's default generator.
    state: str  # for a default generator, the name of its module
    stream: str  # the same for a default generator
    seeded: str  # how a function would seed it


def sent_generators(objects: Iterable[object], modules: Mapping[str, Source]) -> tuple[SentGenerator, ...]:
    """Those among the objects, and the default ones that importing the user's modules seeds in every job."""
    found = [each for source in modules.values() for each in _seeded_at_import(source.text or b"")]
    for each in objects:
        original = getattr(each, "bit_generator", each)
        if isinstance(original, generator_kinds()) and (state := state_of(original)):
            # A RandomState's method also seeds the MT19937 inside it.
            has_method = hasattr(original, "seed") or type(original).__name__ == "MT19937"
            seeded = _BY_METHOD if has_method else _BY_STATE
            found.append(SentGenerator(original, state, stream_of(original), seeded))
    return tuple(found)


def may_be_generator(value: object) -> bool:
    """A quick look, for each object that a call holds."""
    return hasattr(type(value), "getrandbits") or str(type(value).__module__).startswith("numpy.random")


def not_seeded_anew(generators: Iterable[SentGenerator], ways: Iterable[str]) -> tuple[SentGenerator, ...]:
    """Each once. What a call draws after seeding a generator does not depend on its copy."""
    seeded = {*ways}
    return tuple(
        {(id(each.original), each.state): each for each in generators if each.seeded not in seeded}.values()
    )


def ways_of_seeding(functions: Sequence[FunctionType]) -> frozenset[str]:
    return frozenset().union(*(_ways_in(each.__code__) for each in functions))


@lru_cache(maxsize=4096)
def _ways_in(code: CodeType) -> frozenset[str]:
    ways = {way for each in code.co_consts if isinstance(each, CodeType) for way in _ways_in(each)}
    if not {*_SEEDING_METHODS, "state"}.isdisjoint(code.co_names):
        steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        for owner, step in pairwise(steps):
            if step.argval in _SEEDING_METHODS and (owner.argval == "random" or step.opname == "LOAD_GLOBAL"):
                ways.add(_DEFAULT)
            elif step.argval in _SEEDING_METHODS and (step.opname == "LOAD_METHOD" or "self" in step.argrepr):
                ways.add(_BY_METHOD)
            elif (owner.argval, step.opname, step.argval) == ("bit_generator", "STORE_ATTR", "state"):
                ways.add(_BY_STATE)
    return frozenset(ways)


@lru_cache(maxsize=1024)
def _seeded_at_import(text: bytes) -> tuple[SentGenerator, ...]:
    modules = ("numpy.random" if prefix else "random" for prefix in _SEEDS_AT_IMPORT.findall(text))
    return tuple(SentGenerator(None, module, module, _DEFAULT) for module in modules)
