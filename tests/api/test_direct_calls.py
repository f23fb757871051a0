"""A job gives what a direct call gives, or the node is refused with the reason."""

import functools
import os
import shutil
from pathlib import Path

import pytest

from dagman import InvalidInput
from dagman.api.functions import segments
from dagman.api.writing import pack

KNOBS = """
import dataclasses, math, os, random, threading
THRESHOLD = 1
TABLE = {"a": 1}
COMPUTED = len("abc")
LOCK, RNG, RESEEDED, PID = threading.Lock(), random.Random(), random.Random(), os.getpid()
activation = math.floor
connection = None

@dataclasses.dataclass
class Model:
    size: int = 2
    rate = 0.5

def configure(value):
    global COMPUTED
    COMPUTED = value

def helper():
    return "original"

def report():
    with LOCK:
        return THRESHOLD, TABLE, COMPUTED, activation(1.5), Model().rate, helper(), RESEEDED.random()

def own():
    return RNG.random(), PID == os.getpid(), connection
"""


def test_what_the_script_has_set_in_its_modules_reaches_the_job(script):
    Path("knobs.py").write_text(KNOBS)
    Path("derived.py").write_text("import knobs\ndef scale(by=knobs.THRESHOLD):\n    return by\n")
    flow = """
        import math, os, random, threading
        import knobs
        from dagman import Workflow

        knobs.THRESHOLD = int(os.environ["VALUE"])
        knobs.TABLE["b"] = 2
        knobs.configure(9)
        knobs.activation = math.ceil
        knobs.Model.rate = 0.1
        knobs.helper = lambda: "patched"
        knobs.RESEEDED = random.Random(4)
        knobs.ADDED = "new"
        import derived

        def late():
            import knobs
            return knobs.THRESHOLD, knobs.ADDED

        functions = [knobs.report, late, lambda: knobs.THRESHOLD, derived.scale]
        wf = Workflow("w")
        nodes = [wf.python(each, name=f"n{number}") for number, each in enumerate(functions)]
        own = [wf.python(knobs.own, name=name) for name in "ab"]
        run = wf.run(quiet=True)
        assert [run[node] for node in nodes] == [each() for each in functions]
        assert run[own[0]][0] != run[own[1]][0] and run[own[0]][1]
        print(*sorted(name for name in run.reasons if name[0] == "n"))
    """
    assert [script(flow, VALUE=value) for value in "57"] == ["n0 n1 n2 n3"] * 2


def test_a_setting_that_cannot_travel_is_refused_by_name(script):
    Path("knobs.py").write_text(KNOBS)
    flow = """
        import threading
        import knobs
        from dagman import InvalidInput, Workflow

        knobs.connection = threading.Lock()
        try:
            Workflow("w").python(knobs.own)
        except InvalidInput as error:
            print(repr(str(error)))
    """
    assert "the script has changed (knobs.connection), which cannot be sent" in script(flow)


def test_a_module_whose_source_tells_all_is_not_imported_a_second_time(script):
    Path("plain.py").write_text(
        "import math\nfrom os import path\nopen('imports', 'a').write('.')\nLIMIT = (1, 2)\n"
        "def f(x=1): return math.floor(x), path.sep, LIMIT\n"
    )
    script("import plain, dagman\ndagman.Workflow('w').python(plain.f)\nprint()")
    assert Path("imports").read_text() == "."


def test_decorated_helpers(script):
    flow = """
        import contextlib, functools
        from dagman import Workflow

        @functools.lru_cache(maxsize=2, typed=True)
        def label(value, unit):
            return f"{value!r}{unit}"
        label.note = "kept"

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.singledispatch
        def size(value):
            return 1

        @size.register
        def _(value: list):
            return sum(map(size, value))

        @contextlib.contextmanager
        def inside():
            yield "in"

        class Shape:
            @functools.singledispatchmethod
            def scale(self, by):
                return "any"

            @scale.register
            def _(self, by: int):
                return "int"

            @functools.cache
            def area(self):
                return 4

        def work():
            with inside() as word:
                labels = [label(each, "m") for each in (1, 1.0, True)], label.cache_parameters(), label.note
                return labels, fibonacci(60), size([1, [2, 3]]), word, Shape().scale(1), Shape().area()

        wf = Workflow("w")
        node = wf.python(work)
        print(wf.run(quiet=True)[node] == work())
    """
    assert script(flow) == "True"


def test_typed_is_part_of_a_cached_helper(wf):
    def label(value):
        return repr(value)

    nodes = [wf.python(functools.lru_cache(typed=typed)(label), 1) for typed in (False, True)]
    assert nodes[0].work.function.digest != nodes[1].work.function.digest


def test_an_object_that_only_the_script_can_name_is_refused(wf):
    class Named:
        def __reduce__(self):
            return "ONLY_HERE"

    globals()["ONLY_HERE"] = named = Named()
    with pytest.raises(InvalidInput, match="ONLY_HERE can only be found by its name"):
        wf.python(repr, named)


def test_a_packages_data_files_count_and_travel(script, dag):
    Path("tools/data").mkdir(parents=True)
    Path("tools/__init__.py").write_text(
        "import importlib.resources, pathlib, pkgutil\n"
        "def read():\n"
        "    return (importlib.resources.files(__name__).joinpath('data/a.txt').read_text(),\n"
        "        pkgutil.get_data(__name__, 'b.csv').decode(), (pathlib.Path(__file__).parent / 'b.csv').read_text())\n"
        "def save():\n"
        "    pathlib.Path('saved').write_text(''.join(read()))\n"
    )
    Path("tools/data/a.txt").write_text("a")
    Path("tools/b.csv").write_text("b")
    flow = """
        import tools
        from dagman import Workflow
        wf = Workflow("w")
        node = wf.python(tools.read)
        run = wf.run(quiet=True)
        assert run[node] == tools.read()
        moved = Workflow("moved")
        moved.python(tools.save)
        moved.write("elsewhere")
        print(len(run.reasons))
    """
    assert script(flow) == "1"
    Path("tools/README.md").write_text("not read")
    assert script(flow) == "0"
    Path("tools/b.csv").write_text("B")
    assert script(flow) == "1"
    shutil.rmtree("tools")
    dag("submit", "moved.dag", cwd="elsewhere")
    assert Path("elsewhere/saved").read_text() == "aBB"


def test_a_large_argument_is_hashed_and_stored_once_and_a_change_is_seen(wf, monkeypatch):
    hashed, original = [], segments.LargeSegment.__init__
    monkeypatch.setattr(
        segments.LargeSegment,
        "__init__",
        lambda self, data: (hashed.append(len(data)), original(self, data))[1],
    )
    large = bytearray(2 * segments.LARGE)
    nodes = [
        wf.python(lambda given: (given["n"], sum(given["data"])), {"data": large, "n": n}) for n in range(3)
    ]
    nodes += [wf.python(sum, large, name=name) for name in "ab"]
    assert hashed == [len(large)]
    large[12345] = 7
    nodes.append(wf.python(sum, large))
    wf.python(abs, 1, name="small")
    run = wf.run(quiet=True)
    assert [run[node] for node in nodes] == [(0, 0), (1, 0), (2, 0), 0, 0, 7]
    sizes = sorted(map(os.path.getsize, Path("w.files").glob("*.pack")))
    assert sizes[0] < segments.LARGE and sizes[1:] == [len(large)] * 2
    assert not any("data-" in line for line in Path("w.dag").read_text().splitlines() if " small " in line)


def test_calls_beyond_the_first_pack_go_into_parts(wf, monkeypatch):
    monkeypatch.setattr(pack, "_PART_BYTES", 3000)
    texts = [str(number) * 2000 for number in (1, 2, 3, 1, 4, 2)]
    nodes = [wf.python(lambda text, number: text[0] * number, text, n) for n, text in enumerate(texts)]
    run = wf.run(quiet=True, transfer="always")
    assert [run[node] for node in nodes] == ["", "2", "33", "111", "4444", "22222"]
    assert len(list(Path("w.files").glob("part-*"))) > 1


def test_what_arguments_and_the_function_share_is_one_object_in_the_job(wf):
    missing, weights, rows = object(), [0], [[number] for number in range(20_000)]

    def train(model, *, optimizer):
        optimizer["weights"][0] += optimizer["step"]
        return model["weights"], model["size"]

    def build():
        weights = [0]
        return {"weights": weights, "size": 1}, {"weights": weights, "step": 4}

    model = {"weights": weights, "size": wf.python(abs, -7)}
    direct = wf.python(train, model, kwargs={"optimizer": {"weights": weights, "step": wf.python(abs, -2)}})
    built = wf.python(build)
    from_node = wf.python(train, built[0], kwargs={"optimizer": built[1]})
    sentinel = wf.python(lambda given: given is missing, missing)
    each = wf.map(lambda row, table: table[row[0]] is row, rows[:4], kwargs={"table": rows})
    run = wf.run(quiet=True)
    assert (run[direct], run[from_node], run[sentinel], run[each]) == (([2], 7), ([4], 1), True, [True] * 4)
    assert sum(path.stat().st_size for path in Path("w.files").glob("*.pack")) < 400_000  # the table, once


def test_variables_that_the_script_has_set_and_its_command_line_reach_the_job(script):
    Path("config.py").write_text(
        "import argparse, os\nMODE = os.environ.get('MODE', 'slow')\n"
        "parser = argparse.ArgumentParser()\nparser.add_argument('size')\nSIZE = parser.parse_args().size\n"
        "def report():\n    return MODE, SIZE\n"
    )
    flow = """
        import os, sys
        from dagman import Workflow

        def read():
            return os.getenv("MODE"), os.getenv("GIVEN")

        wf = Workflow("w")
        nodes = [wf.python(read, name="early")]
        os.environ["MODE"] = os.environ["GIVEN"]
        sys.argv[1:] = ["3"]
        import config
        nodes += wf.python(read), wf.python(read, env={"MODE": "own"}), wf.python(config.report)
        nodes.append(wf.python(lambda: sys.argv[1:]))
        run = wf.run(quiet=True)
        print([run[node] for node in nodes])
    """
    for mode in ("fast", "faster"):
        assert script(flow, GIVEN=mode) == str(
            [(None, mode), (mode, mode), ("own", mode), (mode, "3"), ["3"]]
        )


def test_a_generator_of_the_script_without_a_seed_differs_from_call_to_call(script):
    flow = """
        import random
        from dagman import Workflow

        free = random.Random()
        seeded = random.Random(1)
        later = random.Random()
        later.seed(2)
        wf = Workflow("w")
        node = wf.map(lambda _: (free.random(), seeded.getstate(), later.getstate()), range(3))
        run = wf.run(quiet=True)
        print([len(set(each)) for each in zip(*run[node])], len(run.reasons))
    """
    assert script(flow) == "[3, 1, 1] 4"
    assert script(flow) == "[3, 1, 1] 0"


def test_subclasses_and_cases_that_were_added_elsewhere_reach_the_job(script):
    Path("base.py").write_text(
        "import functools\nclass Base: pass\n@functools.singledispatch\ndef show(x):\n    return 'any'\n"
        "def report():\n    return show(1), show(''), sorted(each.__name__ for each in Base.__subclasses__())\n"
    )
    Path("plugin.py").write_text(
        "import base\nclass Plugged(base.Base): pass\n@base.show.register\ndef _(x: str):\n    return 'str'\n"
    )
    flow = """
        import base, plugin
        from dagman import Workflow

        class Mine(base.Base): pass
        base.show.register(int, lambda x: "int")
        wf = Workflow("w")
        node = wf.python(base.report)
        print(wf.run(quiet=True)[node])
    """
    assert script(flow) == "('int', 'str', ['Mine', 'Plugged'])"


def test_a_value_that_names_edited_code_or_a_changed_file_is_not_the_same(script):
    flow = """
        import os
        from pathlib import Path
        import models
        from dagman import Workflow

        def write(kind, text, _):
            Path(f"{kind.__name__}.txt").write_text(text)
            return kind(f"{kind.__name__}.txt")

        wf = Workflow("w")
        made = wf.map(models.train, [1], name="made")
        nodes = [wf.python(lambda each: each[0].score(), made, name="scored")]
        for kind in (Path, str):
            path = wf.python(write, kind, os.environ["TEXT"], os.environ["IDLE"], name=f"write_{kind.__name__}")
            nodes.append(wf.python(lambda path: Path(path).read_text(), path, name=f"read_{kind.__name__}"))
        run = wf.run(quiet=True)
        print(*(run[node] for node in nodes), sum(map(run.attempts, nodes)))
    """
    for text, idle, printed in (("a", "1", "a a a 3"), ("a", "2", "a a a 0"), ("b", "2", "b b b 3")):
        model = f"class Model:\n    def score(self):\n        return {text!r}\n"
        Path("models.py").write_text(f"{model}def train(_):\n    idle = {idle}\n    return Model()\n")
        assert script(flow, TEXT=text, IDLE=idle) == printed


@pytest.mark.parametrize("transfer", ["auto", "always"])
def test_a_call_that_exits_without_a_value_fails(wf, transfer):
    nodes = [wf.python(lambda: os._exit(0)), wf.python(lambda: os.execv("/bin/sh", ["sh", "-c", ":"]))]
    run = wf.run(quiet=True, **({"transfer": transfer} if transfer == "always" else {}))
    assert [run.state(node) for node in nodes] == ["failed"] * 2


def test_inherited_variables_that_the_code_names_travel_and_count(script):
    flow = """
        import os
        from dagman import Workflow
        NAME = "SIZE"

        def read():
            return os.environ.get("MODE", "slow"), os.environ[NAME], os.getenv("SLURM_JOB_NAME")

        wf = Workflow("w")
        nodes = wf.python(read, name="plain"), wf.python(read, name="own", env={"MODE": "own"})
        run = wf.run(quiet=True)
        print(*run[nodes[0]], run[nodes[1]][0], *sorted(run.reasons))
    """
    given = {"SIZE": "3", "SLURM_JOB_NAME": "login"}
    assert script(flow, MODE="fast", **given) == "fast 3 None own own plain"
    assert script(flow, MODE="fast", UNNAMED="1", **given) == "fast 3 None own"
    assert script(flow, MODE="other", **given) == "other 3 None own plain"


def test_an_inherited_secret_is_not_stored_and_gives_no_default(script):
    flow = """
        import os
        from dagman import Workflow
        wf = Workflow("w")
        node = wf.python(lambda: len(os.getenv("API_TOKEN", "")))
        run = wf.run(quiet=True, include_env=os.environ["PASSED"].split())
        print((run[node], len(run.reasons)) if run.ok else run.stderr(node).strip())
    """
    assert 'include_env=["API_TOKEN"]' in script(flow, API_TOKEN="hunter22", PASSED="")
    assert not any(b"hunter22" in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert script(flow, API_TOKEN="hunter22", PASSED="API_TOKEN") == "(8, 1)"
    assert script(flow, API_TOKEN="renewed", PASSED="API_TOKEN") == "(8, 0)"


def test_roundabout_ways_to_the_scripts_globals_are_refused(script):
    flow = """
        import sys
        import __main__ as me
        from dagman import InvalidInput, Workflow
        G = 1

        def imported():
            from __main__ import G
            return G

        refused = [lambda: globals().get("G"), lambda: eval("G + 1"), lambda: me.G, imported]
        refused.append(lambda: getattr(sys.modules[__name__], "G", 0))
        wf = Workflow("w")
        for function in refused:
            try:
                wf.python(function)
            except InvalidInput as error:
                print(str(error).partition(" through ")[2].partition(",")[0], end=" ")
        nodes = wf.python(lambda G: eval("G + 1"), 2), wf.python(lambda: G + eval("G"))
        run = wf.run(quiet=True)
        print(*(run[node] for node in nodes))
    """
    assert script(flow) == "globals() eval() __main__ __main__ __main__ 3 2"


def test_a_file_beside_a_single_module_counts_for_the_functions_that_read_it(script):
    Path("single.py").write_text(
        "import os, pathlib\nTEXT = os.path.join(os.path.dirname(__file__), 'side.txt')\n"
        "def direct():\n    return (pathlib.Path(__file__).parent / 'side.txt').read_text()\n"
        "def named():\n    return open(TEXT).read()\n"
        "def writes():\n    return pathlib.Path(__file__).with_name('made.txt').write_text('x')\n"
    )
    flow = """
        import single
        from dagman import Workflow
        wf = Workflow("w")
        nodes = [wf.python(each) for each in (single.direct, single.named, single.writes)]
        run = wf.run(quiet=True)
        print(run[nodes[0]], run[nodes[1]], *sorted(run.reasons))
    """
    Path("side.txt").write_text("a")
    assert [script(flow), script(flow)] == ["a a direct named writes", "a a"]
    Path("side.txt").write_text("b")
    assert script(flow) == "b b direct named"


def test_the_context_of_decimal_travels_and_counts(script):
    flow = """
        import decimal, os
        from dagman import Workflow

        def third(number):
            return decimal.Decimal(number) / 3

        wf = Workflow("w")
        early = wf.python(third, 1)
        decimal.getcontext().prec = int(os.environ["DIGITS"])
        late = wf.python(third, 2)
        run = wf.run(quiet=True)
        print(len(str(run[early])), run[late], len(run.reasons))
    """
    assert [script(flow, DIGITS=each) for each in "23"] == ["30 0.67 2", "30 0.667 1"]


def test_numpys_handling_of_errors_travels(wf):
    numpy = pytest.importorskip("numpy")
    with numpy.errstate(divide="raise"):
        node = wf.python(lambda: numpy.ones(1) / 0)
    with pytest.raises(FloatingPointError):
        wf.run(quiet=True)[node]


def test_in_a_sandbox_a_path_that_stayed_at_home_is_not_taken_for_absent(wf):
    Path("ref").mkdir()
    Path("ref/a").touch()
    data = Path("ref")

    def make():
        Path("made").touch()
        return Path("made")

    made = wf.python(make)
    blind = [wf.python(lambda path: path.exists(), made), wf.python(lambda: list(data.glob("*")))]
    seeing = [
        wf.python(lambda path: path.name, made),
        wf.python(lambda: (data / "a").exists(), inputs="ref"),
        wf.python(lambda: os.makedirs(data / "new") or data.exists()),
    ]
    run = wf.run(quiet=True, transfer="always")
    assert [run[node] for node in seeing] == ["made", True, True]
    assert 'inputs="made"' in run.stderr(blind[0]) and 'inputs="ref"' in run.stderr(blind[1])
