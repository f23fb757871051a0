"""One driver for each protocol, imported on first use. `driver.py` holds what they all promise."""

from importlib import import_module
from typing import TYPE_CHECKING

from dagman.common.site import Site
from dagman.common.transfer_errors import PermanentError
from stork.urls import Url

if TYPE_CHECKING:  # checking a request needs no driver
    from stork.protocols.driver import ProtocolDriver

_DRIVERS = {
    "file": "local.LocalDriver",
    "http": "web.driver.HttpDriver",
    "https": "web.driver.HttpDriver",
    "webdav": "web.webdav.WebDavDriver",
    "webdavs": "web.webdav.WebDavDriver",
    "ftp": "ftp.driver.FtpDriver",
    "ftpes": "ftp.driver.FtpDriver",
    "ftps": "ftp.driver.FtpDriver",
    "sftp": "sftp.driver.SftpDriver",
    "s3": "s3.driver.S3Driver",
}
SCHEMES = tuple(_DRIVERS)
# The plug-ins of fsspec that need more than its generic calls.
_PLUG_IN_DRIVERS = {
    "root": "plugins.xrootd.XrootdDriver",
    "osdf": "plugins.pelican.PelicanDriver",
    "pelican": "plugins.pelican.PelicanDriver",
}


def new_driver(url: Url, site: Site) -> "ProtocolDriver":
    """A driver for the server of `url`. It connects when first used."""
    path = _DRIVERS.get(url.scheme) or _PLUG_IN_DRIVERS.get(url.scheme, "plugins.generic.FsspecDriver")
    module, name = ("archives.driver.ArchiveDriver" if url.archive else path).rsplit(".", 1)
    driver: ProtocolDriver = getattr(import_module(f"{__name__}.{module}"), name)(url, site)
    return driver


def check_scheme(url: Url, writing: bool = False) -> None:
    """Raises PermanentError if no transfer could ever use `url` here. It imports no plug-in and asks no server."""
    if url.archive:
        if writing:
            raise read_only_archive()
        check_scheme(url.archive)
    elif url.scheme not in _DRIVERS:
        from stork.protocols.plugins.packages import check_installed

        check_installed(url.scheme, SCHEMES)


def read_only_archive() -> PermanentError:
    return PermanentError("the members of an archive can only be read. Name a file or folder outside it.")
