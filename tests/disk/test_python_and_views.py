"""`temporary=` and `max_disk=` in Python, and what the views say of the disk."""

import pytest

from dagman import Workflow
from dagman.common.problems import InvalidInput
from dagman.views.forecasting.forecast import forecast, forecast_lines
from tests.disk.test_temporary_files import chains


def test_calls_made_at_run_time_have_temporary_files_within_the_limit(tmp_path):
    def make(number):
        with open(f"t/{number}", "w") as file:
            file.write("x" * 1000)
        return f"t/{number}"

    def both(count):
        inner = Workflow("inner")
        for number in range(count):
            made = inner.python(make, number, temporary=[f"t/{number}"])
            inner.shell(f"cat t/{number} seed | wc -c >> sizes; ls t | wc -l >> counts", after=made)
        return inner

    def run():
        wf = Workflow("w", folder=tmp_path)
        seed = wf.shell("echo > seed; echo >> ran", outputs="seed", temporary=True)
        wf.expand(both, 3, after=seed)
        wf.run(max_disk="1500 B")

    run()
    assert (tmp_path / "sizes").read_text().split() == ["1001"] * 3
    assert (tmp_path / "counts").read_text().split() == ["1"] * 3
    assert not ((tmp_path / "seed").exists() or any((tmp_path / "t").iterdir()))
    run()
    assert (tmp_path / "ran").read_text() == "\n" and len((tmp_path / "sizes").read_text().split()) == 3


def test_a_file_whose_name_is_passed_on_as_a_value_waits_for_the_node_that_gets_it(tmp_path):
    def make(number):
        with open(f"t/{number}", "w") as file:
            file.write(str(number))
        return f"t/{number}"

    def read(path):
        with open(path) as file:
            return file.read()

    wf = Workflow("w", folder=tmp_path)
    early = wf.map(make, [1], temporary=lambda number: f"t/{number}")
    late = wf.map(make, wf.python(list, [2]), name="late", temporary=lambda number: f"t/{number}")
    texts = wf.map(read, late)
    first = wf.python(lambda paths, _: read(paths[0]), early, texts)
    run = wf.run(max_disk="1 MB")
    assert (run[first], run[texts]) == ("1", ["2"]) and not any((tmp_path / "t").iterdir())


@pytest.mark.parametrize("given", [True, ["s3://bucket/a"], ["parts/*"]])
def test_what_cannot_be_temporary_is_refused(given):
    with pytest.raises(InvalidInput, match="temporary"):
        Workflow("w").shell("true", temporary=given)


def test_the_forecast_has_the_peak_and_the_least_limit(lab):
    chains(lab, 20, "request_disk = 10K")

    def lines(limit):
        result, _ = forecast(lab.options(overrides={"max_disk": limit}), str(lab.folder))
        return "\n".join(forecast_lines(result))

    assert (
        "about 20.0 KiB at the peak, within the limit of 25.0 KiB. The least --max-disk is 10 KiB"
        in lines(25 << 10)
    )
    assert "Limited by:     the disk limit" in lines(25 << 10)
    assert "cannot be met. The least that would do is 10 KiB" in lines(9 << 10)
    assert "The least --max-disk is 10 KiB" in lines(0)
