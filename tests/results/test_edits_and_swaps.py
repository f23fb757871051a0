"""Edits, swapped files and nodes that come and go lose no file, and leave no stale result."""

import os
import shutil
import time

import pytest

from dagman.results.files import stamps
from dagman.results.files.stamps import LARGEST_READ
from dagman.results.nodes import observing
from dagman.results.recording.recorder import Recorder
from dagman.results.records.record import TICK_NS
from tests.results.lab import Lab, job


def kept(lab):
    return [path.read_text() for path in lab.folder.glob("d.files/kept/**/*") if path.is_file()]


def let_user_edit(lab, file):
    """`./user` stands in for an editor that saves while the job runs, so its text must not show the file."""
    lab.write(".edited", file)
    lab.write("user", "#!/bin/sh\necho 2 | xargs -a .edited -I % sh -c 'tee -a %'")


@pytest.mark.parametrize("declared", ["out/x", "out"])
def test_a_hand_edit_of_a_tracked_output_is_kept(lab, declared):
    lab.write("d.dag", job("a", "mkdir -p out; echo one > out/x", f"dag_outputs = {declared}"))
    lab.submit()
    lab.edit("d.dag", "one", "two")
    assert (lab.submit(), kept(lab)) == ("a", [])
    lab.write("out/x", "by hand")
    lab.edit("d.dag", "two", "three")
    assert (lab.submit(), lab.read("out/x"), kept(lab)) == ("a", "three\n", ["by hand"])
    assert "has been edited" in lab.said


def test_a_tracked_output_that_the_workflow_never_made_is_kept_once(lab):
    lab.write("out/x", "mine")
    lab.write("out/y", "untouched")
    lab.write("d.dag", job("a", "echo one > out/x", "dag_outputs = out"))
    lab.submit()
    lab.edit("d.dag", "one", "two")
    assert (lab.submit(), sorted(kept(lab))) == ("a", ["mine", "untouched"])


@pytest.mark.parametrize(
    "lines",
    [
        ("echo {} > x", "dag_outputs = x"),
        ("echo {} > x", "dag_expected_outputs = x"),
        ("echo {}", "output = x"),
        ("echo {} | tee x",),
    ],
)
def test_a_node_that_is_put_back_makes_again_what_another_wrote_over(lab, lines):
    first = job("a", *lines).replace("{}", "A") + job("aside", "echo 1 | tee y", "error = shared")
    lab.write("d.dag", first)
    lab.submit()
    lab.write("d.dag", job("b", "echo B > x", "error = shared"))
    assert (lab.submit(), lab.read("x")) == ("b", "B\n")
    lab.write("d.dag", first)
    assert lab.reasons() == {"a": "its output x was replaced by another node"}
    assert [lab.submit(), lab.read("x"), lab.submit()] == ["a", "A\n", ""]


@pytest.mark.parametrize("command", ["cat list", "cat $(which)", "\"sh -c 'sort < list'\""])
def test_the_files_of_a_program_that_lists_the_jobs_are_inputs(lab, command):
    lab.write("list", "1\n")
    lab.write("a.sub", f"shell = touch made.$(x)\nqueue x from {command} |\n")
    lab.write("d.dag", 'JOB a a.sub\nVARS a which="list"\n')
    assert [lab.submit(), lab.submit()] == ["a", ""]
    lab.write("list", "1\n2\n")
    assert lab.reasons() == {"a": "its command changed"}
    assert [lab.submit(), lab.read("made.2"), lab.submit()] == ["a", "", ""]


def test_a_program_that_lists_the_jobs_is_asked_again(lab):
    lab.write("in/1")
    lab.write("a.sub", "shell = touch made.$(x) in/added\nqueue x from ls in |\n")
    lab.write("d.dag", "JOB a a.sub\n")
    assert [lab.submit(), lab.submit()] == ["a", ""]
    lab.write("in/2")
    assert [lab.submit(), lab.read("made.2"), lab.submit()] == ["a", "", ""]


def test_the_users_programs_on_path_count(lab, tmp_path):
    lab.write("../env/bin/tool", "#!/bin/sh\necho 1")
    lab.write("bin/inner", "#!/bin/sh\necho 1")
    lab.write("run.sh", "#!/bin/sh\nexport PATH=./bin:$PATH\ninner")
    path = f"environment = PATH={tmp_path}/env/bin:/usr/bin:/bin"
    lines = {"a": "tool", "b": "echo | xargs tool", "c": "./run.sh", "d": "echo tool"}
    lab.write("d.dag", "".join(job(name, line, path) for name, line in lines.items()))
    lab.submit()
    lab.edit("../env/bin/tool", "1", "2")
    lab.edit("bin/inner", "1", "2")
    assert (lab.code, lab.reasons().keys()) == (0, {"a", "b", "c"})
    lab.remove("../env/bin/tool")
    assert lab.reasons() == {"c": "its program bin/inner changed"}


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("true config.yaml", "config.yaml"),
        ("cat < table", "table"),
        ("cat < table | tee log", "table"),
        ("sort -o sorted table", "table"),
        ("./count copy table", "table"),
        ("cat data/*", "data/*"),
    ],
)
def test_a_file_that_a_job_only_reads_was_edited_by_its_user(lab, line, file):
    lab.write(file.replace("*", "table"), "1")
    lab.write("count", '#!/bin/sh\nsource=$2\nwc -l "$source" > $1')
    let_user_edit(lab, file)
    lab.write("d.dag", job("a", f"{line}; ./user"))
    lab.submit()
    assert lab.reasons() == {"a": f"its program {file} changed"}
    assert [lab.submit(), lab.submit()] == ["a", ""]  # twice is the job's own doing


OPAQUE = '#!/bin/sh\nfor last; do :; done; echo 2 | dd conv=notrunc oflag=append "of=$last"'


def test_a_change_that_either_may_have_made_is_not_taken_for_the_jobs(lab):
    lab.write("table", "1")
    lab.write("tool", OPAQUE)
    lab.write("d.dag", job("a", "./tool table") + job("b", "true 1"))
    lab.submit()
    assert (lab.submit(answer="y"), lab.code, lab.was_asked) == ("", "declined", False)
    assert "a: table changed while it ran, by its job or by you" in lab.said
    lab.edit("d.dag", "true 1", "true 2")
    assert [lab.submit(), lab.submit()] == ["a b", ""] and "nothing is left to run" in lab.said


def test_what_a_job_shows_that_it_writes_is_no_change(lab):
    lab.write("tool", OPAQUE)
    lab.write("append", '#!/bin/sh\ncat "$1" >> "$2"')
    lines = ["./tool -o a", "./append tool b", "./tool shared.log", "./tool empty", "./tool made"]
    for name in ("a", "b", "shared.log"):
        lab.write(name, "1")
    lab.write("empty")
    lab.write("d.dag", "".join(job(f"n{number}", line) for number, line in enumerate(lines)))
    for force in (False, True):
        lab.submit(force=force)
        assert (lab.code, lab.submit()) == (0, "") and "nothing is left to run" in lab.said


@pytest.mark.parametrize("line", ["true table; ./user", "true table; ./user; false"])
def test_an_edit_under_one_job_outdates_the_nodes_that_read_the_file_before(lab, line):
    lab.write("table", "1")
    let_user_edit(lab, "table")
    lab.write("d.dag", job("early", "true table") + job("late", line) + "PARENT early CHILD late\n")
    lab.submit()
    assert lab.reasons(changed="redo")["early"] == "its program table changed"


def test_a_run_that_succeeds_names_a_file_that_was_edited_after_a_node_read_it(lab):
    lab.write("table", "1")
    let_user_edit(lab, "table")
    lab.write("d.dag", job("early", "true table") + job("late", "./user") + "PARENT early CHILD late\n")
    lab.submit()
    assert (lab.code, lab.read("d.dag.run/journal").count('"Notice"'), [*lab.reasons()]) == (
        0,
        1,
        ["early", "late"],
    )


def test_so_was_one_that_the_job_left_alone_last_time(lab):
    lab.write("table", "1")
    lab.write("user", "#!/bin/sh\n")
    lab.write("d.dag", job("a", "cat table; ./user"))
    lab.submit()
    let_user_edit(lab, "table")
    assert (lab.submit(), lab.reasons()) == ("a", {"a": "its program table changed"})


def test_so_was_one_that_changed_after_the_job_had_ended(lab, monkeypatch):
    monkeypatch.setattr("dagman.results.nodes.edited_meanwhile._CLOCK_SLACK_SECONDS", 0)
    finish = Recorder.finish

    def finish_late(*arguments):  # as the next manager would, if this one had died
        time.sleep(2 * TICK_NS / 1e9)
        lab.write("table", "22")
        return finish(*arguments)

    monkeypatch.setattr(Recorder, "finish", finish_late)
    lab.write("table", "1")
    lab.write("d.dag", job("a", "cat table"))
    lab.submit()
    assert lab.reasons() == {"a": "its program table changed"}


def test_a_swap_outside_the_samples_is_seen_and_a_copy_of_the_project_is_none(lab):
    zeros = "0" * (LARGEST_READ + 2)
    other = f"{zeros[:99999]}1{zeros[100000:]}"

    def write(name, text):
        lab.write(name, text)
        os.utime(lab.folder / name, (1e9, 1e9))

    names = ("renamed", "rewritten", "linked")
    for name in names:
        write(f"in/{name}", zeros)
    lines = (job(name, "ln in/linked $(JOB); rm $(JOB)", f"dag_inputs = in/{name}") for name in names)
    lab.write("d.dag", "".join(lines))
    lab.submit()
    shutil.copytree(lab.folder, lab.folder.parent / "copy")
    assert (lab.reasons(), Lab(lab.folder.parent / "copy").reasons()) == ({}, {})
    write("in/rewritten", other)
    write("in/new", other)
    (lab.folder / "in/new").rename(lab.folder / "in/renamed")
    assert lab.reasons().keys() == {"renamed", "rewritten"}


@pytest.mark.parametrize("read", ["dag_inputs = {}", "dag_command = cat {}/*/*"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_swap_in_a_folder_is_seen_also_after_a_copy_of_the_project(lab, monkeypatch, read, is_large):
    monkeypatch.setattr(stamps, "LARGEST_READ", 1000)
    monkeypatch.setattr(stamps, "_LARGEST_FOLDER_READ", 1000 if is_large else 10**6)
    monkeypatch.setattr("dagman.results.files.swaps._SAME_COMMAND_NS", 0)
    zeros = "0" * 200_000
    other = f"{zeros[:50_000]}1{zeros[50_001:]}"  # where no sample is taken

    def write(name, text):
        lab.write(name, text)
        os.utime(lab.folder / name, (1e9, 1e9))

    names = ("renamed", "rewritten", "moved", "alone")
    for name in names:
        for file, text in {"a/x": zeros, "b/x": other, "c/newest": ""}.items():
            write(f"in/{name}/{file}", text)
    lab.write("d.dag", "".join(job(name, "true", read.format(f"in/{name}")) for name in names))
    lab.submit()
    lab = Lab(shutil.copytree(lab.folder, lab.folder.parent / "copy"))
    assert lab.submit() == ""
    (lab.folder / "in/alone/a/x").chmod(0o444)
    time.sleep(TICK_NS / 1e9)
    write("in/rewritten/a/x", other)
    write("in/new", other)
    (lab.folder / "in/new").rename(lab.folder / "in/renamed/a/x")
    for old, new in ("at", "ba", "tb"):
        (lab.folder / "in/moved" / old).rename(lab.folder / "in/moved" / new)
    assert lab.reasons().keys() == {"renamed", "rewritten", "moved"}


def test_a_folder_that_the_run_itself_has_unpacked_again_is_no_change(lab, monkeypatch):
    monkeypatch.setattr(stamps, "LARGEST_READ", 1)
    monkeypatch.setattr(stamps, "_LARGEST_FOLDER_READ", 1)
    lab.write("data/x", "text")
    again = job("again", "cp -p data/x new; mv new data/x")
    lab.write("d.dag", job("a", "true", "dag_inputs = data") + again + "PARENT a CHILD again\n")
    assert [lab.submit(), lab.submit()] == ["a again", ""]


def test_a_large_input_that_is_swapped_for_one_of_the_same_size_and_time_has_changed(lab):
    zeros = "0" * LARGEST_READ
    files = {
        "one": f"00{zeros}",
        "two": f"{zeros[:99999]}11{zeros[99999:]}",
        "plain": f"1{zeros}",
        "new": f"2{zeros}",
    }
    for name, text in files.items():
        lab.write(name, text)
        os.utime(lab.folder / name, (1e9, 1e9))
    (lab.folder / "link").symlink_to("one")
    lab.write("d.dag", job("a", "true", "dag_inputs = link") + job("b", "true", "dag_inputs = plain"))
    lab.submit()
    for name in ("one", "plain"):
        (lab.folder / name).chmod(0o444)
    assert lab.reasons() == {}
    lab.remove("link")
    (lab.folder / "link").symlink_to("two")
    (lab.folder / "new").rename(lab.folder / "plain")
    assert lab.reasons() == {"a": "its input link changed", "b": "its input plain changed"}


def test_patterns_are_tracked_however_often_their_folder_was_listed(lab, monkeypatch):
    monkeypatch.setattr(observing, "_MOST_NAMES_LISTED", 0)
    for name in ("a_1", "b_1", ".hidden_1"):
        lab.write(f"reads/{name}")
    lines = {
        "a": "cat reads/a_*; touch reads/c_1",
        "b": "cat reads/b_*",
        "c": "cat reads/c_*",
        "all": "cat reads/*_1",
    }
    lab.write("d.dag", "".join(map(job, lines, lines.values())) + "PARENT a CHILD b c all\n")
    lab.submit()
    lab.write("reads/.hidden_1", "edited")
    assert (lab.code, lab.reasons()) == (0, {})
    lab.write("reads/b_2")
    assert lab.reasons() == {"b": "its program reads/b_* changed"}
    lab.write("reads/c_1", "edited")
    assert lab.reasons().keys() == {"b", "c", "all"}


def samples(*names, merge=("cat p/*.txt > all",)):
    nodes = (
        job(name, f"echo {name[0]} > p/{name[0]}.txt", f"dag_outputs = p/{name[0]}.txt") for name in names
    )
    others = job("merge", *merge) + job("one", "true", "dag_inputs = p/c.txt")
    return f"{''.join(nodes)}{others}PARENT {' '.join(names)} CHILD merge one\n"


@pytest.mark.parametrize("merge", [("cat p/*.txt > all",), ("cat p/* > all", "dag_inputs = p")])
@pytest.mark.parametrize(("changed", "ran"), [(None, "merge"), ("keep", "")])
def test_a_merge_has_changed_once_when_a_sample_is_dropped(lab, merge, changed, ran):
    lab.write("p/.keep")
    lab.write("d.dag", samples("a", "c", merge=merge))
    lab.submit()
    lab.write("d.dag", samples("a", merge=merge))
    assert lab.reasons() == {"merge": "it read p/c.txt, whose node c is gone"}
    assert lab.submit(changed=changed) == ran
    assert (lab.read("p/c.txt"), lab.reasons()) == ("c\n", {})  # since "one" reads it by name


@pytest.mark.parametrize("merge", [("cat p/*.txt > all",), ("cat p/* > all", "dag_inputs = p")])
@pytest.mark.parametrize("force", [False, True])
def test_a_dropped_samples_file_is_moved_out_of_the_merges_way(lab, merge, force):
    lab.write("p/.keep")
    lab.write("d.dag", samples("a", "b", "c", merge=merge))
    lab.submit()
    lab.write("d.dag", samples("a", "c", merge=merge))
    lab.submit(force=force)
    assert (lab.read("all"), kept(lab), lab.reasons()) == ("a\nc\n", ["b\n"], {})
    assert 'is left from "b", a node that is gone' in lab.said
    lab.write("d.dag", samples("a", "b", "c", merge=merge))
    lab.submit()
    assert lab.read("all") == "a\nb\nc\n"


def test_a_dag_that_is_written_with_only_what_is_missing_merges_all(lab):
    lab.write("p/.keep")
    for names in ("ab", "c"):
        lab.write("d.dag", samples(*names))
        lab.submit()
    assert (lab.read("all"), kept(lab)) == ("a\nb\nc\n", [])


def test_the_output_of_a_renamed_node_is_not_left_over(lab):
    lab.write("p/.keep")
    lab.write("d.dag", samples("a", "c"))
    lab.submit()
    lab.write("d.dag", samples("a", "c2"))
    assert "c2" in lab.submit() and "is gone" not in lab.said


def test_the_order_of_variables_does_not_count(lab):
    lab.write("d.dag", job("a", "true", 'environment = "B=1 A=2"'))
    lab.submit()
    lab.edit("d.dag", "B=1 A=2", "A=2  B=1")
    assert lab.reasons() == {}
    lab.edit("d.dag", "A=2", "A=3")
    assert lab.reasons() == {"a": "its environment changed"}


def test_an_edit_under_many_calls_does_not_become_their_functions_habit(lab, monkeypatch):
    monkeypatch.setattr(observing, "_CALLS_THAT_SHOW_A_HABIT", 1)
    lab.write("table", "1")
    let_user_edit(lab, "table")
    call = "dag_parameters = function=1", "dag_possible_inputs = table"
    nodes = job("a", "true", *call) + job("b", "./user", *call) + job("c", "true", *call)
    lab.write("d.dag", f"{nodes}PARENT a CHILD b\nPARENT b CHILD c\n")
    lab.submit()
    assert lab.reasons()["a"] == "its input table changed"
