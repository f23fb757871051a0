"""The recorded workflows in the style of other tools raise no false alarm."""

import re

import pytest

from tests.conformance.runner import CASES, Player, read_case, run_script, unpack

# One more node fails. The case's own lines run up to its first submit.
FAILS = "JOB mend_me {\nuniverse = local\nshell = test -e $MENDED\n}\n"
FINISHING = [
    case
    for case in sorted((CASES / "real").glob("*.case"))
    if read_case(case)["expected"].startswith("exit 0")
]


@pytest.mark.parametrize("case", FINISHING, ids=lambda case: case.stem)
def test_made_to_fail_and_then_mended_it_goes_on_without_a_question(case, tmp_path):
    files = read_case(case)
    unpack(files, tmp_path / "case")
    before, dag = re.search(r"(.*?)^submit (\S+)$", files["run"], re.S | re.M).groups()
    script = f"""{before}
MENDED=$HOME/mended
printf '\\n' >> {dag}; cat >> {dag} <<END
{FAILS}END
submit {dag}; touch $MENDED; submit {dag}; submit {dag}
"""
    outcome = run_script(script, tmp_path, Player())
    said = outcome.said()
    assert "changed" not in said and "older program" not in said, said
    if "ABORT-DAG-ON" in said:  # which ends it early, with success
        assert outcome.printed == "exit 0\n" * 3, said
    else:
        assert "nothing is left to run" in said and outcome.printed.endswith("exit 0\nexit 1\n"), said
