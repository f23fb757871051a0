import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.campaign.sharing import Plan, with_kills
from tests.run.users import COLLEAGUE, OWNER

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="jobs count each other in /proc")


def test_three_runs_keep_within_the_machine_while_managers_and_pools_are_killed():
    with tempfile.TemporaryDirectory() as top:  # other users cannot reach pytest's folders
        os.chmod(top, 0o755)
        users = [None] if os.geteuid() else [OWNER, COLLEAGUE]
        totals = with_kills(Plan(seconds=2, job_seconds=0.2, kills=4), Path(top), users)
    assert totals["jobs"] >= 9
