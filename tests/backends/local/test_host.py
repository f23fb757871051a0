"""What the worker finds out about its host."""

import os
import shutil
import subprocess

import pytest

from dagman._backends.worker.system import gpus, machine, processes


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/user/job",
            "sys/fs/cgroup/user/cpu.max": "250000 100000",
            "sys/fs/cgroup/user/job/cpu.max": "max 100000",
            "sys/fs/cgroup/user/memory.max": "max",
            "sys/fs/cgroup/user/job/memory.max": str(100 << 20),
        },
        {
            "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job\n1:name=systemd:/job",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "300000",
            "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(100 << 20),
        },
    ],
    ids=["version 2", "version 1"],
)
def test_control_groups_bound_cpus_and_memory(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert machine.usable_cpus(str(tmp_path)) == 16
    lay_out(tmp_path, files)
    assert (machine.usable_cpus(str(tmp_path)), machine.usable_memory_mib(str(tmp_path))) == (3, 100)


@pytest.mark.parametrize(
    ("visible", "found"),
    [(None, ["GPU-a", "GPU-b"]), ("", []), ("-1", []), ("NoDevFiles", []), ("1, MIG-c", ["1", "MIG-c"])],
)
def test_gpus_are_those_granted_or_else_all(tmp_path, monkeypatch, visible, found):
    lay_out(tmp_path, {"nvidia-smi": "#!/bin/sh\necho GPU-a; echo GPU-b"})
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.find_gpus() == found


@pytest.mark.parametrize("linux", [processes.LINUX, False], ids=["native", "by ps, as on macOS"])
def test_a_family_is_found_told_apart_and_killed(monkeypatch, linux):
    if not (linux or shutil.which("ps", path="/bin:/usr/bin")):
        pytest.skip("there is no ps")
    monkeypatch.setattr(processes, "LINUX", linux)
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as shell:
        child = int(shell.stdout.readline())
        family = processes.Families(processes.table()).of([shell.pid])
        assert {(process.pid, process.session) for process in family} == {
            (shell.pid, shell.pid),
            (child, shell.pid),
        }
        assert processes.identity(shell.pid)
        processes.kill_families(lambda _: [shell.pid], timeout=30)
        assert (processes.identity(shell.pid), processes.identity(child)) == (None, None)
