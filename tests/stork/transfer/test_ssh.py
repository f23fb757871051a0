"""Reaching a host as the user's own `ssh` would."""

import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from dagman.common.transfer_errors import PermanentError
from dagman.ssh.connect import connection_to
from stork.protocols.sftp import driver as sftp
from stork.transfer.driver_cache import DriverCache
from stork.urls import Url
from tests.stork.transfer.copying import MIB, content, copy

BOTH_CLIENTS = pytest.mark.parametrize("client", [{}, {"ssh_command": "ssh"}], ids=["paramiko", "ssh"])


@pytest.fixture
def fetch(storage, tmp_path):
    """Download a file from `host`, with `lines` put before the test bed's ssh configuration."""
    store = storage.store("sftp")
    store.put("a", b"x")

    def fetched(host, *lines, client=None, base=None):
        base = Path(storage.bed["SSH_CONFIG_FILE"]).read_text() if base is None else base
        (tmp_path / "config").write_text("\n".join([*lines, base]))
        with DriverCache({"ssh": {"config_file": str(tmp_path / "config"), **(client or {})}}) as pool:
            return copy(pool, f"sftp://{host}{store.folder}/a", tmp_path / "a").size == 1

    return fetched


@BOTH_CLIENTS
@pytest.mark.parametrize("alias", ["store", "store-jump"])
def test_aliases_jump_hosts_and_includes(fetch, storage, client, alias):
    assert fetch(alias, client=client, base=f"Include {storage.bed['SSH_CONFIG_FILE']}")


def test_a_proxy_command(fetch, storage):
    assert fetch("store", f"ProxyCommand ssh -F {storage.bed['SSH_CONFIG_FILE']} -W %h:%p store")


@BOTH_CLIENTS
@pytest.mark.parametrize("is_known", [True, False])
def test_a_host_key_that_is_wrong_or_unknown_is_refused(fetch, storage, tmp_path, client, is_known):
    name = Path(storage.bed["SSH_KNOWN_HOSTS"]).read_text().split()[0]
    (tmp_path / "known").write_text(f"{name} {Path(storage.bed['SSH_KEY'] + '.pub').read_text()}" * is_known)
    with pytest.raises(PermanentError, match=r"(?i)host key"):
        fetch("store", f"UserKnownHostsFile {tmp_path}/known", client=client)


def test_hashed_names_and_authorities_in_known_hosts(fetch, storage, tmp_path):
    known = shutil.copy(storage.bed["SSH_KNOWN_HOSTS"], tmp_path / "known")
    subprocess.run(["ssh-keygen", "-H", "-f", known], check=True, capture_output=True)
    known.write_text(f"@cert-authority *.example.org ssh-ed25519 AAAA\n{known.read_text()}")
    assert fetch("store", f"UserKnownHostsFile {known}")


@BOTH_CLIENTS
def test_a_large_file_both_ways_with_a_checksum_from_the_far_side(pool, here, storage, client):
    storage.configure(ssh=client)
    store = storage.store("sftp", proxied=True)
    here.put("a", content(12 * MIB))
    copy(pool, here.url("a"), store.url("it's a"), verify_checksum=True)
    assert store.proxy.bytes["down"] < MIB
    copy(pool, store.url("it's a"), here.url("b"))
    assert here.get("b") == content(12 * MIB)


def test_a_write_that_the_server_refuses_is_not_dropped(pool, here, storage):
    store = storage.store("sftp")
    store.folder.chmod(0o755)
    here.put("a", b"x")
    with pytest.raises(PermanentError, match="permission denied"):
        copy(pool, here.url("a"), store.url("a"))


@BOTH_CLIENTS
def test_a_commands_end_is_learned_past_unread_output(storage, client):
    storage.configure(ssh=client)
    with closing(connection_to("store", storage.site)) as connection:
        connection.open()
        channel = connection.run("head -c 10000000 /dev/zero; echo oops >&2; exit 3")
        assert (channel.exit_status(), channel.error_text()) == (3, "oops\n")
        channel.close()


def test_a_user_name_is_no_shell_command(bare_pool, tmp_path):
    url = Url("sftp", "/a", "127.0.0.1", 1, "%24(id)")
    with pytest.raises(PermanentError, match="not allowed"):
        copy(bare_pool, url.text, tmp_path / "a")


def test_the_older_file_outlives_a_failed_rename_on_a_plain_server(storage, pool, here, monkeypatch):
    store = storage.store("sftp")
    store.put("a", b"old")
    here.put("a", b"new")
    monkeypatch.setattr(sftp, "_RENAME", b"an extension that the server lacks")
    rename = sftp.SftpDriver._rename

    def refuse_the_new_file(driver, old, new):
        if old.name.endswith((".part", ".partial")) and not driver.find(new):
            raise PermanentError("permission denied")
        rename(driver, old, new)

    with monkeypatch.context() as patch, pytest.raises(PermanentError, match="denied"):
        patch.setattr(sftp.SftpDriver, "_rename", refuse_the_new_file)
        copy(pool, here.url("a"), store.url("a"))
    assert store.get("a") == b"old"
    copy(pool, here.url("a"), store.url("a"))
    assert (store.names(), store.get("a")) == (["a"], b"new")


@pytest.mark.parametrize("alias", ["store", "store-jump"])
def test_an_upload_goes_on_through_changes_of_keys(storage, pool, here, monkeypatch, alias):
    monkeypatch.setattr("paramiko.packet.Packetizer.REKEY_BYTES", MIB)
    store, data = storage.store("sftp"), content(12 * MIB)
    here.put("a", data)
    copy(pool, here.url("a"), f"sftp://{alias}{store.folder}/a")
    assert store.get("a") == data
