"""WebDAV: a web server that can also describe its files and folders."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from stork.errors import NotFound, TransientError
from stork.protocols.driver import FOLDER, Info, seconds_of
from stork.protocols.http_wire import Response
from stork.protocols.web import HttpDriver, as_folder, resolve
from stork.urls import Url

_FACTS = "<resourcetype/><getcontentlength/><getlastmodified/>"
_SPACE = "<quota-available-bytes/>"


class WebDavDriver(HttpDriver):
    def stat(self, url: Url) -> Info:
        return _info(self._describe_one(url, _FACTS))

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        response, base = self._describe(as_folder(folder), _FACTS, depth=1)
        for element in response.elements("response"):
            url = resolve(base, element.findtext("{DAV:}href", "").strip())
            if url and url.path.rstrip("/") != base.path.rstrip("/"):
                yield url.name, _info(element)

    def free_space(self, folder: Url) -> int | None:
        described = self._describe_one(as_folder(self.missing_folders(folder)[0]), _SPACE)
        return _number(described, "quota-available-bytes")

    def _describe_one(self, url: Url, properties: str) -> Element:
        described = self._describe(url, properties, depth=0)[0].document().find("{DAV:}response")
        if described is None or " 404 " in described.findtext("{DAV:}status", ""):
            raise NotFound
        return described

    def _describe(self, url: Url, properties: str, depth: int) -> tuple[Response, Url]:
        body = f'<?xml version="1.0"?><propfind xmlns="DAV:"><prop>{properties}</prop></propfind>'
        headers = {"Depth": str(depth), "Content-Type": "application/xml"}
        response, found_at = self._follow("PROPFIND", url, headers, body.encode())
        self._check_webdav(response)
        if response.status != 207:
            raise TransientError(
                f"the server answered {response.status} {response.reason}, which is not WebDAV"
            )
        return response, found_at


def _info(described: Element) -> Info:
    if described.find(".//{DAV:}collection") is not None:
        return FOLDER
    modified = seconds_of(described.findtext(".//{DAV:}getlastmodified", ""))
    return Info(_number(described, "getcontentlength"), modified)


def _number(described: Element, name: str) -> int | None:
    text = described.findtext(f".//{{DAV:}}{name}", "").strip()
    return int(text) if text.isdecimal() and len(text) < 20 else None
