"""The other tests run from the checkout, and would not notice a file that an installation lacks."""

import re
import shutil
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.examples import ROOT


def as_unzipped(folder):
    """The source as it comes out of a zip archive, in which a link is a file that names its target."""
    left_out = shutil.ignore_patterns(".*", "build", "tests", "_backends", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=left_out)
    (folder / "dagman/_backends").write_text("../backends")
    return folder


@pytest.mark.parametrize("has_links", [True, False])
def test_the_wheel_holds_the_two_packages_whole_and_nothing_else(tmp_path, has_links):
    source = ROOT if has_links else as_unzipped(tmp_path / "source")
    (path,) = WheelBuilder(str(source)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {
        re.sub("^backends/", "dagman/_backends/", str(file.relative_to(ROOT)))
        for package in ("dagman", "stork", "backends")
        for file in (ROOT / package).rglob("*")
        if file.is_file() and file.parent.name != "__pycache__" and "_backends" not in file.parts
    }
