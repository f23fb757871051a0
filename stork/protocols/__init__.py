"""One driver for each protocol, imported on first use. `driver.py` holds what they all promise."""

from importlib import import_module

from dagman.language.site import Site
from stork.protocols.driver import Driver
from stork.urls import Url

_DRIVERS = {
    "file": "local.LocalDriver",
    "http": "web.HttpDriver",
    "https": "web.HttpDriver",
    "webdav": "webdav.WebDavDriver",
    "webdavs": "webdav.WebDavDriver",
    "ftp": "ftp.FtpDriver",
    "sftp": "sftp.SftpDriver",
    "s3": "s3.S3Driver",
}
SCHEMES = tuple(_DRIVERS)


def new_driver(url: Url, site: Site) -> Driver:
    """A driver for the server of `url`. It connects when first used."""
    module, name = _DRIVERS.get(url.scheme, "generic.FsspecDriver").split(".")
    driver: Driver = getattr(import_module(f"{__name__}.{module}"), name)(url, site)
    return driver
