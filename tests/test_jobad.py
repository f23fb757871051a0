import pytest

from dagman.backend import Launch
from dagman.job import Job, Resources
from dagman.jobad import ad_file_text, job_ad, job_ad_text, job_attributes


def launch(history=None, **fields):
    job = Job("/bin/50%s", ["a b", "it's", "", "\\d"], "/data", **fields)
    return Launch("t", job, 'no"de', cluster=7, process=2, dag_id=3, queued_at=99.5, history=history or {})


def test_the_ad_tells_the_launch_and_not_its_environment():
    described = launch(environment={"TOKEN": "hunter2"}, universe="local", resources=Resources(2, 300))
    ad = job_ad(described)
    expected = {
        "ClusterId": 7,
        "ProcId": 2,
        "DAGManJobId": 3,
        "DAGNodeName": 'no"de',
        "QDate": 99,
        "Cmd": "/bin/50%s",
        "Arguments": "a' 'b it''''s '' \\d",
        "Out": "/dev/null",
        "JobUniverse": 12,
        "RequestCpus": 2,
        "RequestMemory": 300,
        "NumJobStarts": 0,
    }
    assert {name: ad.evaluate(name) for name in expected} == expected
    assert "UserLog" not in ad
    assert "hunter2" not in job_ad_text(described) + repr(ad)


@pytest.mark.parametrize("fields", [{}, {"log": "/data/log", "resources": Resources(gpus=1)}])
def test_the_file_has_each_attribute_once_with_history_on_top(fields):
    described = launch({"numjobstarts": "2", "X": "3"}, attributes={"requestcpus": "1+1", "x": "1"}, **fields)
    lines = job_ad_text(described).splitlines()
    assert sorted(lines) == sorted(ad_file_text(job_attributes(described) | {"JobStatus": "2"}).splitlines())
    assert len({line.split()[0].lower() for line in lines}) == len(lines)
    assert {"numjobstarts = 2", "X = 3", "requestcpus = 1 + 1"} <= set(lines)


@pytest.mark.parametrize(
    ("text", "spelled"),
    [
        ("True", "true"),
        ("1.50", "1.5"),
        ("a ?: -1e10", "a ?: -10000000000.0"),
        (r'"a\\tb\"c"', r'"a\tb\"c"'),
        (
            "my.Foo is UNDEFINED?{1,2}:[a=1;b=f(1,2)]",
            "my.Foo =?= undefined ? { 1,2 } : [ a = 1; b = f(1,2) ]",
        ),
        (r'"one\nOwner = 1"', r'"one\nOwner = 1"'),
    ],
)
def test_values_are_spelled_as_htcondor_spells_them(text, spelled):
    assert ad_file_text({"A": text}) == f"A = {spelled}\n"
