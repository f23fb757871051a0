"""Run folders that a release stored go on without repeating anything."""

import shutil

import pytest

from tests.examples import ROOT


@pytest.mark.parametrize("version", [1, 2])
def test_a_finished_run_is_current_until_something_changes(lab, version):
    sample = ROOT / "tests" / "formats" / f"journal-{version}" / "finished"
    shutil.copytree(sample, lab.folder, dirs_exist_ok=True, copy_function=shutil.copy)
    (lab.folder / "d.dag.run").mkdir()
    (lab.folder / "journal").rename(lab.folder / "d.dag.run" / "journal")
    lab.edit("step.sub", "queue", "# so that it is expanded\nqueue")
    assert (lab.submit(), lab.code) == ("", "declined")
    lab.write("inner.dag", lab.read("inner.dag") + 'VARS y size="2"\n')
    assert [lab.submit(), lab.submit()] == ["inner/y last", ""]
