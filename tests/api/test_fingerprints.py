"""A fingerprint changes with a function's meaning, and with nothing else."""

import importlib
import sys
from pathlib import Path

import pytest

from dagman.api.functions.calls import CallFreezer
from dagman.api.functions.fingerprint import Fingerprinter
from dagman.api.functions.modules import is_installed_file
from dagman.results.programs.python_imports import own_modules

PROGRAM = """
import dataclasses, enum, functools, logging, math, re, typing
from collections import namedtuple
from pathlib import Path

LIMIT = 10
WORDS = {"alpha", "beta", "gamma"}
TABLE = {"depth": [1, 2.0], "pattern": re.compile("a+"), "path": Path("p")}
UNUSED = 1
T = typing.TypeVar("T")
Pair = namedtuple("Pair", "left right")
log = logging.getLogger("steps")

class Colour(enum.Enum):
    RED = "red"

class Base(typing.Generic[T]):
    def inherited(self):
        return "base"

@dataclasses.dataclass
class Model(Base):
    rate: float = 0.5
    tags: list = dataclasses.field(default_factory=list)

    @property
    def size(self):
        return 3

    @staticmethod
    def unit():
        return "metre"

@functools.cache
def cached(n):
    return n and cached(n - 1) + 4

def wrapped(function):
    @functools.wraps(function)
    def wrapper():
        return function() + "wrapper"
    return wrapper

@wrapped
def helper():
    return "helper"

def make(offset):
    def main(x=5, *, y=6):
        "What it does."
        class Local:
            pass
        log.info("at work")
        rounded = round(number=math.sqrt(x), ndigits=y)
        inner = [each + LIMIT for each in (1, 7) if "u" in {"u", "v", "w"}]
        return offset, rounded, inner, sorted(WORDS), TABLE, Pair(1, 2), Colour.RED, Model(), cached(2), helper()
    return main

def unrelated():
    return 8

main = functools.partial(make(offset=9), 11)
"""


def fingerprint(program, file="cell"):
    namespace = {"__name__": "__main__"}
    exec(compile(program, file, "exec"), namespace)
    return CallFreezer().call(namespace["main"], (), {}).function.digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[("LIMIT = 10", "LIMIT = 10.0"), ('"gamma"', '"delta"'), ("[1, 2.0]", "[2.0, 1]"), ('"a+"', '"a*"')],
        *[('Path("p")', 'Path("q")'), ("left right", "left other"), ('"red"', '"rot"'), ('"base"', '"root"')],
        *[("0.5", "0.25"), ("return 3", "return 4"), ("metre", "foot"), ("+ 4", "- 4"), ('"wrapper"', '"w"')],
        *[('"helper"', '"h"'), ("x=5", "x=4"), ("y=6", "y=7"), ("offset=9", "offset=8"), ("11)", "12)")],
        *[
            ("math.sqrt", "math.exp"),
            ("(1, 7)", "(True, 7)"),
            ('"v"', '"x"'),
            ("factory=list", "factory=dict"),
        ],
        ("number=math.sqrt(x), ndigits=y", "ndigits=math.sqrt(x), number=y"),
    ],
)
def test_edits_that_count(old, new):
    assert PROGRAM.count(old) == 1
    assert fingerprint(PROGRAM.replace(old, new)) != fingerprint(PROGRAM)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[("\nLIMIT", "\n\n# a comment\nLIMIT"), ("UNUSED = 1", "UNUSED = 2"), ("return 8", "return 9")],
        *[("What it does.", "Better words."), ("        log.info", "        # why\n        log.info")],
        ('"alpha", "beta"', '"beta", "alpha"'),
    ],
)
def test_edits_that_do_not(old, new):
    assert PROGRAM.count(old) == 1
    assert fingerprint(PROGRAM.replace(old, new), "another cell") == fingerprint(PROGRAM)


def test_a_job_can_run_all_that_and_another_process_finds_it_up_to_date(script):
    ending = "import dagman\nwf = dagman.Workflow('w')\nnode = wf.python(main)\nrun = wf.run()\n"
    ending += "print(run[node] == main(), len(run.reasons))"
    assert [script(PROGRAM + ending, PYTHONHASHSEED=seed) for seed in "12"] == ["True 1", "True 0"]


def test_a_function_is_looked_at_again_when_a_global_is_rebound():
    namespace, packer = {"__name__": "__main__"}, CallFreezer()
    exec("N = 1\ndef helper(): return N\ndef main(): return helper()", namespace)
    digests = []
    for namespace["N"] in (1, 1, 2):
        digests.append(packer.call(namespace["main"], (), {}).function.digest)
    assert digests[0] == digests[1] != digests[2]


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("beside.py").write_text(
        "import threading\nLOCK = threading.Lock()\ndef f():\n    with LOCK:\n        return 1\n"
        "def by_name():\n    return globals()['f']()\n"
    )
    yield Path("beside.py")
    sys.modules.pop("beside", None)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        "from beside import f as main",
        "from beside import by_name as main",
        "import beside\ndef main(): return beside.f()",
        "import beside\ndef main(): return getattr(beside, 'f')()",
        "def main():\n    from beside import f\n    return f()",
    ],
)
def test_an_edit_of_a_module_counts_however_it_is_reached(module, program, reloads):
    before = fingerprint(program)
    assert fingerprint(program) == before
    module.write_text(module.read_text().replace("return 1", "return 22"))
    if reloads:
        importlib.reload(importlib.import_module("beside"))
    assert fingerprint(program) != before


@pytest.mark.parametrize("name", ['"plugins.one"', 'f"plugins.{name}"', '"plugins." + name'])
def test_modules_that_importlib_loads_count(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/__init__.py").touch()
    text = f"import importlib\ndef load(name):\n    return importlib.import_module({name})"
    (tmp_path / "script.py").write_text(text)
    script = {"__name__": "__main__"}
    exec(text, script)
    digests = set()
    for source in ("X = 1", "X = 22"):
        (tmp_path / "plugins/one.py").write_text(source)
        digests.add(Fingerprinter().digest(script["load"]))
    assert len(digests) == 2
    assert str(tmp_path / "plugins/one.py") in own_modules([str(tmp_path / "script.py")], (), (), ())


def test_a_compiled_library_counts_as_installed_in_any_folder(tmp_path, monkeypatch):
    for name, is_pure in ("fast", "false"), ("plain", "true"):
        (record := tmp_path / f"{name}-1.dist-info").mkdir()
        (record / "WHEEL").write_text(f"Root-Is-Purelib: {is_pure}\n")
        (record / "RECORD").write_text(f"{name}/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    paths = "fast/inner.py", "fast", "fast_steps.py", "plain/__init__.py"
    assert [is_installed_file(str(tmp_path / each)) for each in paths] == [True, True, False, False]
