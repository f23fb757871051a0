"""Settings and Grid Engine's words, without a cluster."""

import pytest

from dagman._backends.batch.gridengine.dialect import GridEngine
from dagman.batch import Answer, CommandFailure, QueueRow
from dagman.common.problems import InvalidInput
from dagman.job import Job, Resources

DIALECT = GridEngine({}, "gridengine")
LISTING = """Welcome
<?xml version='1.0'?>
<job_info><queue_info><job_list state="running"><JB_job_number>7</JB_job_number><JB_name>a.b\x01+1.ab-12</JB_name>
<state>r</state><queue_name>main@n1.example.org</queue_name><tasks>3</tasks>
<hard_request name="h_rt">600</hard_request></job_list></queue_info><job_info></job_info></job_info>
"""


def test_requests_become_options():
    table = {"queue": "a", "memory_resource": "h_rss", "categories": {"big": {"queue": "b", "time": "2h"}}}
    job = Job(
        "/bin/true", (), "/", resources=Resources(4, 1001, 0, 1), commands={"gridengine_options": "-R y"}
    )
    request = GridEngine(table, "gridengine").request(job, "big")
    assert " ".join(request.queue + request.rest) == "-q b -pe smp 4 -l h_rss=251M -l gpu=1 -l h_rt=7200 -R y"


@pytest.mark.parametrize("options", ["-t 1-3", "-cwd", "-l mem_free=1G,h_rt=10", "-r y"])
def test_options_that_dagman_relies_on_are_refused(options):
    with pytest.raises(InvalidInput, match="other than"):
        GridEngine({"options": options}, "gridengine")


def test_only_a_whole_listing_counts():
    assert DIALECT.rows_in(Answer(0, LISTING, "")) == [
        QueueRow("7", "7.3", 3, "r", "600", "n1", "state r", "ab-12")
    ]
    for answer in (
        Answer(0, LISTING[:-12], ""),
        Answer(0, "", ""),
        Answer(1, LISTING, ""),
        Answer(0, "<error/>", ""),
    ):
        assert DIALECT.rows_in(answer) is None


@pytest.mark.parametrize(
    ("said", "has_failed"),
    [
        ('root has deleted job 2\ndenied: job "77" does not exist\n', False),
        ("error: commlib error\n", True),
        ("", True),
    ],
)
def test_a_job_that_is_gone_already_is_no_failure_of_qdel(said, has_failed):
    assert DIALECT.has_cancel_failed(Answer(1, said, "")) == has_failed


@pytest.mark.parametrize(
    ("cause", "failure"),
    [
        ('got no response from JSV script "/site/check"', CommandFailure.TROUBLE),
        ("JSV temporarily rejected job", CommandFailure.TROUBLE),
        ("job 7 was rejected cause it can't be written: No space left on device", CommandFailure.TROUBLE),
        ('request limit "*:add:job:*:*=50" exceeded', CommandFailure.TROUBLE),
        ("failed sending gdi request", CommandFailure.OUTAGE),
        ("JSV rejected job", CommandFailure.FINAL),
    ],
)
def test_a_fault_of_the_master_is_no_refusal_for_good(cause, failure):
    assert DIALECT.failure_of(Answer(1, "", f"Unable to run job: {cause}.\nExiting.\n"), 1, False) is failure
