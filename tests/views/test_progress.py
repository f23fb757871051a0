"""What `dag submit` prints into a pipe."""

import pytest

from dagman.cli import progress
from dagman.journal.summary import NodeGroup


@pytest.mark.parametrize(
    ("reason", "running", "is_told"),
    [
        ("other runs have the room: a.dag of ana", [], True),
        ("desk1 is not free: it is lent only at Sat", [], True),
        ("other runs have the room: a.dag of ana", ["b"], False),
        ("no slot is free", [], False),
    ],
)
def test_a_run_that_only_waits_for_other_people_says_so_once(capsys, monkeypatch, reason, running, is_told):
    monkeypatch.setattr(progress, "_TOTALS_SECONDS", (0, 0))
    monkeypatch.setattr(progress, "totals", lambda _: "")
    group = NodeGroup(state="queued", reason=reason, count=1, nodes=["a"])
    printer = progress.ProgressPrinter(lambda _: None)
    for _ in range(2):
        printer.refreshed({"started": 0, "unconfirmed": [], "running": running, "groups": [group]})
    assert capsys.readouterr().out.count(reason) == is_told
