"""The smaller stored formats still open. `formats/README.md` lists all samples."""

import os
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from dagman._backends.batch.spool import Spool
from dagman._backends.batch.submit_host import HostFacts
from dagman._backends.htcondor.folder import CondorFolder
from dagman._backends.htcondor.log import Code
from dagman._backends.worker.files.claims import Claim
from dagman._backends.worker.lending import owner_files
from dagman.backend import Context, Ended, Started
from dagman.common.lease import Holder
from dagman.common.problems import InvalidInput
from dagman.folder import lock
from dagman.folder.ids import ClusterIds
from dagman.folder.layout import RunFolder
from dagman.journal import history_entry
from dagman.journal.finding import ELSEWHERE, find_run
from dagman.run.outputs.places import Places
from dagman.views.history import read_history
from stork.protocols.driver import Info
from stork.state import lease
from stork.transfer.driver_cache import End
from stork.transfer.uploads import Uploads
from stork.urls import Url
from tests.examples import ROOT
from tests.results.lab import Lab

FORMATS = ROOT / "tests" / "formats"
URL = "https://example.org/results/a.csv"


def copied(sample, folder):
    return shutil.copytree(FORMATS / sample, folder, dirs_exist_ok=True, copy_function=shutil.copy)


def stored_run(sample, folder, name="d"):
    (copied(sample, folder) / "run").rename(folder / f"{name}.dag.run")
    return Lab(folder)


def test_salted_results_are_current_until_a_secret_changes(tmp_path):
    lab = stored_run("salt-1", tmp_path)
    for name in ("own.sub", "team.sub"):
        lab.edit(name, "queue", "# so that it is expanded\nqueue")
    assert lab.reasons() == {}
    lab.edit("team.sub", "5678", "5679")
    assert lab.reasons() == {"team": "its command changed"}
    next(tmp_path.glob("d.dag.run/salt.user.*")).write_bytes(bytes(16))
    assert lab.reasons().keys() == {"own", "team"}


def test_cluster_numbers_go_on_from_a_stored_counter(tmp_path):
    stored_run("salt-1", tmp_path)
    assert ClusterIds(RunFolder(str(tmp_path / "d.dag"))).take() == 87841101


def test_the_results_of_a_python_run_are_current_and_their_values_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_run("python-run-2", tmp_path, "sample").folder)
    Path("files").rename("sample.files")
    run = runpy.run_path("script.py")["run"]
    assert (run["copy"], run["Length"], run["shout"]) == ("words\n", 6, {"text": "WORDS\n"})
    # Another Python changes every function.
    assert run.reasons.keys() == ({"refuse"} if sys.version_info[:2] == (3, 11) else {"refuse", "shout"})


def test_a_job_goes_on_from_the_checkpoint_in_its_runs_folder(tmp_path):
    lab = stored_run("folder-checkpoint-1", tmp_path)
    lab.submit()
    assert (lab.code, lab.read("out")) == (0, "dagman-5ce8dccaaa06-87841102.0.1\n"), lab.said


@pytest.mark.parametrize("records", ["records-1", "records-2"])
def test_batch_jobs_that_ended_without_a_manager_are_found(tmp_path, records):
    host = SimpleNamespace(
        facts=HostFacts(str(copied("batch-spool-1", tmp_path)), 0, "root", "python3", {}),
        call=lambda function, *arguments, repeatable: function(*arguments),
    )
    spool = Spool(Context(records, str(tmp_path), {}, {}), host, b"")
    (batch,) = spool.found(SimpleNamespace(first_index=0))
    assert batch.owner == spool.owner_on(SimpleNamespace(name="test"))
    found = spool.read(dict.fromkeys(batch.tags.values(), ("result", "started")))
    good, bad = (found[batch.tags[index]] for index in (0, 1))
    assert [type(event) for event in (*good.start_and_result, *good.latest)] == [Started, Ended, Started]
    assert (good.start_and_result[1].code, bad.start_and_result[1].code) == (0, 3)


def test_htcondor_jobs_that_ended_without_a_manager_are_found(tmp_path):
    folder = CondorFolder(str(copied("htcondor-1", tmp_path)), "ce8764a4e214")
    folder.adopt({"2.0.1", "3.0.1"})
    (log,) = folder.logs
    ends = [event for event in log.read() if event["EventTypeNumber"] == Code.TERMINATED]
    assert [(event["Proc"], event["ReturnValue"]) for event in ends] == [(0, 0), (1, 3)]


def test_the_host_of_stored_htcondor_jobs_is_known(monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename="login2"))
    with pytest.raises(InvalidInput, match="went to the schedd of vm"):
        CondorFolder(str(FORMATS / "htcondor-1"), "ce8764a4e214").check_origin(None)


def test_kept_files_and_leftovers_are_found_where_they_were_put(tmp_path):
    files, places = copied("kept-files-1", tmp_path / "d.files"), Places(RunFolder(str(tmp_path / "d.dag")))
    (kept,) = files.glob("kept/*/results")
    assert places.is_kept(str(shutil.copytree(kept, tmp_path / "results") / "edited.txt"))
    assert os.listdir(places.backups("inner/get")) == ["old.txt"]
    places.discard_leftovers("inner/a")
    assert not os.listdir(files / "failed")


def test_a_claim_and_the_mark_of_an_upload_hold():
    assert Claim(str(FORMATS / "claims-1"), URL).first_holder() == "7.0.1"
    uploads = Uploads(str(FORMATS / "uploads-1"), End(Url.parse(URL), None))
    there = Info(12, 1798714144.0, '"5f3a"')
    assert uploads.is_noted(there) and not uploads.is_noted(there._replace(size=13))


def test_holders_on_other_hosts_are_known_by_their_leases(tmp_path, monkeypatch):
    monkeypatch.setattr(Holder, "is_on_this_host", False)
    for module in (lock, lease):
        monkeypatch.setattr(module, "SILENCE_SECONDS", 1e6)
    run = RunFolder(str(tmp_path / "d.dag"))
    os.mkdir(run.path)
    for version, pid in ((1, 15785), (2, 16792)):
        shutil.copy(FORMATS / f"leases-1/run-{version}", f"{run.path}/lock.{version}")
        assert lock.holder_of(run).pid == pid
    shutil.copy(FORMATS / "leases-1/stork-2", tmp_path / "1")
    assert lease.holder(str(tmp_path)).host == "vm"


def test_a_runs_entry_is_taken_into_the_history():
    copied("history-entry-1", history_entry.entry_folder())
    (row,) = read_history("run", [], 0, print)
    assert (row["run_id"], row["state"], row["done"], row["starts"]) == ("0731bc358ce8", "succeeded", 2, 2)


def test_a_run_that_was_submitted_from_here_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FORMATS / "elsewhere-1/dagman-runs", ELSEWHERE)
    Lab(tmp_path).write("inner/d.dag.run/journal")
    assert find_run(None).dag_file == os.path.abspath("inner/d.dag")


def test_an_owners_conditions_are_read():
    assert owner_files.read_file(str(FORMATS / "lend-1/dagman-lend-ana.toml")).values == {
        "keyboard_idle": 900,
        "other_load": 0.5,
        "hours": ["19:00-07:00, Sat, Sun"],
        "vacate_after": float("inf"),
        "closed": True,
    }
