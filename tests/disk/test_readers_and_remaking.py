"""Readers that reach a temporary file by a detour, and what making one again must neither skip nor repeat."""

import os
from pathlib import Path

import pytest

from dagman import Workflow
from dagman.results.files.stamps import LARGEST_READ
from dagman.results.recording import same_outputs
from tests.disk.test_temporary_files import left, temporary
from tests.results.lab import job

ONE_AT_A_TIME = {"max_disk": 1 << 20}  # a node of unknown size starts only once all spent files are gone


def makers(*numbers, folder="t"):
    line = "mkdir -p {0}; echo {1} > {0}/{1}.tmp"
    return "".join(job(f"m{n}", line.format(folder, n), temporary(f"{folder}/{n}.tmp")) for n in numbers)


def merge(*numbers):
    parents = " ".join(f"m{n}" for n in numbers)
    return (
        job("merge", "cat t/*.tmp > merged; true", "dag_outputs = merged") + f"PARENT {parents} CHILD merge\n"
    )


def test_a_grandchild_may_read_through_a_link_or_in_its_script(lab):
    (lab.folder / "large").mkdir()
    (lab.folder / "scratch").symlink_to("large")
    (lab.folder / "alias").symlink_to("t")
    lab.write("read.sh", "#!/bin/sh\ncase $1 in *.tmp) ;; esac\ncat plain/3.tmp\n")
    line = f"cat alias/*.tmp {lab.folder}/large/2.tmp > out; ./read.sh >> out"
    lab.write(
        "d.dag",
        makers(1)
        + makers(2, folder="scratch")
        + makers(3, folder="plain")
        + job("between", "true")
        + job("last", line, "dag_outputs = out")
        + "PARENT m1 m2 m3 CHILD between\nPARENT between CHILD last\n",
    )
    lab.submit(overrides=ONE_AT_A_TIME)
    assert lab.read("out") == "1\n2\n3\n" and not any(lab.folder.rglob("*.tmp"))
    lab.edit("read.sh", "cat", "echo 0; cat")
    assert "last" in lab.submit() and lab.read("out") == "1\n2\n0\n3\n"


def test_every_link_on_the_way_from_an_output_stays(lab):
    lab.write(
        "d.dag",
        job("make", "echo made > a.tmp", temporary("a.tmp"))
        + job("link", "ln -s a.tmp b.tmp", temporary("b.tmp"))
        + job("publish", "ln -s b.tmp result", "dag_outputs = result")
        + "PARENT make CHILD link\nPARENT link CHILD publish\n",
    )
    lab.submit()
    assert lab.code == 0 and lab.read("result") == "made\n"


def test_a_function_that_returns_the_name_keeps_the_file_for_its_children(tmp_path):
    def make():
        Path("a.tmp").write_text("made")
        return Path("a.tmp")

    def copy(path):
        Path("copy").write_text(path.read_text())

    wf = Workflow("w", folder=tmp_path)
    checked = wf.python(lambda path: {"checked": path}, wf.python(make, temporary=["a.tmp"]))
    wf.python(lambda report: copy(report["checked"]), checked, outputs=["copy"])
    wf.run(**ONE_AT_A_TIME)
    assert (tmp_path / "copy").read_text() == "made" and not (tmp_path / "a.tmp").exists()


def test_a_child_gets_again_all_that_was_kept_for_it_and_other_readers_stay_done(lab):
    lab.write("all.sh", "#!/bin/sh\ncat $(dirname $1)/*\n")
    lab.write(
        "d.dag",
        makers(1, 2)
        + merge(1, 2)
        + job("names_one", "./all.sh t/1.tmp > out")
        + job("names_other", "cat t/2.tmp")
        + job("names_none", "true")
        + "PARENT m1 m2 CHILD names_one\nPARENT m2 CHILD names_other names_none\n",
    )
    lab.submit()
    lab.edit("all.sh", "cat", "echo 0; cat")
    assert lab.submit() == "m1 m2 names_one" and lab.read("out") == "0\n1\n2\n"
    lab.edit("d.dag", "echo 2 >", "touch undeclared; echo 2 >")
    assert "names_none" in lab.submit()


@pytest.mark.parametrize("mark", ["DONE", "NOOP", "DONE in a sub-DAG"])
def test_a_reader_does_not_run_without_the_file_of_a_node_that_is_switched_off(lab, mark):
    lab.write("m.sub", f"shell = mkdir -p t; echo 1 > t/1.tmp\n{temporary('t/1.tmp')}\nqueue\n")
    lab.write("inner.dag", first := "JOB m1 m.sub\n")
    word, _, place = mark.partition(" ")
    lab.write("d.dag", ("SUBDAG EXTERNAL m1 inner.dag\n" if place else first) + makers(2) + merge(1, 2))
    lab.submit()
    lab.edit(file := "inner.dag" if place else "d.dag", "m.sub", f"m.sub {word}")
    lab.edit("d.dag", "; true", "; echo 3 >> merged")
    for _ in range(2):
        assert "merge" not in lab.submit(overrides={"changed": "redo"}) and lab.code == 1
        assert lab.read("merged") == "1\n2\n"
    lab.edit(file, f"m.sub {word}", "m.sub")
    lab.submit(overrides={"changed": "redo"})
    assert lab.code == 0 and lab.read("merged") == "1\n2\n3\n"


def test_a_merge_follows_a_sample_that_is_dropped_and_put_back(lab):
    for numbers in ((1, 2), (1,), (1, 2)):
        lab.write("d.dag", makers(*numbers) + merge(*numbers))
        lab.submit()
        assert lab.read("merged").split() == [*map(str, numbers)] and not left(lab, "t")
        assert lab.submit() == ""
    lab.write("d.dag", merge().partition("PARENT")[0])
    assert lab.submit() == "" and lab.read("merged") == "1\n2\n"


def test_a_sample_that_was_made_again_after_the_merge_is_dropped_from_it_too(lab):
    lab.write("d.dag", makers(1, 2) + merge(1, 2))
    lab.submit()
    assert lab.submit(only=("t/2.tmp",)) == "m2"
    lab.remove("t/2.tmp")
    lab.write("d.dag", makers(1) + merge(1))
    assert lab.submit() == "m1 merge" and lab.read("merged") == "1\n"


def test_making_a_file_again_inside_a_sub_dag_spares_the_other_children_of_that(lab):
    lab.write("inner.dag", makers(1, 2))
    readers = job("one", "cat t/1.tmp") + job("two", "cat t/2.tmp")
    lab.write("d.dag", f"SUBDAG EXTERNAL all inner.dag\n{readers}PARENT all CHILD one two\n")
    lab.submit()
    lab.edit("d.dag", "cat t/1", "wc t/1")
    assert lab.submit() == "all/m1 one" and lab.submit() == ""
    lab.edit("inner.dag", "echo 2 >", "echo 3 >")
    assert "two" in lab.submit() and lab.submit() == ""


def test_a_merge_that_runs_without_a_sample_of_a_sub_dag_does_so_once(lab):
    lab.write("inner.dag", makers(1, 2))
    lab.write(
        "d.dag",
        "SUBDAG EXTERNAL m0 inner.dag\n" + merge(0) + job("one", "cat t/1.tmp") + "PARENT m0 CHILD one\n",
    )
    lab.submit()
    lab.write("inner.dag", makers(1))
    lab.edit("d.dag", "cat t/1", "wc t/1")
    assert lab.submit() == "m0/m1 merge one" and lab.read("merged") == "1\n"
    assert lab.submit() == ""


def test_one_large_sample_does_not_have_the_next_run_refused(lab):
    sizes = [10_000, 100, 100, 100]
    line = "head -c {1} /dev/zero > {0}.tmp; test {0} != 1 -o -d mended"
    lab.write(
        "d.dag",
        "".join(job(f"m{n}", line.format(n, size), temporary(f"{n}.tmp")) for n, size in enumerate(sizes))
        + job("count", "cat *.tmp | wc -c > count")
        + "PARENT m0 m1 m2 m3 CHILD count\n",
    )
    lab.submit(overrides={"max_disk": 25_000})
    assert lab.code == 1
    (lab.folder / "mended").mkdir()
    lab.submit()
    assert lab.code == 0 and int(lab.read("count")) == sum(sizes)


def test_sizes_of_a_larger_input_do_not_count_for_the_nodes_after_it(lab):
    lab.write("input", "x" * 10_000)
    lab.write(
        "d.dag",
        job("first", "cp input a.tmp", "dag_inputs = input", temporary("a.tmp"))
        + job("second", "cp a.tmp b", "dag_outputs = b")
        + "PARENT first CHILD second\n",
    )
    lab.submit()
    lab.write("input", "x" * 100)
    assert lab.submit(overrides={"max_disk": 1000}) == "first second" and lab.code == 0


@pytest.mark.parametrize("read", ["t", "t/*"])
def test_one_sample_is_made_again_without_the_merge_of_all(lab, read):
    lab.write("t/header", "0\n")
    lab.write(
        "d.dag",
        makers(1, 2)
        + job("merge", "cat t/* > merged", f"dag_inputs = {read}")
        + job("check", "wc t/1.tmp")
        + "PARENT m1 m2 CHILD merge\nPARENT m1 CHILD check\n",
    )
    lab.submit()
    lab.edit("d.dag", "wc", "wc -l")
    assert lab.submit() == "check m1" and not left(lab, "t")
    assert lab.submit(only=("t/1.tmp",)) == "m1" and lab.submit() == ""
    lab.write("t/1.tmp", "3\n")
    assert lab.submit() == "check m2 merge" and lab.read("merged") == "3\n2\n0\n"


def test_a_file_of_the_users_that_a_job_only_moved_or_packed_stays(lab):
    for name in ("moved", "packed", "copied"):
        lab.write(name, "precious")
        os.utime(lab.folder / name, (1e9, 1e9))
    lab.write(
        "d.dag",
        job("move", "mv moved moved.tmp", temporary("moved.tmp"))
        + job("pack", "gzip -S .tmp packed", temporary("packed.tmp"))
        + job("copy", "cp -p copied a.tmp", temporary("a.tmp"))
        + job("rename", "mv a.tmp b.tmp", temporary("b.tmp"))
        + "PARENT copy CHILD rename\n",
    )
    lab.submit()
    assert lab.code == 0 and left(lab) == ["moved.tmp", "packed.tmp"]
    assert "moved.tmp may be all that is left of moved" in lab.said


def test_the_reader_of_a_large_output_that_stays_is_spared_too(lab, monkeypatch):
    monkeypatch.setattr(same_outputs, "_LARGEST_COMPARED", 0)
    line = f"head -c {LARGEST_READ + 1} /dev/zero | tee a.tmp >large"
    lab.write(
        "d.dag",
        job("make", line, temporary("a.tmp"), "dag_outputs = large")
        + job("of_large", "cksum large", "dag_inputs = large")
        + job("of_temporary", "wc a.tmp")
        + "PARENT make CHILD of_large of_temporary\n",
    )
    lab.submit()
    lab.edit("d.dag", "wc", "wc -c")
    assert lab.submit() == "make of_temporary" and lab.submit() == ""


@pytest.mark.parametrize("fill, again", [("/dev/zero", "make second"), ("/dev/urandom", "first make second")])
def test_a_new_reader_of_a_large_file_costs_the_first_a_rerun_only_if_it_differs(lab, fill, again):
    def reader(name):
        return job(name, f"cksum <a.tmp >{name}", f"dag_outputs = {name}") + f"PARENT make CHILD {name}\n"

    dag = job("make", f"head -c {LARGEST_READ + 1} {fill} >a.tmp", temporary("a.tmp")) + reader("first")
    lab.write("d.dag", dag)
    lab.submit()
    lab.write("d.dag", dag + reader("second"))
    assert lab.submit() == again and lab.read("first") == lab.read("second")
    lab.write("d.dag", dag + reader("second") + reader("third"))
    assert ("first" in lab.submit()) == ("first" in again) and lab.read("first") == lab.read("third")
    assert lab.submit() == "" and not left(lab)
