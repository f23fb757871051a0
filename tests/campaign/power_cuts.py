"""Cut the power at random moments, and compare each run with one that nobody disturbed. Needs root.

python -m tests.campaign.power_cuts --cuts 200
python -m tests.campaign.power_cuts --cuts 50 --backend slurm --pause 8 --size 12
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dagman.engine.state.dag import MAX_LOSSES
from tests.campaign.disk import Disk, write_back
from tests.campaign.kills import await_takeover
from tests.campaign.workflow import FLAGS, ledger_of, results_in, starts_in, write_workflow
from tests.waiting import until

ANNOUNCEMENT = "The machine lost power"
_RUN_SECONDS = 900
_SETTINGS = "[slurm]\npoll_interval = 0.5\nfile_wait = 1\n"


class Plan(NamedTuple):
    cuts: int
    seed: int = 1
    backend: str = "local"
    pause: float = 1.5  # the longest that a manager lives once it has taken over
    size: int = 30


def campaign(plan: Plan, top: Path) -> Counter:
    """Raises AssertionError at the first round that breaks a promise, and leaves its image."""
    totals = Counter()
    # On the local pool, cuts that cost no work have proved little.
    while (left := plan.cuts - totals["cuts"]) > 0 or (plan.backend == "local" and not totals["repeated"]):
        seed = plan.seed * 10_000 + totals["rounds"]
        disk = Disk(top / str(seed))
        try:
            totals += _round(plan, disk, seed, min(left if left > 0 else plan.cuts, MAX_LOSSES - 1))
        finally:
            disk.unmount()
        shutil.rmtree(top / str(seed))
    return totals


def _round(plan: Plan, disk: Disk, seed: int, most_cuts: int) -> Counter:
    top, chance = disk.folder.parent, random.Random(seed)
    calm, folder = top / "calm", disk.folder / "work"
    for each in (calm, folder):
        write_workflow(each, seed, plan.size)
    (folder / "dagman.toml").write_text(_SETTINGS)
    for witness in ("ledger", "transfers.log"):  # they must remember what the disk forgets
        (folder / witness).symlink_to(top / witness)
    disk.sync()
    expected_code = _submit(calm, "local", top / "said-calm").wait()

    totals, may_repeat, must_announce = Counter(rounds=1), Counter(), False
    while True:
        managers_before, said = _count(folder, "ManagerStarted"), top / f"said-{totals['cuts']}"
        local_starts_before = _local_starts(folder, plan.backend)
        manager = _submit(folder, plan.backend, said)
        if totals["cuts"] < most_cuts:
            await_takeover(manager, folder, managers_before)
            if must_announce:
                _await_announcement(manager, said)
            time.sleep(chance.uniform(0, plan.pause))
        else:
            manager.wait(_RUN_SECONDS)
        disk.freeze_processes()
        assert ANNOUNCEMENT in said.read_text() or not must_announce, said
        if manager.poll() is not None or _count(folder, "RunReported"):
            break
        known = _records(folder)
        if chance.random() < 0.6:
            write_back(*(folder / "w.dag.run").glob("journal"), *(folder / "w.dag.run").glob("local/*.jsonl"))
        disk.cut_power()
        manager.wait()
        totals["cuts"] += 1
        totals["empty outputs"] += sum(not path.stat().st_size for path in (folder / "out").iterdir())
        may_repeat += _unsynced_local_steps(known, _records(folder))
        has_run_here = _local_starts(folder, plan.backend) > local_starts_before
        must_announce = has_run_here and not _has_closed(_records(folder))

    disk.cut_power()  # a run that has ended is on the disk
    manager.wait()
    code = subprocess.run(["dag", "wait"], cwd=folder, capture_output=True).returncode
    assert code == expected_code, top
    assert results_in(folder) == results_in(calm), top
    assert not starts_in(calm) - starts_in(folder), top
    repeated = starts_in(folder) - starts_in(calm)
    del repeated["all", "transfers"]  # Stork may log a request again, and copies a file whole or not at all
    may_repeat += _lost_elsewhere(_records(folder))
    assert not repeated - may_repeat, (top, repeated - may_repeat)
    return totals + Counter(repeated=repeated.total(), steps=starts_in(folder).total())


def _submit(folder: Path, backend: str, said: Path) -> subprocess.Popen:
    command = ["dag", "submit", "--cpus", "8", "--backend", backend, *FLAGS, "w.dag"]
    environment = os.environ | {"XDG_STATE_HOME": str(folder / "state"), "PYTHONUNBUFFERED": "1"}
    with open(said, "w") as file:
        return subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )


def _await_announcement(manager: subprocess.Popen, said: Path) -> None:
    until(lambda: manager.poll() is not None or ANNOUNCEMENT in said.read_text())


def _records(folder: Path) -> list[dict]:
    """The journal's whole records, each with the offset of its end."""
    records, offset = [], 0
    with suppress(FileNotFoundError), open(folder / "w.dag.run" / "journal", "rb") as journal:
        for line in journal:
            offset += len(line)
            with suppress(ValueError):
                records.append(json.loads(line) | {"end": offset})
    return records


def _count(folder: Path, kind: str) -> int:
    return sum(record["e"] == kind for record in _records(folder))


def _launches(records: list[dict]) -> dict[str, tuple[str, tuple[str, str]]]:
    """By tag: the backend, and the node and part as the ledger has them."""
    nodes, launches = {}, {}
    for record in records:
        if record["e"] == "Submitted":
            nodes[str(record["cluster"])] = record["node"]
        elif record["e"] == "Launched":
            launches[record["tag"]] = (
                record.get("backend", "local"),
                (nodes[record["tag"].split(".")[0]], "job"),
            )
        elif record["e"] == "ScriptLaunched":
            launches[record["tag"]] = "local", (record["node"], record["kind"])
    return launches


def _unsynced_local_steps(before_cut: list[dict], after_cut: list[dict]) -> Counter:
    """Those that the announcement is about: they ran here, and had not ended by the last sync."""
    synced = max((record["length"] for record in after_cut if record["e"] == "FilesSynced"), default=0)
    ends = (record for record in before_cut if record["e"] in ("Ended", "Interrupted"))
    safe = {record["tag"] for record in ends if record["end"] <= synced}
    return Counter(
        step for tag, (where, step) in _launches(before_cut).items() if where == "local" and tag not in safe
    )


def _lost_elsewhere(records: list[dict]) -> Counter:
    """Those that the run has said it repeats. A packed job counts as evicted when its allocation is lost."""
    launches = _launches(records)
    lost = [launches[each["tag"]] for each in records if each.get("how") in ("lost", "evicted")]
    return Counter(step for where, step in lost if where != "local")


def _local_starts(folder: Path, backend: str) -> int:
    parts = [part for event, _, part, *_ in ledger_of(folder) if event == "start"]
    return sum(backend == "local" or part != "job" for part in parts)


def _has_closed(records: list[dict]) -> bool:
    root = next(record["dag"] for record in records if record["e"] == "DagOpened")
    return any(record["e"] == "DagClosed" and record["dag"] == root for record in records)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cuts", type=int, required=True)
    for name, default in Plan._field_defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    top = Path(tempfile.mkdtemp(prefix="power-cuts-"))
    totals = campaign(Plan(**vars(parser.parse_args())), top)
    top.rmdir()
    print("Every promise held:", ", ".join(f"{count} {what}" for what, count in totals.items()))


if __name__ == "__main__":
    main()
