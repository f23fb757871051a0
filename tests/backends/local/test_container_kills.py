"""Kills for memory in a container's own control group, with made-up counters."""

import pytest

from dagman._backends.worker.job.container_kills import ContainerKills


@pytest.mark.parametrize(
    "counter", ["user.slice/libpod-7f3a.scope/memory.events", "memory/docker/7f3a/memory.oom_control"]
)
@pytest.mark.parametrize(
    ("on_host", "inside", "at_end", "is_hit"),
    [(5, 0, 5, False), (6, 0, 6, False), (6, 1, 6, True), (5, 0, 6, True)],
)
def test_only_its_own_kill_or_one_at_its_end_counts(tmp_path, counter, on_host, inside, at_end, is_hit):
    host, own = tmp_path / "proc/vmstat", tmp_path / "sys/fs/cgroup" / counter
    for path, count in ((host, 5), (own, 0)):
        path.parent.mkdir(parents=True)
        path.write_text(f"oom_kill {count}\n")
    kills = ContainerKills(str(tmp_path / "id"), str(tmp_path))
    (tmp_path / "id").write_text("7f3a")
    kills.look()
    host.write_text(f"oom_kill {on_host}\n")
    own.write_text(f"oom_kill {inside}\n")
    kills.look()
    own.unlink()
    host.write_text(f"oom_kill {at_end}\n")
    assert kills.may_have_hit() == is_hit
