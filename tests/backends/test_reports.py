"""Last events that a manager puts on record for a worker."""

import pytest

from dagman._backends.base.tasks import event_of, report_of
from dagman._backends.worker.reports import from_message, to_message
from dagman.backend import Ended, HoldCode, Interrupted, Refused, Stopped


@pytest.mark.parametrize(
    "last",
    [
        Ended(1.5, "1.0.1", 3, reason="why"),
        Stopped(1.5, "1.0.1", HoldCode.PRE_CMD, "why"),
        Interrupted(1.5, "1.0.1", "lost", "why"),
        Refused(1.5, "1.0.1", "why"),
    ],
    ids=lambda last: type(last).__name__,
)
def test_each_kind_comes_back_from_its_record(last):
    back = event_of(from_message(to_message(report_of(last))))
    assert (type(back), back) == (type(last), last)
