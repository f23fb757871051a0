"""What a function finds in the script's process, and would miss in a job's, besides the attributes of modules:
variables, its command line, settings of arithmetic, what has been registered, and generators without a seed."""

import dis
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from dagman.api.errors import refusal
from dagman.api.functions.modules import Source, is_installed
from dagman.api.job.call import Arithmetic, add_variables

_READS_VARIABLES = frozenset({"environ", "getenv", "expandvars"})
_READS_COMMAND_LINE = frozenset({"argv", "parse_args", "parse_known_args"})
_OWN_TO_EACH_JOB = re.compile(r"_.*|PWD|OLDPWD|TMPDIR|TMP|TEMP")
_OWN_TO_EACH_HOST = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|SHLVL|HOST|HOSTNAME|DISPLAY|TERM|COLUMNS|LINES|VIRTUAL_ENV|(JAVA|CUDA)_HOME"
    r"|JOB_ID|NSLOTS|NCPUS|(LOCAL_)?RANK|WORLD_SIZE|MASTER_(ADDR|PORT)|.*_(VISIBLE_DEVICES|THREADS)|(?i:.*_proxy)"
    r"|(LD|DYLD|XDG|SSH|DBUS|X509|CONDA|MAMBA|CONDOR|DAGMAN|SLURMD?|PBS|LSB|LSF|SGE|OMPI|PMIX?)_.*|(PYTHON|KRB5).*"
)
_NAME_OF_A_SECRET = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|(TOKEN|APIKEY)(_|$)|(^|_)(KEY|PASS|PWD|PAT|AUTH|COOKIE|WEBHOOK|DSN)(_|$)",
    re.IGNORECASE,
)
_HOLDS_A_SECRET = re.compile(r"://[^/\s]*@|://\S*\?\S*=|password=|PRIVATE KEY", re.IGNORECASE)
_USUAL_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_USUAL_DECIMAL_TRAPS = ("DivisionByZero", "InvalidOperation", "Overflow")
_USUAL_DECIMAL_CONTEXT = (28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0, _USUAL_DECIMAL_TRAPS)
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
        own = [each for each in functions if not is_installed(each.__globals__.get("__name__"))]
        self._functions, self._modules = own, modules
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
        """Those that the script has set, and that the code names."""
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

    def inherited_variables(
        self, used_by: Callable[[FunctionType], Iterable[object]]
    ) -> dict[str, str | None]:
        """Those that the script was started with and whose names the code spells, but for this host's own.
        A secret has None, since it must not be stored."""
        if not self._mentions(_READS_VARIABLES):
            return {}
        names: set[str] = set()
        for function in self._functions:
            names.update(_names_among(used_by(function)))
        for module in self._modules.values():
            names.update(_quoted_names(module.text or b""))
        found: dict[str, str | None] = {}
        for name in sorted(filter(os.environ.__contains__, names)):
            value = os.environ[name]
            is_local = _OWN_TO_EACH_JOB.fullmatch(name) or _OWN_TO_EACH_HOST.fullmatch(name)
            if not is_local and os.fsencode(f"{name}={value}") in _INHERITED:
                found[name] = (
                    None if _NAME_OF_A_SECRET.search(name) or _HOLDS_A_SECRET.search(value) else value
                )
        return found

    def refuse_hidden_globals(self, script: str) -> None:
        """A job has only those globals of the script that its functions use by name."""
        for function in self._functions:
            namespace, code = function.__globals__, function.__code__
            words, is_of_script = _words_of_code(code), namespace.get("__name__") in ("__main__", script)
            way = None
            if not words.isdisjoint(("globals", "eval", "exec", "modules", "__main__")):
                way = _way_to_globals(code, namespace if is_of_script else None)
            if "__file__" not in words and any(
                namespace.get(name, 0) is sys.modules["__main__"] for name in words
            ):
                way = "__main__"
            if way:
                raise refusal(
                    f"{function.__name__} looks for the script's globals through {way}, which a job lacks",
                    "Use them by their plain names, or put them in a dict, or pass them as arguments.",
                )

    def command_line(self) -> list[Setup]:
        """What a module makes of it at its import is in that module's attributes, and counts there."""
        if not self._mentions(_READS_COMMAND_LINE):
            return []
        is_counted = any(map(self.functions_use, _READS_COMMAND_LINE))
        return [Setup(setattr, (sys, "argv", list(sys.argv)), sys.argv[1:] if is_counted else None)]


def _way_to_globals(code: CodeType, of_script: Mapping[str, object] | None) -> str | None:
    """`of_script` has the script's globals, if the code is the script's."""
    own_names = {*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for step, following in _steps(code):
        name, operand = step.argval, following.argval
        is_looked_up = name == "modules" and (operand == "__main__" or (of_script and operand == "__name__"))
        is_imported = step.opname == "IMPORT_NAME" and name == "__main__"
        # Code that names __file__ only asks where the module is.
        if (is_looked_up or is_imported) and "__file__" not in _words_of_code(code):
            return "__main__"
        if of_script and step.opname == "LOAD_GLOBAL" and name not in of_script:
            if name == "globals":
                return "globals()"
            is_text = name in ("eval", "exec") and following.opname == "LOAD_CONST"
            words = re.findall(r"(?<![\w.'\"])\w+\b(?!\s*=[^=])", str(operand)) if is_text else ()
            if any(word in of_script and word not in own_names for word in words):
                return f"{name}()"
    inner = (_way_to_globals(each, of_script) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)


@lru_cache(maxsize=256)
def _steps(code: CodeType) -> list[tuple[dis.Instruction, dis.Instruction]]:
    """Each with the next."""
    return list(
        pairwise(
            each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")
        )
    )


def _names_among(values: Iterable[object]) -> Iterator[str]:
    """The texts that could be the name of a variable, and each `$NAME` in the others."""
    for value in values:
        if isinstance(value, CodeType):
            yield from _names_among(value.co_consts)
        elif isinstance(value, tuple | frozenset | list) and len(value) < 100:
            yield from _names_among(each for each in value if isinstance(each, str))
        elif isinstance(value, str) and len(value) < 1000:
            yield from [value] if value.isidentifier() else re.findall(r"\$\{?(\w+)", value)


@lru_cache(maxsize=1024)
def _quoted_names(text: bytes) -> frozenset[str]:
    found = re.findall(rb"""["'](\w+)(?=["'])|\$\{?(\w+)""", text)
    return frozenset((quoted or expanded).decode() for quoted, expanded in found)


def arithmetic_settings() -> Arithmetic:
    """What the script has changed by `numpy.seterr` and in the context of `decimal`."""
    found: Arithmetic = ()
    if (
        (numpy := sys.modules.get("numpy"))
        and hasattr(numpy, "geterr")
        and (errors := numpy.geterr()) != _USUAL_NUMPY_ERRORS
    ):
        found += (("numpy", tuple(errors.items())),)
    if decimal := sys.modules.get("decimal"):
        now = decimal.getcontext()
        traps = tuple(sorted([signal.__name__ for signal, is_trapped in now.traps.items() if is_trapped]))
        context = now.prec, now.rounding, now.Emin, now.Emax, now.capitals, now.clamp, traps
        if context != _USUAL_DECIMAL_CONTEXT:
            found += (("decimal", context),)
    return found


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
