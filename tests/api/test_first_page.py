"""The script at the top of docs/how-to/python.md, from a file and from a notebook; the other Python in the manual."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dagman
from tests.api.kernels import kernel_manager

ROOT = Path(__file__).parents[2]
PAGE = "".join((ROOT / "docs" / part / "python.md").read_text() for part in ("how-to", "reference"))
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
WORDS = BLOCKS[0]
EDITED = WORDS.replace(".split())", ".split()) * 2")
STARTED = "print(run.ok, run[total], *(node.name for node in wf if run.attempts(node)))"
COUNTS = "count_clean_a.txt count_clean_b.txt count_clean_c.txt sum"
OF_BOOK = "transfer_{0}.txt lower_{0} count_clean_{0}.txt"
EXPECTED = [
    f"True 6 {' '.join(map(OF_BOOK.format, 'abc'))} sum",
    "True 6",
    f"True 7 {OF_BOOK.format('b')} sum",
    f"True 14 {COUNTS}",
]


@pytest.fixture(autouse=True)
def books(in_own_folder):
    Path("books").mkdir()
    for name, text in {"a": "One", "b": "One Two", "c": "One Two Three"}.items():
        Path(f"books/{name}.txt").write_text(text)


def test_the_script_repeats_only_what_an_edit_touches(script):
    seen = [script(WORDS + STARTED, PYTHONHASHSEED="1")]
    seen.append(script("# a new first line\n" + WORDS + STARTED, PYTHONHASHSEED="2"))
    Path("books/b.txt").write_text("One Two Three")
    seen += [script(WORDS + STARTED), script(EDITED + STARTED)]
    assert seen == EXPECTED


def test_the_same_in_a_notebook(tmp_path, script):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    definition, rest = WORDS.split("wf = ")
    again = f"wf = {rest}{STARTED}"
    edit = "Path('books/b.txt').write_text('One Two Three')"
    failing = "def broken():\n    return 1 / 0\nw = Workflow('w')\nnode = w.python(broken)\nw.run()[node]"
    sources = [definition, again, WORDS + STARTED, edit, again, EDITED + STARTED, "wf", "run", failing]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    with kernel_manager("AsyncKernelManager") as kernel:
        patience = {"startup_timeout": 200, "iopub_timeout": 200}
        nbclient.NotebookClient(notebook, kernel, allow_errors=True, **patience).execute(cleanup_kc=True)
    outputs = [cell.outputs for cell in notebook.cells]
    # A kernel sends what was printed by a timer, and so can cut a line anywhere.
    printed = ["".join(each.text for each in cell if each.get("name") == "stdout") for cell in outputs]
    assert [printed[cell].splitlines()[-1] for cell in (1, 2, 4, 5)] == EXPECTED
    shown = next(each.data for each in outputs[1] if "data" in each)
    assert '<progress value="10" max="10">' in shown["text/html"]
    assert "lower_a" in outputs[6][0].data["image/svg+xml"]
    assert "done" in outputs[7][0].data["image/svg+xml"]
    (error,) = (each for each in outputs[8] if each.output_type == "error")
    assert error.ename == "ZeroDivisionError"
    assert "return 1 / 0" in "".join(error.traceback)


def test_the_tutorial_prints_what_it_says(script):
    """Each `print` of the page ends in a comment with its output."""
    text = "\n".join(BLOCKS)
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", text, re.MULTILINE)
    collect = "said = []\ndef print(*words): said.append(' '.join(map(str, words)))\n"
    assert len(promised) > 10
    assert script(f"{collect}{text}\nimport sys; sys.stdout.write(repr(said))") == repr(promised)


def test_the_page_lists_every_public_name():
    from dagman.api.building.options import JobOptions
    from dagman.api.building.transfers import TransferOptions
    from dagman.api.settings import RunSettings

    names = [*dagman.__all__, *JobOptions.__optional_keys__, *TransferOptions.__optional_keys__]
    names += [name for kind in (dagman.Workflow, dagman.Run) for name in vars(kind) if name[0] != "_"]
    assert [
        name for name in [*names, *RunSettings.__optional_keys__] if not re.search(rf"[`.]{name}\b", PAGE)
    ] == []


@pytest.mark.parametrize(
    ("example", "last_line"), [("sweep", "Best: "), ("converge", "Converged "), ("pieces", "Of 1000")]
)
def test_examples_run_and_then_have_nothing_to_do(example, last_line):
    shutil.copy(ROOT / "examples" / "python" / f"{example}.py", ".")
    journal = Path(f"{example}.dag.run/journal")
    first = subprocess.check_output([sys.executable, f"{example}.py"], text=True).splitlines()[-1]
    jobs = journal.read_text().count('"Launched"')
    second = subprocess.check_output([sys.executable, f"{example}.py"], text=True).splitlines()[-1]
    assert first.startswith(last_line) and second == first
    assert journal.read_text().count('"Launched"') == jobs > 0


def test_imports_stay_light(script):
    heavy = "print(sorted({'networkx', 'fsspec', 'paramiko', 'typer', 'rich'} & set(sys.modules)))"
    assert script("import sys, dagman; print([name for name in sys.modules if 'dagman.' in name])") == "[]"
    assert (
        script(f"import sys, dagman; wf = dagman.Workflow('w'); wf.shell('true'); wf.run(); {heavy}") == "[]"
    )
