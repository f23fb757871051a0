"""Passing a client's credentials and settings to a scheduler that started earlier, elsewhere, or after a reboot.

What decides where data goes is kept with each request, as tables of `dagman.toml`. Keys and agents are read
from the environment by the libraries, so a scheduler has one set of them: the newest that it was given.
"""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

from dagman.common.setting_places import overlay
from dagman.common.site import Site

_CREDENTIALS = {
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_CA_BUNDLE", "AWS_CONFIG_FILE"),
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_EC2_METADATA_DISABLED", "BEARER_TOKEN_FILE", "KRB5CCNAME", "NETRC"),
    *("SSH_AUTH_SOCK", "SSL_CERT_DIR", "SSL_CERT_FILE"),
    *("SSH_ASKPASS", "SSH_ASKPASS_REQUIRE", "GOOGLE_APPLICATION_CREDENTIALS", "XrdSecPROTOCOL"),
    *(f"AZURE_STORAGE_{name}" for name in ("ACCOUNT_KEY", "ACCOUNT_NAME", "CONNECTION_STRING", "SAS_TOKEN")),
    *("BEARER_TOKEN", "CURL_CA_BUNDLE", "CURL_HOME"),
    *("X509_CERT_DIR", "X509_USER_CERT", "X509_USER_KEY", "X509_USER_PROXY"),
    *("AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"),
    *("AWS_USE_DUALSTACK_ENDPOINT", "AWS_USE_FIPS_ENDPOINT"),
    *(
        spell(f"{kind}_proxy")
        for kind in ("all", "ftp", "ftps", "http", "https", "no")
        for spell in (str.lower, str.upper)
    ),
}
# Each with its setting under [s3]. Of two, the later counts.
_S3_VARIABLES = {
    "AWS_ENDPOINT_URL": "endpoint_url",
    "AWS_ENDPOINT_URL_S3": "endpoint_url",
    "AWS_DEFAULT_REGION": "region",
    "AWS_REGION": "region",
    "AWS_PROFILE": "profile",
}
_PATHS = {"ssh": ["config_file"], "http": ["ca_file", "cert_file", "key_file", "token_files"]}


def credentials() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name in _CREDENTIALS}


def adopt(given: Mapping[str, str]) -> None:
    """Lay credentials over this process's own."""
    if "AWS_ACCESS_KEY_ID" in given and "AWS_SESSION_TOKEN" not in given:
        os.environ.pop("AWS_SESSION_TOKEN", None)  # it belongs to the old key
    os.environ.update({name: value for name, value in given.items() if os.environ.get(name) != value})


def scheduler_environment() -> dict[str, str]:
    """Without what belongs to this client's requests alone."""
    return {name: value for name, value in os.environ.items() if name not in _S3_VARIABLES}


def tables_of(site: Mapping[str, Any], folder: str) -> Site:
    """The settings for a request's protocols, in a form that means the same in any process."""
    tables = {name: table for name, table in site.items() if name != "stork"}
    for name, keys in _PATHS.items():
        if isinstance(table := tables.get(name), dict):
            tables[name] = table | {key: _absolute(table[key], folder) for key in keys if key in table}
    s3 = {key: os.environ[name] for name, key in _S3_VARIABLES.items() if os.environ.get(name)}
    if "AWS_ACCESS_KEY_ID" in os.environ:
        s3.pop("profile", None)  # these keys beat the variable, but would not beat the setting
    # Equal tables share connections, and none that was opened with other keys should be used.
    logins = hashlib.sha256(ascii(credentials()).encode()).hexdigest()[:8]
    return overlay({"s3": s3}, tables) | {"logins": logins}


def _absolute(value: object, folder: str) -> object:
    """What is no path is left for its protocol to refuse."""
    if isinstance(value, dict):
        return {key: _absolute(one, folder) for key, one in value.items()}
    return os.path.join(folder, os.path.expanduser(value)) if isinstance(value, str) else value
