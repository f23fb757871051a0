"""A job sees exactly the cards that Slurm gave it. The test bed has two make-believe ones."""

import os

import pytest

from dagman._backends.batch.slurm.replies import NODE
from dagman._backends.worker.batch import node
from dagman._backends.worker.system import gpus
from dagman.backend import HoldCode
from dagman.job import Resources

NO_CARDS = f"unset {' '.join(gpus.VARIABLES)} SLURM_JOB_GPUS SLURM_GPUS_ON_NODE; "


def seen_by_job(driver, **fields):
    assert driver.run(f"env >{driver.path('env')}", **fields).code == 0
    return dict(line.partition("=")[::2] for line in driver.lines("env"))


@pytest.mark.parametrize("options", ["--gpus=2", "--gres gpu:2", "--ntasks=1 --gpus-per-task=2"])
def test_cards_that_an_option_asked_for_are_seen(driver, options):
    seen = seen_by_job(driver, commands={"slurm_options": options})
    assert seen["CUDA_VISIBLE_DEVICES"] == seen["ROCR_VISIBLE_DEVICES"] == "0,1"


@pytest.mark.parametrize("name", ["ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"])
def test_only_slurms_own_variables_choose_the_cards(slurm, name):
    driver = slurm(setup=f"{NO_CARDS}export {name}=3")
    stale = {"CUDA_VISIBLE_DEVICES": "7", "HIP_VISIBLE_DEVICES": "7", name: "7"}
    seen = seen_by_job(driver, resources=Resources(gpus=1), environment=stale)
    assert {each: seen[each] for each in gpus.VARIABLES if each in seen} == {name: "3"}


def test_the_managers_cards_do_not_pass_for_the_jobs(slurm, monkeypatch):
    for name in gpus.VARIABLES:
        monkeypatch.setenv(name, "5")
    seen = seen_by_job(slurm())
    assert "5" not in map(seen.get, gpus.VARIABLES)


@pytest.mark.parametrize(
    ("given", "fields", "words"),
    [
        ("", {"resources": Resources(gpus=1)}, "0 of the 1 GPUs"),
        ("export CUDA_VISIBLE_DEVICES=NoDevFiles", {"resources": Resources(gpus=1)}, "0 of the 1 GPUs"),
        ("export CUDA_VISIBLE_DEVICES=0", {"commands": {"slurm_options": "-G 2"}}, "1 of the 2 GPUs"),
    ],
)
def test_a_job_with_too_few_cards_does_not_start(slurm, given, fields, words):
    driver = slurm(setup=NO_CARDS + given)
    stopped = driver.run(f"echo >{driver.path('ran')}", **fields)
    assert (stopped.code, driver.lines("ran")) == (HoldCode.CANNOT_START, [])
    assert words in stopped.reason


@pytest.mark.parametrize(
    ("shown", "named"), [("echo GPU-c; echo GPU-d", ["GPU-c", "GPU-d"]), ("exit 9", ["2", "3"])]
)
def test_containers_get_the_hosts_names_for_constrained_cards(tmp_path, monkeypatch, shown, named):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{shown}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0,1", "SLURM_JOB_GPUS": "2,3"}.items():
        monkeypatch.setenv(name, value)
    assert node.BatchNode(NODE).host_gpus() == named


def test_a_job_on_several_nodes_gets_a_temporary_folder_that_each_has(slurm):
    seen = seen_by_job(slurm(setup="export SLURM_JOB_NUM_NODES=2; unset TMPDIR"))
    assert [seen[name] for name in ("TMPDIR", "TMP", "TEMP")] == ["/tmp"] * 3
