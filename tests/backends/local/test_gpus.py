"""Which cards a host has, and which a job sees. No card is needed: the drivers and nvidia-smi are stand-ins."""

import os

import pytest

from dagman._backends.worker.job import program
from dagman._backends.worker.protocol import Shape
from dagman._backends.worker.system import gpus


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in (*gpus.VARIABLES, "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)


def seen(allotment, **own):
    environment = program.environment_of(Shape("job", "/", own), "/scratch", allotment)
    return {name.partition("_")[0]: environment[name] for name in gpus.VARIABLES if name in environment}


@pytest.mark.parametrize(
    ("files", "maker"),
    [
        (["dev/nvidiactl", "dev/kfd"], gpus.NVIDIA),
        (["dev/kfd"], gpus.AMD),
        (["dev/dri/renderD128", "sys/class/drm/renderD128/device/vendor"], gpus.INTEL),
    ],
)
def test_the_driver_tells_the_maker_though_every_variable_is_set(tmp_path, monkeypatch, files, maker):
    for name in gpus.VARIABLES:
        monkeypatch.setenv(name, "0")
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("0x8086\n")
    assert gpus.maker(str(tmp_path)) == maker


@pytest.mark.parametrize(
    ("maker", "variables", "cards"),
    [
        (gpus.NVIDIA, {}, ["GPU-a", "GPU-b"]),
        (gpus.NVIDIA, {"CUDA_VISIBLE_DEVICES": ""}, []),
        (gpus.NVIDIA, {"CUDA_VISIBLE_DEVICES": "1"}, ["1"]),
        (gpus.NVIDIA, {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_ID": "7"}, ["GPU-b"]),
        (gpus.AMD, {"ROCR_VISIBLE_DEVICES": "2,3"}, ["2", "3"]),
        (gpus.AMD, {"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}, ["3"]),
        (gpus.AMD, {"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"}, ["2", "3"]),
        (gpus.AMD, {"HIP_VISIBLE_DEVICES": "1"}, ["1"]),
        (gpus.INTEL, {"ZE_AFFINITY_MASK": "0.1,1"}, ["0.1", "1"]),
    ],
)
def test_the_cards_are_those_that_the_pool_may_see(tmp_path, monkeypatch, maker, variables, cards):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(gpus, "maker", lambda: maker)
    for name, value in {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}.items():
        monkeypatch.setenv(name, value)
    assert gpus.find_gpus() == cards


@pytest.mark.parametrize(
    ("maker", "with_cards", "without"),
    [
        (gpus.NVIDIA, {"CUDA": "2,3"}, {"CUDA": ""}),
        (gpus.AMD, {"ROCR": "2,3", "CUDA": "0,1"}, {"ROCR": "", "CUDA": ""}),
        (gpus.INTEL, {"ZE": "2,3", "CUDA": "2,3"}, {"ZE": "9999", "CUDA": ""}),
    ],
)
def test_a_job_sees_exactly_its_cards(monkeypatch, maker, with_cards, without):
    monkeypatch.setattr(gpus, "maker", lambda: maker)
    assert seen(program.HostShare(["2", "3"]), HIP_VISIBLE_DEVICES="7") == with_cards
    assert seen(program.HostShare()) == without
    assert seen(program.HostShare(), HIP_VISIBLE_DEVICES="7") == {"HIP": "7"}


def test_a_batch_systems_variables_reach_the_job_as_they_are():
    given = program.HostShare(["5"], {"ROCR_VISIBLE_DEVICES": "0"})
    assert seen(given, CUDA_VISIBLE_DEVICES="7") == {"ROCR": "0"}
