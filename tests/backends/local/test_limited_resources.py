"""Jobs that only some of a host's cards suit, and jobs that outgrow their disk. nvidia-smi is a stand-in."""

import os

import pytest

from dagman._backends.base.cards import card_attributes
from dagman._backends.worker.system import gpus
from dagman.backend import Interrupted, Refused, Started
from dagman.job import Resources
from tests.run.project import Project

NVIDIA_SMI = """#!/bin/sh
case "$1" in
  --query-gpu=uuid) echo GPU-old; echo GPU-new ;;
  --query) echo "CUDA Version                              : 12.4" ;;
  *) echo "GPU-old, 6.1, 8192, 550.54.15, Quadro P4000"; echo "GPU-new, 8.0, 81920, 550.54.15, NVIDIA A100 80GB PCIe" ;;
esac
"""


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_a_job_waits_for_a_card_that_suits_it(two_cards, pool):
    driver = pool(cpus=4, gpus=["GPU-old", "GPU-new"])

    def launch(name, **attributes):
        script = f"echo {name} $CUDA_VISIBLE_DEVICES >>{driver.path('cards')}; {driver.gate(name)}"
        return driver.launch(script, resources=Resources(gpus=1), attributes=attributes)

    large = {"GPUsMinMemory": "16000", "RequireGPUs": "GlobalMemoryMb >= GPUsMinMemory"}
    first, second, dropped = (launch(name, **large) for name in ("first", "second", "dropped"))
    plain = launch("plain", Requirements="CUDAMaxSupportedVersion == 12040")
    hopeless = launch("hopeless", RequireGPUs="Capability >= 9")
    driver.submit(first, second, dropped, plain, hopeless)
    assert "Capability is 6.1" in driver.wait_for(hopeless, Refused).reason
    driver.wait_for(plain, Started)
    driver.backend.cancel([dropped.tag])
    driver.wait_for(dropped, Interrupted)
    for name in ("plain", "first", "second"):
        driver.open_gate(name)
    assert [driver.last(each).code for each in (first, second, plain)] == [0, 0, 0]
    assert sorted(driver.lines("cards")) == ["first GPU-new", "plain GPU-old", "second GPU-new"]


def test_a_number_names_a_card_only_where_all_are_alike(two_cards):
    old, new = gpus.describe_gpus()
    assert card_attributes(["1"], [old, new]) == {}
    assert card_attributes(["1"], [new, {**new, "Id": "GPU-twin"}])["GPUs_Capability"] == "8.0"


def test_a_job_that_outgrows_its_disk_runs_again_with_more(tmp_path):
    project = Project(tmp_path)
    script = f"""#!/bin/sh
        asked=$(sed -n 's/^RequestDisk = //p' "$_CONDOR_JOB_AD")
        echo $asked >>{tmp_path}/ledger
        head -c 2000000 /dev/urandom >"$_CONDOR_SCRATCH_DIR/large"
        while [ $asked -lt 2000 ]; do sleep 0.1; done
    """
    project.write("grow.sh", script).chmod(0o755)
    project.write("d.dag", "JOB A {\nexecutable = grow.sh\nrequest_disk = 1MB\nretry_request_disk = 4MB\n}\n")
    project.submit()
    assert list(project.ran) == ["1024", "4096"]
