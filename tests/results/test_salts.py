"""Who reads the journal, but not what a command was made of, cannot test guesses at that command."""

import re
import shutil

import pytest

from dagman.results.files.remote import RemoteFiles
from tests.results.lab import Lab

OPEN, PRIVATE = 0o644, 0o600
# By case: the files with their modes. The first is the submit file.
SECRETS = {
    "submit file": {"a.sub": ("shell = true 1234\n", PRIVATE)},
    "include": {"a.sub": ("include : pin\nshell = true $(pin)\n", OPEN), "pin": ("pin = 1234\n", PRIVATE)},
    "items": {"a.sub": ("shell = true $(pin)\nqueue pin from pins\n", OPEN), "pins": ("1234\n", PRIVATE)},
    "environment": {"a.sub": ("shell = true $ENV(PIN)\n", OPEN)},
    "program": {
        "a.sub": ("include : cat pin |\nshell = true $(pin)\n", OPEN),
        "pin": ("pin = 1234\n", PRIVATE),
    },
}


@pytest.fixture(autouse=True)
def pin(monkeypatch):
    monkeypatch.setenv("PIN", "1234")


def finished(folder, files, folder_mode=0o755, **options):
    folder.mkdir(exist_ok=True)
    folder.chmod(folder_mode)
    lab = Lab(folder)
    lab.write("d.dag", "ENV GET PIN DB_PASSWORD\nJOB a a.sub\n")
    for name, (text, mode) in files.items():
        lab.write(name, text + "queue\n" * (name == "a.sub" and "queue" not in text))
        (folder / name).chmod(mode)
    assert (lab.submit(**options), lab.code) == ("a", 0), lab.said
    return lab


def digests(lab, name="command="):
    return set(re.findall(rf"{name}(\w{{12}})", lab.read("d.dag.run/journal")))


def salts(lab):
    return {
        path.name.split(".")[1]: path.stat().st_mode & 0o007 for path in lab.folder.glob("d.dag.run/salt.*")
    }


@pytest.mark.parametrize("case", SECRETS)
def test_the_right_guess_gives_another_digest(tmp_path, case):
    lab, guess = (finished(tmp_path / name, SECRETS[case]) for name in ("lab", "guess"))
    assert digests(lab) and digests(lab).isdisjoint(digests(guess))
    assert [path.stat().st_mode & 0o777 for path in lab.folder.glob("d.dag.run/salt.*")] == [PRIVATE]
    copy = Lab(shutil.copytree(lab.folder, tmp_path / "copy"))
    for name in SECRETS[case]:
        (copy.folder / name).chmod(OPEN)
    assert (lab.reasons(), copy.reasons()) == ({}, {})


def test_commands_from_the_command_line_are_salted_in_the_digest_of_the_lines_too(tmp_path):
    files, options = {"a.sub": ("shell = true $(pin)\n", OPEN)}, {"job_commands": {"pin": "x1y2"}}
    lab, guess = (finished(tmp_path / name, files, **options) for name in ("lab", "guess"))
    for name in ("command=", '"lines":"'):
        assert digests(lab, name) and digests(lab, name).isdisjoint(digests(guess, name))
    assert lab.reasons(**options) == {}


def test_a_url_with_a_login_or_a_query_is_salted_and_a_plain_one_is_not():
    remote = RemoteFiles({})
    urls = ["ftp://ana:1234@host/a", "https://host/a?pin=1234", "https://host/a"]
    assert [remote.key(url, b"salt") == remote.key(url) for url in urls] == [False, False, True]


def test_open_files_need_no_salt(tmp_path):
    lab, other = (finished(tmp_path / name, {"a.sub": ("shell = true 1234\n", OPEN)}) for name in "ab")
    assert (salts(lab), digests(lab)) == ({}, digests(other))


@pytest.mark.parametrize(
    ("text", "mode", "audience"),
    [
        ("shell = true 1234\n", 0o640, "group"),
        ("shell = true $ENV(PIN)\n", OPEN, "group"),
        ("shell = true $ENV(DB_PASSWORD)\n", OPEN, "user"),
        ("shell = true 1234\n", PRIVATE, "user"),
    ],
)
def test_colleagues_get_the_salt_if_they_may_know_the_command(tmp_path, text, mode, audience):
    assert salts(finished(tmp_path / "lab", {"a.sub": (text, mode)}, 0o2775)) == {audience: 0}


def test_a_change_shows_through_the_salt(lab, monkeypatch):
    lab = finished(lab.folder, SECRETS["environment"])
    monkeypatch.setenv("PIN", "4321")
    assert lab.reasons() == {"a": "its command changed"}
    assert (lab.submit(), lab.submit(), len([*lab.folder.glob("d.dag.run/salt.*")])) == ("a", "", 1)


def test_without_the_salt_an_untouched_file_is_current_and_an_edited_one_is_not(lab):
    lab = finished(lab.folder, SECRETS["submit file"])
    next(lab.folder.glob("d.dag.run/salt.*")).unlink()
    (lab.folder / "a.sub").chmod(OPEN)
    assert lab.reasons() == {}
    lab.edit("a.sub", "1234", "12345")
    assert "you cannot read salt.user." in lab.reasons()["a"]


def test_without_the_salt_the_environment_is_said_to_be_unchecked(lab):
    lab = finished(lab.folder, SECRETS["environment"])
    next(lab.folder.glob("d.dag.run/salt.*")).unlink()
    assert (lab.submit(), "its command cannot be checked" in lab.said) == ("", True), lab.said
