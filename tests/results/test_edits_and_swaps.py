"""Edits, swapped files and nodes that come and go lose no file, and leave no stale result."""

import os

import pytest

from dagman.results import observing
from dagman.results.stamps import LARGEST_READ
from tests.results.lab import job


def kept(lab):
    return [path.read_text() for path in lab.folder.glob("d.files/kept/**/*") if path.is_file()]


@pytest.mark.parametrize("declared", ["out/x", "out"])
def test_a_hand_edit_of_a_tracked_output_is_kept(lab, declared):
    lab.write("d.dag", job("a", "mkdir -p out; echo one > out/x", f"dag_outputs = {declared}"))
    lab.submit()
    lab.edit("d.dag", "one", "two")
    assert (lab.submit(), kept(lab)) == ("a", [])
    lab.write("out/x", "by hand")
    lab.edit("d.dag", "two", "three")
    assert (lab.submit(), lab.read("out/x"), kept(lab)) == ("a", "three\n", ["by hand"])
    assert "has been edited" in lab.said
