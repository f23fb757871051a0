"""What counts as saved: a checkpoint that a job makes as it is stopped, and files outside the run's folder."""

import pytest

from dagman._backends.worker.system import disks
from dagman.backend import Checkpointed
from dagman.job import Supervision, Transfer


@pytest.mark.parametrize(
    ("on_signal", "named", "counts"),
    [
        ("echo bye; touch other.log", None, False),
        ("touch deep/state", None, True),
        ("touch deep/state", ("named",), False),
        ("touch named", ("named",), True),
    ],
)
def test_the_checkpoint_code_of_a_stopped_job_counts_only_if_it_has_saved(
    driver, tmp_path, on_signal, named, counts
):
    (folder := tmp_path / "job" / "deep").mkdir(parents=True)
    (folder / "up").symlink_to("..")
    launch = driver.launch(
        f"trap '{on_signal}; exit 85' TERM; echo >{tmp_path}/ready; {driver.gate('never')}",
        folder=str(folder.parent),
        output=str(folder / "printed"),
        supervision=Supervision(checkpoint_exit_code=85, kill_grace_seconds=600),
        transfer=Transfer(checkpoint_files=named),
    )
    driver.submit(launch)
    driver.until((tmp_path / "ready").exists)
    driver.backend.cancel([launch.tag])
    driver.last(launch)
    assert any(isinstance(event, Checkpointed) for event in driver.seen[launch.tag]) == counts


def test_the_folder_of_a_job_that_ran_elsewhere_is_synced_by_name(driver, monkeypatch):
    synced = []
    monkeypatch.setattr(disks, "sync", synced.append)
    driver.run("true", folder="/")
    driver.backend.sync_files()
    driver.backend.sync_files()
    assert ["/" in folders for folders in synced] == [True, False]
