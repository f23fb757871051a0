"""The examples that need no server. The others are run beside their backends."""

import re
import shutil
from collections import Counter

import pytest

from tests.examples import ROOT, run_example, run_shell


def test_diamond(tmp_path):
    assert "\n5050\n" in run_example("diamond", tmp_path)


def test_categories_keep_to_their_limits(tmp_path):
    run_example("categories", tmp_path)
    busiest = {
        kind: int(most) for kind, most in map(str.split, (tmp_path / "busiest.txt").read_text().splitlines())
    }
    assert 1 <= busiest["big"] <= 2
    assert 1 <= busiest["small"] <= 5
    assert not (tmp_path / "work").exists()


def test_a_mended_run_repeats_only_what_failed(tmp_path):
    said = run_example("rescue", tmp_path)
    assert "factor.txt: No such file" in said
    assert Counter((tmp_path / "ran.txt").read_text().split()) == {
        "measure": 1,
        "scale": 2,
        "sort": 1,
        "publish": 1,
    }
    assert (tmp_path / "result.txt").read_text() == "1\t30\n2\t10\n3\t20\n"


def test_staging_keeps_to_its_limit_and_leaves_only_results(tmp_path):
    run_example("staging", tmp_path)
    for field in ("north", "south", "east", "west"):
        readings = (tmp_path / f"archive/{field}.txt").read_text().splitlines()
        assert (tmp_path / f"results/{field}.txt").read_text().splitlines() == sorted(readings)
    assert not any((tmp_path / "scratch").iterdir())
    peaks = re.findall(r'"DiskUsed".*"peak":(\d+)', (tmp_path / "staging.dag.run/journal").read_text())
    assert 1_800_000 <= max(map(int, peaks)) <= 3 << 20


def test_the_demo_finds_the_periods_that_the_curves_were_made_with(tmp_path):
    periods = [float(text) for text in re.findall(r"([\d.]+) days", run_example("demo", tmp_path))]
    assert periods == pytest.approx([0.57, 5.37, 2.87, 1.21, 3.52, 7.9], abs=0.08)


@pytest.mark.skipif(
    not all(map(shutil.which, ("bwa", "samtools", "bcftools"))), reason="needs bwa, samtools and bcftools"
)
def test_a_new_sample_is_mapped_alone_and_its_variants_are_called(tmp_path):
    def variants():
        return sum(line[0] != "#" for line in (tmp_path / "calls/all.vcf").read_text().splitlines())

    shutil.copytree(ROOT / "examples" / "python" / "variants", tmp_path, dirs_exist_ok=True)
    run_shell("python simulate.py && python pipeline.py", tmp_path)
    of_two = variants()
    said = run_shell("""sed -i.old 's/"B"]/"B", "C"]/' pipeline.py && python pipeline.py""", tmp_path)
    assert re.findall(r"^done +(\w+)", said, re.MULTILINE) == ["map_C", "sort_C", "index_C", "call", "plot"]
    assert 20 <= of_two < variants()  # each sample has 12
