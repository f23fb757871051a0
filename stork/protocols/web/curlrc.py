"""What the user's `~/.curlrc` says about reaching servers. libcurl leaves that file to the `curl` program.

Options that weaken a check (`insecure`) or would send a secret to every host (`user`, `header`) are not read.
"""

import os
import re
from typing import Any

import pycurl

from dagman.common.transfer_errors import PermanentError, reason_of

_LINE = re.compile(r"""\s*(-[A-Za-z0-9]|(?:--)?[a-z][\w.-]*)[\s=:]*(?:"((?:[^"\\]|\\.)*)"|(\S*))""")
_SHORT = {"-A": "user-agent", "-b": "cookie", "-E": "cert", "-U": "proxy-user", "-x": "proxy"}
_SHORT |= {"-4": "ipv4", "-6": "ipv6", "-p": "proxytunnel"}
_TEXTS = {
    "ciphers": pycurl.SSL_CIPHER_LIST,
    "interface": pycurl.INTERFACE,
    "noproxy": pycurl.NOPROXY,
    "preproxy": pycurl.PRE_PROXY,
    "proxy": pycurl.PROXY,
    "proxy-cacert": pycurl.PROXY_CAINFO,
    "proxy-user": pycurl.PROXYUSERPWD,
    "user-agent": pycurl.USERAGENT,
}
_LISTS = {"connect-to": pycurl.CONNECT_TO, "resolve": pycurl.RESOLVE}
_SWITCHES = {
    "ipv4": (pycurl.IPRESOLVE, pycurl.IPRESOLVE_V4),
    "ipv6": (pycurl.IPRESOLVE, pycurl.IPRESOLVE_V6),
    "proxy-anyauth": (pycurl.PROXYAUTH, pycurl.HTTPAUTH_ANY),
    "proxy-digest": (pycurl.PROXYAUTH, pycurl.HTTPAUTH_DIGEST),
    "proxy-negotiate": (pycurl.PROXYAUTH, pycurl.HTTPAUTH_NEGOTIATE),
    "proxytunnel": (pycurl.HTTPPROXYTUNNEL, 1),
}
_SOCKS = {"socks4": "socks4", "socks4a": "socks4a", "socks5": "socks5", "socks5-hostname": "socks5h"}


def read_curlrc() -> dict[str, str]:
    """The last value of each option, by its long name. A switch has an empty one."""
    return dict(_entries())


def network_options() -> dict[int, Any]:
    """libcurl's options for the proxies and routes in the file."""
    options: dict[int, Any] = {}
    for name, value in _entries():
        if name in _TEXTS:
            options[_TEXTS[name]] = os.fsencode(value)
        elif name in _LISTS:
            options.setdefault(_LISTS[name], []).append(os.fsencode(value))
        elif name in _SWITCHES:
            options.update([_SWITCHES[name]])
        elif name in _SOCKS:
            options[pycurl.PROXY] = os.fsencode(f"{_SOCKS[name]}://{value}")
    return options


def _entries() -> list[tuple[str, str]]:
    home = os.path.expanduser("~")
    config = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    for path in (f"{os.environ.get('CURL_HOME') or home}/.curlrc", f"{config}/curlrc", f"{home}/.curlrc"):
        try:
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                lines = filter(None, map(_LINE.match, file.read().splitlines()))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        except OSError as error:
            raise PermanentError(f"cannot read {path}: {reason_of(error)}") from None
        return [
            (_SHORT.get(line[1], line[1].lstrip("-")), line[3] or re.sub(r"\\(.)", r"\1", line[2] or ""))
            for line in lines
        ]
    return []
