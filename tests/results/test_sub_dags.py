import pytest

from tests.results.lab import job


@pytest.fixture
def nested(lab):
    lab.write(
        "in.dag", job("x", "true x1") + job("y", "true y1") + job("z", "true z1") + "PARENT x CHILD y\n"
    )
    edges = "PARENT before CHILD s\nPARENT s CHILD after\n"
    lab.write("d.dag", f"{job('before', 'true b1')}SUBDAG EXTERNAL s in.dag\n{job('after', 'true')}{edges}")
    assert [lab.submit(), lab.submit()] == ["after before s/x s/y s/z", ""]
    return lab


def test_unchanged_inner_nodes_stay_done(nested):
    nested.edit("in.dag", "x1", "x2")
    assert nested.reasons() == {
        "s": "s/x: its command changed",
        "after": "s runs again",
        "s/x": "its command changed",
        "s/y": "s/x runs again",
    }
    assert nested.submit() == "after s/x s/y"
    nested.write("in.dag", nested.read("in.dag") + job("new", "true"))
    assert [nested.submit(), nested.submit()] == ["after s/new", ""]


def test_all_inner_nodes_come_after_the_parents_of_their_node(nested):
    nested.edit("d.dag", "b1", "b2")
    assert nested.reasons().keys() == {"before", "s", "s/x", "s/y", "s/z", "after"}
    assert nested.submit() == "after before s/x s/y s/z"


def test_finished_nodes_of_a_failed_sub_dag_are_asked_about(nested):
    nested.edit("in.dag", "true y1", "false")
    assert (nested.submit(), nested.code) == ("s/y", 1)
    nested.edit("in.dag", "false", "true")
    nested.edit("in.dag", "z1", "z2")
    assert nested.submit() == "" and "s/z: its command changed" in nested.said
    assert [nested.submit(changed="redo"), nested.submit()] == ["after s/y s/z", ""]


def test_a_parent_that_only_writes_the_sub_dag_redoes_what_it_changed(lab):
    lab.write("t.sub", "shell = true\nqueue\n")
    lab.write("samples", "a\nb\n")
    write = job("write", "sed 's/.*/JOB & t.sub/' samples > in.dag", "dag_expected_outputs = in.dag")
    lab.write(
        "d.dag",
        f"{write}SUBDAG EXTERNAL s in.dag\n{job('after', 'true')}PARENT write CHILD s\nPARENT s CHILD after\n",
    )
    lab.submit()
    lab.write("samples", "a\nb\nc\n")
    assert lab.submit() == "after s/c write"
    lab.write("samples", "c\nb\na\n")
    assert lab.submit() == "write"
    lab.write("samples", "c\nb\n")
    assert lab.submit() == "write"


def test_each_round_of_a_loop_runs_all_of_it_also_in_a_later_run(lab):
    lab.write("deep.dag", job("step", "echo >> rounds"))
    lab.write("body.dag", "SUBDAG EXTERNAL deep deep.dag\n")
    lab.write("enough", "#!/bin/sh\ntest $(wc -l < rounds) = 3\n")
    lab.write("d.dag", "SUBDAG EXTERNAL loop body.dag\nSCRIPT POST loop enough\nRETRY loop 1\n")
    assert (lab.submit(), lab.code) == ("loop/deep/step loop/deep/step", 1)
    assert (lab.submit(), lab.code) == ("loop/deep/step", 0)
    assert lab.submit() == ""


def test_a_sub_dag_starts_over_when_what_its_node_declares_changes(lab):
    lab.write("in", "1")
    lab.write("in.dag", job("x", "true"))
    lab.write("d.dag", 'SUBDAG EXTERNAL s in.dag\nVARS s dag_inputs="in"\n')
    lab.submit()
    lab.write("in", "2")
    assert lab.reasons().keys() == {"s", "s/x"}
    assert [lab.submit(), lab.submit()] == ["s/x", ""]
