import json
from pathlib import Path

import pytest

from dagman.language.classad import ERROR, UNDEFINED, Ad, ClassAdSyntaxError, evaluate, parse, unparse

RECORDED = Path(__file__).parents[2] / "conformance" / "classad.jsonl"
LINES = [json.loads(line) for line in RECORDED.read_text().splitlines()]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line["expr"])
def test_gives_what_htcondor_gave(line):
    if line["type"] == "syntax-error":
        with pytest.raises(ClassAdSyntaxError):
            parse(line["expr"])
        return
    expected = {"undefined": UNDEFINED, "error": ERROR}.get(line["type"], line["value"])
    for text in (line["expr"], unparse(parse(line["expr"]))):
        value = evaluate(parse(text), Ad(line["my"]), Ad(line["target"]))
        assert repr(value) == repr(expected)  # repr tells 1 from 1.0 and True
