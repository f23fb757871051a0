"""A merge notices a dropped sample in whichever DAG either of them is."""

import pytest

from tests.results.lab import job

MERGE = job("merge", "cat p/*.txt > all", "dag_outputs = all")
INNER, MERGING = "SUBDAG EXTERNAL s s.dag\n", "SUBDAG EXTERNAL m m.dag\n"


def write(lab, layout, names, declared="dag_outputs"):
    samples = {name: job(name, f"echo {name} > p/{name}.txt", f"{declared} = p/{name}.txt") for name in names}
    jobs = "".join(samples.values())
    lab.write("p/.keep")
    lab.write("m.dag", MERGE)
    lab.write("template" if layout == "written" else "s.dag", jobs)
    lab.write("middle.dag", INNER)
    for name, text in samples.items():
        lab.write(f"{name}.dag", text)
    parents = f"PARENT {' '.join(names)} CHILD"
    outermost = {
        "merge last": f"{INNER}{MERGE}PARENT s CHILD merge\n",
        "merge first": f"{MERGE}{INNER}PARENT s CHILD merge\n",
        "nested": f"{MERGE}SUBDAG EXTERNAL s middle.dag\nPARENT s CHILD merge\n",
        "whole": "".join(f"SUBDAG EXTERNAL {name} {name}.dag\n" for name in names)
        + f"{MERGE}{parents} merge\n",
        "merge inside": f"{jobs}{MERGING}{parents} m\n",
        "sibling": f"{MERGING}{INNER}PARENT s CHILD m\n",
        "written": job("write", "cp template s.dag", "dag_inputs = template", "dag_outputs = s.dag")
        + f"{MERGE}{INNER}PARENT write CHILD s\nPARENT s CHILD merge\n",
    }
    lab.write("d.dag", outermost[layout])


@pytest.mark.parametrize("declared", ["dag_outputs", "dag_temporary_files"])
@pytest.mark.parametrize(
    "layout", ["merge last", "merge first", "nested", "whole", "merge inside", "sibling", "written"]
)
def test_a_merge_follows_a_sample_that_leaves_and_comes_back(lab, layout, declared):
    for names in ("ab", "a", "ab"):
        write(lab, layout, names, declared)
        ran = lab.submit()
        assert (lab.code, lab.read("all").split()) == (0, [*names]), lab.said
        if names == "a" and declared == "dag_outputs":
            assert ran.removesuffix(" write") in ("merge", "m/merge")
            assert [path.read_text() for path in lab.folder.glob("d.files/kept/**/b.txt")] == ["b\n"]
        assert (lab.reasons(), lab.submit()) == ({}, "")


def test_a_sub_dag_that_starts_over_leaves_no_dropped_sample_to_the_merge(lab):
    for names in ("ab", "a"):
        write(lab, "merge last", names)
        lab.submit(force=True)
    assert (lab.read("all"), lab.submit()) == ("a\n", "")


def test_a_file_stays_for_a_node_of_a_sub_dag_that_names_it(lab):
    for names in ("ab", "a"):
        write(lab, "merge last", names)
        lab.write("s.dag", lab.read("s.dag") + job("one", "true", "dag_inputs = p/b.txt"))
        lab.write("s.dag", lab.read("s.dag") + f"PARENT {' '.join(names)} CHILD one\n")
        ran = lab.submit()
    assert (ran, lab.read("p/b.txt"), lab.submit()) == ("merge", "b\n", "")


@pytest.mark.parametrize("layout", ["flat", "sub-DAG"])
@pytest.mark.parametrize(("force", "when_it_fails"), [(True, "a"), (True, "ab"), (False, "ab")])
def test_a_run_that_goes_on_leaves_no_dropped_sample_to_the_merge(lab, layout, force, when_it_fails):
    def write_with(names, line):
        samples = job("a", "echo a > p/a.txt", "dag_outputs = p/a.txt")
        samples += job("b", f"{line} && echo b > p/b.txt", "dag_outputs = p/b.txt") * ("b" in names)
        lab.write("s.dag", samples)
        nodes, parents = (samples, " ".join(names)) if layout == "flat" else (INNER, "s")
        lab.write("d.dag", f"{nodes}{job('check', line)}{MERGE}PARENT {parents} check CHILD merge\n")

    lab.write("p/.keep")
    write_with("ab", "true")
    lab.submit()
    write_with(when_it_fails, "false")
    lab.submit(force=force)
    assert lab.code == 1
    write_with("a", "true")
    lab.submit()
    assert (lab.code, lab.read("all"), lab.submit()) == (0, "a\n", "")
