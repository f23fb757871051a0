"""Conditions, as the borrower's settings and the owners' files state them."""

import math
import os
import time
from unittest.mock import MagicMock

import pytest

from dagman._backends.ssh import owner
from dagman._backends.ssh.settings import read_targets
from dagman._backends.worker.lending import loan, owner_files
from dagman._backends.worker.lending.conditions import Conditions, is_within, with_owners
from dagman._backends.worker.lending.owner_files import OwnerFiles
from dagman._backends.worker.protocol import Config
from dagman.backend import Context
from dagman.common.problems import InvalidInput

TEXT = 'keyboard_idle = "15 min"  # a comment\nother_load = 0.5\nhours = "19:00-07:00, Sat"\n'
VALUES = {"keyboard_idle": 900, "other_load": 0.5, "hours": ["19:00-07:00, Sat"]}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(owner_files.FOLDER_VARIABLE, str(tmp_path))


def targets(**table):
    return read_targets(Context("run", "", table, {}))


@pytest.mark.parametrize(
    ("moment", "is_inside"),
    [("Mon 18:59", False), ("Mon 19:00", True), ("Tue 00:00", True), ("Tue 06:59", True), ("Tue 07:00", False),
     ("Tue 12:30", True), ("Sat 10:00", True), ("Sun 10:00", False)],
)  # fmt: skip
def test_hours_cross_midnight_and_take_whole_days(moment, is_inside):
    assert is_within("19:00-07:00, 12-13, saturday", time.strptime(moment, "%a %H:%M")) == is_inside


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"[lend]\n\n{TEXT.upper().replace('SAT', 'Sat')}".encode(),
        b"lend = { keyboard_idle = '15 min', other_load=0.5, hours = \"19:00-07:00, Sat\" }",
        TEXT.replace("_", "-").replace(' "', " \u201c").replace('"', "\u201d").encode(),
    ],
    ids=["plain", "windows", "wide", "table", "pasted", "mailed"],
)
def test_an_owners_file_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "dagman-lend-ana.toml").write_bytes(data)
    assert [(file.values, file.fault) for file in OwnerFiles().read()] == [(VALUES, "")]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", " states no condition"),
        ("\nkeyboard = 5", ':2: there is no setting "keyboard"'),
        ('keyboard_idle = "15 moons"', ":1: keyboard_idle must be a time"),
        ('keyboard_idle = "15 min', ":1: a line must look like"),
        ("other_load = 0,5", ":1: a line must look like"),
        ("other_load = nan", ":1: other_load must be"),
        ('hours = "0-24, 19:00-25:00"', ":1: hours must be"),
        ("closed = yes", ":1: closed must be true or false"),
        ("closed = true\nclosed = false", ":2: closed is given twice"),
    ],
)
def test_a_file_that_cannot_be_understood_says_where(tmp_path, text, fault):
    (path := tmp_path / "lend.toml").write_text(text)
    (file,) = OwnerFiles().read()
    assert file.fault.startswith(f"{path}{fault}")


def test_a_pipe_is_a_fault_and_no_wait_and_an_administrator_can_name_the_owners(tmp_path):
    files = OwnerFiles()
    assert not files.read()
    os.mkfifo(tmp_path / "dagman-lend-x.toml")
    assert "no plain file" in files.read()[0].fault
    (tmp_path / "lend.toml").write_text('owners = ["ana", "bo"]')
    assert [file.values for file in files.read()] == [{"owners": ["ana", "bo"]}]
    with pytest.raises(InvalidInput, match="no owner"):
        owner.state_conditions({}, close=True, reset=False)


def test_owners_beat_the_borrower_and_the_strictest_of_them_counts():
    owners = [
        {"keyboard_idle": 60, "hours": ["Sat"]},
        {"keyboard_idle": 30, "hours": ["1-2"], "vacate_after": 5},
    ]
    assert with_owners(VALUES, owners) == Conditions(60, 0.5, ["Sat", "1-2"], 5)


@pytest.mark.parametrize(
    ("lend", "is_guest", "seconds"), [({}, True, 600), ({}, False, 86400), (None, True, 86400)]
)
def test_a_borrower_cannot_stay_on_by_a_long_grace_period(monkeypatch, lend, is_guest, seconds):
    monkeypatch.setattr(loan.priority, "lower", lambda _: None)
    monkeypatch.setattr(loan.watcher, "start", lambda *_: (1, 0, 0))
    lent = loan.Loan(MagicMock(config=Config(lend=lend, is_guest=is_guest)))
    lent.configure()
    assert [lent.grace_allowed(10), lent.grace_allowed(86400)] == [10, seconds]


def test_the_owners_command_changes_only_what_it_is_told(tmp_path):
    owner.state_conditions({"keyboard_idle": "15m", "hours": "19:00-07:00, Sat"}, close=True, reset=False)
    owner.state_conditions({"other_load": "0.5"}, close=None, reset=False)
    (file,) = OwnerFiles().read()
    assert file.values == {**VALUES, "closed": True} and os.stat(file.path).st_mode & 0o777 == 0o644
    with pytest.raises(InvalidInput, match='--hours cannot be "nights"'):
        owner.state_conditions({"hours": "nights"}, close=False, reset=False)
    owner.state_conditions({}, close=None, reset=True)
    assert not os.listdir(tmp_path)


def test_a_hosts_conditions_add_to_those_of_all_hosts():
    hosts = {"a": {}, "b": {"lend": {"vacate_after": "never"}}, "c": {"lend": False}}
    assert [target.worker.lend for target in targets(lend={"other_load": 1}, hosts=hosts)] == [
        {"other_load": 1},
        {"other_load": 1, "vacate_after": math.inf},
        None,
    ]


@pytest.mark.parametrize(
    ("table", "words"),
    [({"lend": {"hour": "1-2"}}, 'no setting "hour"'), ({"lend": {"other_load": True}}, "other_load in lend"),
     ({"lend": "yes"}, "lend in"), ({"sleep": "true"}, "without `wake`")],
)  # fmt: skip
def test_a_bad_setting_is_named(table, words):
    with pytest.raises(InvalidInput, match=words):
        targets(hosts={"a": table})
