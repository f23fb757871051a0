"""Whether the known_hosts files vouch for a host key. paramiko's reader fails on markers and patterns."""

import base64
import hmac
import os
import shlex
from contextlib import suppress
from fnmatch import fnmatchcase

import paramiko

from dagman.common.transfer_errors import PermanentError
from dagman.ssh.config import HostConfig


class KnownHost:
    """What the known_hosts files say of one host."""

    def __init__(self, config: HostConfig) -> None:
        host, port = config.host.lower(), config.port
        self._name = config.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}")
        self._accept_new = config.get("stricthostkeychecking") in ("accept-new", "false", "no")
        self._hides_names = config.get("hashknownhosts") == "yes"
        self._own_files = config.paths("userknownhostsfile")
        self._keys: dict[str, list[tuple[str, str]]] = {"": [], "@revoked": [], "@cert-authority": []}
        for path in (*self._own_files, *config.paths("globalknownhostsfile")):
            with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                for words in map(str.split, file):
                    marker = words.pop(0) if words and words[0] in self._keys else ""
                    if len(words) >= 3 and self._is_named_by(words[0]):
                        self._keys[marker].append((words[1], words[2]))

    def is_on_file(self, key_type: str) -> bool:
        return any(known == ("ssh-rsa" if "rsa" in key_type else key_type) for known, _ in self._keys[""])

    def check(self, key: paramiko.PKey) -> None:
        offered = (key.get_name(), key.get_base64())
        about = f"the host key of {self._name}, {key.fingerprint},"
        if offered in self._keys["@revoked"]:
            raise PermanentError(f"{about} is revoked. Tell the host's administrator.")
        if offered in self._keys[""]:
            return
        if self._keys[""]:
            file_option = f" -f {shlex.quote(self._own_files[0])}" if self._own_files else ""
            raise PermanentError(
                f"{about} is not the one on file. If its administrator confirms the change, remove the old "
                f"one and log in once with ssh: ssh-keygen -R {shlex.quote(self._name)}{file_option}"
            )
        if self._keys["@cert-authority"]:
            raise PermanentError(f"{about} has a certificate, which only ssh can check. Log in with a key.")
        if not self._accept_new:
            raise PermanentError(f"{about} is not known. Log in once with ssh to accept it.")
        name = paramiko.HostKeys.hash_host(self._name) if self._hides_names else self._name
        with suppress(OSError, IndexError):
            os.makedirs(os.path.dirname(self._own_files[0]), 0o700, exist_ok=True)
            with open(self._own_files[0], "a", encoding="utf-8") as file:
                file.write(f"\n{name} {' '.join(offered)}\n")

    def _is_named_by(self, names: str) -> bool:
        if names.startswith("|1|"):
            with suppress(ValueError):
                salt, digest = map(base64.b64decode, names[3:].split("|"))
                return hmac.digest(salt, self._name.encode(), "sha1") == digest
        verdicts = [
            not pattern.startswith("!")
            for pattern in names.lower().split(",")
            if fnmatchcase(self._name.lower(), pattern.removeprefix("!").replace("[", "[[]"))
        ]
        return bool(verdicts) and all(verdicts)
