"""What `dag hold` and `dag release` promise, on a pool that keeps held jobs itself."""

import subprocess

from tests.backends.htcondor.test_runs import GATED, LACKS_INPUT, Run
from tests.waiting import until


def dag(folder, *words):
    return subprocess.check_output(["dag", *words], cwd=folder, text=True)


def test_a_hold_is_confirmed_by_the_pool(folder, tools):
    run = Run(folder, tools)
    run.start(GATED)
    try:
        until((folder / "ran").exists)
        dag(folder, "hold", "A")
        until(lambda: "0 of 1 done: 1 held" in dag(folder, "status"))
        assert '"e":"HeldThere"' in (folder / "d.dag.run/journal").read_text()
    finally:
        dag(folder, "stop")
        run.manager.wait()


def test_a_release_takes_up_the_edited_submit_file(folder, tools):
    run = Run(folder, tools)
    run.start(LACKS_INPUT)
    try:
        until(lambda: "held      A" in (folder / "said").read_text())
        (folder / "other").write_text("mended")
        (folder / "j.sub").write_text((folder / "j.sub").read_text().replace("data", "other"))
        dag(folder, "release", "A")
        assert (run.manager.wait(), (folder / "out").read_text()) == (0, "mended")
    finally:
        dag(folder, "stop")
