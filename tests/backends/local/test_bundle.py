"""The worker as one file, under the oldest Python at hand and with no package in reach."""

import ast
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dagman._backends import worker
from dagman._backends.base import bundle
from dagman._backends.worker.batch import single
from dagman._backends.worker.protocol import Config, Encoder, Shape, Task, line
from dagman._backends.worker.reports import EndedReport, StartedReport

# Found at import, before the tests are given another home folder.
OLDEST = next(map(str, Path.home().glob(".pyenv/versions/3.8*/bin/python")), shutil.which("python3.8"))


@pytest.fixture(params=[OLDEST, sys.executable], ids=["3.8", "own"])
def command(request, tmp_path):
    if not request.param or subprocess.run([request.param, "-V"], capture_output=True).returncode:
        pytest.skip("there is no Python 3.8")
    (tmp_path / "worker.zip").write_bytes(bundle.zip_bytes())
    return [request.param, "-I", "-S", str(tmp_path / "worker.zip")]


def task_of(folder, script, tag="1", **fields):
    return Task(Shape("/bin/sh", str(folder), {}, transfer_executable=False, **fields), tag, ["-c", script])


def single_command(command, folder, task):
    (folder / "task").write_text(single.task_text(Config(), task))
    return [*command, "single", folder / "task", folder / "records"]


def test_it_keeps_to_the_standard_library_and_the_grammar_of_python_3_8():
    for path in Path(worker.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names, path


def test_a_single_task_runs_once_and_leaves_its_result(command, tmp_path):
    (tmp_path / "data").write_text("in\n")
    script = f"cat data >result; echo >>{tmp_path}/ran; echo the cause >&2; exit 3"
    words = single_command(command, tmp_path, task_of(tmp_path, script, sandbox=True, inputs=["data"]))
    subprocess.run(words, check=True)
    started, ended = single.read_reports(str(tmp_path / "records"), "1")
    assert (type(started), type(ended), ended.code, ended.stderr) == (
        StartedReport,
        EndedReport,
        3,
        "the cause",
    )
    assert (tmp_path / "result").read_text() == "in\n"
    assert "not run again" in subprocess.run(words, capture_output=True, text=True).stderr
    assert (tmp_path / "ran").read_text() == "\n"


def test_a_single_task_passes_term_on_and_is_evicted(command, tmp_path):
    # The trap comes after the fork, since a child that has inherited it can swallow the signal.
    task = task_of(tmp_path, "sleep 600 & trap ': >told; exit' TERM; : >ready; wait", kill_grace_seconds=600)
    with subprocess.Popen(single_command(command, tmp_path, task)) as process:
        while not (tmp_path / "ready").exists() and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
    assert single.read_reports(str(tmp_path / "records"), "1")[-1].how == "evicted"
    assert (tmp_path / "told").exists()


def test_a_url_without_dagman_on_the_host_says_what_to_install(command, tmp_path):
    python = tmp_path / "python3"
    python.write_text(f'#!/bin/sh\nexec {command[0]} -I -S "$@"\n')
    python.chmod(0o755)
    task = task_of(tmp_path, "", sandbox=True, inputs=["http://127.0.0.1:1/data"])
    words = single_command(command, tmp_path, task)
    (tmp_path / "task").write_text(single.task_text(Config(python=str(python)), task))
    subprocess.run(words, check=True)
    assert "a URL needs dagman on this host" in single.read_reports(str(tmp_path / "records"), "1")[-1].reason


LAST = {"ended", "stopped", "interrupted", "refused"}


def test_a_relay_starts_a_pool_that_the_next_relay_finds(command, tmp_path):
    def talk(messages, until):
        words = [*command, "relay", tmp_path / "pool", "run"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
            assert json.loads(relay.stdout.readline())[0] == "hello"
            relay.stdin.write(line(("configure", Config(memory_mib=100))) + messages)
            relay.stdin.flush()
            report = next(report for report in map(json.loads, relay.stdout) if report[0] in until)
            relay.communicate(line(("forget", ["1"])) if report[0] in LAST else None)
        return report

    task = task_of(
        tmp_path, "until [ -e gate ]; do sleep 0.02; done; exit 4", memory_mib=100, report_usage=True
    )
    assert talk(line(("adopt", [])) + Encoder().encode([task]), {"progress", *LAST})[0] == "progress"
    (tmp_path / "gate").touch()
    assert talk(line(("adopt", ["1"])), LAST)[2:4] == ["1", 4]
    assert not (tmp_path / "pool").exists()
