"""No import circle, among modules or among the folders beside each other, and none that would slow each start.
pyproject.toml has the layers."""

import os
import subprocess
import sys

import grimp
import networkx
import pytest

# Expressions call functions, and some functions evaluate expressions.
EVALUATOR = "dagman.language.classad."
# None of these, nor any module in them, serves one plain job on this machine.
SLOW_TO_LOAD = """
    asyncio botocore concurrent ctypes.util email fsspec importlib.metadata logging multiprocessing networkx paramiko
    pickle pycurl random regex rich sqlite3 ssl stork tempfile tenacity tomllib
    dagman.api dagman.disk dagman.ssh dagman.stand_ins dagman.language.classad.functions dagman.language.submit.queue
    dagman.journal.past_runs dagman.views.report dagman.views.why dagman.recovery.power_cut
    dagman._backends.batch dagman._backends.pools dagman._backends.ssh dagman._backends.worker.job
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def imports():
    """Those inside functions and under TYPE_CHECKING too."""
    graph = grimp.build_graph("dagman", "stork", cache_dir=None)
    return [
        (module, each) for module in graph.modules for each in graph.find_modules_directly_imported_by(module)
    ]


def circles(edges):
    groups = networkx.strongly_connected_components(networkx.DiGraph(edges))
    return [
        sorted(group) for group in groups if len(group) > 1 and not all(EVALUATOR in name for name in group)
    ]


def test_no_module_imports_itself_through_others(imports):
    assert len(imports) > 1000
    assert circles(imports) == []


def test_no_folder_imports_itself_through_its_neighbours(imports):
    between_neighbours = []
    for importer, imported in imports:
        ours, theirs = importer.split("."), imported.split(".")
        depth = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False), 1) if a != b), 0)
        if depth > 1:  # backends are installed inside dagman, and use Stork
            between_neighbours.append((".".join(ours[:depth]), ".".join(theirs[:depth])))
    assert circles(between_neighbours) == []


def loaded_by(program, folder, *words):
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    environment = os.environ | {"XDG_STATE_HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}
    command = [sys.executable, "-c", f"{listing}; {program}", *words]
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    return set(ended.stderr.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("words", "most"), [(["--help"], 30), (["submit", "one.dag"], 270)], ids=["help", "submit"]
)
def test_a_start_loads_only_what_it_needs(tmp_path, words, most):
    """Each of our modules costs a run of one job about 0.3% of its time. Import a feature where it is first used."""
    (tmp_path / "one.dag").write_text("JOB A {\nexecutable = /bin/true\n}\n")
    loaded = loaded_by("from dagman.cli.main import main; main()", tmp_path, *words) - loaded_by(
        "import typer", tmp_path
    )
    unwanted = tuple(f"{name}." for name in SLOW_TO_LOAD)
    assert sorted(name for name in loaded if f"{name}.".startswith(unwanted)) == []
    assert len([name for name in loaded if name.startswith("dagman")]) <= most
