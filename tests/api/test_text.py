"""Text stays text: in arguments, shell lines, environments and paths, here and under HTCondor's DAGMan."""

import os
import random
import shlex
from pathlib import Path

import pytest

from dagman import InvalidInput, Workflow
from tests.conformance.runner import run_script
from tests.interop.test_rescue_with_dagman import dagman, top  # noqa: F401

PIECES = [
    *"'\"\\ \t\n\r#$(){}[];,=*?~`%&|<>!@:/.+-",
    *(
        "$(x)",
        "$(JOB)",
        "$$(Cpus)",
        "$$([1+1])",
        "$ENV(HOME)",
        "$(DOLLAR)",
        "$HOME",
        "$INT(3)",
        "$Fq(x)",
        "$$",
    ),
    *("\\n", "\\0101", "\\c", '\\"', "''", '""', " \\", "--", "-n", "%s", "//", "queue", "a", "Z9"),
    *("é", "à", "Å", "日本", "😀", "\u00a0", "\u2028", "\x85", "\x01", "\x1c", "\x7f", "\ufeff", "\udcff"),
]


def hostile(seed, count):
    draw = random.Random(seed)
    return ["".join(draw.choices(PIECES, k=draw.randint(0, 6))) for _ in range(count)]


def echoing(texts):
    """A workflow that sends the texts by every way there is, and what each node must print."""
    wf = Workflow("w")
    names = [f"V{number}" for number in range(len(texts))]
    files = [f"made/{number}{text.replace('/', '')}" for number, text in enumerate(texts)]
    show = ["printf", "%s\\000"]
    wf.shell([*show, *texts], name="arguments")
    wf.shell(shlex.join([*show, *texts]), name="line")
    variables = " ".join(f'"${name}"' for name in names)
    wf.shell(f"{shlex.join(show)} {variables}", env=dict(zip(names, texts, strict=True)), name="environment")
    wf.shell(["touch", *files], outputs=files, name="maker")
    wf.shell(
        ["sh", "-c", 'for f do test -f "$f" && printf "%s\\000" "$f"; done', "sh", *files],
        inputs=files,
        name="paths",
    )
    return wf, {"arguments": texts, "line": texts, "environment": texts, "paths": files}


def printed(folder, nodes):
    logs = folder / "w.files" / "logs"
    return {node: os.fsdecode((logs / f"{node}.out").read_bytes()).split("\0")[:-1] for node in nodes}


def test_hostile_texts_come_back_from_a_folder_that_was_moved(tmp_path, dag):
    wf, expected = echoing([*PIECES, *hostile(1, 400)])
    wf.write("written")
    moved = (tmp_path / "written").rename(tmp_path / "é moved")
    dag("submit", "w.dag", cwd=moved)
    assert printed(moved, expected) == expected


def test_each_text_alone_since_a_plain_one_takes_a_shorter_way(wf):
    texts = [*PIECES, *hostile(2, 40)]
    nodes = [
        (
            wf.shell(["printf", "%s", text]),
            wf.shell(f"printf %s {shlex.quote(text)}"),
            wf.shell(f"echo 1 #{text}x"),
        )
        if "\n" not in text
        else (wf.shell(["printf", "%s", text]),)
        for text in texts
    ]
    run = wf.run(quiet=True)
    for text, each in zip(texts, nodes, strict=True):
        assert [run[node] for node in each] == [text, text, "1\n"][: len(each)]


def test_the_real_dagman_gives_the_same_in_a_folder_that_was_moved(dagman, top, tmp_path):  # noqa: F811
    wf, expected = echoing([*PIECES, *hostile(3, 60)])
    Path("echo.sub").write_text(
        "executable = /bin/echo\narguments = \"'$(text)'\"\noutput = echo.out\nqueue\n"
    )
    wf.submit("echo.sub", {"text": "$(x) # \\ é $HOME"}, pre="/bin/true $JOB", category="few", retry=1)
    wf.limit("few", 1)
    inner = Workflow("inner")
    inner.shell("echo inner > inner.txt", outputs="inner.txt")
    wf.subdag(inner)
    Path("number.txt").write_text("20")
    number = wf.python(lambda: int(Path("number.txt").read_text()), inputs="number.txt")
    wf.python(lambda x: Path("sum/é").write_text(str(x + 1)), number, outputs="sum/é")
    idle = wf.shell("true", outputs="never made", name="idle")
    wf.shell("touch too-far", after=idle)
    wf.write(top / "written")
    case = (top / "written").rename(top / "case")
    outcome = run_script("submit w.dag", top, dagman)
    assert outcome.printed == "exit 1\n", outcome.said()
    assert "#   idle,<ENDLIST>" in (case / "w.dag.rescue001").read_text()
    assert printed(case, expected) == expected
    made = {name: (case / name).read_text() for name in ("echo.out", "inner.txt", "sum/é")}
    assert made == {"echo.out": "$(x) # \\ é $HOME\n", "inner.txt": "inner\n", "sum/é": "21"}
    assert not (case / "too-far").exists()


def test_python_functions_get_any_text(wf):
    texts = [*hostile(4, 50), "\0"]
    node = wf.python(lambda *given: list(given), *texts)
    assert wf.run(quiet=True)[node] == texts


def test_variables_of_a_submit_file_arrive_or_are_refused(wf):
    Path("show.sub").write_text(
        'shell = printf %s "$TEXT"\nenvironment = TEXT=$(text)\noutput = $(JOB).out\nqueue\n'
    )
    sent, refused = {}, 0
    for text in (text for text in hostile(5, 60) if ";" not in text and "\udcff" not in text):
        try:
            sent[wf.submit("show.sub", {"text": text})] = text
        except InvalidInput as error:
            assert "line break" in str(error) or "blank" in str(error) or "$$(" in str(error)
            refused += 1
    run = wf.run(quiet=True)
    assert {node: run.stdout(node) for node in sent} == sent
    assert 0 < refused < len(sent)


def test_transfers_keep_odd_names(wf, tmp_path):
    name = "a 'b' \"c\" $(x) #\\ é%20.txt"
    Path(name).write_text("odd")
    node = wf.transfer((tmp_path / name).as_uri(), "to $(y)/")
    assert Path(wf.run(quiet=True)[node]).read_text() == "odd"
    assert os.listdir("to $(y)") == [name]


@pytest.mark.parametrize(
    ("add", "reason"),
    [
        (lambda wf: wf.shell(["echo", "a\0b"]), "NUL"),
        (lambda wf: wf.shell("echo \ud800"), "surrogate"),
        (lambda wf: wf.shell("true", env={"A B": "1"}), "environment variable"),
        (lambda wf: wf.shell("true", commands={"rank": "1\nqueue 9"}), "line break"),
        (lambda wf: wf.shell("true", pre=["check", "two words"]), "argument of a script"),
        (lambda wf: wf.shell("true", pre="check 'two words'"), "argument of a script"),
        (lambda wf: wf.shell("true", name="two words"), "name of a node"),
        (lambda wf: wf.shell("true", name="child"), "name of a node"),
        (lambda wf: wf.shell("true", category="a\nJOB"), "name of a category"),
        (lambda wf: wf.transfer("http://localhost/a", "b\nc"), "line break"),
    ],
)
def test_what_cannot_be_passed_on_is_refused_and_nothing_is_written(wf, add, reason):
    with pytest.raises(InvalidInput, match=reason) as caught:
        add(wf)
        wf.write("out")
    assert caught.value.problems[0].place[:2] == (__file__, add.__code__.co_firstlineno)
    assert os.listdir() == []


@pytest.mark.parametrize(
    "options", [{}, {"env": {"A": "b c"}}, {"retry": 2}, {"name": "Mixed.Case"}, {"noop": True}], ids=repr
)
def test_the_quick_way_to_write_a_call_gives_the_usual_text(options, tmp_path, monkeypatch):
    wf = Workflow("w")
    first = wf.python(abs, -1, **options)
    for function in (abs, str):
        for number in range(2):
            wf.python(function, number, **{key: value for key, value in options.items() if key != "name"})
    wf.python(abs, first)
    quick = wf.write(tmp_path / "quick").read_text()
    monkeypatch.setattr("dagman.api.writing.files._is_plain_call", lambda *_: False)
    assert wf.write(tmp_path / "usual").read_text() == quick
