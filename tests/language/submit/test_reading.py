import os

import pytest

from dagman.common.problems import InvalidInput
from dagman.graph.spec import Inline
from dagman.language.submit import cache, limits, sources
from tests.language.submit.node import Node

CLEAN = "executable = run me.sh\narguments = é \\\n  $(Item)\n+A = 1\nqueue from (\n x\n)\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" = ", "\t=\t"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.rstrip(),
        CLEAN.replace("executable", "\n\nExecutable").replace("queue from", "QUEUE FROM"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(node, saved):
    node.write("j.sub", saved)
    (job,) = node.describe("j.sub")
    assert (job.executable, job.arguments) == (f"{node.folder}/run me.sh", ("é", "x"))
    assert job.attributes == {"A": "1"}


def test_bytes_that_are_not_utf_8_reach_the_job_unchanged(node):
    node.write("j.sub", b"executable = x\narguments = caf\xe9 a\xc2\xa0b\n")
    assert [os.fsencode(word) for word in node.describe("j.sub")[0].arguments] == [b"caf\xe9", b"a\xc2\xa0b"]


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("true", True),
        ("$(absent)", False),
        ("! $(absent)", True),
        ("0.5", True),
        ("No", False),
        ("defined executable", True),
        ("defined $(absent)", False),
        ("defined empty", False),
        ("defined JOB", True),
        ("defined late", False),
        ("version >= 8.1", True),
        ("version == 25.7", True),
        ("version < 25.7.2", False),
        ("$(n) > 2", True),
    ],
)
def test_conditions(node, condition, holds):
    text = f"empty =\nn = 3\nif {condition}\narguments = yes\nelse\narguments = no\nendif"
    assert node.job(text, after={"late": "1"}).arguments == ("yes" if holds else "no",)


def test_what_is_not_reached_may_be_anything(node):
    assert node.job("if false\njunk\nif junk\nerror : no\nendif\nendif\nqueue\njunk").arguments == ()


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("if true", 2, "never closed"),
        ("endif", 2, 'has no "if"'),
        ("if true\nelse\nelif true\nendif", 4, 'cannot follow "else"'),
        ("if true\nelse if true\nendif", 3, 'plain "else"'),
        ("if maybe\nendif", 2, "not a condition"),
        ("\n# note\nqeueu", 4, "not a command or setting"),
        ("request-cpus = 2", 2, "cannot be the name"),
        ("text @=end\nline", 2, "never closed"),
        ("use feature : GPUs", 2, "template"),
        ("error : no sample for $(JOB)", 2, "no sample for A"),
        ("include : absent.inc", 2, "absent.inc: No such file"),
        ("include : ./absent |", 2, "cannot start"),
        ("include command : false", 2, "exited with code 1"),
        ("include : echo queue |", 1, 'cannot hold "queue"'),
    ],
)
def test_faults_name_their_line(node, text, line, cause):
    problem = node.refusal(text)
    assert (problem.place.line, cause in problem.message) == (line, True), problem


def test_an_inline_description_counts_lines_as_its_dag_file_does(node):
    with pytest.raises(InvalidInput, match=r"d\.dag:41: error"):
        node.describe(Inline("executable = x\njunk", "d.dag", 40))


def test_includes(node):
    node.write("say.sh", '#!/bin/sh\necho run >>runs\necho "said = $1 $V_ONE"\n')
    text = "include ifexist : absent\ninclude command into said.inc : ./say.sh $(JOB)\narguments = $(said)"
    assert node.job(text).arguments == node.job(text, name="B").arguments == ("A", "1")
    assert (node.folder / "runs").read_text() == "run\n"


def test_a_check_runs_no_program(tmp_path):
    node = Node(tmp_path, run_programs=False)
    assert len(node.jobs("include : touch ran |\nqueue from touch ran |")) == 1
    assert node.jobs("include : touch ran |\narguments = $INT(supplied)") == []
    assert not (tmp_path / "ran").exists()
    assert "not a number" in node.refusal("arguments = $INT(supplied)").message


def test_a_program_that_hangs_is_ended(node, monkeypatch):
    monkeypatch.setattr(limits, "PROGRAM_SECONDS", 0.1)
    assert "did not end" in node.refusal("include : sleep 600 |").message


@pytest.mark.parametrize("rewritten", ["j.sub", "part.inc"])
def test_a_rewrite_is_seen_even_if_stat_shows_no_change(node, monkeypatch, rewritten):
    node.write("j.sub", "executable = x\ninclude : part.inc\narguments = 1 $(part)")
    node.write("part.inc", "part = 1")
    frozen = os.stat(node.folder / "j.sub")
    with monkeypatch.context() as patch:
        patch.setattr(sources.os, "stat", lambda path: frozen)
        patch.setattr(sources.time, "monotonic", lambda: 0.0)
        node.describe("j.sub")
        path = node.folder / rewritten
        path.write_text(path.read_text().replace("1", "2"))
        assert sorted(node.describe("j.sub")[0].arguments) == ["1", "2"]


def test_a_settled_file_is_read_again_only_when_it_changes(node, monkeypatch):
    now, reads, read_text = [0.0], [], sources.read_text
    monkeypatch.setattr(sources.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(sources, "read_text", lambda *given: reads.append(given) or read_text(*given))
    node.write("j.sub", "executable = /one")
    for now[0] in (0, 10, 11, 12):
        node.describe("j.sub")
    assert len(reads) == 2
    node.write("j.sub", "executable = /other")
    assert node.describe("j.sub")[0].executable == "/other"


def test_the_jobs_of_old_files_are_forgotten(node, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 3)

    def resources(number):
        node.write(f"{number}.sub", "executable = x")
        return node.describe(f"{number}.sub")[0].resources

    first = resources(0)
    assert resources(0) is first
    for number in range(1, 5):
        resources(number)
    assert resources(0) is not first


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("Arguements = a", '"arguments"'),
        ("out = a", '"output"'),
        ("num_retries = 3", '"max_retries"'),
        ("request_cpu = 2", '"request_cpus"'),
        ("request_mem = 2", '"request_memory"'),
        ("cuda_version = 12.1", "runs without it"),
        ("request_licences = 1", "runs without it"),
        ("output = out # the output", "line of its own"),
        ("arguments = $(size:-1)", "in a macro"),
        ("queue\nqueue 2", "queue ... from"),
    ],
)
def test_one_warning_however_many_nodes(node, line, hint):
    for number in range(3):
        node.jobs(f"# {number}\n{line}")
    (warning,) = node.warnings
    assert warning.warning and hint in warning.hint and warning.place.line >= 3


def test_no_warning_for_what_is_used_or_harmless(node):
    text = (
        "outputs = a\ninputs = b\nlogs = c\nzebra = d\narguments = $(outputs) $Fn(inputs)\nNotifyUser = ana"
    )
    node.job(text, before={"label": "$(logs)", "errors": "3"})
    assert node.warnings == []


def test_the_scratch_macro_outside_the_environment_gets_a_warning(node):
    node.job("env = A=$$(CondorScratchDir)\narguments = $$(CondorScratchDir)")
    assert [warning.message[-18:] for warning in node.warnings] == ['not in "arguments"']


def test_job_list_id_is_the_cluster(node):
    first, second = node.job("arguments = $(JobListId) $(Cluster)").arguments
    assert first == second
