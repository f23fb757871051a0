"""A secure line over a connected socket, and the authorities that it trusts.

`ssl.SSLSocket` makes two system calls for each record of 16 KiB, which cost more than decrypting it.
Here OpenSSL works on memory, and the socket is read and written in blocks.
"""

import os
import re
import socket
import ssl
from contextlib import suppress
from functools import lru_cache

from stork.errors import PermanentError
from stork.protocols.driver import reason_of
from stork.protocols.net import is_readable

_BLOCK = 256 << 10


class SecureLine:
    """Making one shakes hands and checks the certificate. The socket stays its owner's to cut and close."""

    def __init__(self, sock: socket.socket, host: str, ca_file: str | None) -> None:
        self._socket = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = _context(ca_file, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._peeked = b""
        try:
            self._shake_hands()
        except ssl.SSLCertVerificationError as error:
            raise PermanentError(
                f"bad certificate: {error.verify_message.rstrip('.')}. "
                "To trust a private authority, set ca_file under [http] in dagman.toml."
            ) from None
        except ssl.SSLError as error:
            if re.search("VERSION|PROTOCOL|RECORD_LAYER|HANDSHAKE_FAILURE", error.reason or ""):
                raise PermanentError(f"no secure connection is possible: {reason_of(error)}") from None
            raise

    def recv(self, limit: int) -> bytes:
        """At most one record; nothing at the end."""
        if self._peeked:
            data, self._peeked = self._peeked, b""
            return data
        while True:
            try:
                return self._tls.read(limit)
            except ssl.SSLWantReadError:
                if not self._exchange():
                    return b""

    def send(self, data: bytes) -> int:
        rest = memoryview(data)
        while rest:
            rest = rest[self._tls.write(rest) :]
        self._flush()
        return len(data)

    def is_readable(self, seconds: float) -> bool:
        """The session tickets that follow a handshake make the socket readable, but hold nothing to read."""
        while is_readable(self._socket, seconds):
            if not self._exchange():
                return True
            with suppress(ssl.SSLWantReadError):
                self._peeked = self._tls.read(1)
                return True
        return False

    def _shake_hands(self) -> None:
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                if not self._exchange():
                    raise EOFError from None

    def _exchange(self) -> bool:
        """Send what OpenSSL has to say, and wait for more to give it. False once the server has closed."""
        self._flush()
        return self._incoming.write(self._socket.recv(_BLOCK)) > 0

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._socket.sendall(self._outgoing.read())


@lru_cache(maxsize=8)
def _context(ca_file: str | None, *_read_by_openssl: str | None) -> ssl.SSLContext:
    """It trusts the system's authorities, and those in the file or folder `ca_file`."""
    context = ssl.create_default_context()
    if ca_file:
        path = os.path.expanduser(ca_file)
        try:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        except OSError as error:
            raise PermanentError(f"cannot use the certificates in {path}: {reason_of(error)}") from None
    return context
