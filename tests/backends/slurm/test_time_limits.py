"""A self-checkpointing job at its time limit. Slurm's shortest is a minute, so its word for the end is forged."""

from dagman.backend import Checkpointed, HoldCode, Interrupted, Stopped
from dagman.job import Supervision

AT_TIME_LIMIT = '"$real" "$@" | sed "s/|FAILED|/|TIMEOUT|/; s/|COMPLETED|/|TIMEOUT|/"; exit'


def test_it_goes_on_only_after_a_new_checkpoint_and_keeps_its_output(driver, calls):
    calls.spoil("squeue", AT_TIME_LIMIT)
    saved, out = driver.path("saved"), driver.path("out")
    checkpoint_once = f"[ -e {saved} ] || {{ touch {saved}; echo first; exit 85; }}"
    script = f"{checkpoint_once}; echo more; {driver.gate('end')}; kill -KILL $PPID"
    fields = {"supervision": Supervision(checkpoint_exit_code=85), "output": out}
    first, second = driver.launch(script, **fields), driver.launch(script, **fields)
    driver.submit(first)
    driver.wait_for(first, Checkpointed)
    driver.open_gate("end")
    assert "goes on from its checkpoint" in driver.wait_for(first, Interrupted).reason
    second.history = {"NumJobStarts": "1"}
    driver.submit(second)
    held = driver.wait_for(second, Stopped)
    assert held.code == HoldCode.JOB_DURATION
    assert "before it had made a new checkpoint" in held.reason
    assert driver.lines("out") == ["first", "more", "more"]
