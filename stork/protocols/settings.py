"""The tables of `dagman.toml` that the protocols read. A bad one fails the transfer that needs it."""

import os
import shlex
from contextlib import suppress
from typing import Any, NamedTuple

from dagman.language.site import FILE_NAME, Site
from dagman.language.tables import no_such_setting
from stork.errors import PermanentError

S3_SETTINGS = ("endpoint_url", "profile", "region")


class WebSettings(NamedTuple):
    """The `[http]` table of `dagman.toml`."""

    ca_file: str | None
    token_files: dict[str, str]  # by host, or host:port

    @staticmethod
    def of(site: Site) -> "WebSettings":
        table = _table(site, "http")
        for name in table.keys() - set(WebSettings._fields):
            problem = no_such_setting(name, f"[http] in {FILE_NAME}", WebSettings._fields)
            raise PermanentError(f"{problem.message}. {problem.hint}")
        ca_file, token_files = table.get("ca_file"), table.get("token_files", {})
        if not isinstance(ca_file, str | None):
            raise PermanentError(f"ca_file under [http] in {FILE_NAME} must be a path in quotes")
        if not isinstance(token_files, dict) or not all(isinstance(one, str) for one in token_files.values()):
            raise PermanentError(
                f'token_files under [http] in {FILE_NAME} must be like {{ "data.example.org" = "~/token" }}'
            )
        return WebSettings(ca_file, {host.lower(): path for host, path in token_files.items()})


def s3_settings(site: Site, bucket: str) -> dict[str, str]:
    table = _table(site, "s3")
    settings = {name: value for name, value in table.items() if not isinstance(value, dict)}
    if isinstance(table.get(bucket), dict):
        settings |= table[bucket]
    for name, value in settings.items():
        if name not in S3_SETTINGS or not isinstance(value, str):
            raise PermanentError(
                f"cannot use {name} under [s3] in {FILE_NAME}. It takes {', '.join(S3_SETTINGS)}, each in quotes."
            )
    return settings


def ssh_settings(site: Site) -> tuple[str | None, list[str]]:
    """The configuration file, and the words of the user's own client."""
    table = _table(site, "ssh")
    config_file, command = table.get("config_file"), table.get("ssh_command", [])
    if config_file is not None:
        if not isinstance(config_file, str) or not os.path.exists(os.path.expanduser(config_file)):
            raise PermanentError(f"config_file under [ssh] in {FILE_NAME} names no file: {config_file!r}")
        config_file = os.path.expanduser(config_file)
    with suppress(ValueError):
        command = shlex.split(command) if isinstance(command, str) else command
    if not isinstance(command, list) or not all(isinstance(word, str) for word in command):
        raise PermanentError(f'ssh_command under [ssh] in {FILE_NAME} must be a command, such as "ssh -K"')
    return config_file, [os.path.expanduser(word) for word in command]


def fsspec_options(site: Site, scheme: str) -> dict[str, Any]:
    options = _table(site, "fsspec").get(scheme, {})
    if not isinstance(options, dict):
        raise PermanentError(f"options for {scheme} belong under [fsspec.{scheme}] in {FILE_NAME}")
    return options


def _table(site: Site, name: str) -> dict[str, Any]:
    table = site.get(name, {})
    if not isinstance(table, dict):
        raise PermanentError(f"{name} in {FILE_NAME} must be a table. Start it with the line [{name}].")
    return table
