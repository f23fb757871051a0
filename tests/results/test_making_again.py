"""Which finished nodes run again for the sake of a file that another node needs."""

import pytest

from tests.results.lab import job


def test_a_renamed_script_or_a_dropped_file_leaves_the_parents_done(lab):
    lab.write("plot.sh")
    nodes = job("a", "echo 1 > a.txt") + job("b", "echo 2 > b.txt") + job("plot", "cat plot.sh a.txt b.txt")
    lab.write("d.dag", f"{nodes}PARENT a b CHILD plot\n")
    lab.submit()
    (lab.folder / "plot.sh").rename(lab.folder / "draw.sh")
    lab.remove("b.txt")
    lab.edit("d.dag", "plot.sh a.txt b.txt", "draw.sh a.txt")
    assert [lab.submit(), lab.code] == ["plot", 0]


def test_only_the_parent_that_made_a_lost_file_runs(lab):
    lab.write("hidden", "#!/bin/sh\nsleep 0.1; echo 3 > c.txt; sleep 0.1\n")
    lab.write("users.txt")
    nodes = [
        job("a", "echo 1", "output = a.txt"),
        job("b", "echo 2 > b.txt"),
        job("c", "./hidden"),
        job("merge", "cat a.txt b.txt c.txt users.txt"),
        "PARENT a b CHILD c\nPARENT a b c CHILD merge\n",
    ]
    lab.write("d.dag", "".join([job("first", "sleep 0.1"), *nodes, "PARENT first CHILD a b\n"]))
    lab.submit()
    for lost, runs in {
        "a.txt": "a c merge",
        "b.txt": "b c merge",
        "c.txt": "c merge",
        "users.txt": "merge",
    }.items():
        text = lab.read(lost)
        (lab.folder / lost).rename(lab.folder / "aside")
        assert " ".join(sorted(lab.reasons())) == runs
        lab.write(lost, text)


@pytest.mark.parametrize("declared", ["dag_outputs = parts/$(JOB).txt", ""])
@pytest.mark.parametrize("inputs", ["parts", "parts/*.txt"])
def test_a_folder_that_was_cleaned_out_is_filled_again_for_its_reader(lab, declared, inputs):
    lab.write("merge", "#!/bin/sh\nfind parts -type f | sort | xargs cat > all\n")
    lab.write("parts/other.txt", "0\n")
    nodes = [job(name, "echo $(JOB) > parts/$(JOB).txt", declared) for name in "ab"]
    nodes += [job("merge", "./merge", f"dag_inputs = {inputs}"), job("tidy", "rm parts/a.txt parts/b.txt")]
    lab.write("d.dag", "".join(nodes) + "PARENT a b CHILD merge\nPARENT merge CHILD tidy\n")
    assert [lab.submit(), lab.submit()] == ["a b merge tidy", ""]
    lab.edit("merge", "sort", "sort -r")
    assert [lab.submit(), lab.read("all")] == ["a b merge tidy", "0\nb\na\n"]


def test_a_node_needs_what_it_used_up_unless_it_only_cleans_up(lab):
    nodes = [
        job("make", "echo 1 > mid", "dag_outputs = mid"),
        job("pack", "gzip -f mid", "dag_outputs = mid.gz"),
        job("other", "echo 1 > scrap", "dag_outputs = scrap"),
        job("tidy", "rm -f scrap"),
        "PARENT make CHILD pack\nPARENT pack other CHILD tidy\n",
    ]
    lab.write("d.dag", "".join(nodes))
    lab.submit()
    lab.edit("d.dag", "gzip", "gzip -9")
    assert [lab.submit(), lab.code] == ["make pack tidy", 0]


def test_a_node_that_updates_a_file_starts_from_the_one_that_was_made(lab):
    nodes = [
        job("make", "echo 1 > f", "dag_outputs = f"),
        job("add", "echo old >> f", "dag_inputs = f", "dag_outputs = f"),
    ]
    lab.write("d.dag", "".join(nodes) + "PARENT make CHILD add\n")
    lab.submit()
    lab.edit("d.dag", "old", "new")
    assert [lab.submit(), lab.read("f")] == ["add make", "1\nnew\n"]
    lab.write("d.dag", lab.read("d.dag") + job("read", "cat f", "dag_inputs = f") + "PARENT add CHILD read\n")
    lab.submit()
    lab.edit("d.dag", "cat f", "wc f")
    assert lab.submit() == "read"


def test_a_file_is_made_again_across_the_border_of_a_sub_dag(lab):
    inner = job("use", "cat first > mid", "dag_inputs = first", "dag_outputs = mid") + job("long", "true")
    lab.write("inner.dag", inner)
    nodes = [
        job("make", "echo 1 > first", "dag_outputs = first"),
        "SUBDAG EXTERNAL S inner.dag\n",
        job("last", "cat mid > out", "dag_inputs = mid"),
        job("tidy", "true"),
        "PARENT make CHILD S\nPARENT S CHILD last\nPARENT last CHILD tidy\n",
    ]
    lab.write("d.dag", "".join(nodes))
    lab.submit()
    lab.remove("mid")
    lab.edit("d.dag", "shell = true", "shell = rm -f mid")
    assert lab.submit() == "S/use last tidy"
    lab.edit("d.dag", "cat mid", "cat mid mid")
    lab.edit("d.dag", "rm -f mid", "rm -f mid first")
    assert [lab.submit(), lab.read("out")] == ["S/use last tidy", "1\n1\n"]
    for file, old, new in [("inner.dag", "cat first", "cat first first"), ("d.dag", "mid mid", "mid")]:
        lab.edit(file, old, new)
        assert {"make", "S/use", "last"} <= {*lab.submit().split()} and lab.code == 0
    assert lab.read("out") == "1\n1\n"
