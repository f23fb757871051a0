"""`dag status`, `dag why` and `dag logs`, beyond the first line."""

import json
import os
import subprocess

import pytest

from dagman.common.problems import without_passwords
from tests.views.recorded import Fate, chain, record_run, survey
from tests.waiting import until


def test_like_failures_make_one_line(project):
    def fate_of(name, _):
        number = int(name[1:])
        full, missing = f"write of out/{number}.bam failed: disk full", f"KeyError: 'chr{number}'"
        return Fate(code=1 if number < 520 else 2, stderr=full if number < 500 else missing)

    record_run(project.folder, "".join(f"JOB n{number} j.sub\n" for number in range(530)), fate_of)
    groups = [(group["count"], group["reason"]) for group in project.data("status")["groups"]]
    assert groups == [(500, "exit 1"), (20, "exit 1"), (10, "exit 2")]
    assert "500 nodes (n0, ...)  exit 1 | write of out/0.bam failed: disk full" in project.view("status")


def test_the_story_runs_across_retries_and_rescue_runs(project):
    project.script("post.sh", "exit $1")
    project.dag("A", "RETRY A 1", "SCRIPT POST A post.sh $RETURN")
    project.open("all")
    project.write("A.fails")
    project.submit(exits=1)
    os.unlink("A.fails")
    project.submit()
    attempts = project.data("why", "A")["attempts"]
    assert [(each["number"], each["verdict"]) for each in attempts] == [
        (1, "retried"),
        (2, "failed"),
        (1, "done"),
    ]
    job, post = attempts[0]["steps"]
    assert (job["code"], job["host"], job["stderr"].strip()) == (3, os.uname().nodename, "A is broken")
    assert job["peak_memory_kib"] > 0
    assert (post["part"], post["code"]) == ("post", 3)
    assert "Run 2, attempt 1" in project.view("why", "A")


def test_an_eviction_is_in_the_story_and_is_no_attempt(project):
    record_run(project.folder, "JOB A j.sub\n", lambda _, start: Fate(90, evicted=not start))
    [attempt] = project.data("why", "A")["attempts"]
    assert [step["outcome"] for step in attempt["steps"]] == ["evicted", "succeeded"]
    assert "on node07, ran 1m 30s: evicted: preempted" in project.view("why", "A")


def test_the_command_repeats_the_job_and_shows_no_secret(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-t0ken")
    project.script("my tool.sh", 'printf "%s\\n" "$@" >"seen.$$"; exit 1')
    project.write(
        "a.sub",
        "executable = my tool.sh\narguments = \"'two words' ;`id` --key=$ENV(TOKEN) $(RETRY)\"\n"
        'environment = "PASSWORD=hunter22"\nqueue\n',
    )
    project.write("d.dag", "JOB A a.sub\nENV GET TOKEN\n")
    project.submit(exits=1)
    why = project.data("why", "A")
    assert "PASSWORD" in why["command"]
    assert "s3cr3t" not in json.dumps(why)
    assert "hunter22" not in json.dumps(why)
    subprocess.run(["sh", "-c", why["command"]], cwd="/")
    seen = [file.read_text() for file in project.folder.glob("seen.*")]
    assert seen == ["two words\n;`id`\n--key=s3cr3t-t0ken\n0\n"] * 2


@pytest.mark.parametrize(
    "text, shown",
    [
        ("get ftp://ana:p@ss@host/a.fq: denied", "get ftp://host/a.fq: denied"),
        ("https://token@host/a?sig=1&x=2: 403", "https://host/a?...: 403"),
        ("see s3://bucket/me@home and ana@host?", "see s3://bucket/me@home and ana@host?"),
    ],
)
def test_urls_lose_their_secrets(text, shown):
    assert without_passwords(text) == shown


@pytest.mark.parametrize("edit", ["JOB other j.sub\n", "nonsense\n", None])
@pytest.mark.parametrize("keep_copy", [True, False])
def test_the_story_outlives_an_edit_of_the_dag_file(project, edit, keep_copy):
    folder = record_run(project.folder, chain(3), lambda name, _: Fate(code=name == "step_1" and 1))
    project.write("d.dag", edit) if edit else os.unlink("d.dag")
    if keep_copy:
        assert project.view("why", "step_2").startswith("step_1 failed: exit 1. So step_2 cannot run.")
    else:
        os.unlink(folder.dag_copy)
    assert project.view("why", "d.dag", "step_1").startswith("step_1 failed: exit 1")
    assert project.data("status")["counts"]["done"] == 1
    assert project.data("report")["nodes"][1]["state"] == "failed"


def test_a_failed_weak_parent_is_no_cause(project):
    text = "JOB A j.sub\nJOB B j.sub\nJOB C j.sub\nWEAK PARENT A CHILD C\nPARENT B CHILD C\n"
    record_run(project.folder, text, lambda *_: Fate(code=1))
    assert [cause["node"] for cause in project.data("why", "C")["causes"]] == ["B"]


def test_an_aborted_run_names_the_node_and_its_cause(project):
    text = "JOB A j.sub\nJOB B j.sub\nJOB C j.sub\nABORT-DAG-ON A 3\nPARENT B CHILD C\n"
    record_run(project.folder, text, lambda *_: Fate(code=3), max_jobs=1)
    said = project.view("why")
    assert 'aborted: node "A" ended with 3' in said.splitlines()[0]
    assert "Also: A failed: exit 3" in said
    assert project.view("why", "C").startswith("C is waiting: the run was stopped first")


def test_a_node_that_waits_for_its_retry_tells_why_it_failed(project):
    project.dag("A", "RETRY A 2")
    project.open("all")
    project.write("A.fails")
    project.start("--retry-delay", "3000")
    project.await_records("NodeRetried")
    first, second = project.view("why", "A").splitlines()[:2]
    assert first.startswith("A is retrying: exit 3; next comes attempt 2 of 3, in ")
    assert second == "  | A is broken"


def test_a_misspelled_node_gets_a_suggestion(project):
    survey(project.folder, 2)
    for command in ("why", "logs"):
        assert 'no node "mrege". Did you mean "merge"?' in project.run(command, "mrege", exits=1)


def test_a_live_run_tells_of_holds_pauses_sub_dags_and_the_time_left(project, monkeypatch):
    monkeypatch.setattr("dagman.engine.time_left._OVERDUE_SECONDS", 3600)  # however slow the test is
    project.write("inner.dag", "JOB X gate.sub\n")
    project.dag("ABC", "SUBDAG EXTERNAL S inner.dag", "PARENT A CHILD B S", "PARENT S CHILD C")
    project.start()
    project.await_start("A")
    assert project.data("status")["seconds_left"] is None
    project.run("hold", "B")
    project.open("A")
    project.await_records("Started", 2)
    assert project.view("why", "B").splitlines()[:2] == [
        "B is held: held by dag hold",
        '"dag release d.dag B" lets it go.',
    ]
    assert project.view("why", "C").startswith("S/X is running")
    until(lambda: "sub-DAG   S             0 of 1 done" in project.view("status"))
    [start], [end] = project.records("Started")[:1], project.records("Ended")
    assert project.data("status")["seconds_left"] is None
    project.run("release", "B")
    project.await_records("Started", 3)
    project.await_published()
    # C, and what is left of X, will each take as long as A did.
    assert 0.99 <= project.data("status")["seconds_left"] / (end["time"] - start["time"]) <= 2.01


def test_logs_show_scripts_and_every_job_as_plain_text(project):
    project.script("say.sh", 'printf "\\033[2Jout $1 \\377\\r\\n"; echo "err $1" >&2')
    project.write("a.sub", "executable = say.sh\narguments = $(Process)\noutput = o.$(Process)\nqueue 2\n")
    project.write(
        "d.dag", "JOB A a.sub\nJOB B a.sub NOOP\nSCRIPT DEBUG debug STDERR PRE ALL_NODES say.sh $JOB\n"
    )
    project.submit()
    assert project.view("logs", "A").splitlines() == [
        "==> PRE script: debug <==",
        "err A",
        "==> stdout of job 0: o.0 <==",
        "\\x1b[2Jout 0 \ufffd",
        "==> stdout of job 1: o.1 <==",
        "\\x1b[2Jout 1 \ufffd",
    ]
    lines = list(map(json.loads, project.view("logs", "B", "--json").splitlines()))
    assert lines == [{"source": "PRE script", "file": str(project.folder / "debug"), "text": "err B"}]


def test_follow_waits_for_the_start_and_goes_through_retries(project):
    project.script(
        "talk.sh",
        'echo "try $1"; until [ -e "go$1" ] || [ -e all.open ]; do sleep 0.05; done; exit $((1 - $1))',
    )
    project.write("b.sub", "executable = talk.sh\narguments = $(RETRY)\noutput = b.out\nqueue\n")
    project.dag("A", "JOB B b.sub", "RETRY B 1", "PARENT A CHILD B")
    project.start()
    project.await_start("A")
    with subprocess.Popen(["dag", "logs", "B", "--follow"], stdout=subprocess.PIPE, text=True) as follower:
        try:
            project.open("A")
            assert follower.stdout.readline() == "==> stdout: b.out <==\n"
            for attempt in (0, 1):
                assert follower.stdout.readline() == f"try {attempt}\n"
                project.write(f"go{attempt}")
            assert (follower.stdout.read(), follower.wait()) == ("", 0)
        finally:
            follower.kill()


def test_every_view_works_on_a_chain_deeper_than_the_stack(project):
    record_run(project.folder, chain(3000), lambda name, _: Fate(code=name == "step_1500" and 1))
    assert project.view("why", "step_2999").startswith("step_1500 failed: exit 1. So step_2999 cannot run.")
    assert len(project.data("report")["critical_path"]) == 1501
    assert (
        len(project.data("submit", "--dry-run", "--order", "critical-path", "d.dag")["critical_path"]) == 3000
    )
    assert project.data("graph", "d.dag")["boxes"][0]["states"] == {
        "done": 1500,
        "blocked": 1499,
        "failed": 1,
    }
