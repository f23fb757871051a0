"""Finding the account, and reading what other users have put there."""

import json
import os
import random
from pathlib import Path

import pytest

from dagman._backends.worker.account import folder, overview
from dagman._backends.worker.account.doubt import DOUBT_SECONDS, UnusedClaims
from dagman._backends.worker.account.entry import body_of, entry_of, with_header, without_header
from dagman._backends.worker.account.fair_share import FairShare
from dagman._backends.worker.account.folder import AccountFolder, EntryFiles, find_place
from tests.backends.account.entries import NOW, job, member, want

SAMPLE = Path(__file__).parents[2] / "formats" / "account-1" / "0a1b2c3d-dagman-0123456789ab-01234567.entry"
ENTRY = member(
    "a", jobs=[job(2, cards=("GPU-a",))], wants=[want(gpus=1, cards=("GPU-b",))], limits={"7": 3}
).entry


def test_the_sample_of_version_1_opens():
    entry = entry_of(without_header(SAMPLE.stem, SAMPLE.read_bytes())[0])
    assert (entry.claim, entry.wants[0].cards, entry.bounds.cpu_mask) == ((2, 0, ("GPU-a",)), ("GPU-b",), 15)


def test_a_labs_folder_comes_first_and_one_that_is_not_safe_never(tmp_path, monkeypatch):
    lab, first, second = tmp_path / "lab", tmp_path / "first", tmp_path / "second"
    monkeypatch.delenv("DAGMAN_ACCOUNT")
    monkeypatch.setattr(folder, "LAB_FOLDERS", [str(lab)])
    monkeypatch.setattr(folder, "OWN_FOLDERS", [str(first), str(second)])
    assert find_place() == (str(first), False)
    first.chmod(0o777)
    lab.symlink_to(first)
    assert find_place() == (str(second), False)
    lab.unlink()
    lab.mkdir()
    monkeypatch.setattr(overview, "LAB_FOLDERS", [str(lab)])
    lab.chmod(0o755)
    assert overview.overview()["unusable_lab"] == str(lab)
    lab.chmod(0o1777)
    assert find_place() == (str(lab), True)


def test_only_whole_entries_of_this_boot_are_read_and_no_other_file_is_touched(tmp_path):
    account = AccountFolder(find_place())
    files, top = EntryFiles(account, "dagman-a"), Path(account.place.path)
    files.write(ENTRY, NOW)
    real = top / f"{files.name}.entry"

    def planted(name, ending=".entry"):
        return top / f"{account.prefix}{name}{ending}"

    planted("garbage").write_bytes(random.Random(1).randbytes(999))
    planted("copy").write_bytes(real.read_bytes())
    planted("link").symlink_to(real)
    planted("folder").mkdir()
    os.mkfifo(planted("pipe"))
    (top / "00000000-elsewhere.entry").write_bytes(with_header("00000000-elsewhere", body_of(ENTRY), NOW))
    with open(planted("huge"), "wb") as huge:
        huge.truncate(1 << 40)
    assert [(each.name, each.entry) for each in account.read()] == [(files.name, ENTRY)]

    (tmp_path / "precious").write_text("kept")
    planted("link", ".wake").symlink_to(tmp_path / "precious")
    os.link(tmp_path / "precious", planted("copy", ".wake"))
    for name in ("link", "copy"):
        assert account.is_listening(account.prefix + name, os.getuid(), wake=True) is None
    assert (tmp_path / "precious").read_text() == "kept"

    assert account.is_listening(files.name, os.getuid())
    files.close(keep_entry=True)
    assert account.is_listening(files.name, os.getuid()) is False
    planted("huge").unlink()


def test_no_value_in_an_entry_breaks_the_reckoning():
    odd = [
        None,
        True,
        -1,
        0,
        10**20,
        1e308,
        float("nan"),
        "",
        "\x1b[2J\ud800",
        [],
        [[]],
        {},
        {"a": []},
        "a-1",
    ]
    chance, read = random.Random(1), 0
    for _ in range(1500):
        fields = place = json.loads(body_of(ENTRY))
        key = chance.choice(list(fields))
        while place[key] and isinstance(place[key], list) and chance.random() < 0.8:
            place, key = place[key], chance.randrange(len(place[key]))
        place[key] = chance.choice(odd)
        try:
            entry = entry_of(json.dumps(fields).encode())
        except ValueError:
            continue
        read += 1
        own = member("own", uid=2, wants=[want()])
        fair = FairShare([member("a")._replace(entry=entry), own], NOW)
        assert fair.turn_of(own).room.cpus <= 4
        assert {each.name for each in fair.served()} <= {"a", "own"}
        assert f"{entry.run_name}{entry.run_id}".isprintable()
    assert read > 100
    for body in (b"[" * 100_000, b'{"pid":' + b"9" * 500_000 + b"}"):
        with pytest.raises(ValueError):
            entry_of(body)


@pytest.mark.parametrize("stranger", [0, 1], ids=["own", "another user's"])
@pytest.mark.parametrize(("load", "own_cpus", "cpus"), [(0.1, 0, 0), (1.0, 0, 3), (0.1, 1, 3)])
def test_a_claim_is_set_aside_in_the_end_if_it_starves_a_run_on_an_idle_machine(
    monkeypatch, stranger, load, own_cpus, cpus
):
    monkeypatch.setattr(os, "getloadavg", lambda: (load, load, load))
    sleeping = job(3, cards=("GPU-a",))
    holder, claims = member("holder", uid=os.getuid() + stranger, jobs=[sleeping]), UnusedClaims()
    for now in (NOW, NOW + DOUBT_SECONDS - 1):
        assert claims.set_aside([holder], now, own_cpus, is_waiting=True) == [holder]
    (counted,) = claims.set_aside([holder], NOW + DOUBT_SECONDS, own_cpus, is_waiting=True)
    assert (counted.entry.claim.cpus, list(counted.entry.claim.cards)) == (cpus, ["GPU-a"])
