"""No file of the user's is lost to a mistake in `outputs`, or to `write`."""

import errno
import os
import warnings
from pathlib import Path

import pytest

from dagman import InvalidInput


@pytest.fixture(autouse=True)
def data(in_own_folder):
    Path("data").write_text("precious")


def kept():
    return [path.read_text() for path in Path("w.files/kept").rglob("*") if path.is_file()]


def test_a_file_that_the_workflow_did_not_make_is_kept_and_its_own_are_not(wf):
    wf.shell("echo new > data", outputs="data")
    with pytest.warns(UserWarning, match="will replace 'data'") as caught:
        wf.run(quiet=True)
    with warnings.catch_warnings(action="error"):
        wf.run(quiet=True, force=True)
    assert (caught[0].filename, Path("data").read_text(), kept()) == (__file__, "new\n", ["precious"])


def test_writing_keeps_it_too(wf):
    wf.python(print, outputs="data")
    with pytest.warns(UserWarning, match="will replace"):
        wf.write(".")
    assert kept() == ["precious"]


def test_a_file_that_cannot_be_kept_stops_the_run(wf, monkeypatch):
    def link(source, target, real=os.link):
        if str(source).endswith("/data"):
            raise OSError(errno.EXDEV, "another disk")
        real(source, target)

    monkeypatch.setattr(os, "link", link)
    wf.shell("true", outputs="data")
    with pytest.raises(InvalidInput, match="would delete data"):
        wf.run()
    assert Path("data").read_text() == "precious"


def test_an_input_that_is_a_link_to_the_output_is_refused(wf):
    os.symlink("data", "link")
    wf.shell("sort link > data", inputs="link", outputs="data")
    with pytest.raises(InvalidInput, match="waits for itself"):
        wf.run()


def test_write_replaces_only_its_own_copies_of_inputs(wf):
    Path("fit.sh").touch()
    wf.shell("sh fit.sh data", inputs="data")
    wf.write("own"), os.mkdir("other"), Path("other/data").write_text("theirs")
    Path("data").write_text("edited")
    wf.write("own")
    for _ in range(2):
        with pytest.raises(InvalidInput, match="other/data exists"):
            wf.write("other")
    assert (Path("own/data").read_text(), Path("other/data").read_text()) == ("edited", "theirs")
    assert os.path.exists("own/fit.sh")
