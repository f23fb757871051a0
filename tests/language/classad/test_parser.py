from random import Random

import pytest

from dagman.language.classad import (
    Ad,
    ClassAdSyntaxError,
    clauses,
    evaluate,
    literal,
    parse,
    references,
    unparse,
)
from dagman.language.classad.parser import MAX_NESTING
from tests.language.classad.generate import MY, TARGET, expression


@pytest.mark.parametrize(
    ("text", "message", "offset"),
    [
        ("1 +", "expected a value, but found the end", 3),
        ("Memory = 4", 'such as "=="', 7),
        ("a and b", 'such as "&&"', 2),
        ("4 GB", 'expected an operator, but found "GB"', 2),
        ('a == "b', "never closed", 5),
        ("a /* b", "comment is never closed", 2),
        (r'"\0"', "NUL", 0),
        ("1 +\xa02", "U+00A0", 3),
        ("a \x1b", r"\x1b", 2),
        ("1" * 1_000_001, "longer than 1,000,000", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_and_placed(text, message, offset):
    with pytest.raises(ClassAdSyntaxError) as caught:
        parse(text)
    assert message in caught.value.message
    assert caught.value.offset == offset


@pytest.mark.parametrize(
    ("text", "value"),
    [(r'"^n\d+\t"', r"^n\d+\t"), (r'"a\"b"', 'a"b'), (r'"C:\dir\" ', "C:\\dir\\"), (r'"a\\b"', r"a\\b")],
)
def test_backslashes_in_a_submit_file_survive_the_canonical_text(text, value):
    assert evaluate(parse(unparse(parse(text, submit_strings=True)))) == value


NESTS = [
    ("(", ")"),
    ("{", "}"),
    ("[a=", "]"),
    ("!", ""),
    ("ifThenElse(true,", ",0)"),
    ("x[", "]"),
    ("", ".a"),
]


@pytest.mark.parametrize(("opening", "closing"), NESTS)
def test_nesting_works_up_to_the_limit_and_is_refused_far_past_it(opening, closing):
    depth = MAX_NESTING // 2 if opening == "x[" else MAX_NESTING
    expr = parse(opening * depth + "y" + closing * depth)
    assert unparse(parse(unparse(expr))) == unparse(expr)
    assert repr(evaluate(expr)) != "ERROR"
    with pytest.raises(ClassAdSyntaxError, match="nested more than 150"):
        parse(opening * 20_000 + "y" + closing * 20_000)


@pytest.mark.parametrize(
    ("link", "last", "value"),
    [("x == {} || ", "false", True), ("x == {0} ? {0} : ", "0", 4999), ("{} - ", "x", -12502499)],
)
def test_a_flat_chain_may_be_long(link, last, value):
    expr = parse("".join(map(link.format, range(5000))) + last)
    assert evaluate(parse(unparse(expr)), Ad({"x": "4999"})) == value


@pytest.mark.parametrize(
    "value",
    ['a"b\\', "é\n\t\x01\x7f", "\udcff", "", 0.1, 1e300, -2.5, -(2**63), True, [1, ["a"]], float("-inf")],
)
def test_a_literal_reads_back(value):
    assert repr(evaluate(parse(literal(value)))) == repr(value)


def test_references_and_clauses():
    expr = parse("(MY.a > 1 && (TARGET.B || f(c.d))) && (e)")
    assert references(expr) == {"a", "b", "c", "e"}
    assert [*map(unparse, clauses(expr))] == ["MY.a > 1", "TARGET.B || f(c.d)", "e"]


def fuzz(seed, count):
    """Damage sound expressions. Each is refused, or keeps its meaning through `unparse`."""
    random, accepted = Random(seed), 0
    for _ in range(count):
        characters = [*expression(random)]
        for _ in range(random.randrange(3)):
            at = random.randrange(len(characters) + 1)
            characters[at : at + random.randrange(2)] = random.choice(
                [*"()[]{}\"'\\.,;:?=!-+e09 \n\0é/*", ""]
            )
        text = "".join(characters)
        try:
            expr = parse(text, submit_strings=random.random() < 0.3)
        except ClassAdSyntaxError as error:
            assert 0 <= error.offset <= len(text)
            continue
        accepted += 1
        again = parse(unparse(expr))
        assert unparse(again) == unparse(expr), text
        assert len({literal(evaluate(each, Ad(MY), Ad(TARGET))) for each in (expr, again)}) == 1, text
    return accepted


def test_damaged_text_is_refused_or_understood():
    assert 500 < fuzz(seed=1, count=2000) < 1800
