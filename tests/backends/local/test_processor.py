"""The processor's features in the machine ad."""

import os

import pytest

from dagman._backends.worker.system.processor import features
from dagman.backend import Ended

V2 = "fpu cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3"
V3 = f"{V2} abm avx avx2 bmi1 bmi2 f16c fma movbe xsave"
V4 = f"{V3} avx512bw avx512cd avx512dq avx512f avx512vl"


@pytest.mark.parametrize(("flags", "level"), [("fpu", 1), (f"{V2} avx", 2), (V3, 3), (V4, 4)])
def test_the_first_core_gives_the_level_and_the_flags(tmp_path, flags, level):
    info = tmp_path / "cpuinfo"
    info.write_text(
        f"model\t\t: 106\nmodel name\t: X\ncache size\t: 512 KB\nflags\t\t: {flags}\n\nmodel\t: 1\n"
    )
    found = features("x86_64", str(info))
    assert (found["Microarch"], found["CpuModelNumber"], found["CpuCacheSize"]) == (
        f"x86_64-v{level}",
        106,
        512,
    )
    assert found.get("has_avx2") == (level >= 3 or None)
    assert "Microarch" not in features("aarch64", str(info))


def test_a_system_without_the_file_has_none(tmp_path):
    assert features("x86_64", str(tmp_path / "absent")) == {}


@pytest.mark.skipif(os.uname()[::4] != ("Linux", "x86_64"), reason="other machines have no Microarch")
def test_requirements_see_them(driver):
    assert isinstance(driver.run("true", attributes={"Requirements": 'Microarch >= "x86_64-v1"'}), Ended)
