"""Opening an SSH connection as the user's own `ssh` would, for SFTP and for running commands.

    connection = connection_to("login.example.org", site)
    connection.open()
    channel = connection.run("python3 -")
    channel.sendall(b"print(1)"); channel.close_input()
    channel.recv(4096), channel.exit_status(), channel.error_text()
    connection.close()

`open` and `run` raise PermanentError (a refused login, a wrong or unknown host key, bad settings), HostDown
or TransientError. A channel's calls block without limit and raise OSError or EOFError on a lost connection;
`SshConnection.close`, from any thread, ends them. Keep-alive messages notice a host that has vanished.

`ssh -G` says what the host name means (`config.py`), and paramiko connects (`by_paramiko.py`). What
paramiko cannot do is left to `ssh` itself (`by_command.py`).
"""

import os
import re
import shlex
from contextlib import suppress

from dagman.common.setting_places import only
from dagman.common.site import FILE_NAME, Site
from dagman.common.tables import Readers, failing_the_transfer, read_table, table_in
from dagman.common.transfer_errors import PermanentError
from dagman.ssh.connection import Address, SshConnection


def connection_to(address: Address | str, site: Site, password: str | None = None) -> SshConnection:
    """A connection that is yet to be opened: by `ssh_command` if `[ssh]` has one, and else by paramiko."""
    address = Address.parse(address) if isinstance(address, str) else address
    # Both reach a shell through %h and %r in a ProxyCommand.
    is_safe_host = re.fullmatch(r"\w[\w.:%-]*|::[\w:.]+", address.host)
    is_safe_user = not re.search(r"^-|[\0-\x20'\"`$;&|<>(){}*?]", address.user or "")
    if not (is_safe_host and is_safe_user):
        raise PermanentError("the SSH host or user name holds characters that are not allowed there")
    config_file, command = _settings(site)
    if command:
        from dagman.ssh.by_command import CommandConnection

        return CommandConnection(address, [*command, *(["-F", config_file] if config_file else [])])
    from dagman.ssh.by_paramiko import ParamikoConnection

    return ParamikoConnection(address, config_file, password)


@failing_the_transfer()
def _settings(site: Site) -> tuple[str | None, list[str]]:
    """The configuration file, and the words of the user's own client. The SSH backend checks the other keys."""
    table = only(table_in(site, "ssh"), lambda key: key in _READERS)
    values = read_table(table, f"[ssh] in {FILE_NAME}", _READERS)
    return values.get("config_file"), values.get("ssh_command", [])


def _config_file(value: object) -> str:
    if not isinstance(value, str) or not os.path.exists(os.path.expanduser(value)):
        raise ValueError(f"names no file: {value!r}")
    return os.path.expanduser(value)


def _command(words: object) -> list[str]:
    with suppress(ValueError):
        words = shlex.split(words) if isinstance(words, str) else words
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise ValueError('must be a command, such as "ssh -K"')
    return [os.path.expanduser(word) for word in words]


_READERS: Readers = {"config_file": (_config_file, ""), "ssh_command": (_command, "")}
