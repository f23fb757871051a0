"""What a Python workflow's results depend on, looking before running, and the advice after a failure."""

import os
import threading
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dagman import InvalidInput, NodeError, Workflow
from tests.waiting import until
from tests.warm.dag import run_dag_command


def reasons(add, **settings):
    """Of a run of the workflow that `add` fills, which its plan must have foreseen."""
    add(wf := Workflow("w"))
    planned = wf.plan(**settings)
    run = wf.run(quiet=True, **settings)
    assert run.ok and run.reasons.items() <= planned.items()
    return dict(run.reasons)


@dataclass
class Places:
    table: Path
    folder: Path
    report: Path


def summarise(places):
    places.report.write_text(places.table.read_text() + " ".join(sorted(os.listdir(places.folder))))


def test_paths_among_the_arguments_are_inputs_unless_the_function_writes_them():
    def add(wf):
        wf.python(summarise, Places(Path("a table.csv"), Path("data"), Path("report")), name="sum")
        wf.python(str, Path.cwd(), name="root")

    os.mkdir("data"), Path("a table.csv").write_text("old ")
    assert len(reasons(add)) == 2 and reasons(add) == {}
    Path("a table.csv").write_text("new ")
    assert reasons(add) == {"sum": "its input a table.csv changed"}
    Path("data/more").touch()
    assert reasons(add) == {"sum": "its input data changed"}
    assert (reasons(add), Path("report").read_text()) == ({}, "new more")


def test_dropping_an_input_counts():
    def joining(*names):
        return lambda wf: wf.shell("cat *.txt", name="join", inputs=[f"{name}.txt" for name in names])

    Path("a.txt").touch(), Path("b.txt").touch()
    reasons(joining("a", "b"))
    assert reasons(joining("b", "a")) == {}
    assert reasons(joining("a")) == {"join": "b.txt is no longer its input"}


def test_an_input_of_any_name_counts():
    names = ["a,b", "it's", '"x"', "$(JOB)", "$$(x)", "a\nb", "é\\"]

    def add(wf):
        for number, name in enumerate(names):
            wf.shell("true", name=f"n{number}", inputs=[name])

    for text in "12":
        for name in names:
            Path(name).write_text(text)
        assert len(reasons(add)) == len(names)
        assert reasons(add) == {}


def test_variables_count_whatever_they_are_called_and_resources_do_not():
    def training(size, **options):
        return lambda wf: wf.submit("job.sub", {"batch_size": size}, name="a", inputs="my data", **options)

    Path("job.sub").write_text("executable = /bin/echo\narguments = $(batch_size)\ndag_inputs = own\nqueue\n")
    Path("my data").touch(), Path("own").touch()
    reasons(training(1))
    assert reasons(training(1, memory=20, retry=2)) == {}
    assert reasons(training(2)) == {"a": "its command changed"}
    for name in ("my data", "own"):
        Path(name).write_text("new")
        assert reasons(training(2)) == {"a": f"its input {name} changed"}


def test_a_line_and_a_list_of_the_same_words_differ():
    reasons(lambda wf: wf.shell(["echo", "a", ">", "b"], name="a"))
    assert reasons(lambda wf: wf.shell("echo a > b", name="a")) == {"a": "its command changed"}


def test_scripts_and_their_modules_count_however_the_line_is_spelled():
    lines = ["python 'fit.py'", "SEED=$(echo 1) python fit.py", "python -m fit", "true\npython fit.py"]

    def add(wf):
        for number, line in enumerate([*lines, ["python", "fit.py", "two words"]]):
            wf.shell(line, name=f"n{number}")

    Path("fit.py").write_text("import model"), Path("model.py").touch()
    reasons(add)
    Path("model.py").write_text("print(1)")
    assert list(reasons(add).values()) == ["its program model.py changed"] * 5


def test_what_importing_a_module_does_counts_and_its_other_functions_do_not(script):
    text = "import dagman, steps\nwf = dagman.Workflow('w')\nwf.python(steps.draw)\nprint(wf.run().reasons)"
    steps = "import random\nSEED = 1\nrandom.seed(SEED)\ndef draw(): return random.random()\ndef other(): return 1\n"
    seen = []
    for old, new in (("", ""), ("return 1", "return 2  # more"), ("SEED = 1", "SEED = 2")):
        Path("steps.py").write_text(steps := steps.replace(old, new))
        seen.append(script(text))
    assert seen[1:] == ["{}", "{'draw': 'its modules changed'}"]


def test_readers_of_a_value_that_came_out_the_same_stay_done():
    def rounding(number):
        def add(wf):
            whole = wf.python(round, number, name="whole")
            text = wf.shell(f"printf %.0f {number}", name="text")
            wf.python(print, whole, text, name="reader")
            wf.shell("true", name="follower", after=whole)

        return add

    reasons(rounding(1.1))
    assert list(reasons(rounding(1.2))) == ["whole", "text", "follower"]
    assert list(reasons(rounding(2.2))) == ["whole", "text", "reader", "follower"]
    os.unlink("w.files/values/whole")
    assert list(reasons(rounding(2.2))) == ["whole", "follower"]


def test_a_skipped_call_does_not_give_its_old_value():
    def run(number, **options):
        wf = Workflow("w")
        node = wf.python(int, number, name="a", **options)
        return wf.run(quiet=True)[node]

    assert run(1) == 1
    with pytest.raises(NodeError):
        run(2, pre="/bin/false", pre_skip=1)


def test_what_is_declared_for_a_dag_file_repeats_it():
    def add(wf):
        wf.subdag("inner.dag", name="inner", inputs="in", outputs="out")

    Path("inner.dag").write_text("JOB a {\nshell = cat i? > out\n}\n"), Path("in").write_text("1")
    reasons(add)
    assert reasons(add) == {}
    Path("in").write_text("2")
    assert (reasons(add), Path("out").read_text()) == ({"inner": "its input in changed"}, "2")


def steps(wf):
    wf.shell("echo 1 > a", name="make_a", outputs="a")
    wf.shell("cat a > b", name="make_b", inputs="a", outputs="b")
    wf.shell("cat b > c", name="make_c", inputs="b", outputs="c")
    wf.shell("true", name="other")


def test_a_plan_writes_nothing(wf):
    steps(wf)
    assert wf.plan() == dict.fromkeys(["make_a", "make_b", "make_c", "other"], "it has not run before")
    assert os.listdir() == []


def test_targets_run_with_what_they_need_and_a_later_run_does_the_rest(wf):
    assert list(reasons(steps, targets=[Path("b")])) == ["make_a", "make_b"]
    steps(wf)
    assert list(wf.run(quiet=True, targets=wf["other"]).reasons) == ["other"]
    assert list(reasons(steps)) == ["make_c"]
    with pytest.raises(InvalidInput, match="make_c"):
        wf.run(targets="mkae_c")


def test_only_the_inputs_that_the_targets_need_must_be_there(wf):
    wf.shell("true", name="now"), wf.shell("true", name="later", inputs="missing")
    assert wf.run(quiet=True, targets="now").ok
    with pytest.raises(InvalidInput, match="missing"):
        wf.run(targets="later")


def test_outputs_that_are_there_can_be_adopted():
    Path("a").write_text("mine"), Path("b").write_text("mine too")
    assert list(reasons(steps, adopt=True)) == ["make_c", "other"]
    assert (Path("c").read_text(), reasons(steps)) == ("mine too", {})
    Path("a").write_text("new")
    assert list(reasons(steps)) == ["make_b", "make_c"]


def test_a_function_is_adopted_by_its_files_unless_its_value_is_needed():
    def add(wf):
        wf.python(Path("a").write_text, "new", name="alone", outputs="a")
        wf.python(print, wf.python(Path("b").write_text, "new", name="read", outputs="b"), name="reader")

    Path("a").write_text("mine"), Path("b").write_text("mine")
    assert list(reasons(add, adopt=True)) == ["read", "reader"]
    assert (Path("a").read_text(), reasons(add)) == ("mine", {})


def test_a_loaded_dag_redoes_what_changed_and_may_have_nothing_to_do():
    def run(word):
        Path("plain.dag").write_text(f"JOB a {{\nshell = echo {word} > out\n}}\n")
        run = Workflow.load("plain.dag").run(quiet=True)
        return run.ok, run.reasons, run.attempts("a")

    assert [run("one"), run("one"), run("two")] == [
        (True, {"a": "it has not run before"}, 1),
        (True, {}, 0),
        (True, {"a": "its command changed"}, 1),
    ]


FAILING = """
import dagman, pathlib
def scale():
    pathlib.Path("out").write_text(str(int(pathlib.Path("in").read_text()) * 2))
wf = dagman.Workflow("w")
wf.python(scale)
print(wf.run().ok)
"""


def test_the_advice_names_the_script_and_dag_submit_runs_no_edited_function(script, dag):
    assert script(FAILING) == "False"
    assert "run script.py again" in (said := dag("status", "w.dag")) and "dag submit" not in said
    Path("script.py").write_text(f"# only a comment{FAILING}")
    dag("submit", "w.dag", exits=1)
    assert "run script.py again" in dag("status", "w.dag")
    Path("in").write_text("1"), Path("script.py").write_text(edited := FAILING.replace("* 2", "* 9"))
    refused = run_dag_command(["submit", "w.dag"])
    assert "script.py has been edited" in refused.stderr and not os.path.exists("out")
    assert (script(edited), Path("out").read_text()) == ("True", "9")


def test_a_live_run_says_that_it_keeps_its_old_code(script, dag):
    text = FAILING.replace("print(wf.run().ok)", "wf.shell('sleep 600')\nprint(wf.start(cpus=2).file)")
    script(text)
    try:
        until(lambda: "failed" in dag("status", "w.dag"))
        Path("script.py").write_text(text.replace("* 2", "* 9"))
        assert "script.py has been edited, but this run keeps" in dag("rerun", "--yes", "w.dag", "scale")
    finally:
        dag("stop", "w.dag")


def test_a_replaced_download_is_fetched_again():
    def add(wf):
        wf.transfer(f"http://127.0.0.1:{server.server_port}/served.txt", "copy.txt", name="get")
        wf.shell("cat copy.txt > out.txt", name="use", inputs="copy.txt", outputs="out.txt")

    Path("served.txt").write_text("old"), os.utime("served.txt", (1e9, 1e9))
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        reasons(add)
        assert reasons(add) == {}
        Path("served.txt").write_text("new")
        assert (list(reasons(add)), Path("out.txt").read_text()) == (["get", "use"], "new")
        server.shutdown()


def test_the_folder_that_calls_write_to_is_an_input_only_of_the_one_that_reads_it():
    def add(wf):
        writers = [wf.python(lambda i, out: (out / f"{i}").touch(), i, Path("out")) for i in range(25)]
        wf.python(os.listdir, Path("out"), name="read", after=writers)

    os.mkdir("out")
    reasons(add)
    assert reasons(add) == {}
    Path("out/more").touch()
    assert list(reasons(add)) == ["read"]


def test_files_that_a_line_finds_through_its_variables_count():
    Path("lib").mkdir()
    for name in ("lib/model.py", "settings.txt"):
        Path(name).write_text("")
    Path("fit.py").write_text("import model\n")
    wf = Workflow("w")
    wf.shell('cat "$SETTINGS"', env={"SETTINGS": "settings.txt"}, name="line")
    wf.shell(["true", "python", "fit.py"], env={"PYTHONPATH": "lib"}, name="words")
    assert wf.run(quiet=True).ok and wf.plan() == {}
    for name in ("lib/model.py", "settings.txt"):
        Path(name).write_text("# edited\n")
    assert wf.plan() == {
        "line": "its program settings.txt changed",
        "words": "its program lib/model.py changed",
    }
