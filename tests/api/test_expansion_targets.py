"""No node takes an old copy of a file that it shares with a node inside an expansion."""

from pathlib import Path

import pytest

from dagman import Workflow


def inner(text, makes="x", reads=()):
    wf = Workflow("inner")
    wf.shell(f"echo {text} > {makes}", inputs=reads, outputs=makes, name="make")
    return wf


def expanding(text):
    wf = Workflow("w")
    wf.expand(inner, text, name="e")
    return wf


def add_readers(wf):
    for name in "yz":
        wf.shell(f"cat x > {name}", inputs="x", outputs=name, name=f"read_{name}")
    return wf


def test_a_target_that_reads_an_inner_nodes_file_without_waiting_is_refused():
    assert expanding("old").run(quiet=True).ok
    wf = add_readers(expanding("new"))
    assert wf.run(quiet=True, targets=wf.shell("true")).ok
    refused = wf.run(quiet=True, targets="z")
    assert not refused.ok and '"read_y" reads x, which a node in here makes' in refused.stderr("e.expand")
    assert not Path("z").exists()


@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_it_is_refused_under_the_only_flag_too(dag, folder):
    expanding("old").write(folder)
    dag("submit", "w.dag", cwd=folder)
    add_readers(expanding("new")).write(folder)
    dag("submit", "--only", "z", "w.dag", cwd=folder, exits=1)
    assert '"read_y" reads x, which a node in here makes' in dag("logs", "w.dag", "e.expand", cwd=folder)
    assert not Path(folder, "z").exists()


def test_a_later_reader_waits_for_an_expansion_in_a_subdag():
    def workflow():
        part = Workflow("part")
        part.expand(copying, name="e")
        wf = Workflow("w")
        wf.subdag(part)
        return wf

    def copying():
        wf = Workflow("inner")
        wf.shell("cp source x", inputs="source", outputs="x", name="make")
        return wf

    Path("source").write_text("old")
    assert workflow().run(quiet=True).ok
    Path("source").write_text("newer")
    assert add_readers(workflow()).run(quiet=True, targets="z").ok
    assert Path("z").read_text() == "newer"


@pytest.mark.filterwarnings("ignore:.*will replace")
def test_expansions_that_have_read_each_others_files_can_be_mended():
    def run(*reads):
        wf = Workflow("w")
        wf.expand(inner, "text", "a", reads[:1], name="first")
        wf.expand(inner, "text", "b", reads[1:], name="second")
        return wf.run(quiet=True)

    for name in "ab":
        Path(name).touch()
    assert not run("b", "a").ok
    run()  # one may still meet the other's old list
    assert run().ok


def test_an_outdated_list_in_a_subdag_does_not_block_the_workflow():
    def run(reads):
        wf, part = Workflow("w"), Workflow("part")
        maker = wf.expand(inner, "text", name="e")
        part.expand(inner, "text", "y", reads)
        wf.subdag(part, after=maker if reads else ())
        return wf.run(quiet=True)

    assert run("x").ok
    assert run(()).ok


@pytest.mark.parametrize(
    ("files", "is_earlier", "complaint"),
    [
        ({"outputs": "source"}, False, 'reads source, and does not wait for "outer"'),
        ({"inputs": "x"}, True, '"outer" reads x, which a node in here makes'),
        ({"outputs": "x"}, True, 'makes x, and so does "outer"'),
    ],
)
@pytest.mark.filterwarnings("ignore:.*will replace")
def test_an_order_that_does_not_put_the_one_maker_first_is_refused(wf, files, is_earlier, complaint):
    for name in ("source", "x"):
        Path(name).touch()
    outer = wf.shell("touch source x", name="outer", **files) if is_earlier else ()
    expansion = wf.expand(inner, "text", "x", "source", name="e", after=outer)
    if not is_earlier:
        wf.shell("touch source", name="outer", after=expansion, **files)
    refused = wf.run(quiet=True)
    assert not refused.ok and complaint in refused.stderr("e.expand")


def test_nodes_inside_and_outside_may_share_a_folder(wf):
    def filling():
        wf = inner("text", "data/index")
        wf.transfer("second/", "copies/")
        return wf

    for name in ("data", "first", "second"):
        Path(name).mkdir()
        Path(name, name).touch()
    wf.transfer("first/", "copies/")
    wf.expand(filling, after=wf.shell("ls data", inputs="data"))
    assert wf.run(quiet=True).ok
    assert sorted(each.name for each in Path("copies").iterdir()) == ["first", "second"]
