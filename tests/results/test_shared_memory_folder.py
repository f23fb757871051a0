"""Files in /dev/shm count like any others, though they lie among the devices."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.results.lab import job

pytestmark = pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no /dev/shm")


@pytest.fixture
def data():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (path := Path(folder, "data")).write_text("old")
        yield path


def test_a_command_runs_again_when_a_file_that_it_names_has_changed(lab, data):
    lab.write("d.dag", job("a", f"cat {data} > out"))
    assert [lab.submit(), lab.submit()] == ["a", ""]
    data.write_text("newer")
    assert (lab.submit(), lab.read("out")) == ("a", "newer")


def test_a_jobs_output_does_not_empty_its_input(lab, data):
    lab.write("d.dag", job("a", "cat", f"input = {data}", f"output = {data}"))
    assert (lab.submit(), data.read_text()) == ("", "old")
    assert lab.code


def test_the_standard_input_travels_into_a_sandbox(lab, data):
    lines = f"input = {data}", "should_transfer_files = YES", "transfer_output_files = out"
    lab.write("d.dag", job("a", "cat - data > out", *lines))
    assert (lab.submit(), lab.read("out")) == ("a", "oldold")
