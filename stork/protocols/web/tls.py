"""The authorities that we trust and the certificate that we show, from wherever users name them."""

import os
import re
import ssl
from typing import Any, NamedTuple

import pycurl

from dagman.common.site import Site
from dagman.common.transfer_errors import PermanentError, reason_of
from stork.protocols.settings import WebSettings
from stork.protocols.web.curlrc import read_curlrc

# For a Python that was built elsewhere, and whose OpenSSL looks where this machine has nothing.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


class TlsSettings(NamedTuple):
    ca_files: list[str]  # the system's among them
    ca_folders: list[str]
    cert: str | None
    key: str | None  # None if the certificate's file holds it
    key_password: str | None


def tls_settings(site: Site, ca_file: str | None = None) -> TlsSettings:
    """`ca_file` is a further file or folder of authorities."""
    settings, curlrc, variable = WebSettings.of(site), read_curlrc(), os.environ.get
    system = ssl.get_default_verify_paths()  # by SSL_CERT_FILE and SSL_CERT_DIR too
    bundle = system.cafile or next(filter(os.path.exists, _SYSTEM_BUNDLES), None)
    # A variable that an old shell left behind, or that another machine set, may name nothing.
    ambient = [bundle, system.capath, variable("CURL_CA_BUNDLE"), variable("X509_CERT_DIR")]
    ambient += [
        curlrc.get("cacert"),
        *curlrc.get("capath", "").split(":"),
        *variable("SSL_CERT_DIR", "").split(":"),
    ]
    paths = [path for path in ambient if path and os.path.exists(path)]
    paths += [os.path.expanduser(path) for path in (settings.ca_file, ca_file) if path]
    paths = list(dict.fromkeys(map(os.path.realpath, paths)))
    folders = list(filter(os.path.isdir, paths))
    return TlsSettings([path for path in paths if path not in folders], folders, *_identity(settings, curlrc))


def tls_options(site: Site, ca_file: str | None = None) -> dict[int, Any]:
    """The same, as libcurl's options."""
    tls = tls_settings(site, ca_file)
    texts = {
        pycurl.CAPATH: ":".join(tls.ca_folders),
        pycurl.SSLCERT: tls.cert,
        pycurl.SSLKEY: tls.key,
        pycurl.SSLCERTTYPE: "P12" if (tls.cert or "").lower().endswith((".p12", ".pfx")) else None,
    }
    options: dict[int, Any] = {name: os.fsencode(text) for name, text in texts.items() if text}
    options[pycurl.KEYPASSWD] = os.fsencode(tls.key_password or "")  # without one, OpenSSL asks the terminal
    if tls.ca_files:
        authorities = b"\n".join(map(_certificates_in, tls.ca_files))
        options |= {pycurl.CAINFO_BLOB: authorities, pycurl.PROXY_CAINFO_BLOB: authorities}
    return options


def _identity(settings: WebSettings, curlrc: dict[str, str]) -> tuple[str | None, str | None, str | None]:
    if settings.cert_file:
        key = settings.key_file and os.path.expanduser(settings.key_file)
        return os.path.expanduser(settings.cert_file), key, curlrc.get("pass")
    if curlrc.get("cert"):
        path, *password = re.split(r"(?<!\\):", curlrc["cert"], maxsplit=1)
        return path.replace("\\:", ":"), curlrc.get("key"), password[0] if password else curlrc.get("pass")
    if os.path.isfile(proxy := os.environ.get("X509_USER_PROXY", "")):
        return proxy, None, None
    cert, key = os.environ.get("X509_USER_CERT", ""), os.environ.get("X509_USER_KEY", "")
    # A grid user's own key is usually locked, and must not stand in the way of servers that want none.
    if os.path.isfile(cert) and os.access(key, os.R_OK) and b"ENCRYPTED" not in _certificates_in(key):
        return cert, key, None
    return None, None, None


def _certificates_in(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise PermanentError(f"cannot use the certificates in {path}: {reason_of(error)}") from None
