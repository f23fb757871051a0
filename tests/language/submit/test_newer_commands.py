"""Common files, plug-ins, GPU constraints, sizes to retry with, and the run times that sites ask for."""

import pytest


@pytest.mark.parametrize(
    "line",
    ["transfer_common_input_files = a, b", "transfer_common_input = a,b", '+CommonInputFiles = "a, b"'],
)
def test_common_files_are_inputs_too(node, line):
    transfer = node.job(f"{line}\ntransfer_input_files = b, c").transfer
    assert (transfer.sandbox, transfer.inputs, transfer.common_inputs) == (True, ("a", "b", "c"), ("a", "b"))


def test_plug_ins_travel_with_the_job(node):
    transfer = node.job("transfer_plugins = Tar, zip = un.py ; box=b.sh").transfer
    assert dict(transfer.plugins) == {"tar": "un.py", "zip": "un.py", "box": "b.sh"}
    assert transfer.inputs == ("un.py", "b.sh")
    assert "SCHEME=PROGRAM" in node.refusal("transfer_plugins = un.py").message


def test_gpu_bounds_become_the_attributes_that_condor_submit_makes(node):
    bounds = "gpus_minimum_memory = 2G\ngpus_minimum_runtime = 12.1\ngpus_minimum_capability = 5"
    assert dict(node.job(f"request_gpus = 1\nrequire_gpus = Capability>7\n{bounds}").attributes) == {
        "GPUsMinCapability": "5",
        "GPUsMinMemory": "2048",
        "GPUsMinRuntime": "12010",
        "RequireGPUs": "(Capability > 7) && GlobalMemoryMb >= GPUsMinMemory && MaxSupportedVersion >= GPUsMinRuntime",
    }


@pytest.mark.parametrize(
    ("text", "memory", "disk"),
    [
        ("request_memory = 1GB, 2GB, 4GB\nrequest_disk = 1M, 2M", (2048, 4096), (2048,)),
        ("request_disk = 1M\nretry_request_disk = RequestDisk * 4", (), (4096,)),
        ("request_disk = 1M\nretry_request_disk = 3M, 2M, 1G", (), (3072, 2**20)),
    ],
)
def test_sizes_to_retry_with(node, text, memory, disk):
    job = node.job(text)
    assert (job.policy.retry_memory_mib, job.policy.retry_disk_kib) == (memory, disk)
    assert (job.supervision.enforce_memory, job.supervision.enforce_disk) == (bool(memory), True)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("+MaxRuntime = 2 * 3600", 7200),
        ('MY.RequestRuntime = "600"', 600),
        ("+Hours = 3\n+MaxRuntime = Hours * 3600", 10800),
        ('+JobFlavour = "Tomorrow"', 86400),
        ("+JobFlavour = espresso\n+MaxRuntime = 60", 60),
        ('+JobFlavour = "forever"\n+MaxRuntime = undefined', None),
    ],
)
def test_the_run_time_that_a_site_asks_for(node, text, seconds):
    assert node.job(text).stated_seconds == seconds
    assert bool(node.warnings) == (seconds is None)
