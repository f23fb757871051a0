"""A real sshd of the test's own, on loopback and for the user who runs the tests."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from dagman._backends.worker.system import processes

SSHD = "/usr/sbin/sshd"


def why_no_server():
    if not os.path.exists(SSHD):
        return "OpenSSH's server is not installed"
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    return None


@cache
def can_hide_folders():
    command = "unshare --map-root-user --mount mount -t tmpfs none /mnt"
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


def new_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class Server:
    """Any name that starts with "node" leads to it, and "behind" leads to it through itself.

    `hidden` is a folder that its logins find empty. `prelude` is shell text that they run first.
    """

    def __init__(self, folder, options=(), hidden=None, prelude=""):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.bin = self.folder / "bin"  # the PATH of its logins, so they find no container runtime or GPU
        self.config_file = self.folder / "ssh_config"
        self.known_hosts = self.folder / "known_hosts"
        self._process = None
        for each in (self.home, self.bin):
            each.mkdir(parents=True)
        (self.bin / "python3").symlink_to(os.path.realpath(sys.executable))
        for program in filter(None, map(shutil.which, ("sh", "cat", "mount", "unshare"))):
            (self.bin / os.path.basename(program)).symlink_to(program)
        # While this does not listen, Linux lets sshd bind the port too, and hands it out to nobody else.
        self._port_holder = socket.socket()
        self._port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_holder.bind(("127.0.0.1", 0))
        self.port = self._port_holder.getsockname()[1]
        if sys.platform != "linux":
            self._port_holder.close()
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {new_key(self.folder / 'host_key')}")
        new_key(self.folder / "key")
        self.config_file.write_text("Host behind\nProxyJump node\n" + self.client_settings("node* behind"))
        lines = [
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {self.folder}/host_key",
            f"AuthorizedKeysFile {self.folder}/key.pub",
            f"AllowUsers {getpass.getuser()}",
            f"PermitOpen 127.0.0.1:{self.port}",
            f"SetEnv HOME={self.home} PATH={self.bin} DAGMAN_CACHE={self.folder}/cache"
            f" DAGMAN_LEND_FOLDER={self.folder} DAGMAN_ACCOUNT={self.folder}/account",
            *("AuthenticationMethods publickey", "PidFile none", "StrictModes no", "UsePAM no"),
            *("PermitUserRC no", "LogLevel VERBOSE", "Subsystem sftp internal-sftp", *options),
        ]
        command = f'{prelude}\nexec sh -c "$SSH_ORIGINAL_COMMAND"'
        if hidden:
            command = f"mount -t tmpfs none {shlex.quote(str(hidden))} || exit\n{command}"
        if hidden or prelude:
            (self.folder / "login").write_text(command)
            lines.append(
                f"ForceCommand {'unshare --map-root-user --mount ' if hidden else ''}sh {self.folder}/login"
            )
        (self.folder / "sshd_config").write_text("\n".join(lines) + "\n")

    def client_settings(self, names):
        return (
            f"Host {names}\nHostName 127.0.0.1\nPort {self.port}\nIdentityFile {self.folder}/key\n"
            f"IdentitiesOnly yes\nUserKnownHostsFile {self.known_hosts}\nStrictHostKeyChecking yes\n"
        )

    def add_program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def settings(self, **hosts):
        """Text for dagman.toml. Each host is given with its own lines."""
        tables = (f"[ssh.hosts.{name}]\n{lines}\n" for name, lines in hosts.items())
        return f'[ssh]\nconfig_file = "{self.config_file}"\n{"".join(tables)}'

    def start(self):
        log = self.folder / "log"
        listened = self.log().count("Server listening")
        self._process = subprocess.Popen([SSHD, "-D", "-f", self.folder / "sshd_config", "-E", log])
        while self.log().count("Server listening") == listened:
            assert self._process.poll() is None, self.log()
            time.sleep(0.005)
        return self

    def log(self):
        path = self.folder / "log"
        return path.read_text() if path.exists() else ""

    def logins(self):
        return self.log().count("Accepted publickey")

    def signal_connections(self, number):
        """Signal the processes of sshd that serve a connection, and none that a login started."""
        table = processes.table()
        # A child of the listener has no command line for a moment, as it starts sshd anew.
        parents = {each.pid for each in table if each.parent == self._process.pid}
        found = set(parents)
        while parents:
            parents = {each.pid for each in table if each.parent in parents and _is_sshd(each.pid)}
            found |= parents
        for pid in found:
            processes.send(pid, number)
        return found

    def drop_connections(self):
        self.signal_connections(signal.SIGKILL)

    def stop(self):
        if self._process:
            self._process.send_signal(signal.SIGSTOP)  # so that it takes no new one meanwhile
            self.drop_connections()
            self._process.kill()
            self._process.wait()
            self._process = None

    def runs(self):
        """The folders that runs have on this host."""
        hosts = self.home / ".local/state/dagman/hosts"
        return [path for path in hosts.glob("*") if not path.name.startswith("worker-")]


def _is_sshd(pid):
    with suppress(OSError):
        return b"sshd" in Path(f"/proc/{pid}/cmdline").read_bytes().partition(b" ")[0]
    return False
