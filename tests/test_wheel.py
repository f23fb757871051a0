"""The other tests run from the checkout, and would not notice a file that an installation lacks."""

import re
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.examples import ROOT


def test_the_wheel_holds_the_two_packages_whole_and_nothing_else(tmp_path):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {
        re.sub("^backends/", "dagman/_backends/", str(file.relative_to(ROOT)))
        for package in ("dagman", "stork", "backends")
        for file in (ROOT / package).rglob("*")
        if file.is_file() and file.parent.name != "__pycache__"
    }
