"""What a result depends on, and what is no change."""

import os
import shutil

import pytest

from dagman.folder.layout import RunFolder
from dagman.results.files.stamps import LARGEST_READ
from dagman.results.programs.command_words import CommandWords
from dagman.results.recording.own_files import OwnFiles
from tests.results.lab import Lab, job


def test_each_kind_of_change_has_its_reason(lab):
    for name in ("in", "stdin", "sent", "dropped", "folder/deep/x", "glob/1.txt", "word.cfg", "image.sif"):
        lab.write(name, "1")
    for name in ("tool", "pre"):
        lab.write(name, "#!/bin/sh\n")
    lab.write("items", "x\n")
    lab.write("rows.sub", "shell = true $(item)\nqueue item from items\n")
    nodes = {
        "declared": (["true", "dag_inputs = in"], "its input in changed"),
        "stdin": (["true", "input = stdin"], "its input stdin changed"),
        "sent": (["true", "transfer_input_files = sent"], "its input sent is gone"),
        "dropped": (["true", "dag_inputs = word.cfg, dropped"], "dropped is no longer its input"),
        "folder": (["true", "dag_inputs = folder"], "its input folder changed"),
        "glob": (["true", "dag_inputs = glob/*.txt"], "its input glob/*.txt changed"),
        "word": (["true --config=word.cfg"], "its program word.cfg changed"),
        "tool": (["./tool"], "its program tool changed"),
        "environment": (["true", "environment = A=was"], "its environment changed"),
        "attribute": (["true"], "its variables changed"),
        "script": (["true"], "its program pre changed"),
        "post": (["true"], "its scripts changed"),
        "output": (["touch out", "dag_expected_outputs = out"], "its output out is gone"),
        "part": (["mkdir -p made; touch made/1 made/2", "dag_outputs = made"], "its output made/2 is gone"),
    }
    rest = 'JOB rows rows.sub\nVARS attribute +Size="was"\nSCRIPT PRE script pre\nSCRIPT POST post /bin/true was\n'
    lab.write("d.dag", "".join(job(name, *lines) for name, (lines, _) in nodes.items()) + rest)
    lab.submit()
    assert (lab.code, lab.reasons()) == (0, {})
    for name in ("in", "stdin", "folder/deep/x", "glob/2.txt", "word.cfg", "items"):
        lab.write(name, "2")
    for name in ("tool", "pre"):
        lab.write(name, "#!/bin/sh\n:\n")
    for name in ("sent", "out", "made/2"):
        lab.remove(name)
    lab.edit("d.dag", "was", "now")
    lab.edit("d.dag", ", dropped", "")
    assert lab.reasons() == {name: why for name, (_, why) in nodes.items()} | {"rows": "its command changed"}


@pytest.mark.parametrize(
    "line",
    [
        "python 'my fit.py'",
        'SEED=1 python "my fit.py" > log 2>&1',
        r"(cd . && python my\ fit.py)|cat",
        """sh -c 'python "my fit.py"'""",
        """X=fit; echo `python "my $X.py"`""",
    ],
)
def test_a_word_is_found_however_the_line_is_spelled(line):
    words = CommandWords(["/bin/sh", "-c", line], "/here", {})
    assert "my fit.py" in words.named and "log" not in words.named


def test_the_modules_of_a_python_script_count(lab):
    lab.write("src/main.py", "import os, model\n")
    lab.write("src/model.py", "def later():\n    from package import inner\n")
    lab.write("src/package/__init__.py")
    lab.write("src/package/inner.py", "from . import leaf\n")
    lab.write("src/package/leaf.py")
    lab.write("src/unused.py")
    lab.write("tool", "#!/usr/bin/env python3\nimport model\n")
    lines = ["true python src/main.py", "cd src; true python -m main", "PYTHONPATH=src true ./tool"]
    lines.append("cd src; true python -c 'import model'")
    lab.write("d.dag", "".join(job(f"n{number}", line) for number, line in enumerate(lines)))
    lab.submit()
    lab.write("src/unused.py", "X = 1\n")
    assert lab.reasons() == {}
    lab.write("src/package/leaf.py", "X = 1\n")
    assert list(lab.reasons().values()) == ["its program src/package/leaf.py changed"] * 4


def test_numbers_of_a_run_other_shells_times_and_moves_are_no_change(lab, monkeypatch):
    lab.write("in", "1")
    numbers = "$(Cluster) $(RETRY) $(DAGManJobId) $(SUBMIT_TIME) $RANDOM_INTEGER(1,99999)"
    lab.write(
        "a.sub", f"shell = echo {numbers}\noutput = out.$(Cluster)\ngetenv = true\ndag_inputs = in\nqueue\n"
    )
    lab.write("d.dag", "JOB a a.sub\n")
    lab.submit(import_env=True)
    monkeypatch.setenv("ANOTHER", "shell")
    moved = Lab(shutil.copytree(lab.folder, lab.folder.with_name("moved"), copy_function=shutil.copy))
    moved.edit("a.sub", "queue", "# so that it is expanded\nqueue")
    assert (moved.submit(), moved.code) == ("", "declined")


def test_what_the_run_itself_changed_is_no_change(lab):
    lab.write("log", "old\n")
    lab.write("source", "1")
    lab.write("tidy", "#!/bin/sh\nrm mid source gen.sub; echo >> notes; touch new.dat\n")
    lab.write("1.dat")
    lab.write("data/x")
    lab.write("match.sub", "shell = true $(f)\nqueue f matching *.dat\n")
    nodes = [
        job(
            "make",
            "cp source mid; echo > notes; echo 'shell = true' > gen.sub",
            "dag_inputs = source",
            "dag_outputs = mid",
        ),
        job("use", "cat mid log notes", "dag_inputs = mid log data"),
        job("append", "echo more | tee -a log > data/index"),
        job("tidy", "./tidy"),
        "JOB generated gen.sub\nJOB match match.sub\n",
        "PARENT make CHILD use generated\nPARENT use generated match CHILD append\nPARENT append CHILD tidy\n",
    ]
    lab.write("d.dag", "".join(nodes))
    lab.submit()
    assert (lab.code, lab.reasons()) == (0, {})


def test_a_sandbox_that_brings_its_input_back_is_no_change(lab):
    lab.write("state", "1")
    lab.write("add", "#!/bin/sh\necho 2 >> state\n")
    lab.write("d.dag", job("a", "./add", "transfer_input_files = state, add"))
    assert [lab.submit(), lab.read("state"), lab.submit()] == ["a", "12\n", ""]


def test_what_the_user_edits_during_the_run_is_a_change(lab):
    """The last node stands in for the user, and does not name the files."""
    lab.write("user", "#!/bin/sh\necho 2 | tee in.txt word.cfg\n")
    lab.write("in.txt", "1")
    lab.write("word.cfg", "1")
    nodes = job("a", "true", "dag_inputs = in.txt") + job("b", "cat word.cfg") + job("user", "./user")
    lab.write("d.dag", f"{nodes}PARENT a b CHILD user\n")
    lab.submit()
    assert lab.reasons().keys() == {"a", "b", "user"}


@pytest.mark.parametrize("declared", ["dag_outputs = mid", ""])
def test_what_was_cleaned_up_is_made_again_for_a_node_that_needs_it(lab, declared):
    nodes = (
        job("make", "echo 1 > mid", declared)
        + job("use", "cat mid > out", "dag_inputs = mid")
        + job("tidy", "rm mid")
    )
    lab.write("d.dag", f"{nodes}PARENT make CHILD use\nPARENT use CHILD tidy\n")
    assert [lab.submit(), lab.submit()] == ["make tidy use", ""]
    lab.edit("d.dag", "cat mid", "cat mid mid")
    assert [lab.submit(), lab.read("out"), lab.submit()] == ["make tidy use", "1\n1\n", ""]


@pytest.mark.parametrize("size", [10, LARGEST_READ + 1])
def test_readers_stay_done_if_the_outputs_come_out_the_same(lab, size):
    nodes = [
        job("make", f"head -c {size} /dev/zero > mid; : old", "dag_expected_outputs = mid"),
        job("reader", "wc -c < mid > count", "dag_inputs = mid", "dag_expected_outputs = count"),
        job("below", "cat count"),
        job("only_after", "true"),
        "PARENT make CHILD reader only_after\nPARENT reader CHILD below\n",
    ]
    lab.write("d.dag", "".join(nodes))
    lab.submit()
    lab.edit("d.dag", "old", "new")
    assert [lab.submit(), lab.submit()] == ["make only_after", ""]
    lab.edit("d.dag", "/dev/zero", "/dev/urandom")
    assert lab.submit() == "make only_after reader"


def test_a_generator_can_state_the_work_behind_its_wrapper(lab):
    lab.write("fit.py")
    lab.write("maybe", "1")
    stated = (
        "dag_parameters = function=1 arguments=1",
        "dag_command = python fit.py",
        "dag_possible_inputs = maybe no",
    )
    lab.write("d.dag", job("a", "true wrapper", *stated))
    lab.submit()
    lab.edit("d.dag", "wrapper", "another")
    assert lab.reasons() == {}
    lab.write("fit.py", "X = 1")
    assert lab.reasons() == {"a": "its program fit.py changed"}
    lab.write("maybe", "2")
    assert lab.reasons() == {"a": "its input maybe changed"}
    lab.edit("d.dag", "arguments=1", "arguments=2")
    assert lab.reasons() == {"a": "its arguments changed"}


def test_outputs_that_are_there_can_be_adopted(lab):
    lab.write("d.dag", job("a", "touch a", "dag_outputs = a") + job("b", "touch b", "dag_outputs = b"))
    lab.write("a")
    assert lab.submit(by_records=True, adopt=True) == "b"
    lab.remove("a")
    assert lab.submit(by_records=True) == "a"
    assert (lab.submit(by_records=True), lab.code) == ("", 0)
    assert lab.submit(by_records=True, outdated={"b": "it is asked for"}) == "b"


def test_only_unedited_files_that_a_node_wrote_are_its_own(lab):
    lab.write("out/users", "mine")
    os.utime(lab.folder / "out/users")
    lab.write("d.dag", job("a", "echo 1 | tee out/made out/edited", "dag_outputs = out"))
    lab.submit()
    lab.write("out/edited", "2\n")
    own = OwnFiles(RunFolder(str(lab.folder / "d.dag")))
    assert [own.is_own(f"{lab.folder}/out/{name}") for name in ("made", "edited", "users")] == [
        True,
        False,
        False,
    ]


def test_a_submit_file_that_each_pre_script_writes_anew_is_no_change(lab):
    lab.write("write", "#!/bin/sh\necho shell = echo $1 > j.sub\n")
    lab.write(
        "d.dag", "JOB a j.sub\nJOB b j.sub\nSCRIPT PRE a write A\nSCRIPT PRE b write B\nPARENT a CHILD b\n"
    )
    assert [lab.submit(), lab.submit()] == ["a b", ""]
    lab.edit("d.dag", "write B", "write C")
    assert [lab.submit(), lab.submit()] == ["b", ""]


def test_files_count_through_patterns_scripts_and_search_paths(lab):
    scripts = {
        "sources": '#!/bin/sh\n# it\'s not unused.sh\n. "$(dirname "$0")/lib/common"\n. venv/bin/activate\n',
        "lib/common": "",
        "wraps.sh": "cd src\ntrue python \\\n  fit.py $1 >> log.txt\ncp fit.py copy.py; ../inner\n",
        "inner": "#!/bin/bash\ntrue python3 -m tool\n",
        "src/fit.py": "import model\n",
        "main.R": '# source("unused.R")\nsource("util.R")\n',
        "bin/path.py": "import sys\nsys.path.insert(0, str(Path(__file__).parent.parent / 'lib'))\nimport far\n",
    }
    lines = {
        "lib/common": "./sources",
        "src/model.py": "sh wraps.sh",
        "tool.py": "./inner",
        "util.R": "true Rscript main.R",
        "lib/far.py": "true python bin/path.py",
        "near.py": "true python -mnear",
        "data/new.txt": "cat data/*.txt",
        "part2.csv": "cat part?.csv",
        "b.tsv": "true {a,b}.tsv",
        "r09.tsv": "true r{08..10}.tsv",
        "options.txt": "true @options.txt",
        "sum.awk": "true -fsum.awk",
        "default.cfg": "true ${CONFIG:-default.cfg}",
        "n=1.cfg": "true --config=n=1.cfg",
        "stdin.txt": "cat < stdin.txt",
    }
    others = ["venv/bin/activate", "unused.sh", "unused.R", "src/log.txt", "src/copy.py", "data/old.csv"]
    for name, text in (dict.fromkeys([*lines, *others, "data/old.txt"], "") | scripts).items():
        lab.write(name, text)
    lab.remove("data/new.txt")
    lab.write("d.dag", "".join(job(f"n{number}", line) for number, line in enumerate(lines.values())))
    lab.submit()
    for name in others:
        lab.write(name, "# edited\n")
    assert (lab.code, lab.reasons()) == (0, {})
    for number, name in enumerate(lines):
        assert f"n{number}" not in lab.reasons() or name == "tool.py"
        lab.write(name, "# edited\n")
        assert f"n{number}" in lab.reasons(), name


def test_what_a_command_copies_or_builds_is_not_its_program(lab):
    for name in ("template.py", "run.py", "sim", "old.tmp"):
        lab.write(name, "#!/bin/sh\n")
    lines = ["cp template.py run.py", "tee sim < template.py && ./sim", "rm *.tmp", "ls *.out d.* || true"]
    lab.write("d.dag", "".join(job(f"n{number}", line) for number, line in enumerate(lines)))
    lab.submit()
    assert (lab.code, lab.reasons()) == (0, {})


def test_programs_that_are_edited_again_and_again_during_the_run_are_changes(lab):
    """`user` stands in for the user."""
    lab.write(
        "user", "#!/bin/sh\nfor f in in.txt late.py sim; do cp -p $f new; echo >> new; mv new $f; done\n"
    )
    lab.edit("user", "late.py", "late.p?")
    for name in ("in.txt", "late.py", "sim"):
        lab.write(name, "#!/bin/sh\n")
    nodes = [
        job("early", "true", "dag_inputs = in.txt"),
        job("first", "./sim; ./user"),
        job("reader", "true", "dag_inputs = in.txt"),
        job("late", "true late.py"),
        job("second", "./user"),
        "PARENT early CHILD first\nPARENT first CHILD reader late\nPARENT reader late CHILD second\n",
    ]
    lab.write("d.dag", "".join(nodes))
    lab.submit()
    reasons = lab.reasons()
    assert [reasons[name] for name in ("first", "reader", "late")] == [
        "its program sim changed",
        "its input in.txt changed",
        "its program late.py changed",
    ]


def test_an_output_that_is_made_anew_outdates_a_reader_with_no_edge_to_its_node(lab):
    maker = job("make", "echo old > mid", "dag_outputs = mid")
    lab.write("d.dag", maker)
    lab.submit()
    lab.write("d.dag", maker + job("read", "cp mid out", "dag_inputs = mid"))
    lab.submit()
    lab.edit("d.dag", "old", "newer")
    assert [lab.submit(), lab.submit(), lab.read("out"), lab.submit()] == ["make", "read", "newer\n", ""]


def test_permissions_and_what_other_tools_leave_in_a_folder_are_no_change(lab):
    lab.write("in", "1")
    lab.write("data/x", "1")
    lab.write("d.dag", job("a", "true", "dag_inputs = in data"))
    lab.submit()
    (lab.folder / "in").chmod(0o600)
    lab.write("data/.DS_Store", "x")
    lab.write("data/.ipynb_checkpoints/x", "x")
    assert lab.reasons() == {}
