"""Whole runs through a login."""

import json
import subprocess

import pytest

from tests.backends.slurm.test_runs import SAMPLE
from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, Player


@pytest.fixture(scope="module")
def batch(request, tmp_path_factory, new_login_node):
    scratch = tmp_path_factory.mktemp("cases")
    (scratch / "dagman.toml").write_text(new_login_node().settings() + '[slurm]\nlogin = "node"\n')
    with Batch(
        request, Player("--backend slurm", scratch / "dagman.toml", scratch=scratch), at_a_time=5
    ) as batch:
        yield batch


@each_case([CASES / f"{name}.case" for name in SAMPLE.split()[2::4]], group="login-cases")
def test_case(case, batch):
    batch.check(case)


def test_two_clusters_serve_one_dag_through_the_users_own_ssh(new_login_node, tmp_path):
    east, west = new_login_node(hidden=tmp_path), new_login_node(hidden=tmp_path)
    (tmp_path / "config").write_text(east.client_settings("east") + west.client_settings("west"))
    (tmp_path / "dagman.toml").write_text(
        f'backend = "east"\n[ssh]\nconfig_file = "{tmp_path}/config"\nssh_command = "ssh"\n'
        '[east]\ntype = "slurm"\nlogin = "east"\n[west]\ntype = "slurm"\nlogin = "west"\n'
    )
    (tmp_path / "w.dag").write_text(
        "JOB a {\nshell = echo east >a.txt\n}\n"
        "JOB b {\nshell = cat a.txt - >b.txt\ntransfer_input_files = a.txt\ndag_backend = west\n}\nPARENT a CHILD b\n"
    )
    subprocess.run(["dag", "submit", "w.dag"], cwd=tmp_path, check=True, timeout=200)
    assert (tmp_path / "b.txt").read_text() == "east\n"
    told = [
        json.loads(subprocess.check_output(["dag", "why", node, "--json"], cwd=tmp_path)) for node in "ab"
    ]
    assert [each["attempts"][0]["steps"][0]["backend"] for each in told] == ["east", "west"]
    assert east.logins() and west.logins()
    assert east.runs() == west.runs() == []


def test_check_asks_the_cluster_through_one_login(new_login_node, tmp_path):
    node = new_login_node()
    (tmp_path / "dagman.toml").write_text(f'backend = "slurm"\n{node.settings()}[slurm]\nlogin = "node"\n')
    (tmp_path / "w.dag").write_text("JOB a {\nshell = :\nrequest_cpus = 500 * $(Process)\nqueue 2\n}\n")
    said = subprocess.run(["dag", "check", "w.dag"], cwd=tmp_path, capture_output=True, text=True)
    assert "would refuse --nodes=1 --cpus-per-task=500" in said.stderr
    assert "1 error." in said.stdout
    assert not node.runs()
