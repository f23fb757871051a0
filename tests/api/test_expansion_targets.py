"""A target does not take an old copy of a file that a node inside an expansion makes."""

from dagman import Workflow


def test_a_target_that_reads_an_inner_nodes_file_without_waiting_is_refused():
    def inner(text):
        wf = Workflow("inner")
        wf.shell(f"echo {text} > x", outputs="x", name="make")
        return wf

    def workflow(text):
        wf = Workflow("w")
        wf.expand(inner, text, name="e")
        return wf

    assert workflow("old").run(quiet=True).ok
    wf = workflow("new")
    wf.shell("cat x > y", inputs="x", outputs="y", name="read")
    other = wf.shell("true")
    assert wf.run(quiet=True, targets=other).ok
    refused = wf.run(quiet=True, targets="y")
    assert not refused.ok and '"read" reads x, which a node in here makes' in refused.stderr("e.expand")
