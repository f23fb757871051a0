"""`dag submit job.sub`. What the file means is in the recorded cases."""

import json

import pytest

from dagman import InvalidInput
from dagman.folder.ids import ClusterIds
from dagman.loading.check import check_dag
from dagman.loading.root_files import is_submit_file, read_root
from dagman.settings import Options


def test_the_next_submit_runs_only_the_jobs_that_failed_or_are_new(project):
    project.write(
        "job.sub", "executable = gate.sh\narguments = $(x)\noutput = $(Cluster).$(x)\nqueue x from $(list)\n"
    )
    project.write("list", "a\nb\n")
    project.write("b.fails")
    project.open("all")
    project.run("submit", "job.sub", "list=list", exits=1)
    assert json.loads(project.run("why", "--json", "job.sub", "b"))["state"] == "failed"
    [output] = project.folder.glob("[0-9]*.b")
    assert f"job {output.stem}.1 (local" in project.run("why", "job.sub", "b")
    (project.folder / "b.fails").unlink()
    project.write("list", "c\na\nb\n")
    project.run("submit", "job.sub")
    assert project.ran == {"a": 1, "b": 2, "c": 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeff# a\r\n\r\n  Executable=a\r\n", True),
        ("+Attribute = 1", True),
        ("include command : make", True),
        ("if defined x", True),
        ("# executable = a\nJOB a=b a.sub", False),
        ("INCLUDE a:b.dag", False),
        ("ENV SET a=b", False),
        ("", False),
    ],
)
def test_a_submit_file_is_known_by_its_first_statement(tmp_path, text, expected):
    (tmp_path / "file").write_text(text)
    assert is_submit_file(str(tmp_path / "file")) == expected


@pytest.mark.parametrize(
    ("queue", "names"),
    [
        ("queue 2", ["0", "1"]),
        ("queue 2 x in in/a.txt", ["in_a.txt.0", "in_a.txt.1"]),
        ("queue x, y from (\na 1\na 2\n)", ["a", "a_2"]),
        ("queue x in a, b, a-2, a, a", ["a", "b", "a-2", "a-3", "a-4"]),
        ("queue\nqueue x in 0, b", ["0", "0-2", "b"]),
    ],
)
def test_a_job_is_named_after_its_item_whatever_follows_it(tmp_path, queue, names):
    (tmp_path / "job").write_text(f"executable = a\narguments = $(x) $(y)\n{queue}\n")
    assert read_root(["job"], str(tmp_path)).graph.names == names


def test_check_points_into_the_file_and_runs_no_program(tmp_path):
    (tmp_path / "job").write_text(
        "executable = /bin/true\n\nrequest_cpus = 1 1\nqueue x from /bin/touch ran |\n"
    )
    check_dag(Options(("job",)), str(tmp_path))
    assert not (tmp_path / "ran").exists()
    (tmp_path / "job").write_text("executable = /bin/true\n\nrequest_cpus = 1 1\nqueue 2\n")
    problems = check_dag(Options(("job",)), str(tmp_path)).problems
    assert [each.place[:2] for each in problems] == [("job", 3)]


def test_a_file_with_no_job_is_no_success(tmp_path):
    (tmp_path / "job").write_text("executable = /bin/true\nqueue x matching *.none\n")
    with pytest.raises(InvalidInput, match="queues no job"):
        read_root(["job"], str(tmp_path))


def test_the_clusters_of_a_file_have_numbers_that_no_other_run_gets(project):
    ids = ClusterIds()
    ids.take()
    first = ids.take(250)
    assert min(ClusterIds().take(), ids.take()) >= first + 250
    project.write("d.dag", "executable = /bin/true\nqueue\nexecutable = /bin/echo\nqueue\n")
    project.submit()
    submitted = project.records("Submitted")
    assert max(int(float(each["lone_id"])) for each in submitted) < min(each["cluster"] for each in submitted)


def test_max_materialize_counts_across_the_nodes_of_a_file(project):
    project.write("dagman.toml", "[local]\ncpus = 4\n")
    project.write("job.sub", "shell = mkdir mine && rmdir mine\nmax_materialize = 1\nqueue 3\n")
    project.run("submit", "job.sub")
    journal = (project.folder / "job.sub.run/journal").read_text().splitlines()
    kinds = [kind for line in journal if (kind := json.loads(line)["e"]) in ("Launched", "Ended")]
    assert kinds == ["Launched", "Ended"] * 3


def test_an_empty_submit_file_is_no_success(project):
    project.write("job.sub", "# the export failed\n")
    assert "executable" in project.run("submit", "job.sub", exits=1)


def test_a_locale_that_cannot_spell_a_name_is_named(project, monkeypatch):
    project.write("job.sub", "executable = /bin/echo\narguments = $(x)\nqueue x in Zoë\n")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "Set LC_ALL=C.UTF-8" in project.run("submit", "job.sub", exits=1)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    project.run("submit", "job.sub")
