"""Keeping a private file from other users while it goes to an FTP server that would put it in a readable one."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress

from dagman.common.transfer_errors import PermanentError
from stork.protocols.chunks import Chunks
from stork.protocols.driver import Info, Token, Upload
from stork.protocols.ftp.connection import FtpRefused
from stork.protocols.renaming import RenamedUpload, RenamingDriver, partial_of
from stork.urls import Url


class PrivateUploader(RenamingDriver):
    _mode_trial: tuple[Url, bool] | None = None  # the last folder that was tried, and the outcome

    @abstractmethod
    def _store(self, url: Url, chunks: Chunks) -> None: ...

    @abstractmethod
    def _changes_mode(self, url: Url, mode: int) -> bool:
        """Ask for these permission bits. Whether the server agrees."""

    @abstractmethod
    def _mode_now(self, url: Url) -> int | None: ...

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return _PrivateUpload(self, url, tag, token, save)

    def loses_mode(self, partial: Url) -> bool:
        """Whether an upload here goes into a new file, which others can read, though we made a private one for it.
        ProFTPD does so with HiddenStores or without AllowOverwrite, and Pure-FTPd with NoTruncate."""
        if not self._mode_trial or self._mode_trial[0] != partial.parent:
            self._store(partial, iter(()))
            if is_lost := self._changes_mode(partial, 0o600):  # else the server has no modes to lose
                self._store(partial, iter(()))
                is_lost = self._mode_now(partial) != 0o600
            with suppress(PermanentError):  # an account may be allowed to upload and not to delete
                self.remove(partial)
            self._mode_trial = partial.parent, is_lost
        return self._mode_trial[1]

    def make_private_folder(self, folder: Url) -> None:
        with suppress(PermanentError):
            self.make_folder(folder)
            if self._changes_mode(folder, 0o700):
                return
        raise PermanentError(
            "others could read this private file while it is on its way, since the server lets us make neither "
            "a private file nor a private folder for it. Use sftp://, or chmod a+r the source."
        )


class _PrivateUpload(RenamedUpload):
    """Where the server `loses_mode`, a private file is written in a private folder, as its token then tells."""

    def __init__(
        self, driver: PrivateUploader, url: Url, tag: str, token: Token, save: Callable[[], None]
    ) -> None:
        super().__init__(driver, url, tag)
        self._ftp, self._token, self._save = driver, token, save
        self._in_the_open, self._folder = self._written, partial_of(url, f"{tag} folder")
        if "private_folder" in token:
            self._written = self._folder.child(self._in_the_open.name)

    def write(self, chunks: Chunks, offset: int, source: Info) -> None:
        ftp = self._ftp
        if not offset and ftp.has_modes and is_private(source.mode) and ftp.loses_mode(self._in_the_open):
            self._token["private_folder"] = True
            self._save()
            self._written = self._folder.child(self._in_the_open.name)
            ftp.make_private_folder(self._folder)
        super().write(chunks, offset, source)

    def publish(self, replace: bool) -> None:
        super().publish(replace)
        self._leave_folder()

    def discard(self) -> None:
        super().discard()
        self._leave_folder()

    def _leave_folder(self) -> None:
        if self._written != self._in_the_open:
            with suppress(FtpRefused):  # it was never made, or the server is still busy in it
                self._ftp.remove_folder(self._folder)
            self._written = self._in_the_open


def is_private(mode: int | None) -> bool:
    return mode is not None and mode & 0o044 != 0o044
