"""Whole runs of `dag submit`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.backends.slurm.clusters import Cluster
from tests.backends.ssh import kills
from tests.waiting import until

EXAMPLES = Path(__file__).parents[3] / "examples" / "dags"


def dag(folder, *words):
    return subprocess.run(["dag", *words], cwd=folder, capture_output=True, text=True)


def await_status(folder, words):
    until(
        lambda: "cannot reach node" in (folder / "w.dag.run/journal").read_text()
    )  # which costs less to ask
    until(lambda: words in " ".join(dag(folder, "status").stdout.split()))


def example(name, folder, server):
    """A copy of it, for a user whose own settings lead to this server."""
    own = Path(os.environ["XDG_CONFIG_HOME"], "dagman", "dagman.toml")
    own.parent.mkdir(parents=True)
    own.write_text(server.settings())
    return shutil.copytree(EXAMPLES / name, folder / name)


def places_in(folder):
    """The backend on which each node was launched."""
    (journal,) = folder.glob("*.run/journal")
    records = [json.loads(line) for line in journal.read_text().splitlines()]
    nodes = {str(each["cluster"]): each["node"] for each in records if each["e"] == "Submitted"}
    launches = (each for each in records if each["e"] == "Launched")
    return {nodes[each["tag"].split(".")[0]]: each.get("backend", "local") for each in launches}


def test_the_ssh_example(server, tmp_path):
    folder = example("ssh", tmp_path, server)
    for command in ("check", "submit"):
        result = dag(folder, command, "primes.dag")
        assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
    assert (folder / "total.txt").read_text() == "78498\n"
    assert (folder / "counts/a.txt").read_text().startswith("22044 counted on node")


def test_one_dag_on_the_local_pool_slurm_an_unshared_host_and_stork(unshared, monkeypatch):
    cluster = Cluster()
    if not cluster.is_running():
        pytest.skip("the Slurm test bed is not running: tests/testbed/slurm start")
    monkeypatch.setenv("SLURM_CONF", cluster.config)
    folder = example("mixed", unshared[1], unshared[0])
    result = dag(folder, "submit", "mixed.dag")
    assert result.returncode == 0, result.stderr
    stars = (folder / "results/ranking.txt").read_text().split()[1::2]
    assert stars == ["Sirius", "Canopus", "Arcturus", "Vega", "Rigel", "Altair", "Deneb", "Polaris"]
    expected = {"fetch": "stork", "split": "local", "sort_a": "slurm", "sort_b": "slurm", "merge": "ssh"}
    assert places_in(folder) == {**expected, "publish": "stork"}


def test_a_container_that_no_host_can_run_is_refused_before_the_run(server, tmp_path):
    (tmp_path / "dagman.toml").write_text(server.settings(node=""))
    jobs = "JOB a {\nshell = touch ran\n}\nJOB b {\nshell = true\ndocker_image = debian\n}\n"
    (tmp_path / "w.dag").write_text(f"{jobs}PARENT a CHILD b\n")
    result = dag(tmp_path, "submit", "--backend", "ssh", "w.dag")
    assert result.returncode == 1 and "on node, the image docker://debian needs Apptainer" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_status_shows_an_unknown_job_after_the_manager_was_killed(new_server, tmp_path):
    server = new_server()
    (tmp_path / "dagman.toml").write_text(f'backend = "ssh"\n{server.settings(node="")}')
    (tmp_path / "w.dag").write_text("JOB a {\nshell = echo >>ran; until [ -e go ]; do sleep 0.05; done\n}\n")
    with subprocess.Popen(["dag", "submit", "w.dag"], cwd=tmp_path) as first:
        until((tmp_path / "ran").exists)
        first.kill()
    server.stop()
    with subprocess.Popen(["dag", "submit", "w.dag"], cwd=tmp_path) as second:
        try:
            await_status(tmp_path, "unknown until node answers")
        finally:
            (tmp_path / "go").touch()
            server.start()
    assert (second.returncode, (tmp_path / "ran").read_text()) == (0, "\n")


def test_a_stop_waits_for_a_host_that_is_gone_until_the_user_gives_it_up(new_server, tmp_path):
    server, settings = new_server(), tmp_path / "dagman.toml"
    settings.write_text(f'backend = "ssh"\n{server.settings(node="")}')
    (tmp_path / "w.dag").write_text("JOB a {\nshell = echo >>ran; until [ -e go ]; do sleep 0.05; done\n}\n")
    with subprocess.Popen(["dag", "submit", "w.dag"], cwd=tmp_path) as manager:
        try:
            until((tmp_path / "ran").exists)
            server.stop()
            stop = subprocess.Popen(["dag", "stop"], cwd=tmp_path)
            await_status(tmp_path, "set lost_after = 1")
            assert manager.poll() is None
            settings.write_text(f'backend = "ssh"\n{server.settings(node="lost_after = 1")}')
            dag(tmp_path, "release")
            assert (manager.wait(60) != 0, stop.wait(60)) == (True, 0)
        finally:
            (tmp_path / "go").touch()
            manager.kill()


def test_killing_the_manager_repeats_no_job_and_loses_no_file(unshared, tmp_path):
    server, hidden = unshared
    (hidden / "kills").mkdir()
    assert kills.campaign(server, hidden / "kills", tmp_path / "ledger", kills=3, length=4) > 0
