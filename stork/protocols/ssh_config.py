"""OpenSSH's configuration and known hosts, where paramiko's own readers stop short."""

import base64
import glob
import hmac
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import paramiko

from stork.errors import PermanentError
from stork.protocols.driver import reason_of
from stork.protocols.ssh import Address

Config = dict[str, Any]

_SYSTEM_CONFIG = "/etc/ssh/ssh_config"
_MAX_INCLUDE_DEPTH = 16
_LINE = re.compile(r"\s*(\w+)(?:\s*=\s*|\s+)(.*?)\s*")


def look_up(address: Address, config_file: str | None) -> Config:
    """The settings for a host, by lower-case name. As with `ssh -F`, a named file is the only one read."""
    user_folder = os.path.expanduser("~/.ssh")
    files = [(config_file, user_folder)] if config_file else []
    files = files or [(f"{user_folder}/config", user_folder), (_SYSTEM_CONFIG, "/etc/ssh")]
    lines = [f"{name} {value}" for name, value in (("User", address.user), ("Port", address.port)) if value]
    try:
        for path, folder in files:
            lines += ["Host *", *_lines(path, folder, address.host, 0)]
        config = _settle(lines, address.host)
        config["port"] = int(config.get("port", 22))
    except (paramiko.SSHException, ValueError, OSError) as error:
        raise PermanentError(
            f"cannot use the ssh configuration {files[0][0]}: {reason_of(error)}. "
            'Mend it, or set ssh_command = "ssh" under [ssh] in dagman.toml.'
        ) from None
    return config


def _settle(lines: list[str], host: str) -> Config:
    return dict(paramiko.SSHConfig.from_text("\n".join(lines)).lookup(host))


def _lines(path: str, folder: str, host: str, depth: int) -> Iterator[str]:
    """A file's lines, with each Include that applies to `host` put in its place."""
    if depth > _MAX_INCLUDE_DEPTH:
        raise ValueError(f"Include is nested more than {_MAX_INCLUDE_DEPTH} deep")
    block = "Host *"
    for line in _read(path):
        found = _LINE.fullmatch(line)
        keyword = found[1].lower() if found else ""
        if found and keyword == "include":
            if "applies" in _settle([block, "applies yes"], host):
                for pattern in shlex.split(found[2], comments=True):
                    for included in sorted(glob.glob(os.path.join(folder, os.path.expanduser(pattern)))):
                        yield from _lines(included, folder, host, depth + 1)
                        yield block
        else:
            if keyword not in ("proxycommand", "match"):
                line = re.sub(r"\s+#.*", "", line)
            block = line if keyword in ("host", "match") else block
            yield line


def _read(path: str) -> list[str]:
    with suppress(FileNotFoundError), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        return file.read().splitlines()
    return []


class KnownHost:
    """What the known_hosts files say of one host."""

    def __init__(self, config: Config) -> None:
        host, port = config["hostname"].lower(), config["port"]
        self._name: str = config.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}")
        self._accept_new = config.get("stricthostkeychecking", "").lower() in ("accept-new", "no", "off")
        own = config.get("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2")
        shared = config.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
        paths = [own] if os.path.exists(own) else own.split()  # paramiko has dropped the quotes
        self._files = [os.path.expanduser(path) for path in (*paths, *shared.split())]
        self._keys: dict[str, list[tuple[str, str]]] = {"": [], "@revoked": [], "@cert-authority": []}
        for path in self._files:
            for words in map(str.split, _read(path)):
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
            raise PermanentError(
                f"{about} is not the one in {self._files[0]}. If its administrator confirms the change, "
                f"remove the old one: ssh-keygen -R {shlex.quote(self._name)}"
            )
        if self._keys["@cert-authority"]:
            raise PermanentError(f'{about} is signed. Set ssh_command = "ssh" under [ssh] in dagman.toml.')
        if not self._accept_new:
            raise PermanentError(f"{about} is not in {self._files[0]}. Log in once with ssh to accept it.")
        with suppress(OSError), open(self._files[0], "a", encoding="utf-8") as file:
            file.write(f"\n{self._name} {' '.join(offered)}\n")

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
