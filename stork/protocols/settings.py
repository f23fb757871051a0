"""The tables of `dagman.toml` that the protocols read. A bad one fails the transfer that needs it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dagman.common.setting_places import only
from dagman.common.site import FILE_NAME, Site
from dagman.common.tables import SWITCH, Readers, failing_the_transfer, read_table, required, table_in
from dagman.common.transfer_errors import PermanentError


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


_PATH = (lambda value: required(value, isinstance(value, str) and "\0" not in value), "a path in quotes")
_TEXT = (lambda value: required(value, _is_text(value)), "a text in quotes")
_HOSTS = (
    lambda value: required(value, isinstance(value, list) and all(map(_is_host, value))),
    'a list such as ["data.example.org", "other.example.org:2880"]',
)
_HTTP_READERS: Readers = {
    "ca_file": _PATH,
    "cert_file": _PATH,
    "key_file": _PATH,
    "token_files": (
        lambda value: required(
            value,
            isinstance(value, dict) and all(map(_is_host, value)) and all(map(_is_text, value.values())),
        ),
        'a table such as { "data.example.org" = "~/token" }',
    ),
    "token_hosts": _HOSTS,
    "html_hosts": _HOSTS,
}
_S3_READERS: Readers = {
    "endpoint_url": _TEXT,
    "profile": _TEXT,
    "region": _TEXT,
    "anonymous": SWITCH,
    "requester_pays": SWITCH,
    "acl": _TEXT,
    "storage_class": _TEXT,
    "server_side_encryption": _TEXT,
    "sse_kms_key_id": _TEXT,
    "sse_customer_key_file": (
        lambda value: required(value, _is_text(value) and value.startswith(("/", "~"))),
        "a path in quotes that begins with / or ~",
    ),
    "max_upload_parts": (
        lambda value: required(value, type(value) is int and 0 < value <= 10_000),
        "a number from 1 to 10000",
    ),
}
S3_SETTINGS = tuple(_S3_READERS)


class WebSettings(NamedTuple):
    """The `[http]` table of `dagman.toml`. A host is in lower case, and may have a `:port`."""

    ca_file: str | None
    cert_file: str | None
    key_file: str | None
    token_files: dict[str, str]  # by host
    token_hosts: list[str]  # which get the environment's token
    html_hosts: list[str]  # whose web pages are taken for data under any name

    @staticmethod
    @failing_the_transfer()
    def of(site: Site) -> "WebSettings":
        table = read_table(table_in(site, "http"), f"[http] in {FILE_NAME}", _HTTP_READERS)
        return WebSettings(
            table.get("ca_file"),
            table.get("cert_file"),
            table.get("key_file"),
            {host.lower(): path for host, path in table.get("token_files", {}).items()},
            [host.lower() for host in table.get("token_hosts", [])],
            [host.lower() for host in table.get("html_hosts", [])],
        )


def check_tables(site: Mapping[str, Any]) -> None:
    """Raise InvalidInput for a mistake under `[http]`, `[s3]` or `[fsspec]`, before any transfer needs them."""
    read_table(table_in(site, "http"), f"[http] in {FILE_NAME}", _HTTP_READERS)
    s3 = table_in(site, "s3")
    read_table(_without_tables(s3), f"[s3] in {FILE_NAME}", _S3_READERS)
    for bucket, table in s3.items():
        if isinstance(table, dict):
            read_table(table, f"[s3.{bucket}] in {FILE_NAME}", _S3_READERS)
    schemes = table_in(site, "fsspec")
    is_table = (lambda value: required(value, isinstance(value, dict)), "a table, as in [fsspec.gs]")
    read_table(schemes, f"[fsspec] in {FILE_NAME}", dict.fromkeys(schemes, is_table))


@failing_the_transfer()
def s3_settings(site: Site, bucket: str) -> dict[str, Any]:
    table = table_in(site, "s3")
    settings = read_table(_without_tables(table), f"[s3] in {FILE_NAME}", _S3_READERS)
    if isinstance(table.get(bucket), dict):
        settings |= read_table(table[bucket], f"[s3.{bucket}] in {FILE_NAME}", _S3_READERS)
    return settings


@failing_the_transfer()
def fsspec_options(site: Site, scheme: str) -> dict[str, Any]:
    options = table_in(site, "fsspec").get(scheme, {})
    if not isinstance(options, dict):
        raise PermanentError(f"options for {scheme} belong under [fsspec.{scheme}] in {FILE_NAME}")
    return options


def _without_tables(table: Mapping[str, Any]) -> dict[str, Any]:
    return only(table, lambda name: not isinstance(table[name], dict))


def _is_host(value: object) -> bool:
    return isinstance(value, str) and "/" not in value
