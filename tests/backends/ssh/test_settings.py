import math
import socket
import tomllib

import pytest

from dagman._backends.ssh.settings import read_targets
from dagman.backend import Context
from dagman.common.problems import InvalidInput


def targets(text):
    site = tomllib.loads(text)
    return read_targets(Context("run", "/absent", site.get("ssh", {}), site))


def test_what_stands_in_ssh_holds_for_every_host():
    one, two = targets("""
        [ssh]
        cpus = 4
        lost_after = "30 min"
        attributes = { Site = "lab", Speed = 1 }
        [ssh.hosts.one]
        [ssh.hosts."ana@two.example.org:2222"]
        cpus = 8
        lost_after = "never"
        attributes = { Speed = 2 }
    """)
    assert (one.worker.cpus, one.lost_after, one.shared_filesystem) == (4, 1800, None)
    assert (two.worker.cpus, two.lost_after) == (8, math.inf)
    assert two.worker.attributes == {"Site": '"lab"', "Speed": "2"}


def test_the_default_config_file_need_not_exist():
    assert targets('[ssh]\nconfig_file = "~/.ssh/config"\n[ssh.hosts.a]')[0].name == "a"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no hosts"),
        ('[ssh]\nhosts = ["a"]', "[ssh.hosts.node1]"),
        ("[ssh.hosts]\na = 8", "a table for each host"),
        ("[ssh.hosts.a.example.org]", "with dots in quotes"),
        ("[ssh.hosts.a]\nshared_file_system = true", 'Did you mean "shared_filesystem"'),
        ("[ssh.hosts.a]\nuser = 'ana'", "in ~/.ssh/config"),
        ("[ssh.hosts.a]\nssh_command = 'ssh'", "belongs under [ssh]"),
        ("[ssh.hosts.a]\nshared_filesystem = 'no'", "true or false"),
        ("[ssh.hosts.a]\nlost_after = -1", '"2 hours"'),
        ("[ssh.hosts.a]\nfolder = 'work'", "full path"),
        ("[ssh]\ncpus = 0\n[ssh.hosts.a]", "cpus in [ssh] cannot be 0"),
        ("[ssh]\nconfig_file = '/absent'\n[ssh.hosts.a]", "names no file"),
        ('[ssh.hosts."a b"]', "not allowed"),
    ],
)
def test_bad_settings_say_what_to_write(text, words):
    with pytest.raises(InvalidInput) as raised:
        targets(text)
    assert words in str(raised.value)


def test_a_check_only_warns_of_a_host_that_is_down(drive, server, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (tmp_path / "config").write_text(f"Host down\nHostName 127.0.0.1\nPort {closed.getsockname()[1]}\n")
        driver = drive(server, {"down": {}}, config_file=str(tmp_path / "config"))
        (problem,) = driver.backend.check(driver.launch().job)
    assert problem.warning and problem.message.startswith("cannot use down: cannot connect")
