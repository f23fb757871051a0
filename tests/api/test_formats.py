"""What version 0.1.0 stored is still read, and what a newer version stored is left alone."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest

from dagman import InvalidInput, NodeError
from dagman.api.job.call import read_outcome

SAMPLE = Path(__file__).parents[1] / "formats" / "python-run-1"


@pytest.fixture(autouse=True)
def sample(in_own_folder):
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)
    Path("run").rename("sample.dag.run")
    Path("files").rename("sample.files")


def run_script():
    return runpy.run_path("script.py")["run"]


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_its_nodes_are_up_to_date_and_their_values_are_read():
    with open("sample.files/values/refuse", "rb") as file:
        assert read_outcome(file, {}).error.args == ("on purpose",)
    run = run_script()
    assert (run["copy"], run["Length"], run["shout"]) == ("words\n", 6, {"text": "WORDS\n"})
    if sys.version_info[:2] == (3, 11):
        assert run.reasons == {"refuse": "it failed last time"}
    else:
        assert run.reasons == dict.fromkeys(["shout", "refuse"], "its function changed")


@pytest.mark.parametrize("force", ["", "force=True, "])
def test_a_newer_record_is_refused_and_nothing_is_touched(force):
    record, script = Path("sample.dag.run/python"), Path("script.py")
    record.write_text(record.read_text().replace('"version":1', '"version":2'))
    script.write_text(script.read_text().replace("quiet=", f"{force}quiet="))
    before = everything()
    with pytest.raises(InvalidInput, match=r"format 2, and this dagman reads up to 1\n.*Upgrade"):
        run_script()
    assert everything() == before


def test_a_newer_value_is_refused_and_left_as_it_is():
    (value,) = Path("sample.files/values").glob("Length*")
    value.write_bytes(newer := value.read_bytes().replace(b"value 1", b"value 2"))
    with pytest.raises(NodeError, match=r"format 2.*Upgrade"):
        run_script()["Length"]
    assert value.read_bytes() == newer


def test_a_damaged_record_is_named_and_force_starts_over():
    record, script = Path("sample.dag.run/python"), Path("script.py")
    record.write_text(record.read_text()[:150])
    with pytest.raises(InvalidInput, match=r"sample.dag.run/python.*damaged"):
        run_script()
    script.write_text(script.read_text().replace("quiet=", "force=True, quiet="))
    with pytest.warns(UserWarning, match="copy.txt"):  # nothing says any more who made it
        assert run_script()["Length"] == 6


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        (lambda: edit("input.txt", "words", "other"), {"copy": "its input input.txt changed"}),
        (lambda: edit("script.py", "tee ", "tee -- "), {"copy": "its command changed"}),
        (lambda: edit("script.py", 'inputs="input.txt", ', ""), {"copy": "input.txt is no longer its input"}),
        (lambda: Path("copy.txt").unlink(), {"copy": "its output copy.txt is gone"}),
        (lambda: Path("sample.files/values/shout").unlink(), {"shout": "its stored value is gone"}),
    ],
    ids=["input", "command", "dropped input", "output", "value"],
)
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="another Python changes every function")
def test_what_changed_since_the_first_release_ran_runs_again(change, reasons):
    change()
    assert reasons.items() <= run_script().reasons.items()
    assert list(run_script().reasons) == ["refuse"]


def test_the_ledger_is_read_once():
    run_script()
    Path("sample.dag.run/python").write_text("no longer needed")
    assert list(run_script().reasons) == ["refuse"]
    edit("input.txt", "words", "other")
    assert run_script()["shout"] == {"text": "OTHER\n"}
