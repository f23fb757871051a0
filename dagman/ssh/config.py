"""What a host name means to the user's `ssh`, as `ssh -G` prints it."""

import getpass
import hashlib
import os
import pwd
import re
import socket
from collections import defaultdict
from contextlib import suppress

from dagman.common.transfer_errors import HostDown, PermanentError
from dagman.ssh.connection import Address, SshChannel

# With one of these, a connection by paramiko would take another way or check less than the user asked.
_BEYOND_PARAMIKO = {
    "addressfamily": "any",
    "bindaddress": "",
    "bindinterface": "",
    "knownhostscommand": "",
    "proxyusefdpass": "no",
    "revokedhostkeys": "",
    "setenv": "",
}


class HostConfig:
    """The settings for one host, by lower-case name."""

    def __init__(self, address: Address, printed: str) -> None:
        self._alias = address.host
        self._values: defaultdict[str, list[str]] = defaultdict(list)
        for line in printed.splitlines():
            name, _, value = line.partition(" ")
            self._values[name.lower()].append(value)
        self.host, self.user, self.port = self.get("hostname"), self.get("user"), int(self.get("port"))

    @staticmethod
    def read(address: Address, ssh: SshChannel) -> "HostConfig":
        """From a running `ssh -G`."""
        ssh.close_input()
        printed = os.fsdecode(b"".join(iter(lambda: ssh.recv(1 << 16), b"")))
        if ssh.exit_status() == 0:
            with suppress(ValueError):
                return HostConfig(address, printed)
        said = "; ".join(ssh.error_text().strip().splitlines()[-3:])
        if "resolve" in said or not said:  # CanonicalizeHostname asks the name service
            raise HostDown(f"cannot connect: {said or 'ssh -G gave no answer'}")
        raise PermanentError(f"ssh cannot use its configuration: {said}")

    @staticmethod
    def without_ssh(address: Address, config_file: str | None) -> "HostConfig":
        """OpenSSH's defaults, for a machine that lacks its client."""
        if os.path.exists(path := config_file or f"{_home()}/.ssh/config"):
            raise PermanentError(
                f"only ssh can read {path}, and it is not on PATH. Install OpenSSH's client."
            )
        lines = [
            *(f"hostname {address.host}", f"port {address.port or 22}"),
            f"user {address.user or getpass.getuser()}",
            *(f"identityfile ~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")),
            *("userknownhostsfile ~/.ssh/known_hosts", "globalknownhostsfile /etc/ssh/ssh_known_hosts"),
        ]
        return HostConfig(address, "\n".join(lines))

    def get(self, name: str) -> str:
        """Empty if it is unset or `none`."""
        value = next(iter(self._values[name]), "")
        return "" if value == "none" else value

    def paths(self, name: str) -> list[str]:
        """The files of a setting, which ssh prints on a line each, or on one line with their quotes lost."""
        paths = self._values[name]
        if name.endswith("knownhostsfile"):
            paths = [path for value in paths for path in re.split(" (?=[/~%$])", value)]
            paths += [word for path in paths if " " in path for word in path.split()]
        return [self._path(path) for path in paths if path != "none"]

    @property
    def agent_socket(self) -> str:
        named = next(iter(self._values["identityagent"]), "SSH_AUTH_SOCK")
        if variable := re.fullmatch(r"\$(\w+)|(SSH_AUTH_SOCK)", named):
            return os.environ.get(variable[1] or variable[2], "")
        return "" if named == "none" else self._path(named)

    @property
    def needs_openssh(self) -> bool:
        """A master connection counts too: it is how users get past a second factor."""
        has_master = any(map(os.path.exists, self.paths("controlpath")))
        return has_master or any(
            self.get(name) not in ("", usual) for name, usual in _BEYOND_PARAMIKO.items()
        )

    def expand(self, text: str) -> str:
        """Fill in the % tokens, which `ssh -G` leaves in commands and key files, and older releases in all."""
        local = socket.gethostname()
        connection = f"{local}{self.host}{self.port}{self.user}"
        tokens = {
            "%": "%",
            "C": hashlib.sha1(os.fsencode(connection), usedforsecurity=False).hexdigest(),
            "d": _home(),
            "h": self.host,
            "i": str(os.getuid()),
            "j": self.get("proxyjump"),
            "k": self.get("hostkeyalias") or self._alias,
            "L": local.partition(".")[0],
            "l": local,
            "n": self._alias,
            "p": str(self.port),
            "r": self.user,
        }
        return re.sub(
            "%(.)",
            lambda found: getpass.getuser() if found[1] == "u" else tokens.get(found[1], found[0]),
            text,
        )

    def _path(self, text: str) -> str:
        text = re.sub(r"\$\{(\w+)\}", lambda found: os.environ.get(found[1], found[0]), self.expand(text))
        return _home() + text[1:] if text.startswith("~/") else os.path.expanduser(text)


def _home() -> str:
    """ssh asks the password database, and not $HOME."""
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return os.path.expanduser("~")
