"""A reload and a partial rerun, where the schedd has the jobs and applies their policy."""

import subprocess

from tests.conformance.runner import sections, unpack
from tests.waiting import until

FILES = """
-- d.dag --
JOB A many.sub
TOLERANCE A 0 WAIT
JOB K gated.sub
-- many.sub --
executable = j.sh
arguments = $(Process)
queue 3
-- gated.sub --
executable = j.sh
arguments = $(JOB)
queue
-- j.sh --
#!/bin/sh
echo "$1" >>ran
[ "$1" != K ] || until [ -e gate ]; do sleep 0.1; done
[ "$1" != 1 ] || [ -e mended ]
"""


def test_only_the_failed_job_and_the_new_node_are_submitted(folder):
    def dag(*words):
        return subprocess.run(["dag", *words], cwd=folder, capture_output=True, text=True, check=True).stdout

    def ran():
        return sorted((folder / "ran").read_text().split())

    unpack(sections(FILES), folder)
    dag("submit", "--backend", "htcondor", "--detach", "d.dag")
    try:
        journal = folder / "d.dag.run/journal"
        until(lambda: journal.exists() and '"e":"NodeFailed"' in journal.read_text(), "A has failed")
        until(lambda: "K" in ran())
        (folder / "mended").touch()
        (folder / "d.dag").write_text("JOB N gated.sub\n" + (folder / "d.dag").read_text())
        assert "1 node to run again. 1 node added." in dag("rerun")
    finally:
        (folder / "gate").touch()
    dag("wait")
    assert ran() == ["0", "1", "1", "2", "K", "N"]
