"""Whatever the user's own `ssh` reaches with their configuration, we reach too, and nothing else."""

import getpass
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dagman.common.transfer_errors import PermanentError, TransientError
from dagman.ssh import config as ssh_config
from dagman.ssh.by_command import Child
from dagman.ssh.connect import connection_to
from tests.backends.ssh.servers import Server, new_key, why_no_server
from tests.waiting import until


@pytest.fixture
def new_server(tmp_path):
    if reason := why_no_server():
        pytest.skip(reason)
    servers = []

    def started(*options):
        servers.append(Server(tmp_path / f"server{len(servers)}", options).start())
        return servers[-1]

    yield started
    for one in servers:
        one.stop()


@pytest.fixture
def server(new_server):
    return new_server()


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    """Runs a command on `node` under these lines of configuration, and tells who carried it."""
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)

    def carrier(*lines):
        (tmp_path / "config").write_text("\n".join(lines))
        with closing(connection_to("node", {"ssh": {"config_file": str(tmp_path / "config")}})) as login:
            login.open()
            channel = login.run("echo in")
            if channel.recv(10) != b"in\n":
                raise channel.failure()
            return "ssh" if isinstance(channel, Child) else "paramiko"

    return carrier


@pytest.fixture
def agent(tmp_path_factory, server):
    """The socket of an agent that holds the server's key, of which only the public half stays in a file."""
    address = tmp_path_factory.mktemp("a") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL) as process:
        key, environment = server.folder / "key", {**os.environ, "SSH_AUTH_SOCK": str(address)}
        until(lambda: subprocess.run(["ssh-add", "-q", key], env=environment).returncode == 0)
        key.unlink()
        yield address
        process.terminate()


def sign(authority, public_key, *options):
    subprocess.run(["ssh-keygen", "-q", "-s", authority, "-I", "test", *options, public_key], check=True)


@pytest.mark.parametrize(
    "block",
    [
        "Match final all\nForwardX11 no",
        "Match Host other\nPort 1",
        "Match originalhost node !host node\nPort 1",
        "Match exec false\nPort 1",
        "Match localuser nobody-at-all\nPort 1",
        "Host * !node\nPort 1",
        "IgnoreUnknown UseKeychain\nUseKeychain yes",
        "RemoteCommand tmux attach\nRequestTTY force\nCompression yes\nCiphers aes256-ctr",
    ],
)
def test_the_configuration_means_what_it_means_to_ssh(log_in, server, block):
    assert log_in(block, server.client_settings("node")) == "paramiko"


def test_a_mistake_in_the_configuration_is_named_with_its_line(log_in):
    with pytest.raises(PermanentError, match="line 2: Bad configuration option: prot"):
        log_in("Host node", "Prot 22")


def test_paths_may_hold_tokens_variables_and_blanks(log_in, server, tmp_path, monkeypatch):
    monkeypatch.setenv("KEYS", str(tmp_path))
    (server.folder / "key").rename(tmp_path / "key of node")
    server.known_hosts.rename(tmp_path / "my hosts")
    lines = 'IdentityFile "${KEYS}/key of %n"', f'UserKnownHostsFile /absent "{tmp_path}/my hosts"'
    assert log_in(*lines, server.client_settings("node")) == "paramiko"


@pytest.mark.parametrize("named", ["{}", "$OTHER_AGENT", "SSH_AUTH_SOCK", None])
def test_the_agent_is_the_one_that_the_configuration_names(log_in, server, agent, monkeypatch, named):
    monkeypatch.setenv("OTHER_AGENT", str(agent))
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent) if named in ("SSH_AUTH_SOCK", None) else "/absent")
    line = f"IdentityAgent {named.format(agent)}" if named else ""
    assert log_in(line, server.client_settings("node")) == "paramiko"


def test_an_agent_that_is_turned_off_is_not_asked(log_in, server, agent, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent))
    with pytest.raises(PermanentError, match="login refused"):
        log_in("IdentityAgent none", server.client_settings("node"))


def test_a_user_certificate_and_no_second_refusal(log_in, new_server, tmp_path):
    new_key(tmp_path / "authority")
    new_key(tmp_path / "own")
    sign(tmp_path / "authority", tmp_path / "own.pub", "-n", getpass.getuser())
    (tmp_path / "own-cert.pub").rename(tmp_path / "certificate")
    server = new_server(f"TrustedUserCAKeys {tmp_path}/authority.pub")
    (server.folder / "key").unlink()
    lines = (
        f"IdentityFile {tmp_path}/own\nCertificateFile {tmp_path}/certificate",
        server.client_settings("node"),
    )
    assert [log_in(*lines) for _ in range(3)] == ["ssh"] * 3
    assert server.log().count("Connection from") == 4


def test_a_host_certificate(log_in, new_server, tmp_path):
    authority = new_key(tmp_path / "authority")
    new_key(tmp_path / "host")
    sign(tmp_path / "authority", tmp_path / "host.pub", "-h", "-n", "127.0.0.1")
    server = new_server(f"HostKey {tmp_path}/host", f"HostCertificate {tmp_path}/host-cert.pub")
    server.known_hosts.write_text(f"@cert-authority * {authority}")
    assert log_in(server.client_settings("node")) == "ssh"


def test_a_server_with_no_cipher_that_paramiko_knows(log_in, new_server):
    assert log_in(new_server("Ciphers chacha20-poly1305@openssh.com").client_settings("node")) == "ssh"


def test_a_master_connection_stands_in_for_a_login_that_cannot_be_repeated(log_in, server, tmp_path_factory):
    path = tmp_path_factory.mktemp("m") / "s"
    with subprocess.Popen(["ssh", "-F", server.config_file, "-MN", "-S", path, "node"]) as master:
        try:
            until(path.exists)
            (server.folder / "key").unlink()
            assert log_in(f"ControlPath {path}", server.client_settings("node")) == "ssh"
        finally:
            master.terminate()
    assert server.logins() == 1


def test_more_logins_at_once_than_sshd_allows(new_server):
    site = {"ssh": {"config_file": str(new_server("MaxStartups 12").config_file)}}

    def printed(_):
        with closing(connection_to("node", site)) as login:
            login.open()
            return login.run("echo in").recv(10)

    with ThreadPoolExecutor(20) as threads:
        assert list(threads.map(printed, range(20))) == [b"in\n"] * 20


def test_a_chain_of_jump_hosts(log_in, server):
    assert log_in("Host node\nProxyJump a,b", server.client_settings("node a b")) == "paramiko"
    assert server.logins() == 3


def test_a_jump_host_that_refuses_the_login_is_no_outage(log_in, server):
    with pytest.raises(PermanentError, match="login refused"):
        log_in("Host node\nProxyJump stranger@a", server.client_settings("node a"))


def test_jump_hosts_that_lead_to_each_other(log_in):
    with pytest.raises(PermanentError, match="loop"):
        log_in("Host node\nHostName 127.0.0.1\nProxyJump a", "Host a\nHostName 127.0.0.2\nProxyJump node")


@pytest.mark.parametrize("how", ["marker", "list"])
def test_a_revoked_host_key_is_refused(log_in, server, how):
    line = f"RevokedHostKeys {server.folder}/host_key.pub" if how == "list" else ""
    if how == "marker":
        server.known_hosts.write_text(
            f"{server.known_hosts.read_text()}@revoked {server.known_hosts.read_text()}"
        )
    with pytest.raises(PermanentError, match="host key"):
        log_in(line, server.client_settings("node"))
    assert server.logins() == 0


def test_a_new_host_key_is_accepted_where_the_user_says_so_and_a_changed_one_is_not(log_in, server, tmp_path):
    lines = "StrictHostKeyChecking accept-new", server.client_settings("node")
    server.known_hosts.unlink()
    log_in(*lines)
    assert log_in(lines[1]) == "paramiko"
    server.known_hosts.write_text(f"[127.0.0.1]:{server.port} {new_key(tmp_path / 'other')}")
    with pytest.raises(PermanentError, match="host key"):
        log_in(*lines)


def test_a_new_hosts_name_is_hashed_where_the_user_says_so(log_in, server):
    server.known_hosts.unlink()
    log_in("StrictHostKeyChecking accept-new", "HashKnownHosts yes", server.client_settings("node"))
    assert "127.0.0.1" not in server.known_hosts.read_text()
    assert log_in(server.client_settings("node")) == "paramiko"


def test_a_server_gets_no_way_to_the_users_agent(server, agent, tmp_path, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent))
    lines = "ForwardAgent yes", f"IdentityAgent {agent}", server.client_settings("node")
    (tmp_path / "config").write_text("\n".join(lines))
    site = {"ssh": {"config_file": str(tmp_path / "config"), "ssh_command": "ssh"}}
    with closing(connection_to("node", site)) as login:
        assert login.run('echo "[$SSH_AUTH_SOCK]"').recv(100) == b"[]\n"


def test_a_look_up_that_hangs_can_be_ended(tmp_path):
    (tmp_path / "config").write_text(f'Match exec "touch {tmp_path}/begun; sleep 600"\nHost *\nPort 1\n')
    login = connection_to("127.0.0.1", {"ssh": {"config_file": str(tmp_path / "config")}})
    with ThreadPoolExecutor() as threads:
        opening = threads.submit(login.open)
        until((tmp_path / "begun").exists)
        login.close()
        assert isinstance(opening.exception(timeout=60), TransientError)


def test_without_the_ssh_program_the_default_files_serve(server, tmp_path, monkeypatch):
    (tmp_path / ".ssh").mkdir()
    shutil.copy(server.folder / "key", tmp_path / ".ssh/id_ed25519")
    shutil.copy(server.known_hosts, tmp_path / ".ssh")
    monkeypatch.setattr(ssh_config, "_home", lambda: str(tmp_path))
    monkeypatch.setenv("PATH", "/absent")
    with closing(connection_to(f"127.0.0.1:{server.port}", {})) as login:
        login.open()
        assert login.run("echo in").recv(10) == b"in\n"
    (tmp_path / ".ssh/config").touch()
    with pytest.raises(PermanentError, match="Install OpenSSH's client"):
        connection_to(f"127.0.0.1:{server.port}", {}).open()
