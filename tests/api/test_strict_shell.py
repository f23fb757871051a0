"""A failing command fails its node, and the usual surprises are explained in its stderr."""

import sys
from pathlib import Path

import pytest

from dagman import NodeError, Workflow

FAILING = {
    "pipe": ("cat no-such-file | wc -l", "command 1 of the 2 in its pipe exited with 1"),
    "lines": ("echo a\nno_such_tool\necho b", "line 2 failed with 127"),
    "head": ("yes | head -1", "such as head, stopped reading"),
    "grep": ("echo a | grep b | wc -l", "grep exits with 1 when it finds nothing"),
    "substituted": ("wc -l <(cat no-such-file)", "a command inside <(...) failed"),
    "substituted_in_pipe": ("true\ncat <(seq 3; false; seq 3) | wc -l\necho b", "inside <(...) failed"),
    "beside_substituted": ("true\ncat <(seq 3) | grep b", "line 2 failed: command 2 of the 2"),
    "unset": ('echo "${MAYBE:-} $HOME/$SAMPLE"', "SAMPLE is not set. Pass it with env="),
}
SOUND = {
    "lines": ("echo a\nseq 3 | wc -l | tr -d ' '", "a\n3\n"),
    "head": ("{ yes || [ $? = 141 ]; } | head -1", "y\n"),
    "grep": ("echo a | { grep b || [ $? = 1 ]; } | cat", ""),
    "bash": ("cat <(echo {a,b}) # no end", "a b\n"),
    "forgiven": ('head -1 <(yes); cat <(false || true); echo "a$(false)"; (false) || true', "y\na\n"),
    "own_trap": ("trap 'echo last' EXIT; if false; then :; fi", "last\n"),
}


def test_a_failure_anywhere_in_the_line_fails_the_node_and_says_why(wf):
    for name, (line, _) in FAILING.items():
        wf.shell(line, name=name)
    run = wf.run(quiet=True)
    for name, (_, explanation) in FAILING.items():
        assert run.state(name) == "failed"
        assert explanation in run.stderr(name)
    assert run.stdout("lines") == "a\n"


def test_sound_lines_and_the_advice_succeed_without_a_word(wf):
    for name, (line, _) in SOUND.items():
        wf.shell(line, name=name)
    run = wf.run(quiet=True)
    assert {name: (run[name], run.stderr(name)) for name in SOUND} == {
        name: (printed, "") for name, (_, printed) in SOUND.items()
    }


def test_a_single_command_is_the_jobs_own_process_and_needs_no_path(wf):
    killed = wf.shell(f"{sys.executable} kill.py", env={"PATH": "/nowhere"})
    Path("kill.py").write_text("import os; os.kill(os.getpid(), 15)")
    with pytest.raises(NodeError, match=r"signal|SIGTERM"):
        wf.run(quiet=True)[killed]


def test_only_the_last_command_counts_without_strict(wf):
    for name, (line, _) in FAILING.items():
        if "<(" not in line:  # which /bin/sh may not know
            wf.shell(line, name=name, strict=False)
    assert wf.run(quiet=True).ok


def test_exit_codes_are_the_commands_own(wf):
    wf.shell("echo $HOME; exit 7", name="code", retry=2, unless_exit=7)
    wf.shell("false | true; true", name="first", retry=2, unless_exit=1)
    run = wf.run(quiet=True)
    assert (run.attempts("code"), run.stderr("code"), run.attempts("first")) == (1, "", 1)


def test_a_line_that_has_succeeded_stays_done_when_strict_changes():
    def attempts(strict):
        wf = Workflow("w")
        node = wf.shell("echo a | cat", strict=strict)
        return wf.run(quiet=True).attempts(node)

    assert [attempts(True), attempts(False)] == [1, 0]
