"""The usual answer to a sample that fails is to drop it. Nothing of it may then reach the merge."""

import os
import shutil

import pytest

from tests.results.lab import Lab, job


def write(lab, samples, bad_line="echo half > p/bad.txt; false", bad_output="p/bad.txt", read="p/*.txt"):
    lab.write("p/.keep")
    nodes = [
        job(name, f"echo {name} > p/{name}.txt", f"dag_outputs = p/{name}.txt")
        for name in samples
        if name != "bad"
    ]
    nodes += [job("bad", bad_line, f"dag_outputs = {bad_output}")] * ("bad" in samples)
    merge = job("merge", "find p -name '*.txt' | sort | xargs cat > all", f"dag_inputs = {read}")
    lab.write("d.dag", "".join(nodes) + f"{merge}PARENT {' '.join(samples)} CHILD merge\n")


def kept(lab):
    return [path.read_text() for path in lab.folder.glob("d.files/kept/**/*.txt")]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"read": "p"},
        {"bad_output": "p/bad*"},
        {"read": "p", "bad_output": "p/bad", "bad_line": "mkdir p/bad; echo half > p/bad/1.txt; false"},
    ],
    ids=["pattern", "folder", "output pattern", "output folder"],
)
@pytest.mark.parametrize("force", [False, True])
def test_what_a_dropped_node_half_wrote_is_not_merged(lab, fields, force):
    write(lab, ["a", "bad"], **fields)
    assert (lab.submit(), lab.code) == ("a bad", 1)
    write(lab, ["a"], **fields)
    assert (lab.submit(force=force), lab.code) == ("a merge" if force else "merge", 0), lab.said
    assert (lab.read("all"), kept(lab), lab.submit()) == ("a\n", ["half\n"], "")


def test_it_is_not_merged_either_if_no_other_sample_had_run(lab):
    write(lab, ["bad"])
    lab.submit()
    write(lab, ["a"])
    assert (lab.submit(), lab.read("all")) == ("a merge", "a\n")


def test_a_file_that_the_user_made_in_place_of_a_failed_node_stays(lab):
    write(lab, ["a", "bad"])
    lab.submit()
    lab.write("p/bad.txt", "by hand\n")
    os.utime(lab.folder / "p/bad.txt", (1e9, 1e9))
    write(lab, ["a"])
    assert (lab.submit(), lab.read("all"), kept(lab)) == ("merge", "a\nby hand\n", [])


def test_a_finished_node_may_leave_a_dag_that_failed(lab):
    write(lab, ["a", "b", "bad"])
    lab.submit()
    write(lab, ["a"])
    assert (lab.submit(), lab.code, lab.read("all")) == ("merge", 0, "a\n"), lab.said


def test_a_sample_is_dropped_from_a_copy_whose_files_have_new_times(lab, tmp_path):
    write(lab, ["a", "b"])
    lab.submit()
    copy = Lab(shutil.copytree(lab.folder, tmp_path / "copy", copy_function=shutil.copy))
    write(copy, ["a"])
    assert (copy.submit(), copy.read("all"), kept(copy)) == ("merge", "a\n", ["b\n"])


def test_the_reason_for_a_merge_names_its_new_parent(lab):
    write(lab, ["a"])
    lab.submit()
    write(lab, ["a", "b"])
    assert lab.reasons()["merge"] == "it comes after b, which is new"
