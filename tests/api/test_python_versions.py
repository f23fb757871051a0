"""What later versions of Python have added or changed neither hides an edit nor changes what a job gives."""

import sys
from pathlib import Path

import pytest

from dagman import InvalidInput
from tests.api.test_fingerprints import fingerprint


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


def outcomes(script, program, **environment):
    """Whether a job gives what `main()` does, and how many nodes ran."""
    ending = "\nimport dagman\nwf = dagman.Workflow('w')\nnode = wf.python(main)\nrun = wf.run(quiet=True)\n"
    return script(f"{program}{ending}print(run[node] == main(), len(run.reasons))", **environment)


ANNOTATED = """
import dataclasses, functools, typing

class Plain:
    size: int

def main():
    return typing.get_type_hints(Plain), "abcdef"[1:3], Grid()[2:4, 5]

class Grid:
    def __getitem__(self, key):
        return key
"""

ALIASES = """
import dataclasses
type Vector = list[float]
type Json = dict[str, Json] | list[Json] | None
type Pair[T] = tuple[T, T]

@dataclasses.dataclass
class Box[T]:
    items: Vector
    rest: Json | int = None

def first[T](pair: Pair[T]) -> T:
    return pair[0]

def main(extra: Json = None) -> Vector:
    return Box([first((1.5, 2))])
"""

FORWARD = """
import dataclasses, functools, threading, typing
if typing.TYPE_CHECKING:
    from pandas import DataFrame

LOCK, UNUSED = threading.Lock(), 1

@dataclasses.dataclass
class Tree:
    left: Tree | None = None
    table: dict[str, int] | DataFrame = 3

class Row(typing.NamedTuple):
    cells: list[DataFrame]

class Options(typing.TypedDict):
    depth: int

@functools.cache
def depth(tree: Tree | DataFrame) -> int:
    return 7

def main(frame: DataFrame = None):
    return Tree(Tree()), Row([]), depth(None), Options.__annotations__
"""


@pytest.mark.parametrize(
    "program",
    [ANNOTATED, pytest.param(ALIASES, marks=since(12)), pytest.param(FORWARD, marks=since(14))],
    ids=["annotations and slices", "aliases", "forward references"],
)
def test_a_job_gives_what_a_direct_call_gives(script, program):
    assert outcomes(script, program) == "True 1"


@pytest.mark.parametrize(
    ("program", "old", "new", "counts"),
    [
        (ANNOTATED, "size: int", "size: float", True),
        (ANNOTATED, "1:3", "1:4", True),
        (ANNOTATED, "2:4, 5", "2:5, 5", True),
        pytest.param(ALIASES, "list[float]", "list[int]", True, marks=since(12)),
        pytest.param(FORWARD, "Tree | None", "Tree | int", True, marks=since(14)),
        pytest.param(FORWARD, "depth: int", "depth: str", True, marks=since(14)),
        pytest.param(FORWARD, "Lock(), 1", "Lock(), 2\n# a comment\n", False, marks=since(14)),
    ],
    ids=lambda value: "" if len(str(value)) > 30 else None,
)
def test_edits(program, old, new, counts):
    assert (fingerprint(program.replace(old, new)) != fingerprint(program)) == counts


def test_an_edit_counts_in_a_plain_folder_of_a_package_that_is_not_imported(tmp_path, monkeypatch):
    """Python refuses to look there, with another error since 3.15."""
    monkeypatch.syspath_prepend(tmp_path)
    Path("tools/plain").mkdir(parents=True)
    digests = set()
    for number in (1, 22):
        Path("tools/plain/inner.py").write_text(f"NUMBER = {number}\n")
        digests.add(fingerprint("def main():\n    from tools.plain.inner import NUMBER\n    return NUMBER"))
    assert len(digests) == 2


@since(15)
def test_an_edit_behind_lazy_imports_counts(script):
    Path("tools").mkdir()
    Path("tools/__init__.py").touch()
    Path("tools/outer.py").write_text(
        "lazy from tools.inner import number\nlazy import only_on_the_cluster\n"
        "def read(): return number()\ndef unused(): return only_on_the_cluster.run()\n"
    )
    program = "lazy import tools.outer, xml.dom\ndef main(): return tools.outer.read(), xml.dom.XML_NAMESPACE"
    found = []
    for number in (1, 1, 22):
        Path("tools/inner.py").write_text(f"def number(): return {number}\n")
        found.append(outcomes(script, program))
    assert found == ["True 1", "True 0", "True 1"]


@since(15)
def test_a_lazy_import_that_the_script_cannot_make_is_refused():
    with pytest.raises(InvalidInput, match=r"only_on_the_cluster.* fails in the script"):
        fingerprint("lazy import only_on_the_cluster\ndef main(): return only_on_the_cluster.run()")


def test_children_of_a_job_have_what_the_script_has_set_however_they_are_started(script):
    """Python 3.14 no longer forks them by default."""
    Path("knobs.py").write_text("FACTOR = 1\ndef scale(x):\n    return x * FACTOR\n")
    flow = """
        import multiprocessing
        import knobs
        from dagman import Workflow

        knobs.FACTOR = 5

        def main(function):
            for method in (None, "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    yield pool.apply(function, [2])

        wf = Workflow("w")
        node = wf.python(lambda function: list(main(function)), knobs.scale)
        print(wf.run(quiet=True)[node])
    """
    assert script(flow) == "[10, 10, 10]"
