"""Web servers. A file is written in WebDAV's way, by PUT and MOVE."""

import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.protocols.chunks import CHUNK, Chunks, Cutter
from stork.protocols.driver import Info, Token, Upload
from stork.protocols.errors import already_there, cannot_rename, folder_in_the_way
from stork.protocols.renaming import InPlaceUpload, RenamedUpload, RenamingDriver, partial_of
from stork.protocols.web.http_client import Body, Headers, HttpOrigin, Response
from stork.protocols.web.pages import Page, is_page, login_page
from stork.protocols.web.reader import WebReader
from stork.protocols.web.sabre import (
    SHARING_QUESTION,
    NameRefused,
    explained_refusal,
    got_short_upload,
    is_sabre_refusal,
    tells_of_share,
)
from stork.protocols.web.session import as_folder, escaped
from stork.protocols.web.webdav_listing import described_in
from stork.urls import Url

_FOR_A_FILE_IN_THE_WAY = (400, 403, 404, 405, 409, 500)  # of a PUT's folder. nginx says 500.
_LEGAL_IN_PATH = "/!$&'()*,=:@"  # and read alike by all, as + and ; are not
_SIGNED = re.compile(r"(?i)[?&](?:x-amz-|x-goog-|temp_url_)?sig(?:nature)?=")
_NEXTCLOUD = re.compile(r"(.*/dav)/files/([^/]+)/")
_PIECE = 10 << 20
_EARLIEST_TIME = 24 * 3600 + 1  # Nextcloud fails an upload that is dated before it
_JUST_NOW = 5  # seconds
_NO_RAW_SPELLING = re.compile(r"[^ -~]|[?#]| \Z")

# What this process has learned of each server.
_decodes_destination: dict[HttpOrigin, bool] = {}
_needs_length: set[HttpOrigin] = set()
_limits_requests: set[HttpOrigin] = set()


class HttpDriver(WebReader, RenamingDriver):
    can_resume = False  # an upload, that is

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        self._check_name(url)
        if _SIGNED.search(url.query):
            return _SignedUpload(self, url, token, save)
        return _MovedUpload(self, url, tag, token, save)

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        headers = {}
        if is_signed := _SIGNED.search(url.query) is not None:
            headers["x-ms-blob-type"] = "BlockBlob"  # Azure needs it
        elif source.modified is not None and source.modified >= _EARLIEST_TIME:
            headers["X-OC-Mtime"] = str(int(source.modified))  # Nextcloud, ownCloud and rclone keep it
        if source.size is not None and source.size <= CHUNK:
            content = b"".join(chunks)
            response, found_at = self._follow("PUT", url, headers, content)
            if response.status in (403, 404, 409) and not is_signed:  # 403 is Apache's word
                response.drain()
                self.make_folders(url.parent)
                response, found_at = self._follow("PUT", url, headers, content)
            self._check_put(response, url, found_at)
            return
        if not is_signed:
            self.make_folders(url.parent)
        if source.size is None:
            self._write_unknown_size(url, headers, self.then_silence(chunks))
        else:
            checked = self.then_silence(chunks)
            self._write_known_size(url, headers, _holding_back_last(checked), source.size)
            if any(checked):
                raise TransientError("the server reported success before it had the whole file")
        self.expect_silence(0)

    def _write_known_size(self, url: Url, headers: Headers, chunks: Chunks, size: int) -> None:
        origin, nextcloud = HttpOrigin.of(url), _NEXTCLOUD.match(url.written_path)
        if not (nextcloud and origin in _limits_requests):
            response, found_at = self._follow("PUT", url, headers, Body(chunks, size))
            if not (nextcloud and (response.status == 413 or got_short_upload(response))):
                self._check_put(response, url, found_at)
                return
            _limits_requests.add(origin)
            if response.has_used_body:
                raise TransientError(
                    "the server did not take the file in one piece, so the next attempt will send several"
                )
        name = partial_of(url, url.written_path).name
        pieces = url.with_path(f"{nextcloud[1]}/uploads/{nextcloud[2]}/{name}")
        self._write_in_pieces(url, headers, Cutter(chunks), size, pieces)

    def _write_in_pieces(self, url: Url, headers: Headers, cutter: Cutter, size: int, folder: Url) -> None:
        """Nextcloud joins the files of an upload folder when its `.file` is moved, and expires what is left."""
        with suppress(NotFound):
            self._delete(folder)
        self._make(folder)
        for start in range(0, size, _PIECE):
            length = min(_PIECE, size - start)
            piece = folder.below(f"{start:015}-{start + length - 1:015}")
            self._put(piece, {}, Body(cutter.take(length), length))
        target = {
            "Destination": HttpOrigin.of(url).text + escaped(url.written_path),
            "OC-Total-Length": str(size),
        }
        self.expect_silence(size)
        response, found_at = self._follow("MOVE", folder.below(".file"), headers | target)
        self._check_change(response, folder.below(".file"), found_at)

    def _write_unknown_size(self, url: Url, headers: Headers, chunks: Chunks) -> None:
        """Some servers refuse a body of no stated length, and some store an empty file and report success."""
        origin, size = HttpOrigin.of(url), 0

        def counted() -> Chunks:
            nonlocal size
            for chunk in chunks:
                size += len(chunk)
                yield chunk

        if origin in _needs_length or _SIGNED.search(url.query):
            with tempfile.TemporaryFile() as file:
                file.writelines(counted())
                self._put(url, headers, Body(file, size))
            return
        response, found_at = self._follow("PUT", url, headers, Body(counted(), None))
        if response.status not in (411, 501):
            self._check_put(response, url, found_at)
            if self.stat(url).size in (None, size):
                return
        _needs_length.add(origin)
        if response.has_used_body:
            raise TransientError(
                "the server needs to know a file's size first, which the next attempt will tell"
            )
        self._write_unknown_size(url, headers, chunks)

    def _put(self, url: Url, headers: Headers, body: Body) -> None:
        response, found_at = self._follow("PUT", url, headers, body)
        self._check_put(response, url, found_at)

    def _check_put(self, response: Response, url: Url, found_at: Url) -> None:
        if got_short_upload(response):
            raise TransientError(explained_refusal(response).reason)
        try:
            self._check_change(response, url, found_at)
        except (PermanentError, TransientError):
            if response.status in _FOR_A_FILE_IN_THE_WAY and not url.query:
                cause = None
                with suppress(TransientError):
                    cause = self.why_no_folder(url.parent)
                if cause:
                    raise cause from None
            raise

    def make_folders(self, folder: Url) -> None:
        if folder.name and self._make(folder) in (404, 409):
            self.make_folders(folder.parent)
            self._make(folder)

    def make_folder(self, url: Url) -> None:
        self._make(url)

    def _make(self, folder: Url) -> int:
        """Servers have many answers for a folder that exists. If it does not, the write that follows fails,
        and would not tell that the cause may pass."""
        response = self._follow("MKCOL", as_folder(folder))[0]
        response.drain()
        refusal = explained_refusal(response)
        if isinstance(refusal, NameRefused):
            raise refusal
        if response.may_pass and response.status not in _FOR_A_FILE_IN_THE_WAY:
            with suppress(PermanentError):  # a server that shows no folders
                if not self.find(as_folder(folder)):
                    raise refusal
        return response.status

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        if not replace and self.find(new):  # XRootD, for one, overwrites whatever it is told
            raise already_there()
        if _needs_trial(new):
            self._learn_spelling(old)
        response, found_at = self._move(old, new, "F")
        if is_replacing := response.status in (409, 412):
            response.drain()
            may_be_shared = is_sabre_refusal(response)
            self._spare_folder(new)
            if not replace and self.find(new):
                raise already_there()
            if may_be_shared and self._is_shared(new):
                self._write_over(old, new)
                return
            response, found_at = self._move(old, new, "T")
        if response.status >= 400:
            response.drain()
            self._spare_folder(new)
        self._check_move(response, old, found_at)
        # The older file may have the new one's size, so that finding it proves nothing.
        if is_replacing and self.find(old):
            raise TransientError("the server reported success, but has not renamed the file")

    def _is_shared(self, url: Url) -> bool:
        headers = {"Depth": "0", "Content-Type": "application/xml"}
        response = self._follow("PROPFIND", url, headers, SHARING_QUESTION)[0]
        if response.may_pass:
            raise explained_refusal(response)
        return response.status == 207 and tells_of_share(response)

    def _write_over(self, partial: Url, shared: Url) -> None:
        """Nextcloud deletes the file that a MOVE replaces, and its shares with it. A PUT keeps them."""
        download = self.read(partial)
        with tempfile.TemporaryFile() as file:
            file.writelines(download.chunks)
            info = download.info._replace(size=file.tell())
            file.seek(0)
            self.write(shared, iter(lambda: file.read(CHUNK), b""), 0, info)
        self._delete(partial)

    def rename_and_find(self, old: Url, new: Url, replace: bool) -> Info | None:
        there = super().rename_and_find(old, new, replace)
        may_be_older = there and there.modified is not None and there.modified < time.time() - _JUST_NOW
        if may_be_older and self.find(old):
            raise TransientError("the server reported success, but has not renamed the file")
        return there

    def _learn_spelling(self, partial: Url) -> None:
        """Find out whether the server reads escapes in a destination, at no risk to a file of the user's."""
        origin = HttpOrigin.of(partial)
        if self._is_xrootd:
            _decodes_destination[origin] = False
            return
        spelled, outcomes = _trial_of(partial)
        response, found_at = self._send_move(partial, spelled, "T")
        self._check_move(response, partial, found_at)
        for decodes, url in outcomes.items():
            if self.find(url):
                _decodes_destination[origin] = decodes
                response, found_at = self._move(url, partial, "T")
                self._check_move(response, url, found_at)
                return
        raise TransientError("the server reported success, but has not renamed the file")

    def _move(self, old: Url, new: Url, overwrite: str) -> tuple[Response, Url]:
        path = new.path
        if _decodes_destination.get(HttpOrigin.of(new), True):
            path = quote(path, safe=_LEGAL_IN_PATH, errors="surrogateescape")
        elif self._is_xrootd and path.isprintable():
            path += "?"  # or it drops spaces and letters outside ASCII from the name's end
        elif _NO_RAW_SPELLING.search(path):
            with suppress(NotFound):
                self.remove(old)  # it may lie under the name of the trial
            raise cannot_rename("it reads no escapes in a new name, and this name needs them")
        return self._send_move(old, path, overwrite)

    def _send_move(self, old: Url, path: str, overwrite: str) -> tuple[Response, Url]:
        # Behind a proxy that ends TLS, a server takes its own public address for another server's.
        address = HttpOrigin.of(old).text
        for start in dict.fromkeys([address, address.replace("https:", "http:"), ""]):
            response, found_at = self._follow(
                "MOVE", old, {"Destination": start + path, "Overwrite": overwrite}
            )
            if response.status not in (400, 502):
                break
            response.drain()
            if start == address:
                first = response, found_at
        else:
            return first
        return response, found_at

    def _check_move(self, response: Response, old: Url, found_at: Url) -> None:
        if response.status in (400, 403, 405, 501):
            if isinstance(refusal := explained_refusal(response), NameRefused | TransientError):
                raise refusal
            raise cannot_rename(refusal.reason)
        if response.status in (404, 410):
            raise TransientError("the server has lost the file that it had just taken")
        self._check_change(response, old, found_at)

    def hides_links(self) -> bool:
        return self._is_xrootd

    def is_link(self, url: Url) -> bool:
        """XRootD deletes no folder that has entries, and only its reason tells a linked one from a real one."""
        if not url.name or (self._server and not self._is_xrootd):
            return False
        if not (self.stat(url).is_folder and self._is_xrootd and list(self.entries(url))):
            return False
        response = self._follow("DELETE", url)[0]
        said = response.excerpt().strip()
        response.drain()
        return said.endswith("not a directory")

    def remove(self, url: Url) -> None:
        if self._is_xrootd and self.is_link(url):
            raise PermanentError(
                "is a link to a folder, which XRootD cannot delete. Delete it on the server."
            )
        self._spare_folder(url)
        self._delete(url)

    def remove_folder(self, url: Url) -> None:
        if any(self.entries(url)):  # the server would delete them too
            raise PermanentError("the folder is not empty")
        self._delete(as_folder(url))

    def _delete(self, url: Url) -> None:
        response, found_at = self._follow("DELETE", url)
        self._check_change(response, url, found_at)

    def _spare_folder(self, url: Url) -> None:
        """Told to delete or overwrite what we take for a file, a server would do it to a whole folder."""
        response = self._follow("PROPFIND", url, {"Depth": "0"}, b"")[0]
        if response.may_pass:
            raise explained_refusal(response)
        if response.status != 207:
            response.drain()
        elif any([one.info.is_folder for one in described_in(response)]):  # noqa: C419 - read to its end
            raise folder_in_the_way()

    def _check_webdav(self, response: Response, found_at: Url) -> Response:
        if response.status == 405 and found_at.is_folder and self._server.startswith("apache"):
            raise PermanentError(
                f"{response.refusal().reason}. Apache says so if it has no WebDAV here, and of a folder that "
                "holds an index.html, unless it is set to DirectoryIndex disabled."
            )
        if response.status in (405, 501):
            raise PermanentError(f"{response.refusal().reason}. This needs a server that speaks WebDAV.")
        return self._check(response, found_at)

    def _check_change(self, response: Response, asked: Url, found_at: Url) -> None:
        if response.status == 207:  # a list of what went wrong
            raise PermanentError("the server refused a part of the change")
        is_shown = self._check_webdav(response, found_at).status == 200 and is_page(response)
        if is_shown and (found_at.name != asked.name or Page(response.read(CHUNK), found_at).has_login_form):
            raise login_page(asked, found_at)
        response.drain()


class _MovedUpload(RenamedUpload):
    """Its token tells that a kill may have left the partial file under the name of a trial."""

    def __init__(
        self, driver: HttpDriver, url: Url, tag: str, token: Token, save: Callable[[], None]
    ) -> None:
        super().__init__(driver, url, tag)
        self._token, self._save = token, save

    def publish(self, replace: bool) -> None:
        if _needs_trial(self._url):
            self._token["trial"] = True
            self._save()
        super().publish(replace)

    def discard(self) -> None:
        super().discard()
        for url in _trial_of(self._written)[1].values() if "trial" in self._token else ():
            with suppress(NotFound):
                self._driver.remove(url)


def _needs_trial(new: Url) -> bool:
    is_plain = quote(new.path, safe=_LEGAL_IN_PATH, errors="surrogateescape") == new.path
    return not is_plain and HttpOrigin.of(new) not in _decodes_destination


def _trial_of(partial: Url) -> tuple[str, dict[bool, Url]]:
    """A destination with a needless escape, and where it leads, by whether the server reads escapes."""
    trial = partial_of(partial, "")
    folder, _, name = quote(trial.path, safe=_LEGAL_IN_PATH, errors="surrogateescape").rpartition("/")
    spelled = f"{folder}/{name.replace('-', '%2D')}"
    return spelled, {True: trial, False: trial.with_path(quote(spelled))}


class _SignedUpload(InPlaceUpload):
    """To a URL that is signed for one PUT, and good for nothing else. Its store shows only whole objects."""

    def digest(self, algorithm: str) -> str:
        raise PermanentError("a signed URL cannot be read back. Copy without verify_checksum.")

    def publish(self, replace: bool) -> None:
        pass

    def discard(self) -> None:
        pass


def _holding_back_last(chunks: Chunks) -> Chunks:
    """The last chunk goes only once the source has made its checks. libcurl asks for none beyond the size."""
    held = next(chunks, b"")
    for chunk in chunks:
        yield held
        held = chunk
    yield held
