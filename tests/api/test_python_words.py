"""Someone who called `run` is told of keywords, and never of flags or submit commands."""

import re

import pytest
from typer.testing import CliRunner

from dagman import InvalidInput, NodeError, Workflow
from dagman.api.settings import RunSettings
from dagman.cli.main import dag_app
from dagman.views.python_words import in_python
from tests.docs.surface import flags

NOT_PYTHON = re.compile(r"dag submit|request_|submit file|(?<!\S)--?[a-z]{3}")


def test_a_failure_and_the_kept_settings_are_told_in_python(wf, capsys):
    node = wf.shell("true", name="wide", cpus=4096)
    with pytest.raises(NodeError, match="Lower cpus="):
        wf.run(cpus=2, max_jobs=3, memory="1G")[node]
    wf.run()
    said = "".join(capsys.readouterr())
    assert set(re.search("settings of the last run: (.*). Give", said)[1].split()) == {
        "cpus=2",
        "max_jobs=3",
        'memory="1G"',
    }
    assert "forget_flags=True" in said
    for words in (["status"], ["why"], ["why", "wide"]):
        shown = CliRunner().invoke(dag_app(), words).output.partition("To repeat it by hand")[0]
        assert "Lower cpus=" in shown
        said += shown
    assert not NOT_PYTHON.search(said), said


@pytest.mark.parametrize("method", ["run", "start"])
def test_a_refusal_names_keywords(wf, method):
    wf.shell("touch t", outputs="t", temporary=True, disk="5G")
    wf.shell("cat t", inputs="t")
    with pytest.raises(InvalidInput, match='Give max_disk="5GiB" or more') as refusal:
        getattr(wf, method)(max_disk="1G")
    assert not NOT_PYTHON.search(str(refusal.value))


def test_a_loaded_dag_file_keeps_its_submit_commands(tmp_path, capsys):
    (tmp_path / "d.dag").write_text("JOB a {\nshell = true\nrequest_cpus = 4096\n}\n")
    Workflow.load("d.dag").run()
    said = capsys.readouterr().err
    assert "Lower request_cpus" in said
    assert "dag submit" not in said


def test_each_flag_that_has_a_keyword_becomes_it():
    keywords = {flag: flag[2:].replace("-", "_") for flag in flags()["dag submit"]}
    shared = {flag: name for flag, name in keywords.items() if name in RunSettings.__optional_keys__}
    assert len(shared) > 8
    assert {flag: in_python(f"({flag})").strip("()").partition("=")[0] for flag in shared} == shared


@pytest.mark.parametrize(
    ("text", "reworded"),
    [
        ("Use --backend htcondor, or", 'Use backend="htcondor", or'),
        ("wait already (-maxidle 1000)", "wait already (max_idle=1000)"),
        ("Go on with --max-disk 1.5GiB.", 'Go on with max_disk="1.5GiB".'),
        ('With -DoRecovery, "dag submit" goes on', "With salvage=True, wf.run() goes on"),
        ('Raise slurm_time with "dag edit".', 'Raise "slurm_time" in commands=.'),
    ],
)
def test_rewording(text, reworded):
    assert in_python(text) == in_python(reworded) == reworded


@pytest.mark.parametrize(
    "text",
    [
        "  | usage: tool --memory 4 -force",
        "exit 2 | unknown option --cpus",
        '"dag edit w.dag --only request_memory" lets it go',
        "sbatch refuses --cpus-per-task=9",
        "cannot open request_memory.txt or my-force",
        "a.sub:3: request_memory: must be a size",
    ],
)
def test_the_words_of_others_and_commands_to_paste_stay(text):
    assert in_python(text) == text
