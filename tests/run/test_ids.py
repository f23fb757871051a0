import errno
import os
import shutil
import threading

import pytest

from dagman.folder.ids import ClusterIds
from dagman.folder.layout import RunFolder


def numbers(folder, name="d.dag", count=150):
    run = RunFolder(str(folder / name))
    os.makedirs(run.path, exist_ok=True)
    ids = ClusterIds(run)
    return [ids.take() for _ in range(count)]


def test_one_user_counts_on_across_folders(tmp_path):
    taken = numbers(tmp_path / "a") + numbers(tmp_path / "b") + numbers(tmp_path / "a")
    assert taken == sorted(set(taken))
    assert taken[-1] < 2**31


@pytest.mark.parametrize("homes", [["one", "two", "one", "two"], [os.devnull] * 4])
def test_runs_in_one_folder_count_on_with_other_outer_nodes_or_none(tmp_path, monkeypatch, homes):
    taken = []
    for home, name in zip(homes, ["a.dag", "a.dag", "b.dag", "c.dag"], strict=True):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / home))
        taken += numbers(tmp_path, name)
    assert taken == sorted(set(taken))


def test_a_read_only_home_and_a_deleted_run_folder_do_not_bring_numbers_back(tmp_path, monkeypatch):
    def rename(*_):
        raise OSError(errno.EROFS, "read-only")

    taken = numbers(tmp_path, count=3)
    monkeypatch.setattr(os, "rename", rename)
    for _ in range(2):
        shutil.rmtree(tmp_path / "d.dag.run")
        taken += numbers(tmp_path, count=3)
    assert len(set(taken)) == 9


@pytest.mark.parametrize("has_home", [True, False])
def test_rivals_get_numbers_of_their_own(tmp_path, monkeypatch, has_home):
    if not has_home:
        monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    taken = numbers(tmp_path)

    def draw(number):
        taken.extend(numbers(tmp_path / str(number) if has_home else tmp_path, f"{number}.dag", 1000))

    rivals = [threading.Thread(target=draw, args=[number]) for number in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        for rival in rivals:
            step(rival)
    assert len(set(taken)) == 6150
