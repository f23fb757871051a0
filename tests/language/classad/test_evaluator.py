import re
from itertools import product
from random import Random

import pytest

from dagman.language.classad import ERROR, UNDEFINED, Ad, evaluate, is_true, literal, parse
from dagman.language.classad.functions.pcre import compile_regex, search


def test_an_ad_falls_back_to_its_parent_whose_expressions_see_the_child():
    ad = Ad({"base": "2", "Broken": "1 +"}, parent=Ad({"Base": "1", "Twice": "Base * 2"}))
    assert (ad.evaluate("twice"), ad.evaluate("broken"), ad.evaluate("other")) == (4, ERROR, UNDEFINED)
    ad.set("BASE", 0.5)
    assert ad.evaluate("Twice") == 1.0
    assert "TWICE" in ad
    assert ad.texts() == {"BASE": "0.5", "Twice": "Base * 2", "Broken": "error"}


def test_the_time_is_the_one_given():
    assert evaluate(parse("{time(), CurrentTime, MY.CurrentTime, absTime()}"), now=50.9) == [50] * 4


def test_policy_takes_only_true_and_numbers_for_true():
    values = [True, 2, 0.5, False, 0, "true", [1], UNDEFINED, ERROR]
    assert [value for value in values if is_true(value)] == [True, 2, 0.5]


def test_a_cycle_is_undefined_and_the_same_text_twice_is_no_cycle():
    assert Ad({"a": "b + 1", "b": "TARGET.c"}).evaluate("a", Ad({"c": "TARGET.a"})) is UNDEFINED
    assert Ad({"a": "x + 1", "x": "TARGET.a"}).evaluate("a", Ad({"a": "x + 1", "x": "1"})) == 3


@pytest.mark.parametrize(
    ("rule", "seed", "length"),
    [
        ("{0} + {0}", "1", 60),
        ("{{{0}, {0}}}", "1", 60),
        ("strcat({0}, {0})", literal("x" * 1000), 60),
        ('replaceAll(".", {0}, {0})', literal("x" * 40), 9),
        ("join({0}, split({0}))", literal("x " * 40), 9),
        ('eval("{0}")', "1", 2000),
        ("{0}", "1", 2000),
        ("size({{" + "MY," * 20_000 + "{0}}})", "1", 1),
        (r'regexp("(x+)+\\1y", {0})', literal("x" * 60), 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_runaway_evaluation_is_an_error(rule, seed, length):
    ad = Ad({"a0": seed} | {f"a{step + 1}": rule.format(f"a{step}") for step in range(length)})
    assert ad.evaluate(f"a{length}") is ERROR


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[a = b + c + d; d = 1; e = unresolved(a)].e", "b,c"),
        ('[a = OpSys; e = unresolved(a, "^Op")].e', True),
        ("{[a = 1], [a = 2]}.a", [1, 2]),
        ("[a = 1; b = [a = 2; c = parent.a]].b.c", 1),
        ('size("é")', 2),
        ('formatTime(86400 * 200, "%Y")', "1970"),
        ('absTime("1970-01-02T01:00:00+01:00")', 86400),
        ('relTime("1+02:03:04.5")', 93784.5),
        ('relTime("3:04")', 184.0),
        ("random(1)", 0),
        ('userHome("no such user", "/tmp")', "/tmp"),
        ('userMap("groups", "ada", "a", "b")', "b"),
        ("pow(-2, 3)", -8),
        ('stringListMax("-2.5, -1.5")', -1.5),
    ],
)
def test_what_the_differential_test_leaves_out(text, value):
    assert repr(evaluate(parse(text))) == repr(value)


def test_versions_are_in_the_order_of_the_manual():
    versions = ["000", "00", "01", "010", "09", "0", "1", "9", "10"]
    for (i, one), (j, other) in product(enumerate(versions), repeat=2):
        assert evaluate(parse(f'versionLT("{one}", "{other}")')) == (i < j)


def test_an_everyday_pattern_on_a_long_text_stays_within_the_limit():
    assert Ad({"a": 'regexp(".*memory.*limit.*", b)', "b": literal("memory " * 1000)}).evaluate("a") is False


@pytest.mark.parametrize(
    ("pattern", "text", "value"),
    [
        (r"^\Qa.b\E\h[[:digit:]]\Z", "a.b 1\n", True),
        (r"a\z", "a\n", False),
        ("^a{e}$", "a", False),
        ("^[(]x{2}[]{]$", "(xx{", True),
        ("(?R)", "a", ERROR),
        ("(?:a{60000}){60000}", "a", ERROR),
        ("(" * 40 + "a" + ")+" * 40, "a", ERROR),
        ("(" * 2000 + ")" * 2000, "a", ERROR),
    ],
    ids=lambda value: str(value)[:20],
)
def test_patterns_are_read_as_by_pcre_and_cannot_fill_the_memory(pattern, text, value):
    assert evaluate(parse(f"regexp({literal(pattern)}, {literal(text)})")) is value


def test_the_matcher_finds_what_re_finds():
    random = Random(1)
    atoms = ["a", "b", ".", "[ab]", "(a|bc)", "(b*)", "(?:ab?)", "(?>a+)"]
    pieces = [atom + times for atom in atoms for times in ("", "", "*", "+", "?", "*?", "{2}", "{1,2}?")]
    pieces += ["^", "$", "|", "(?=b)", "(?<!a)", r"\b"] * 3
    for _ in range(1000):
        pattern = "".join(random.choices(pieces, k=3)).encode()
        text = bytes(random.choices(b"aabbc ", k=6))
        groups = search(compile_regex(pattern, ""), text, lambda steps: None)
        found = re.search(pattern, text)
        assert groups == (found and sum(found.regs, ())), (pattern, text)
