"""One driver for each protocol, imported on first use. `driver.py` holds what they all promise."""

from importlib import import_module
from typing import TYPE_CHECKING

from dagman.language.site import Site
from stork.errors import PermanentError
from stork.urls import Url

if TYPE_CHECKING:  # checking a request needs no driver
    from stork.protocols.driver import Driver

_DRIVERS = {
    "file": "local.LocalDriver",
    "http": "web.HttpDriver",
    "https": "web.HttpDriver",
    "webdav": "webdav.WebDavDriver",
    "webdavs": "webdav.WebDavDriver",
    "ftp": "ftp.FtpDriver",
    "ftpes": "ftp.FtpDriver",
    "ftps": "ftp.FtpDriver",
    "sftp": "sftp.SftpDriver",
    "s3": "s3.S3Driver",
}
SCHEMES = tuple(_DRIVERS)
# The plug-ins of fsspec that need more than its generic calls.
_PLUG_IN_DRIVERS = {
    "root": "xrootd.XrootdDriver",
    "osdf": "pelican.PelicanDriver",
    "pelican": "pelican.PelicanDriver",
}


def new_driver(url: Url, site: Site) -> "Driver":
    """A driver for the server of `url`. It connects when first used."""
    path = _DRIVERS.get(url.scheme) or _PLUG_IN_DRIVERS.get(url.scheme, "generic.FsspecDriver")
    module, name = ("archives.ArchiveDriver" if url.archive else path).split(".")
    driver: Driver = getattr(import_module(f"{__name__}.{module}"), name)(url, site)
    return driver


def check_scheme(url: Url, writing: bool = False) -> None:
    """Raises PermanentError if no transfer could ever use `url` here. It imports no plug-in and asks no server."""
    if url.archive:
        if writing:
            raise read_only_archive()
        check_scheme(url.archive)
    elif url.scheme not in _DRIVERS:
        from stork.protocols.plugins import check_installed

        check_installed(url.scheme)


def read_only_archive() -> PermanentError:
    return PermanentError("the members of an archive can only be read. Name a file or folder outside it.")
