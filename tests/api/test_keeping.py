"""No file of the user's is lost to a mistake in `outputs`, or to `write`."""

import errno
import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import dagman.api.run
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


def test_a_file_that_cannot_be_kept_fails_its_node(wf):
    Path("w.files").mkdir()
    Path("w.files/kept").write_text("in the way")
    node = wf.shell("true", outputs="data")
    with pytest.raises(InvalidInput, match="would delete data"):
        wf.write(".")
    assert (wf.run(quiet=True).state(node), Path("data").read_text()) == ("failed", "precious")


@pytest.mark.parametrize("name", ["back\\slash", "line\nbreak"])
@pytest.mark.filterwarnings("ignore:.*will replace")
def test_a_file_is_kept_whatever_its_name(wf, name):
    os.rename("data", name)
    wf.shell(["touch", name], outputs=name)
    assert wf.run(quiet=True).ok
    assert b"precious" in [path.read_bytes() for path in Path().rglob("*") if path.is_file()]


def test_outputs_that_differ_only_in_case_are_refused_where_they_are_one_file(wf):
    os.link("data", "DATA")
    wf.shell("true", outputs="out")
    wf.shell("true", outputs="OUT")
    with pytest.raises(InvalidInput, match="one file here"):
        wf.run()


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


def test_without_hard_links_a_copy_is_kept(wf, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "not here")

    monkeypatch.setattr(os, "link", link)
    before = Path("data").read_text()
    wf.shell("echo new >data", outputs="data")
    with pytest.warns(UserWarning, match="It is kept in"):
        assert wf.run(quiet=True).ok
    assert [path.read_text() for path in Path("w.files/kept").glob("*/data")] == [before]


def test_a_written_folder_shows_no_input_that_lay_in_a_private_one(wf):
    Path("private").mkdir(mode=0o700)
    Path("private/key").write_text("secret")
    wf.shell("true", inputs=["data", "private/key"])
    wf.write("out")
    assert Path("out/data").stat().st_mode == Path("data").stat().st_mode
    assert Path("out/private/key").stat().st_mode & 0o777 == 0o600


def test_a_value_is_there_after_the_clock_was_set_back_during_its_run(wf, monkeypatch):
    def status_of_file(path, real=dagman.api.run._status_of_file):
        if "/values/" not in path:
            return real(path)
        ahead = real(path).st_ctime_ns + 3600 * 10**9
        return SimpleNamespace(st_mtime_ns=ahead, st_ctime_ns=ahead)

    monkeypatch.setattr(dagman.api.run, "_status_of_file", status_of_file)
    node = wf.python(int, "7")
    assert wf.run(quiet=True)[node] == 7
