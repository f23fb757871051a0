"""An SFTP server that is not OpenSSH: paramiko's, with a password, no extensions, and a test's quirks."""

import os
from contextlib import suppress
from functools import cache

import paramiko
from paramiko import SFTP_OK, SFTPAttributes

from tests.stork.transfer.scripted import Server


@cache
def _host_key():
    return paramiko.ECDSAKey.generate()


class Files(paramiko.SFTPServerInterface):
    """Serves this machine's own paths. A test overrides what differs."""

    def stat(self, path):
        return _answer(lambda: SFTPAttributes.from_stat(os.stat(path)))

    def lstat(self, path):
        return _answer(lambda: SFTPAttributes.from_stat(os.lstat(path)))

    def list_folder(self, path):
        return _answer(
            lambda: [SFTPAttributes.from_stat(os.lstat(f"{path}/{name}"), name) for name in os.listdir(path)]
        )

    def open(self, path, flags, attr):
        def opened():
            handle = paramiko.SFTPHandle(flags)  # which tells nothing of an open file
            file = open(os.open(path, flags, 0o644), "wb" if flags & os.O_WRONLY else "rb", 0)  # noqa: SIM115
            handle.readfile = handle.writefile = file
            return handle

        return _answer(opened)

    def chattr(self, path, attr):
        return _answer(lambda: paramiko.SFTPServer.set_file_attr(path, attr))

    def mkdir(self, path, attr):
        return _answer(lambda: os.mkdir(path))

    def rmdir(self, path):
        return _answer(lambda: os.rmdir(path))

    def remove(self, path):
        return _answer(lambda: os.unlink(path))

    def rename(self, old, new):
        return paramiko.SFTP_FAILURE if os.path.exists(new) else _answer(lambda: os.rename(old, new))


def _answer(call):
    try:
        return SFTP_OK if (value := call()) is None else value
    except OSError as error:
        return paramiko.SFTPServer.convert_errno(error.errno)


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, user, password):
        return paramiko.AUTH_SUCCESSFUL if password == "s3cr3t" else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


class SftpServer(Server):
    def __init__(self, folder, login=_Login, **quirks):
        self._files, self._login = type("Quirky", (Files,), quirks), login
        super().__init__()
        self.url = f"sftp://ana:s3cr3t@127.0.0.1:{self.port}"
        key = _host_key()
        (folder / "known").write_text(f"[127.0.0.1]:{self.port} {key.get_name()} {key.get_base64()}\n")
        (folder / "config").write_text(f"UserKnownHostsFile {folder}/known\nIdentityAgent none\n")
        self.site = {"ssh": {"config_file": str(folder / "config")}}

    def talk(self, connection):
        with paramiko.Transport(connection) as transport, suppress(paramiko.SSHException, EOFError):
            transport.add_server_key(_host_key())
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, self._files)
            transport.start_server(server=self._login())
            transport.join()
