"""What a function finds in the script's process, and would miss in a job's, besides the attributes of modules:
variables that the script has set, its command line, what has been registered, and generators without a seed."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from dagman.api.functions.modules import Source, is_installed
from dagman.api.job.call import add_variables

_READS_VARIABLES = frozenset({"environ", "getenv", "expandvars"})
_READS_COMMAND_LINE = frozenset({"argv", "parse_args", "parse_known_args"})
_OWN_TO_EACH_JOB = re.compile(r"_.*|PWD|OLDPWD|TMPDIR|TMP|TEMP")
_GENERATORS = {
    ("random", "Random"),
    ("numpy.random.mtrand", "RandomState"),
    ("numpy.random._generator", "Generator"),
}
_WITHOUT_A_SEED = re.compile(r"[\w.]*(default_rng|Random|RandomState)\(\s*((seed\s*=\s*)?None\s*)?\)")


class Setup(NamedTuple):
    """A call that the job makes as it unpickles this."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    counted: object = None  # what it adds to the fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class ProcessUse:
    """What some code of the user's may read of its process, as far as the words in that code tell."""

    def __init__(self, functions: Sequence[FunctionType], modules: Mapping[str, Source]) -> None:
        own = (each for each in functions if not is_installed(each.__globals__.get("__name__")))
        self._of_functions = [_words_of_code(each.__code__) for each in own]
        self._words = [*self._of_functions, *(_words_of_text(each.text or b"") for each in modules.values())]

    def functions_use(self, name: str) -> bool:
        return any(name in each for each in self._of_functions)

    @property
    def is_any(self) -> bool:
        return self._mentions(_READS_VARIABLES | _READS_COMMAND_LINE)

    def _mentions(self, words: frozenset[str]) -> bool:
        return not all(map(words.isdisjoint, self._words))

    def variables(self) -> list[Setup]:
        """Only those that the script has set, and that the code names. The others may be secret, or this host's."""
        if not self._mentions(_READS_VARIABLES):
            return []
        named = {
            name: os.environ[name]
            for name in sorted(os.environ)
            if any(name in each for each in self._words)
            and not _OWN_TO_EACH_JOB.fullmatch(name)
            and os.fsencode(f"{name}={os.environ[name]}") not in _INHERITED
        }
        return [Setup(add_variables, (named,), named)] if named else []

    def command_line(self) -> list[Setup]:
        """What a module makes of it at its import is in that module's attributes, and counts there."""
        if not self._mentions(_READS_COMMAND_LINE):
            return []
        is_counted = any(map(self.functions_use, _READS_COMMAND_LINE))
        return [Setup(setattr, (sys, "argv", list(sys.argv)), sys.argv[1:] if is_counted else None)]


def _inherited_variables() -> frozenset[bytes]:
    """As NAME=VALUE. Only Linux keeps them, so elsewhere those of this moment stand in."""
    try:
        with open("/proc/self/environ", "rb") as file:
            return frozenset(file.read().split(b"\0"))
    except OSError:
        return frozenset(map(b"=".join, os.environb.items()))


_INHERITED = _inherited_variables()


@lru_cache(maxsize=4096)
def _words_of_code(code: CodeType) -> frozenset[str]:
    words = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= _words_of_code(constant)
        else:
            texts = constant if isinstance(constant, tuple | frozenset) else [constant]
            words.update(re.findall(r"\w+", " ".join(each for each in texts if isinstance(each, str))))
    return frozenset(words)


@lru_cache(maxsize=1024)
def _words_of_text(text: bytes) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.decode(errors="replace")))


def subclasses_of(kind: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(kind):
        yield each
        yield from subclasses_of(each)


def maker_of_unseeded(value: object) -> Callable[[], object] | None:
    """For a generator of the script that has no seed, as in `rng = default_rng()`, what makes another such.
    A copy of it would give every job the same numbers."""
    kind = type(value)
    if (kind.__module__, kind.__name__) not in _GENERATORS:
        return None
    frames = [frame for frame, _ in traceback.walk_stack(None) if _is_users(frame.f_globals)]
    scopes = [scope for frame in frames for scope in (frame.f_globals, frame.f_locals)]
    names = "|".join({re.escape(name) for scope in scopes for name, each in scope.items() if each is value})
    text = "\n".join(texts_of_script())
    if not names or re.search(rf"\b({names})\.(seed\(|set_?state\(|bit_generator\.state\s*=)", text):
        return None
    made = re.findall(rf"^\s*(?:{names})\s*(?::[^=\n]+)?=(?!=)\s*(.*)", text, re.MULTILINE)
    are_unseeded = [bool(_WITHOUT_A_SEED.match(each)) for each in made]
    if kind.__name__ != "Generator":
        return kind if made and all(are_unseeded) else None
    # This kind remembers its seed, which tells between the versions of an edited cell. The system's has 128 bits.
    entropy = getattr(getattr(value.bit_generator, "seed_seq", None), "entropy", None)  # type: ignore[attr-defined]
    is_from_system = isinstance(entropy, int) and entropy >> 64 and str(entropy) not in text
    return sys.modules["numpy.random"].default_rng if is_from_system and any(are_unseeded) else None


def texts_of_script() -> Iterator[str]:
    """Of the user's files that are adding a node now, and of a notebook's cells."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if _is_users(frame.f_globals))
    files = {frame.f_code.co_filename for frame in frames}
    files.update(file for file in linecache.cache if not os.path.exists(file))
    return ("".join(linecache.getlines(file)) for file in files)


def _is_users(namespace: dict[str, Any]) -> bool:
    return not is_installed(namespace.get("__name__"))
