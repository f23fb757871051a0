"""A run that goes on from an earlier one must not pay for that at each node."""

from dagman.results.records.history import History
from tests.results.lab import job


def test_the_journal_is_not_read_for_each_node_that_has_never_run(lab, monkeypatch):
    rest = "".join(f"JOB n{number} none.sub NOOP\nPARENT A CHILD n{number}\n" for number in range(300))
    lab.write("d.dag", job("A", "test -e mended") + rest)
    assert (lab.submit(), lab.code) == ("A", 1)
    lab.write("mended")
    reads, catch_up = [], History.catch_up
    monkeypatch.setattr(History, "catch_up", lambda history: reads.append(catch_up(history)))
    assert (lab.submit(), lab.code) == ("A", 0)
    assert 0 < len(reads) < 30
