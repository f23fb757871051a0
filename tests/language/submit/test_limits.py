import os

import pytest

from dagman.common.problems import InvalidInput
from dagman.language.submit import limits


def doubling(first, steps):
    return f"m0 = {first}\n" + "".join(f"m{n + 1} = $(m{n})$(m{n})\n" for n in range(steps))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = $(b)\nb = $(a)\narguments = $(a)", "circle: a -> b -> a"),
        ("output = $(a)\na = $INT(output)", "circle"),
        (doubling("x" * 10_000, 50) + "arguments = $(m50)", "without end"),
        (doubling("", 50) + "arguments = $(m50)", "without end"),
        ("a = x\n" + "a = $(a)$(a)\n" * 60, "without end"),
        ("".join(f"m{n} = $INT(m{n + 1})\n" for n in range(1000)) + "arguments = $(m0)", "nested"),
        ("arguments = " + "$(a:" * 10_000 + ")" * 10_000, "nested"),
        ("+A = " + "(" * 10_000 + "1" + ")" * 10_000, "cannot read"),
        ("queue 1000000000", "more than 1,000,000 jobs"),
        ("queue 1000000 in (a b)", "more than 1,000,000 jobs"),
        (doubling("x" * 10_000, 6) + "output = $(Process)$(m6)\nqueue 1000000", "come to more than"),
    ],
    ids=lambda value: value[:20],
)
def test_runaway_input_is_refused(node, text, cause):
    assert cause in node.refusal(text).message


def test_a_file_that_includes_itself(node):
    node.write("loop.inc", "include : loop.inc")
    assert "loop.inc ->" in node.refusal("include : loop.inc").hint


def test_includes_that_double_at_each_level(node):
    for level in range(15):
        node.write(f"{level}.inc", f"include ifexist : {level + 1}.inc\n" * 2)
    assert "1,000 includes" in node.refusal("include : 0.inc").message


@pytest.mark.parametrize("content", ["executable = x\n".encode("utf-16"), b"\x7fELF\x02\x01\x00\xff"])
def test_a_file_that_is_not_text(node, content):
    node.write("j.sub", content)
    with pytest.raises(InvalidInput, match=r"j\.sub:1: error: .*binary, or was saved as UTF-16"):
        node.describe("j.sub")


def test_names_that_are_not_files(node):
    os.mkfifo(node.folder / "pipe")
    for name, cause in {"pipe": "a pipe", ".": "directory", "absent": "No such file", "a\0b": "null"}.items():
        with pytest.raises(InvalidInput, match=cause):
            node.describe(name)


def test_endless_output_is_cut_short(node, monkeypatch):
    monkeypatch.setattr(limits, "FILE_CHARACTERS", 100_000)
    assert "longer than" in node.refusal("queue from yes |").message
    assert "binary" in node.refusal("include : /dev/zero").message


def test_deep_conditions_need_no_stack(node):
    assert node.job("if true\n" * 5000 + "arguments = deep\n" + "endif\n" * 5000).arguments == ("deep",)
