"""The examples of the README, the tutorial and the how-to pages run, and print what the page shows.

A page's `sh` and `python` blocks run in order, in one empty folder. A `text` block is a part of what the
block before it printed. Examples that cannot run, since they name a made-up site, are indented instead.
"""

import os
import re
from pathlib import Path

import pytest

from tests.backends.htcondor.conftest import folder, pool  # noqa: F401
from tests.backends.login.conftest import new_login_node, slurm_bed  # noqa: F401
from tests.backends.ssh.conftest import new_server, server  # noqa: F401
from tests.examples import ROOT, run_shell

HOW_TO = ROOT / "docs" / "how-to"
WITH_SERVERS = ("slurm.md", "cluster-login.md", "ssh.md", "share.md", "htcondor.md")
IN_TESTS_OF_THE_API = "python.md"  # see tests/api/test_first_page.py
QUICK_SLURM = "[slurm]\npoll_interval = 0.5\n"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def play(page, where):
    said, was_compared = "", False
    for language, text in blocks(page):
        if language == "sh":
            said = run_shell(text, where)
        elif language == "python":
            (where / "flow.py").write_text(text)
            said = run_shell("python flow.py", where)
        elif language == "text":
            assert text.removesuffix("\n") in said
            was_compared = True
    assert was_compared


def set_users_settings(text):
    file = Path(os.environ["XDG_CONFIG_HOME"], "dagman", "dagman.toml")
    file.parent.mkdir(parents=True)
    file.write_text(text)


def test_every_how_to_page_opens_with_an_example_that_runs():
    openings = {page.name: page.read_text().partition("\n## ")[0] for page in HOW_TO.glob("*.md")}
    assert len(openings) > 10
    assert [name for name, text in openings.items() if not re.search("^```(sh|python)$", text, re.M)] == []


@pytest.mark.parametrize(
    "page",
    [
        ROOT / "README.md",
        ROOT / "docs" / "tutorial.md",
        *(
            page
            for page in sorted(HOW_TO.glob("*.md"))
            if page.name not in (*WITH_SERVERS, IN_TESTS_OF_THE_API)
        ),
    ],
    ids=lambda page: page.name,
)
def test_on_this_machine(page, tmp_path):
    play(page, tmp_path)


def test_on_slurm(slurm_bed, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SLURM_CONF", slurm_bed.config)
    set_users_settings(QUICK_SLURM)
    play(HOW_TO / "slurm.md", tmp_path)


def test_through_a_login(new_login_node, tmp_path):  # noqa: F811
    node = new_login_node()
    node.config_file.write_text(node.client_settings("hpc"))
    set_users_settings(node.settings() + QUICK_SLURM)
    play(HOW_TO / "cluster-login.md", tmp_path)


def test_on_ssh_hosts(server, tmp_path):  # noqa: F811
    set_users_settings(server.settings())
    play(HOW_TO / "ssh.md", tmp_path)


def test_on_lent_desktops(server, tmp_path):  # noqa: F811
    (tmp_path / "ssh_config").write_text(server.client_settings("desk*"))
    set_users_settings(f'[ssh]\nconfig_file = "{tmp_path}/ssh_config"\n')
    play(HOW_TO / "share.md", tmp_path)


def test_on_htcondor(folder):  # noqa: F811
    play(HOW_TO / "htcondor.md", folder)
