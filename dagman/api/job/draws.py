"""Makes a call fail if it has drawn the very numbers that another call has, from a copy of the same generator.

It travels inside the pack, and call.py runs it for the calls that get a random generator. Only running a call tells
whether it draws. One that has drawn leaves a mark, an empty file in a folder named by the stream that it drew from,
and then looks there for the marks of the generator's other calls.
"""

import copy
import gc
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import blake2b
from typing import Any, NamedTuple

DEFAULT_GENERATORS = ("random", "numpy.random")  # each goes by the name of the module whose functions use it
ALONE, SHARED_OUTSIDE = 0, -1  # no other call gets a generator; calls outside this expansion do
_ADVICE = (
    "Give each call a seed of its own, and make the generator from that inside the function. "
    "With NumPy, you can also give each call one of rng.spawn(n)."
)


class _GeneratorUse(NamedTuple):
    """Of one generator by this call."""

    mark: str
    is_shared: bool  # for sure
    # Whether a mark is of a call that still gets this generator. None if no such call is known.
    is_rival: Callable[[str], bool] | None


def short_digest(value: object) -> str:
    return blake2b(
        json.dumps(value, default=lambda array: array.tolist()).encode(), digest_size=8
    ).hexdigest()


def generator_kinds() -> tuple[type, ...]:
    """Of the modules that are imported. NumPy's `Generator` keeps its state in a `BitGenerator`."""
    names = {"random": ["Random"], "numpy.random": ["RandomState", "BitGenerator", "SeedSequence"]}
    found = (getattr(sys.modules.get(module), name, None) for module in names for name in names[module])
    return tuple(filter(None, found))


def state_of(generator: Any) -> str:
    """A digest, which is empty for one that has no state, such as `SystemRandom`."""
    with suppress(NotImplementedError, AttributeError):
        if hasattr(generator, "getstate"):
            return short_digest(generator.getstate())
        return short_digest(
            generator.get_state(False) if hasattr(generator, "get_state") else generator.state
        )
    return ""


def stream_of(generator: Any) -> str:
    """A digest of the part of its state that a few draws leave alone, and that another seed changes.

    Copies with one stream give the same numbers, a few places apart."""
    if type(generator) is getattr(sys.modules.get("random"), "Random", None):
        twin = copy.copy(generator)
        twin.getrandbits(32)  # the first draw after seeding renews all its words
        return short_digest(twin.getstate()[1][:-1])
    if type(generator).__module__.startswith("numpy.random"):
        state = generator.get_state(False) if hasattr(generator, "get_state") else generator.state
        for lasting in {"inc", "key"} & state.get("state", {}).keys():
            return short_digest(state["state"][lasting])
    return state_of(generator)


class DrawWatch:
    def __init__(self, dag: str) -> None:
        self._dag = os.path.abspath(dag)  # which a sandbox lacks
        # By the folder of their marks, and their state.
        self._watched: list[tuple[str, str, list[object], list[_GeneratorUse]]] = []

    def add_sent(self, folder: str, sent: Iterable[tuple[str, str, int]], read: Callable[[int], str]) -> None:
        """Those of the script and of the user's modules. Each has its state, this call's mark, and the offset of
        the marks of all its calls, or `ALONE` or `SHARED_OUTSIDE`."""
        copies: dict[str, list[object]] = {}
        for each in _generators_among(gc.get_objects()):
            copies.setdefault(state_of(each), []).append(each)
        uses: dict[str, list[_GeneratorUse]] = {}
        for state, mark, offset in sent:
            if state in DEFAULT_GENERATORS:
                if state not in sys.modules:
                    continue
                default = sys.modules[state].random.__self__
                copies[state := state_of(default)] = [default]
            is_rival = partial(_is_listed, cache(partial(read, offset))) if offset > 0 else None
            uses.setdefault(state, []).append(_GeneratorUse(mark, offset != ALONE, is_rival))
        for state in uses.keys() & copies.keys():
            marks = os.path.abspath(os.path.join(folder, stream_of(copies[state][0])))
            self._watched.append((marks, state, copies[state], uses[state]))

    def add_returned(self, target: str, objects: Mapping[str, Sequence[object]]) -> None:
        """Those among the objects in the values of other nodes, which are given by the file of each value."""
        values, name = os.path.split(target)
        for file, found in objects.items():
            for number, each in enumerate(_generators_among(found)):
                prefix = f"{short_digest((file, number))}."
                use = _GeneratorUse(prefix + name, False, partial(self._is_reader, file, prefix))
                state = state_of(each)
                self._watched.append((f"{os.path.dirname(values)}/draws/{state}", state, [each], [use]))

    def _is_reader(self, file: str, prefix: str, mark: str) -> bool:
        """A call's line in the DAG file lists the values that it needs, and ends with its own."""
        if not mark.startswith(prefix):
            return False
        ending = f'/values/{mark.removeprefix(prefix)}"\n'
        with open(self._dag, errors="replace") as lines:
            return any(line.endswith(ending) and (f"{file}," in line or f'{file}"' in line) for line in lines)

    def check(self) -> None:
        """After the call. Of generators that were alike, those that the fewest calls get count as drawn from."""
        has_folder = os.path.exists(self._dag)
        for folder, state, copies, uses in self._watched:
            drawn = sum(state_of(each) != state for each in copies)
            for place, use in enumerate(uses):
                if has_folder and (use.is_rival or not use.is_shared):
                    _leave_mark(folder, use, has_drawn=place < drawn)
                elif place < drawn and use.is_shared:  # and the others' marks are out of reach
                    raise RuntimeError(
                        "this call drew from a random generator that other calls get a copy of, "
                        f"and would draw the same numbers from. {_ADVICE}"
                    )


def _leave_mark(folder: str, use: _GeneratorUse, *, has_drawn: bool) -> None:
    """It looks only after its own is there, so of two calls at once, at least one sees the other's."""
    path = os.path.join(folder, use.mark)
    if has_drawn:
        os.makedirs(folder, exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
    is_repeat = has_drawn and use.is_rival and any(map(use.is_rival, {*os.listdir(folder)} - {use.mark}))
    if is_repeat or not has_drawn:
        with suppress(FileNotFoundError):
            os.unlink(path)
    if is_repeat:
        raise RuntimeError(
            f"this call drew the same random numbers as another, since each gets a copy of one generator. {_ADVICE}"
        )


def _is_listed(marks: Callable[[], str], mark: str) -> bool:
    return mark in marks()


def _generators_among(objects: Iterable[object]) -> list[object]:
    kinds = generator_kinds()
    return [each for each in objects if issubclass(type(each), kinds)]
