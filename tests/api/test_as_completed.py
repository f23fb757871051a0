"""`Run.as_completed`."""

from pathlib import Path

import pytest

from dagman import NodeError


def test_nodes_and_their_values_come_while_the_run_goes_on(wf):
    slow = wf.shell("until [ -e go ]; do sleep 0.02; done; echo late")
    quick = wf.python(divmod, 7, 2)
    broken = wf.python(int, "x", after=quick)
    blocked = wf.python(str, broken)
    run = wf.start(cpus=2)
    try:
        completed = run.as_completed()
        assert (next(completed), run[quick], run[quick[1]]) == (quick, (3, 1), 1)
        assert [next(completed), next(completed)] == [broken, blocked]
        with pytest.raises(ValueError, match="invalid literal"):
            run[broken]
        with pytest.raises(NodeError, match="did not run"):
            run[blocked]
        with pytest.raises(TimeoutError, match=r"1 node of w\.dag"):
            next(run.as_completed([slow], timeout=0))
        assert not run.finished
    finally:
        Path("go").touch()
    assert [run[node] for node in completed] == ["late\n"]


def test_nodes_that_were_up_to_date_come_first_and_those_of_a_stopped_run_last(wf):
    old = wf.shell("true")
    wf.run(quiet=True)
    endless = wf.shell("sleep 600")
    run = wf.start()
    completed = run.as_completed([endless, old.name])
    first = next(completed)
    run.stop()
    assert [first, *completed] == [old, endless]
