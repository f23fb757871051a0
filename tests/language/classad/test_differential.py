import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from dagman.language.classad import Ad, evaluate, parse
from tests.language.classad.generate import MY, TARGET, expression

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("classad2"), reason="needs the htcondor package")


def shown(value):
    if isinstance(value, list):
        return "[" + ", ".join(map(shown, value)) + "]"
    return "Ad" if isinstance(value, Ad) else repr(value)


def compare(expressions):
    """The expressions that HTCondor answers, with its answer and ours."""
    oracle = subprocess.run(
        [sys.executable, Path(__file__).with_name("oracle.py")],
        input=json.dumps([MY, TARGET, expressions]),
        env={**os.environ, "CONDOR_CONFIG": "ONLY_ENV"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return [
        (text, theirs, shown(evaluate(parse(text), Ad(MY), Ad(TARGET))))
        for text, theirs in zip(expressions, oracle.stdout.splitlines(), strict=True)
        if theirs != "no answer"
    ]


def test_agrees_with_htcondor_on_generated_expressions():
    random = Random(1)
    answers = compare([expression(random, random.randint(1, 3)) for _ in range(3000)])
    assert len(answers) > 2900
    assert [(text, theirs, ours) for text, theirs, ours in answers if theirs != ours] == []
